"""A server's shards in the next placement, which a move fills while the old ones still serve."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from aps.base.errors import LimitError, ProtocolError
from aps.kernels.base import Slot
from aps.protocol import messages as m
from aps.store import image
from aps.store.accumulator import Tally
from aps.store.cutover import Cutover, Outline, TableProgress
from aps.store.fence import Assignments
from aps.store.rows import RowShard
from aps.store.store import Needs, Store
from aps.store.table import Table

SUM = -1  # in the place of an array's number, for the open round's


class DensePiece(Struct, frozen=True, tag=True):
    """Elements `start` to `stop` of a table, which were in one block of their last shard."""

    table: int
    start: int
    stop: int
    arrays: dict[int, memoryview]
    steps: list[tuple[int, int, int]]
    tally: Tally | None


class RowPiece(Struct, frozen=True, tag=True):
    """At most a block of rows."""

    table: int
    ids: memoryview
    counts: memoryview
    arrays: dict[int, memoryview]


Piece = DensePiece | RowPiece


class Staging:
    """A second store. The `Replica` changes it, so a backup has the same one as its primary.

    Tables are outlined, pieces are put in, and `finish` makes it `ready`. The lead's `Moved` then
    makes it the server's store. Until that event, dropping it loses nothing.
    """

    def __init__(self, current: Store, move: m.Move, index: int | None) -> None:
        self.move, self.ready = move, False
        self.store = Store(current.backend, current.rulebook, current.max_memory)
        self.store.index = m.OUTSIDE if index is None else index
        self.store.placement = move.new
        self._current = current
        self._outlines: dict[int, Outline] = {}
        self._steps: dict[int, list[tuple[int, int, int]]] = {}  # by table
        self._tallies: dict[int, dict[int, Tally]] = {}  # by table and block

    @property
    def leaving(self) -> bool:
        return self.store.index == m.OUTSIDE

    def lacks(self, outline: Outline) -> bool:
        return not self.leaving and self._outlines.get(outline.id) != outline

    def needs(self, outlines: list[Outline]) -> Needs:
        needs = Needs()
        for each in (outline.needs(self.store) for outline in outlines):
            needs.memory += each.memory
            needs.dtypes |= each.dtypes
            needs.variants |= each.variants
        return needs

    def require_room(self, outlines: list[Outline]) -> None:
        """For all of a job's tables."""
        needed, current = self.needs(outlines).memory, self._current
        if needed > current.max_memory:
            raise LimitError(
                f"its share would need {needed:,} bytes, which is {needed - current.max_memory:,} "
                "more than its --max-memory"
            )
        if (
            excess := needed + current.used - max(current.backend.capacity, current.max_memory)
        ) > 0:
            raise LimitError(f"it lacks {excess:,} bytes to hold its old share beside its new one")

    def outline(self, outline: Outline) -> None:
        """Add the table, or bring its rules up to date. It keeps whatever it has been given."""
        store, self._outlines[outline.id] = self.store, outline
        if earlier := store.tables.get(outline.id):
            store.used -= earlier.memory
            earlier.shard.rules = ()  # or new ones would zero step counts that are already theirs
        table = image.revive(
            store, outline.id, outline.description, earlier.shard if earlier else None
        )
        for equip in outline.equipment:
            store.apply(equip)
        for number in outline.arrays:
            table.shard.array(number)
        store.charge(table)

    def touch(self, table: Table, block: int) -> None:
        """Write zeros over zeros. New memory is slow at first, and writes wait for its pieces."""
        shard, backend = table.shard, self.store.backend
        for array in () if self._steps or self.ready else shard.arrays.values():
            backend.assign(array, *shard.blocks[block], shard.zeros_for(block))

    def put(self, piece: Piece) -> None:
        table = self.store.table(piece.table)
        if isinstance(piece, RowPiece):
            self._put_rows(table, piece)
        else:
            self._put_dense(table, piece)

    def finish(self, cutover: Cutover) -> None:
        store, self.ready = self.store, True
        if self.leaving:
            return
        store.sessions, store.rosters = dict(cutover.sessions), dict(cutover.rosters)
        store.defaults = dict(cutover.defaults)
        store.tables = {outline.id: store.table(outline.id) for outline in cutover.tables}
        for table in store.tables.values():
            if table.shard.blocks:
                self._finish(table, cutover.progress[table.id])

    def _put_dense(self, table: Table, piece: DensePiece) -> None:
        shard = table.shard
        start, stop = piece.start - shard.part.offset, piece.stop - shard.part.offset
        if not 0 <= start < stop <= shard.part.size:
            raise ProtocolError(f"that piece of table {shard.name!r} is for another server")
        for number, values in piece.arrays.items():  # a sum that it lacks stays as zeros
            sums = table.accumulator if number == SUM else None
            array = sums.sum if sums else shard.array(number)
            self.store.backend.assign(array, start, stop, self._slot(table, values, stop - start))
        self._steps.setdefault(table.id, []).extend(piece.steps)
        if piece.tally:
            tallies = self._tallies.setdefault(table.id, {})
            for block in range(shard.block_at(start), shard.block_at(stop - 1) + 1):
                tallies[block] = _joined(tallies.get(block, piece.tally), piece.tally)

    def _put_rows(self, table: Table, piece: RowPiece) -> None:
        shard, ids = table.shard, np.frombuffer(piece.ids, np.int64)
        servers, rows = self.store.placement.locate(ids)
        fits = isinstance(shard, RowShard) and ids.size <= shard.layout.rows_per_block
        if not fits or (servers != self.store.index).any():
            raise ProtocolError(f"those rows of table {shard.name!r} are for another server")
        assert isinstance(shard, RowShard)
        shard.adopt(rows := shard.listed(rows.data), np.frombuffer(piece.counts, np.uint32))
        for number, values in piece.arrays.items():
            shard.put(shard.array(number), rows, self._slot(table, values, rows.size * shard.width))

    def _slot(self, table: Table, values: memoryview, count: int) -> Slot:
        if len(values) != count * table.shard.layout.master.itemsize:
            raise ProtocolError(f"a piece of table {table.shard.name!r} has the wrong length")
        slot = self.store.backend.take()
        slot.bytes[: len(values)] = values
        return slot

    def _finish(self, table: Table, progress: TableProgress) -> None:
        shard, state, blocks = table.shard, progress.state, len(table.shard.blocks)
        table.step_counts = state.steps or m.StepCounts()
        whole = image.TableImage(
            id=table.id,
            description=self._outlines[table.id].description,
            initialiser=None,
            equipment=[],
            arrays=[],
            versions=[state.version] * len(shard.versions),
            steps=sorted(self._steps.pop(table.id, shard.steps())),
            cursors=[replace(cursor) for cursor in progress.cursors],
            rounds=progress.rounds and progress.rounds.counted(lambda rounds: rounds * blocks),
            tallies=self._tallies.pop(table.id, {}),
            assignments=Assignments(dict(state.assigned), state.torn, state.pushed),
            leading=progress.leading and replace(progress.leading),
        )
        image.impose(self.store, table, whole)
        if table.rounds:
            table.rounds.settle()


def _joined(one: Tally, other: Tally) -> Tally:
    """For a block that has parts of two. Their weights differ only by writes that have raised, and
    such a write then counts as zeros in the part that it didn't reach.
    """
    return replace(
        max(one, other, key=lambda tally: tally.weight),
        absent=one.absent & other.absent,
        staleness=max(one.staleness, other.staleness),
        begun=one.begun or other.begun,
    )
