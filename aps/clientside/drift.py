"""How far a buffer has moved from the values that it last had."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aps.arrays.buffer import Buffer
from aps.arrays.shared import zeros
from aps.shards import Shard


class Loan(NamedTuple):
    buffer: Buffer  # has some blocks' change, and takes their new values in its place
    sent: dict[tuple[int, int], NDArray[Any]]  # what the blocks held at the time


class Drift:
    """Keeps one copy of the values, in main memory. A `backward` change is from now to then."""

    def __init__(self, buffer: Buffer, *, backward: bool) -> None:
        self._layout, self._backward = buffer.layout, backward
        self.restart(buffer)

    def restart(self, buffer: Buffer) -> None:
        self._allocate(buffer.table)
        self._keep(buffer)

    @contextlib.contextmanager
    def taken(self, buffer: Buffer) -> Iterator[Buffer]:
        """Lend the change so far, and afterwards measure from whatever `buffer` then holds."""
        for kept, now in self._pairs(buffer):
            self._subtract(kept, now)
        try:
            yield self._change
        except BaseException:  # a push that was cancelled is still reading it
            self._allocate(buffer.table)
            raise
        finally:
            self._keep(buffer)

    def lend(self, buffer: Buffer, spans: Iterable[tuple[int, int]]) -> Loan:
        """The same for some blocks, while `buffer` goes on changing."""
        sent = {span: buffer.copy(self._layout.pieces(*span), self._kept.dtype) for span in spans}
        for (start, stop), now in sent.items():
            self._subtract(self._kept[start:stop], now)
        return Loan(self._change, sent)

    def merge(self, buffer: Buffer, loan: Loan) -> None:
        """Give `buffer` the new values, plus its own change since the loan."""
        for (start, stop), sent in loan.sent.items():
            now = buffer.copy(pieces := self._layout.pieces(start, stop), sent.dtype)
            with np.errstate(all="ignore"):
                buffer.fill(pieces, self._kept[start:stop] + (now - sent))

    def _subtract(self, kept: NDArray[Any], now: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):  # a push refuses what isn't finite, in better words
            np.subtract(*((kept, now) if self._backward else (now, kept)), out=kept)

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
