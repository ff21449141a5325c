"""One session's place in its writes to one shard, which is what makes them exactly once.

Writes are numbered from 1, and a write is every block of the shard in order. Only the block at
the cursor is ever applied. Any other is a repeat, or was sent ahead of one that was held back,
and the client will send it again in its turn.
"""

from aps.errors import ApsError, ProtocolError
from aps.kernels.base import Slot
from aps.protocol.frames import ASSIGN, GRAD
from aps.protocol.messages import Refusal, Refused, Terms
from aps.store.dense import DenseShard


class Cursor:
    def __init__(self, table: int, shard: DenseShard, *, readonly: bool, initial: bool) -> None:
        self.table, self.shard, self.readonly = table, shard, readonly
        self.sequence, self.block = 1, 0
        self.staleness = 0  # of the latest write
        self.refused: Refused | None = None  # the latest write that had a block refused
        self._initial = initial  # the first write holds the table's first values
        self._absent: frozenset[int] = frozenset()

    def passed(self, sequence: int, block: int) -> bool:
        return (self.sequence, self.block) > (sequence, block)

    def agree(self, terms: Terms) -> None:
        if not all(0 <= tensor < len(self.shard.layout.names) for tensor in terms.absent):
            raise ProtocolError(f"table {self.shard.name!r} has no such tensors")
        if terms.sequence == self.sequence:
            self._absent = terms.absent
            self.shard.isolate(terms.absent)

    def write(self, kind: int, slot: Slot | None, seen: int) -> None:
        """Take the block at the cursor, from a writer that knew of `seen` updates to it."""
        shard, block = self.shard, self.block
        staleness = max(shard.versions[block] - seen, 0)
        try:
            if slot and kind == GRAD:
                shard.update(block, slot, staleness, self._absent)
            elif slot and kind == ASSIGN:
                shard.assign(block, slot)
        except ApsError as error:
            self.refused = Refused(self.table, self.sequence, Refusal.of(error))
        self.staleness = max(self.staleness, staleness) if block else staleness
        self._advance()

    def abandon(self) -> None:
        """Skip the rest of a write whose writer is gone, so that versions stay in step."""
        while self.block:
            self._advance()

    def _advance(self) -> None:
        if not (self._initial and self.sequence == 1):
            self.shard.versions[self.block] += 1
        self.block += 1
        if self.block == len(self.shard.blocks):
            self.sequence, self.block, self._absent = self.sequence + 1, 0, frozenset()
