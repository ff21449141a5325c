"""A pytree, as the `Model` that `ModelTables` moves.

JAX's arrays must never change. So a transfer works on arrays of aps's own, which then become the
next pytree's, and the transfer after that takes others.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from aps.base.errors import MismatchError, UsageError
from aps.jax.memory import Pool
from aps.spec.layout import FLOATS, PARTS, Layout

FLOAT0 = jax.dtypes.float0  # of an integer's gradient
ROOT = "value"  # the name of a pytree that is one array


class TreeModel:
    """`params` is the latest pytree. Leaves that are not arrays of numbers stay as they are."""

    buffers: Sequence[str] = ()
    statistics: Sequence[str] = ()

    def __init__(self, params: Any) -> None:
        self.params, self.aliases = params, dict[str, str]()
        self.blank = False  # the next transfer overwrites every trained array without reading it
        arrays = _arrays(params)
        if not arrays:
            raise UsageError(f"params must be a pytree of arrays, and this {_a(params)} has none")
        self._kinds = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        self.trained = [name for name in arrays if self.dtype(name) in (*FLOATS, *PARTS)]
        self._pool, self._in_use = Pool(self._kinds), False
        self.tensors: dict[str, NDArray[Any]] = {}
        self.look_again()

    def offer(self, params: Any) -> None:
        """Take the loop's own pytree as the latest."""
        arrays = _arrays(params)
        for name in self._kinds | arrays:
            array = arrays.get(name)
            if array is None or (array.shape, array.dtype) != self._kinds.get(name):
                raise self._mismatch(name, array, "params")
        self.params = params

    def gradients(self, grads: Any) -> dict[str, NDArray[Any]]:
        """A leaf may be None, as for a frozen array."""
        gradients, trained = {}, set(self.trained)
        for name, array in _arrays(grads).items():
            if name not in self._kinds or array.shape != self._kinds[name][0]:
                raise self._mismatch(name, array, "grads")
            if name in trained:
                gradients[name] = _as_reals(np.asarray(array, self._kinds[name][1]))
        if not gradients:
            raise UsageError(f"grads must be a pytree like params, and this {_a(grads)} is empty")
        return gradients

    def look_again(self) -> bool:
        if self._in_use:
            return False
        self.tensors, self._in_use = self._pool.take(), True
        skipped = set(self.trained if self.blank else ())
        for name, array in _arrays(self.params).items():
            if name in skipped:
                continue
            if isinstance(array, jax.Array) and array.is_deleted():
                raise UsageError(
                    f"array {name!r} of ps.params has been donated; give the pytree that took its "
                    "place to after_step() first",
                    tensor=name,
                )
            self.tensors[name][...] = array
        return True

    def hand_out(self) -> None:
        """Make what the transfers have left the latest pytree."""

        def placed(path: Any, leaf: Any) -> Any:
            if (name := _name(path)) not in self.tensors:
                return leaf
            committed = isinstance(leaf, jax.Array) and leaf.committed
            return jax.device_put(self.tensors[name], leaf.sharding if committed else None)

        if self._in_use:
            self.params = jax.tree.map_with_path(placed, self.params)
        self.discard()

    def discard(self) -> None:
        self._in_use = self.blank = False

    def dtype(self, name: str) -> str:
        return str(self._kinds[name][1])

    def layout(self, names: Iterable[str]) -> Layout:
        arrays = {name: _as_reals(self.tensors[name]) for name in names}
        [dtype] = {array.dtype.name for array in arrays.values()}
        return Layout(dtype, tuple(arrays), tuple(array.shape for array in arrays.values()))

    def byte_layout(self, names: Iterable[str]) -> Layout:
        arrays = {name: self.tensors[name] for name in names}
        shapes = tuple((*array.shape, array.itemsize) for array in arrays.values())
        return Layout("uint8", tuple(arrays), shapes, tuple(map(self.dtype, arrays)))

    def array(self, tensor: NDArray[Any], *, as_bytes: bool) -> NDArray[Any]:
        return tensor[..., None].view(np.uint8) if as_bytes else _as_reals(tensor)

    def placeholder(self, name: str) -> NDArray[Any]:
        return np.empty(*self._kinds[name])

    def spare(self, names: Iterable[str]) -> None:
        return None

    def copies(self, names: Iterable[str]) -> Mapping[str, NDArray[Any]]:
        return {name: self.tensors[name].copy() for name in names}

    def spoilt(self, names: Iterable[str]) -> None:
        return None

    def _mismatch(self, name: str, array: Any, role: str) -> MismatchError:
        was = "{1} {0}".format(*self._kinds[name]) if name in self._kinds else "missing"
        now = "missing" if array is None else f"{array.dtype} {array.shape}"
        return MismatchError(
            f"array {name!r} was {was} at attach(), but is {now} in {role}; give a pytree like "
            "the one that was attached",
            tensor=name,
        )


def _name(path: Any) -> str:
    """As torch names its tensors, so that `{"layer": {"weight": …}}` has "layer.weight"."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or ROOT


def _arrays(tree: Any) -> dict[str, Any]:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = _name(path)
        if isinstance(leaf, jax.core.Tracer):
            raise UsageError(
                f"array {name!r} is being traced; call aps outside jax.jit and jax.grad",
                tensor=name,
            )
        if (
            isinstance(leaf, float | np.ndarray | np.generic)
            and getattr(leaf, "dtype", 0) != FLOAT0
        ):
            leaf = np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))
        elif not isinstance(leaf, jax.Array) or not isinstance(leaf.dtype, np.dtype):  # or a key
            continue
        elif not leaf.is_fully_addressable:
            raise UsageError(
                f"array {name!r} is spread over several processes; make each process a worker, "
                "with arrays on its own devices",
                tensor=name,
            )
        if name in arrays:
            raise UsageError(f"two arrays are named {name!r}; rename a key of one", tensor=name)
        if leaf.size:
            arrays[name] = leaf
    return arrays


def _as_reals(array: NDArray[Any]) -> NDArray[Any]:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def _a(tree: Any) -> str:
    return type(tree).__name__
