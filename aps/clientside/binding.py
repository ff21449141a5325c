"""A client's arrays, bound to its table.

A call has two halves. The first looks at the arrays, so it runs on the caller's thread, where
its GPU stream is current and its mistakes belong. It returns the second, which runs on the loop.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar

from aps.arrays.buffer import Buffer
from aps.arrays.shared import zeros
from aps.base import limits
from aps.base.errors import EvictedError, MismatchError, StoppedError, UsageError, fields, naming
from aps.clientside import options, snapshots
from aps.clientside.session import Session
from aps.clientside.table import RemoteTable
from aps.clientside.table_set import TableSet
from aps.clientside.writes_and_reads import Write
from aps.coq import Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, EXCHANGE, GRAD
from aps.spec import rules
from aps.spec.consistency import Consistency
from aps.spec.rules import Optimizer

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]
Queue = Callable[[Callable[[], object]], None]  # has the loop make a call, and doesn't wait


class Call(Protocol):
    """Runs work on the client's loop, and waits for its result."""

    def __call__(self, work: Work[T], /) -> T: ...


class Binding:
    """A `param`, and perhaps a `grad`, as the two ends of one table.

    The flat clients and `LocalSteps` call it, and `ModelTable` extends it for adapters. Once it is
    open, both buffers are in the table's order of tensors. Queued work keeps the buffers that it
    was given, whatever the binding holds later.
    """

    def __init__(
        self,
        tables: TableSet,
        declaration: m.Declaration,
        param: Buffer,
        grad: Buffer | None,
        check_finite: bool,
    ) -> None:
        self.member, self.param, self.grad = tables.member, param, grad
        self.check_finite = check_finite
        self.steps = 0  # that an adapter's loop has taken, for its next write to say
        self._handle, self._declaration = tables.handle(declaration.name), declaration
        self._snapshotting = asyncio.Lock()

    @staticmethod
    def of(
        tables: TableSet, param: Any, grad: Any, optimizer: Optimizer | None, check_finite: bool
    ) -> "Binding":
        """For the table that the client's group is named after."""
        member = tables.member
        name, patterns = member.options.group, rules.patterns(optimizer, member.options.workers)
        values = Buffer(param, "param", name)
        check_finite = options.flag("check_finite", check_finite)
        gradients = None if grad is None else Buffer(grad, "grad", name, values.layout)
        if patterns:
            with naming(table=name):
                rules.choose(patterns, values.layout.names)
        declaration = m.Declaration(name, values.layout, patterns)
        return Binding(tables, declaration, values, gradients, check_finite)

    @property
    def version(self) -> int:
        return self._handle.version

    @property
    def staleness(self) -> int:
        return self._handle.staleness

    @property
    def mode(self) -> Consistency:
        return self._latest.mode

    @property
    def stripes(self) -> int:
        return self._latest.stripes

    @property
    def rules(self) -> m.Patterns:
        """Those that this client was given."""
        return self._declaration.rules or {}

    @property
    def _latest(self) -> RemoteTable:
        """The table as it was last opened. Its session may have ended."""
        assert self._handle.remote
        return self._handle.remote

    def reset(self, param: Any, grad: Any) -> None:
        table, layout = self.param.table, self.param.layout
        self.param, self.grad = (
            Buffer(param, "param", table, layout),
            None if grad is None else Buffer(grad, "grad", table, layout),
        )

    def start(self) -> Work[None]:
        self.param = self.param.marked()
        return partial(self.member.start, self.open)

    def push(self) -> Callable[[], Operation]:
        return partial(self._push, GRAD, self._source(GRAD))

    def assign(self) -> Callable[[], Operation]:
        return partial(self._push, ASSIGN, self._source(ASSIGN))

    def pull(self) -> Callable[[], Operation]:
        return partial(self._pull, self.target())

    def step(self) -> Work[None]:
        source, self.param = self._source(GRAD), self.param.marked()
        return partial(self.push_and_pull, source, self.param)

    def exchange(self, alpha: float, server_alpha: float | None) -> Work[None]:
        ours = limits.fraction("alpha", alpha)
        theirs = ours if server_alpha is None else limits.fraction("server_alpha", server_alpha)
        return partial(self._exchange, self._source(ASSIGN), (ours, theirs))

    def average(self, weight: float) -> Work[None]:
        least, most = limits.WEIGHTS
        if (weight := limits.number("weight", weight, 0)) and not least <= weight <= most:
            raise UsageError(f"weight must be 0, or from {least:g} to {most:g}, not {weight:g}")
        return partial(self._average, self._source(ASSIGN), weight)

    def snapshot(self) -> Work[int]:
        return partial(self._snapshot, self.target())

    def newer(self, version: int) -> Work[int | None]:
        """A snapshot past `version`, or None once the job has stopped."""
        return partial(self._newer, self.target(), version)

    def target(self) -> Buffer:
        self.member.running()
        self.param = self.param.marked()
        return self.param

    def live(self) -> RemoteTable:
        return self._handle.live()

    def terms(self, **particular: Any) -> m.Terms:
        return m.Terms(rank=self.member.rank or 0, steps=self.steps, **particular)

    def spare(self) -> Buffer:
        """Memory for one more copy of `param`."""
        layout = self.param.layout
        flat, spans = zeros(layout.size, layout.element), itertools.pairwise(layout.offsets)
        places = zip(layout.names, layout.shapes, spans, strict=True)
        views = {name: flat[start:stop].reshape(shape) for name, shape, (start, stop) in places}
        return Buffer(views, "the local updates", self.param.table, layout)

    async def push_and_pull(self, source: Buffer, target: Buffer) -> None:
        table = self._handle.live()
        operation = table.begin(2)
        write = Write(GRAD, source, table.paced, self.terms() if self.steps else None)
        table.write(operation, write, check_finite=self.check_finite)
        table.pull(operation, target)
        await table.finish(operation)

    async def configure(self, pattern: str, hyper: dict[str, Any]) -> None:
        self.member.require_worker("configure a table")
        changes = {name: rules.plain(name, value) for name, value in hyper.items()}
        if not changes:
            raise UsageError("configure() needs something to change, such as lr=0.01")
        pattern = limits.name("pattern", pattern)
        await self.member.wait()
        table = self._handle.live()
        await snapshots.change_after(table, -1)  # an open round is queued work too
        await table.configure(pattern, changes)

    async def require_rules(self, rules: m.Patterns) -> m.Patterns:
        return await self._handle.require_rules(rules)

    async def open(self, session: Session, before_ready: Work[None] | None = None) -> None:
        """Make the table from `param`, or pull it. Its maker does `before_ready` first."""
        try:
            made = await self._handle.declare(
                session, self._declaration, self.param.arranged, before_ready
            )
        except MismatchError as error:
            restored = session.founding.restored
            hint = (
                f" (the job was restored from checkpoint {restored}; for a new job, use a new"
                " --checkpoint-dir)"
            )
            if restored and not str(error).endswith(hint):  # `before_ready` may have added it
                raise MismatchError(f"{error}{hint}", **fields(error)) from None
            raise
        table = self._latest
        # The table's order of tensors is its first worker's.
        self.param = self.param.arranged(table.layout)
        self.grad = self.grad and self.grad.arranged(table.layout)
        if made:
            table.note_pulled(self.param)
        else:
            table.pull(operation := table.begin(), self.param, exact=True)
            await operation

    def _source(self, kind: int) -> Buffer:
        self.member.require_worker("write")
        if kind == ASSIGN:
            return self.target()
        self.member.running()
        if not self.grad:
            raise UsageError("this client has no grad; pass one to Client(param, grad) or reset()")
        self.grad = self.grad.marked()
        return self.grad

    def _push(self, kind: int, source: Buffer) -> Operation:
        table = self._handle.live()
        table.push(operation := table.begin(), kind, source, check_finite=self.check_finite)
        return operation

    def _pull(self, target: Buffer) -> Operation:
        table = self._handle.live()
        table.pull(operation := table.begin(), target)
        return operation

    async def _exchange(self, param: Buffer, alphas: tuple[float, float]) -> None:
        table = self._handle.live()
        await table.equip("exchange")
        write = Write(EXCHANGE, param, table.paced, self.terms(alphas=alphas))
        table.exchange(operation := table.begin(2), write, check_finite=self.check_finite)
        await table.finish(operation)

    async def _average(self, param: Buffer, weight: float) -> None:
        table = self._handle.live()
        await table.equip("average")
        write = Write(GRAD, param, owed=True, terms=self.terms(weight=weight))
        table.write(operation := table.begin(2), write, check_finite=self.check_finite)
        table.pull(operation, param, exact=True)  # since it is what the next average is sent
        await table.finish(operation)

    async def _snapshot(self, target: Buffer) -> int:
        async with self._snapshotting:
            await self.member.wait()
            return await snapshots.snapshot(self._handle.live(), target)

    async def _newer(self, target: Buffer, version: int) -> int | None:
        while not self.member.stopped:
            try:
                await snapshots.change_after(self._handle.live(), version)
                if (found := await self._snapshot(target)) > version:
                    return found
            except (EvictedError, StoppedError):
                continue
        return None
