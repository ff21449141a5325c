"""The servers that report to the lead: those of the job, and those that wait for a share."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from aps.base import limits, runtime
from aps.base.errors import ApsError
from aps.protocol import messages as m
from aps.protocol.job import index_of
from aps.protocol.reports import ShareReport
from aps.serverside.replica import Replica
from aps.transport.stream import Stream

PRESENT_SECONDS = 2.0  # since its last report, for a server to be moved to or from
FORGET_SECONDS = 10.0  # for one that has no share


OPEN_A_PORT = "If it is behind NAT or a firewall, open a port, and give --port and --advertise"


@dataclass(eq=False)
class Candidate:
    vitals: m.Vitals
    stream: Stream | None  # the lead has none to itself
    arrived: float
    epoch: int = 0
    silence: float = 0.0
    dialled: float = 0.0  # when the lead reached it, if it has
    dialled_from: set[str] = field(default_factory=set)  # the machines whose clients have, since
    shunned: bool = False  # some client can't reach it, so its share must go
    new: bool = True  # it has never had a share
    why: str = ""  # it has none
    failures: int = 0
    aside_until: float = 0.0
    margin: float = 1.0  # lowered when its share proves larger than planned, since keys move whole
    wished: float = 0.0  # when it began to ask to be drained
    refusal: tuple[int, m.Refusal] | None = None  # with the wish that it answers

    @property
    def server(self) -> m.ServerId:
        return self.vitals.server

    @property
    def present(self) -> bool:
        return self.silence < PRESENT_SECONDS and not (self.stream and self.stream.closed)

    @property
    def leaving(self) -> bool:
        return self.shunned or bool(self.vitals.leaving and not self.refused)

    @property
    def refused(self) -> m.Refusal | None:
        return self.refusal[1] if self.refusal and self.refusal[0] == self.vitals.leaving else None

    def is_due(self) -> bool:
        return self.present and runtime.now() >= self.aside_until

    def set_aside(self, why: str) -> None:
        """For twice as long each time."""
        self.why, self.failures, self.dialled = why, self.failures + 1, 0.0
        self.aside_until = runtime.now() + min(2**self.failures, 300)


class Pool:
    """The `Leader` gives it every report, and the `Balancer` chooses among its candidates.

    None of it goes to a backup: a new lead has heard it all again within a moment.
    """

    def __init__(self, replica: Replica) -> None:
        self.candidates: dict[int, Candidate] = {}  # by instance
        self.move = 0  # that is under way
        self._store, self._standing = replica.store, replica.standing

    def members(self) -> list[tuple[m.ServerId, Candidate | None]]:
        """In the job's order, and under the job's names for them."""
        return [(server, self.candidates.get(server.instance)) for server in self._standing.job]

    def leavers(self) -> list[Candidate]:
        return [each for _, each in self.members() if each and each.leaving]

    def refuse_drains(self, error: ApsError, patience: float = 0) -> None:
        """Those that were asked for at least `patience` seconds ago."""
        for each in self.leavers():
            if runtime.now() >= each.wished + patience:
                each.refusal, each.shunned = (each.vitals.leaving, m.Refusal.of(error)), False

    def outsiders(self) -> Iterator[Candidate]:
        members = {server.instance for server in self._standing.job}
        return (each for instance, each in self.candidates.items() if instance not in members)

    def hear(self, stream: Stream | None, report: m.Following) -> None:
        if not (vitals := report.vitals):
            return
        if not (known := self.candidates.get(report.instance)):
            limits.at_most(len(self.candidates) + 1, limits.SERVERS, "servers", "lend fewer")
            known = self.candidates[report.instance] = Candidate(vitals, stream, runtime.now())
        if report.epoch >= known.epoch:
            if not known.leaving or vitals.leaving != known.vitals.leaving:
                known.wished = runtime.now()
            known.vitals, known.stream, known.epoch = vitals, stream, report.epoch
            known.silence = 0.0

    def hear_dialled(self, dialled: m.Dialled) -> None:
        if not (known := self.candidates.get(dialled.instance)) or not known.present:
            return
        if dialled.reached:
            known.dialled_from.add(dialled.machine)
        elif known.server.kind != "founder":
            known.set_aside(f"client {dialled.client} can't dial it. {OPEN_A_PORT}")
            known.shunned = index_of(self._standing.job, dialled.instance) is not None

    def verdict(self, report: m.Following) -> m.Verdict | None:
        member = index_of(self._standing.job, report.instance) is not None
        over, known = report.claim.move not in (0, self.move), self.candidates.get(report.instance)
        verdict = m.Verdict(report.claim, member, over)
        if member and known and known.refused:
            return replace(verdict, refusal=known.refusal)
        if known and not member and report.claim.generation == m.OUTSIDE:
            return replace(verdict, why=known.why)
        return verdict if over or not member else None

    def tick(self, seconds: float) -> None:
        for candidate in self.candidates.values():
            candidate.silence += seconds
        for each in [each for each in self.outsiders() if each.silence > FORGET_SECONDS]:
            del self.candidates[each.server.instance]

    def report(self) -> list[ShareReport]:
        job, shares = self._standing.job, self._store.placement.shares
        waiting = [
            (each.server, 0.0)
            for each in self.outsiders()
            if each.present and not each.vitals.leaving
        ]
        return [self._report(*pair) for pair in (*zip(job, shares, strict=True), *waiting)]

    def _report(self, server: m.ServerId, share: float) -> ShareReport:
        known = self.candidates.get(server.instance)
        rate, why = (known.vitals.link.rate, known.why) if known else (0, "")
        lent = server.kind == "lent"
        return ShareReport(
            server.instance, server.address, lent, share, rate or None, "" if share else why
        )
