"""From any library's array to a `Tensor` over the same memory."""

import contextlib
import importlib
import sys
from typing import Any

import numpy as np

from aps.arrays import dlpack
from aps.arrays.gpu import CupySide, Exported, OnGpu, Side, TorchSide
from aps.arrays.host import Tensor, on_host
from aps.base.errors import UsageError
from aps.base.gpu_contexts import device_in_use, selected
from aps.spec.layout import numpy_dtype

Sides = dict[tuple[str, Any], Side]  # by library and device

REFUSALS = (ValueError, TypeError, BufferError, RuntimeError, ImportError)


def adopt(array: Any, what: str, sides: Sides) -> Tensor:
    """`sides` holds the streams made so far, and gains any that `array` needs."""
    try:
        return _adopt(array, sides)
    except REFUSALS as error:
        raise UsageError(f"{what} can't be used: {error}") from None


def follow(tensor: Exported, what: str) -> None:
    """Order the tensor's next copies after the work that its library has been given so far."""
    try:
        tensor.follow()
    except REFUSALS as error:
        raise UsageError(f"{what} can't be used: {error}") from None


def _adopt(array: Any, sides: Sides) -> Tensor:
    if isinstance(array, np.ndarray | np.generic):
        return _from_numpy(array)
    if isinstance(array, Tensor):  # an adapter's own kind
        return array
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _from_torch(torch, array.detach(), sides)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        side = _cupy_side(cupy, array, sides)
        return OnGpu(array, numpy_dtype(array.dtype.name), side, array.flags.c_contiguous)
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"it is a {type(array).__name__}; pass an array, or a dict of arrays")
    return _from_dlpack(array, sides)


def _from_numpy(array: Any) -> Tensor:
    if array.dtype != numpy_dtype(array.dtype.name):
        raise TypeError(f"its bytes are in another order; use .astype('{array.dtype.name}')")
    tensor = on_host(np.asarray(array))
    tensor.writable &= isinstance(array, np.ndarray)  # a scalar was copied
    return tensor


def _from_torch(torch: Any, array: Any, sides: Sides) -> Tensor:
    dtype = numpy_dtype(str(array.dtype).removeprefix("torch."))
    if array.is_cuda:
        if (key := ("torch", array.device)) not in sides:
            sides[key] = TorchSide(torch, array.device)
        return OnGpu(array, dtype, sides[key], array.is_contiguous())
    if array.dtype == torch.bfloat16:
        array = array.view(torch.int16)
    return on_host(array.numpy().view(dtype))


def _from_dlpack(source: Any, sides: Sides) -> Tensor:
    with _on_a_known_gpu(sides):
        kind, index = source.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        export = dlpack.Export(source)
        tensor = _from_numpy(np.from_dlpack(export))
    else:
        cupy = _import_cupy()
        # DLPack names no device for managed memory. CuPy finds it from the pointer.
        with selected(cupy, index if kind == dlpack.CUDA else device_in_use(cupy)):
            stream = cupy.cuda.get_current_stream().ptr or dlpack.LEGACY_STREAM
            array = cupy.from_dlpack((export := dlpack.Export(source, stream)).capsule)
        tensor = Exported(source, array, _cupy_side(cupy, array, sides))
        tensor.follow()
    tensor.writable &= export.writable
    tensor.copied = export.copied
    return tensor


def _on_a_known_gpu(sides: Sides) -> contextlib.AbstractContextManager[None]:
    """A library may ask CUDA where its array is, and aps's own thread may have no GPU yet."""
    side = next((side for side in list(sides.values()) if isinstance(side, CupySide)), None)
    return side.selected() if side else contextlib.nullcontext()


def _import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        reason = str(error).strip().splitlines()[0]
        raise ImportError(
            f"it is on a GPU, and CuPy can't be imported to reach it ({reason}); "
            "install aps with its cuda12 or cuda13 extra, or pass a torch tensor"
        ) from None


def _cupy_side(cupy: Any, array: Any, sides: Sides) -> CupySide:
    if (key := ("cupy", array.device.id)) not in sides:
        sides[key] = CupySide(cupy, array.device.id)
    side = sides[key]
    assert isinstance(side, CupySide)
    return side
