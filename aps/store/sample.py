"""The size of each tensor's gradient, measured on one write whenever it is asked for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.kernels.base import Slot
from aps.store.cursor import Cursor
from aps.store.dense import DenseShard


class Sample:
    def __init__(self, shard: DenseShard) -> None:
        self.squares: dict[str, float] = {}  # by tensor, of the last write that was measured
        self.tensors = 0  # how many to measure, or 0 if nobody has asked
        self._shard = shard
        self._writer: Cursor | None = None
        self._sums: dict[str, float] = {}

    def arm(self, tensors: int) -> None:
        self.tensors = tensors

    def see(self, cursor: Cursor, slot: Slot | None) -> None:
        """Take a gradient's block, once it has been checked. A skipped one has no slot."""
        shard, layout = self._shard, self._shard.layout
        if not self._follows(cursor):
            return
        start, stop = (shard.part.offset + edge for edge in shard.blocks[cursor.block])
        for tensor, first, last in layout.pieces(start, stop):
            if slot and tensor < self.tensors and tensor not in cursor.terms.absent:
                at, name = layout.offsets[tensor] + first - start, layout.names[tensor]
                self._add(name, slot.array(layout.master)[at : at + last - first])
        if cursor.block == len(shard.blocks) - 1:
            self._finish()

    def see_rows(self, cursor: Cursor, values: NDArray[Any], *, last: bool) -> None:
        if self._follows(cursor):
            self._add(self._shard.layout.names[0], values)
            if last:
                self._finish()

    def forget(self, cursor: Cursor) -> None:
        if cursor is self._writer:
            self._writer = None

    def _follows(self, cursor: Cursor) -> bool:
        if not cursor.block and not self._writer:
            self._writer, self._sums = cursor, {}
        return cursor is self._writer

    def _add(self, name: str, values: NDArray[Any]) -> None:
        part = values.astype(np.float64)
        # Not `dot`, whose BLAS would wake a thread on every core.
        self._sums[name] = self._sums.get(name, 0.0) + float(np.einsum("i,i", part, part))

    def _finish(self) -> None:
        self.squares, self.tensors, self._writer = self._sums, 0, None
