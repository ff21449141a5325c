"""What a rule is: a formula of scalars, the state it keeps, and its hyperparameters."""

import dataclasses
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np

from aps.base import limits
from aps.base.errors import MismatchError, UsageError
from aps.schedules import Schedule

Hyper = bool | float | tuple[float, float] | Schedule
FILLED_IN = ("step", "staleness")  # arguments of a formula that the server supplies

T = TypeVar("T")


class RuleSpec(msgspec.Struct, frozen=True):
    """A rule as it travels. Only its name does: servers run no code that they were sent."""

    kind: str
    hyper: dict[str, Hyper]


@dataclasses.dataclass(frozen=True)
class Rule:
    """An elementwise update. A subclass's fields are its hyperparameters.

    `formula(p, g, *state, *scalars)` returns the new value, followed by the new state.
    """

    formula: ClassVar[Callable[..., Any]]
    state: ClassVar[tuple[str, ...]] = ()
    takes_integers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            what, value = f"{self.kind}'s {field.name}", plain(field.name, vars(self)[field.name])
            if isinstance(field.default, bool):
                expected, fits = "True or False", value in (False, True)
            elif isinstance(field.default, tuple):
                expected, fits = "a pair of numbers", isinstance(value, tuple)
            else:
                expected, fits = "a number", not isinstance(value, bool | tuple)
            if not fits:
                raise UsageError(f"{what} must be {expected}, not {value!r}")
            object.__setattr__(self, field.name, value)

    @property
    def kind(self) -> str:
        return type(self).__name__

    def spec(self) -> RuleSpec:
        return RuleSpec(self.kind, dict(vars(self)))

    def for_workers(self, workers: int) -> "Rule":
        """With whatever it leaves to the job's number of workers filled in."""
        return self

    def scalars(self) -> dict[str, Any]:
        """The hyperparameters, under the names that the formula gives them."""
        return dict(vars(self))

    def live_state(self) -> tuple[str, ...]:
        """The state that these hyperparameters make use of. The rest is never allocated."""
        return self.state


def plain(name: str, value: object) -> Hyper:
    """A hyperparameter as plain data, from whichever library's scalar it was given as."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Schedule) and name == "lr":
        return value
    if isinstance(value, tuple | list) and len(value) == 2:
        return limits.number(name, value[0]), limits.number(name, value[1])
    return limits.number(name, value)


def rule(
    function: Callable[..., Any] | None = None, /, *, state: Sequence[str] = (), **defaults: float
) -> Any:
    """Turn a function of scalars into a rule, for servers that load its module with `--plugin`.

    The function takes the value, the gradient, each name in `state` and then its
    hyperparameters. It returns the new value, followed by the new state.
    """
    kept = (state,) if isinstance(state, str) else tuple(state)

    def define(formula: Callable[..., Any]) -> type[Rule]:
        _check_signature(formula, kept, defaults)
        fields = [(name, Hyper, plain(name, value)) for name, value in defaults.items()]
        namespace = {"formula": staticmethod(formula), "state": kept, "__doc__": formula.__doc__}
        kind = dataclasses.make_dataclass(
            formula.__name__, fields, bases=(Rule,), namespace=namespace, frozen=True
        )
        kind.__module__ = formula.__module__
        return kind

    return define(function) if function else define


def _check_signature(
    formula: Callable[..., Any], state: tuple[str, ...], defaults: Mapping[str, float]
) -> None:
    if not inspect.isfunction(formula) or formula.__name__ == "<lambda>":
        raise UsageError("@aps.rule takes a function written with def")
    name, arguments = formula.__name__, list(inspect.signature(formula).parameters)
    if len(arguments) < 2 or tuple(arguments[2 : 2 + len(state)]) != state:
        raise UsageError(f"rule {name} must begin with the arguments {('p', 'g', *state)}")
    hyper = set(arguments[2 + len(state) :]) - set(FILLED_IN)
    for argument in sorted(hyper - set(defaults)):
        raise UsageError(f"rule {name} has no default for {argument}; give it one in @aps.rule()")
    for argument in sorted(set(defaults) - hyper):
        raise UsageError(f"@aps.rule() gives {argument}, which is no hyperparameter of {name}")
    for argument in sorted(hyper & {*dir(Rule), "formula"}):
        raise UsageError(f"rule {name} can't have a hyperparameter named {argument}; rename it")


def matches(name: str, pattern: str) -> bool:
    # A name is always a pattern for itself, even one like "layers[0]".
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def choose(patterns: Mapping[str, T], names: Iterable[str]) -> list[T]:
    """For each tensor's name, the rule of the first pattern that matches it."""

    def first(name: str) -> T:
        for pattern, chosen in patterns.items():
            if matches(name, pattern):
                return chosen
        raise MismatchError(
            f"no pattern of the optimizer {list(patterns)} matches tensor {name!r}; "
            'add one, or end with "*"',
            tensor=name,
        )

    return [first(name) for name in names]


Optimizer = Rule | Mapping[str, Rule]  # one rule, or one for each pattern of names


def patterns(
    optimizer: Optimizer | None, workers: int, what: str = "optimizer"
) -> dict[str, RuleSpec] | None:
    if optimizer is None:
        return None
    rules = optimizer if isinstance(optimizer, Mapping) and optimizer else {"*": optimizer}
    specs = {}
    for pattern, rule in rules.items():
        if isinstance(rule, type) and issubclass(rule, Rule):
            raise UsageError(f"{what} needs {rule.__name__}(), with the parentheses")
        if not isinstance(rule, Rule):
            raise UsageError(
                f"{what} must be one of aps's rules, such as aps.SGD(lr=0.1), or a dict from "
                f"name patterns to those, not {type(rule).__module__}.{type(rule).__name__}"
            )
        specs[limits.name("an optimizer's pattern", pattern)] = rule.for_workers(workers).spec()
    return specs
