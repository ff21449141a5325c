"""A job's keys in etcd, followed as they change. With etcd down, it keeps what it last knew."""

import asyncio
import base64
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import msgspec

from aps.base import runtime
from aps.base.address import Address, Etcd, Place, parse_one
from aps.base.errors import ApsError, UnavailableError
from aps.discovery.gateway import Gateway, Json
from aps.discovery.records import Ending, Node, Record

log = logging.getLogger("aps")

LEASE_SECONDS = 4
RETRY_SECONDS = 0.25
ENDED = "ended"
KINDS: dict[str, Any] = {"servers": Node, "shards": Record, "history": list[Record], ENDED: Ending}
INSTANCES_KEPT = 8  # in a shard's history
SERVERS_KEPT = 4096  # that `ended` names


class Stored(NamedTuple):
    revision: int
    text: str | None = None  # as etcd has it, unless there is no such key
    value: Any = None  # or None, if that isn't what aps writes


class Registry:
    """One job's servers and shard records, as etcd last gave them, and the calls that change them.

    Servers elect through it, and clients and the dashboard find primaries in it. `on_change` is
    called after each update. etcd's revisions go back when it loses data, so only a listing is
    trusted across a break.
    """

    def __init__(self, where: Etcd, on_change: Callable[[], None] = lambda: None) -> None:
        self.where = where
        self.nodes: list[Node] = []  # oldest first
        self.records: dict[int, Record] = {}
        self.revision = 0  # of the last listing
        self.trouble: ApsError | None = None
        self._on_change = on_change
        self._prefix = f"/aps/{where.job}/"
        self._range = {"key": self._key(""), "range_end": _text(f"/aps/{where.job}0".encode())}
        self._entries: dict[str, Stored] = {}
        self._places: dict[int, Place] = {}
        self.known: dict[int, tuple[int, Record]] = {}  # by instance: its shard, and latest record
        self.forgotten: set[int] = set()  # the instances of which etcd now knows less than that
        self._seen: dict[str, None] = {}  # the ids of servers, whether or not their leases last
        self._listing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._gateway: Gateway = (runtime.current().etcd or Gateway)(self.where)
        self._following = asyncio.create_task(self._follow())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._following.cancel()
        await asyncio.wait([self._following])
        await self._gateway.close()

    def place(self, shard: int) -> Place:
        """It moves when the shard's primary does."""
        record = self.records[shard]
        place = Place(parse_one(record.primary.address), record.epoch, record.instance)
        return self._places.setdefault(shard, place)

    def place_or(self, shard: int, address: Address) -> Place:
        """The same for a shard whose record may have yet to arrive. Any thread may call it."""
        return (
            self.place(shard)
            if shard in self.records
            else self._places.setdefault(shard, Place(address))
        )

    def has(self, node: Node) -> bool:
        return self._entry(f"servers/{node.id}").value is not None

    def ending(self, node: Node) -> Ending | None:
        """Has the run that this server is part of been stopped?"""
        ended: Ending | None = self._entry(ENDED).value
        return ended if ended and node.id in ended.servers else None

    async def refresh(self) -> None:
        async with self._listing:
            before = self._entries.copy()
            answer = await self._gateway.call("kv/range", self._range)
            self.revision = int(answer["header"]["revision"])
            overtakers = {
                name: entry
                for name, entry in self._entries.items()
                if entry is not before.get(name) and entry.revision > self.revision
            }
            self._entries = dict(map(self._decode, answer.get("kvs", ()))) | overtakers
            self._changed()

    async def swap(
        self, shard: int, old: Record | None, new: Record | None, *, unless_ended: bool = False
    ) -> bool:
        """Replace or delete the shard's record, if it is still `old`."""
        name = f"shards/{shard}"
        if self.records.get(shard) != old:
            return False
        changes: dict[str, Any] = {name: new}
        if new:
            others = [record for record in self._history(shard) if record.instance != new.instance]
            changes[f"history/{shard}"] = [new, *others][:INSTANCES_KEPT]
        compare = self._unchanged(name) + (self._unchanged(ENDED) if unless_ended else [])
        success = [self._operation(*change) for change in changes.items()]
        answer = await self._gateway.call("kv/txn", {"compare": compare, "success": success})
        if not answer.get("succeeded"):
            await self.refresh()
            return False
        revision = int(answer["header"]["revision"])
        for each, value in reversed(changes.items()):
            self._note(each, Stored(revision, _encode(value), value))
        return True

    async def end(self, *, force: bool) -> None:
        """Tell every server that this registry has known of to exit."""
        earlier: Ending = self._entry(ENDED).value or Ending()
        servers = list(dict.fromkeys(earlier.servers) | self._seen)[-SERVERS_KEPT:]
        value = _encode(Ending(servers, force))
        await self._gateway.call("kv/put", {"key": self._key(ENDED), "value": value})

    async def announce(self, node: Node) -> str:
        """Return the lease that it lasts for."""
        lease: str = (await self._gateway.call("lease/grant", {"TTL": LEASE_SECONDS}))["ID"]
        key = self._key(f"servers/{node.id}")
        await self._gateway.call("kv/put", {"key": key, "value": _encode(node), "lease": lease})
        return lease

    async def renew(self, lease: str) -> bool:
        answer = await self._gateway.call("lease/keepalive", {"ID": lease})
        return "TTL" in answer.get("result", ())

    async def revoke(self, lease: str) -> None:
        await self._gateway.call("lease/revoke", {"ID": lease})

    async def _follow(self) -> None:
        """Whatever goes wrong, it says so once and lists again."""
        while True:
            try:
                await self.refresh()
                self.trouble = None
                events = self._gateway.watch(self._range | {"start_revision": self.revision + 1})
                async with contextlib.aclosing(events):
                    async for event in events:
                        self._note(*self._decode(event["kv"]))
            except Exception as error:
                odd = UnavailableError(
                    f"{self.where} gave an answer that aps can't use ({error!r})"
                )
                trouble = error if isinstance(error, ApsError) else odd
                if self.revision and not self.trouble:
                    log.warning("no server can fail over for now: %s", trouble)
                self.trouble = trouble
            await asyncio.sleep(RETRY_SECONDS)

    def _decode(self, kv: Json) -> tuple[str, Stored]:
        name = base64.b64decode(kv["key"]).decode(errors="replace").removeprefix(self._prefix)
        folder, _, leaf = name.partition("/")
        text, value = kv.get("value", ""), None
        if folder in KINDS and (folder in ("servers", ENDED) or leaf.isdecimal()):
            with contextlib.suppress(ValueError, RecursionError):  # deleted, or not ours
                value = msgspec.json.decode(base64.b64decode(text), type=KINDS[folder])
        return name, Stored(int(kv["mod_revision"]), text if "version" in kv else None, value)

    def _note(self, name: str, entry: Stored) -> None:
        # A watch, a listing and the answer to a swap may each overtake the others.
        if entry.revision > max(self.revision, self._entry(name).revision):
            self._entries[name] = entry
            self._changed()

    def _changed(self) -> None:
        entries = sorted(self._entries.items(), key=lambda pair: pair[1].revision)
        nodes = [entry.value for _, entry in entries if isinstance(entry.value, Node)]
        latest = {node.address: node for node in nodes}  # a lease outlives a process that restarts
        self.nodes = [node for node in nodes if latest[node.address] is node]
        self.records = {
            int(name.removeprefix("shards/")): entry.value
            for name, entry in entries
            if isinstance(entry.value, Record)
        }
        for shard, record in self._every_record():
            _, known = self.known.get(record.instance, (shard, record))
            self.known[record.instance] = shard, max(record, known, key=lambda each: each.serial)
        kept = {record.instance: record.serial for _, record in self._every_record()}
        self.forgotten = {i for i, (_, last) in self.known.items() if kept.get(i, -1) < last.serial}
        holders = (node for record in self.records.values() for node in record.holders)
        self._seen |= dict.fromkeys(node.id for node in (*holders, *nodes))
        for shard, place in list(self._places.items()):
            if now := self.records.get(shard):
                place.move(parse_one(now.primary.address), now.epoch, now.instance)
        self._on_change()

    def _every_record(self) -> Iterator[tuple[int, Record]]:
        for name, entry in self._entries.items():
            if name.startswith("history/") and entry.value:
                yield from ((int(name.partition("/")[2]), old) for old in reversed(entry.value))
        yield from self.records.items()

    def _entry(self, name: str) -> Stored:
        return self._entries.get(name, Stored(0))

    def _history(self, shard: int) -> list[Record]:
        return self._entry(f"history/{shard}").value or []

    def _unchanged(self, name: str) -> list[Json]:
        """Another etcd may have used the same revision, so the value is compared too."""
        entry, equal = self._entry(name), {"key": self._key(name), "result": "EQUAL"}
        if entry.text is None:
            return [equal | {"target": "MOD", "mod_revision": 0}]
        return [
            equal | {"target": "MOD", "mod_revision": entry.revision},
            equal | {"target": "VALUE", "value": entry.text},
        ]

    def _operation(self, name: str, value: Any) -> Json:
        key = {"key": self._key(name)}
        if value is None:
            return {"request_delete_range": key}
        return {"request_put": key | {"value": _encode(value)}}

    def _key(self, name: str) -> str:
        return _text((self._prefix + name).encode())


def _encode(value: Any) -> str | None:
    return None if value is None else _text(msgspec.json.encode(value))


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
