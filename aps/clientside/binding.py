"""A client's arrays, bound to its table.

A transfer has two halves. The first looks at the arrays, so it runs on the caller's thread, where
its GPU stream is current and its mistakes belong. It returns the second, which runs on the loop.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from aps.arrays.buffer import Buffer
from aps.base import limits
from aps.base.errors import EvictedError, MismatchError, StoppedError, UsageError
from aps.clientside import options, snapshots
from aps.clientside.membership import Membership
from aps.clientside.session import Session
from aps.clientside.table import RemoteTable, attach
from aps.clientside.transfer import Write
from aps.coq import Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, EXCHANGE, GRAD
from aps.spec import rules
from aps.spec.rules import Optimizer

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class Binding:
    def __init__(
        self, member: Membership, declaration: m.Declaration, param: Buffer, check_finite: bool
    ) -> None:
        self.member, self.param = member, param
        self.grad: Buffer | None = None
        self.table: RemoteTable | None = None
        self._declaration = declaration
        self.check_finite = options.flag("check_finite", check_finite)
        self._snapshotting = asyncio.Lock()

    @classmethod
    def of(
        cls,
        member: Membership,
        param: Any,
        grad: Any,
        optimizer: Optimizer | None,
        check_finite: bool,
    ) -> Self:
        """For the table that the member's group is named after."""
        name, patterns = member.options.group, rules.patterns(optimizer, member.options.workers)
        values = Buffer(param, "param", name)
        binding = cls(member, m.Declaration(name, values.layout, patterns), values, check_finite)
        binding.grad = None if grad is None else Buffer(grad, "grad", name, values.layout)
        if patterns:
            rules.choose(patterns, values.layout.names)
        return binding

    @property
    def version(self) -> int:
        return min(self.table.versions) if self.table else 0

    @property
    def staleness(self) -> int:
        return self.table.staleness if self.table else 0

    @property
    def rules(self) -> m.Patterns:
        """Those that this client was given."""
        return self._declaration.rules or {}

    def reset(self, param: Any, grad: Any) -> None:
        table, layout = self.param.table, self.param.layout
        self.param, self.grad = (
            Buffer(param, "param", table, layout),
            None if grad is None else Buffer(grad, "grad", table, layout),
        )

    def start(self) -> Work[None]:
        self.param = self.param.marked()
        return partial(self.member.start, self.open)

    def push(self, kind: int) -> Callable[[], Operation]:
        return partial(self._push, kind, self._source(kind))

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

    async def push_and_pull(self, source: Buffer, target: Buffer) -> None:
        table = self.live()
        operation = table.begin(2)
        table.push(operation, GRAD, source, check_finite=self.check_finite)
        table.pull(operation, target)
        await self._finish(operation)

    async def configure(self, pattern: str, hyper: dict[str, Any]) -> None:
        self.member.require_worker("configure a table")
        changes = {name: rules.plain(name, value) for name, value in hyper.items()}
        if not changes:
            raise UsageError("configure() needs something to change, such as lr=0.01")
        change = m.Configure(0, limits.name("pattern", pattern), changes)
        await self.member.wait()
        table = self.live()
        await snapshots.change_after(table, -1)  # an open round is queued work too
        await table.change(change)

    async def require_rules(self, rules: m.Patterns) -> m.Patterns:
        """Give the table these rules, unless it has some of the same kinds. Returns the table's."""
        table = self.live()
        await table.opened()
        return (await attach(table.session, replace(self._declaration, rules=rules))).rules or {}

    async def open(self, session: Session, first: Work[None] | None = None) -> None:
        """Initialise the table or pull it. The initialiser does `first` while the others wait."""
        try:
            attached = await attach(session, self._declaration)
        except MismatchError as error:
            if restored := session.monitor.founding.restored:
                hint = f"the job was restored from checkpoint {restored}; for a new job, use a new"
                raise MismatchError(f"{error} ({hint} --checkpoint-dir)") from None
            raise
        # The table's order of tensors is its first worker's.
        self.param = self.param.arranged(attached.layout)
        self.grad = self.grad and self.grad.arranged(attached.layout)
        self.table = table = RemoteTable(session, attached)
        table.open(attached.table)
        if attached.initialise:
            if first:
                await first()
            await table.initialise(self.param)
            table.mirror = self.param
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
        table = self.live()
        table.push(operation := table.begin(), kind, source, check_finite=self.check_finite)
        return operation

    def _pull(self, target: Buffer) -> Operation:
        table = self.live()
        table.pull(operation := table.begin(), target)
        return operation

    async def _exchange(self, param: Buffer, alphas: tuple[float, float]) -> None:
        table = self.live()
        await table.change(m.Equip(0, "exchange"))
        write = Write(EXCHANGE, param, table.paced, m.Terms(alphas=alphas))
        table.exchange(operation := table.begin(2), write, check_finite=self.check_finite)
        await self._finish(operation)

    async def _average(self, param: Buffer, weight: float) -> None:
        table = self.live()
        await table.change(m.Equip(0, "average"))
        table.session.paced = True
        terms = m.Terms(weight=weight, rank=table.session.rank or 0)
        write = Write(GRAD, param, owed=True, terms=terms)
        table.write(operation := table.begin(2), write, check_finite=self.check_finite)
        table.pull(operation, param, exact=True)  # since it is what the next average is sent
        await self._finish(operation)

    async def _snapshot(self, target: Buffer) -> int:
        async with self._snapshotting:
            await self.member.wait()
            return await snapshots.snapshot(self.live(), target)

    async def _newer(self, target: Buffer, version: int) -> int | None:
        while not isinstance(self.member.session.ending, StoppedError):
            try:
                await snapshots.change_after(self.live(), version)
                if (found := await self._snapshot(target)) > version:
                    return found
            except (EvictedError, StoppedError):
                continue
        return None

    async def _finish(self, operation: Operation) -> None:
        """Wait for all queued work, of which this is the last."""
        try:
            await self.member.session.queue.wait()
        except asyncio.CancelledError:
            operation.cancel()
            raise
        if operation.error:  # another task's wait has raised it too
            raise operation.error

    def live(self) -> RemoteTable:
        session = self.member.live()
        assert self.table
        if self.table.session is not session:
            self.table = self.table.moved_to(session, self._declaration)
        return self.table
