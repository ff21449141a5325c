"""A server's role, kept in step with its job's records in etcd.

Three rules make a failover safe, and each change of a record is a compare-and-swap:

- Only the listed backup may promote itself.
- A primary answers alone only once it has had its backup struck from the record.
- A primary with no backup is replaced only when it is known to be dead.

Every decision is made afresh from the records, so a call whose answer is lost does no harm.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Self

from aps.access import Access
from aps.address import Etcd, Place, parse_one
from aps.discovery.placement import placement
from aps.discovery.records import Node, Record
from aps.discovery.registry import LEASE_SECONDS, Registry
from aps.errors import ApsError, LimitError, MismatchError, UnavailableError
from aps.loops import ticks
from aps.protocol.messages import Hello
from aps.replication.standby import Standby
from aps.switchboard import Switchboard
from aps.transport.dial import dial
from aps.transport.stream import Handler
from aps.transport.tcp import connect

log = logging.getLogger("aps")

JOIN_SECONDS = 30.0
SETTLE_SECONDS = 3.0  # to become a backup, before it says that it is serving regardless
DEFER_SECONDS = 2.0  # for a better server to claim a shard
PERIOD = 0.5


class Election:
    """`on_ended` is called if the job is stopped while this server has no shard of its own."""

    def __init__(
        self,
        where: Etcd,
        node: Node,
        board: Switchboard,
        access: Access,
        on_ended: Callable[[], None],
    ) -> None:
        self._registry, self._node, self._board = Registry(where), node, board
        self._access, self._on_ended = access, on_ended
        self._backup: Node | None = None  # that the feed goes to
        self._lease = self._predecessor = ""
        self._claimed = 0, 0  # the shard and epoch that it last sought with nothing to serve
        self._vacant: dict[int, float] = {}  # since when
        self._deferred_to: set[Node] = set()
        self._changed, self._said = asyncio.Event(), ""
        self._registry.on_change = board.feed.on_change = self._changed.set

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._registry)
            await self._join()
            stack.push_async_callback(self._leave)
            self._tasks = [asyncio.create_task(work) for work in (self._run(), self._renew())]
            deadline = time.monotonic() + SETTLE_SECONDS
            while not self._settled() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    def lead(self) -> Place | None:
        return self._registry.place(0) if 0 in self._registry.records else None

    async def end_job(self) -> None:
        with contextlib.suppress(ApsError):
            await self._registry.end()

    async def resign(self) -> None:
        """Decide nothing more. The record stays if there is a backup to take over."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    @property
    def _joined(self) -> int:
        """An `ended` up to this revision is an earlier run's."""
        return 1 if self._registry.emptied else self._first_revision

    async def _join(self) -> None:
        registry, node, waited = self._registry, self._node, 0.0
        async for passed in ticks(0.02):
            waited += passed
            others = {(n.shards, n.backups) for n in registry.nodes} - {(node.shards, node.backups)}
            trouble, began = registry.trouble, time.monotonic()
            if registry.revision and not others:
                try:
                    await self._announce()
                    return
                except UnavailableError as error:  # etcd has gone down just now
                    trouble, waited = error, waited + time.monotonic() - began
            if others and waited > LEASE_SECONDS + 1:  # so they are not left from an earlier run
                shards, backups = others.pop()
                raise MismatchError(
                    f"the servers in {registry.where} have --shards {shards} --backups {backups}; "
                    "give this one the same, or stop them first"
                )
            if trouble and (waited > JOIN_SECONDS or not isinstance(trouble, UnavailableError)):
                raise trouble
            if trouble and waited > 2:
                self._say(f"waiting for {registry.where} to answer")

    async def _announce(self) -> None:
        self._first_revision = self._registry.revision
        self._lease = await self._registry.announce(self._node)
        await self._registry.refresh()

    async def _leave(self) -> None:
        await self.resign()
        with contextlib.suppress(ApsError):
            await self._registry.revoke(self._lease)
            await self._registry.refresh()
            while (shard := self._leftover()) is not None:
                await self._registry.swap(shard, None)

    def _leftover(self) -> int | None:
        """The shard whose record names this server, if no backup is to take it over."""
        over = self._registry.ended_after(self._joined)
        ours = (pair for pair in self._registry.records.items() if pair[1].primary == self._node)
        return next((shard for shard, record in ours if over or not record.backup), None)

    def _settled(self) -> bool:
        records = self._registry.records
        listed = any(record.backup == self._node for record in records.values())
        vacancy = any(shard not in records for shard in range(self._node.shards))
        return (
            self._board.serving or listed or not (vacancy or self._node in self._backups().values())
        )

    def _backups(self) -> dict[int, Node]:
        """None are chosen while a shard has no primary, since that needs a server more."""
        records = {s: r for s, r in self._registry.records.items() if s < self._node.shards}
        ready = self._node.backups and len(records) == self._node.shards
        return placement(records, self._registry.nodes) if ready else {}

    async def _renew(self) -> None:
        async for _ in ticks(LEASE_SECONDS / 4):
            with contextlib.suppress(ApsError):
                if not await self._registry.renew(self._lease):
                    self._lease = await self._registry.announce(self._node)

    async def _run(self) -> None:
        board = self._board
        while True:
            self._changed.clear()
            try:
                if board.shard is not None:
                    await self._as_primary(board.shard)
                else:
                    await self._as_standby(board.standby)
            except ApsError as error:
                self._say(str(error))
                await asyncio.sleep(PERIOD / 5)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PERIOD):  # 3.11's wait_for can swallow a cancellation
                    await self._changed.wait()

    async def _as_primary(self, shard: int) -> None:
        registry, feed, epoch = self._registry, self._board.feed, self._board.desk.epoch
        record, wanted = registry.records.get(shard), self._backups().get(shard)
        if not record and registry.ended_after(self._joined):
            self._on_ended()
        elif not record and (registry.emptied or not feed.listed):  # etcd has lost it
            await registry.swap(
                shard, Record(epoch, self._node, self._backup if feed.listed else None)
            )
        elif not record or record.primary != self._node:  # a successor may have come and gone
            self._say(f"another server has taken over shard {shard}; this is now a spare")
            self._board.stand_down()
            self._changed.set()
        elif not self._board.desk.job and (betters := self._betters(shard) - self._deferred_to):
            self._deferred_to |= betters
            self._vacant.clear()
            self._board.stand_down()
            await registry.swap(shard, None)
        elif feed.stream and (feed.lost or wanted not in (None, self._backup)):
            # Even if the record doesn't show it: the swap fences off a listing that is on its way.
            if not feed.listed or await registry.swap(shard, Record(epoch, self._node)):
                running = self._board.desk.job and not registry.ended_after(self._joined)
                if feed.lost and feed.whole and running:
                    self._say(f"shard {shard} has lost its backup, and goes on alone")
                lasted, self._backup = feed.whole, None
                feed.drop()
                await asyncio.sleep(0 if lasted else 1)  # one that can't hold it would fail again
        elif feed.whole and record.backup != self._backup:
            feed.listed = True
            await registry.swap(shard, Record(epoch, self._node, self._backup))
        elif wanted and not feed.stream:
            with contextlib.suppress(UnavailableError, LimitError):  # it may be dead, or taken
                place, hello = Place(parse_one(wanted.address)), Hello("feed", wanted.number)
                stream, _ = await dial(place, self._access, hello, Handler(), 2 * PERIOD)
                self._backup = wanted
                stream.hand_to(feed)
                feed.start(stream)

    async def _as_standby(self, standby: Standby | None) -> None:
        registry, me = self._registry, self._node
        if standby and standby.stream.closed and not self._mine():
            await registry.refresh()  # its listing may be newer than what the watch has brought
        for shard, record in sorted(self._mine().items(), key=lambda pair: pair[1].primary != me):
            if record.primary == me:  # by a swap of ours, whether or not its answer came
                return self._take(shard, record)
            if standby and not standby.stream.closed:
                break
            able = standby and standby.whole and standby.standing.epoch == record.epoch
            new = Record(record.epoch + 1, me) if able else Record(record.epoch, record.primary)
            self._predecessor = record.primary.address
            if not registry.ended_after(self._joined):
                await registry.swap(shard, new, unless_ended=self._joined)
                return self._changed.set()
        if registry.ended_after(self._joined):
            return self._on_ended()
        if standby and standby.stream.closed:
            self._board.stand_down()
        needed = self._board.standby and self._board.standby.standing.job
        return None if needed else await self._claim()

    def _mine(self) -> dict[int, Record]:
        return {
            s: r for s, r in self._registry.records.items() if self._node in (r.primary, r.backup)
        }

    def _take(self, shard: int, record: Record) -> None:
        standby = self._board.standby
        follows = standby and standby.whole and self._claimed != (shard, record.epoch)
        if follows:
            self._say(f"took over shard {shard} from {self._predecessor}")
        self._board.shard = shard
        self._board.serve(record.epoch, standby.standing if standby and follows else None)
        self._changed.set()

    async def _claim(self) -> None:
        """Take a shard that has no server, once one whose disk suits it has had its chance."""
        registry, me, now = self._registry, self._node, time.monotonic()
        if registry.emptied and now < registry.emptied + LEASE_SECONDS:
            return None  # primaries are writing their records again
        for shard in sorted(range(me.shards), key=me.checkpoint_of, reverse=True):
            record = registry.records.get(shard)
            if record and not await self._abandoned(shard, record):
                self._vacant.pop(shard, None)
                continue
            unsuited = self._betters(shard) or (me.holds and shard not in me.holds)
            if unsuited and now < self._vacant.setdefault(shard, now) + DEFER_SECONDS:
                continue
            if registry.records.get(shard) is record:
                self._claimed = shard, record.epoch + 1 if record else 1
                await registry.swap(shard, Record(self._claimed[1], me), unless_ended=self._joined)
            return self._changed.set()
        return None

    def _betters(self, shard: int) -> set[Node]:
        """Those with no shard of their own, and a later checkpoint of this one than ours."""
        primaries = {record.primary for record in self._registry.records.values()}
        ours = self._node.checkpoint_of(shard)
        return {
            node for node in self._registry.nodes if node.checkpoint_of(shard) > ours
        } - primaries

    async def _abandoned(self, shard: int, record: Record) -> bool:
        holders, nodes = list(filter(None, (record.primary, record.backup))), self._registry.nodes
        if any(holder in nodes for holder in holders):
            return False
        for holder in holders:
            succeeded = any(node.address == holder.address for node in nodes)
            if not succeeded and not await _refuses(holder):
                self._say(
                    f"shard {shard} stays with {holder.address}, which is silent but may be alive; "
                    f"if it is gone, run `aps stop --force {self._registry.where}` and start again"
                )
                return False
        return True

    def _say(self, text: str) -> None:
        if text != self._said:
            log.warning("%s", text)
        self._said = text


async def _refuses(node: Node) -> bool:
    """A frozen process still accepts connections, and a host that is cut off says nothing."""
    with contextlib.suppress(OSError):
        try:
            async with asyncio.timeout(2 * PERIOD):
                (await connect(parse_one(node.address))).close()
        except ConnectionRefusedError:
            return True
    return False
