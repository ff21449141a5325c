"""What the store asks of a device. Calls take effect in the order made, and none waits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from aps.kernels.codec import Codec
from aps.kernels.noise import Noise
from aps.kernels.source import Variant

Array = Any  # in the device's memory
Rows = NDArray[np.int64]
Kernel = Callable[..., None]
SPARE_SLOTS = 48  # kept for reuse; the rest are freed after a burst


class Slot:
    """Host memory for one block on its way to or from the device."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.bytes = memory.data
        self.length = self.form = 0  # as the block's header gives them
        self.echo: memoryview | None = None  # a place where `update` may write the new values too
        self.echoed = False  # it has
        self._memory = memory
        self._views: dict[np.dtype[Any], NDArray[Any]] = {}

    def landing(self, length: int, form: int) -> list[memoryview]:
        self.length, self.form = length, form
        return [self.bytes[:length]]

    def array(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        if dtype not in self._views:
            self._views[dtype] = self._memory.view(dtype)
        return self._views[dtype]


class Launch(NamedTuple):
    """One kernel over elements `start` to `stop` of a shard, or of each of some rows."""

    kernel: Kernel
    start: int
    stop: int
    state: Sequence[Array]
    scalars: Sequence[float]  # step, staleness, then the hyperparameters


class Backend(ABC):
    """One device's memory and kernels.

    A server opens one, and its store does all its arithmetic through it. Each variant is compiled
    once, and kept. A slot from `take` is the caller's until `give`, or until a call takes it back.
    """

    name: str
    capacity: int  # bytes
    busy = False  # too far behind to be given another block

    def __init__(self) -> None:
        self._spare: list[Slot] = []
        self._kernels: dict[Variant, Kernel] = {}
        self._codecs: dict[str, Codec] = {}
        self._noises: dict[np.dtype[Any], Noise] = {}

    def kernel(self, variant: Variant) -> Kernel:
        """The first call for a variant compiles it: make that one off the loop."""
        if variant not in self._kernels:
            if variant.by_row:
                self.noise(variant.dtype)
            # In some releases of Python 3.11, `ast.parse` fails if two threads are in it at once.
            # numba parses too, so its lock is the one to share.
            with global_compiler_lock:
                self._kernels[variant] = self._compile(variant)
        return self._kernels[variant]

    def codec(self, dtype: str) -> Codec:
        """Compiles on first use too."""
        if dtype not in self._codecs:
            self._codecs[dtype] = Codec(dtype)
        return self._codecs[dtype]

    def noise(self, dtype: np.dtype[Any]) -> Noise:
        """It is compiled along with any kernel for rows."""
        if dtype not in self._noises:
            self._noises[dtype] = Noise(dtype)
        return self._noises[dtype]

    def has(self, dtypes: set[str], variants: set[Variant]) -> bool:
        """Are all of these compiled?"""
        return dtypes <= self._codecs.keys() and variants <= self._kernels.keys()

    def take(self) -> Slot:
        # Last in, first out: the slot just used is the one still in cache.
        return self._spare.pop() if self._spare else self._new_slot()

    def give(self, slot: Slot) -> None:
        if len(self._spare) < SPARE_SLOTS:
            self._spare.append(slot)

    @abstractmethod
    def zeros(self, size: int, dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def assign(self, values: Array, start: int, stop: int, slot: Slot) -> None:
        """Copy the block in `slot` to `values[start:stop]`, and take the slot back."""

    @abstractmethod
    def update(
        self, values: Array, start: int, stop: int, slot: Slot, launches: Sequence[Launch]
    ) -> None:
        """Apply the gradient for `values[start:stop]` in `slot`, and take the slot back."""

    @abstractmethod
    def apply(self, values: Array, start: int, grad: Array, launches: Sequence[Launch]) -> None:
        """Apply a gradient for `values[start:]` that is already on the device."""

    @abstractmethod
    def copy(self, values: Array, start: int, stop: int) -> Array: ...

    @abstractmethod
    def fetch(
        self, values: Array, start: int, stop: int, deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        """Call `deliver`, now or later, with `values[start:stop]` as they are now.

        Deliveries keep their order. The array is only lent, for the length of the call.
        """

    @abstractmethod
    def update_rows(
        self, values: Array, rows: Rows, steps: NDArray[np.uint32], slot: Slot, launch: Launch
    ) -> None:
        """`update` for distinct rows, each with a step count of its own."""

    @abstractmethod
    def fetch_rows(
        self, values: Array, rows: Rows, width: int, deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        """`fetch` for at most a block of rows, which are delivered end to end."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _compile(self, variant: Variant) -> Kernel: ...

    @abstractmethod
    def _new_slot(self) -> Slot: ...
