"""What a table asks of its transfers: a write or a read, of all its blocks or of a fragment."""

from dataclasses import dataclass
from typing import NamedTuple

from aps.arrays.buffer import Buffer
from aps.clientside.pacing import Pacer
from aps.protocol.frames import GRAD, LIVE
from aps.protocol.messages import Terms


class Fragment(NamedTuple):
    """One in every `stride` of a table's stripes."""

    first: int
    stride: int


@dataclass(slots=True)
class Write:
    kind: int
    source: Buffer
    owed: bool = False  # to a round: if it is refused, the others must be told to go on
    terms: Terms | None = None  # each transfer fills in the table, the sequence and what is absent
    refused: bool = False
    seen: int | None = None  # the version that it was worked out from, if not the last pulled
    fragment: Fragment | None = None  # the other blocks are skipped
    # Set once it is queued, for queueing it again after a move
    table: object = None
    check_finite: bool = False
    replies: "Read | None" = None
    sequence: int = 0  # once any shard has been sent it
    pacer: Pacer | None = None

    @property
    def is_gradient(self) -> bool:
        """Or else it is weights, which are never compressed."""
        return self.kind == GRAD and (not self.terms or self.terms.weight is None)


@dataclass(slots=True)
class Read:
    target: Buffer | None  # None once it is cancelled
    source: int = LIVE
    halved: bool = False  # it travels as bfloat16
    fragment: Fragment | None = None
    table: object = None  # once it is queued
