"""What a job's controller is asked to get done, and the orders that it gives."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import force_setattr

from aps.base import limits
from aps.base.errors import UsageError


class Plan(msgspec.Struct, frozen=True):
    """Epochs of numbered batches, of which the first `start_epoch` are already done.

    Workers must agree on its `label`, which says whatever else the numbers depend on.
    """

    epochs: int
    batches_per_epoch: int
    batches_per_order: int = 1
    start_epoch: int = 0
    label: str = ""

    def __post_init__(self) -> None:
        if self.label != "":
            limits.name("label", self.label)
        for field in "epochs", "batches_per_epoch", "batches_per_order", "start_epoch":
            count = limits.whole(field, getattr(self, field), int(field != "start_epoch"))
            limits.at_most(count, limits.BATCHES, field, "plan for fewer")
            force_setattr(self, field, count)
        if self.start_epoch > self.epochs:
            raise UsageError(
                f"start_epoch is {self.start_epoch}, past the plan's {self.epochs} epochs; "
                "epochs counts those already done too"
            )


@dataclass(frozen=True)
class Train:
    """Train on these batches of this epoch. Both count from 0."""

    epoch: int
    batches: range


@dataclass(frozen=True)
class Validate:
    """Evaluate the model, now that this many epochs are complete."""

    epoch: int


@dataclass(frozen=True)
class AdjustLR:
    """An epoch has ended, or a worker has come or gone."""

    epoch: int
    workers: int


Order = Train | Validate | AdjustLR
