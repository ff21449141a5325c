"""One tensor on a GPU, copied block by block on a stream that follows the caller's.

`Side.mark` makes that stream wait for all that the caller's has been given so far. Each copy has
finished when it returns, so what was pulled is there for work on any stream.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.arrays import dlpack
from aps.arrays.host import Tensor
from aps.base import gpu_contexts as contexts
from aps.spec.layout import INTEGERS, numpy_dtype


class Side(ABC):
    """aps's own stream on one device, in one library's terms. Any thread may call it."""

    @abstractmethod
    def mark(self) -> None:
        """Call on the caller's thread, since the current stream belongs to the thread."""

    @abstractmethod
    def settle(self) -> None:
        """Block until the marked work is done."""

    @abstractmethod
    def copy_out(self, part: Any, stage: NDArray[Any]) -> None: ...

    @abstractmethod
    def copy_in(self, part: Any, stage: NDArray[Any]) -> None: ...

    @abstractmethod
    def finite(self, array: Any) -> bool: ...


class CupySide(Side):
    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self._index = cupy, index
        with self.selected():
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def selected(self) -> AbstractContextManager[None]:
        return contexts.selected(self._cupy, self._index)

    def mark(self) -> None:
        with self.selected():
            self._stream.wait_event(self._cupy.cuda.get_current_stream().record())

    def follow(self, source: Any) -> None:
        """`mark` for another library's stream, which only DLPack can reach."""
        with self.selected():
            dlpack.Export(source, self._stream.ptr)

    def settle(self) -> None:
        with self.selected():
            self._stream.synchronize()

    def copy_out(self, part: Any, stage: NDArray[Any]) -> None:
        with self.selected(), self._stream:
            stage[...] = part.get()

    def copy_in(self, part: Any, stage: NDArray[Any]) -> None:
        with self.selected(), self._stream:
            part[...] = self._cupy.asarray(stage)
            self._stream.synchronize()

    def finite(self, array: Any) -> bool:
        with self.selected(), self._stream:
            return bool(self._cupy.isfinite(array).all().get())


class TorchSide(Side):
    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device
        self._stream = torch.cuda.Stream(device)

    def mark(self) -> None:
        self._stream.wait_stream(self._torch.cuda.current_stream(self._device))

    def settle(self) -> None:
        self._stream.synchronize()

    def copy_out(self, part: Any, stage: NDArray[Any]) -> None:
        with self._on_stream():
            self._tensor(stage, part).copy_(part)

    def copy_in(self, part: Any, stage: NDArray[Any]) -> None:
        with self._on_stream():
            part.copy_(self._tensor(stage, part))
            self._stream.synchronize()  # for the kernel that fills a part with strides

    def finite(self, array: Any) -> bool:
        with self._on_stream():
            return bool(self._torch.isfinite(array).all())

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        # Leaving `stream` alone would select the thread's previous GPU, and open a context there.
        # Leaving `device` opens none.
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            yield

    def _tensor(self, stage: NDArray[Any], like: Any) -> Any:
        # By way of integers, since torch doesn't know NumPy's bfloat16.
        return self._torch.from_numpy(stage.view(f"i{stage.itemsize}")).view(like.dtype)


class OnGpu(Tensor):
    def __init__(self, array: Any, dtype: np.dtype[Any], side: Side, contiguous: bool) -> None:
        super().__init__(array, dtype)
        self._side = side
        if contiguous:  # any range is then one copy
            self._array = array.reshape(-1)

    def finite(self) -> bool:
        return self.dtype.name in INTEGERS or self._side.finite(self._array)

    def _copy_out(self, part: Any, stage: NDArray[Any]) -> None:
        self._side.copy_out(part, stage)

    def _copy_in(self, part: Any, stage: NDArray[Any]) -> None:
        self._side.copy_in(part, stage)


class Exported(OnGpu):
    """`source`, another library's array, seen through DLPack as CuPy's `array`."""

    _side: CupySide

    def __init__(self, source: Any, array: Any, side: CupySide) -> None:
        super().__init__(array, numpy_dtype(array.dtype.name), side, array.flags.c_contiguous)
        self._source = source

    def follow(self) -> None:
        self._side.follow(self._source)
