"""Keeping an optimizer's schedulers at the job's step, after a restart or an absence."""

import copy
import logging
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau

from aps.base.errors import UsageError
from aps.clientside.models.worker import Standing

log = logging.getLogger("aps")

SCHEDULED = "lr", "momentum", "betas"
# A scheduler may be this many steps off by chance. A GradScaler skips steps, but not schedulers.
FEWER, MORE = 2, 8


def by_optimizer(given: Any, optimizers: Sequence[Optimizer]) -> dict[Optimizer, "Schedule"]:
    """`attach`'s scheduler, which may be None, one or several."""
    found: dict[Optimizer, list[Any]] = {}
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if not counts_steps(scheduler := unwrapped(each)):
            raise UsageError(
                "scheduler= takes a torch LRScheduler that is stepped after every optimizer step, "
                f"not a {type(scheduler).__name__}; leave it out, and set it from ps.steps_done"
            )
        optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
        if optimizer not in optimizers:
            raise UsageError(
                f"this {type(scheduler).__name__} belongs to an optimizer that attach() wasn't "
                "given; give it that optimizer too"
            )
        found.setdefault(optimizer, []).append(scheduler)
    return {optimizer: Schedule(optimizer, each) for optimizer, each in found.items()}


def unwrapped(scheduler: Any) -> Any:
    return scheduler.scheduler if type(scheduler).__name__ == "AcceleratedScheduler" else scheduler


def counts_steps(scheduler: Any) -> bool:
    counts = hasattr(scheduler, "last_epoch") or hasattr(scheduler, "_schedulers")
    plateau = isinstance(scheduler, ReduceLROnPlateau) or hasattr(scheduler, "patience")
    return counts and hasattr(scheduler, "optimizer") and not plateau


class Schedule:
    """The loop steps the schedulers as ever. This moves them only when the job's step has jumped.

    It moves them by their own `step`, so any kind is right. To go back, it begins again from
    where they were at `attach`.
    """

    def __init__(self, optimizer: Optimizer, schedulers: list[Any]) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers
        self._states = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        self._hyper = copy.deepcopy(
            [{k: group[k] for k in SCHEDULED if k in group} for group in optimizer.param_groups]
        )
        self._lead = 0  # of the position over the job's step, as a step begins
        self._absences = 0
        self._baseline: tuple[int, int] | None = None  # a position, and the steps taken by then
        self._moved = self._out_of_step = False

    @property
    def position(self) -> int:
        scheduler = self._schedulers[0]
        while not hasattr(scheduler, "last_epoch"):  # a ChainedScheduler
            scheduler = scheduler._schedulers[0]
        return int(scheduler.last_epoch)

    def resume(self, done: int) -> None:
        """One that is further on already was loaded from the user's own checkpoint."""
        self.move_to(max(done, self.position))
        self._lead = self.position - done

    def before_step(self, standing: Standing) -> None:
        if self._out_of_step:
            return
        if standing.absences != self._absences:
            self._absences = standing.absences
            self.move_to(standing.steps_done + self._lead)
        if self._moved and (end := self._end()) and self.position >= end:
            # A loop that counts its own steps goes on past the job's last, and that would raise.
            self.move_to(end - 1)
        self._lead = self.position - standing.steps_done
        self._check_pace(standing.steps_taken)

    def after_step(self, standing: Standing) -> None:
        """The loop is about to step the schedulers itself."""
        if standing.absences != self._absences and not self._out_of_step:
            self.move_to(standing.steps_done + self._lead - 1)

    def move_to(self, position: int) -> None:
        """Only a `LambdaLR` can go back past where it was at `attach`."""
        if (position := min(position, self._end() or position)) == self.position:
            return
        self._moved, self._baseline = True, None
        if all(type(each) is LambdaLR for each in self._schedulers):
            for scheduler in self._schedulers:
                scheduler.last_epoch = (position := max(position, 0)) - 1
        elif position < self.position:
            self._begin_again()
        with warnings.catch_warnings(action="ignore"):  # of a scheduler that steps first
            for _ in range(position - self.position):
                for scheduler in self._schedulers:
                    scheduler.step()

    def _begin_again(self) -> None:
        states, hypers = copy.deepcopy((self._states, self._hyper))
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        for group, hyper in zip(self._optimizer.param_groups, hypers, strict=False):
            group.update(hyper)

    def _check_pace(self, taken: int) -> None:
        self._baseline = self._baseline or (self.position, taken)
        moves, steps = self.position - self._baseline[0], taken - self._baseline[1]
        if steps > 1.5 * moves + FEWER or moves > 1.5 * steps + MORE:
            self._out_of_step = True
            log.warning(
                "the %s given as scheduler= isn't stepped once for each of ps.steps_done, so a "
                "restart would move it wrongly; leave it out of attach(), and set it yourself",
                type(self._schedulers[0]).__name__,
            )

    def _end(self) -> int:
        ends = (each.total_steps for each in self._schedulers if isinstance(each, OneCycleLR))
        return min(ends, default=0)
