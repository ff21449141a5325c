"""How far a table's workers may drift apart.

The store and the lead go only by a mode's `lag`, `gathers` and `reduce`. A new mode is a class
here with those three, a place in `Consistency`, and an export.
"""

from typing import ClassVar, Literal

import msgspec
from msgspec.structs import force_setattr

from aps.base import limits
from aps.base.errors import UsageError


class Async(msgspec.Struct, frozen=True, tag=True):
    """Each push is applied as it arrives, and nobody waits for anybody."""

    lag: ClassVar[None] = None  # it has no rounds
    gathers: ClassVar[bool] = False
    reduce: ClassVar[None] = None


class Bounded(msgspec.Struct, frozen=True, tag=True):
    """A worker's pull waits until no live worker is over `staleness` pushes behind it."""

    staleness: int
    gathers: ClassVar[bool] = False
    reduce: ClassVar[None] = None

    @property
    def lag(self) -> int:
        """How many rounds a worker may be ahead of the last that has closed."""
        return self.staleness

    def __post_init__(self) -> None:
        force_setattr(self, "staleness", limits.whole("Bounded's staleness", self.staleness, 0))


class Sync(msgspec.Struct, frozen=True, tag=True):
    """One push from each live worker makes a round, whose mean or sum is one update."""

    reduce: Literal["mean", "sum"] = "mean"
    lag: ClassVar[int] = 0
    gathers: ClassVar[bool] = True  # a round's pushes are added up, and applied as one

    def __post_init__(self) -> None:
        if self.reduce not in ("mean", "sum"):
            raise UsageError(f'Sync\'s reduce must be "mean" or "sum", not {self.reduce!r}')


Consistency = Async | Bounded | Sync
