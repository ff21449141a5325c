"""The launchers that run a job's workers, and the ranks that each has been given."""

import itertools
from collections.abc import Collection

from aps.base import limits
from aps.protocol import messages as m


class Reservations:
    """The lead's primary has one, whether or not the job has begun.

    A launcher repeats its request for as long as it runs, so a new lead soon knows them all. One
    that is silent for `patience` seconds is forgotten. A server that was `launched` gives out no
    rank until it has heard which ones its own launcher has.
    """

    def __init__(self, patience: float, *, launched: bool) -> None:
        self._patience, self._closed_for = patience, patience if launched else 0
        self._ranks: dict[int, tuple[int, ...]] = {}  # by session
        self._silence: dict[int, float] = {}

    def reserve(self, session: int, asked: m.Reserve, taken: Collection[int]) -> m.Reserved:
        """`taken` has the ranks of the job's workers, whoever started them."""
        if asked.ranks:
            self._closed_for = 0
        if self._closed_for > 0:
            return m.Reserved((), len(self._ranks))
        if asked.done:
            self._forget(session)
            return m.Reserved((), len(self._ranks))
        if session not in self._ranks:
            used = {*taken, *itertools.chain(*self._ranks.values())}
            limits.at_most(len(used) + asked.count, limits.SESSIONS, "workers", "use fewer")
            free = (rank for rank in itertools.count() if rank not in used)
            self._ranks[session] = asked.ranks or tuple(itertools.islice(free, asked.count))
        self._silence[session] = 0.0
        return m.Reserved(self._ranks[session], len(self._ranks) - 1)

    def tick(self, seconds: float) -> None:
        self._closed_for -= seconds
        for session in list(self._silence):
            self._silence[session] += seconds
            if self._silence[session] > self._patience:
                self._forget(session)

    def _forget(self, session: int) -> None:
        self._ranks.pop(session, None)
        self._silence.pop(session, None)
