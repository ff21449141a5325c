"""The job's controller, for an attached model. It rides out outages, and serves a whole island."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from aps.blocking.client import Controller
from aps.clientside import orders
from aps.clientside.binding import Work
from aps.clientside.models.worker import ModelWorker
from aps.spec.plan import AdjustLR, Order, Plan, Train, Validate
from aps.torch.link import Link

T = TypeVar("T")


class AttachedController(Controller):
    def __init__(self, link: Link, plan: Plan) -> None:
        self._link, self._rate = link, 0.0

        def join(worker: ModelWorker) -> None:
            self._inner = worker.call(partial(orders.Controller.join, worker.member, plan))

        link.run("controller", join)

    @property
    def batches_per_second(self) -> float:
        return self._rate

    def next(self) -> Order | None:
        return _order(self._ask("next", lambda: self._inner.next, _plain))

    def done(self) -> None:
        self._ask("done", lambda: self._inner.done)

    def epoch(self) -> tuple[int, int]:
        complete, workers = self._ask("epoch", lambda: self._inner.epoch)
        return complete, workers

    def _take(self, keep: int) -> Train | None:
        """For a loader that has yet to finish its last `keep` orders."""
        taken = self._ask("BatchSampler", lambda: partial(self._inner._take, keep), _plain)
        return cast(Train | None, _order(taken))

    def _keep(self, keep: int) -> None:
        self._ask("BatchSampler", lambda: partial(self._inner._keep, keep))

    def _ask(
        self, call: str, work: Callable[[], Work[T]], plain: Callable[[T], Any] = lambda it: it
    ) -> Any:
        def ask(worker: ModelWorker) -> tuple[Any, float]:
            return plain(worker.call(work())), self._inner.batches_per_second

        answer, self._rate = self._link.run(call, ask)
        return answer


def _plain(order: Order | None) -> tuple[Any, ...] | None:
    if isinstance(order, Train):
        return "Train", order.epoch, order.batches.start, order.batches.stop
    return (type(order).__name__, *dataclasses.astuple(order)) if order else None


def _order(plain: Any) -> Order | None:
    match plain:
        case "Train", epoch, start, stop:
            return Train(epoch, range(start, stop))
        case "Validate", epoch:
            return Validate(epoch)
        case "AdjustLR", epoch, workers:
            return AdjustLR(epoch, workers)
    return None
