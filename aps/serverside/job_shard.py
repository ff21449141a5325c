"""A primary's part in a job."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from aps.base.errors import CheckpointError, MismatchError
from aps.base.tasks import Tasks
from aps.protocol import messages as m
from aps.serverside.backup.feed import Feed
from aps.serverside.backup.ops import Standing, Unstage
from aps.serverside.checkpoint.saver import Saver
from aps.serverside.connections import Connections
from aps.serverside.contacts import Contacts
from aps.serverside.follower import Follower
from aps.serverside.leader import Leader
from aps.serverside.metrics import Metrics
from aps.serverside.moves import receiver
from aps.serverside.moves.balancer import Host
from aps.serverside.moves.receiver import Receiver
from aps.serverside.moves.vitals import Reporter
from aps.serverside.overflow import Overflows
from aps.serverside.replica import Replica
from aps.serverside.requests.tables import Answer, TableRequests
from aps.serverside.settings import Settings
from aps.store.cut import ShardCuts
from aps.store.store import Store
from aps.transport.stream import Stream

log = logging.getLogger("aps")

NO_FOLDER = "the job keeps checkpoints, but this server has no --checkpoint-dir, so none is saved"


class Parts(NamedTuple):
    """What a `Primary` lends its `JobShard`."""

    feed: Feed
    connections: Connections
    metrics: Metrics
    vitals: Reporter
    on_dismissal: Callable[[], None]  # the job has no more use for what this server holds
    on_loss: Callable[[str], None]  # another server's share is gone


class JobShard:
    """It does what the lead's events ask of a primary, beyond changing the replica, and reports.

    The first shard of a job gets those events from its own `Leader`, and any other from a
    `Follower`. Either gives them to the replica, in order and once each. A server that has come
    to a running job has one from the start, and is `outside` until a move gives it a share.
    """

    def __init__(self, store: Store, settings: Settings, standing: Standing, parts: Parts) -> None:
        feed, connections = parts.feed, parts.connections
        self.replica = Replica(store, standing, feed, self._on_event)
        self.done = False  # the lead has said that every worker has come and gone
        self._store, self._settings, self._standing = store, settings, standing
        self._parts, self._connections, self._metrics = parts, connections, parts.metrics
        self._tasks, self._overflows = Tasks(settings.on_fault), Overflows(store)
        self.cuts = ShardCuts(store, self._report_soon)
        self._saver = Saver(
            self.replica, self.cuts.checkpoint, settings.folder, feed.gate, self._overflows,
            self._tasks, self._report_soon, self.contacts,
        )  # fmt: skip
        self._tables = TableRequests(self.replica, connections.send)
        self._receiver = Receiver(self.replica, feed.gate, self.contacts, self._is_unwilling)
        self._silence = dict.fromkeys(store.sessions, 0.0)  # since each one's last heartbeat
        self._reaching: dict[tuple[int, int], int] = {}  # (session, request) waits for an event
        self._leader: Leader | None = None
        self.events: Leader | Follower
        if store.index:
            self.events = Follower(
                self.replica, settings, feed.gate, self._report, self._on_verdict
            )
        else:
            host = Host(self.contacts, connections.send_all, self._on_verdict, parts.on_loss)
            self.events = Leader(self.replica, settings, connections.send, self._report, host)
            self._leader = self.events
        if self.founding.saves and not settings.folder and standing.kind == "founder":
            log.warning(NO_FOLDER)

    @property
    def job(self) -> tuple[m.ServerId, ...]:
        return self._standing.job

    @property
    def founding(self) -> m.Founding:
        return self._standing.founding

    @property
    def outside(self) -> bool:
        """It has no share, and no client has any business with it."""
        return self._store.index == m.OUTSIDE

    @property
    def claim(self) -> m.Claim:
        store = self._store
        generation = m.OUTSIDE if self.outside else store.placement.generation
        return m.Claim(
            generation, store.staging.move.id if store.staging else 0, bool(store.frozen)
        )

    @property
    def placed(self) -> m.Placed | None:
        """What clients must be told, if this is the lead of a job that has moved."""
        placement = self._store.placement
        moved = self._leader and placement.generation
        return m.Placed(self.job, placement, self.founding) if moved else None

    @property
    def ranks(self) -> list[int]:
        members = self._leader.lead.members.values() if self._leader else ()
        return [member.rank for member in members if member.rank is not None and member.present]

    @property
    def trained(self) -> bool:
        return self._store.age != self._standing.founded_with

    @property
    def sealed(self) -> bool:
        return self._saver.sealed

    @property
    def owes_farewell(self) -> bool:
        """Has some shard yet to hear that the job is saved, or done?"""
        untold = self._leader is not None and not self._leader.delivered
        return untold and (self.done or bool(self._settings.folder))

    def standing(self) -> Standing:
        return self.events.complete(replace(self._standing, saved=False))

    def begin(self, restoration: str | None) -> None:
        if self._leader:
            self._leader.begin(restoration)

    def take_over(self) -> None:
        self._tasks.start(self._saver.check_folder())
        if self._leader:
            self._leader.take_over()

    async def seal(self) -> None:
        if self.outside:
            return
        if self._settings.folder or (self.founding.saves and self._standing.kind != "founder"):
            await self._saver.seal(lambda: self.events.silence)
        elif self.founding.saves:
            raise CheckpointError(NO_FOLDER)

    def request(self, session: int, number: int, body: m.Message) -> Answer:
        if isinstance(body, receiver.ASKED):
            return self._receiver.answer(body)
        if isinstance(body, m.Measure):
            return self._measure(body.peers)
        if isinstance(body, m.WritePart):
            return self._saver.take_part(body)
        if self.outside and not isinstance(body, m.Reach):
            return None  # the client is about to hear of the move, and will ask elsewhere
        if self._tables.takes(body):
            return self._tables.answer(session, number, body)
        if isinstance(body, m.Missing):
            return self._require_missing(body.instances)
        if isinstance(body, m.Reach):
            self._reaching[session, number] = body.event
            self._answer_reaching()
        elif self._leader:
            self._leader.request(session, number, body)
        else:
            raise MismatchError(f"this is not the job's lead; list {self.job[0].address} first")
        return None

    def contacts(self) -> Contacts:
        return Contacts(self._settings, self.events.lead_address)

    def heartbeat(self, session: int, beat: m.Heartbeat) -> m.Status:
        if session in self._silence:
            self._silence[session] = 0.0
        return self._leader.heartbeat(session, beat) if self._leader else m.Status()

    def note_presence(self, session: int, up: bool) -> None:
        if not up:
            self._reaching = {key: e for key, e in self._reaching.items() if key[0] != session}
        if self._leader:
            self._leader.note_presence(session, up)

    def note_dismissal(self, ranks: tuple[int, ...]) -> None:
        if self._leader:
            self._leader.note_dismissal(ranks)

    def hear_follower(self, stream: Stream, report: m.Following) -> None:
        if self._leader:
            self._leader.hear_follower(stream, report)
        elif report.claim.generation == m.OUTSIDE:
            why = f"it was told to join a server that isn't the lead; join {self.job[0].address}"
            stream.send(m.Verdict(report.claim, member=False, why=why))

    def learn_of_lead(self, bind: m.Bind) -> None:
        if isinstance(self.events, Follower):
            self.events.learn(bind.lead, bind.job[0].address)

    def add_to(self, report: m.Report, survey: m.Survey) -> m.Report:
        return replace(
            report,
            shard=replace(report.shard, overflows=self._overflows.report()),
            lead=self._leader and self._leader.survey(survey),
            identity=self.founding.identity,
            regrouped=bool(self.placed or self.founding.regrouped),
            saving=report.saving and self._standing.saving,
        )

    def tick(self, seconds: float) -> None:
        for session in self._silence:
            self._silence[session] += seconds
        self._overflows.tick((self._metrics.received, self._standing.applied))
        self.events.tick(seconds)

    def close(self) -> None:
        self.events.close()
        self._tasks.cancel()
        self._saver.close()
        self._tables.close()
        self.cuts.end()

    def _is_unwilling(self) -> bool:
        return self.outside and bool(self._parts.vitals.leaving or self._settings.leaving())

    async def _measure(self, peers: tuple[m.ServerId, ...]) -> m.Measured:
        with self.contacts() as contacts:
            return await self._parts.vitals.link_meter.measure(peers, contacts)

    async def _require_missing(self, instances: tuple[int, ...]) -> m.Done:
        peers = self._settings.peers
        for server in (server for server in self.job if server.instance in instances):
            if await self.events.hears(server.instance):
                raise MismatchError(
                    f"the job's server {server.address} is still running", server=server.address
                )
            if peers and await peers.may_be_alive(server.instance):
                raise MismatchError(
                    f"the job's server {server.address} is silent but may be alive",
                    server=server.address,
                )
        return m.Done()

    def _report(self) -> m.Following:
        saver, patience = self._saver, self._settings.evict_after
        return m.Following(
            instance=self._standing.instance,
            epoch=self._standing.epoch,
            event=self._standing.applied,
            suspects=[session for session, quiet in self._silence.items() if quiet > patience],
            hold_ups=self._store.round_index.hold_ups(),
            snapshot_cut=self.cuts.snapshot.report(),
            checkpoint_cut=self.cuts.checkpoint.report(),
            save=saver.report and replace(saver.report),
            wish=saver.wish,
            vitals=self._parts.vitals.read(self._standing, backed_up=self._parts.feed.covers),
            claim=self.claim,
        )

    def _report_soon(self) -> None:
        self._tasks.soon(self.events.report)

    def _on_verdict(self, verdict: m.Verdict) -> None:
        self._parts.vitals.hear(verdict)
        if (claim := self.claim) != verdict.claim:
            return
        if not (verdict.member or self.outside):
            self._parts.on_dismissal()
        elif verdict.move_over and not claim.frozen and verdict.member != self.outside:
            self.replica.apply(Unstage(claim.move))

    def _on_moved(self) -> None:
        """Clients open their tables again, on connections that are for this placement."""
        self.cuts.end()
        self._connections.close_data()
        self._silence = {s: self._silence.get(s, 0.0) for s in self._store.sessions}
        if placed := self.placed:
            self._connections.send_all(placed)
        if self.outside:
            self._tasks.soon(self._parts.on_dismissal)
        elif self._standing.kind != "founder":
            share = self._store.placement.shares[self._store.index]
            self._parts.vitals.say(f"this server now holds {share:.0%} of the job")

    def _on_event(self, number: int, event: m.Event) -> None:
        self.events.applied(number, event)
        self.cuts.apply(event)
        self._saver.apply(event)
        match event:
            case m.Admitted():
                self._silence[event.session] = 0.0
            case m.Ended():
                del self._silence[event.session]
                self._connections.end(event)
                self._metrics.forget(event.session)
            case m.Moved():
                self._on_moved()
            case m.Stopped():
                self.done = True
                self._settings.on_stop(m.Stop(), None)
        self._answer_reaching()

    def _answer_reaching(self) -> None:
        for (session, number), event in list(self._reaching.items()):
            if event <= self._standing.applied:
                del self._reaching[session, number]
                self._connections.send(
                    session, number, self._standing.refusals.get(event, m.Done())
                )
