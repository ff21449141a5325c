"""The key-value store: one table per key, and calls that name their arrays."""

import ssl
from collections.abc import Iterable, Sequence
from typing import Any

from aps.base.errors import UsageError
from aps.clientside.keys.selection import scatter
from aps.clientside.keys.tables import KeyTables
from aps.clientside.keys.values import several
from aps.clientside.options import Options
from aps.clientside.participant import Participant
from aps.clientside.session import Session
from aps.compression import Compression
from aps.coq import Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD
from aps.spec.consistency import Consistency
from aps.spec.rules import Optimizer, patterns


class KVStore(Participant):
    """Arrays under int or str keys. It takes `Client`'s options, and `table` names the store.

    Wherever there is a key, there may be a list of keys, with lists of arrays to match. Wherever
    there is an array, there may be a list of them, one per device. From a call that queues work
    until that is done, its arrays belong to the store.
    """

    def __init__(
        self,
        *,
        address: str | Iterable[str] | None = None,
        table: str = "kvstore",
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
        checked = Options.checked(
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
        super().__init__(checked)
        self._keys = KeyTables(self._tables, check_finite)
        self._default = patterns(optimizer, checked.workers)

    async def start(self) -> None:
        """Join the job."""
        await self._member.start(self._begin)

    async def init(self, key: Any, value: Any, optimizer: Optimizer | None = None) -> None:
        """Make a key. The first worker's value is kept, and the others' are ignored."""
        await self._keys.init(key, value, optimizer)()

    async def init_rows(
        self,
        key: Any,
        shape: Sequence[int],
        optimizer: Optimizer | None = None,
        *,
        std: float = 0.01,
        seed: int = 0,
        dtype: Any = "float32",
    ) -> None:
        """Make a key that is reached by `rows=`. The servers draw its values, around 0."""
        await self._keys.init_rows(key, shape, dtype, optimizer, scatter(std, seed))()

    async def set_optimizer(self, optimizer: Optimizer) -> None:
        """After queued work, set the rule of every key, now and later, with none of its own."""
        self._member.require_worker("set an optimizer")
        rules = patterns(optimizer, self._member.options.workers)
        if not rules:
            raise UsageError("set_optimizer() needs a rule, such as aps.SGD(lr=0.1)")
        await self._keys.settle()
        await self._member.live().change(m.Default(self._member.options.group, rules, weak=False))

    def push(self, key: Any, value: Any, *, rows: Any = None, priority: int = 0) -> Operation:
        """Queue a gradient for the key's rule. Devices' arrays are summed, and None is skipped."""
        return self._keys.call(self._keys.writes(GRAD, key, value, rows), priority)()

    def assign(self, key: Any, value: Any, *, rows: Any = None, priority: int = 0) -> Operation:
        """Queue `value` to replace the key's. The rule's state stays."""
        return self._keys.call(self._keys.writes(ASSIGN, key, value, rows), priority)()

    def pull(self, key: Any, out: Any = None, *, rows: Any = None, priority: int = 0) -> Operation:
        """Queue a pull into every array of `out`. Without `out`, awaiting it gives a new array."""
        return self._keys.call(self._keys.pulls(key, out, rows), priority, as_list=several(key))()

    def pushpull(
        self, key: Any, value: Any, out: Any = None, *, rows: Any = None, priority: int = 0
    ) -> Operation:
        """Queue a push, and behind it a pull into `out`, or else into `value`."""
        return self._keys.call(self._keys.both(key, value, out, rows), priority)()

    async def broadcast(self, key: Any, value: Any, out: Any, *, priority: int = 0) -> None:
        """`init`, and then a pull into `out`."""
        pull = self._keys.call(self._keys.pulls(key, out), priority)
        await self.init(key, value)
        await pull()

    async def _begin(self, session: Session) -> None:
        options = session.options
        if self._default and not options.readonly:
            await session.change(m.Default(options.group, self._default, weak=True))
