"""A call to the store as a list of moves: each writes or pulls one key, and must fit that key."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aps.arrays.host import Tensor
from aps.base.errors import ApsError, MismatchError, fill_in
from aps.clientside.keys.selection import Selection
from aps.clientside.keys.values import Key
from aps.clientside.table_set import TableHandle
from aps.coq import QueuedCoroutine
from aps.spec.layout import Layout


@dataclass(eq=False)
class KnownKey:
    """A key that this client has named in some call. The job may not have it."""

    key: Key
    name: str  # of its table
    handle: TableHandle
    pending: QueuedCoroutine | None = None  # the latest call that had to look a key up first

    @property
    def fields(self) -> dict[str, str]:
        """For an error about this key."""
        return {"table": self.name, "tensor": str(self.key)}


# GRAD, ASSIGN or PULL. With no tensor, a push is skipped and a pull makes a new array.
Move = tuple[int, KnownKey, Tensor | Selection | None]


def keys_of(moves: Sequence[Move]) -> str:
    return ", ".join(dict.fromkeys(f"key {known.key!r}" for _, known, _ in moves))


def tensor_of(what: Tensor | Selection | None) -> Tensor | None:
    return what.tensor if isinstance(what, Selection) else what


def fits(array: Any, layout: Layout) -> bool:
    return bool(
        array.shape == layout.shapes[0] and array.dtype == layout.element and not layout.by_row
    )


def require_fit(known: KnownKey, tensor: Tensor | Selection | None) -> None:
    if not (table := known.handle.remote):
        return
    layout = table.layout
    try:
        if isinstance(tensor, Selection):
            tensor.require_fit(known.key, layout)
        elif layout.by_row:
            raise MismatchError(f"key {known.key!r} is from init_rows(); say which with rows=")
        elif tensor and not fits(tensor, layout):
            raise MismatchError(
                f"key {known.key!r} holds {layout.dtype} of shape {layout.shapes[0]}, but this "
                f"array is {tensor.dtype} of shape {tensor.shape}; cast or reshape it"
            )
    except ApsError as error:
        fill_in(error, **known.fields)
        raise
