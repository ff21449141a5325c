"""A shard's arrays as they were at a cut. A block is copied only if it is about to change."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from aps.kernels.base import Array, Backend

Amendment = Callable[[dict[int, Array]], None]  # changes one block's copies, by array


class Mark:
    """`settle(block)` finishes any change that was made before the cut, but has been put off."""

    def __init__(
        self,
        arrays: dict[int, Array],
        blocks: Sequence[tuple[int, int]],
        backend: Backend,
        settle: Callable[[int], None],
    ) -> None:
        self.arrays = arrays
        self.version = 0
        self.steps: list[tuple[int, int, int]] = []
        self.amendments: dict[int, Amendment] = {}  # by block, for this mark's copy alone
        self._blocks, self._backend, self._settle = blocks, backend, settle
        self._copies: dict[tuple[int, int], Array] = {}  # by array and block
        self._released = dict.fromkeys(arrays, 0)  # blocks

    def keep(self, block: int) -> None:
        for number, array in self.arrays.items():
            if block >= self._released[number] and (number, block) not in self._copies:
                self._copies[number, block] = self._backend.copy(array, *self._blocks[block])
        if amend := self.amendments.pop(block, None):
            amend({number: self._copies[number, block] for number in self.arrays})

    def fetch(self, number: int, block: int, deliver: Callable[[NDArray[Any]], None]) -> None:
        self._settle(block)
        if block in self.amendments:
            self.keep(block)
        array, (start, stop) = self.arrays[number], self._blocks[block]
        if (number, block) in self._copies:
            array, start, stop = self._copies[number, block], 0, stop - start
        self._backend.fetch(array, start, stop, deliver)

    def release(self, number: int, block: int) -> None:
        """Nobody will fetch this block again, or any before it."""
        self._released[number] = block + 1
        self._copies.pop((number, block), None)
