"""The workers of one table or key-value store: their ranks, their barriers and their roster."""

import itertools

from msgspec import Struct

from aps.base.errors import MismatchError
from aps.control.controller import Dispatcher
from aps.protocol import reports
from aps.protocol.messages import Roster, Status, Told
from aps.spec.consistency import Consistency
from aps.spec.plan import Plan

PLANS_KEPT = 16  # finished ones, for workers that have yet to hear so


class Member(Struct, eq=False):
    """A session, as the lead sees it.

    One whose connection has been gone for a moment is no longer `present`. Nobody waits for it,
    but its session lasts until eviction, so that it can come back and resume exactly.
    """

    session: int
    name: str
    group: str
    admitted: int  # the event
    rank: int | None = None  # a reader has none
    present: bool = True
    disconnected: float | None = None  # for how long
    barrier: int = 0  # the latest that it has come to
    configured: int = 0  # its latest request for a change
    displaced: int | None = None  # how many workers the last in its rank had expected
    machine: str = ""
    attached: bool = False  # some table has fitted it


class Group(Struct, eq=False, dict=True):
    """The `Lead` keeps one for each name, for as long as that has members or tables.

    Its fields cross to a backup. The three other attributes are rebuilt there.
    """

    name: str
    consistency: Consistency | None = None  # until a worker names one, or makes a table
    members: dict[int, Member] = {}  # by session, readers included
    paced: bool = False  # its workers go in rounds, so shards need its roster
    published: Roster | None = None
    barriers: int = 0  # passed so far
    seen: dict[int, int] = {}  # by rank, how many workers it expected

    def __post_init__(self) -> None:
        self.controllers: list[Dispatcher] = []  # all but the last have finished
        self.waiting: set[tuple[int, int]] = set()  # (session, request) at the next barrier
        self.announced = Status()  # what its members were last told

    @property
    def workers(self) -> list[Member]:
        return [m for m in self.members.values() if m.rank is not None and m.present]

    @property
    def expected(self) -> int:
        return max(self.seen.values(), default=0)

    @property
    def missing(self) -> int:
        """How many of the expected workers have never joined."""
        return max(self.expected - len(self.seen), 0)

    @property
    def size(self) -> int:
        return len(self.workers) + self.missing

    @property
    def roster(self) -> Roster:
        """A worker that waits at a barrier or for an order holds up no round."""
        able = (worker.session for worker in self.workers if worker.barrier <= self.barriers)
        working = tuple(session for session in able if not self.awaits_order(session))
        return Roster(self.name, working, bool(self.missing))

    def report(self) -> reports.GroupReport:
        progress = self.controllers[-1].progress if self.controllers else None
        return reports.GroupReport(
            self.name, self.consistency, len(self.workers), self.missing, progress
        )

    def require(self, consistency: Consistency | None) -> None:
        if consistency and self.consistency not in (None, consistency):
            raise MismatchError(
                f"the workers of {self.name!r} use {self.consistency}, but this client asks for "
                f"{consistency}; use the same consistency, or another table=",
                table=self.name,
            )

    def adopt(self, consistency: Consistency | None) -> None:
        self.consistency = self.consistency or consistency
        self.paced |= bool(self.consistency and self.consistency.lag is not None)

    def add_worker(self, member: Member, rank: int | None, expected: int) -> None:
        taken = {worker.rank for worker in self.workers}
        if rank is None or rank in taken:
            # While some are missing, a newcomer is one of them, rather than a replacement.
            taken |= set(self.seen) if self.missing else set()
            rank = next(free for free in itertools.count() if free not in taken)
        member.rank, member.barrier = rank, self.barriers
        member.displaced = self.seen.get(rank)
        # Once a barrier has been passed, only the live workers are waited for.
        self.seen[rank] = max(self.seen.get(rank, 0), 0 if self.barriers else expected)
        self.members[member.session] = member

    def remove(self, member: Member, *, refused: bool) -> None:
        del self.members[member.session]
        self.waiting = {asker for asker in self.waiting if asker[0] != member.session}
        self.dismiss(member)
        if refused and member.rank is not None and not self.barriers:  # as if it had never come
            self.seen.pop(member.rank, None)
            if member.displaced is not None:
                self.seen[member.rank] = member.displaced
        if not self.missing and all(m.rank is None for m in self.members.values()):
            # The next workers to come begin afresh, with a first barrier of their own.
            self.barriers, self.seen = 0, {}

    def controller(self, plan: Plan) -> Dispatcher:
        for controller in self.controllers:
            if controller.follows(plan):
                return controller
        if self.controllers and not self.controllers[-1].finished:
            self.controllers[-1].require(plan)
        self.controllers = [*self.controllers[-PLANS_KEPT:], Dispatcher(plan)]
        return self.controllers[-1]

    def orders(self) -> list[tuple[int, int, Told]]:
        away = {session for session, _ in self.waiting}
        return [order for controller in self.controllers for order in controller.orders(away)]

    def dismiss(self, member: Member) -> None:
        for controller in self.controllers:
            controller.dismiss(member.session)

    def awaits_order(self, session: int) -> bool:
        assignee = self.controllers[-1].assignees.get(session) if self.controllers else None
        return bool(assignee and assignee.request is not None)

    def laggards(self) -> list[Member]:
        """The workers that have joined, but are not yet at the next barrier."""
        return [worker for worker in self.workers if worker.barrier <= self.barriers]

    def release(self) -> set[tuple[int, int]]:
        """Pass the barrier if everyone is at it. Return the requests to answer."""
        if not self.waiting or self.missing or self.laggards():
            return set()
        self.barriers += 1
        released, self.waiting = self.waiting, set()
        return released
