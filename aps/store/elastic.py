"""The elastic exchange between a worker's values and a shard's, which are the centre."""

from collections.abc import Callable

from aps.kernels.base import Backend, Launch, Slot
from aps.kernels.source import Variant
from aps.spec.layout import Layout
from aps.store.dense import DenseShard


def attract(
    centre: float, w: float, reply: float, alpha: float, server_alpha: float
) -> tuple[float, float]:
    return centre + server_alpha * (w - centre), w - alpha * (w - centre)


def variant(layout: Layout) -> Variant:
    return Variant(attract, ("reply",), ("reply",), layout.master)


class Elastic:
    """The server works out both sides, so the reply lands in the worker's array as it is."""

    def __init__(self, shard: DenseShard, backend: Backend) -> None:
        self._shard, self._backend = shard, backend
        self._kernel = backend.kernel(variant(shard.layout))
        self._reply = backend.zeros(max(b - a for a, b in shard.blocks), shard.layout.master)

    def exchange(
        self, block: int, slot: Slot, alphas: tuple[float, float], keep: Callable[[bytes], None]
    ) -> None:
        """Call `keep`, now or later, with the worker's new values."""
        start, stop = self._shard.blocks[block]
        count, encode = stop - start, self._shard.codec.encode
        launch = Launch(self._kernel, 0, count, [self._reply], (0.0, 0.0, *alphas))
        self._backend.update(self._shard.changing(block)[start:stop], 0, count, slot, [launch])
        self._backend.fetch(self._reply, 0, count, lambda values: keep(bytes(encode(values))))
