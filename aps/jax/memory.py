"""Memory for arrays that JAX will own. It is used again only once JAX has let go of it."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64  # bytes, or JAX would copy the array
SPARES = 2

Kinds = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]  # each array's shape and dtype


class Pool:
    """Touching new memory takes longer than a transfer into it."""

    def __init__(self, kinds: Kinds) -> None:
        self._kinds, self._starts, size = kinds, {}, 0
        for name, (shape, dtype) in kinds.items():
            self._starts[name] = size
            size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        self._size = size
        self._free: list[NDArray[np.uint8]] = []

    def take(self) -> dict[str, NDArray[Any]]:
        """One array of each kind, with any values. Nothing else refers to their memory."""
        memory = self._free.pop() if self._free else np.empty(self._size + ALIGNMENT, np.uint8)
        # Every view of `lease` keeps it alive, since its own base is no array.
        lease = np.frombuffer(memory.data, np.uint8, self._size, -memory.ctypes.data % ALIGNMENT)
        weakref.finalize(lease, _give_back, self._free, memory)
        return {
            name: np.ndarray(shape, dtype, lease, self._starts[name])
            for name, (shape, dtype) in self._kinds.items()
        }


def _give_back(free: list[NDArray[np.uint8]], memory: NDArray[np.uint8]) -> None:
    if len(free) < SPARES:
        free.append(memory)
