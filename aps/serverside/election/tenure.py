"""A primary's decisions: it keeps its record true, and its shard backed up."""

import asyncio
import contextlib

from msgspec.structs import replace

from aps.base import runtime
from aps.base.address import Place, parse_one
from aps.base.errors import LimitError, UnavailableError
from aps.discovery.records import Node, Record
from aps.discovery.registry import LEASE_SECONDS
from aps.protocol.messages import Hello, Welcome
from aps.serverside.election.seat import ASK_SECONDS, GLANCE_SECONDS, PERIOD, REVIVED, Absence, Seat
from aps.transport.dial import dial
from aps.transport.stream import Handler


class Tenure:
    """From taking a shard until the server stands down, which it does only by `decide`."""

    def __init__(self, seat: Seat, shard: int, record: Record, deferred_to: set[Node]) -> None:
        self.shard = shard
        self.backup: Node | None = None  # that the feed goes to
        self._seat, self._registry, self._feed = seat, seat.registry, seat.board.feed
        self._own = record  # the last that it wrote, or tried to
        self._deferred_to = deferred_to
        self._unlisted_since: float | None = None
        self._displaced = False

    @property
    def wanted(self) -> Node | None:
        """The server that should be its backup."""
        return None if self._displaced else self._seat.backups().get(self.shard)

    @property
    def backed_up(self) -> bool:
        """Does etcd say that the backup may take over?"""
        record = self._registry.records.get(self.shard)
        return bool(record and record.backup and self._is_true(record))

    async def decide(self) -> None:
        record, feed, own = self._registry.records.get(self.shard), self._feed, self._own
        if self._displaced:
            return None
        succeeded = feed.lost and self._latest.epoch > own.epoch
        if succeeded or not record or (record.primary, record.epoch) != (own.primary, own.epoch):
            return await self._contest(record)
        self._unlisted_since = None
        if not self._seat.board.desk.job and (betters := self._undeferred_betters()):
            self._deferred_to |= betters
            self._seat.board.stand_down()
            await self._registry.swap(self.shard, record, None)
        elif feed.stream and (feed.lost or self.wanted not in (None, self.backup)):
            await self._drop_backup(record)
        elif (feed.whole and not feed.listed) or not self._is_true(record):
            feed.listed |= feed.whole
            await self._write(record, self._listed)
        elif (wanted := self.wanted) and not feed.stream:
            await self._start_feed(wanted)
        return None

    async def prepare_last_save(self) -> None:
        """With etcd down, a dead backup can't be struck, and would keep the gate shut."""
        if self._feed.listed and self._feed.lost and self._registry.trouble:
            dead = await self._ask_backup(ASK_SECONDS) is Absence.GONE
            if dead and not await self._seat.board.behind_folder(self._own.began):
                self._feed.drop()

    @property
    def _latest(self) -> Record:
        """Of its instance of the shard, whatever etcd says now."""
        return self._registry.known.get(self._own.instance, (0, self._own))[1]

    @property
    def _listed(self) -> Node | None:
        return self.backup if self._feed.listed else None

    def _is_true(self, record: Record) -> bool:
        return record == replace(self._own, backup=self._listed)

    def _undeferred_betters(self) -> set[Node]:
        return self._seat.betters(self.shard) - self._deferred_to

    async def _write(self, old: Record | None, backup: Node | None) -> bool:
        self._own = replace(self._own, backup=backup, serial=self._own.serial + 1)
        return await self._registry.swap(self.shard, old, self._own)

    async def _start_feed(self, spare: Node) -> None:
        with contextlib.suppress(UnavailableError, LimitError):  # it may be dead, or taken
            place, hello = Place(parse_one(spare.address)), Hello("feed", spare.number)
            stream, _ = await dial(place, self._seat.access, hello, Handler(), 2 * PERIOD)
            self.backup = spare
            stream.hand_to(self._feed)
            self._feed.start(stream, spare.number)

    async def _drop_backup(self, record: Record) -> None:
        feed, seat = self._feed, self._seat
        if (
            feed.listed
            and feed.lost
            and isinstance(await self._ask_backup(GLANCE_SECONDS), Welcome)
        ):
            return self._stand_down()
        # Even if the record doesn't show it: the swap fences off a listing that is on its way.
        if not feed.listed or await self._write(record, None):
            running = seat.board.desk.job and not self._registry.ending(seat.node)
            if feed.lost and feed.whole and running:
                seat.say(f"shard {self.shard} has lost its backup, and goes on alone")
            lasted, self.backup = feed.whole, None
            feed.drop()
            await asyncio.sleep(0 if lasted else 1)  # one that can't hold it would fail again
        return None

    async def _contest(self, record: Record | None) -> None:
        """The record is missing, or another's. Either this server is deposed, or etcd is wrong."""
        self._unlisted_since = self._unlisted_since or runtime.now()
        if not await self._feed.confirmed():  # so its listed backup may have taken over
            if self._latest.epoch > self._own.epoch:
                return await self._follow_successor(self._latest)
            if isinstance(answer := await self._ask_backup(ASK_SECONDS), Welcome):
                return self._stand_down()
            if answer is Absence.SILENT and runtime.now() < self._unlisted_since + LEASE_SECONDS:
                return None  # if it has, it is about to write its own record again
        if record and record.primary != self._own.primary and not await self._outranks(record):
            return None
        if await self._seat.board.behind_folder(self._own.began):
            return self._give_way("the folder has a later checkpoint than this server's values")
        if await self._write(record, self._listed) and self._seat.board.full:
            self._seat.say(f"etcd had lost track of shard {self.shard}; this server still has it")
        return None

    async def _follow_successor(self, latest: Record) -> None:
        """It is deposed. Its values are out of date, but are kept until a successor answers."""
        seat = self._seat
        holder = await seat.find_holder(latest, ASK_SECONDS) if seat.board.full else None
        if holder is Absence.GONE and await seat.may_revive(latest.instance):
            seat.say(REVIVED.format(shard=self.shard))
            self._own, self.backup = latest.succeeded_by(seat.node), None
            seat.board.serve(self._own.epoch, seat.board.desk.standing())
            self._feed.drop()
        elif holder is not Absence.SILENT:
            self._stand_down()

    async def _outranks(self, record: Record) -> bool:
        """Should the record be this server's? If it surely shouldn't, the server gives way."""
        registry, desk, own = self._registry, self._seat.board.desk, self._own
        if not desk.job:
            self._stand_down()
            return False
        rival = await self._seat.ask(record.primary, record.instance, ASK_SECONDS)
        if rival is Absence.SILENT and record.primary in registry.nodes:
            self._seat.say(
                f"etcd gives shard {self.shard} to {record.primary.address}, which this server "
                "can't reach; it goes on serving its own workers"
            )
            return False
        if not isinstance(rival, Welcome) or not rival.job:
            return True
        if record.instance == own.instance:
            wins = (own.epoch, own.serial) > (record.epoch, record.serial)
        elif own.instance in registry.known and not registry.has_forgotten(own.instance):
            wins = False  # it was replaced knowingly, having seemed dead or the lesser
        else:
            wins = (desk.trained, -own.began) > (rival.trained, -record.began)
        if not wins:
            self._give_way(f"etcd gives shard {self.shard} to {record.primary.address}")
        return wins

    async def _ask_backup(self, seconds: float) -> Welcome | Absence:
        """It answers only if it has taken over."""
        assert self.backup
        return await self._seat.ask(self.backup, self._own.instance, seconds)

    def _stand_down(self) -> None:
        self._seat.say(f"another server has taken over shard {self.shard}; this is now a spare")
        self._seat.board.stand_down()

    def _give_way(self, reason: str) -> None:
        """Another has gone on as this shard. Values that no checkpoint has are still kept."""
        board = self._seat.board
        if not board.desk.trained:
            return self._stand_down()
        self._displaced, self.backup = True, None
        self._seat.say(
            f"{reason}. This server keeps its own values, but new clients won't find it in etcd; "
            f"read what you need from {self._own.primary.address}, and then stop it"
        )
        return board.displace()
