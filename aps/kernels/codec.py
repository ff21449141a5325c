"""Between a block's bytes on the wire and the values that a shard computes with.

numba has no 16-bit floats, and NumPy's casts for them aren't vectorised, so halves are
converted here by their bits.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32, uint16, uint32
from numpy.typing import NDArray

from aps.kernels.jit import compiled, vector
from aps.spec.layout import HALVES, INTEGERS

Bits = NDArray[Any]


class Codec:
    """Checks and converts the blocks of one dtype."""

    def __init__(self, dtype: str) -> None:
        self.finite: Callable[[Bits, int], bool] = lambda values, count: True
        self._widen = self._narrow = None
        if dtype == "float64":
            self.finite = compiled(_finite64, vector(np.float64), numba.int64)
        elif dtype not in INTEGERS:
            self.finite = compiled(_finite32, vector(float32), numba.int64)
        if dtype in HALVES:
            brain = dtype == "bfloat16"
            halves, singles = vector(uint16), vector(uint32)
            self._widen = compiled(_from_bfloat16 if brain else _from_float16, halves, singles)
            self._narrow = compiled(_to_bfloat16 if brain else _to_float16, singles, halves)

    def decode(self, block: NDArray[Any], count: int) -> bool:
        """Turn the bytes at the start of `block` into `count` values. Are they all finite?"""
        if self._widen:
            self._widen(block.view(uint16)[:count].copy(), block.view(uint32))
        return self.finite(block, count)

    def encode(self, values: NDArray[Any]) -> memoryview:
        if self._narrow:
            halves = np.empty(values.size, uint16)
            self._narrow(values.view(uint32), halves)
            values = halves
        return values.data.cast("B")


def _finite32(values: Bits, count: int) -> bool:
    # A maximum over the bits vectorises, where a search that stops early would not.
    bits, top = values.view(uint32), uint32(0)
    for i in range(count):
        top = max(top, uint32(bits[i] & 0x7FFFFFFF))
    return bool(top < 0x7F800000)


def _finite64(values: Bits, count: int) -> bool:
    bits, top = values.view(np.int64), 0
    for i in range(count):
        top = max(top, bits[i] & 0x7FFFFFFFFFFFFFFF)
    return top < 0x7FF0000000000000


def _from_bfloat16(halves: Bits, singles: Bits) -> None:
    for i in range(halves.size):
        singles[i] = uint32(halves[i]) << 16


def _to_bfloat16(singles: Bits, halves: Bits) -> None:
    for i in range(singles.size):
        bits = singles[i]
        nearest_even = uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        halves[i] = 0x7FC0 if uint32(bits & 0x7FFFFFFF) > 0x7F800000 else nearest_even


def _from_float16(halves: Bits, singles: Bits) -> None:
    for i in range(halves.size):
        size = uint32(halves[i] & 0x7FFF)
        if size < 0x0400:  # subnormal: a count of the smallest step
            bits = float32(float32(np.int32(size)) * float32(2.0**-24)).view(uint32)
        elif size < 0x7C00:  # the exponent's bias goes from 15 to 127
            bits = uint32((size << 13) + (112 << 23))
        else:
            bits = uint32((size << 13) | 0x7F800000)
        singles[i] = bits | uint32((halves[i] & 0x8000) << 16)


def _to_float16(singles: Bits, halves: Bits) -> None:
    for i in range(singles.size):
        size = uint32(singles[i] & 0x7FFFFFFF)
        if size < 113 << 23:  # subnormal: next to 0.5, float32's own step is float16's smallest
            bits = uint32(float32(uint32(size).view(float32) + float32(0.5)).view(uint32) & 0xFFFF)
        elif size < 143 << 23:
            bits = uint32(uint32(size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13)
        else:
            bits = uint32(0x7E00 if size > 0x7F800000 else 0x7C00)
        halves[i] = bits | ((singles[i] >> 16) & 0x8000)
