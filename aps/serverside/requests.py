"""A server's control side: its place in a job, its sessions' requests, and the lead's events."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from aps.base import runtime
from aps.base.errors import ApsError, CheckpointError, LimitError, MismatchError, ProtocolError
from aps.base.tasks import Tasks
from aps.control import image
from aps.control.catalog import CatalogEntry
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.protocol.job import evicted, require_same
from aps.protocol.reports import Saving
from aps.serverside.backup.feed import Feed
from aps.serverside.backup.ops import Decided, Skip, Standing
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.restorer import begin, caught_up, consult, restoration
from aps.serverside.checkpoint.saver import Saver
from aps.serverside.event_log import EventLog, Follower
from aps.serverside.journal import Journal
from aps.serverside.metrics import Metrics
from aps.serverside.overflow import Overflows
from aps.serverside.settings import Settings
from aps.serverside.watches import watch
from aps.store.dense import DenseShard
from aps.store.rows import RowShard
from aps.store.store import Needs, Store

log = logging.getLogger("aps")

FAILURES_KEPT = 1024
NO_FOLDER = (
    "the job keeps checkpoints, but this server has no --checkpoint-dir, so none can be saved"
)


class Desk:
    """`send(session, number, body)` reaches a client, and `on_event` hears of each event."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        feed: Feed,
        standing: Standing,
        send: Callable[[int, int, m.Message], None],
        on_event: Callable[[m.Event], None],
    ) -> None:
        self.instance, self.epoch = standing.instance, standing.epoch
        self.job: tuple[m.ServerId, ...] = ()
        self.founding = m.Founding()
        self.lead: Lead | None = None
        self.events: EventLog | None = None
        self.gauges, self._census = Metrics(store), Journal()
        self._tasks, self._overflows = Tasks(settings.on_fault), Overflows(store)
        self.saver = Saver(
            store, settings.folder, feed.gate, self._overflows, self._tasks, self._tell_lead_soon
        )
        self._follower: Follower | None = None
        self._store, self._settings, self._feed = store, settings, feed
        self._send, self._on_event = send, on_event
        self._applied, self._founded_with = 0, 0
        self._inherited_saved = standing.saved
        self._failures: dict[int, ApsError] = {}  # by event, for the client that caused it
        self._reaching: dict[tuple[int, int], int] = {}  # (session, request) waits for an event
        self._silence: dict[int, float] = {}  # by session
        self._compiler = runtime.current().worker_thread("aps-compile")
        self._binding = asyncio.Lock()
        self._closed = self._done = False

    @property
    def owes_farewell(self) -> bool:
        """Has some shard yet to hear that the job is saved, or done?"""
        return bool(
            self.events and not self.events.delivered and (self._done or self._settings.folder)
        )

    @property
    def trained(self) -> bool:
        """Does it hold anything that it didn't restore?"""
        return bool(self.job) and self._store.age != self._founded_with

    @property
    def as_last_saved(self) -> bool:
        """Did it take over just after a checkpoint, with no write since?"""
        return self._inherited_saved and not self.gauges.received

    def standing(self) -> Standing:
        kept = list(self.events.kept) if self.events else []
        lead, saving = image.image_of(self.lead) if self.lead else None, self.saver.status
        place = self.instance, self.epoch, self.job, self.founding, self._applied
        return Standing(*place, kept, lead, saving, self.saver.begun, self._founded_with)

    def resume(self, standing: Standing) -> None:
        """Go on from where a primary stopped, if it was in a job."""
        if standing.job:
            self._take_place(standing)
            self._tasks.start(self.saver.check_folder())
            if self.lead:
                self._census.note_failover(0)
                self.lead.take_over()
                self._settle()

    async def save(self) -> None:
        """Have the job saved before this server exits, if it keeps checkpoints."""
        if self.founding.saves and not self._settings.folder:
            raise CheckpointError(NO_FOLDER)
        if self._settings.folder and self.job:
            await self.saver.seal(lambda: self._follower.silence if self._follower else 0.0)

    def request(self, session: int, number: int, body: m.Message) -> None:
        try:
            self._request(session, number, body)
        except ApsError as error:
            self._refuse(session, number, error)
        self._settle()

    def heartbeat(self, session: int, beat: m.Heartbeat) -> m.Status:
        if session in self._silence:
            self._silence[session] = 0.0
        self._census.hear(session, beat)
        return self.lead.heartbeat(session) if self.lead else m.Status()

    def connection(self, session: int, *, up: bool) -> None:
        """Note that a session's control connection has come or gone."""
        if not up:
            self._reaching = {key: e for key, e in self._reaching.items() if key[0] != session}
        if self.lead:
            (self.lead.connected if up else self.lead.disconnected)(session)
            self._settle()

    def tick(self, seconds: float) -> None:
        for session in self._silence:
            self._silence[session] += seconds
        if self.job:
            self._overflows.tick((self.gauges.received, self._applied))
        if self.lead:
            self.lead.tick(seconds)
            self._hear(self._report())
            self._census.tick(self.lead)

    def close(self) -> None:
        self._closed = True
        if self._follower:
            self._follower.close()
        self._tasks.cancel()
        self.saver.close()
        self._compiler.shutdown(cancel_futures=True)

    def _request(self, session: int, number: int, body: m.Message) -> None:
        match body:
            case m.Bind():
                self._later(session, number, self._bind(body))
            case m.Browse() | m.ManifestText() | m.Vouch():
                self._later(session, number, consult(self._store, self._settings.folder, body))
            case m.Survey():
                self._send(session, number, self._survey(body))
            case m.Save() if not self._settings.folder:
                raise CheckpointError("it keeps no checkpoints; start it with --checkpoint-dir")
            case _ if not self.job:
                raise ProtocolError("no worker has used this server yet")
            case m.Prepare():
                self._later(session, number, self._compile(self._store.check(body.table)))
            case m.Configure(trial=True) | m.Default(trial=True) | m.Equip(trial=True):
                self._later(session, number, self._compile(self._store.check(body)))
            case m.Fill():
                self._later(session, number, self._fill(self._store.table(body.table).shard))
            case m.Places():
                if self._feed.stream:
                    self._feed.send(Skip(session, body.rounds))
                self._send(session, number, m.Places(self._store.skip_rounds(session, body.rounds)))
            case m.Furthest():
                self._send(session, number, m.Furthest(self._store.round_index.furthest(session)))
            case m.Missing():
                self._later(session, number, self._require_missing(body.instances))
            case m.Watch() if session in self._store.sessions:
                watch(self._send, session, number, body.version, self._store.table(body.table))
            case m.Watch():
                raise evicted()
            case m.Reach():
                self._reaching[session, number] = body.event
            case m.Leave() if self.lead and body.last:
                self._census.hear(session, body.last)
                self.lead.request(session, number, body)
            case _ if self.lead:
                self.lead.request(session, number, body)
            case _:
                raise MismatchError(f"this is not the job's lead; list {self.job[0].address} first")

    def _later(self, session: int, number: int, work: Coroutine[Any, Any, m.Message]) -> None:
        async def answer() -> None:
            try:
                self._send(session, number, await work)
            except Exception as error:  # a plugin's code can fail in any way
                self._refuse(session, number, error)

        self._tasks.start(answer()).add_done_callback(lambda _: work.close())

    async def _compile(self, needs: Needs) -> m.Done:
        await asyncio.wrap_future(self._compiler.submit(needs.compile, self._store.backend))
        return m.Done()

    async def _fill(self, shard: DenseShard) -> m.Done:
        if isinstance(shard, RowShard):
            for block in range(len(shard.blocks)):
                shard.make_block(block)
                await caught_up(self._store.backend)
        return m.Done()

    async def _require_missing(self, instances: tuple[int, ...]) -> m.Done:
        link, may_be_alive = self.events or self._follower, self._settings.may_be_alive
        for server in (server for server in self.job if server.instance in instances):
            if link and await link.hears(server.instance):
                raise MismatchError(f"the job's server {server.address} is still running")
            if may_be_alive and await may_be_alive(server.instance):
                raise MismatchError(f"the job's server {server.address} is silent but may be alive")
        return m.Done()

    async def _bind(self, bind: m.Bind) -> m.Founding:
        async with self._binding:
            instances = [server.instance for server in bind.job]
            require_same(self.job, bind.job)
            if instances.count(self.instance) != 1:
                raise ProtocolError("this server is not in that job")
            if not self.job:
                index = instances.index(self.instance)
                self._found(bind, await begin(self._store, self._settings.folder, bind, index))
            if self._follower:
                self._follower.learn(bind.lead, bind.job[0].address)
            while self._feed.listed and not self._feed.whole:  # it lacks what was just restored
                await asyncio.sleep(0.01)
        return self.founding

    def _found(self, bind: m.Bind, restored: Manifest | None) -> None:
        founding, tables = bind.founding, [t.declaration for t in self._store.tables.values()]
        lead = image.restored(tables, restored.plans if restored else (), founding.highest)
        saving = Saving(restored.number, restored.time) if restored else None
        place = self.instance, self.epoch, bind.job, founding
        self._take_place(Standing(*place, 0, [], lead, saving, founding.highest, self._store.age))
        self._feed.restart()
        if restored and self.lead:
            log.warning("%s", text := restoration(founding, restored))
            self._census.note("restore", text[0].upper() + text[1:])
        elif self.lead and (folder := self._settings.folder):
            log.warning("%s has no checkpoint, so the job starts afresh", folder.path)

    def _take_place(self, standing: Standing) -> None:
        store, settings = self._store, self._settings
        self.job, self.founding, self._applied = standing.job, standing.founding, standing.applied
        self.saver.status, self.saver.begun = standing.saving or Saving(), standing.begun
        self._founded_with = standing.founded_with
        self._silence = dict.fromkeys(store.sessions, 0.0)
        if self.founding.saves and not settings.folder:
            log.warning(NO_FOLDER)
        store.snapshot_cut.on_news = store.checkpoint_cut.on_news = self._tell_lead_soon
        lead, *others = (server.instance for server in self.job)
        if store.index:
            self._follower = Follower(lead, settings, self._feed.gate, self._report, self._follow)
            return
        self.lead = Lead(
            len(self.job), exit_when_done=settings.exit_when_done, patience=settings.evict_after
        )
        self.lead.saves.every = settings.checkpoint_every if settings.folder else 0
        tables = store.tables.values()
        entries = (
            CatalogEntry(t.id, t.declaration, t.initialiser, t.home, self._applied) for t in tables
        )
        image.impose(self.lead, standing.lead or image.LeadImage(), entries)
        self._census.adopt(self.lead)
        self.events = EventLog(others, self._applied, self._hear, settings.on_fault)
        self.events.kept.extend(standing.kept if others else ())

    def _survey(self, survey: m.Survey) -> m.Report:
        feed, shard = self._feed, self.gauges.read(sample=survey.sample)
        shard = replace(shard, overflows=self._overflows.report())
        lead = self._census.read(self.lead, survey) if self.lead else None
        saving = self.saver.status if self._settings.folder else None
        backup = (1.0 if feed.whole else feed.progress) if feed.stream and not feed.lost else None
        return m.Report(
            self.instance, self.job, shard, lead, self.founding.identity, self.epoch, saving, backup
        )

    def _refuse(self, session: int, number: int, error: Exception) -> None:
        self._send(session, number, m.Refusal.of(error))

    def _report(self) -> m.Following:
        suspects = [s for s, quiet in self._silence.items() if quiet > self._settings.evict_after]
        save, wish = self.saver.report, self.saver.wish
        cuts = self._store.snapshot_cut.report(), self._store.checkpoint_cut.report()
        news = self._store.round_index.hold_ups(), *cuts, save and replace(save), wish
        return m.Following(self.instance, self._applied, suspects, *news, self.epoch)

    def _tell_lead_soon(self) -> None:
        tell = self._follower.report if self._follower else lambda: self._hear(self._report())
        self._tasks.soon(tell)

    def _hear(self, report: m.Following) -> None:
        if not self.lead or self._closed:
            return
        if self.lead.has_failed_over(report):
            self._census.note_failover([s.instance for s in self.job].index(report.instance))
        for session in report.suspects:
            if member := self.lead.members.get(session):
                server = next(server for server in self.job if server.instance == report.instance)
                reason = f"server {server.address} heard nothing from it for --evict-after seconds"
                log.warning("evicted %r: %s", member.name, reason)
                self.lead.end(session, reason)
        self.lead.hear(report)
        self._settle()

    def _follow(self, number: int, event: m.Event) -> None:
        if number == self._applied + 1:
            self._replicate([event])
            self._apply(event)
            self._settle()

    def _settle(self) -> None:
        """Carry out what the lead has decided, and answer whoever was waiting for it."""
        if self.lead and self.events:
            events, answers = self.lead.take()
            if events or answers:
                self._replicate(events)
            for event in events:
                self.events.append(self._applied + 1, event)
                self._census.on_event(event)
                self._apply(event)
            for answer in answers:
                self._send(*answer)
        for (session, number), event_number in list(self._reaching.items()):
            if event_number <= self._applied:
                del self._reaching[session, number]
                failure = self._failures.get(event_number)
                self._send(session, number, m.Refusal.of(failure) if failure else m.Done())

    def _replicate(self, events: list[m.Event]) -> None:
        if self._feed.stream:
            kept = self.events.kept if self.events else None
            delivered, lead = kept[0][0] - 1 if kept else self._applied, self.lead
            self._feed.send(Decided(events, image.image_of(lead) if lead else None, delivered))

    def _apply(self, event: m.Event) -> None:
        self._applied += 1
        last = isinstance(event, m.Saved) and event.final and not self.saver.sealed
        try:
            self._store.apply(event)
        except (ApsError, MemoryError) as error:
            # Changes are checked first, so this one lost a race with another, or with the system.
            short = LimitError("the server is out of memory; add servers")
            self._failures[self._applied] = error if isinstance(error, ApsError) else short
            if len(self._failures) > FAILURES_KEPT:
                del self._failures[min(self._failures)]
        if isinstance(event, m.Admitted):
            self._silence[event.session] = 0.0
        elif isinstance(event, m.Ended):
            del self._silence[event.session]
            self.gauges.blocked.pop(event.session, None)
        elif isinstance(event, m.Saved) and self.lead and (event.error or last):
            where = self._settings.folder and self._settings.folder.path
            log.warning("%s", event.error or f"saved checkpoint {event.checkpoint} in {where}")
        self._done |= isinstance(event, m.Stopped)
        self.saver.apply(event, self.founding, self.job[0].instance)
        self._on_event(event)
