"""Error feedback: what compression leaves out of one shard's gradient goes with the next."""

from collections.abc import Sequence

import numpy as np

from aps.arrays.buffer import Buffer
from aps.compression import Compression
from aps.protocol import packing
from aps.spec.layout import Piece


class Residual:
    def __init__(self, how: Compression) -> None:
        self.form = packing.FORMS[type(how)].number
        self._how = how
        self._residuals: dict[int, packing.Values] = {}  # by block
        self._sent: dict[int, bytes] = {}  # of this write, until they are acknowledged

    def pack(self, block: int, source: Buffer, pieces: Sequence[Piece]) -> bytes | None:
        """A block's bytes, the same if it is sent again. None means that it must go as it is.

        That is how the server comes to refuse NaN, while the residual stays as it was.
        """
        if block in self._sent:
            return self._sent[block]
        with np.errstate(all="ignore"):
            owed = source.copy(pieces, np.float32)
            if block not in self._residuals:
                self._residuals[block] = np.zeros_like(owed)
            residual = self._residuals[block]
            owed += residual
        gaps = source.gaps(pieces)
        for gap in gaps:
            owed[gap] = 0
        if not -packing.LARGEST <= owed.min() <= owed.max() <= packing.LARGEST:
            return None
        self._sent[block] = payload = packing.pack(owed, self._how)
        waiting = [residual[gap].copy() for gap in gaps]  # for their tensors' next gradient
        packing.unpack(self.form, payload, residual)
        np.subtract(owed, residual, out=residual)
        for gap, values in zip(gaps, waiting, strict=True):
            residual[gap] = values
        return payload

    def acknowledge(self, before: float) -> None:
        self._sent = {block: sent for block, sent in self._sent.items() if block >= before}

    def forget(self) -> None:
        self._residuals.clear()
