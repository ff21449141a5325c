"""Shards in main memory. A block's kernel is short enough to run inline, on the loop."""

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from aps.base import machine
from aps.base.limits import LARGEST_BLOCK
from aps.kernels.base import Array, Backend, Kernel, Launch, Rows, Slot
from aps.kernels.jit import compiled, inlined, prefetch, vector
from aps.kernels.source import Variant, formula_source

CACHE_LINE = 64
AHEAD = 8  # rows, that a kernel asks memory for before it needs them
AHEAD_BYTES = 512  # of each. The processor follows a longer row by itself.


class CpuBackend(Backend):
    """The back end for main memory. A call is done when it returns, so it is never `busy`."""

    name = "cpu"

    def __init__(self) -> None:
        super().__init__()
        self.capacity = machine.memory()

    def zeros(self, size: int, dtype: np.dtype[Any]) -> Array:
        # Aligned, so that no vector straddles two cache lines.
        memory = np.zeros(size * dtype.itemsize + CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % CACHE_LINE :][: size * dtype.itemsize].view(dtype)

    def assign(self, values: Array, start: int, stop: int, slot: Slot) -> None:
        values[start:stop] = slot.array(values.dtype)[: stop - start]
        self.give(slot)

    def update(
        self, values: Array, start: int, stop: int, slot: Slot, launches: Sequence[Launch]
    ) -> None:
        grad, echo = slot.array(values.dtype), slot.echo
        # The kernel has each new value in a register, so a pull's copy then costs no second pass.
        # That needs the wire to carry the shard's own dtype, and every element to be updated.
        size = stop - start
        if echo and len(echo) // grad.itemsize == size == sum(r.stop - r.start for r in launches):
            self.apply(values, start, grad, launches, np.frombuffer(echo, values.dtype))
            slot.echoed = True
        else:
            self.apply(values, start, grad, launches)
        self.give(slot)

    def apply(
        self, values: Array, start: int, grad: Array, launches: Sequence[Launch], echo: Array = None
    ) -> None:
        echoing = echo is not None
        for kernel, first, last, state, scalars in launches:
            out = echo if echoing else grad
            kernel(values, grad, out, echoing, first, last, first - start, *state, *scalars)

    def copy(self, values: Array, start: int, stop: int) -> Array:
        return values[start:stop].copy()

    def fetch(
        self, values: Array, start: int, stop: int, deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        deliver(values[start:stop])

    def update_rows(
        self, values: Array, rows: Rows, steps: NDArray[np.uint32], slot: Slot, launch: Launch
    ) -> None:
        kernel, _, width, state, scalars = launch
        kernel(values, slot.array(values.dtype), rows, steps, width, *state, *scalars)
        self.give(slot)

    def fetch_rows(
        self, values: Array, rows: Rows, width: int, deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        slot = self.take()
        found = slot.array(values.dtype)[: rows.size * width]
        values.reshape(-1, width).take(rows, axis=0, out=found.reshape(-1, width), mode="clip")
        deliver(found)
        self.give(slot)

    def close(self) -> None:
        self._spare.clear()

    def _new_slot(self) -> Slot:
        return Slot(self.zeros(LARGEST_BLOCK, np.dtype(np.uint8)))

    def _compile(self, variant: Variant) -> Kernel:
        names: dict[str, Any] = variant.names() | {"__name__": __name__, "_index": np.uint64}
        loop = _row_source if variant.by_row else _loop_source
        source = formula_source(variant) + loop(variant)
        # numba files its cache by function name, beside the rule's own module.
        digest = hashlib.sha256(repr((source, names)).encode()).hexdigest()[:16]
        exec(compile(source, inspect.getfile(variant.formula), "exec"), names)
        for name in ("_formula", "_kernel"):
            names[name].__qualname__ += f"_{digest}"
        names.update(_formula=inlined(names["_formula"]), _prefetch=prefetch)
        array = vector(variant.dtype)
        if variant.by_row:
            types = [array, array, vector(np.int64), vector(np.uint32), numba.int64]
        else:
            types = [array] * 3 + [numba.boolean] + [numba.int64] * 3
        types += [array] * len(variant.live) + [numba.float64] * (2 + len(variant.hyper))
        try:
            kernel: Kernel = compiled(names["_kernel"], *types)
        except numba.core.errors.NumbaError as error:
            raise variant.failure(_first_complaint(error)) from error
        return kernel


def _loop_source(variant: Variant) -> str:
    """The loop that applies `_formula` to a range."""
    arrays, (arguments, call, outputs) = ["_values", *variant.live], _element(variant, "_i", "_i")
    # Slicing first leaves indices that can't be negative, which lets the loop vectorise.
    slices = "; ".join(f"{name} = {name}[_start:_stop]" for name in arrays)
    return (
        f"def _kernel(_values, _grad, _echo, _echoing, _start, _stop, _skip, {arguments}):\n"
        f"    {slices}; _grad = _grad[_skip:]; _echo = _echo[_skip:]\n"
        f"    for _i in range(_stop - _start):\n"
        f"        _new = {call}\n"
        f"        {outputs} = _new\n"
        f"        if _echoing:\n"
        f"            _echo[_i] = _new{'[0]' * bool(variant.state)}\n"
    )


def _row_source(variant: Variant) -> str:
    """The same for rows. Here it is unsigned indices that can't be negative."""
    arguments, call, outputs = _element(variant, "_ours + _i", "_theirs + _i")
    reach, line = (size // variant.dtype.itemsize for size in (AHEAD_BYTES, CACHE_LINE))
    hints = "; ".join(f"_prefetch({name}, _soon + _j)" for name in ("_values", *variant.live))
    return (
        f"def _kernel(_values, _grad, _rows, _steps, _width, {arguments}):\n"
        f"    for _row in range(_rows.size):\n"
        f"        _soon = _rows[min(_row + {AHEAD}, _rows.size - 1)] * _width\n"
        f"        for _j in range(0, min(_width, {reach}), {line}):\n"
        f"            {hints}\n"
        f"        _ours, _theirs = _index(_rows[_row] * _width), _index(_row * _width)\n"
        f"        step = 1.0 * _steps[_row]\n"
        f"        for _i in range(_index(_width)):\n"
        f"            {outputs} = {call}\n"
    )


def _element(variant: Variant, ours: str, theirs: str) -> tuple[str, str, str]:
    """A kernel's last arguments, its call for one element, and where the results go.

    State that isn't live reads as zero, and is dropped.
    """
    arrays = ["_values", *variant.live]
    inputs = [f"{name}[{ours}]" if name in arrays else "_real(0)" for name in variant.state]
    outputs = [f"{name}[{ours}]" if name in arrays else "_" for name in ("_values", *variant.state)]
    arguments = ", ".join([*variant.live, "step", "staleness", *variant.hyper])
    call = ", ".join([f"_values[{ours}]", f"_grad[{theirs}]", *inputs, *variant.scalars])
    return arguments, f"_formula({call})", ", ".join(outputs)


def _first_complaint(error: Exception) -> str:
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
    return next((line for line in lines if line and not line.startswith("Failed in")), "")
