"""The rules that a server knows, by name."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from aps.base.errors import MismatchError, UsageError
from aps.spec.layout import INTEGERS, Layout
from aps.spec.optimizers import BUILT_IN
from aps.spec.rules import Hyper, Rule, RuleSpec, choose, matches


class Rulebook:
    def __init__(self, plugins: Iterable[type[Rule]] = ()) -> None:
        self._kinds: dict[str, type[Rule]] = {}
        for kind in (*BUILT_IN, *plugins):
            if self._kinds.setdefault(kind.__name__, kind) is not kind:
                raise UsageError(f"two rules are named {kind.__name__}; rename one")

    def assign(self, patterns: Mapping[str, RuleSpec], layout: Layout) -> list[Rule]:
        """Each tensor's rule."""
        rules = {pattern: self._build(spec, layout.dtype) for pattern, spec in patterns.items()}
        return choose(rules, layout.names)

    def suggest(self, patterns: Mapping[str, RuleSpec] | None, layout: Layout) -> list[Rule]:
        """The same for a default, which passes over integers that it can't train."""
        if not patterns:
            return []
        kinds = [self._kinds.get(spec.kind) for spec in choose(patterns, layout.names)]
        if layout.dtype in INTEGERS and not all(kind and kind.takes_integers for kind in kinds):
            return []
        return choose({p: self._build(s, "float32") for p, s in patterns.items()}, layout.names)

    def build(self, specs: Iterable[RuleSpec], dtype: str = "float32") -> list[Rule]:
        return [self._build(spec, dtype) for spec in specs]

    def _build(self, spec: RuleSpec, dtype: str) -> Rule:
        if spec.kind not in self._kinds:
            raise MismatchError(
                f"there is no rule {spec.kind!r} here, only {', '.join(self._kinds)}; "
                "start every server with --plugin and the rule's module"
            )
        kind = self._kinds[spec.kind]
        if dtype in INTEGERS and not kind.takes_integers:
            raise MismatchError(f"{spec.kind} can't train {dtype}; use floats, Add() or Assign()")
        if set(spec.hyper) != (known := {field.name for field in dataclasses.fields(kind)}):
            raise MismatchError(
                f"rule {spec.kind} takes {sorted(known)} here, not {sorted(spec.hyper)}; "
                "give servers and workers the same version of it"
            )
        return kind(**spec.hyper)


def require_same_kinds(name: str, layout: Layout, old: Sequence[Rule], new: Sequence[Rule]) -> None:
    """A rule can't take over another's state. `Assign` has none, and gives way to any."""
    for tensor, ours, theirs in zip(layout.names, old, new, strict=False):
        if ours.kind not in (theirs.kind, "Assign"):
            raise MismatchError(
                f"tensor {tensor!r} of table {name!r} is updated by {ours.kind}, but this client "
                f"asks for {theirs.kind}; use the same rule, or another table=",
                table=name,
                tensor=tensor,
            )


def configured(
    rules: Sequence[Rule], names: Sequence[str], pattern: str, hyper: Mapping[str, Hyper]
) -> list[Rule]:
    """`rules`, with each hyperparameter changed in the matching tensors whose rule has it."""
    matched = [matches(name, pattern) for name in names]
    affected = {rule for rule, match in zip(rules, matched, strict=True) if match}
    if not affected:
        raise MismatchError(f"no tensor matches {pattern!r}; the first is named {names[0]!r}")
    known = {name for rule in affected for name in vars(rule)}
    for name in sorted(set(hyper) - known):
        raise MismatchError(
            f"no rule of {pattern!r} has a hyperparameter {name!r}; there are {sorted(known)}"
        )
    changed = {
        rule: type(rule)(**{name: hyper.get(name, old) for name, old in vars(rule).items()})
        for rule in affected
    }
    return [changed[rule] if match else rule for rule, match in zip(rules, matched, strict=True)]
