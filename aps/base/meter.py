"""A client's account of its own time."""

from collections import defaultdict

import numpy as np

from aps.base import runtime
from aps.base.stats import Effort, histogram


class Stopwatch:
    """Runs while anyone is inside its `with`. Another thread may read it."""

    __slots__ = ("_inside", "_now", "_state")

    def __init__(self) -> None:
        self._now = runtime.current().monotonic
        self._inside = 0
        self._state = 0.0, 0.0  # the total so far, and since when it has been running

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total + self._now() - since if since else total

    def start(self, since: float = 0.0) -> None:
        if not self._inside:
            self._state = self._state[0], since or self._now()
        self._inside += 1

    def stop(self, *exception: object) -> None:
        self._inside -= 1
        if not self._inside:
            total, since = self._state
            self._state = total + self._now() - since, 0.0

    __enter__, __exit__ = start, stop


class Meter:
    """The client's loop keeps it, and the heartbeats' thread reads it."""

    def __init__(self) -> None:
        self.now = runtime.current().monotonic  # looked up once, since every step reads it
        self.waiting, self.meeting = Stopwatch(), Stopwatch()
        self.writes = defaultdict[int, int](int)  # by table
        self._refused = 0
        self.latencies: list[float] = []  # of the calls since the last heartbeat
        self._began = self.now()

    def count_refusal(self) -> None:
        """A write held NaN or infinity, and was not applied."""
        self._refused += 1

    def forget_refusals(self) -> None:
        self._refused = 0

    def take_latencies(self) -> dict[int, int]:
        """A histogram, in microseconds. Sorting them all at once spares each step the work."""
        taken, self.latencies = self.latencies, []
        return histogram(np.array(taken) * 1e6)

    def effort(self) -> Effort:
        # A step writes each of a model's tables once.
        steps = max(self.writes.copy().values(), default=0)
        elapsed = self.now() - self._began
        return Effort(steps, self._refused, elapsed, self.waiting.seconds, self.meeting.seconds)
