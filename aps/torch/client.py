"""The client that `attach` returns. Where `aps.blocking.Client` moves `param`, it moves a model."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from torch import nn
from torch.optim import Optimizer

from aps import blocking
from aps.base.errors import EvictedError, NonFiniteError, StoppedError, UsageError
from aps.base.loops import everyone
from aps.blocking.facade import Facade
from aps.clientside import options
from aps.clientside.binding import Binding, Work
from aps.clientside.membership import Membership
from aps.clientside.participant import Participant
from aps.clientside.session import Session
from aps.clientside.snapshots import change_after
from aps.protocol.frames import ASSIGN
from aps.spec.algorithms import (
    EASGD,
    Algorithm,
    Averaging,
    DiLoCo,
    Downpour,
    outer_rule,
    require_algorithm,
    streams,
)
from aps.spec.consistency import Async, Bounded, Consistency, Sync
from aps.spec.optimizers import Add
from aps.spec.rules import Rule
from aps.torch import groups
from aps.torch.embeddings import Embeddings
from aps.torch.inventory import Inventory, first_non_finite
from aps.torch.local import Local, Streamed
from aps.torch.overlap import Overlapped
from aps.torch.remote import Remote
from aps.torch.tables import Tables
from aps.torch.training import Training

log = logging.getLogger("aps")


class Client(blocking.Client):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        algorithm: Algorithm,
        overlap: bool,
        *,
        check_finite: bool = True,
        **given: Any,
    ) -> None:
        inventory = Inventory(model)
        require_algorithm(algorithm)
        member = Membership(options.Options.checked(**given))
        self._algorithm, self._overlap = algorithm, options.flag("overlap", overlap)
        self._require_fit(member.options.consistency)
        self._optimizer = None if optimizer is None else groups.unwrapped(optimizer)
        rule: Rule | None = Add() if optimizer and isinstance(algorithm, Downpour) else None
        if self._optimizer:
            member.require_worker("train")
            groups.require_trainable(self._optimizer, inventory.tensors)
            Training.require_free(self._optimizer)
        if self._optimizer and algorithm == Downpour():
            groups.require_reproducible(self._optimizer)
            rule = groups.rules(self._optimizer)[0]
        self._tables = Tables(member, inventory, rule, options.flag("check_finite", check_finite))
        self._embeddings = Embeddings(model, member, self._optimizer, self._tables.check_finite)
        self._training: Training | None = None
        self._edits: int | None = None  # at the start, until a client with no optimizer transfers
        Facade.__init__(self, _Member(member, self._begin))

    @property
    def _binding(self) -> Binding:  # type: ignore[override]
        return self._tables.main.binding

    def start(self) -> None:
        tables, optimizer = self._tables, self._optimizer
        tables.settle()
        super().start()
        try:
            self._embeddings.attach(self._call, self._queue)
        except BaseException:
            self._detach()
            super().stop()
            raise
        if optimizer and self._algorithm != Downpour():
            local = Streamed if streams(self._algorithm) else Local
            self._training = local(tables, optimizer, self._call, self._algorithm)
        elif optimizer:
            kind = Overlapped if self._overlap else Remote
            self._training = kind(tables, optimizer, self._call)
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
        if broken := first_non_finite(self._tables.inventory.watched()):
            raise NonFiniteError(
                f"tensor {broken!r} holds NaN or infinity, so nothing was sent; "
                "check where that comes from, or lower the learning rate"
            )
        for push in [binding.push(ASSIGN) for binding in self._replacing()]:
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
            if self._call(self._newer(version)) is None:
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

    def _starter(self) -> Work[None]:
        return self._inner.start

    async def _begin(self, session: Session) -> None:
        assert session.monitor.joined
        self._require_fit(session.monitor.joined.consistency)
        tables, optimizer = self._tables, self._optimizer
        trained = groups.trained(optimizer, tables.inventory.tensors) if optimizer else {}
        if optimizer and isinstance(self._algorithm, DiLoCo):
            tables.use(outer_rule(self._algorithm, session.monitor.joined.consistency))
        await tables.open(session, trained)
        tables.inventory.watch()

    def _require_fit(self, mode: Consistency | None) -> None:
        algorithm = self._algorithm
        if self._overlap and (algorithm != Downpour() or mode not in (None, Async())):
            raise UsageError(
                f"overlap=True is for Downpour(every=1) under Async(), not {algorithm} "
                f"under {mode or Async()}"
            )
        for kind, unfit, fit in (EASGD, Sync, "Bounded"), (Averaging, Bounded, "Sync"):
            if isinstance(algorithm, kind) and isinstance(mode, unfit):
                raise UsageError(f"{kind.__name__} can't run under {mode}; use Async() or {fit}()")

    def _newer(self, version: int) -> Work[int | None]:
        newer, tables = self._binding.newer(version), self._tables

        async def newer_or_trained() -> int | None:
            """A worker that begins to train a published model makes another table for that."""
            with contextlib.suppress(EvictedError, StoppedError):
                while not tables.member.session.over and not await self._changes_soon(version):
                    await tables.extend()
                    if tables.trained:
                        return await tables.main.binding.snapshot()()
            return await newer()

        return newer if tables.trained else newer_or_trained

    async def _changes_soon(self, version: int) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await change_after(self._binding.live(), version)
            return True
        return False

    def _look_for_tables(self) -> None:
        self._tables.refresh()
        self._tables.settle()
        self._call(self._tables.extend)

    def _replacing(self) -> list[Binding]:
        """All the bindings, for a call that makes the model and the job's weights the same."""
        self._tables.refresh()
        self._edits = None
        if self._training:
            self._training.forget()
        return [part.binding for part in self._tables.parts.values()]

    def _together(self, call: Callable[[Binding], Work[None]]) -> None:
        if not self._optimizer:
            raise UsageError("only trained parameters can be mixed; give attach() the optimizer")
        if self._training:
            self._training.require_current()
        self._replacing()
        works = [call(part.binding) for part in self._tables.trained]

        async def all_at_once() -> None:
            await everyone(work() for work in works)

        self._call(all_at_once)

    def _count_edits(self) -> int:
        return sum(t._version for t in self._tables.inventory.tensors.values() if t.requires_grad)

    def _detach(self) -> None:
        self._embeddings.detach()
        if training := self._training:
            self._training = None
            training.detach()


class _Member(Participant):
    def __init__(self, member: Membership, begin: Callable[[Session], Any]) -> None:
        self._member, self._begin = member, begin

    async def start(self) -> None:
        await self._member.start(self._begin)
