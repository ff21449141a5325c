"""Lists of rows as users give them: of any shape and library, in any order, and with repeats."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.arrays.adopt import Sides, adopt
from aps.base import limits
from aps.base.errors import MismatchError, UsageError
from aps.spec.placement import Placement

Ids = NDArray[np.int64]


def read_ids(given: Any, sides: Sides) -> Ids:
    """A copy, so the caller's are free at once."""
    if hasattr(given, "__dlpack_device__") and not isinstance(given, np.ndarray):
        tensor = adopt(given, "rows", sides)
        for side in sides.values():
            side.mark()
        flat = np.frombuffer(tensor.read(0, math.prod(tensor.shape)), tensor.dtype)
        given = flat.reshape(tensor.shape)
    try:
        ids = np.asarray(given)
    except (ValueError, TypeError):
        raise UsageError("rows must be an array of ids, or lists of equal length") from None
    if ids.size and ids.dtype.kind not in "iu":
        listed = ids.reshape(-1).tolist()
        stray = next((each for each in listed if type(each) is not int or each >> 63), listed[0])
        raise UsageError(
            f"rows must be integers of at most 64 bits, and these are {ids.dtype}, such as "
            f"{stray!r:.60}; convert them, or use flatnonzero for a mask"
        )
    if ids.dtype == np.uint64 and ids.size and ids.max() >= 2**63:
        raise MismatchError(f"no table has a row {ids.max()}; take hashes modulo its rows")
    return ids.astype(np.int64, order="C")


def require_within(ids: Ids, count: int, key: object) -> None:
    if ids.size and ids.reshape(-1).view(np.uint64).max() >= count:  # which catches negatives too
        stray = ids[(ids < 0) | (ids >= count)][0]
        raise MismatchError(
            f"key {key!r} has rows 0 to {count - 1:,}, so there is no row {stray}; "
            "check the ids, or make a larger table"
        )


class Distinct:
    """The distinct ids of a list, ordered by server and then by row."""

    def __init__(self, ids: Ids, placement: Placement, rows: int) -> None:
        self._servers, self._most, keys = placement.servers, rows, ids
        if placement.servers > 1:
            servers, places = placement.locate(ids)
            self._most = placement.most_rows(rows)
            keys = servers * self._most + places
        # With its position in its low bits, a key sorts stably, and faster than by argsort.
        bits = 63 - max(self._most * self._servers, 2 * rows).bit_length()
        limits.at_most(ids.size, 2**bits, "ids in one call", "make several calls")
        keys = np.sort(keys << bits | np.arange(ids.size))
        self._order, keys = keys & (2**bits - 1), keys >> bits
        self._first = np.ones(ids.size, bool)  # of its id, in that order
        np.not_equal(keys[1:], keys[:-1], out=self._first[1:])
        self._keys = keys[self._first]
        self.size = self._keys.size

    def by_server(self) -> Iterator[tuple[Ids, int]]:
        """Each one's own numbers for its rows, and where those start among the distinct."""
        edges = self._keys.searchsorted(np.arange(self._servers + 1) * self._most).tolist()
        for server in range(self._servers):
            yield self._keys[edges[server] : edges[server + 1]] - server * self._most, edges[server]

    def sums(self, values: NDArray[Any], exact: np.dtype[Any]) -> NDArray[Any]:
        """Each one's total, worked out in `exact`. Ids that are listed once cost only a copy."""
        sums: NDArray[Any] = values.take(self._order[self._first], axis=0)
        if (repeats := np.flatnonzero(~self._first)).size:
            owners, starts = np.unique(self._places()[repeats], return_index=True)
            with np.errstate(all="ignore"):  # a push refuses what isn't finite, in better words
                more = np.add.reduceat(values[self._order[repeats]].astype(exact), starts)
                sums[owners] = more + sums[owners].astype(exact)
        return sums

    def last(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.take(np.maximum.reduceat(self._order, np.flatnonzero(self._first)), axis=0)

    def spread(self, found: NDArray[Any], out: NDArray[Any]) -> None:
        """Give each id of the list its row."""
        places = np.empty_like(self._order)
        places[self._order] = self._places()
        found.take(places, axis=0, out=out, mode="clip")  # "raise" would go by way of a copy

    def _places(self) -> Ids:
        return np.cumsum(self._first, dtype=np.int64) - np.int64(1)
