"""One tensor's copies on several devices: read as their sum, and written all alike."""

from collections.abc import Sequence

import numpy as np

from aps.arrays.host import Tensor
from aps.spec.layout import HALVES


class Replicas(Tensor):
    def __init__(self, parts: Sequence[Tensor]) -> None:
        super().__init__(parts[0], parts[0].dtype)
        self.writable = all(part.writable for part in parts)
        self._replicas = parts
        self._total = np.dtype(np.float32) if self.dtype.name in HALVES else self.dtype

    def read(self, start: int, stop: int) -> memoryview:
        first, *others = (np.frombuffer(p.read(start, stop), self.dtype) for p in self._replicas)
        total = first.astype(self._total)
        with np.errstate(all="ignore"):  # a push refuses what isn't finite, in better words
            for other in others:
                total += other
            return total.astype(self.dtype, copy=False).view(np.uint8).data

    def landed(self, start: int, stop: int, view: memoryview) -> None:
        for part in self._replicas:
            if part.staged:
                part.landed(start, stop, view)
            else:
                part.landing(start, stop)[:] = view
