"""Histograms, and the totals that a client's heartbeats carry."""

from collections.abc import Mapping

import msgspec
import numpy as np
from numpy.typing import NDArray

Histogram = Mapping[int, int]  # from a bucket's least value to its count


def bucket(value: int) -> int:
    """Round down to four significant bits: exact below 16, and within an eighth above."""
    return value if value < 16 else value >> (shift := value.bit_length() - 4) << shift


def histogram(values: NDArray[np.float64]) -> dict[int, int]:
    """The same buckets, for many values."""
    fractions, exponents = np.frexp(values)
    least = np.ldexp(np.floor(16 * fractions), exponents - 4).astype(np.int64)
    buckets, counts = np.unique(least, return_counts=True)
    return dict(zip(buckets.tolist(), counts.tolist(), strict=True))


def quantile(histogram: Histogram, fraction: float) -> int | None:
    left = fraction * sum(histogram.values())
    for value in sorted(histogram):
        if (left := left - histogram[value]) <= 0:
            return value
    return None


class Effort(msgspec.Struct, frozen=True):
    """A client's totals since it started. Times are seconds on its own clock."""

    steps: int = 0
    refused: int = 0  # writes that held NaN or infinity
    elapsed: float = 0.0
    waiting: float = 0.0  # for its transfers
    meeting: float = 0.0  # at a barrier, or for an order
