"""A table that is reached by row. A write has as many blocks as its rows need.

Every write goes to every shard, if only as a skip. So a session's writes have the same numbers on
all of them, which is what a cut goes by.
"""

from aps.base.errors import ApsError, ProtocolError
from aps.kernels.base import Slot
from aps.protocol.frames import ASSIGN, GRAD, MORE, SKIP
from aps.store.cursor import Cursor
from aps.store.rows import RowShard
from aps.store.table import Table


class RowTable(Table):
    shard: RowShard

    def require_block(self, kind: int, block: int, length: int, form: int) -> None:
        count, rest = divmod(length, self.shard.layout.row_bytes)
        fits = kind in (GRAD, ASSIGN) and 0 < count <= self.shard.layout.rows_per_block
        if rest or not (fits or (kind == SKIP and not length)):
            raise ProtocolError(
                f"table {self.shard.name!r} has no rows of {length} bytes", table=self.shard.name
            )

    def require_initialised(self) -> None:
        """Its rows have their first values from the start."""

    def write(self, cursor: Cursor, kind: int, slot: Slot | None, seen: int) -> None:
        more = slot is not None and slot.form == MORE
        cursor.kind, cursor.staleness = kind, max(self.shard.versions[0] - seen, 0)
        try:
            if slot:
                self._write_rows(cursor, slot, last=not more)
        except ApsError as error:
            self._refuse(cursor, slot, error)
        if more:
            cursor.block += 1
        else:
            self._advance(cursor)
        for fence in self.fences:
            fence.progress += not fence.marked
        self.changed()

    def _write_rows(self, cursor: Cursor, slot: Slot, *, last: bool) -> None:
        shard = self.shard
        rows = shard.decode_rows(slot)
        if cursor.kind == ASSIGN:
            shard.assign_rows(rows, slot)
            return
        shard.require_rules()
        if self.sample and self.sample.tensors:
            values = slot.array(shard.layout.master)[: rows.size * shard.width]
            self.sample.see_rows(cursor, values, last=last)
        shard.update_rows(rows, slot, cursor.staleness, cursor.updates)

    def _advance(self, cursor: Cursor) -> None:
        self.shard.versions[0] += 1
        cursor.next_write()
