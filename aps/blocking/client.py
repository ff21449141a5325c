"""The flat-buffer client, its controller and its algorithms, without `await`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from aps import client
from aps.base.errors import UsageError
from aps.blocking.facade import Facade
from aps.clientside import orders
from aps.clientside.binding import Binding, Call, Work
from aps.clientside.fragments import local_steps_for
from aps.clientside.participant import Participant
from aps.spec.algorithms import Algorithm
from aps.spec.plan import Order, Plan


class Client(Facade):
    """`aps.Client`, with the same options and methods.

    `send_grad`, `send_param`, `recv_param` and `checkpoint` only queue, and `wait()` completes
    them. Everything else blocks and returns its value.
    """

    def __init__(self, param: Any, grad: Any = None, **options: Any) -> None:
        super().__init__(self._make_inner(param, grad, **options))

    @property
    def _binding(self) -> Binding:
        return cast(client.Client, self._inner)._binding

    @property
    def version(self) -> int:
        return self._binding.version

    @property
    def staleness(self) -> int:
        return self._binding.staleness

    def send_grad(self) -> None:
        self._queue(self._binding.push())

    def send_param(self) -> None:
        self._queue(self._binding.assign())

    def recv_param(self) -> None:
        self._queue(self._binding.pull())

    def step(self) -> None:
        self._call(self._binding.step())

    def reset(self, param: Any, grad: Any = None) -> None:
        self._binding.reset(param, grad)

    def exchange(self, alpha: float, *, server_alpha: float | None = None) -> None:
        self._call(self._binding.exchange(alpha, server_alpha))

    def average(self, weight: float = 1.0) -> None:
        self._call(self._binding.average(weight))

    def snapshot(self) -> int:
        return self._call(self._binding.snapshot())

    def follow(self) -> Iterator[int]:
        version: int | None = self.snapshot()
        while version is not None:
            yield version
            version = self._call(self._binding.newer(version))

    def configure(self, pattern: str = "*", **hyper: Any) -> None:
        self._call(partial(self._binding.configure, pattern, hyper))

    def controller(self, plan: Plan) -> "Controller":
        return Controller(
            self._call, self._call(partial(orders.Controller.join, self._member, plan))
        )

    def _make_inner(self, param: Any, grad: Any, /, **options: Any) -> Participant:
        """The client with `await` that this one wraps. An adapter makes its own."""
        return client.Client(param, grad, **options)

    def _starter(self) -> Work[None]:
        return self._binding.start()


class Controller:
    """`for order in controller`."""

    def __init__(self, call: Call, inner: orders.Controller) -> None:
        self._call, self._inner = call, inner

    @property
    def batches_per_second(self) -> float:
        return self._inner.batches_per_second

    def next(self) -> Order | None:
        return self._call(self._inner.next)

    def done(self) -> None:
        self._call(self._inner.done)

    def epoch(self) -> tuple[int, int]:
        return self._call(self._inner.epoch)

    def __iter__(self) -> Iterator[Order]:
        return iter(self.next, None)


class Stepper:
    """`aps.Stepper`, for a blocking client."""

    def __init__(self, client: Client, algorithm: Algorithm) -> None:
        if not isinstance(client, Client):
            raise UsageError("this Stepper takes an aps.blocking.Client; there is aps.Stepper too")
        self._call, self._local_steps = client._call, local_steps_for(client._binding, algorithm)

    def step(self) -> bool:
        if work := self._local_steps.step():
            self._call(work)
        return self._local_steps.met

    def finish(self) -> None:
        if work := self._local_steps.finish():
            self._call(work)
