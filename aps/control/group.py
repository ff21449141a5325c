"""The workers of one table: their ranks, how many there are, and their barriers."""

import itertools
from dataclasses import dataclass, field


@dataclass(eq=False)
class Member:
    """A session, as the lead sees it.

    One whose connection has been gone for a moment is no longer `present`. Nobody waits for it,
    but its session lasts until eviction, so that it can come back and resume exactly.
    """

    session: int
    name: str
    group: "Group"
    admitted: int  # the event
    rank: int | None = None  # a reader has none
    present: bool = True
    disconnected: float | None = None  # for how long
    barrier: int = 0  # the latest that it has come to
    configured: int = 0  # its latest request to configure
    metrics: dict[str, float] = field(default_factory=dict)


class Group:
    def __init__(self, name: str) -> None:
        self.name = name
        self.members: dict[int, Member] = {}  # by session, readers included
        self.barriers = 0  # passed so far
        self.waiting: set[tuple[int, int]] = set()  # (session, request) at the next barrier
        self.announced = 0  # the size that its members were last told
        self._expected = 0
        self._ranks_seen: set[int] = set()

    @property
    def workers(self) -> list[Member]:
        return [m for m in self.members.values() if m.rank is not None and m.present]

    @property
    def missing(self) -> int:
        """How many of the expected workers have never joined."""
        return max(self._expected - len(self._ranks_seen), 0)

    @property
    def size(self) -> int:
        return len(self.workers) + self.missing

    def add_worker(self, member: Member, rank: int | None, expected: int) -> None:
        if not self.barriers:  # later barriers wait for the live workers only
            self._expected = max(self._expected, expected)
        taken = {worker.rank for worker in self.workers}
        if rank is None or rank in taken:
            # While some are missing, a newcomer is one of them, rather than a replacement.
            taken |= self._ranks_seen if self.missing else set()
            rank = next(free for free in itertools.count() if free not in taken)
        member.rank, member.barrier = rank, self.barriers
        self._ranks_seen.add(rank)
        self.members[member.session] = member

    def remove(self, member: Member) -> None:
        del self.members[member.session]
        self.waiting = {asker for asker in self.waiting if asker[0] != member.session}
        if not self.missing and all(m.rank is None for m in self.members.values()):
            # The next workers to come are a new crew, with a first barrier of their own.
            self.barriers, self._expected, self._ranks_seen = 0, 0, set()

    def laggards(self) -> list[str]:
        """Whom the next barrier is waiting for."""
        names = [worker.name for worker in self.workers if worker.barrier <= self.barriers]
        if self.missing:
            names.append(f"{self.missing} of {self._expected} workers that have yet to join")
        return names

    def release(self) -> set[tuple[int, int]]:
        """Pass the barrier if everyone is at it. Return the requests to answer."""
        if not self.waiting or self.laggards():
            return set()
        self.barriers += 1
        released, self.waiting = self.waiting, set()
        return released
