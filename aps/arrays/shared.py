"""`aps.zeros`: arrays that a server on this host can read in place.

A process keeps them all in one sparse file, its arena, so a connection passes one descriptor
however many there are. The file has no name and is in no file system, so the size of /dev/shm
doesn't limit it, and it goes with the last process that holds it.
"""

import bisect
import contextlib
import math
import mmap
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aps.base import libc, limits, machine
from aps.base.errors import UsageError
from aps.spec.layout import numpy_dtype

SUPPORTED = libc.HAS_MEMFD


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
    """Like `numpy.zeros`, in memory that servers on this host can map."""
    sides = tuple(shape) if isinstance(shape, Sequence) else np.ravel(shape).tolist()
    sides = [limits.whole("a dimension", side, 0) for side in sides]
    limits.at_most(len(sides), limits.DIMENSIONS, "dimensions", "use fewer")
    try:
        element = numpy_dtype(dtype if dtype == "bfloat16" else np.dtype(dtype).name)  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(f'dtype must be NumPy\'s, such as "float32", not {dtype!r}') from None
    size = math.prod(sides) * element.itemsize
    fix = "that is all the memory that this process may use"
    limits.at_most(size, machine.memory(), "bytes in an array", fix)
    if SUPPORTED and size:
        with contextlib.suppress(OSError):  # as under `ulimit -f`; any array will do for a client
            return arena.allocate(size).view(element).reshape(sides)
    return np.zeros(sides, element)


def sealed(name: str, size: int) -> int:
    """A new file of zeros. It can never shrink, so whoever maps it is safe from SIGBUS."""
    file = libc.memory_file(name)
    try:
        os.ftruncate(file, size)
        libc.forbid_shrinking(file)
    except OSError:
        os.close(file)
        raise
    return file


class Span(NamedTuple):
    address: int
    size: int
    offset: int  # in the file


class Arena:
    def __init__(self) -> None:
        self._begin()
        os.register_at_fork(after_in_child=self._part_from_parent)

    def _begin(self) -> None:
        self._file: int | None = None
        self._spans: list[Span] = []  # by address
        self._lock = threading.RLock()  # a collection may free an array within any call

    @property
    def file(self) -> int:
        with self._lock:
            if self._file is None:
                self._file = sealed("aps-arrays", 0)
            return self._file

    def allocate(self, size: int) -> NDArray[np.uint8]:
        room = size + -size % mmap.PAGESIZE
        with self._lock:
            file, offset = self.file, self._gap(room)
            os.ftruncate(file, max(offset + room, os.fstat(file).st_size))
            array = libc.mapped(file, offset, room, writable=True, on_free=self._free)
            where = libc.address(array.data)
            # This clears what a locked array has left here. It raises where pages could never be
            # given back, as under gVisor, before any is touched.
            libc.discard(where, room)
            bisect.insort(self._spans, Span(where, room, offset))
        return array[:size]

    def find(self, view: memoryview) -> int | None:
        """Where in the file these bytes are, if they are."""
        if self._spans:
            where = libc.address(view)
            if (span := self._span_at(where)) and where + len(view) <= span.address + span.size:
                return span.offset + where - span.address
        return None

    def _span_at(self, where: int) -> Span | None:
        with self._lock:
            after = bisect.bisect(self._spans, (where + 1,))
            nearest = self._spans[after - 1 : after]
        return next((s for s in nearest if s.address <= where < s.address + s.size), None)

    def _gap(self, size: int) -> int:
        end = 0
        for span in sorted(self._spans, key=lambda span: span.offset):
            if span.offset - end >= size:
                break
            end = span.offset + span.size
        return end

    def _free(self, where: int) -> None:
        with self._lock:
            if span := self._span_at(where):  # or else it was a parent's
                with contextlib.suppress(OSError):  # locked pages stay until their place is reused
                    libc.discard(where, span.size)
                self._spans.remove(span)

    def _part_from_parent(self) -> None:
        if self._file is not None:
            for span in self._spans:
                libc.make_private(span.address, span.size, self._file, span.offset)
            os.close(self._file)
        self._begin()


arena = Arena()  # one per process, as its memory is
