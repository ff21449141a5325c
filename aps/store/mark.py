"""A shard's arrays as they were at a cut. A block is copied only if it is about to change."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from aps.kernels.base import Array, Backend


class Mark:
    def __init__(
        self, arrays: dict[int, Array], blocks: Sequence[tuple[int, int]], backend: Backend
    ) -> None:
        self.arrays = arrays
        self.version = 0
        self.steps: list[tuple[int, int, int]] = []
        self._blocks, self._backend = blocks, backend
        self._copies: dict[tuple[int, int], Array] = {}  # by array and block
        self._released = dict.fromkeys(arrays, 0)  # blocks

    def keep(self, block: int) -> None:
        for number, array in self.arrays.items():
            if block >= self._released[number] and (number, block) not in self._copies:
                self._copies[number, block] = self._backend.copy(array, *self._blocks[block])

    def fetch(self, number: int, block: int, deliver: Callable[[NDArray[Any]], None]) -> None:
        array, (start, stop) = self.arrays[number], self._blocks[block]
        if (number, block) in self._copies:
            array, start, stop = self._copies[number, block], 0, stop - start
        self._backend.fetch(array, start, stop, deliver)

    def release(self, number: int, block: int) -> None:
        """Nobody will fetch this block again, or any before it."""
        self._released[number] = block + 1
        self._copies.pop((number, block), None)
