"""How far a table's workers may drift apart."""

from typing import Literal

import msgspec
from msgspec.structs import force_setattr

from aps.base import limits
from aps.base.errors import UsageError


class Async(msgspec.Struct, frozen=True, tag=True):
    """Each push is applied as it arrives, and nobody waits for anybody."""


class Bounded(msgspec.Struct, frozen=True, tag=True):
    """A worker's pull waits until no live worker is over `staleness` pushes behind it."""

    staleness: int

    def __post_init__(self) -> None:
        force_setattr(self, "staleness", limits.whole("Bounded's staleness", self.staleness, 0))


class Sync(msgspec.Struct, frozen=True, tag=True):
    """One push from each live worker makes a round, whose mean or sum is one update."""

    reduce: Literal["mean", "sum"] = "mean"

    def __post_init__(self) -> None:
        if self.reduce not in ("mean", "sum"):
            raise UsageError(f'Sync\'s reduce must be "mean" or "sum", not {self.reduce!r}')


Consistency = Async | Bounded | Sync
