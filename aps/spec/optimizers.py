"""The built-in rules. The optimizers have the arguments, defaults and results of torch.optim."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from aps.base import limits
from aps.base.errors import UsageError
from aps.schedules import Schedule
from aps.spec.rules import Rule


@dataclass(frozen=True)
class Add(Rule):
    """p += g. Workers send steps that they have worked out themselves."""

    takes_integers = True

    @staticmethod
    def formula(p: float, g: float) -> float:
        return p + g


@dataclass(frozen=True)
class Assign(Rule):
    """p = g."""

    takes_integers = True

    @staticmethod
    def formula(p: float, g: float) -> float:
        return g


@dataclass(frozen=True)
class _Optimizer(Rule):
    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.scalars().items():
            if isinstance(value, float):
                limits.number(f"{self.kind}'s {name}", value, 0)
            if (name in ("beta1", "beta2") and value >= 1) or (
                name in ("rho", "alpha") and value > 1
            ):
                raise UsageError(f"{self.kind}'s {name} is a decay rate: {value:g} is too large")

    def scalars(self) -> dict[str, Any]:
        scalars = super().scalars()
        if "betas" in scalars:
            scalars["beta1"], scalars["beta2"] = scalars.pop("betas")
        return scalars


# fmt: off
@dataclass(frozen=True)
class SGD(_Optimizer):
    """m = momentum·m + (1 - dampening)·g;  p -= lr·m."""

    lr: float | Schedule = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    state = ("m",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise UsageError("SGD's nesterov needs a momentum above 0, and no dampening")

    def live_state(self) -> tuple[str, ...]:
        return self.state if self.momentum else ()

    @staticmethod
    def formula(
        p: float, g: float, m: float, lr: float, momentum: float, dampening: float,
        weight_decay: float, nesterov: bool, maximize: bool, step: float,
    ) -> tuple[float, ...]:
        g = (1 - 2 * maximize) * g + weight_decay * p
        m = momentum * m + (1 - dampening * (step > 1 and momentum > 0)) * g
        return p - lr * (g + momentum * m if nesterov else m), m


@dataclass(frozen=True)
class Adam(_Optimizer):
    """m and v average g and g²;  p -= lr·m̂ / (√v̂ + eps), where a hat undoes the zero start."""

    lr: float | Schedule = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False

    state = ("m", "v", "v_max")

    def live_state(self) -> tuple[str, ...]:
        return self.state if self.amsgrad else ("m", "v")

    @staticmethod
    def formula(
        p: float, g: float, m: float, v: float, v_max: float, lr: float, beta1: float,
        beta2: float, eps: float, weight_decay: float, amsgrad: bool, maximize: bool,
        decoupled_weight_decay: bool, step: float,
    ) -> tuple[float, ...]:
        g = (1 - 2 * maximize) * g + weight_decay * (1 - decoupled_weight_decay) * p
        p = (1 - lr * weight_decay * decoupled_weight_decay) * p
        m = m + (1 - beta1) * (g - m)
        v = beta2 * v + (1 - beta2) * g * g
        v_max = max(v_max, v)
        spread = np.sqrt(v_max if amsgrad else v) * (1 / np.sqrt(1 - beta2**step)) + eps
        return p - lr / (1 - beta1**step) * m / spread, m, v, v_max


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, whose weight decay shrinks p directly instead of joining g."""

    weight_decay: float = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True


@dataclass(frozen=True)
class Adamax(_Optimizer):
    """m averages g;  u = max(beta2·u, |g| + eps);  p -= lr·m̂ / u."""

    lr: float | Schedule = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False

    state = ("m", "u")

    @staticmethod
    def formula(
        p: float, g: float, m: float, u: float, lr: float, beta1: float, beta2: float,
        eps: float, weight_decay: float, maximize: bool, step: float,
    ) -> tuple[float, ...]:
        g = (1 - 2 * maximize) * g + weight_decay * p
        m = m + (1 - beta1) * (g - m)
        u = max(beta2 * u, abs(g) + eps)
        return p - lr / (1 - beta1**step) * m / u, m, u


@dataclass(frozen=True)
class Adagrad(_Optimizer):
    """s += g²;  p -= lr·g / (√s + eps)."""

    lr: float | Schedule = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False

    state = ("s",)

    @staticmethod
    def formula(
        p: float, g: float, s: float, lr: float, lr_decay: float, weight_decay: float,
        initial_accumulator_value: float, eps: float, maximize: bool, step: float,
    ) -> tuple[float, ...]:
        g = (1 - 2 * maximize) * g + weight_decay * p
        s = s + initial_accumulator_value * (step == 1) + g * g
        return p - lr / (1 + (step - 1) * lr_decay) * g / (np.sqrt(s) + eps), s


@dataclass(frozen=True)
class Adadelta(_Optimizer):
    """v averages g², and u averages d², where d = g·√(u + eps) / √(v + eps);  p -= lr·d."""

    lr: float | Schedule = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False

    state = ("v", "u")

    @staticmethod
    def formula(
        p: float, g: float, v: float, u: float, lr: float, rho: float, eps: float,
        weight_decay: float, maximize: bool,
    ) -> tuple[float, ...]:
        g = (1 - 2 * maximize) * g + weight_decay * p
        v = rho * v + (1 - rho) * g * g
        d = np.sqrt(u + eps) / np.sqrt(v + eps) * g
        return p - lr * d, v, rho * u + (1 - rho) * d * d


@dataclass(frozen=True)
class RMSprop(_Optimizer):
    """v averages g²;  m = momentum·m + g / (√v + eps);  p -= lr·m."""

    lr: float | Schedule = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False

    state = ("v", "m", "mean")

    def live_state(self) -> tuple[str, ...]:
        return ("v", *["m"] * bool(self.momentum), *["mean"] * bool(self.centered))

    @staticmethod
    def formula(
        p: float, g: float, v: float, m: float, mean: float, lr: float, alpha: float, eps: float,
        weight_decay: float, momentum: float, centered: bool, maximize: bool,
    ) -> tuple[float, ...]:
        g = (1 - 2 * maximize) * g + weight_decay * p
        v = alpha * v + (1 - alpha) * g * g
        mean = mean + (1 - alpha) * (g - mean)
        # Rounding can take the variance of a steady gradient below zero.
        spread = np.sqrt(max(v - mean * mean, 0) if centered else v) + eps
        m = momentum * m + g / spread
        return p - lr * m, v, m, mean


@dataclass(frozen=True)
class DelayedNesterov(_Optimizer):
    """Nesterov momentum for pushes that come one at a time (Liu et al. 2024, arXiv 2401.09135).

    Each push steps by its own g / workers. The momentum moves once per `workers` pushes, by their
    mean, and is applied then, but for a share `c` of it that goes with each push.
    """

    lr: float | Schedule = 0.7
    momentum: float = 0.9
    _: KW_ONLY
    workers: float = 0  # or as many as the client expects
    c: float = 0.0

    state = ("m", "total")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers % 1:
            raise UsageError(f"{self.kind}'s workers must be a whole number, not {self.workers:g}")
        if self.c * max(self.workers, 1) > 1:
            raise UsageError(f"{self.kind}'s c must be from 0 to 1 / workers, not {self.c:g}")

    def for_workers(self, workers: int) -> Rule:
        return replace(self, workers=self.workers or workers)

    def scalars(self) -> dict[str, Any]:
        return super().scalars() | {"workers": max(self.workers, 1.0)}

    @staticmethod
    def formula(
        p: float, g: float, m: float, total: float, lr: float, momentum: float, workers: float,
        c: float, step: float,
    ) -> tuple[float, ...]:
        due = np.floor(step / workers) * workers == step
        m = momentum * m + (total + g) / workers if due else m
        share = (1 - c * workers + c) * momentum if due else c * momentum
        return p - lr * (share * m + g / workers), m, 0 if due else total + g
# fmt: on


BUILT_IN: tuple[type[Rule], ...] = (
    Add, Assign, SGD, Adam, AdamW, Adamax, Adagrad, Adadelta, RMSprop, DelayedNesterov,
)  # fmt: skip
