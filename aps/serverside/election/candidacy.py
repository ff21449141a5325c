"""The decisions of a server with no shard of its own: to succeed its primary, or to claim one."""

import asyncio
import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from aps.base import runtime
from aps.base.address import parse_one
from aps.discovery.records import Node, Record
from aps.protocol.messages import Welcome
from aps.serverside.backup.standby import Standby
from aps.serverside.election.seat import ASK_SECONDS, GLANCE_SECONDS, REVIVED, Absence, Seat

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
        self._vacant: dict[int, float] = {}  # since when

    async def decide(self, *, may_claim: bool) -> Win | None:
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

    async def _unlist(self) -> None:
        """It has no values, so no record may say that it can take over."""
        for shard, record in self._registry.records.items():
            if record.backup == self._seat.node:
                await self._registry.swap(shard, record, replace(record, backup=None))

    async def _succeed(self, standby: Standby) -> Win | None:
        """Its primary's feed has ended. It keeps its values until another is seen to have them."""
        registry, seat, instance = self._registry, self._seat, standby.standing.instance
        if standby.whole and not any(r.backup == seat.node for r in registry.records.values()):
            await registry.refresh()  # its listing may be newer than what the watch has brought
        if standby.whole and instance in registry.known:
            shard, latest = registry.known[instance]
            named = (latest.epoch, latest.backup) == (standby.standing.epoch, seat.node)
            listed = named and registry.records.get(shard) == latest
            holder = await seat.find_holder(latest, GLANCE_SECONDS if listed else ASK_SECONDS)
            struck = isinstance(holder, Welcome) and holder.backup != seat.node.number
            win = Win(shard, latest.succeeded_by(seat.node), latest.primary)
            struck = struck or await self._board.behind_folder(latest.began)
            if listed and not struck and standby.whole:
                self._sought = win
                await registry.swap(shard, latest, win.record, unless_ended=True)
                return self._won()
            if not listed and not struck and self._board.full:
                if holder is not Absence.GONE:
                    return self._wait_for(latest.primary, shard, holder)
                if await seat.may_revive(instance) and standby.whole:
                    seat.say(REVIVED.format(shard=shard))
                    return win  # and its tenure writes the record
        self._sought = None
        self._board.stand_down()
        return None

    def _wait_for(self, primary: Node, shard: int, answer: Welcome | Absence) -> Win | None:
        if answer is Absence.SILENT:
            self._seat.say(
                f"etcd doesn't list this server as the backup of shard {shard}, and "
                f"{primary.address} is silent but may be alive; it keeps its copy meanwhile"
            )
        return None

    async def _claim(self) -> None:
        """Take a shard that has no server, once one whose disk suits it has had its chance."""
        me, now = self._seat.node, runtime.now()
        for shard in sorted(range(me.shards), key=me.checkpoint_of, reverse=True):
            record = self._registry.records.get(shard)
            if not await self._is_free(shard, record):
                self._vacant.pop(shard, None)
                continue
            unsuited = self._seat.betters(shard) or (me.holds and shard not in me.holds)
            if unsuited and now < self._vacant.setdefault(shard, now) + DEFER_SECONDS:
                continue
            epoch = record.epoch + 1 if record else 1
            new = Record(
                epoch, me, instance=runtime.current().random_id(), began=runtime.current().time()
            )
            self._sought = Win(shard, new)
            await self._registry.swap(shard, record, new, unless_ended=True)
            return

    async def _is_free(self, shard: int, record: Record | None) -> bool:
        """Those that it has seen holding the shard count too, if etcd has forgotten them."""
        registry = self._registry
        seen = [last for its, last in registry.known.values() if its == shard]
        newest = max(seen, key=lambda each: each.began, default=None)
        holders = list(record.holders if record else ())
        if newest and registry.has_forgotten(newest.instance):
            holders += [node for node in newest.holders if not await self._seat.is_empty(node)]
        return await self._abandoned(shard, [node for node in holders if node != self._seat.node])

    async def _abandoned(self, shard: int, holders: list[Node]) -> bool:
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
                (await runtime.current().connect(parse_one(node.address))).close()
        except ConnectionRefusedError:
            return True
    return False
