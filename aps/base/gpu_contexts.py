"""Selecting a GPU for CuPy without opening a context on any other.

Every new thread has GPU 0 as its current device. Since CUDA 12, selecting a device opens its
context, which takes hundreds of MiB, or fails if another process has that GPU in exclusive mode.
Leaving `with cupy.cuda.Device(n)` selects the previous device, so aps never uses that form.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def selected(cupy: Any, index: int) -> Iterator[None]:
    """Make a GPU current. Afterwards go back to the previous one, if this process uses it."""
    runtime = cupy.cuda.runtime
    previous = runtime.getDevice()
    runtime.setDevice(index)
    try:
        yield
    finally:
        if previous != index and _has_context(previous):
            runtime.setDevice(previous)


def device_in_use(cupy: Any) -> int:
    """A GPU on which this process has a context: the current one, if that will do."""
    runtime = cupy.cuda.runtime
    current: int = runtime.getDevice()
    return next(filter(_has_context, [current, *range(runtime.getDeviceCount())]), current)


def _has_context(index: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    ask = _driver().cuDevicePrimaryCtxGetState  # which CuPy doesn't wrap
    if status := ask(index, ctypes.byref(flags), ctypes.byref(active)):
        raise RuntimeError(
            f"the CUDA driver gave error {status} for the state of GPU {index}; check nvidia-smi"
        )
    return bool(active.value)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
