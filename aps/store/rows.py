"""One server's rows of a table: those of its buckets, end to end, and numbered from 0 here.

Checkpoints and a backup's catch-up read it by block, as they read any shard. A row is given its
first values when something first needs them, so making a table of any size stalls nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.base.errors import ProtocolError
from aps.kernels.base import Array, Backend, Launch, Rows, Slot
from aps.kernels.source import Variant
from aps.protocol.messages import Scatter
from aps.spec.layout import ID_BYTES, Layout
from aps.spec.optimizers import Assign
from aps.spec.placement import Placement
from aps.spec.rules import Rule
from aps.store.dense import DenseShard, Run, Update
from aps.store.mark import Mark

BOOKKEEPING = 5  # bytes per row


def assigning(layout: Layout) -> Variant:
    return Variant.of(Assign(), layout.master, by_row=True)


class Changes:
    """When each of a shard's rows last changed, by a clock that its readers advance."""

    def __init__(self, rows: int) -> None:
        self.stamps, self._clock = np.zeros(rows, np.uint32), 0

    def note(self, rows: Rows) -> None:
        self.stamps[rows] = self._clock

    def now(self) -> int:
        """Only the rows that change from now on will have this stamp, or a later one."""
        self._clock += 1
        return self._clock


class RowShard(DenseShard):
    """A shard that is read and written by row. It has one version, and a step count for each row.

    It extends the dense shard, since checkpoints and a catch-up read both kinds by block. The
    `Store` builds one for each `RowTable`. The calls by row draw a row's first values if it has
    none yet. Whatever reads a whole block calls `make_block` first.
    """

    def __init__(
        self,
        name: str,
        layout: Layout,
        place: tuple[int, Placement],
        first: Scatter,
        backend: Backend,
    ) -> None:
        self._index, self._placement = place
        super().__init__(name, layout, layout.shards(self._placement)[self._index], backend)
        self.changes: Changes | None = None  # while a move copies its rows
        self.width = layout.width
        self.versions = self.versions[:1]  # one for all its rows
        self.counts = np.zeros(self.part.size // self.width, np.uint32)  # each row's steps
        self._made: NDArray[np.bool_] | None = np.zeros(self.counts.size, bool)  # until all are
        self._first, self._noise = first, backend.noise(layout.master)
        self._copy = Launch(backend.kernel(assigning(layout)), 0, self.width, (), (0.0, 0.0))

    def ids(self, rows: Rows) -> Rows:
        """The table's own numbers for these."""
        return self._placement.ids(self._index, rows)

    def span(self, block: int) -> slice:
        start, stop = self.blocks[block]
        return slice(start // self.width, stop // self.width)

    def set_rules(self, rules: Sequence[Rule]) -> None:
        if self.rules and self.rules[0].kind != rules[0].kind:
            self._zero_counts()
        super().set_rules(rules)

    def clear_state(self) -> None:
        trained, stride = np.flatnonzero(self.counts), self.layout.rows_per_block
        for start in range(0, trained.size if self.state else 0, stride):
            self._changing_rows(rows := trained[start : start + stride])
            for array in self.state.values():
                self.put(array, rows, self._zeros(rows.size * self.width))
        self._zero_counts()

    def listed(self, payload: memoryview) -> Rows:
        """The rows that a client names. None is repeated, so no two threads of a GPU collide."""
        rows = np.frombuffer(payload, np.int64).copy()
        if rows[0] < 0 or rows[-1] >= self.counts.size or not (rows[1:] > rows[:-1]).all():
            raise ProtocolError(
                f"table {self.name!r} was sent rows out of order or out of range", table=self.name
            )
        return rows

    def decode_rows(self, slot: Slot) -> Rows:
        """Leave the values of a write's block in its slot, and return which rows they are for."""
        count = slot.length // self.layout.row_bytes
        rows = self.listed(slot.bytes[slot.length - count * ID_BYTES : slot.length])
        if not self.codec.decode(slot.array(self.layout.master), count * self.width):
            raise self.non_finite(0)
        return rows

    def update_rows(
        self, rows: Rows, slot: Slot, staleness: int, brought: Sequence[Update]
    ) -> None:
        update = (brought or self._updates)[0]
        launch = update.launch(Run(0, self.width, 0), self.versions[0], staleness)
        self._changing_rows(rows)
        self.counts[rows] = steps = self.counts[rows] + 1
        self._backend.update_rows(self.values, rows, steps, slot, launch)

    def assign_rows(self, rows: Rows, slot: Slot) -> None:
        self._changing_rows(rows)
        self.put(self.values, rows, slot)

    def put(self, array: Array, rows: Rows, slot: Slot) -> None:
        self._backend.update_rows(array, rows, np.zeros(rows.size, np.uint32), slot, self._copy)

    def fetch_rows(self, rows: Rows, deliver: Callable[[int, memoryview], None]) -> None:
        """Call `deliver(version, bytes)`, now or later."""
        self._make(rows)
        version, encode = self.versions[0], self.codec.encode
        self._backend.fetch_rows(
            self.values, rows, self.width, lambda v: deliver(version, encode(v))
        )

    def read_rows(self, array: int, rows: Rows, deliver: Callable[[NDArray[Any]], None]) -> None:
        """Lend these rows of one of `arrays` to `deliver`, now or later."""
        self._make(rows)
        self._backend.fetch_rows(self.array(array), rows, self.width, deliver)

    def make_block(self, block: int) -> None:
        if self._made is not None:
            span, stride = self.span(block), self.layout.rows_per_block
            for start in range(span.start, span.stop, stride):
                self._make(np.arange(start, min(start + stride, span.stop)))
            if block == len(self.blocks) - 1 and self._made.all():
                self._made = None

    def adopt(self, rows: Rows | slice, counts: NDArray[Any]) -> None:
        """These rows are getting their values from a checkpoint or another server."""
        self.counts[rows] = counts
        if self._made is not None:
            self._made[rows] = True

    def _new_mark(self, with_state: bool) -> Mark:
        return RowMark(self, self._backend)

    def _zero_counts(self) -> None:
        if self.changes:
            self.changes.note(np.flatnonzero(self.counts))
        self.counts[:] = 0

    def _changing_rows(self, rows: Rows) -> None:
        self._make(rows)
        if self.changes:
            self.changes.note(rows)
        for mark in self._marks:
            assert isinstance(mark, RowMark)
            mark.keep_rows(rows)

    def _make(self, rows: Rows) -> None:
        if self._made is None or not (rows := rows[~self._made[rows]]).size:
            return
        self._made[rows], slot, first = True, self._backend.take(), self._first
        values, ids = slot.array(self.layout.master), self.ids(rows)
        self._noise.fill(values, ids, self.width, first.seed, first.std)
        if first.padding is not None:
            values[: rows.size * self.width].reshape(-1, self.width)[ids == first.padding] = 0
        self.put(self.values, rows, slot)


class RowMark(Mark):
    """It copies only the rows that change, since one push touches nearly every block."""

    def __init__(self, shard: RowShard, backend: Backend) -> None:
        super().__init__(shard.arrays, shard.blocks, backend, shard.make_block)
        self.counts, self._shard = shard.counts.copy(), shard
        self._places = np.zeros(
            shard.counts.size, np.int64
        )  # in the logs, whose first row is spare
        self._logged = 1
        # Only the part that is written takes any memory.
        shape = shard.counts.size + 1, shard.width
        self._logs = {number: np.empty(shape, shard.layout.master) for number in self.arrays}

    def keep_rows(self, rows: Rows) -> None:
        if (rows := rows[self._places[rows] == 0]).size:
            start, self._logged = self._logged, self._logged + rows.size
            self._places[rows] = np.arange(start, self._logged)
            for number, array in self.arrays.items():
                keep = partial(np.copyto, self._logs[number][start : self._logged].reshape(-1))
                self._backend.fetch_rows(array, rows, self._shard.width, keep)

    def fetch(self, number: int, block: int, deliver: Callable[[NDArray[Any]], None]) -> None:
        changed = np.flatnonzero(places := self._places[self._shard.span(block)])

        def patch(values: NDArray[Any]) -> None:
            rows = values.reshape(places.size, -1).copy()
            rows[changed] = self._logs[number][places[changed]]
            deliver(rows.reshape(-1))

        super().fetch(number, block, patch)
