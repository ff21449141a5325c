"""A client's account of its own time."""

from collections import Counter
from time import perf_counter

from aps.stats import Effort, bucket


class Stopwatch:
    """Runs while anyone is inside its `with`. Another thread may read it."""

    __slots__ = ("_inside", "_state")

    def __init__(self) -> None:
        self._inside = 0
        self._state = 0.0, 0.0  # the total so far, and since when it has been running

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total + perf_counter() - since if since else total

    def start(self) -> None:
        if not self._inside:
            self._state = self._state[0], perf_counter()
        self._inside += 1

    def stop(self, *exception: object) -> None:
        self._inside -= 1
        if not self._inside:
            total, since = self._state
            self._state = total + perf_counter() - since, 0.0

    __enter__, __exit__ = start, stop


class Meter:
    """The client's loop keeps it, and the heartbeats' thread reads it."""

    def __init__(self) -> None:
        self.waiting, self.meeting = Stopwatch(), Stopwatch()
        self.writes = Counter[int]()  # by table
        self.refused = 0
        self._latencies: dict[int, int] = {}
        self._began = perf_counter()

    def finished(self, began: float) -> None:
        """Note that a call's transfers have ended."""
        microseconds, latencies = bucket(int((perf_counter() - began) * 1e6)), self._latencies
        latencies[microseconds] = latencies.get(microseconds, 0) + 1

    def take_latencies(self) -> dict[int, int]:
        taken, self._latencies = self._latencies, {}
        return taken

    def effort(self) -> Effort:
        # A step writes each of a model's tables once.
        steps, elapsed = max(self.writes.copy().values(), default=0), perf_counter() - self._began
        return Effort(steps, self.refused, elapsed, self.waiting.seconds, self.meeting.seconds)
