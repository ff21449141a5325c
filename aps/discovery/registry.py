"""A job's keys in etcd, followed as they change. With etcd down, it keeps what it last knew."""

import asyncio
import base64
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, Self

import msgspec

from aps.address import Etcd, Place, parse_one
from aps.discovery.gateway import Gateway, Json
from aps.discovery.records import Node, Record
from aps.errors import ApsError, UnavailableError

log = logging.getLogger("aps")

LEASE_SECONDS = 4
RETRY_SECONDS = 0.25
ENDED = "ended"


class Registry:
    def __init__(self, where: Etcd) -> None:
        self.where = where
        self.nodes: list[Node] = []  # oldest first
        self.records: dict[int, Record] = {}
        self.revision = 0  # of the last full reading
        self.emptied: float | None = None  # when etcd was found to have lost its data
        self.trouble: ApsError | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._prefix = f"/aps/{where.job}/"
        self._range = {"key": self._key(""), "range_end": _text(f"/aps/{where.job}0".encode())}
        self._entries: dict[str, tuple[int, Node | Record | None]] = {}  # with their revisions
        self._places: dict[int, Place] = {}

    async def __aenter__(self) -> Self:
        self._gateway = Gateway(self.where)
        self._following = asyncio.create_task(self._follow())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._following.cancel()
        await asyncio.wait([self._following])
        await self._gateway.close()

    def place(self, shard: int) -> Place:
        """It moves when the shard's primary does."""
        record = self.records[shard]
        return self._places.setdefault(
            shard, Place(parse_one(record.primary.address), record.epoch)
        )

    def ended_after(self, revision: int) -> bool:
        return self._revision_of(ENDED) > revision

    async def refresh(self) -> None:
        known = max((revision for revision, _ in self._entries.values()), default=0)
        answer = await self._gateway.call("kv/range", self._range)
        self.revision = int(answer["header"]["revision"])
        if self.revision < known:  # etcd has lost its data
            self._entries, self.emptied = {}, time.monotonic()
        found = {self._take(kv) for kv in answer.get("kvs", ())}
        for name, (revision, _) in list(self._entries.items()):
            if name not in found and revision <= self.revision:
                del self._entries[name]
        self._changed()

    async def swap(self, shard: int, record: Record | None, *, unless_ended: int = 0) -> bool:
        """Replace or delete the shard's record, if it is still as this registry has it."""
        name = f"shards/{shard}"
        key = {"key": self._key(name)}
        seen = self._revision_of(name) if shard in self.records else 0
        compare = [key | {"target": "MOD", "result": "EQUAL", "mod_revision": seen}]
        if unless_ended:
            ended = {"key": self._key(ENDED), "mod_revision": unless_ended + 1}
            compare.append(ended | {"target": "MOD", "result": "LESS"})
        put = {"request_put": key | {"value": _text(msgspec.json.encode(record))}}
        change = put if record else {"request_delete_range": key}
        answer = await self._gateway.call("kv/txn", {"compare": compare, "success": [change]})
        if swapped := bool(answer.get("succeeded")):
            self._note(name, int(answer["header"]["revision"]), record)
            self._changed()
        else:
            await self.refresh()
        return swapped

    async def end(self) -> None:
        await self._gateway.call("kv/put", {"key": self._key(ENDED)})

    async def announce(self, node: Node) -> str:
        """Return the lease that it lasts for."""
        lease: str = (await self._gateway.call("lease/grant", {"TTL": LEASE_SECONDS}))["ID"]
        key, value = self._key(f"servers/{node.id}"), _text(msgspec.json.encode(node))
        await self._gateway.call("kv/put", {"key": key, "value": value, "lease": lease})
        return lease

    async def renew(self, lease: str) -> bool:
        answer = await self._gateway.call("lease/keepalive", {"ID": lease})
        return "TTL" in answer.get("result", ())

    async def revoke(self, lease: str) -> None:
        await self._gateway.call("lease/revoke", {"ID": lease})

    async def _follow(self) -> None:
        while True:
            try:
                await self.refresh()
                self.trouble = None
                events = self._gateway.watch(self._range | {"start_revision": self.revision + 1})
                async with contextlib.aclosing(events):
                    async for event in events:
                        self._take(event["kv"])
                        self._changed()
            except ApsError as error:
                if self.revision and not self.trouble and isinstance(error, UnavailableError):
                    log.warning("no server can fail over for now: %s", error)
                self.trouble = error
            await asyncio.sleep(RETRY_SECONDS)

    def _take(self, kv: Json) -> str:
        name = base64.b64decode(kv["key"]).decode(errors="replace").removeprefix(self._prefix)
        folder, _, leaf = name.partition("/")
        kind: Any = Record if folder == "shards" and leaf.isdecimal() else Node
        value: Node | Record | None = None
        with contextlib.suppress(ValueError):  # deleted, or not ours
            value = msgspec.json.decode(base64.b64decode(kv.get("value", "")), type=kind)
        self._note(name, int(kv["mod_revision"]), value)
        return name

    def _note(self, name: str, revision: int, value: Node | Record | None) -> None:
        if revision > self._revision_of(name):  # a watch and an answer may overtake each other
            self._entries[name] = revision, value

    def _changed(self) -> None:
        entries = sorted(self._entries.items(), key=lambda entry: entry[1][0])
        nodes = [value for _, (_, value) in entries if isinstance(value, Node)]
        latest = {node.address: node for node in nodes}  # a lease outlives a process that restarts
        self.nodes = [node for node in nodes if latest[node.address] is node]
        self.records = {
            int(name.removeprefix("shards/")): value
            for name, (_, value) in entries
            if isinstance(value, Record)
        }
        for shard, place in self._places.items():
            if record := self.records.get(shard):
                place.now = parse_one(record.primary.address), record.epoch
        self.on_change()

    def _revision_of(self, name: str) -> int:
        return self._entries.get(name, (0, None))[0]

    def _key(self, name: str) -> str:
        return _text((self._prefix + name).encode())


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
