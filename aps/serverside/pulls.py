"""What a client has asked to be sent, and how far that has got."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from aps.base.errors import ProtocolError
from aps.base.limits import WINDOW
from aps.kernels.base import Rows, Slot
from aps.protocol.frames import LIVE, MANNER, PULL, REPLIES, Header
from aps.spec.layout import ID_BYTES, next_in_fragment
from aps.store.cursor import Cursor
from aps.store.dense import Deliver
from aps.store.rows import RowShard
from aps.store.table import Table


@dataclass(slots=True)
class Pull:
    """A cursor too. Block k leaves once the write that it follows has passed block k."""

    table: Table
    cursor: Cursor
    follows: int
    block: int
    urgency: int
    ticket: int
    source: int = LIVE
    stride: int = 1
    halved: bool = False
    parked: bool = True
    finished: bool = False

    def due(self) -> bool:
        return self.cursor.passed(self.follows, self.block)

    def available(self) -> bool:
        if self.source == REPLIES:
            return self.block in self.cursor.replies
        return self.source != LIVE or self.table.readable(self.cursor.session, self.block)

    def echoes(self, block: int) -> bool:
        """Is its next block the very values that the current write will make of this one?"""
        plain = self.source == LIVE and not self.halved and not self.table.rounds
        return plain and self.block == block and self.follows == self.cursor.sequence

    def after(self, earlier: "Pull") -> "Pull":
        """What becomes of the table's pull. The client has given the earlier one up."""
        return self

    def advance(self) -> int:
        block, shard = self.block, self.table.shard
        self.block = (
            block + 1 if self.stride == 1 else next_in_fragment(shard.stripes, block, self.stride)
        )
        self.finished = self.block >= len(shard.blocks)
        return block

    def fetch(self, deliver: Deliver) -> int:
        """Have the next block delivered, now or later. Returns about how many bytes it has."""
        shard, block = self.table.shard, self.advance()
        if self.source == REPLIES:
            deliver(block, shard.versions[block], memoryview(self.cursor.replies[block]))
            return shard.lengths[block]
        # A reader that has lost its cut gets live values, and learns of it from the lead.
        mark = None
        for fence in self.table.fences:
            if fence.cut == self.source and fence.hold.for_readers:
                mark, fence.progress = fence.marked, fence.progress + 1
        shard.fetch(block, deliver, mark, halved=self.halved)
        return shard.lengths[block]


@dataclass(slots=True)
class RowPull(Pull):
    """The client lists each block's rows, a window at a time. They follow the whole write."""

    lists: deque[Rows] = field(default_factory=deque)

    def due(self) -> bool:
        return self.cursor.sequence > self.follows

    def echoes(self, block: int) -> bool:
        return False

    def after(self, earlier: Pull) -> Pull:
        if not isinstance(earlier, RowPull) or earlier.ticket != self.ticket:
            return self
        if len(earlier.lists) == WINDOW:
            raise ProtocolError("it asks for more rows at once than its window allows")
        earlier.lists += self.lists
        return earlier

    def fetch(self, deliver: Deliver) -> int:
        shard, rows = self.table.shard, self.lists.popleft()
        assert isinstance(shard, RowShard)
        self.block, self.finished = self.block + 1, not self.lists
        send: Callable[[int, memoryview], None] = partial(deliver, self.block - 1)
        shard.fetch_rows(rows, send)
        return rows.size * shard.layout.row_bytes


def asked(table: Table, cursor: Cursor, header: Header, slot: Slot | None) -> Pull:
    kind, urgency, _, follows, block, length, value = header
    shard, where = table.shard, (table, cursor, follows, block, urgency)
    if table.initialiser or (kind == PULL) == shard.layout.by_row:
        raise ProtocolError(f"table {shard.name!r} has no block {block} to pull", table=shard.name)
    if isinstance(shard, RowShard):
        if not slot or length % ID_BYTES or length // ID_BYTES > shard.layout.rows_per_block:
            raise ProtocolError(
                f"{length} bytes are no list of rows of table {shard.name!r}", table=shard.name
            )
        return RowPull(*where, value, lists=deque([shard.listed(slot.bytes[:length])]))
    stride, halved = MANNER.unpack_from(slot.bytes) if slot else (1, False)
    if block >= len(shard.blocks) or length not in (0, MANNER.size) or not stride:
        raise ProtocolError(f"table {shard.name!r} has no block {block} to pull", table=shard.name)
    return Pull(*where, value >> 32, value & REPLIES, stride, halved)
