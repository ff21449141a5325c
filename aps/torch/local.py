"""The algorithms whose optimizer stays here, and meets the servers every few steps."""

from functools import partial
from typing import Any

from torch.optim import Optimizer

from aps.base.loops import everyone
from aps.clientside.binding import Work
from aps.clientside.local_steps import LocalSteps
from aps.spec.algorithms import Algorithm, Averaging
from aps.spec.consistency import Sync
from aps.stepper import cadence
from aps.torch.buffers import share_buffers
from aps.torch.part import Part
from aps.torch.tables import Tables
from aps.torch.training import Call, Training


class Local(Training):
    def __init__(
        self, tables: Tables, optimizer: Optimizer, call: Call, algorithm: Algorithm
    ) -> None:
        super().__init__(tables, optimizer, call)
        self._algorithm = algorithm
        self._cadences: dict[Part, LocalSteps] = {}
        self._steps = 0  # since the last meeting
        self._stepping = False

    def flush(self) -> None:
        if not self._steps:
            return
        self._keep_up()
        steps, self._steps, tables = self._steps, 0, self._tables
        works = self._meeting(steps)

        async def meet() -> None:
            await _together(works)
            await tables.member.wait()

        self._call(meet)
        self._report()

    def _meeting(self, steps: int) -> list[Work[None]]:
        tables = self._tables
        in_step = isinstance(self._algorithm, Averaging) or isinstance(tables.main.mode, Sync)
        works = [each.meet(steps) for each in self._cadences.values()]
        return [*works, share_buffers(tables, in_step=in_step)]

    def _report(self) -> None:
        if (lr := self._optimizer.param_groups[0].get("lr")) is not None:  # no server knows it
            self._tables.member.report({"learning rate": lr})

    def forget(self) -> None:
        self._cadences.clear()  # they measure local updates from the weights that they met

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._keep_up()
        self._stepping = True

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._stepping:  # a subclass that calls its parent's step has the hooks run twice
            return
        self._stepping = False
        for part in self._cadences:
            part.diverge()
        self._steps += 1
        self._count()

    def _count(self) -> None:
        if self._steps == self._algorithm.every:
            self.flush()

    def _keep_up(self) -> None:
        self._prepare()
        for part in self._tables.trained:
            if part not in self._cadences:
                self._call(self._tables.member.wait)
                self._cadences[part] = cadence(part.binding, self._algorithm)


class Streamed(Local):
    """Each table's fragments take their own turns. No step waits for buffers to be agreed."""

    def _meeting(self, steps: int) -> list[Work[None]]:
        works = [work for each in self._cadences.values() if (work := each.finish())]
        return [*works, share_buffers(self._tables, in_step=False)]

    def _count(self) -> None:
        works = [work for each in self._cadences.values() if (work := each.step())]
        if not self._steps % self._algorithm.every:
            works.append(share_buffers(self._tables, in_step=False, copy=True))
            self._report()
        if works:
            self._call(partial(_together, works))


async def _together(works: list[Work[None]]) -> None:
    await everyone(work() for work in works)
