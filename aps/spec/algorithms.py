"""Ways to train locally, and to meet the servers only every few steps."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeGuard

from aps.base import limits
from aps.base.errors import UsageError
from aps.spec.consistency import Consistency
from aps.spec.optimizers import SGD, DelayedNesterov
from aps.spec.rules import Optimizer, patterns


@dataclass(frozen=True)
class _Periodic:
    every: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", limits.whole("every", self.every, 1))


@dataclass(frozen=True)
class Downpour(_Periodic):
    """Add the local updates of `every` steps to the table, and pull.

    With `every=1` and a client that has a `grad`, push that for the table's rule instead.
    """

    every: int = 1


@dataclass(frozen=True)
class EASGD(_Periodic):
    """One elastic exchange per `every` steps. `alpha` is 0.9 / workers unless it is given."""

    _: KW_ONLY
    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            object.__setattr__(self, "alpha", limits.fraction("alpha", self.alpha))


@dataclass(frozen=True)
class Averaging(_Periodic):
    """Average the workers' parameters once per `every` steps, weighted by their steps."""


@dataclass(frozen=True)
class DiLoCo(_Periodic):
    """Push how far `every` local steps have gone, as a gradient for the `outer` rule, and pull.

    With several `fragments`, the table's blocks take turns, and travel during the next steps.
    """

    _: KW_ONLY
    outer: Optimizer | None = None
    fragments: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "fragments", limits.whole("fragments", self.fragments, 1))
        if self.fragments > self.every:
            raise UsageError(
                f"{self.fragments} fragments can't take turns within {self.every} steps; "
                "use fewer fragments, or a larger every"
            )
        if any(spec.kind == "Add" for spec in (patterns(self.outer, 1, "outer") or {}).values()):
            raise UsageError(
                "outer=Add() would step backward, since it gets a gradient; use SGD(1)"
            )


Algorithm = Downpour | EASGD | Averaging | DiLoCo


def outer_rule(algorithm: DiLoCo, mode: Consistency | None) -> Optimizer:
    usual = SGD(0.7, 0.9, nesterov=True) if mode and mode.gathers else DelayedNesterov()
    return algorithm.outer or usual


def streams(algorithm: Algorithm) -> TypeGuard[DiLoCo]:
    return isinstance(algorithm, DiLoCo) and algorithm.fragments > 1


def require_algorithm(algorithm: object) -> None:
    if not isinstance(algorithm, Algorithm):
        raise UsageError(f"use aps.Downpour(), EASGD(), Averaging() or DiLoCo(), not {algorithm!r}")
