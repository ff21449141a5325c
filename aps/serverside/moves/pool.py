"""The servers that report to the lead: those of the job, and those that wait for a share."""

from collections.abc import Iterator
from dataclasses import dataclass

from aps.base import limits, runtime
from aps.protocol import messages as m
from aps.protocol.job import index_of
from aps.protocol.reports import ShareReport
from aps.serverside.replica import Replica
from aps.transport.stream import Stream

PRESENT_SECONDS = 2.0  # since its last report, for a server to be moved to or from
FORGET_SECONDS = 10.0  # for one that has no share


@dataclass
class Candidate:
    vitals: m.Vitals
    stream: Stream | None  # the lead has none to itself
    arrived: float
    epoch: int = 0
    silence: float = 0.0
    dialled: bool = False  # the lead has reached it
    new: bool = True  # it has never had a share
    why: str = ""  # it has none, or can't be drained
    unfit_until: float = 0.0
    failures: int = 0
    fit: float = 1.0  # lowered when its share proves larger than planned, since keys move whole
    refused: int = 0  # its wish to be drained

    @property
    def server(self) -> m.ServerId:
        return self.vitals.server

    @property
    def present(self) -> bool:
        return self.silence < PRESENT_SECONDS and not (self.stream and self.stream.closed)

    @property
    def leaving(self) -> bool:
        return self.vitals.leaving not in (0, self.refused)

    def set_aside(self, why: str) -> None:
        """For twice as long each time."""
        self.why, self.failures, self.dialled = why, self.failures + 1, False
        self.unfit_until = runtime.now() + min(2**self.failures, 300)


class Pool:
    """The `Leader` gives it every report, and the `Balancer` chooses among its candidates.

    None of it goes to a backup: a new lead has heard it all again within a moment.
    """

    def __init__(self, replica: Replica) -> None:
        self.candidates: dict[int, Candidate] = {}  # by instance
        self.move = 0  # that is under way
        self._store, self._standing = replica.store, replica.standing

    def members(self) -> list[Candidate | None]:
        """In the job's order."""
        return [self.candidates.get(server.instance) for server in self._standing.job]

    def outsiders(self) -> Iterator[Candidate]:
        members = {server.instance for server in self._standing.job}
        return (each for instance, each in self.candidates.items() if instance not in members)

    def hear(self, stream: Stream | None, report: m.Following) -> None:
        known = self.candidates.get(report.instance)
        if report.vitals and not known:
            limits.at_most(len(self.candidates) + 1, limits.SERVERS, "servers", "lend fewer")
            known = self.candidates[report.instance] = Candidate(
                report.vitals, stream, runtime.now()
            )
        if report.vitals and known and report.epoch >= known.epoch:
            known.vitals, known.stream, known.epoch = report.vitals, stream, report.epoch
            known.silence = 0.0

    def verdict(self, report: m.Following) -> m.Verdict | None:
        member = index_of(self._standing.job, report.instance) is not None
        over = report.claim.move not in (0, self.move)
        known = self.candidates.get(report.instance)
        refused = known.refused if known and known.refused == known.vitals.leaving else 0
        if member and not (over or refused):
            return None
        why = known.why if known and (refused or report.claim.generation == m.OUTSIDE) else ""
        return m.Verdict(report.claim, member, over, why, refused)

    def tick(self, seconds: float) -> None:
        for candidate in self.candidates.values():
            candidate.silence += seconds
        for each in [each for each in self.outsiders() if each.silence > FORGET_SECONDS]:
            del self.candidates[each.server.instance]

    def report(self) -> list[ShareReport]:
        job, shares = self._standing.job, self._store.placement.shares
        waiting = [
            (each.server, 0.0) for each in self.outsiders() if each.present and not each.leaving
        ]
        return [self._report(*pair) for pair in (*zip(job, shares, strict=True), *waiting)]

    def _report(self, server: m.ServerId, share: float) -> ShareReport:
        known = self.candidates.get(server.instance)
        rate, why = (known.vitals.link.rate, known.why) if known else (0, "")
        lent = server.kind == "lent"
        return ShareReport(
            server.instance, server.address, lent, share, rate or None, "" if share else why
        )
