"""A worker's end of its job's controller."""

from typing import Literal, Self

from aps.base.errors import EvictedError, UsageError
from aps.clientside.membership import Membership
from aps.protocol import messages as m
from aps.spec.plan import AdjustLR, Order, Plan, Train, Validate


class Controller:
    """`async for order in controller`. Asking for an order reports the last one done."""

    def __init__(self, member: Membership, plan: Plan) -> None:
        self._member, self._plan = member, plan
        self._rate = 0.0

    @classmethod
    async def join(cls, member: Membership, plan: Plan) -> Self:
        if not isinstance(plan, Plan):
            raise UsageError(f"controller() takes an aps.Plan, not {plan!r}")
        member.require_worker("take orders")
        controller = cls(member, plan)
        await controller._consult("look")
        return controller

    @property
    def batches_per_second(self) -> float:
        """Of all the workers together, as of the last call."""
        return self._rate

    async def next(self) -> Order | None:
        """The next order, or None when the whole plan is done."""
        told = await self._consult("next")
        match told.order:
            case "train":
                return Train(told.epoch, range(*told.batches))
            case "validate":
                return Validate(told.epoch)
            case "adjust":
                return AdjustLR(told.epoch, told.progress.workers)
        return None

    async def done(self) -> None:
        """Report the last order done, without taking another."""
        await self._consult("done")

    async def _take(self, keep: int) -> Train | None:
        """The next order to train, for a loader that has yet to finish its last `keep`.

        It waits for work only if it keeps none.
        """
        while (told := await self._consult("next", keep)).order:
            if told.order == "train":
                return Train(told.epoch, range(*told.batches))
        return None

    async def _keep(self, keep: int) -> None:
        """Report all its orders done but the last `keep`."""
        await self._consult("done", keep)

    async def epoch(self) -> tuple[int, int]:
        """How many epochs are complete, and how many workers are taking orders."""
        progress = (await self._consult("look")).progress
        return progress.epoch, progress.workers

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Order:
        if order := await self.next():
            return order
        raise StopAsyncIteration

    async def _consult(
        self, wish: Literal["look", "done", "next"], keep: int | None = None
    ) -> m.Told:
        self._member.running()
        if wish != "look" and not keep:  # an order is done only when its writes are
            await self._member.wait()
        while True:
            try:
                told = await self._member.live().consult(self._plan, wish, keep)
            except EvictedError:  # its order has gone to another worker, so nothing is lost
                continue
            self._rate = told.progress.batches_per_second
            return told
