"""How a worker has lately spent its time, from totals that it and the servers keep."""

from collections import deque

from aps.base.stats import Effort
from aps.dashboard.snapshot import Shares, Worker

WINDOW = 20.0  # seconds
STEPS = 3  # the window grows until it holds this many, or is this many times as long


class Pace:
    def __init__(self, earlier: Effort, effort: Effort, held: float) -> None:
        # Servers don't know how long they had held it by then, so take it as in proportion.
        share = earlier.waiting / effort.waiting if effort.waiting else 0
        self._totals = deque([(earlier, share * held)])

    def add(self, effort: Effort, held: float | None) -> None:
        totals = self._totals
        if effort.elapsed <= totals[-1][0].elapsed:
            return
        if not totals[-1][0].steps:  # loading data and compiling say nothing of its pace
            totals = self._totals = deque([totals[-1]])
        totals.append((effort, totals[-1][1] if held is None else held))
        while len(totals) > 2 and _suffices(totals[1][0], effort):
            totals.popleft()

    def describe(self, worker: Worker) -> None:
        (old, held_before), (new, held_now) = self._totals[0], self._totals[-1]
        if not (elapsed := new.elapsed - old.elapsed):
            return
        steps, waiting = new.steps - old.steps, new.waiting - old.waiting
        held = min(max(held_now - held_before, 0), waiting)
        blocked = min((held + new.meeting - old.meeting) / elapsed, 1)
        transferring = min((waiting - held) / elapsed, 1 - blocked)
        worker.time = Shares(1 - blocked - transferring, transferring, blocked)
        worker.steps_per_second = steps / elapsed if worker.live else None
        if new.steps and (steps or blocked < 0.5):
            worker.step_seconds = elapsed * (1 - blocked) / max(steps, 1)


def _suffices(old: Effort, new: Effort) -> bool:
    windows = (new.elapsed - old.elapsed) / WINDOW
    return windows >= 1 and (new.steps - old.steps >= STEPS or windows >= 10 * STEPS)
