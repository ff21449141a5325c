"""The role of a server that answers for a shard."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any

from msgspec.structs import replace

from aps.base.errors import ApsError, CheckpointError, ProtocolError, UnavailableError
from aps.base.tasks import Tasks
from aps.protocol import messages as m
from aps.protocol.job import evicted, require_same
from aps.protocol.reports import Saving
from aps.serverside.backup.feed import Feed
from aps.serverside.backup.ops import Standing
from aps.serverside.connections import Connections, ControlConnection
from aps.serverside.contacts import HERE
from aps.serverside.job_shard import JobShard, Parts
from aps.serverside.metrics import Metrics
from aps.serverside.moves.vitals import Reporter
from aps.serverside.requests import founding
from aps.serverside.requests.tables import Answer
from aps.serverside.reservations import Reservations
from aps.serverside.settings import Settings
from aps.store.store import Store
from aps.transport.stream import Stream

log = logging.getLogger("aps")


class Primary:
    """It admits connections, routes each request by its subject, and feeds the backup.

    `Roles` makes it and gives it connections. The server and its election say when it must stop.
    It has a `shard` from when a client binds it into a job, or from the start if it has taken over.
    In a job with backups, every connection's replies wait at the feed's gate.
    """

    def __init__(self, store: Store, settings: Settings, standing: Standing) -> None:
        self.instance, self.epoch = standing.instance, standing.epoch
        self._unbound = standing.afresh()
        self.connections = Connections(settings.evict_after, self._hear, self._note_presence)
        self.feed = Feed(store, self.standing, self.connections.release, settings.on_change)
        self.metrics, self.vitals = Metrics(store), Reporter(store, settings)
        self._store, self._settings = store, settings
        self._tasks, self._binding = Tasks(settings.on_fault), asyncio.Lock()
        self._reservations = Reservations(settings.evict_after, launched=settings.launched)
        self._founders: m.Servers = ()  # and `_loss` too, for the client that begins a job
        self._loss = ""
        self._lead_address = str((settings.offer and settings.offer.lead) or HERE)
        self._inherited_saved, self._was_reset = standing.saved, False
        self._just_restored = False  # and no client has connected to write since
        self.shard: JobShard | None = None
        if standing.job and (store.index != m.OUTSIDE or store.staging):
            self.shard = self._join(standing)
            self.shard.take_over()
        else:
            self._empty()

    @property
    def job(self) -> tuple[m.ServerId, ...]:
        return self.shard.job if self.shard else ()

    @property
    def trained(self) -> bool:
        """Does it hold anything that it didn't restore?"""
        return bool(self.shard and self.shard.trained)

    @property
    def saved(self) -> bool:
        """Does a checkpoint hold every write that it has taken?"""
        untouched = self._inherited_saved and not self.metrics.received
        return untouched or self._just_restored or bool(self.shard and self.shard.sealed)

    @property
    def has_share(self) -> bool:
        """Or is ready to take one, at the lead's next event."""
        staging = self._store.staging
        return bool(self.shard and (not self.shard.outside or (staging and staging.ready)))

    @property
    def leads(self) -> bool:
        return bool(self.shard and not self._store.index)

    @property
    def may_feed(self) -> bool:
        """A spare catches up with only the store, so it must not begin during a move."""
        return not (self._store.staging or self._store.frozen)

    def standing(self) -> Standing:
        return self.shard.standing() if self.shard else self._unbound.afresh()

    def introduce(self, welcome: m.Welcome, hello: m.Hello) -> m.Welcome:
        claim, control = self.shard.claim if self.shard else m.Claim(), hello.role == "control"
        return replace(
            welcome,
            instance=self.instance,
            epoch=self.epoch,
            job=self.job,
            identity=self.shard.founding.identity if self.shard else 0,
            standby=False,
            backup=self.feed.node if self.feed.listed else 0,
            trained=hello.role == "replica" and self.trained,  # it takes a while to work out
            generation=claim.generation,
            moving=claim.frozen,
            regrouped=bool(self.shard and self.shard.founding.regrouped),
            placed=self.shard.placed if self.shard and control else None,
            founders=() if self.shard else self._founders,
            loss="" if self.shard else self._loss,
        )

    def admit(self, stream: Stream, hello: m.Hello, origin: str) -> None:
        if hello.role == "data" and hello.session not in self._store.sessions:
            raise evicted()
        stream.gate = self.feed.gate if self._settings.replicated else None
        if hello.role == "data" and self.shard:
            self._just_restored = False
            parts = self.shard.replica, self.feed, self.metrics
            self.connections.add_data(stream, hello.session, origin, parts)
        else:
            session = hello.session if hello.role == "control" else None
            self.connections.add_control(stream, session, origin)

    async def save(self) -> None:
        """Have the job saved before this server exits, if it keeps checkpoints."""
        if self.shard:
            await self.shard.seal()

    def keep_saved(self) -> bool:
        """If it is `saved`, it stays so: another shard's failover would let writes go on."""
        if saved := self.saved:
            self.halt()
        return saved

    def halt(self) -> None:
        """Take no more writes, ever."""
        self.feed.halt()

    def release_writes(self) -> None:
        """Go on with the writes that were held for a busy device."""
        self.connections.release()

    async def hand_over(self, *, saved: bool) -> bool:
        """Return whether a backup now answers for the shard."""
        return await self.feed.hand_over(saved=saved)

    def displace(self) -> None:
        """Go on serving whoever finds it, but leave the backup and the folder to another."""
        self.feed.drop()
        if folder := self._settings.folder:
            folder.step_aside(self.job[0].instance)

    def announce_stop(self) -> None:
        self.feed.drop()
        self.connections.send_all(m.Stopped())
        self.connections.send_to_servers(m.Stopped())

    def tick(self, seconds: float) -> None:
        if self.shard:
            self.shard.tick(seconds)
        self.feed.tick(seconds)
        self.connections.tick(seconds)
        self._reservations.tick(seconds)
        self.vitals.link_meter.tick()

    def close(self) -> None:
        self._leave_job()
        self.feed.drop()

    def _join(self, standing: Standing) -> JobShard:
        lent = self.feed, self.connections, self.metrics, self.vitals
        parts = Parts(*lent, self._on_dismissal, self._on_loss)
        return JobShard(self._store, self._settings, standing, parts)

    def _empty(self) -> None:
        """A founder then waits for a client to list it, and any other server for a share."""
        self._store.clear()
        self.shard, self.metrics = None, Metrics(self._store)
        self._inherited_saved = self._just_restored = False
        if self._unbound.kind != "founder" or self.vitals.leaving:
            self._store.index, lead = m.OUTSIDE, m.ServerId(0, self._lead_address)
            self.shard = self._join(replace(self._unbound.afresh(), job=(lead,)))
        self.feed.restart()

    def _on_dismissal(self) -> None:
        """Control connections stay, for whoever is waiting for the drain that this may end."""
        if not self.shard:
            return None
        if self._unbound.kind == "founder" and not self.vitals.leaving:
            return self._go_back("the job has lost a server, so this one goes back to a checkpoint")
        self._lead_address = str(self.shard.events.lead_address)
        self.connections.close_data()
        self._tasks.cancel()
        self.shard.close()
        self._empty()
        return None

    def _on_loss(self, fate: str) -> None:
        founders = tuple(server for server in self.job if server.kind == "founder")
        self._go_back(f"{fate}, so the job goes back to its last checkpoint without it")
        self._founders = founders
        self._loss = f"{fate}, so the writes after that checkpoint are lost"

    def _go_back(self, news: str) -> None:
        log.warning("%s", news)
        for session in self._store.sessions:
            self.connections.end(m.Ended(session, "it went back to its last checkpoint"))
        self._leave_job()
        self._was_reset = True
        self._empty()

    def _leave_job(self) -> None:
        self.connections.close()
        self._tasks.cancel()
        if self.shard:
            self.shard.close()

    def _note_presence(self, session: int, up: bool) -> None:
        if self.shard:
            self.shard.note_presence(session, up)

    def _hear(self, connection: ControlConnection, number: int, body: m.Message) -> None:
        session, shard = connection.session, self.shard
        if isinstance(body, m.Following):
            if shard:
                shard.hear_follower(connection.stream, body)
            elif body.claim != m.Claim():  # or that shard was bound first, and will report again
                why = "the job is going back" if self._loss else "the job has yet to begin"
                connection.stream.send(m.Verdict(body.claim, False, bool(body.claim.move), why))
        elif session is None:
            raise ProtocolError(f"a {type(body).__name__} message has no place here")
        elif isinstance(body, m.Heartbeat):
            connection.stream.send(shard.heartbeat(session, body) if shard else m.Status())
            self.connections.ping(session)
        else:
            self._request(session, number, body)

    def _request(self, session: int, number: int, body: m.Message) -> None:
        reply = partial(self.connections.send, session, number)

        async def later(work: Coroutine[Any, Any, m.Message | None]) -> None:
            try:
                if answer := await work:
                    reply(answer)
            except Exception as error:  # a plugin's code can fail in any way
                reply(m.Refusal.of(error))

        try:
            answer = self._route(session, number, body)
        except ApsError as error:
            answer = m.Refusal.of(error)
        if isinstance(answer, m.Message):
            reply(answer)
        elif work := answer:
            self._tasks.start(later(work)).add_done_callback(lambda _: work.close())

    def _route(self, session: int, number: int, body: m.Message) -> Answer:
        """These need no job. `JobShard.request` has the rest."""
        match body:
            case m.Stop():
                self._settings.on_stop(body, partial(self.connections.send, session, number))
                return None
            case m.Survey():
                return self._survey(body)
            case m.Browse() | m.ManifestText() | m.Vouch() | m.ReadPart():
                return founding.consult(self._store, self._settings, body)
            case m.Drain():
                self._settings.on_drain(partial(self.connections.send, session, number))
                return None
            case m.Filler():
                return m.Filler(bytes(body.wanted))
            case m.Introduce():
                self._founders = body.founders
                return m.Done()
            case m.Reserve():
                if body.dismissed and self.shard:
                    self.shard.note_dismissal(body.ranks)
                return self._reservations.reserve(
                    session, body, self.shard.ranks if self.shard else ()
                )
            case m.Bind():
                return self._bind(body)
            case m.Reset():
                return self._reset(body)
            case m.Save() if not self._settings.folder:
                raise CheckpointError("it keeps no checkpoints; start it with --checkpoint-dir")
        if not self.shard and self._was_reset:
            raise evicted("it went back to its last checkpoint")
        if not self.shard:
            raise ProtocolError("no worker has used this server yet")
        return self.shard.request(session, number, body)

    async def _bind(self, bind: m.Bind) -> m.Founding:
        async with self._binding:
            if self.shard and self.shard.claim.generation:
                raise evicted("it has moved")
            require_same(self.job, bind.job)
            if not self.shard:
                self._require_staying()
                before = self.standing()
                standing, news = await founding.found(self._store, self._settings, before, bind)
                self.shard, self._just_restored = self._join(standing), bool(news)
                self.shard.begin(news)
                self._loss = ""
                self.feed.restart()
            self.shard.learn_of_lead(bind)
            while self.feed.listed and not self.feed.whole:  # it lacks what was just restored
                await asyncio.sleep(0.01)
            return self.shard.founding

    def _reset(self, reset: m.Reset) -> m.Done | None:
        """It closes every connection, so the asker asks again, and is then answered."""
        if not (self.shard and reset.job == self.job) or self.shard.claim.generation:
            return m.Done()
        self._require_staying()
        self._go_back("another server has restarted, so this one goes back to a checkpoint too")
        return None

    def _require_staying(self) -> None:
        if self._settings.leaving():
            raise UnavailableError("it is exiting, so it joins no new job; try again in a moment")

    def _survey(self, survey: m.Survey) -> m.Report:
        feed, shard = self.feed, self.metrics.read(sample=survey.sample)
        backup = (1.0 if feed.whole else feed.progress) if feed.live else None
        saving = Saving() if self._settings.folder else None
        report = m.Report(self.instance, self.job, shard, None, 0, self.epoch, saving, backup)
        if self.shard and self.shard.outside:
            return replace(report, job=())
        return self.shard.add_to(report, survey) if self.shard else report
