"""How far a buffer has moved from the values that it last had."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.arrays.buffer import Buffer
from aps.arrays.shared import zeros
from aps.shards import Shard


class Drift:
    """Keeps one copy of the values, in main memory."""

    def __init__(self, buffer: Buffer) -> None:
        self._layout = buffer.layout
        self._allocate(buffer.table)
        self._keep(buffer)

    @contextlib.contextmanager
    def taken(self, buffer: Buffer) -> Iterator[Buffer]:
        """Lend the change so far, and afterwards measure from whatever `buffer` then holds."""
        with np.errstate(all="ignore"):  # a push refuses what isn't finite, in better words
            for kept, now in self._pairs(buffer):
                np.subtract(now, kept, out=kept)
        try:
            yield self._change
        except BaseException:  # a push that was cancelled is still reading it
            self._allocate(buffer.table)
            raise
        finally:
            self._keep(buffer)

    def _allocate(self, table: str) -> None:
        layout = self._layout
        self._kept = zeros(layout.size, layout.element)
        spans = zip(layout.names, layout.shapes, itertools.pairwise(layout.offsets), strict=True)
        views = {name: self._kept[a:b].reshape(shape) for name, shape, (a, b) in spans}
        self._change = Buffer(views, "the local updates", table, layout)

    def _keep(self, buffer: Buffer) -> None:
        for kept, now in self._pairs(buffer):
            kept[...] = now

    def _pairs(self, buffer: Buffer) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for start, stop in self._layout.blocks(Shard(0, self._layout.size)):
            for view in buffer.read(self._layout.pieces(start, stop)):
                now = np.frombuffer(view, self._kept.dtype)
                yield self._kept[start : start + now.size], now
                start += now.size
