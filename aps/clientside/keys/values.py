"""Keys and arrays as MXNet's users pass them: one or a list, and each one or a list per device."""

import operator
from collections.abc import Sequence
from typing import Any

from aps.arrays.adopt import Sides, adopt
from aps.arrays.host import Tensor
from aps.arrays.replicas import Replicas
from aps.base import limits
from aps.base.errors import MismatchError, UsageError

Key = int | str


def several(given: object) -> bool:
    return isinstance(given, (list, tuple, range))


def plain_key(key: Any) -> Key:
    if type(key) is int:
        return key
    if isinstance(key, str):
        return str(limits.name("a key", key))
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise UsageError(f"a key must be an int or a str, or a list of those, not {key!r:.60}")
    return operator.index(key)


def paired(keys: Any, values: Any, role: str) -> list[tuple[Key, Any]]:
    if not several(keys):
        return [(plain_key(keys), values)]
    if not several(values) or len(values) != len(keys):
        found = f"{len(values)}" if several(values) else f"a {type(values).__name__}"
        raise UsageError(f"{len(keys)} keys need a list of {len(keys)} for {role}, not {found}")
    return list(zip(map(plain_key, keys), values, strict=True))


def merged(keys: Any, values: Any) -> tuple[list[Key], list[Any]]:
    """The gradients of a key that is listed twice are summed, as those of two devices are."""
    by_key: dict[Key, Any] = {}
    for key, value in paired(keys, values, "value"):
        by_key[key] = [*_listed(by_key[key]), *_listed(value)] if key in by_key else value
    return list(by_key), list(by_key.values())


def _listed(value: Any) -> Any:
    return value if several(value) else [value]


def tensor(key: Key, value: Any, role: str, sides: Sides) -> Tensor | None:
    """One key's value. None stands for no array at all."""
    what = f"{role} for key {key!r}"
    if not several(value):
        return None if value is None else adopt(value, what, sides)
    parts = [adopt(array, what, sides) for array in value if array is not None]
    _require_alike(parts, what)
    return Replicas(parts) if len(parts) > 1 else next(iter(parts), None)


def _require_alike(parts: Sequence[Tensor], what: str) -> None:
    for part in parts[1:]:
        if (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype):
            raise MismatchError(
                f"{what} lists arrays of {parts[0].dtype} {parts[0].shape} and of "
                f"{part.dtype} {part.shape}; each device's must be alike"
            )
