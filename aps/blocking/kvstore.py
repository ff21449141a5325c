"""The key-value store without `await`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aps.blocking.facade import Facade
from aps.clientside.keys import store
from aps.clientside.keys.values import several
from aps.coq import Operation
from aps.protocol.frames import ASSIGN, GRAD
from aps.spec.rules import Optimizer


class KVStore(Facade):
    """`aps.KVStore`, with the same options and methods.

    `push`, `pushpull` and `pull(out=)` only queue, and `wait()` completes them. Everything else
    blocks and returns its value.
    """

    def __init__(self, **options: Any) -> None:
        self._store = self._make_store(**options)
        self._keys = self._store._keys
        super().__init__(self._store)

    def init(self, key: Any, value: Any, optimizer: Optimizer | None = None) -> None:
        self._call(self._keys.init(key, value, optimizer))

    def init_rows(
        self, key: Any, shape: Sequence[int], optimizer: Optimizer | None = None, **options: Any
    ) -> None:
        self._call(partial(self._store.init_rows, key, shape, optimizer, **options))

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self._call(partial(self._store.set_optimizer, optimizer))

    def push(self, key: Any, value: Any, *, rows: Any = None, priority: int = 0) -> None:
        self._queue(self._keys.call(self._keys.writes(GRAD, key, value, rows), priority))

    def assign(self, key: Any, value: Any, *, rows: Any = None, priority: int = 0) -> None:
        self._complete(self._keys.call(self._keys.writes(ASSIGN, key, value, rows), priority))

    def pull(self, key: Any, out: Any = None, *, rows: Any = None, priority: int = 0) -> Any:
        pull = self._keys.call(self._keys.pulls(key, out, rows), priority, as_list=several(key))
        return self._complete(pull) if out is None else self._queue(pull)

    def pushpull(
        self, key: Any, value: Any, out: Any = None, *, rows: Any = None, priority: int = 0
    ) -> None:
        self._queue(self._keys.call(self._keys.both(key, value, out, rows), priority))

    def broadcast(self, key: Any, value: Any, out: Any, *, priority: int = 0) -> None:
        pull = self._keys.call(self._keys.pulls(key, out), priority)
        self.init(key, value)
        self._complete(pull)

    def _make_store(self, /, **options: Any) -> store.KVStore:
        """The store with `await` that this one wraps. A subclass may make another kind."""
        return store.KVStore(**options)

    def _complete(self, put: Callable[[], Operation]) -> Any:
        async def work() -> Any:
            return await put()

        return self._call(work)
