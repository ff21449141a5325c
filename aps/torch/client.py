"""The client that `attach` returns. Where `aps.blocking.Client` moves `param`, it moves a model."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from torch import nn
from torch.optim import Optimizer

from aps import blocking
from aps.base.errors import EvictedError, NonFiniteError, StoppedError, UsageError
from aps.base.loops import everyone
from aps.clientside.binding import Binding, Work
from aps.clientside.participant import Participant
from aps.spec.algorithms import Algorithm, Downpour, streams
from aps.torch.inventory import first_non_finite
from aps.torch.local import FragmentedTraining, LocalTraining
from aps.torch.overlap import OverlappedTraining
from aps.torch.participant import ModelParticipant
from aps.torch.remote import ServerTraining
from aps.torch.training import Attachment, Training

log = logging.getLogger("aps")


class AttachedClient(blocking.Client):
    """A torch model's place in a job, from `attach` until `stop`.

    The user calls it, on the thread that trains. While it runs, the optimizer's hooks take the
    steps, and the calls here act on all the model's tables. Stopping removes every hook.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        algorithm: Algorithm,
        overlap: bool,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer, algorithm=algorithm, overlap=overlap, **options)
        self._tables, self._inventory = self._participant.tables, self._participant.inventory
        self._optimizer, self._embeddings = (
            self._participant.optimizer,
            self._participant.embeddings,
        )
        self._training: Training | None = None
        self._edits: int | None = None  # at the start, until a client with no optimizer transfers

    @property
    def _binding(self) -> Binding:
        return self._tables.main

    def start(self) -> None:
        self._inventory.settle()
        super().start()
        try:
            self._embeddings.attach(self._call, self._queue)
        except BaseException:
            self._detach()
            super().stop()
            raise
        if self._optimizer:
            self._training = self._begin_training(self._optimizer)
        elif not self._member.options.readonly:
            self._edits = self._count_edits()

    def stop(self, shutdown: bool = False) -> None:
        """Send the steps that are left over, and leave. The optimizer is then its old self."""
        try:
            if self._training:
                self._training.finish()
            elif self._edits not in (None, self._count_edits()):
                self._edits = None
                log.warning("this model changed, but was never sent; give attach() the optimizer")
        finally:
            self._detach()
            super().stop(shutdown)

    def barrier(self) -> None:
        if self._training:
            self._training.flush()
        super().barrier()

    def send_param(self) -> None:
        if self._training:
            self._training.require_current()
        self._tables.refresh()
        if broken := first_non_finite(self._inventory.watched()):
            raise NonFiniteError(
                f"tensor {broken!r} holds NaN or infinity, so nothing was sent; "
                "check where that comes from, or lower the learning rate",
                tensor=broken,
            )
        for push in [binding.assign() for binding in self._replacing()]:
            self._queue(push)

    def recv_param(self) -> None:
        self._look_for_tables()
        for binding in self._replacing():
            self._queue(binding.pull())

    def snapshot(self) -> int:
        self._look_for_tables()
        for binding in self._replacing():
            self._call(binding.snapshot())
        return self.version

    def follow(self) -> Iterator[int]:
        version = self.snapshot()
        while True:
            yield version
            self._replacing()
            if self._call(self._tables.newer(version)) is None:
                return
            with contextlib.suppress(EvictedError, StoppedError):
                self._look_for_tables()
                for binding in self._replacing():
                    if binding is not self._binding:
                        self._call(binding.snapshot())
            version = self.version

    def exchange(self, alpha: float, *, server_alpha: float | None = None) -> None:
        self._together(lambda binding: binding.exchange(alpha, server_alpha))

    def average(self, weight: float = 1.0) -> None:
        self._together(lambda binding: binding.average(weight))

    def step(self) -> NoReturn:
        raise UsageError("an attached model's gradients are sent by optimizer.step()")

    send_grad = step

    def configure(self, pattern: str = "*", **hyper: Any) -> NoReturn:
        raise UsageError("an attached optimizer's hyperparameters are those of its param_groups")

    def reset(self, param: Any, grad: Any = None) -> NoReturn:
        raise UsageError("this client is attached to its model; stop() it, and attach the other")

    def __enter__(self) -> Self:
        self._member.running()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not error:
            self.stop()
        self._detach()
        super().__exit__(kind, error, trace)

    def _make_inner(self, param: Any, grad: Any, /, **options: Any) -> Participant:
        """The model stands for `param`, and its optimizer for `grad`."""
        self._participant = ModelParticipant(param, grad, **options)
        return self._participant

    def _starter(self) -> Work[None]:
        return self._inner.start

    def _begin_training(self, optimizer: Optimizer) -> Training:
        attachment = Attachment(self._member, self._tables, self._inventory, self._call)
        algorithm = self._participant.algorithm
        if algorithm != Downpour():
            local = FragmentedTraining if streams(algorithm) else LocalTraining
            return local(attachment, optimizer, algorithm)
        on_servers = OverlappedTraining if self._participant.overlap else ServerTraining
        return on_servers(attachment, optimizer)

    def _look_for_tables(self) -> None:
        self._tables.refresh()
        self._inventory.settle()
        self._call(self._tables.extend)

    def _replacing(self) -> list[Binding]:
        """All the bindings, for a call that makes the model and the job's weights the same."""
        self._tables.refresh()
        self._edits = None
        if self._training:
            self._training.forget()
        return list(self._tables)

    def _together(self, call: Callable[[Binding], Work[None]]) -> None:
        if not self._optimizer:
            raise UsageError("only trained parameters can be mixed; give attach() the optimizer")
        if self._training:
            self._training.require_current()
        self._replacing()
        works = [call(table) for table in self._tables.trained]

        async def all_at_once() -> None:
            await everyone(work() for work in works)

        self._call(all_at_once)

    def _count_edits(self) -> int:
        return sum(t._version for t in self._inventory.tensors.values() if t.requires_grad)

    def _detach(self) -> None:
        self._embeddings.detach()
        if training := self._training:
            self._training = None
            training.detach()
