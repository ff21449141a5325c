"""A job's places, for a client. etcd is followed on a thread, so a busy worker keeps up too."""

import asyncio
from typing import TYPE_CHECKING

from aps.base.address import Etcd, Place, Where
from aps.base.errors import UnavailableError
from aps.base.loops import LoopThread, ticks

if TYPE_CHECKING:
    from aps.discovery.registry import Registry


class Directory:
    def __init__(self, where: Where) -> None:
        self.where = where
        self.places = [] if isinstance(where, Etcd) else [Place(server) for server in where]
        self._thread: LoopThread | None = None

    async def open(self, timeout: float) -> None:
        """Wait until every shard has a primary."""
        if isinstance(where := self.where, Etcd):
            from aps.discovery.registry import Registry

            self._thread, registry = LoopThread("aps-discovery"), Registry(where)
            stack = self._thread.stack

            async def follow() -> list[Place]:
                await stack.enter_async_context(registry)
                return await find(registry, timeout)

            self.places = await asyncio.wrap_future(self._thread.submit(follow()))

    def close(self) -> None:
        if thread := self._thread:
            self._thread = None
            thread.close()


def places_of(registry: "Registry") -> list[Place]:
    """Raises unless all are known. Records outlive a job that was killed, so ask a live server."""
    if not registry.revision:
        raise registry.trouble or UnavailableError(f"{registry.where} has yet to answer")
    count = registry.nodes[0].shards if registry.nodes else 0
    served = [s for s, r in registry.records.items() if s < count == r.primary.shards]
    if not count or len(served) < count:
        found = f"{len(served)} of its {count} shards have" if count else "no shard has"
        raise UnavailableError(
            f"in {registry.where}, {found} a server; "
            "check the name, or start each with `aps serve --join`"
        )
    return [registry.place(shard) for shard in range(count)]


async def find(registry: "Registry", timeout: float) -> list[Place]:
    pauses = ticks(0.02)
    while True:
        try:
            return places_of(registry)
        except UnavailableError:
            if (timeout := timeout - await anext(pauses)) < 0:
                raise
