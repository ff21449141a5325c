"""One session's place in its writes to one shard, which is what makes them exactly once.

Writes are numbered from 1, and a write is every block of the shard in order. Only the block at
the cursor is ever applied. Any other is a repeat, or was sent ahead of one that was held back,
and the client will send it again in its turn.
"""

from collections.abc import Sequence

from msgspec import Struct

from aps.protocol.frames import EXCHANGE
from aps.protocol.messages import Refused, Terms
from aps.store.dense import Update

PLAIN = Terms()


class Cursor(Struct, eq=False, dict=True):
    """Its fields cross to a backup. The other attributes are rebuilt there, or sent apart."""

    session: int
    readonly: bool
    initial: bool  # the first write holds the table's first values
    sequence: int = 1
    block: int = 0
    kind: int = 0  # of the latest block
    terms: Terms = PLAIN
    staleness: int = 0  # of the latest write
    pulled: int = 0  # the version of the latest block that it was sent
    refused: Refused | None = None  # the latest write that had a block refused

    def __post_init__(self) -> None:
        self.updates: Sequence[Update] = ()  # by tensor, if its terms have rules
        self.replies: dict[int, bytes] = {}  # to its exchange, by block
        self.answered = 0  # the last exchange of which the client has said that it has them all

    @property
    def begun(self) -> int:
        """The last write of which any block has been taken."""
        return self.sequence - (not self.block)

    @property
    def awaits_replies(self) -> bool:
        return self.kind == EXCHANGE and self.answered < self.begun

    def next_write(self) -> None:
        self.sequence, self.block, self.terms, self.updates = self.sequence + 1, 0, PLAIN, ()

    def passed(self, sequence: int, block: int) -> bool:
        return (self.sequence, self.block) > (sequence, block)
