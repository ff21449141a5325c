"""The flat-buffer client: one table, with the caller's own arrays as its two ends."""

import asyncio
from collections.abc import Iterable
from typing import Any, Self

from aps import limits, options, rules
from aps.arrays.buffer import Buffer
from aps.consistency import Consistency
from aps.coq import Operation
from aps.errors import UsageError
from aps.membership import Membership
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD
from aps.session import Session
from aps.table import RemoteTable, attach


class Client:
    """A worker, or with `readonly` a reader, of one table.

    `param` and `grad` are arrays or dicts of named arrays, and are used in place. From a call
    that queues work until `wait()` returns, they belong to the client. docs/api.md has the
    options.
    """

    def __init__(
        self,
        param: Any,
        grad: Any = None,
        *,
        address: str | Iterable[str] | None = None,
        table: str = "params",
        optimizer: options.Optimizer | None = None,
        consistency: Consistency | None = None,
        workers: int | None = None,
        readonly: bool = False,
        name: str | None = None,
        timeout: float = 30.0,
        check_finite: bool = True,
        transport: str = "auto",
    ) -> None:
        checked = options.Options.checked(
            address=address,
            group=table,
            name=name,
            readonly=readonly,
            workers=workers,
            timeout=timeout,
            transport=transport,
        )
        self._member = Membership(checked)
        self._check_finite = options.flag("check_finite", check_finite)
        self._param = Buffer(param, "param", table)
        layout, patterns = self._param.layout, options.patterns(optimizer)
        self._grad = None if grad is None else Buffer(grad, "grad", table, layout)
        if patterns:
            rules.choose(patterns, layout.names)
        self._declaration = m.Table(table, layout, patterns, options.mode(consistency))
        self._table: RemoteTable | None = None

    @property
    def rank(self) -> int | None:
        """This worker's number among its table's, from 0. A reader has none."""
        return self._member.session.rank

    @property
    def num_workers(self) -> int:
        """The table's live workers, and those that are expected but have yet to join."""
        return self._member.session.monitor.workers

    @property
    def version(self) -> int:
        """How many updates the table had had at the last pull."""
        return self._table.version if self._table else 0

    @property
    def staleness(self) -> int:
        """How many other writes came between this worker's pull and its last push."""
        return self._table.staleness if self._table else 0

    async def start(self) -> None:
        """Join the job. The first worker's `param` initialises the table; others receive it."""
        await self._member.start(self._begin)

    async def stop(self, shutdown: bool = False) -> None:
        """Finish queued work and leave the job. With `shutdown`, stop the servers too."""
        await self._member.stop(shutdown)

    def send_grad(self) -> Operation:
        """Queue `grad` for the table's rule."""
        return self._write(GRAD, self._source(GRAD))

    def send_param(self) -> Operation:
        """Queue `param` to replace the table's values. The rule's state stays."""
        return self._write(ASSIGN, self._source(ASSIGN))

    def recv_param(self) -> Operation:
        """Queue a pull of the table into `param`."""
        return self._pull(self._target())

    async def wait(self) -> None:
        """Until the queue is empty and both buffers are free. Raises the first failure."""
        await self._member.running().queue.wait()

    async def ping(self) -> int:
        """Let queued work advance, without waiting for it. Returns how many transfers are left."""
        queue = self._member.running().queue
        queue.run()
        await asyncio.sleep(0)
        return len(queue)

    async def step(self) -> None:
        """`send_grad`, `recv_param` and `wait`."""
        await self._step(*self._ends())

    def reset(self, param: Any, grad: Any = None) -> None:
        """Use other arrays of the same layout from now on. Queued work keeps the old ones."""
        table, layout = self._param.table, self._param.layout
        self._param, self._grad = (
            Buffer(param, "param", table, layout),
            None if grad is None else Buffer(grad, "grad", table, layout),
        )

    async def configure(self, pattern: str = "*", **hyper: Any) -> None:
        """Change hyperparameters of the tensors that match, on every shard, after queued work."""
        self._member.require_worker("configure a table")
        changes = {name: rules.plain(name, value) for name, value in hyper.items()}
        if not changes:
            raise UsageError("configure() needs something to change, such as lr=0.01")
        await self.wait()
        await self._live().configure(limits.name("pattern", pattern), changes)

    async def barrier(self) -> None:
        """Finish queued work, and wait until the table's other workers have done the same."""
        await self._member.barrier()

    def report(self, **numbers: Any) -> None:
        """Note metrics, such as `loss=`. The latest go with each heartbeat, so it never blocks."""
        self._member.report(numbers)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._member.exit(error)

    # Each transfer has two halves. `aps.blocking` runs the first on the caller's thread, where
    # its GPU stream is current and its mistakes belong, and the second on the loop's.

    def _source(self, kind: int) -> Buffer:
        self._member.require_worker("write")
        if kind == ASSIGN:
            return self._target()
        self._member.running()
        if not self._grad:
            raise UsageError("this client has no grad; pass one to Client(param, grad) or reset()")
        self._grad = self._grad.marked()
        return self._grad

    def _target(self) -> Buffer:
        self._member.running()
        self._param = self._param.marked()
        return self._param

    def _ends(self) -> tuple[Buffer, Buffer]:
        source, self._param = self._source(GRAD), self._param.marked()
        return source, self._param

    def _write(self, kind: int, source: Buffer) -> Operation:
        return self._live().write(kind, source, check_finite=self._check_finite)

    def _pull(self, target: Buffer) -> Operation:
        return self._live().pull(target)

    async def _step(self, source: Buffer, target: Buffer) -> None:
        table = self._live()
        table.write(GRAD, source, check_finite=self._check_finite)
        pull = table.pull(target)
        try:
            await table.session.queue.wait()
        except asyncio.CancelledError:
            pull.cancel()
            raise

    async def _begin(self, session: Session) -> None:
        attached = await attach(session, self._declaration)
        # The table's order of tensors is its first worker's.
        self._param = self._param.arranged(attached.layout).marked()
        self._grad = self._grad and self._grad.arranged(attached.layout)
        self._table = table = RemoteTable(session, attached.layout)
        table.open(attached.table)
        await (table.initialise(self._param) if attached.initialise else table.pull(self._param))

    def _live(self) -> RemoteTable:
        session = self._member.live()
        assert self._table
        if self._table.session is not session:
            self._table = self._table.moved_to(session, self._declaration)
        return self._table
