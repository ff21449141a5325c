"""One tensor on a GPU, copied block by block on a stream that follows the caller's.

`Side.mark` makes that stream wait for all that the caller's has been given so far. Each copy has
finished when it returns, so what was pulled is there for work on any stream.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.arrays.host import Tensor
from aps.layout import INTEGERS


class Side(ABC):
    """aps's own stream on one device, in one library's terms."""

    stream: Any

    @abstractmethod
    def mark(self) -> None:
        """Call on the caller's thread, since the current stream belongs to the thread."""

    @abstractmethod
    def copy_out(self, part: Any, stage: NDArray[Any]) -> None: ...

    @abstractmethod
    def copy_in(self, part: Any, stage: NDArray[Any]) -> None: ...

    @abstractmethod
    def finite(self, array: Any) -> bool: ...


class CupySide(Side):
    def __init__(self, cupy: Any, device: Any) -> None:
        self._cupy, self._device = cupy, device
        with device:
            self.stream = cupy.cuda.Stream(non_blocking=True)

    def mark(self) -> None:
        with self._device:
            self.stream.wait_event(self._cupy.cuda.get_current_stream().record())

    def copy_out(self, part: Any, stage: NDArray[Any]) -> None:
        with self._device, self.stream:
            stage[...] = part.get()

    def copy_in(self, part: Any, stage: NDArray[Any]) -> None:
        with self._device, self.stream:
            part[...] = self._cupy.asarray(stage)
            self.stream.synchronize()

    def finite(self, array: Any) -> bool:
        with self._device, self.stream:
            return bool(self._cupy.isfinite(array).all().get())


class TorchSide(Side):
    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device
        self.stream = torch.cuda.Stream(device)

    def mark(self) -> None:
        self.stream.wait_stream(self._torch.cuda.current_stream(self._device))

    def copy_out(self, part: Any, stage: NDArray[Any]) -> None:
        with self._torch.cuda.stream(self.stream):
            self._tensor(stage, part).copy_(part)

    def copy_in(self, part: Any, stage: NDArray[Any]) -> None:
        with self._torch.cuda.stream(self.stream):
            part.copy_(self._tensor(stage, part))

    def finite(self, array: Any) -> bool:
        with self._torch.cuda.stream(self.stream):
            return bool(self._torch.isfinite(array).all())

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
