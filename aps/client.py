"""The flat-buffer client: one table, with the caller's own arrays as its two ends."""

import ssl
from collections.abc import AsyncIterator, Iterable
from typing import Any

from aps.clientside.binding import Binding
from aps.clientside.options import Options
from aps.clientside.orders import Controller
from aps.clientside.participant import Participant
from aps.compression import Compression
from aps.coq import Operation
from aps.spec.consistency import Consistency
from aps.spec.plan import Plan
from aps.spec.rules import Optimizer


class Client(Participant):
    """A worker, or with `readonly` a reader, of one table.

    `param` and `grad` are arrays or dicts of named arrays, and are used in place. From a call
    that queues work until `wait()` returns, they are the client's. docs/reference/api.md has the
    options.
    """

    def __init__(
        self,
        param: Any,
        grad: Any = None,
        *,
        address: str | Iterable[str] | None = None,
        table: str = "params",
        optimizer: Optimizer | None = None,
        consistency: Consistency | None = None,
        workers: int | None = None,
        readonly: bool = False,
        name: str | None = None,
        timeout: float = 30.0,
        check_finite: bool = True,
        transport: str = "auto",
        compression: str | Compression | None = None,
        pull_dtype: str | None = None,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        options = Options.checked(
            address=address,
            table=table,
            consistency=consistency,
            name=name,
            readonly=readonly,
            workers=workers,
            timeout=timeout,
            transport=transport,
            compression=compression,
            pull_dtype=pull_dtype,
            token=token,
            tls=tls,
        )
        super().__init__(options)
        self._binding = Binding.of(self._tables, param, grad, optimizer, check_finite)

    @property
    def version(self) -> int:
        """How many updates the table had had at the last pull. A round counts once."""
        return self._binding.version

    @property
    def staleness(self) -> int:
        """How many other writes came between this worker's pull and its last push."""
        return self._binding.staleness

    async def start(self) -> None:
        """Join the job. The first worker's `param` initialises the table; others receive it."""
        await self._binding.start()()

    def send_grad(self) -> Operation:
        """Queue `grad` for the table's rule."""
        return self._binding.push()()

    def send_param(self) -> Operation:
        """Queue `param` to replace the table's values. The rule's state stays."""
        return self._binding.assign()()

    def recv_param(self) -> Operation:
        """Queue a pull of the table into `param`."""
        return self._binding.pull()()

    async def step(self) -> None:
        """`send_grad`, `recv_param` and `wait`."""
        await self._binding.step()()

    def reset(self, param: Any, grad: Any = None) -> None:
        """Use other arrays of the same layout from now on. Queued work keeps the old ones."""
        self._binding.reset(param, grad)

    async def exchange(self, alpha: float, *, server_alpha: float | None = None) -> None:
        """With d = param - table: `param -= alpha * d` and `table += server_alpha * d`."""
        await self._binding.exchange(alpha, server_alpha)()

    async def average(self, weight: float = 1.0) -> None:
        """Make the table and `param` the weighted mean of the workers' `param`."""
        await self._binding.average(weight)()

    async def snapshot(self) -> int:
        """Pull at a cut, so that `param` holds only whole writes. Returns `version`."""
        return await self._binding.snapshot()()

    async def follow(self) -> AsyncIterator[int]:
        """Take a snapshot now and after each change, until the job stops. Yields `version`."""
        version: int | None = await self.snapshot()
        while version is not None:
            yield version
            version = await self._binding.newer(version)()

    async def configure(self, pattern: str = "*", **hyper: Any) -> None:
        """Change hyperparameters of the tensors that match, on every shard, after queued work."""
        await self._binding.configure(pattern, hyper)

    async def controller(self, plan: Plan) -> Controller:
        """Join the workers that share out this plan's batches."""
        return await Controller.join(self._member, plan)
