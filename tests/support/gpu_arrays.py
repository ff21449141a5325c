"""A user's arrays on one GPU, made by the same calls on the test double and on a real one."""

import contextlib
import sys

import numpy as np
import pytest
import torch

from tests.support import fake_cuda
from tests.support.fake_cuda import cupy_face, torch_face

CYCLES = 500_000_000  # a few tenths of a second
SPIN = f"""
extern "C" __global__ void update() {{
  for (long long start = clock64(); clock64() - start < {CYCLES};) {{}}
}}
"""
MACHINES = ["double", pytest.param("real", marks=pytest.mark.gpu)]


def on_double(library, monkeypatch):
    """`library` is "cupy", "managed" or "torch". Returns the GPUs, and arrays on cuda:1."""
    gpus = fake_cuda.machine(monkeypatch)
    if library == "torch":
        return gpus, TorchArrays(1, torch_face.Torch(gpus, monkeypatch).empty, lambda: None)
    monkeypatch.setitem(sys.modules, "cupy", cupy := cupy_face.module(gpus))
    return gpus, CupyArrays(cupy, 1, lambda: None, managed=library == "managed")


def on_real(library):
    """Arrays on the last GPU."""
    import cupy

    index = cupy.cuda.runtime.getDeviceCount() - 1
    if library != "torch":
        spin = cupy.RawKernel(SPIN, "update")
        return CupyArrays(cupy, index, lambda: spin((1,), (1,), ()), managed=library == "managed")
    if not torch.backends.cuda.is_built():
        pytest.skip("this build of torch has no CUDA")

    def empty(shape, dtype, index):
        return torch.empty(shape, dtype=dtype, device=f"cuda:{index}")

    return TorchArrays(index, empty, lambda: torch.cuda._sleep(CYCLES))


@contextlib.contextmanager
def arrays_of(machine, library, monkeypatch):
    """With their GPU selected, and a stream of the user's own current."""
    arrays = on_real(library) if machine == "real" else on_double(library, monkeypatch)[1]
    with arrays.selected(), arrays.stream():
        yield arrays


class CupyArrays:
    def __init__(self, cupy, index, stall, managed):
        self.cupy, self.index, self._stall, self._managed = cupy, index, stall, managed
        self._sources = []  # of writes that may not have happened yet

    def select(self, index):
        self.cupy.cuda.Device(index).use()

    def selected(self):
        return self.cupy.cuda.Device(self.index)

    def current(self):
        return self.cupy.cuda.runtime.getDevice()

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def array(self, values):
        """The values are there when it returns."""
        cuda = self.cupy.cuda
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.stream())
            if self._managed:
                stack.enter_context(cuda.using_allocator(cuda.malloc_managed))
            array = self.cupy.asarray(np.ascontiguousarray(values))
            stream.synchronize()
        return array

    def write_late(self, array, values):
        """On the current stream, behind work that takes a long time."""
        self._sources.append(self.array(values))
        self._stall()
        array[...] = self._sources[-1]

    def read(self, array):
        """After the current stream's work."""
        return array.get()

    def peek(self, array):
        """On a stream that waits for no other."""
        with self.stream():
            return self.read(array)


class TorchArrays:
    def __init__(self, index, empty, stall):
        self.index, self._empty, self._stall = index, empty, stall
        self._sources = []

    def select(self, index):
        torch.cuda.set_device(index)

    def selected(self):
        return torch.cuda.device(self.index)

    def current(self):
        return torch.cuda.current_device()

    def stream(self):
        return torch.cuda.stream(torch.cuda.Stream(self.index))

    def array(self, values, dtype=None):
        host = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
        with self.stream():
            return self._empty(host.shape, host.dtype, self.index).copy_(host)

    def write_late(self, array, values):
        self._sources.append(self.array(values, array.dtype))
        self._stall()
        array.copy_(self._sources[-1])

    def read(self, array):
        return torch.empty(array.shape, dtype=array.dtype).copy_(array).float().numpy()

    def peek(self, array):
        with self.stream():
            return self.read(array)
