"""How far a buffer has moved from the values that it last had."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aps.arrays.buffer import Buffer
from aps.shards import Shard

Values = NDArray[Any]


class Loan(NamedTuple):
    buffer: Buffer  # has some blocks' change, and takes their new values in its place
    sent: dict[tuple[int, int], Values]  # what the blocks held at the time


class Drift:
    """Keeps one copy of the values, in `spare` memory. A `backward` change is from now to then."""

    def __init__(self, buffer: Buffer, spare: Callable[[], Buffer], *, backward: bool) -> None:
        self._layout, self._spare, self._backward = buffer.layout, spare, backward
        self.restart(buffer)

    def restart(self, buffer: Buffer) -> None:
        self._kept = self._spare()
        self._update(buffer, np.copyto)

    @contextlib.contextmanager
    def taken(self, buffer: Buffer) -> Iterator[Buffer]:
        """Lend the change so far, and afterwards measure from whatever `buffer` then holds."""
        self._update(buffer, self._subtract)
        try:
            yield self._kept
        except BaseException:  # a push that was cancelled is still reading it
            self._kept = self._spare()
            raise
        finally:
            self._update(buffer, np.copyto)

    def lend(self, buffer: Buffer, spans: Iterable[tuple[int, int]]) -> Loan:
        """The same for some blocks, while `buffer` goes on changing."""
        sent, dtype = {}, self._layout.element
        for span in spans:
            sent[span] = now = buffer.copy(pieces := self._layout.pieces(*span), dtype)
            self._subtract(change := self._kept.copy(pieces, dtype), now)
            self._kept.fill(pieces, change)
        return Loan(self._kept, sent)

    def merge(self, buffer: Buffer, loan: Loan) -> None:
        """Give `buffer` the new values, plus its own change since the loan."""
        for span, sent in loan.sent.items():
            now = buffer.copy(pieces := self._layout.pieces(*span), sent.dtype)
            with np.errstate(all="ignore"):
                buffer.fill(pieces, self._kept.copy(pieces, sent.dtype) + (now - sent))

    def _subtract(self, kept: Values, now: Values) -> None:
        with np.errstate(all="ignore"):  # a push refuses what isn't finite, in better words
            np.subtract(*((kept, now) if self._backward else (now, kept)), out=kept)

    def _update(self, buffer: Buffer, change: Callable[[Values, Values], None]) -> None:
        """Have `change(kept, now)` rewrite each piece of the copy."""
        layout = self._layout
        for span in layout.blocks(Shard(0, layout.size)):
            views = self._kept.read(pieces := layout.pieces(*span))
            for kept, now in zip(views, buffer.read(pieces), strict=True):
                change(np.frombuffer(kept, layout.element), np.frombuffer(now, layout.element))
            self._kept.landed(pieces, views)
