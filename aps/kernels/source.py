"""A rule's formula as source text that numba and CuPy both compile to the same arithmetic.

Left alone, the 1 in `1 - beta` would widen every element to float64, which halves the vector
width. Narrowing the hyperparameters first would lose digits that torch keeps. So each largest
expression of hyperparameters alone is worked out in float64, and then rounded once.
"""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aps.base.errors import UsageError
from aps.spec.rules import FILLED_IN, Rule


class Variant(NamedTuple):
    """All that a kernel's code depends on."""

    formula: Callable[..., Any]
    state: tuple[str, ...]
    live: tuple[str, ...]
    dtype: np.dtype[Any]
    by_row: bool = False

    @classmethod
    def of(cls, rule: Rule, dtype: np.dtype[Any], *, by_row: bool = False) -> "Variant":
        return cls(type(rule).formula, rule.state, rule.live_state(), dtype, by_row)

    @property
    def scalars(self) -> list[str]:
        """The formula's arguments that are the same for every element."""
        code = self.formula.__code__  # inspect.signature is too slow for a call per push
        return list(
            code.co_varnames[2 + len(self.state) : code.co_argcount + code.co_kwonlyargcount]
        )

    @property
    def hyper(self) -> list[str]:
        return [name for name in self.scalars if name not in FILLED_IN]

    def names(self) -> dict[str, Any]:
        """What the formula's free names mean, with `_real` for the rounding."""
        found = inspect.getclosurevars(self.formula)
        return {**found.globals, **found.nonlocals, "_real": self.dtype.type}

    def failure(self, reason: str) -> UsageError:
        return UsageError(
            f"rule {self.formula.__qualname__} can't be compiled: {reason.rstrip('.')}. "
            "A rule may use arithmetic, if, min, max, abs and NumPy's elementwise functions"
        )


def formula_source(variant: Variant) -> str:
    """The formula as a function named `_formula`, with its roundings written out."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(variant.formula))).body[0]
    except OSError:
        raise variant.failure("its source file is missing") from None
    assert isinstance(function, ast.FunctionDef)
    arguments = list(inspect.signature(variant.formula).parameters)
    varying = set(arguments[: 2 + len(variant.state)])
    body = function.body[1:] if ast.get_docstring(function) else function.body
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            varying.add(node.id)
        elif isinstance(node, ast.Return):
            _check_return(variant, node)
    if not any(isinstance(node, ast.Return) for node in ast.walk(function)):
        raise variant.failure("it returns nothing")
    body = [_Round(varying).visit(_Calls(variant).visit(statement)) for statement in body]
    statements = "\n".join(map(ast.unparse, body))
    return f"def _formula({', '.join(arguments)}):\n{textwrap.indent(statements, '    ')}\n"


def _check_return(variant: Variant, node: ast.Return) -> None:
    several = isinstance(node.value, ast.Tuple)
    count = len(node.value.elts) if isinstance(node.value, ast.Tuple) else int(bool(node.value))
    if count != 1 + len(variant.state) or several != bool(variant.state):
        raise UsageError(
            f"rule {variant.formula.__qualname__} has `{ast.unparse(node)}`, but must return "
            + ", ".join(["the new value", *(f"the new {name}" for name in variant.state)])
        )


class _Calls(ast.NodeTransformer):
    """Spells out clip and where, and refuses calls such as np.mean, which need the whole tensor."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        root, *path = name.split(".")
        called: Any = (vars(builtins) | self._variant.names()).get(root)
        for attribute in path:
            called = getattr(called, attribute, None)
        if called is np.where and len(node.args) == 3:
            return ast.IfExp(*node.args)
        if called is np.clip and len(node.args) == 3:
            x, low, high = node.args
            return ast.Call(ast.Name("min"), [ast.Call(ast.Name("max"), [x, low], []), high], [])
        elementwise = isinstance(called, np.ufunc) or getattr(called, "__module__", "") == "math"
        if not (elementwise or called in (min, max, abs)):
            raise self._variant.failure(f"it calls {name}, and a rule sees one element at a time")
        return node


class _Round(ast.NodeTransformer):
    def __init__(self, varying: set[str]) -> None:
        self._varying = varying

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and not isinstance(node, ast.Tuple) and self._uniform(node):
            return ast.Call(ast.Name("_real"), [node], [])
        if isinstance(node, ast.Call):  # the function that is called is no number
            node.args = [self.visit(argument) for argument in node.args]
            return node
        return self.generic_visit(node)

    def _uniform(self, node: ast.expr) -> bool:
        names = (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
        return self._varying.isdisjoint(names)
