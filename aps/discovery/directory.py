"""A job's places, for a client. etcd is followed on a thread, so a busy worker keeps up too."""

import asyncio
from typing import TYPE_CHECKING

from aps.base.address import Etcd, Place, Where
from aps.base.errors import UnavailableError
from aps.base.loops import LoopThread, ticks
from aps.protocol.job import address_of
from aps.protocol.messages import ServerId

if TYPE_CHECKING:
    from aps.discovery.registry import Registry


class Directory:
    """It gives the same `Place` for a server each time, since a place remembers how to dial it."""

    def __init__(self, where: Where) -> None:
        self.where = where
        self._listed = [] if isinstance(where, Etcd) else [Place(server) for server in where]
        self._known = {place.now[0]: place for place in self._listed}
        self._thread: LoopThread | None = None
        self._registry: Registry | None = None

    @property
    def lead(self) -> Place:
        return self._listed[0]

    async def open(self, timeout: float) -> None:
        """Wait until the first shard has a primary."""
        if isinstance(where := self.where, Etcd):
            from aps.discovery.registry import Registry

            self._thread, registry = LoopThread("aps-discovery"), Registry(where)
            stack, self._registry = self._thread.stack, registry

            async def follow() -> list[Place]:
                await stack.enter_async_context(registry)
                return await find(registry, timeout, 1)

            self._listed = await asyncio.wrap_future(self._thread.submit(follow()))

    async def listed(self, timeout: float) -> list[Place]:
        """All that the address names. In etcd, it waits until every shard has a primary."""
        if self._thread and self._registry:
            return await asyncio.wrap_future(self._thread.submit(find(self._registry, timeout)))
        return self._listed

    def place_of(self, server: ServerId) -> Place:
        """For a server that the lead has named."""
        address = address_of(server, self.lead.now[0])
        if self._registry:
            return self._registry.place_or(server.slot, address)
        return self._known.setdefault(address, Place(address))

    def close(self) -> None:
        if thread := self._thread:
            self._thread = None
            thread.close()


def places_of(registry: "Registry", first: int | None = None) -> list[Place]:
    """Of all the shards, or the `first` few. Raises unless those are known.

    Records outlive a job that was killed, so it is a live server that says how many there are.
    """
    if not registry.revision:
        raise registry.trouble or UnavailableError(f"{registry.where} has yet to answer")
    count = registry.nodes[0].shards if registry.nodes else 0
    served = [s for s, r in registry.records.items() if s < count == r.primary.shards]
    if not count or not set(wanted := range(first or count)) <= set(served):
        found = f"{len(served)} of its {count} shards have" if count else "no shard has"
        raise UnavailableError(
            f"in {registry.where}, {found} a server; "
            "check the name, or start each with `aps serve --join`"
        )
    return [registry.place(shard) for shard in wanted]


async def find(registry: "Registry", timeout: float, first: int | None = None) -> list[Place]:
    pauses = ticks(0.02)
    while True:
        try:
            return places_of(registry, first)
        except UnavailableError:
            if (timeout := timeout - await anext(pauses)) < 0:
                raise
