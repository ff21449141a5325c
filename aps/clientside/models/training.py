"""What an adapter's steps send: gradients for a rule on the servers, or local updates."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from aps.base.errors import UsageError
from aps.clientside.binding import Call, Work
from aps.clientside.fragments import local_steps_for
from aps.clientside.local_steps import LocalSteps
from aps.clientside.models.buffers import share_buffers, together
from aps.clientside.models.table import ModelTable, StepRules
from aps.clientside.models.tables import ModelTables
from aps.spec.algorithms import EASGD, Algorithm, Averaging, DiLoCo, Downpour, outer_rule, streams
from aps.spec.consistency import Bounded, Consistency, Sync
from aps.spec.optimizers import Add
from aps.spec.rules import Optimizer, Rule

PERIODS_ALONE = 10  # more would add too much to what other workers have done meanwhile

Gradients = Mapping[str, Any]


class Training:
    """A `ModelWorker` has one, and calls it on the caller's thread. This one trains nothing."""

    trains = False
    overlaps = False  # a transfer may still be under way when a step returns
    in_step = False  # all workers have the same buffers

    def __init__(self, tables: ModelTables, call: Call) -> None:
        self._tables, self._member, self._call = tables, tables.member, call

    @property
    def unsent(self) -> int:
        """How many of the latest steps the job may not have yet."""
        return 0

    @property
    def is_settled(self) -> bool:
        """Has `flush` nothing to do?"""
        return not self.unsent

    @property
    def may_go_on_alone(self) -> bool:
        return False

    def keep_up(self) -> None:
        """Take in any new tables, at the weights that the model has now."""

    def flush(self, *, edited: bool = False) -> None:
        """Complete what the steps so far have kept back."""

    def require_current(self) -> None:
        """Raise if sending the model's weights would undo a step."""

    def forget(self) -> None:
        """The model and the job's weights are about to be made the same, one way or the other."""


class ServerTraining(Training):
    """`Downpour(every=1)`: each step pushes the gradients, and pulls the weights."""

    trains = True

    def __init__(self, tables: ModelTables, call: Call) -> None:
        super().__init__(tables, call)
        self.in_step = tables.main.mode.gathers

    def equip(self, tables: Sequence[ModelTable], rules: Sequence[Rule]) -> None:
        """Have the servers compile what is new, such as a momentum that was 0 until now."""
        for rule in {rule.live_state(): rule for rule in rules}.values():
            for table in tables:
                if not table.is_equipped(rule):
                    self._call(partial(table.equip, rule))

    def transfer(
        self,
        tables: Sequence[ModelTable],
        gradients: Gradients | None,
        rules: StepRules,
        *,
        buffers: bool,
    ) -> None:
        steps = [table.gradient_step(gradients, rules) for table in tables]
        shares = share_buffers(self._tables, in_step=self.in_step) if buffers else []

        async def step() -> None:
            pulls = [queue() for queue in steps]
            try:
                await together(shares)
                await self._member.wait()
            except asyncio.CancelledError:
                for pull in pulls:
                    pull.cancel()
                raise

        self._call(step)


class LocalTraining(Training):
    """The optimizer steps here, and every few steps all the trained tables meet the servers."""

    trains = True

    def __init__(self, tables: ModelTables, call: Call, algorithm: Algorithm) -> None:
        super().__init__(tables, call)
        self._algorithm = algorithm
        self._local_steps: dict[ModelTable, LocalSteps] = {}
        self._steps = 0  # since the last meeting
        in_rounds = isinstance(algorithm, Averaging) or tables.main.mode.gathers
        self.in_step = in_rounds and not streams(algorithm)

    @property
    def unsent(self) -> int:
        return self._steps

    @property
    def may_go_on_alone(self) -> bool:
        """Rounds would have gone on without this worker, and have no use for its steps."""
        algorithm = self._algorithm
        if isinstance(algorithm, Averaging) or self._tables.main.mode.lag is not None:
            return False
        harmless = isinstance(algorithm, EASGD) or self._member.workers <= 1
        return harmless or self._since_meeting < PERIODS_ALONE * algorithm.every

    @property
    def _since_meeting(self) -> int:
        return self._steps

    def keep_up(self) -> None:
        for table in self._tables.trained:
            if table not in self._local_steps:
                self._call(self._member.wait)
                self._tables.refresh()
                self._local_steps[table] = local_steps_for(table, self._algorithm)

    def count(self) -> None:
        for table in self._local_steps:
            table.diverge()
        self._steps += 1

    def meet_if_due(self) -> None:
        if self._steps >= self._algorithm.every:
            self.flush()

    def flush(self, *, edited: bool = False) -> None:
        if not (self._steps or edited):
            return
        self.keep_up()
        self._tables.refresh()
        steps, self._steps = max(self._steps, 1), 0
        works = self._meetings(steps)
        works += share_buffers(self._tables, in_step=self.in_step, weight=steps)

        async def meet() -> None:
            await together(works)
            await self._member.wait()

        self._call(meet)

    def forget(self) -> None:
        self._local_steps.clear()  # they measure local updates from the weights that they met
        self._steps = 0

    def _meetings(self, steps: int) -> list[Work[None]]:
        return [each.meet(steps) for each in self._local_steps.values()]


class FragmentedTraining(LocalTraining):
    """Each table's fragments take their own turns. No step waits for buffers to be agreed."""

    overlaps = True
    _skipped = 0  # steps in a row at which no fragment could take its turn

    @property
    def unsent(self) -> int:
        """A step is whole in the job once every fragment has had a turn, and has landed."""
        return min(self._steps, 2 * self._algorithm.every + self._skipped)

    @property
    def _since_meeting(self) -> int:
        return self._skipped

    def count(self) -> None:
        super().count()
        self._skipped += 1

    def meet_if_due(self) -> None:
        self._skipped = 0
        works: list[Work[None]] = [w for each in self._local_steps.values() if (w := each.step())]
        period_ends = not self._steps % self._algorithm.every
        if works or period_ends:
            self._tables.refresh()
            works += share_buffers(self._tables, in_step=False, copy=True) if period_ends else []
            self._call(partial(together, works))

    def _meetings(self, steps: int) -> list[Work[None]]:
        self._skipped = 0
        return [each.finish() or each.meet(steps) for each in self._local_steps.values()]


def local_training(tables: ModelTables, call: Call, algorithm: Algorithm) -> LocalTraining:
    return (FragmentedTraining if streams(algorithm) else LocalTraining)(tables, call, algorithm)


def rule_for(algorithm: Algorithm, mode: Consistency | None) -> Optimizer | None:
    """What the servers do with a local algorithm's pushes, if it makes any."""
    if isinstance(algorithm, DiLoCo):
        return outer_rule(algorithm, mode)
    return Add() if isinstance(algorithm, Downpour) else None


def require_fit(algorithm: Algorithm, mode: Consistency | None) -> None:
    for kind, unfit, fit in (EASGD, Sync, "Bounded"), (Averaging, Bounded, "Sync"):
        if isinstance(algorithm, kind) and isinstance(mode, unfit):
            raise UsageError(f"{kind.__name__} can't run under {mode}; use Async() or {fit}()")
