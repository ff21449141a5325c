"""Error feedback: what compression leaves out of a table's gradient goes with the next."""

from functools import cached_property

import numpy as np

from aps.arrays.buffer import Buffer
from aps.compression import Compression
from aps.protocol import packing
from aps.spec.layout import Layout

Span = tuple[int, int]  # a block's start and stop


class Residual:
    """All of a table's transfers share one, so it outlasts a move."""

    def __init__(self, how: Compression, layout: Layout) -> None:
        self.form = packing.FORMS[type(how)].number
        self._how, self._layout = how, layout
        self._sent: dict[Span, tuple[int, bytes]] = {}  # with their write, until acknowledged
        self._unsettled: list[tuple[Span, int, bytes]] = []  # the same, from before a move

    @cached_property
    def values(self) -> packing.Values:
        return np.zeros(self._layout.size, np.float32)

    def pack(self, sequence: int, span: Span, source: Buffer) -> bytes | None:
        """A block's bytes, the same if it is sent again. None means that it must go as it is.

        That is how the server comes to refuse NaN, while the residual stays as it was.
        """
        if span in self._sent:
            return self._sent[span][1]
        if self._unsettled:
            self._settle(sequence, source)
        residual, pieces = self.values[slice(*span)], self._layout.pieces(*span)
        with np.errstate(all="ignore"):
            owed = source.copy(pieces, np.float32)
            owed += residual
        gaps = source.gaps(pieces)
        for gap in gaps:
            owed[gap] = 0
        if not -packing.LARGEST <= owed.min() <= owed.max() <= packing.LARGEST:
            return None
        self._sent[span] = sequence, (payload := packing.pack(owed, self._how))
        waiting = [residual[gap].copy() for gap in gaps]  # for their tensors' next gradient
        packing.unpack(self.form, payload, residual)
        np.subtract(owed, residual, out=residual)
        for gap, values in zip(gaps, waiting, strict=True):
            residual[gap] = values
        return payload

    def acknowledge(self, start: int, stop: int) -> None:
        self._sent = {s: sent for s, sent in self._sent.items() if not start <= s[0] < stop}

    def forget(self, start: int, stop: int) -> None:
        self.values[start:stop] = 0

    def note_move(self) -> None:
        """The blocks will be others. Whether those in flight were applied is not yet known."""
        self._unsettled += [(span, *sent) for span, sent in self._sent.items()]
        self._sent = {}

    def _settle(self, sequence: int, source: Buffer) -> None:
        """This write is being sent again, so undo what packing it did before the move."""
        unsettled, self._unsettled = self._unsettled, []
        for span, payload in ((s, payload) for s, write, payload in unsettled if write == sequence):
            pieces, refund = self._layout.pieces(*span), np.empty(span[1] - span[0], np.float32)
            packing.unpack(self.form, payload, refund)
            refund -= source.copy(pieces, np.float32)
            for gap in source.gaps(pieces):
                refund[gap] = 0
            self.values[slice(*span)] += refund
