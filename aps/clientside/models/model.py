"""What an adapter must say about its framework's model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from aps.base.errors import MismatchError
from aps.spec.layout import Layout


class Model(Protocol):
    """Named tensors, in a fixed order. Tied ones count once."""

    @property
    def tensors(self) -> Mapping[str, Any]: ...

    @property
    def buffers(self) -> Sequence[str]:
        """The tensors that change without a gradient, such as BatchNorm's statistics."""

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
        """Bring `tensors` up to date. Has any been given other memory?"""


def require_same_tensors(model: Model, layouts: Iterable[Layout], table: str) -> None:
    """Raise unless these layouts hold just the tensors of this model."""
    held = {name: kind for layout in layouts for name, kind in _kinds(layout)}
    for name, tensor in model.tensors.items():
        ours, theirs = f"{model.dtype(name)} {tuple(tensor.shape)}", held.pop(name, None)
        if theirs != ours:
            raise _mismatch(name, table, theirs, ours)
    for name, theirs in held.items():
        raise _mismatch(name, table, theirs, None)


def _kinds(layout: Layout) -> Iterator[tuple[str, str]]:
    for index, (name, shape) in enumerate(zip(layout.names, layout.shapes, strict=True)):
        viewed = layout.viewed
        yield name, f"{viewed[index]} {shape[:-1]}" if viewed else f"{layout.dtype} {shape}"


def _mismatch(name: str, table: str, theirs: str | None, ours: str | None) -> MismatchError:
    return MismatchError(
        f"tensor {name!r} is {theirs or 'missing'} in the model of table {table!r}, but "
        f"{ours or 'missing'} in this one; build the same model everywhere, or use another table=",
        table=table,
        tensor=name,
    )
