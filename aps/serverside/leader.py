"""The first shard's extra work: it runs the lead, and gives every shard the lead's events."""

import logging
import math
from collections.abc import Callable, Collection
from functools import partial

from msgspec.structs import replace

from aps.base import runtime
from aps.base.tasks import Tasks
from aps.control import image
from aps.control.catalog import CatalogEntry
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.protocol.job import index_of
from aps.protocol.reports import JobReport
from aps.serverside.backup.ops import Decided, Standing
from aps.serverside.contacts import HERE
from aps.serverside.event_log import EventLog
from aps.serverside.journal import Journal
from aps.serverside.moves.balancer import Balancer, Host
from aps.serverside.moves.losses import Losses
from aps.serverside.moves.pool import Pool
from aps.serverside.replica import Replica
from aps.serverside.settings import Settings
from aps.transport.stream import Stream

log = logging.getLogger("aps")

HEARTBEAT_SECONDS = 2.0  # within which a live client has sent one


class Leader:
    """The I/O around `control.lead.Lead`, which has none.

    Each call gives the lead one input, and then carries out all that it has decided. The events go
    to this shard's replica, and so to its backup, before any other shard or client hears of them.
    While a move has the job frozen, the lead gets no input: requests wait, and its clock stands.
    """

    # Of the lead, as a `Follower` has them
    silence, lead_address = 0.0, HERE

    def __init__(
        self,
        replica: Replica,
        settings: Settings,
        send: Callable[[int, int, m.Message], None],
        report: Callable[[], m.Following],
        host: Host,
    ) -> None:
        standing, self._folder = replica.standing, settings.folder
        self._replica, self._send, self._report, self._host = replica, send, report, host
        self._journal, self._closed, self._last_said = Journal(), False, 0
        self.lead = Lead(
            replica.store.placement,
            exit_when_done=settings.exit_when_done,
            patience=settings.evict_after,
            save_every=settings.checkpoint_every if settings.folder else 0,
            on_news=self._journal.on_news,
        )
        entries = (
            CatalogEntry(t.id, t.declaration, t.initialiser, t.home, standing.applied)
            for t in replica.store.tables.values()
        )
        image.impose(self.lead, standing.lead or image.LeadImage(), entries)
        self._journal.enrol_all(self.lead)
        self._log = EventLog(replica, self._hear, settings.on_fault)
        self._postponed: list[Callable[[], None]] = []
        self._tasks, self._last_heartbeat = Tasks(settings.on_fault), -math.inf
        self._pool = pool = Pool(replica)
        self._balancer = Balancer(
            self.lead, pool, replica, settings, self._journal, host, self.carry_out
        )
        self._losses = Losses(pool, replica, settings, self._has_clients, host.on_loss)

    @property
    def delivered(self) -> bool:
        return self._log.delivered

    def complete(self, standing: Standing) -> Standing:
        """With what only the lead's backup needs."""
        return replace(standing, kept=list(self._log.kept), lead=image.image_of(self.lead))

    def begin(self, restoration: str | None) -> None:
        if loss := self._replica.standing.founding.loss:
            self._journal.note("loss", loss[0].upper() + loss[1:])
        if restoration:
            log.warning("%s", restoration)
            self._journal.note("restore", restoration[0].upper() + restoration[1:])
        elif self._folder:
            log.warning("%s has no checkpoint, so the job starts afresh", self._folder.path)
        else:
            log.info("the job starts afresh")

    def take_over(self) -> None:
        self._journal.note_failover(0)
        self.lead.take_over()
        self.carry_out()

    def request(self, session: int, number: int, body: m.Message) -> None:
        if isinstance(body, m.Dialled):
            self._pool.hear_dialled(body)
            return self._send(session, number, m.Done())
        if isinstance(body, m.Leave) and body.last:
            self._journal.hear(session, body.last)
        return self._give(self.lead.request, session, number, body)

    def note_dismissal(self, ranks: Collection[int]) -> None:
        """Those workers' launcher has ended them, so they have left and not died."""
        for member in list(self.lead.members.values()):
            if member.rank in ranks and member.disconnected is not None:
                self._give(self.lead.end, member.session, "it left", m.Leave())
        self._journal.note_dismissal(ranks)

    def heartbeat(self, session: int, beat: m.Heartbeat) -> m.Status:
        self._journal.hear(session, beat)
        if beat.client:
            self._last_heartbeat = runtime.now()
        return self.lead.heartbeat(session)

    def note_presence(self, session: int, up: bool) -> None:
        self._give(self.lead.connected if up else self.lead.disconnected, session)

    def hear_follower(self, stream: Stream, report: m.Following) -> None:
        self._note_vitals(stream, report)
        if index_of(self._replica.standing.job, report.instance) is not None:
            self._log.hear(stream, report)
        if verdict := self._pool.verdict(report):
            stream.send(verdict)

    async def hears(self, instance: int) -> bool:
        return await self._log.hears(instance)

    def report(self) -> None:
        """This shard reports to the lead as any other does."""
        if not self._closed:
            self._note_vitals(None, report := self._report())
            self._hear(report)
            if verdict := self._pool.verdict(report):
                self._host.on_verdict(verdict)

    def survey(self, survey: m.Survey) -> JobReport:
        report = self._journal.read(self.lead, survey)
        return replace(report, shares=self._pool.report())

    def applied(self, number: int, event: m.Event) -> None:
        self._log.append(number, event)
        self._journal.on_event(event)
        if isinstance(event, m.Moved):
            followers = self._pool.members()[1:]
            self._log.regroup(event, {s.instance: k.stream if k else None for s, k in followers})
        elif isinstance(event, m.Saved) and event.error:
            log.warning("%s", event.error)
        elif isinstance(event, m.Saved) and event.final and event.checkpoint > self._last_said:
            self._last_said, where = event.checkpoint, self._folder and self._folder.path
            log.warning("saved checkpoint %d in %s", event.checkpoint, where)

    def tick(self, seconds: float) -> None:
        if not self.lead.moves.frozen:
            self.lead.tick(seconds)
        self._pool.tick(seconds)
        self.report()
        self._journal.tick(self.lead)

    def close(self) -> None:
        self._closed = True
        self._tasks.cancel()

    def carry_out(self) -> None:
        events, answers = self.lead.take()
        if events or answers:
            state = image.image_of(self.lead) if self._replica.fed else None
            self._replica.apply(Decided(events, state, self._log.last_delivered))
        for answer in answers:
            self._send(*answer)
        if self._postponed and not self.lead.moves.frozen:
            postponed, self._postponed = self._postponed, []
            for call in postponed:
                self._give(call)

    def _give(self, call: Callable[..., None], *arguments: object) -> None:
        if self.lead.moves.frozen:
            self._postponed.append(partial(call, *arguments))
        else:
            call(*arguments)
            self.carry_out()

    def _has_clients(self) -> bool:
        return runtime.now() < self._last_heartbeat + HEARTBEAT_SECONDS

    def _note_vitals(self, stream: Stream | None, report: m.Following) -> None:
        """A job that never moves runs neither of these tasks."""
        self._pool.hear(stream, report)
        unsettled = report.claim.generation != 0 or (report.vitals and report.vitals.leaving)
        if unsettled and not self._tasks:
            self._tasks.start(self._balancer.run())
            self._tasks.start(self._losses.run())

    def _hear(self, report: m.Following) -> None:
        if self.lead.moves.frozen:
            return
        job = self._replica.standing.job
        index = [server.instance for server in job].index(report.instance)
        if self.lead.has_failed_over(report):
            self._journal.note_failover(index)
        for session in report.suspects:
            if member := self.lead.members.get(session):
                address = job[index].address
                reason = f"server {address} heard nothing from it for --evict-after seconds"
                log.warning("evicted %r: %s", member.name, reason)
                self.lead.end(session, reason)
        self.lead.hear(report)
        self.carry_out()
