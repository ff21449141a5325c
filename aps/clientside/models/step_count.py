"""Where a worker's loop is, in optimizer steps, and where it should resume."""

from aps.clientside.models.table import ModelTable
from aps.protocol import messages as m
from aps.spec.algorithms import Algorithm, streams


class StepCount:
    """It counts the worker's own steps, and takes the servers' word when the two may differ."""

    def __init__(self, algorithm: Algorithm, first: int) -> None:
        self.done = first
        self.taken = 0  # here, since the worker attached
        self.missed = 0  # that the job's rounds took while the worker was away
        self.absences = 0
        self._algorithm, self._first = algorithm, first

    def count(self) -> None:
        self.done += 1
        self.taken += 1

    def adopt(self, main: ModelTable, steps: m.Steps) -> None:
        if main.mode.gathers:
            algorithm = self._algorithm
            turns = min(algorithm.fragments, main.stripes) if streams(algorithm) else 1
            first = steps.origin.first_step if steps.origin else 0
            self.done = first + steps.rounds * algorithm.every // turns
        else:
            self.done = steps.of_rank or self._first

    def come_back(self, main: ModelTable, steps: m.Steps | None) -> None:
        """There are no `steps` if the worker has missed nothing, and lost nothing."""
        counted = self.done
        if steps:
            self.adopt(main, steps)
        self.missed = max(self.missed + self.done - counted, 0) if main.mode.gathers else 0
        self.absences += 1
