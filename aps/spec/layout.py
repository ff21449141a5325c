"""Where a table's tensors lie in its flat array, and how a shard is cut into blocks."""

import bisect
import itertools
import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from aps.base import limits
from aps.base.errors import MismatchError, UsageError
from aps.shards import Shard
from aps.spec.placement import Placement

FEWEST_BLOCKS, FEWEST_ON_SLOW_LINKS = 20, 64
ID_BYTES = 8
ANCHOR = "_aps_rows"  # the parameter that stands for an embedding in a model, and holds no weights
HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # it can take seconds to load, so only those who hold such arrays do

        brain: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return brain
    if name not in FLOATS + INTEGERS:
        raise UsageError(f"aps can't store {name}; use {', '.join(FLOATS)} or an integer type")
    return np.dtype(name)


class Piece(NamedTuple):
    """Elements `start` to `stop` of one tensor."""

    tensor: int
    start: int
    stop: int


def gaps(pieces: Sequence[Piece], absent: Collection[int]) -> list[slice]:
    """Where the absent tensors lie within a block."""
    found, at = [], 0
    for tensor, start, stop in pieces if absent else ():
        if tensor in absent:
            found.append(slice(at, at + stop - start))
        at += stop - start
    return found


def next_in_fragment(stripes: Sequence[int], block: int, stride: int) -> int:
    """Of a shard's blocks, given each one's stripe. After the last, it is their number."""
    later = range(block + 1, len(stripes))
    return next((b for b in later if not (stripes[b] - stripes[block]) % stride), len(stripes))


class Layout(msgspec.Struct, frozen=True, dict=True):
    """Named tensors of one dtype, end to end, each in row-major order.

    Tensors that are only stored can share a table whatever their dtypes, as uint8. Each then has
    its real dtype in `viewed`, and a last dimension that holds one element's bytes.

    A table that is `by_row` has one tensor, whose rows go to the servers by bucket.
    """

    dtype: str
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    viewed: tuple[str, ...] = ()
    by_row: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in HALVES:
            numpy_dtype(self.dtype)
        limits.at_most(len(self.names), limits.TENSORS, "tensors", "use several tables")
        if not len(self.names) == len(set(self.names)) == len(self.shapes):
            raise UsageError("each tensor needs a name of its own, and one shape")
        if self.viewed and (self.dtype, len(self.viewed)) != ("uint8", len(self.names)):
            raise UsageError("a table of bytes is uint8, and gives each tensor's real dtype")
        for name, shape in zip(self.names, self.shapes, strict=True):
            limits.name("a tensor's name", name)
            limits.at_most(len(shape), limits.DIMENSIONS, "dimensions", "reshape the tensor")
            limits.whole("a dimension", min(shape, default=0), 0)
        limits.at_most(self.size, limits.ELEMENTS, "elements", "use several tables")
        if not self.size:
            raise UsageError("a table needs at least one element, and these arrays are empty")
        if self.by_row:
            if len(self.names) > 1 or not self.shapes[0] or self.dtype not in FLOATS:
                raise UsageError(f"a table of rows is one tensor of {', '.join(FLOATS)}")
            limits.at_most(self.width, limits.ROW_ELEMENTS, "elements in a row", "use several keys")

    @cached_property
    def offsets(self) -> list[int]:
        """Where each tensor starts, and then where the last one ends."""
        return [0, *itertools.accumulate(map(math.prod, self.shapes))]

    @property
    def size(self) -> int:
        return self.offsets[-1]

    @cached_property
    def element(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @cached_property
    def itemsize(self) -> int:
        """Bytes per element on the wire."""
        return 2 if self.dtype in HALVES else self.element.itemsize

    @cached_property
    def master(self) -> np.dtype[Any]:
        """What servers keep and compute in. Half precision would round small updates away."""
        return numpy_dtype("float32" if self.dtype in HALVES else self.dtype)

    @cached_property
    def width(self) -> int:
        """Elements in a row, or 1 unless it is by row."""
        return math.prod(self.shapes[0][1:]) if self.by_row else 1

    @cached_property
    def row_bytes(self) -> int:
        """On the wire, with its number."""
        return ID_BYTES + self.width * self.itemsize

    @cached_property
    def rows_per_block(self) -> int:
        """The most that one frame may carry or ask for."""
        return limits.BLOCK_BYTES // (ID_BYTES + self.width * self.master.itemsize)

    def shards(self, placement: Placement, home: int | None = None) -> list[Shard]:
        """Each server's part. With a `home`, all of it is on that bucket's server."""
        if self.by_row:
            sizes = [rows * self.width for rows in placement.rows(self.shapes[0][0])]
            return list(map(Shard, itertools.accumulate(sizes, initial=0), sizes))
        if home is None:
            return placement.ranges(self.size)
        owner = placement.server_of(home)
        return [Shard(0, self.size * (server == owner)) for server in range(placement.servers)]

    def block_bytes(self, shard: Shard, halvings: int = 0) -> int:
        """What each of this shard's blocks fills on its server.

        Each block costs the same Python, so few are faster. But a step waits for the last to go
        both ways, so there must be enough for that not to show. On slow links the Python costs
        nothing, and a placement allows some `halvings` of the usual least size.
        """
        least, fewest = limits.BLOCK_BYTES, FEWEST_BLOCKS
        if halvings and not self.by_row:
            least, fewest = least >> halvings, FEWEST_ON_SLOW_LINKS
        most = shard.size * self.master.itemsize // (fewest * least)
        return min(least << max(most.bit_length() - 1, 0), limits.LARGEST_BLOCK)

    def window(self, shard: Shard, halvings: int = 0) -> int:
        """How many of those blocks are in flight at the least."""
        if self.by_row:
            return limits.WINDOW
        return limits.WINDOW * limits.BLOCK_BYTES // self.block_bytes(shard, halvings)

    def blocks(self, shard: Shard, halvings: int = 0) -> list[tuple[int, int]]:
        """The start and stop of each of a shard's blocks, counted from the table's start.

        Those of a dense table end at multiples of their size, so none crosses from one stripe to
        the next.
        """
        step, end = self._block_size(shard, halvings), shard.offset + shard.size
        first_end = shard.offset + step - (0 if self.by_row else shard.offset % step)
        edges = [shard.offset, *range(first_end, end, step), end]
        return list(itertools.pairwise(edges)) if shard.size else []

    @cached_property
    def stripe(self) -> int:
        """Elements in each of the blocks that one server would have. Fragments are made of these
        stripes, so that they are the same in every placement.
        """
        return self._block_size(Shard(0, self.size))

    def _block_size(self, shard: Shard, halvings: int = 0) -> int:
        size = self.block_bytes(shard, halvings) // self.master.itemsize
        return size - size % self.width

    def tensor_at(self, element: int) -> int:
        return bisect.bisect_right(self.offsets, element) - 1

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """The parts of tensors that make up elements `start` to `stop` of the table."""
        pieces = []
        while start < stop:
            tensor = self.tensor_at(start)
            offset, end = self.offsets[tensor], min(self.offsets[tensor + 1], stop)
            pieces.append(Piece(tensor, start - offset, end - offset))
            start = end
        return pieces

    def require(self, other: "Layout", table: str, theirs: str, *, subset: bool = False) -> None:
        """Raise unless `other` has the same tensors, in any order, or with `subset` some of them.

        This layout is that of `table`, and `theirs` says whose the other is.
        """
        if difference := self._difference(other, f"table {table!r}", theirs, subset):
            text, tensor = difference
            raise MismatchError(
                f"{text}; the names, shapes and dtype must be the same", table=table, tensor=tensor
            )

    def _difference(
        self, other: "Layout", ours: str, theirs: str, subset: bool
    ) -> tuple[str, str | None] | None:
        """The first one in words, with the tensor that it is in, if any."""
        if other.by_row != self.by_row:
            calls = ("init_rows()", "init()")[:: 1 if self.by_row else -1]
            return f"{ours} is from {calls[0]} but {theirs} is from {calls[1]}", None
        if other.dtype != self.dtype:
            return f"{ours} is {self.dtype} but {theirs} is {other.dtype}", None
        found = dict(zip(other.names, other.shapes, strict=True))
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in found and not subset:
                return f"{ours} has a tensor {name!r} of shape {shape} that {theirs} lacks", name
            if (given := found.pop(name, shape)) != shape:
                return f"tensor {name!r} has shape {shape} in {ours} but {given} in {theirs}", name
        for name, shape in found.items():
            return f"{theirs} has a tensor {name!r} of shape {shape} that {ours} lacks", name
        return None
