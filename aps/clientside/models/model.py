"""What an adapter must say about its framework's model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from aps.base.errors import MismatchError
from aps.spec.layout import PARTS, Layout

Kind = tuple[str, tuple[int, ...]]  # a dtype and a shape


class Model(Protocol):
    """Named tensors, in a fixed order. Tied ones count once."""

    @property
    def tensors(self) -> Mapping[str, Any]: ...

    @property
    def buffers(self) -> Sequence[str]:
        """The tensors that change without a gradient, such as BatchNorm's statistics."""

    @property
    def statistics(self) -> Sequence[str]:
        """The buffers that `Averaging` averages. They have one dtype."""

    @property
    def aliases(self) -> dict[str, str]:
        """Further names of tied tensors."""

    def dtype(self, name: str) -> str: ...

    def layout(self, names: Iterable[str]) -> Layout:
        """For tensors of one dtype."""

    def byte_layout(self, names: Iterable[str]) -> Layout:
        """For tensors of any dtypes, each seen as its bytes."""

    def array(self, tensor: Any, *, as_bytes: bool) -> Any:
        """The tensor's own memory, as an array that a `Buffer` takes."""

    def placeholder(self, name: str) -> Any:
        """A tensor of that one's shape and dtype, for values that are to go nowhere."""

    def look_again(self) -> bool:
        """Bring `tensors` up to date, for a transfer. Has any been given other memory?"""

    def spare(self, names: Iterable[str]) -> Mapping[str, Any] | None:
        """Memory for another copy of these tensors, if they are too large for this process."""

    def copies(self, names: Iterable[str]) -> Mapping[str, Any]:
        """Of buffers, for a transfer that runs while the model goes on."""

    def spoilt(self, names: Iterable[str]) -> str | None:
        """The first of these buffers that has come to hold NaN or infinity."""


def require_same_tensors(model: Model, layouts: Iterable[Layout], table: str) -> None:
    """Raise unless these layouts hold just the tensors of this model."""
    held = {name: kind for layout in layouts for name, kind in _kinds(layout)}
    for name, tensor in model.tensors.items():
        ours, theirs = (model.dtype(name), tuple(tensor.shape)), held.pop(name, None)
        if not theirs or _as_reals(*theirs) != _as_reals(*ours):
            raise _mismatch(name, table, theirs, ours)
    for name, theirs in held.items():
        raise _mismatch(name, table, theirs, None)


def _kinds(layout: Layout) -> Iterator[tuple[str, Kind]]:
    for index, (name, shape) in enumerate(zip(layout.names, layout.shapes, strict=True)):
        viewed = layout.viewed
        yield name, (viewed[index], shape[:-1]) if viewed else (layout.dtype, shape)


def _as_reals(dtype: str, shape: tuple[int, ...]) -> Kind:
    return (PARTS[dtype], (*shape, 2)) if dtype in PARTS else (dtype, shape)


def _mismatch(name: str, table: str, theirs: Kind | None, ours: Kind | None) -> MismatchError:
    there, here = ("{} {}".format(*kind) if kind else "missing" for kind in (theirs, ours))
    return MismatchError(
        f"tensor {name!r} is {there} in the model of table {table!r}, but "
        f"{here} in this one; build the same model everywhere, or use another table=",
        table=table,
        tensor=name,
    )
