"""An array, or a dict of named arrays, seen as one table."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aps.arrays.adopt import Sides, adopt, follow
from aps.arrays.gpu import Exported
from aps.arrays.host import Tensor
from aps.base.errors import MismatchError, NonFiniteError, UsageError, fill_in
from aps.spec.layout import Layout, Piece, gaps

PASS_A_COPY = "pass a copy in NumPy, torch or CuPy"


class Buffer:
    """The arrays of `given`, in the order of `layout`, which by default is their own.

    `role` is "param" or "grad". A grad may lack tensors, or hold None for them.
    """

    def __init__(
        self,
        given: Any,
        role: str,
        table: str,
        layout: Layout | None = None,
        sides: Sides | None = None,
    ) -> None:
        self.given, self.role, self.table = given, role, table
        self.sides = {} if sides is None else sides
        self._items = (list(given), list(given.values())) if isinstance(given, Mapping) else None
        tensors = self._adopt(given if self._items else {table: given})
        self.layout = layout or _layout(tensors, role)
        if layout and tensors:
            own = _layout(tensors, role)
            layout.require(own, table, role, subset=role == "grad")
        self.tensors = [tensors.get(name) for name in self.layout.names]
        self.absent = frozenset(i for i, tensor in enumerate(self.tensors) if tensor is None)
        self.staged = any(tensor.staged for tensor in tensors.values())
        self._exported = [tensor for tensor in tensors.values() if isinstance(tensor, Exported)]

    @classmethod
    def around(
        cls, tensor: Tensor | None, role: str, table: str, layout: Layout, sides: Sides
    ) -> "Buffer":
        """A table's only tensor, which the caller has already checked and marked."""
        buffer = cls.__new__(cls)
        buffer.role, buffer.table, buffer.layout, buffer.sides = role, table, layout, sides
        buffer.tensors, buffer.absent = [tensor], frozenset(() if tensor else [0])
        buffer.staged = bool(tensor and tensor.staged)
        return buffer

    def marked(self) -> "Buffer":
        """The buffer as the caller has it now, for a transfer.

        That is a new one if there are other arrays in its dict. Its copies will follow the work
        that the caller has given its GPU stream so far.
        """
        if self._items:
            names, arrays = self._items
            if list(self.given) != names or any(map(operator.is_not, self.given.values(), arrays)):
                return self.arranged(self.layout).marked()
        for side in self.sides.values():
            side.mark()
        for tensor in self._exported:
            follow(tensor, self.role)
        return self

    def arranged(self, layout: Layout) -> "Buffer":
        return Buffer(self.given, self.role, self.table, layout, self.sides)

    def settle(self) -> None:
        """Block until the marked work is done."""
        for side in list(self.sides.values()):
            side.settle()

    def require_finite(self) -> None:
        for name, tensor in zip(self.layout.names, self.tensors, strict=True):
            if tensor and not tensor.finite():
                fix = "skip this step" if self.role == "grad" else "check where they come from"
                raise NonFiniteError(
                    f"tensor {name!r} of {self.role} for table {self.table!r} holds NaN or "
                    f"infinity, so nothing was sent; {fix}, or lower the learning rate",
                    table=self.table,
                    tensor=name,
                )

    def read(self, pieces: Sequence[Piece]) -> list[memoryview]:
        """A block's bytes, with zeros for absent tensors."""
        views = []
        for index, start, stop in pieces:
            if tensor := self.tensors[index]:
                views.append(tensor.read(start, stop))
            else:
                views.append(memoryview(bytes((stop - start) * self.layout.itemsize)))
        return views

    def landing(self, pieces: Sequence[Piece]) -> list[memoryview]:
        return [t.landing(start, stop) for i, start, stop in pieces if (t := self.tensors[i])]

    def landed(self, pieces: Sequence[Piece], views: Sequence[memoryview]) -> None:
        for (index, start, stop), view in zip(pieces, views, strict=True):
            if tensor := self.tensors[index]:
                tensor.landed(start, stop, view)

    def copy(self, pieces: Sequence[Piece], dtype: DTypeLike) -> NDArray[Any]:
        """A block's values, as a new array."""
        parts = [np.frombuffer(view, self.layout.element) for view in self.read(pieces)]
        return np.concatenate(parts, dtype=dtype, casting="unsafe")

    def fill(self, pieces: Sequence[Piece], values: NDArray[Any]) -> None:
        """The reverse of `copy`."""
        for view in (views := self.landing(pieces)):
            part = np.frombuffer(view, self.layout.element)
            part[:], values = values[: part.size], values[part.size :]
        self.landed(pieces, views)

    def gaps(self, pieces: Sequence[Piece]) -> list[slice]:
        return gaps(pieces, self.absent)

    def _adopt(self, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
        tensors, owners = {}, dict[int, str]()
        for name, array in arrays.items():
            if array is None and self.role == "grad":
                continue
            what = f"{self.role}[{name!r}]" if self._items else self.role
            try:
                tensors[name] = adopt(array, what, self.sides)
            except UsageError as error:
                fill_in(error, table=self.table, tensor=name)
                raise
            if self.role == "param" and (twin := owners.setdefault(id(array), name)) != name:
                raise UsageError(
                    f"{what} is also under {twin!r}; give tied weights one name",
                    table=self.table,
                    tensor=name,
                )
            if tensors[name].copied:
                raise UsageError(
                    f"{what} gives DLPack a copy, not its own memory; {PASS_A_COPY}",
                    table=self.table,
                    tensor=name,
                )
            if self.role == "param" and not tensors[name].writable:
                raise UsageError(
                    f"{what} is read-only, and pulls write into it; {PASS_A_COPY}",
                    table=self.table,
                    tensor=name,
                )
        return tensors


def _layout(tensors: Mapping[str, Tensor], role: str) -> Layout:
    by_dtype = {tensor.dtype.name: name for name, tensor in reversed(list(tensors.items()))}
    if len(by_dtype) > 1:
        found = " and ".join(f"{name!r} is {dtype}" for dtype, name in sorted(by_dtype.items()))
        raise MismatchError(f"in {role}, {found}; a table has one dtype, so cast or use two tables")
    shapes = tuple(tensor.shape for tensor in tensors.values())
    return Layout(next(iter(by_dtype), "float32"), tuple(tensors), shapes)
