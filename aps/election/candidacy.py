"""The decisions of a server with no shard of its own: to succeed its primary, or to claim one."""

import asyncio
import contextlib
import secrets
import time
from typing import NamedTuple

from msgspec.structs import replace

from aps.address import parse_one
from aps.discovery.records import Node, Record
from aps.election.seat import ASK_SECONDS, GLANCE_SECONDS, Absence, Seat
from aps.protocol.messages import Welcome
from aps.replication.standby import Standby
from aps.transport.tcp import connect

DEFER_SECONDS = 2.0  # for a better server to claim a shard


class Win(NamedTuple):
    shard: int
    record: Record
    predecessor: Node | None = None  # whose values it goes on with


class Candidacy:
    """From starting or standing down, until `decide` returns a `Win`."""

    def __init__(self, seat: Seat) -> None:
        self._seat, self._registry, self._board = seat, seat.registry, seat.board
        self._sought: Win | None = None  # by a swap, whose answer may not have come
        self._known: dict[int, tuple[int, Record]] = {}  # by instance: the shard, its latest record
        self._vacant: dict[int, float] = {}  # since when

    async def decide(self, *, may_claim: bool) -> Win | None:
        self._learn()
        standby = self._board.standby
        if won := self._won():
            return won
        if standby and standby.stream.closed:
            return await self._succeed(standby)
        if not standby:
            await self._unlist()
        if may_claim and not (self._board.standby and self._board.standby.standing.job):
            await self._claim()
        return self._won()

    def _won(self) -> Win | None:
        sought = self._sought
        landed = sought and self._registry.records.get(sought.shard) == sought.record
        return sought if landed else None

    def _learn(self) -> None:
        for shard, record in self._registry.records.items():
            _, known = self._known.get(record.instance, (shard, record))
            self._known[record.instance] = shard, max(record, known, key=lambda each: each.serial)

    async def _unlist(self) -> None:
        """It has no values, so no record may say that it can take over."""
        for shard, record in self._registry.records.items():
            if record.backup == self._seat.node:
                await self._registry.swap(shard, record, replace(record, backup=None))

    async def _succeed(self, standby: Standby) -> Win | None:
        """Its primary's feed has ended. Take over, unless these values are out of date."""
        registry, me = self._registry, self._seat.node
        if standby.whole and not any(record.backup == me for record in registry.records.values()):
            await registry.refresh()  # its listing may be newer than what the watch has brought
            self._learn()
        if found := self._inheritance(standby):
            shard, latest = found
            listed = registry.records.get(shard) == latest and latest.backup == me
            patience = GLANCE_SECONDS if listed else ASK_SECONDS
            primary = await self._seat.ask(latest.primary, latest.instance, patience)
            struck = isinstance(primary, Welcome) and primary.backup != me.number
            if standby.whole and not struck:
                win = Win(shard, latest.succeeded_by(me), latest.primary)
                if not listed:
                    return self._succeed_unlisted(win, primary)
                self._sought = win
                await registry.swap(shard, latest, win.record, unless_ended=True)
                return self._won()
        self._sought = None
        self._board.stand_down()
        return None

    def _inheritance(self, standby: Standby) -> tuple[int, Record] | None:
        """The shard and its last record, unless etcd shows that it has gone on without us."""
        standing = standby.standing
        if not standby.whole or standing.instance not in self._known:
            return None
        shard, known = self._known[standing.instance]
        latest = self._registry.latest(shard, standing.instance)
        if not latest or latest.serial < known.serial:  # etcd has forgotten
            return (shard, known) if known.epoch == standing.epoch else None
        listed = (latest.epoch, latest.backup) == (standing.epoch, self._seat.node)
        return (shard, latest) if listed else None

    def _succeed_unlisted(self, win: Win, primary: Welcome | Absence) -> Win | None:
        """With no record to swap, only a dead primary may be succeeded. The tenure writes one."""
        assert win.predecessor
        if primary is Absence.GONE:
            self._seat.say(
                f"etcd has lost track of shard {win.shard}, and its primary is dead, so this "
                "backup has the only copy; any writes that the primary took alone are lost"
            )
            return win
        if primary is Absence.SILENT:
            self._seat.say(
                f"etcd has lost track of shard {win.shard}, and {win.predecessor.address} is "
                "silent but may be alive; this backup keeps its copy until that address answers"
            )
        return None

    async def _claim(self) -> None:
        """Take a shard that has no server, once one whose disk suits it has had its chance."""
        me, now = self._seat.node, time.monotonic()
        for shard in sorted(range(me.shards), key=me.checkpoint_of, reverse=True):
            record = self._registry.records.get(shard)
            if record and not await self._abandoned(shard, record):
                self._vacant.pop(shard, None)
                continue
            unsuited = self._seat.betters(shard) or (me.holds and shard not in me.holds)
            if unsuited and now < self._vacant.setdefault(shard, now) + DEFER_SECONDS:
                continue
            epoch = record.epoch + 1 if record else 1
            new = Record(epoch, me, instance=secrets.randbits(63), began=time.time())
            self._sought = Win(shard, new)
            await self._registry.swap(shard, record, new, unless_ended=True)
            return

    async def _abandoned(self, shard: int, record: Record) -> bool:
        """An old record may name this very server, which has nothing of that shard now."""
        holders = [node for node in record.holders if node != self._seat.node]
        nodes = self._registry.nodes
        if any(holder in nodes for holder in holders):
            return False
        for holder in holders:
            succeeded = any(node.address == holder.address for node in nodes)
            if not succeeded and not await _refuses(holder):
                self._seat.say(
                    f"shard {shard} stays with {holder.address}, which is silent but may be alive; "
                    f"if it is gone, run `aps stop --force {self._registry.where}` and start again"
                )
                return False
        return True


async def _refuses(node: Node) -> bool:
    """A frozen process still accepts connections, and a host that is cut off says nothing."""
    with contextlib.suppress(OSError):
        try:
            async with asyncio.timeout(ASK_SECONDS):
                (await connect(parse_one(node.address))).close()
        except ConnectionRefusedError:
            return True
    return False
