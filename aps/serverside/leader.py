"""The first shard's extra work: it runs the lead, and gives every shard the lead's events."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from aps.control import image
from aps.control.catalog import CatalogEntry
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.protocol.reports import JobReport
from aps.serverside.backup.ops import Decided, Standing
from aps.serverside.event_log import EventLog
from aps.serverside.journal import Journal
from aps.serverside.replica import Replica
from aps.serverside.settings import Settings
from aps.transport.stream import Stream

log = logging.getLogger("aps")


class Leader:
    """The I/O around `control.lead.Lead`, which has none.

    Each call gives the lead one input, and then carries out all that it has decided. The events go
    to this shard's replica, and so to its backup, before any other shard or client hears of them.
    """

    silence = 0.0  # of the lead, as a `Follower` has it

    def __init__(
        self,
        replica: Replica,
        settings: Settings,
        send: Callable[[int, int, m.Message], None],
        report: Callable[[], m.Following],
    ) -> None:
        standing, self._folder = replica.standing, settings.folder
        self._replica, self._job, self._send, self._report = replica, standing.job, send, report
        self._journal, self._closed, self._last_said = Journal(), False, 0
        self.lead = Lead(
            len(standing.job),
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

    @property
    def delivered(self) -> bool:
        return self._log.delivered

    def complete(self, standing: Standing) -> Standing:
        """With what only the lead's backup needs."""
        return replace(standing, kept=list(self._log.kept), lead=image.image_of(self.lead))

    def begin(self, restoration: str | None) -> None:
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
        if isinstance(body, m.Leave) and body.last:
            self._journal.hear(session, body.last)
        self.lead.request(session, number, body)
        self.carry_out()

    def heartbeat(self, session: int, beat: m.Heartbeat) -> m.Status:
        self._journal.hear(session, beat)
        return self.lead.heartbeat(session)

    def note_presence(self, session: int, up: bool) -> None:
        (self.lead.connected if up else self.lead.disconnected)(session)
        self.carry_out()

    def hear_follower(self, stream: Stream, report: m.Following) -> None:
        self._log.hear(stream, report)

    async def hears(self, instance: int) -> bool:
        return await self._log.hears(instance)

    def report(self) -> None:
        """This shard reports to the lead as any other does."""
        if not self._closed:
            self._hear(self._report())

    def survey(self, survey: m.Survey) -> JobReport:
        return self._journal.read(self.lead, survey)

    def applied(self, number: int, event: m.Event) -> None:
        self._log.append(number, event)
        self._journal.on_event(event)
        if isinstance(event, m.Saved) and event.error:
            log.warning("%s", event.error)
        elif isinstance(event, m.Saved) and event.final and event.checkpoint > self._last_said:
            self._last_said, where = event.checkpoint, self._folder and self._folder.path
            log.warning("saved checkpoint %d in %s", event.checkpoint, where)

    def tick(self, seconds: float) -> None:
        self.lead.tick(seconds)
        self.report()
        self._journal.tick(self.lead)

    def close(self) -> None:
        self._closed = True

    def carry_out(self) -> None:
        events, answers = self.lead.take()
        if events or answers:
            state = image.image_of(self.lead) if self._replica.fed else None
            self._replica.apply(Decided(events, state, self._log.last_delivered))
        for answer in answers:
            self._send(*answer)

    def _hear(self, report: m.Following) -> None:
        index = [server.instance for server in self._job].index(report.instance)
        if self.lead.has_failed_over(report):
            self._journal.note_failover(index)
        for session in report.suspects:
            if member := self.lead.members.get(session):
                address = self._job[index].address
                reason = f"server {address} heard nothing from it for --evict-after seconds"
                log.warning("evicted %r: %s", member.name, reason)
                self.lead.end(session, reason)
        self.lead.hear(report)
        self.carry_out()
