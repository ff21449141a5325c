"""The I/O around the election's rules: it gathers a view, answers their questions, and acts."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from aps.base import runtime
from aps.base.address import Place, parse_one
from aps.base.errors import ApsError, CheckpointError, LimitError, UnavailableError
from aps.base.tasks import Tasks
from aps.discovery.records import LENT, Ending, Node, Record
from aps.protocol.messages import Hello, Kind
from aps.serverside.backup.ops import Standing
from aps.serverside.election import actions as do
from aps.serverside.election import candidacy, tenure
from aps.serverside.election.candidacy import Backing, Candidate
from aps.serverside.election.presence import Presence
from aps.serverside.election.tenure import Serving, Tenure
from aps.serverside.election.view import (
    BehindFolder,
    Greet,
    Question,
    Trained,
    Unanswered,
    Undeposed,
    View,
)
from aps.serverside.primary import Primary
from aps.serverside.roles import Roles, Spare
from aps.serverside.settings import Settings
from aps.transport.dial import dial
from aps.transport.stream import Handler

PERIOD = 0.5
SETTLE_SECONDS = 3.0  # to become a backup, before it says that it is serving regardless
DISK_SECONDS = 0.5  # no disk holds up a failover for longer

T = TypeVar("T")


class Election:
    """It decides whenever `changed` is set, and twice a second. It alone makes a server primary.

    `on_ended` is called if the job is stopped while etcd gives this server no shard.
    """

    def __init__(
        self,
        presence: Presence,
        roles: Roles,
        settings: Settings,
        changed: asyncio.Event,
        on_ended: Callable[[Ending], None],
    ) -> None:
        self.presence, self._registry, self._node = presence, presence.registry, presence.node
        self._roles, self._settings, self._changed = roles, settings, changed
        self._on_ended, self._tasks = on_ended, Tasks(settings.on_fault)
        self.tenure: Tenure | None = None  # while it is a primary
        self._sought: do.Take | None = None
        self._deferring_since: float | None = None
        self._deferred_to = frozenset[Node]()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self.presence)
            stack.push_async_callback(self.resign)
            self.start()
            deadline = runtime.now() + SETTLE_SECONDS
            while not self._settled() and runtime.now() < deadline:
                await asyncio.sleep(0.01)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    @property
    def heir(self) -> Node | None:
        """The server that should be this primary's backup."""
        if not self.tenure or self.tenure.displaced:
            return None
        return self.presence.view({}).backups().get(self.tenure.shard)

    @property
    def backed_up(self) -> bool:
        """Does etcd say that this primary's backup may take over?"""
        me = self._serving()
        return bool(me and me.listed and me.true_record in self._registry.records.values())

    def start(self) -> None:
        self._tasks.start(self._run())
        self._tasks.start(self.presence.keep_alive())

    async def resign(self) -> None:
        """Decide nothing more. The record stays if there is a backup to take over."""
        await self._tasks.close()

    async def end_job(self, *, force: bool) -> None:
        with contextlib.suppress(ApsError):
            await self._registry.end(force=force)

    async def prepare_last_save(self) -> None:
        def rule(view: View) -> bool:
            return bool((me := self._serving()) and tenure.may_save_alone(view, me))

        alone = await self._consult(rule) if self._registry.trouble else False
        if alone and self._roles.primary:
            self._roles.primary.feed.drop()

    def _settled(self) -> bool:
        records = self._registry.records
        view = self.presence.view({})
        vacancy = any(shard not in records for shard in range(self._node.shards))
        wanted = self._node in view.backups().values()
        return (
            bool(self.tenure)
            or view.listed_for() is not None
            or not (vacancy or wanted or self._node.lent)
        )

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._step()
            except ApsError as error:
                self.presence.say(str(error))
                await asyncio.sleep(PERIOD / 5)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PERIOD):  # 3.11's wait_for can swallow a cancellation
                    await self._changed.wait()

    async def _step(self) -> None:
        recorded = any(record.primary == self._node for record in self._registry.records.values())
        if (ending := self._registry.ending(self._node)) and not (recorded and self.tenure):
            self._on_ended(ending)
            if ending.force or not self._roles.full:
                return
        action = await self._consult(self._decide)
        deferring = isinstance(action, do.Defer)
        self._deferring_since = (self._deferring_since or runtime.now()) if deferring else None
        self.presence.say(action.say)
        await self._act(action)

    async def _consult(self, rule: Callable[[View], T]) -> T:
        """Nothing is awaited between the rule's last run and its result, so that is up to date."""
        answers: dict[Question[Any], Any] = {}
        while True:
            since, saves = self._deferring_since, bool(self._settings.folder)
            deferred = runtime.now() - since if since else 0.0
            view = self.presence.view(answers)
            try:
                return rule(
                    dataclasses.replace(view, full=self._roles.full, saves=saves, deferred=deferred)
                )
            except Unanswered as open_:
                question = open_.question
            answers[question] = await self._answer(question)

    def _decide(self, view: View) -> do.Action:
        if me := self._serving():
            return tenure.decide(view, me)
        may_claim = self.presence.trusts_etcd and not self._registry.ending(self._node)
        candidate = Candidate(backing=self._backing(), sought=self._sought, may_claim=may_claim)
        return candidacy.decide(view, candidate)

    def _serving(self) -> Serving | None:
        if not (self.tenure and (primary := self._roles.primary)):
            return None
        feed = primary.feed
        return Serving(
            tenure=self.tenure,
            bound=bool(primary.job),
            has_share=primary.has_share,
            deferred_to=self._deferred_to,
            feeding=bool(feed.stream),
            lost=feed.lost,
            whole=feed.whole,
            listed=feed.listed,
        )

    def _backing(self) -> Backing | None:
        if not (backup := self._roles.backup):
            return None
        standing = backup.standing()
        return Backing(
            instance=standing.instance,
            epoch=standing.epoch,
            bound=bool(standing.job),
            whole=backup.may_take_over,
            lost=backup.stream.closed,
        )

    async def _answer(self, question: Question[Any]) -> object:
        primary = self._roles.primary
        match question:
            case Greet():
                return await self.presence.greet(question)
            case BehindFolder():
                return await self._behind_folder(question.began)
            case Undeposed():
                return primary and await primary.feed.confirmed()
            case Trained():
                return bool(primary and primary.trained)
        await self._registry.refresh()
        return None

    async def _behind_folder(self, began: float) -> bool:
        role, folder = self._roles.current, self._settings.folder
        if folder and self._roles.full and not isinstance(role, Spare):
            with contextlib.suppress(TimeoutError, CheckpointError):
                async with asyncio.timeout(DISK_SECONDS):
                    if (highest := await folder.run(folder.highest)) > role.standing().begun:
                        _, manifest = await folder.run(partial(folder.read, highest))
                        return manifest.time > began  # and not a copy from an earlier run
        return False

    async def _act(self, action: do.Action) -> None:
        records = self._registry.records
        match action:
            case do.StandDown():
                self._stand_down()
            case do.Unlist(shard=shard):
                await self._registry.swap(
                    shard, records[shard], replace(records[shard], backup=None)
                )
            case do.Claim(shard=shard, epoch=epoch):
                instance, now = runtime.current().random_id(), runtime.current().time()
                record = Record(epoch, self._node, instance=instance, began=now)
                await self._seek(do.Take(shard, record))
            case do.Seek():
                await self._seek(action.take)
            case do.Take():
                self._take(action)
            case _ if self.tenure and self._roles.primary:
                await self._act_as_primary(action, self.tenure, self._roles.primary)

    async def _act_as_primary(self, action: do.Action, place: Tenure, primary: Primary) -> None:
        match action:
            case do.GiveUp():
                self._deferred_to |= action.betters
                self._stand_down()
                await self._registry.swap(place.shard, self._registry.records[place.shard], None)
            case do.Displace():
                self.tenure = dataclasses.replace(place, displaced=True)
                primary.displace()
            case do.WriteRecord():
                primary.feed.listed = bool(action.backup)
                await self._write(place, action.backup)
            case do.DropBackup():
                await self._drop_backup(place, primary)
            case do.StartFeed() if primary.may_feed:
                await self._start_feed(place, primary, action.spare)

    def _stand_down(self) -> None:
        self.tenure = self._sought = None
        self._roles.become_spare()
        self._changed.set()

    async def _seek(self, take: do.Take) -> None:
        self._sought, old = take, self._registry.records.get(take.shard)
        await self._registry.swap(take.shard, old, take.record, unless_ended=True)

    def _take(self, take: do.Take) -> None:
        role, record = self._roles.current, take.record
        kind: Kind = "lent" if take.shard >= LENT else "founder"
        standing = Standing(record.instance, kind=kind, slot=take.shard)
        if take.predecessor:
            assert not isinstance(role, Spare)
            standing = role.standing()
        self.tenure, self._sought = Tenure(take.shard, record), None
        self._roles.become_primary(replace(standing, epoch=record.epoch))
        self._changed.set()

    async def _write(self, place: Tenure, backup: Node | None) -> bool:
        record = replace(place.record, backup=backup, serial=place.record.serial + 1)
        self.tenure = dataclasses.replace(place, record=record)
        return await self._registry.swap(
            place.shard, self._registry.records.get(place.shard), record
        )

    async def _drop_backup(self, place: Tenure, primary: Primary) -> None:
        feed = primary.feed
        # Even if the record doesn't show it: the swap fences off a listing that is on its way.
        if not feed.listed or await self._write(place, None):
            if feed.lost and feed.whole and primary.job and not self._registry.ending(self._node):
                self.presence.say(f"shard {place.shard} has lost its backup, and goes on alone")
            lasted = feed.whole
            feed.drop()
            await asyncio.sleep(0 if lasted else 1)  # one that can't hold it would fail again

    async def _start_feed(self, place: Tenure, primary: Primary, spare: Node) -> None:
        with contextlib.suppress(UnavailableError, LimitError):  # it may be dead, or taken
            where, hello = Place(parse_one(spare.address)), Hello("feed", spare.number)
            stream, _ = await dial(where, self._settings.access, hello, Handler(), 2 * PERIOD)
            if not primary.may_feed:
                return stream.close()
            self.tenure = dataclasses.replace(place, backup=spare)
            primary.feed.start(stream, spare.number)
        return None
