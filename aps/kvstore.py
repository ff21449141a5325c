"""A key-value store in the manner of MXNet's. `create` has its kinds and its defaults."""

import asyncio
import contextlib
import secrets
from typing import Any, Literal, overload

from aps import blocking as without_await
from aps.base.access import Access
from aps.base.errors import MismatchError, UsageError
from aps.base.loops import LoopThread
from aps.clientside.keys.store import KVStore
from aps.spec.consistency import Async, Sync
from aps.spec.optimizers import Assign
from aps.spec.rules import Optimizer

__all__ = ["create"]

DISTRIBUTED = {"dist_async": Async(), "dist_sync": Sync("sum"), "dist_device_sync": Sync("sum")}
LOCAL = ("local", "device", "local_update_cpu", "local_allreduce_cpu")


class DistributedStore(KVStore):
    """Until it has an optimizer, a push replaces the stored value."""

    def __init__(self, kind: str, **options: Any) -> None:
        self.type = kind
        super().__init__(**options)
        if not self._default:
            self._default = {"*": Assign().spec()}


class LocalStore(DistributedStore):
    """A store with a server of its own, on a thread."""

    def __init__(self, kind: str, **options: Any) -> None:
        for name in "address", "workers":
            if name in options:
                raise UsageError(
                    f'a {kind!r} store is one process\'s own; for {name}=, use "dist_sync"'
                )
        super().__init__(kind, address="127.0.0.1:1", workers=1, **options)  # until it has started
        self._serving = contextlib.AsyncExitStack()
        if options.get("optimizer"):
            self._require_updates()

    async def start(self) -> None:
        from aps.server import Server

        self._member.require_idle()
        async with contextlib.AsyncExitStack() as stack:
            access = Access(secrets.token_hex(16))
            thread, server = LoopThread("aps-local"), Server(access=access)
            stack.callback(thread.close)
            await asyncio.wrap_future(thread.submit(thread.stack.enter_async_context(server)))
            self._member.use_own_server(server.address, access)
            await super().start()
            self._serving = stack.pop_all()

    async def stop(self, shutdown: bool = False) -> None:
        async with self._serving:
            await super().stop(shutdown)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        async with self._serving:
            await super().__aexit__(kind, error, trace)

    async def set_optimizer(self, optimizer: Optimizer) -> None:
        self._require_updates()
        await super().set_optimizer(optimizer)

    def _require_updates(self) -> None:
        if self.type == "local_allreduce_cpu":
            raise UsageError(f'a {self.type!r} store only aggregates; for an optimizer use "local"')


class BlockingStore(without_await.KVStore):
    """The same kinds, without `await`."""

    def __init__(self, kind: str, **options: Any) -> None:
        super().__init__(kind=kind, **options)
        self.type = kind

    def _make_store(self, /, **options: Any) -> KVStore:
        return _store_of_kind(**options)


@overload
def create(
    kind: str = ..., *, blocking: Literal[False] = ..., **options: Any
) -> DistributedStore: ...
@overload
def create(kind: str = ..., *, blocking: Literal[True], **options: Any) -> BlockingStore: ...


def create(
    kind: str = "local", *, blocking: bool = False, **options: Any
) -> DistributedStore | BlockingStore:
    """An `aps.KVStore`, or with `blocking` an `aps.blocking.KVStore`, yet to be started."""
    kind = str(kind).strip().lower()
    return BlockingStore(kind, **options) if blocking else _store_of_kind(kind, **options)


def _store_of_kind(kind: str, **options: Any) -> DistributedStore:
    if kind in LOCAL:
        return LocalStore(kind, **options)
    if not (mode := DISTRIBUTED.get(kind)):
        raise UsageError(
            f"there is no kind {kind!r}; use one of {', '.join([*DISTRIBUTED, *LOCAL])}"
        )
    if (asked := options.pop("consistency", None)) not in (None, mode):
        raise MismatchError(f"{kind!r} means {mode}, not {asked}; for that, use aps.KVStore")
    return DistributedStore(kind, consistency=mode, **options)
