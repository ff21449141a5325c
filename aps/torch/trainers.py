"""What the callbacks for Hugging Face's `Trainer` and for Lightning share.

A trainer has checkpoints of its own, and so its own idea of the step that it resumes at. The
weights are the job's, so the job's step counts. A trainer that is a little behind goes over the
missing batches without updating, which keeps its data order and its random numbers. Any other is
moved straight to the job's step.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

from torch import distributed, nn

from aps.base.errors import UsageError
from aps.spec.algorithms import Downpour
from aps.torch import attach, groups, schedules
from aps.torch.client import AttachedClient

log = logging.getLogger("aps")

MOST_REPLAYED = 200  # steps. Under Sync, the other workers wait meanwhile.
GIVEN_BY_TRAINER = "model", "optimizer", "scheduler"


class BaseCallback:
    """A callback's options, and its `Run` while the trainer trains."""

    def __init__(self, **options: Any) -> None:
        for name in options.keys() & GIVEN_BY_TRAINER:
            raise UsageError(f"the callback takes the trainer's own {name}; leave out {name}=")
        self._options = options
        self._run: Run | None = None

    @property
    def client(self) -> AttachedClient | None:
        """What `attach` returned, while the trainer trains."""
        return self._run.client if self._run else None


class Run:
    """One call of a trainer's `train` or `fit`. `step` is where the trainer is to go on from."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        steps: tuple[int, float],
        options: dict[str, Any],
    ) -> None:
        """`steps` has the trainer's own step, and its last."""
        (step, self._last), optimizers = steps, groups.listed(list(optimizers))
        counting = [
            each for each in schedulers if schedules.counts_steps(schedules.unwrapped(each))
        ]
        found = schedules.by_optimizer(counting, optimizers).values()
        self._leads = {schedule: schedule.position - step for schedule in found}
        if distributed.is_initialized() and distributed.get_world_size() > 1:
            options = {"group": distributed.group.WORLD, **options}
        self.client = attach(model, optimizers, _first_step=step, **options)
        self._link, done = self.client._link, self.client.steps_done
        self.step = self._first = step
        self._absences, self._met, self._went_back = 0, False, False
        self._unsure = bool(done) and len(optimizers) > 1  # that it has resumed at the right step
        if step and not self.client.version and options.get("algorithm", Downpour()) == Downpour():
            log.warning(
                "the trainer resumes at step %d in a new job, so its optimizer's state, which was "
                "on the servers, begins afresh; to keep it, start the job with --checkpoint-dir",
                step,
            )
        if done >= self._last:
            log.warning(
                "the job has taken %d steps already, so the trainer has none left; for a new run, "
                "use another table=",
                done,
            )
        if not step <= done <= step + MOST_REPLAYED or done >= self._last:
            self._move_to(int(min(done, self._last - 1)))

    @property
    def is_at_end(self) -> bool:
        return self.step >= self._last

    def before_step(self) -> None:
        self._link.paused = self.step < self.client.steps_done
        if self.step <= self._first:  # a scheduler that can't go back so far waits here
            self._move_to(self.step)

    def after_step(self) -> int:
        """Returns how far the trainer must move, if the worker has been away."""
        self.step += 1
        counted, standing = self.step, self._link.standing
        if standing.absences != self._absences:
            self._absences = standing.absences
            self._move_to(int(min(standing.steps_done, self._last)))
        elif self._unsure and not self._link.paused and abs(standing.steps_done - self.step) > 1:
            self._unsure = False
            log.warning(
                "these optimizers step at different rates, so the trainer and the job count "
                "differently, and the resumed run may have skipped or repeated some steps"
            )
        return self.step - counted

    def save(self) -> None:
        """The trainer has saved, so the job does too. It lacks only local steps that are unsent."""
        if self._link.standing.saves:
            self.client.checkpoint()
            self.client.wait()

    def meet(self) -> None:
        """Wait for the other workers to end, so that the trainer has the job's last weights."""
        if not self._met:
            self._met = True
            self.client.barrier()

    def finish(self, *, keep_weights: bool = False) -> None:
        """With `keep_weights`, the trainer may have loaded others on purpose, and they stay."""
        if self._went_back and self.step < self._last < math.inf:
            log.warning(
                "the trainer has ended at step %d of %d, since it went back to the job's step and "
                "its epochs didn't; resume it from its last checkpoint for the rest",
                *(self.step, self._last),
            )
        with self.client:
            if keep_weights:
                self._link.edits.clear()
            else:
                self.meet()

    def abandon(self, error: BaseException) -> None:
        self.client.__exit__(type(error), error, None)

    def _move_to(self, step: int) -> None:
        for schedule, lead in self._leads.items():
            schedule.move_to(step + lead)
        self._went_back |= step < self.step
        self.step = step
