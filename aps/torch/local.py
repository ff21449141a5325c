"""The algorithms whose optimizer stays here, and meets the servers every few steps."""

from functools import partial
from typing import Any

from torch.optim import Optimizer

from aps.base.loops import everyone
from aps.clientside.binding import Work
from aps.clientside.local_steps import LocalSteps
from aps.clientside.models.table import ModelTable
from aps.spec.algorithms import Algorithm, Averaging
from aps.stepper import local_steps_for
from aps.torch.buffers import share_buffers
from aps.torch.training import Attachment, Training


class LocalTraining(Training):
    """The optimizer steps here, and every few steps all the trained tables meet the servers."""

    def __init__(self, attachment: Attachment, optimizer: Optimizer, algorithm: Algorithm) -> None:
        super().__init__(attachment, optimizer)
        self._algorithm = algorithm
        self._local_steps: dict[ModelTable, LocalSteps] = {}
        self._steps = 0  # since the last meeting
        self._stepping = False

    def flush(self) -> None:
        if not self._steps:
            return
        self._keep_up()
        steps, self._steps = self._steps, 0
        works = self._meeting(steps)

        async def meet() -> None:
            await _together(works)
            await self._member.wait()

        self._call(meet)
        self._report()

    def _meeting(self, steps: int) -> list[Work[None]]:
        main = self._tables.main
        in_step = isinstance(self._algorithm, Averaging) or main.mode.gathers
        works = [each.meet(steps) for each in self._local_steps.values()]
        return [*works, share_buffers(self._tables, self._inventory, in_step=in_step)]

    def _report(self) -> None:
        if (lr := self._optimizer.param_groups[0].get("lr")) is not None:  # no server knows it
            self._member.report({"learning rate": lr})

    def forget(self) -> None:
        self._local_steps.clear()  # they measure local updates from the weights that they met

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._keep_up()
        self._stepping = True

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._stepping:  # a subclass that calls its parent's step has the hooks run twice
            return
        self._stepping = False
        for table in self._local_steps:
            table.diverge()
        self._steps += 1
        self._count()

    def _count(self) -> None:
        if self._steps == self._algorithm.every:
            self.flush()

    def _keep_up(self) -> None:
        self._prepare()
        for table in self._tables.trained:
            if table not in self._local_steps:
                self._call(self._member.wait)
                self._local_steps[table] = local_steps_for(table, self._algorithm)


class FragmentedTraining(LocalTraining):
    """Each table's fragments take their own turns. No step waits for buffers to be agreed."""

    def _meeting(self, steps: int) -> list[Work[None]]:
        works = [work for each in self._local_steps.values() if (work := each.finish())]
        return [*works, share_buffers(self._tables, self._inventory, in_step=False)]

    def _count(self) -> None:
        works = [work for each in self._local_steps.values() if (work := each.step())]
        if not self._steps % self._algorithm.every:
            works.append(share_buffers(self._tables, self._inventory, in_step=False, copy=True))
            self._report()
        if works:
            self._call(partial(_together, works))


async def _together(works: list[Work[None]]) -> None:
    await everyone(work() for work in works)
