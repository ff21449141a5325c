"""Some rows of a key, with the array that a call gives or takes for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aps.arrays.adopt import Sides
from aps.arrays.buffer import Buffer
from aps.arrays.host import Tensor, on_host
from aps.arrays.ids import Ids, require_within
from aps.base import limits
from aps.base.errors import MismatchError, UsageError
from aps.clientside.keys.values import Key
from aps.clientside.row_table import RemoteRows
from aps.clientside.row_transfer import RowWrite
from aps.coq import Operation
from aps.protocol.frames import PULL
from aps.protocol.messages import Scatter, Terms
from aps.spec.layout import FLOATS, Layout


def scatter(std: float, seed: int, padding: int | None = None) -> Scatter:
    std, seed = limits.number("std", std, 0), limits.whole("seed", seed, 0)
    if std > 1e4:  # so that float16 holds every value
        raise UsageError(f"std must be at most 10,000, not {std:g}")
    return Scatter(std, seed % 2**63, padding)


def row_layout(key: Key, shape: Any, dtype: Any) -> Layout:
    if not isinstance(shape, Sequence) or not shape:
        raise UsageError(f"shape must be (rows, width), such as (1000, 64), not {shape!r:.60}")
    sides = tuple(limits.whole("a dimension", side, 1) for side in shape)
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in FLOATS:
        raise UsageError(f"rows must be one of {', '.join(FLOATS)}, not {dtype!r}")
    return Layout(name, (str(key),), (sides,), by_row=True)


@dataclass
class Selection:
    ids: Ids
    tensor: Tensor | None
    terms: Terms | None = None

    def require_fit(self, key: Key, layout: Layout) -> None:
        if not layout.by_row:
            raise MismatchError(f"key {key!r} is from init(); rows= needs one from init_rows()")
        require_within(self.ids, layout.shapes[0][0], key)
        tensor, shape = self.tensor, self._shape(layout)
        if tensor and (tensor.shape, tensor.dtype) != (shape, layout.element):
            raise MismatchError(
                f"these rows of key {key!r} are {layout.dtype} of shape {shape}, but this array "
                f"is {tensor.dtype} of shape {tensor.shape}; cast or reshape it"
            )

    def issue(
        self, operation: Operation, kind: int, table: RemoteRows, sides: Sides, check_finite: bool
    ) -> list[object]:
        """Queue the transfer. Returns the array that it has made for a pull, if any."""
        layout, tensor, made = table.layout, self.tensor, list[object]()
        if kind == PULL and not tensor:
            made.append(array := np.empty(self._shape(layout), layout.element))
            tensor = on_host(array)
        buffer = Buffer.around(tensor, "value", layout.names[0], layout, sides)
        if kind == PULL:
            table.pull_rows(operation, self.ids, buffer)
        elif tensor:
            write = RowWrite(kind, buffer, terms=self.terms, refused=True)  # until it is sorted
            table.write_rows(operation, self.ids, write, check_finite)
        return made

    def _shape(self, layout: Layout) -> tuple[int, ...]:
        return (*self.ids.shape, *layout.shapes[0][1:])
