"""From any library's array to a `Tensor` over the same memory."""

import importlib
import sys
from typing import Any

import numpy as np

from aps.arrays.gpu import CupySide, OnGpu, Side, TorchSide
from aps.arrays.host import Tensor, on_host
from aps.errors import UsageError
from aps.layout import numpy_dtype

DLPACK_CUDA = 2

Sides = dict[tuple[str, Any], Side]  # by library and device


def adopt(array: Any, what: str, sides: Sides) -> Tensor:
    """`sides` holds the streams made so far, and gains any that `array` needs."""
    try:
        return _adopt(array, sides)
    except (ValueError, TypeError, BufferError, RuntimeError, ImportError) as error:
        raise UsageError(f"{what} can't be used: {error}") from None


def _adopt(array: Any, sides: Sides) -> Tensor:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _from_torch(torch, array.detach(), sides)
    if not isinstance(array, np.ndarray | np.generic):
        if not hasattr(array, "__dlpack_device__"):
            raise TypeError(f"it is a {type(array).__name__}; pass an array, or a dict of arrays")
        if array.__dlpack_device__()[0] == DLPACK_CUDA:
            return _from_cuda(importlib.import_module("cupy"), array, sides)
        array = np.from_dlpack(array)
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


def _from_cuda(cupy: Any, array: Any, sides: Sides) -> Tensor:
    array = array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
    if (key := ("cupy", array.device.id)) not in sides:
        sides[key] = CupySide(cupy, array.device)
    return OnGpu(array, numpy_dtype(array.dtype.name), sides[key], array.flags.c_contiguous)
