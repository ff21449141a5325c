"""Rows' first values. Each depends only on the seed and its place in the table."""

import statistics
from typing import Any

import numba
import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray

from aps.kernels.jit import compiled, inlined, vector

STEP_BITS = 12  # of the curve from a uniform number to a normal one, which ends at 3.7 deviations


class Noise:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        points, inverse = 2**STEP_BITS + 1, statistics.NormalDist().inv_cdf
        self._curve = np.array([inverse((i + 0.5) / points) for i in range(points)], float32)
        arrays = vector(dtype), vector(np.int64), vector(float32)
        self._fill = compiled(_fill, *arrays, numba.int64, numba.uint64, numba.float64)

    def fill(self, out: NDArray[Any], ids: NDArray[Any], width: int, seed: int, std: float) -> None:
        self._fill(out, ids, self._curve, width, uint64(seed), std)


@inlined  # type: ignore[untyped-decorator]
def _mixed(x: Any) -> Any:
    """SplitMix64's hash of a counter."""
    x *= uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


def _fill(
    out: NDArray[Any], ids: NDArray[Any], curve: NDArray[Any], width: int, seed: Any, std: float
) -> None:
    origin = _mixed(seed + uint64(1))
    for row in range(ids.size):
        first, values = origin + uint64(ids[row] * width), out[row * width :]
        for i in range(width):
            bits = _mixed(first + uint64(i))
            step = bits >> uint64(64 - STEP_BITS)
            along = float32(np.int32(bits & uint64(2**24 - 1))) * float32(2.0**-24)
            low, high = curve[step], curve[step + uint64(1)]
            values[i] = float32(std) * (low + along * (high - low))
