"""Learning rates as functions of n, the number of updates that a table has had."""

import math

import msgspec
from msgspec.structs import force_setattr

from aps.base import limits
from aps.base.errors import UsageError

__all__ = ["Constant", "Cosine", "Linear", "Step", "Warmup"]


class _Schedule(msgspec.Struct, frozen=True, tag=True):
    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            what, value = f"{type(self).__name__}'s {field}", getattr(self, field)
            if field in ("every", "steps"):
                force_setattr(self, field, limits.whole(what, value, 1))
            elif not (isinstance(self, Warmup) and isinstance(value, _Decay)):
                force_setattr(self, field, limits.number(what, value, 0))


class Constant(_Schedule, frozen=True):
    """`lr`, always."""

    lr: float

    def __call__(self, n: int) -> float:
        return self.lr


class Linear(_Schedule, frozen=True):
    """`max(lr - slope * n, floor)`."""

    lr: float
    slope: float
    floor: float = 0.0

    def __call__(self, n: int) -> float:
        return max(self.lr - self.slope * n, self.floor)


class Step(_Schedule, frozen=True):
    """`lr * factor ** (n // every)`, with a factor of at most 1."""

    lr: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.factor > 1:
            raise UsageError(f"Step's factor must be at most 1, not {self.factor:g}")

    def __call__(self, n: int) -> float:
        return self.lr * self.factor ** (n // self.every)


class Cosine(_Schedule, frozen=True):
    """Half a cosine wave from `lr` down to `floor` over `steps` updates, then `floor`."""

    lr: float
    steps: int
    floor: float = 0.0

    def __call__(self, n: int) -> float:
        height = (1 + math.cos(math.pi * min(n / self.steps, 1))) / 2
        return self.floor + (self.lr - self.floor) * height


_Decay = Constant | Linear | Step | Cosine


class Warmup(_Schedule, frozen=True):
    """A straight climb over `steps` updates to `lr`, a number or a schedule that starts there."""

    lr: float | _Decay
    steps: int

    def __call__(self, n: int) -> float:
        after = self.lr if isinstance(self.lr, float) else self.lr(max(n - self.steps, 0))
        return after * min((n + 1) / self.steps, 1)


Schedule = _Decay | Warmup
