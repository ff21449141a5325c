"""One tensor in main memory, reached by ranges of its elements in row-major order."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.spec.layout import HALVES, INTEGERS

SCAN = 64 * 1024  # elements at a time, so that the scan's temporaries stay in cache

Index = tuple[int | slice, ...]


class Tensor:
    """A tensor whose elements aren't bytes in order: each range is copied through a stage."""

    staged = True
    writable = True
    copied = False  # its library gave a copy, which won't change when the caller's array does

    def __init__(self, array: Any, dtype: np.dtype[Any]) -> None:
        self.dtype, self.shape = dtype, tuple(array.shape)
        self._array = array

    def read(self, start: int, stop: int) -> memoryview:
        view = self.landing(start, stop)
        for part, stage in self._parts(start, stop, view):
            self._copy_out(part, stage)
        return view

    def landing(self, start: int, stop: int) -> memoryview:
        """Where to receive this range. Call `landed` once it is full."""
        return np.empty((stop - start) * self.dtype.itemsize, np.uint8).data

    def landed(self, start: int, stop: int, view: memoryview) -> None:
        for part, stage in self._parts(start, stop, view):
            self._copy_in(part, stage)

    def finite(self) -> bool:
        if self.dtype.name in INTEGERS:
            return True
        size = math.prod(self.shape)
        ranges = (self.read(start, min(start + SCAN, size)) for start in range(0, size, SCAN))
        if self.dtype.name not in HALVES:
            return all(np.isfinite(np.frombuffer(view, self.dtype)).all() for view in ranges)
        # NumPy's isfinite takes halves one at a time, and their bits a vector at a time.
        infinity = np.array(np.inf, self.dtype).view(np.uint16)
        return all((np.frombuffer(view, np.uint16) & 0x7FFF).max() < infinity for view in ranges)

    def _parts(self, start: int, stop: int, view: memoryview) -> Iterator[tuple[Any, NDArray[Any]]]:
        """Views of the array that make up a range, each with its place in `view`."""
        stage = np.frombuffer(view, self.dtype)
        for index in slabs(tuple(self._array.shape), start, stop):
            part = self._array[index]
            count = math.prod(part.shape)
            yield part, stage[:count].reshape(tuple(part.shape))
            stage = stage[count:]

    def _copy_out(self, part: Any, stage: NDArray[Any]) -> None:
        stage[...] = part

    def _copy_in(self, part: Any, stage: NDArray[Any]) -> None:
        part[...] = stage


class Contiguous(Tensor):
    """The usual case: the socket reads and writes the array itself."""

    staged = False

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array, array.dtype)
        self._bytes = array.reshape(-1).view(np.uint8).data
        self._itemsize = array.itemsize

    def read(self, start: int, stop: int) -> memoryview:
        return self._bytes[start * self._itemsize : stop * self._itemsize]

    landing = read

    def landed(self, start: int, stop: int, view: memoryview) -> None:
        pass


def on_host(array: NDArray[Any]) -> Tensor:
    tensor = Contiguous(array) if array.flags.c_contiguous else Tensor(array, array.dtype)
    tensor.writable = array.flags.writeable
    return tensor


def slabs(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Index]:
    """Cover a row-major range with a few rectangular slices: at most two per dimension."""
    row = math.prod(shape[1:])
    while start < stop:
        first, inside = divmod(start, row)
        if inside or stop - start < row:
            count = min(stop - start, row - inside)
            yield from ((first, *rest) for rest in slabs(shape[1:], inside, inside + count))
        else:
            count = (stop - start) // row * row
            yield (slice(first, first + count // row),)
        start += count
