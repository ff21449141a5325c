"""A strict stand-in for the parts of CuPy that aps uses.

Nothing given to a stream happens until somebody waits for it, and then only what that wait is
entitled to. Fresh device memory holds NaN. So a missing wait, or a buffer that is reused too
soon, gives wrong values. Kernels are the real generated source, built by the C++ compiler.
"""

import asyncio
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
import threading
import types
from collections import deque
from pathlib import Path

import numpy as np
import pytest

SHIM = """
#include <algorithm>
#include <cmath>
#include <tuple>
#define __device__
#define __global__
namespace STD = std;
using std::max, std::min, std::isnan, std::sqrt, std::pow, std::fabs, std::signbit;
struct { int x; } blockIdx, threadIdx, blockDim;
"""
C_TYPES = {"int": ctypes.c_int32, "double": ctypes.c_double}


class Gpu:
    def __init__(self):
        self.lock = threading.RLock()
        self.running = threading.Event()  # clear it, and the device makes no progress
        self.running.set()
        self.fault = None  # what waiting for an event raises
        self.pinned = []
        self._current = threading.local()
        self._default = Stream(self)

    @property
    def streams(self):
        return vars(self._current).setdefault("stack", [self._default])

    def enqueue(self, work):
        self.streams[-1].enqueue(work)

    def pinned_at(self, address, count):
        for memory in self.pinned:
            if 0 <= (offset := address - memory.ctypes.data) <= memory.size - count:
                return memory[offset : offset + count]
        raise AssertionError("an asynchronous copy was given memory that isn't pinned")

    def empty(self, size, dtype):
        return Array(self, np.full(size * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype))

    def zeros(self, size, dtype):
        array = self.empty(size, dtype)
        self.enqueue(lambda: array.memory.fill(0))
        return array

    def asarray(self, host):
        array, copy = Array(self, np.full_like(host, np.nan)), host.copy()
        self.enqueue(lambda: np.copyto(array.memory, copy))
        return array

    def isfinite(self, source):
        array = Array(self, np.zeros(source.shape, bool))
        self.enqueue(lambda: np.isfinite(source.memory, out=array.memory))
        return array

    def alloc_pinned_memory(self, size):
        self.pinned.append(np.full(size, 0xFF, np.uint8))
        return self.pinned[-1]

    def module(self):
        runtime = types.SimpleNamespace(getDeviceCount=lambda: 1)
        cuda = types.SimpleNamespace(
            Device=Device,
            Stream=lambda non_blocking: Stream(self),
            Event=lambda **flags: Event(self),
            get_current_stream=lambda: self.streams[-1],
            alloc_pinned_memory=self.alloc_pinned_memory,
            runtime=runtime,
        )
        names = {name: getattr(self, name) for name in ("empty", "zeros", "asarray", "isfinite")}
        kernel = functools.partial(RawKernel, self)
        return types.SimpleNamespace(cuda=cuda, ndarray=Array, RawKernel=kernel, **names)


class Device:
    mem_info = (2**34, 2**34)

    def __init__(self, id=0):
        self.id = id

    def use(self):
        pass

    __enter__ = use

    def __exit__(self, *exception):
        pass


class Stream:
    def __init__(self, gpu):
        self._gpu, self._work = gpu, deque()
        self._given = self._done = 0

    def enqueue(self, work):
        with self._gpu.lock:
            self._work.append(work)
            self._given += 1

    def run_to(self, mark):
        with self._gpu.lock:
            while self._done < mark:
                self._done += 1
                self._work.popleft()()

    def record(self, event=None):
        event = event or Event(self._gpu)
        event.reach = functools.partial(self.run_to, self._given)
        return event

    def wait_event(self, event):
        self.enqueue(event.reach)

    def synchronize(self):
        self.run_to(self._given)

    def __enter__(self):
        self._gpu.streams.append(self)

    def __exit__(self, *exception):
        self._gpu.streams.pop()


class Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def synchronize(self):
        assert asyncio._get_running_loop() is None, "the loop waited for the device"
        self._gpu.running.wait()
        if self._gpu.fault:
            raise self._gpu.fault
        self.reach()


class Array:
    device = Device()

    def __init__(self, gpu, memory):
        self._gpu, self.memory = gpu, memory
        self.dtype, self.shape = memory.dtype, memory.shape
        self.nbytes, self.flags = memory.nbytes, memory.flags

    def __dlpack_device__(self):
        return 2, 0

    def __getitem__(self, index):
        return Array(self._gpu, self.memory[index])

    def __setitem__(self, index, source):
        self._gpu.enqueue(lambda: self.memory.__setitem__(index, source.memory))

    def view(self, dtype):
        return Array(self._gpu, self.memory.view(dtype))

    def reshape(self, shape):
        return Array(self._gpu, self.memory.reshape(shape))

    def all(self):
        result = Array(self._gpu, np.zeros((), bool))
        self._gpu.enqueue(lambda: self.memory.all(out=result.memory))
        return result

    def get(self):
        self._gpu.streams[-1].synchronize()
        return self.memory.copy()

    @property
    def data(self):
        return Pointer(self._gpu, self.memory.view(np.uint8))


class Pointer:
    def __init__(self, gpu, memory):
        self._gpu, self.memory = gpu, memory

    def copy_from_host_async(self, address, count, stream):
        self._copy(self.memory[:count], self._gpu.pinned_at(address, count), stream)

    def copy_to_host_async(self, address, count, stream):
        self._copy(self._gpu.pinned_at(address, count), self.memory[:count], stream)

    def copy_from_device_async(self, source, count, stream):
        self._copy(self.memory[:count], source.memory[:count], stream)

    def _copy(self, to, source, stream):
        assert to.size == source.size
        stream.enqueue(lambda: np.copyto(to, source))


class RawKernel:
    def __init__(self, gpu, source, name, options):
        self._gpu, self._source, self._name = gpu, source, name
        self._parameters = re.search(rf"void {name}\((.*)\)", source)[1]

    def compile(self):
        self._launch = _build(self._source, self._name, self._parameters)

    def __call__(self, grid, block, arguments):
        values = []
        for declared, argument in zip(self._parameters.split(", "), arguments, strict=True):
            kind = declared.rsplit(" ", 1)[0]
            if kind.endswith("*"):
                assert argument.flags.c_contiguous, "a raw kernel ignores strides"
                values.append(ctypes.c_void_p(argument.memory.ctypes.data))
            else:
                assert argument.dtype == C_TYPES[kind], "a raw kernel doesn't convert scalars"
                values.append(C_TYPES[kind](argument))
        self._gpu.enqueue(lambda keep=arguments: self._launch(*grid, *block, *values))


@functools.cache
def _build(source, name, parameters):
    arguments = ", ".join(each.rsplit(" ", 1)[1] for each in parameters.split(", "))
    launch = f"""
    extern "C" void launch(int _blocks, int _threads, {parameters}) {{
      blockDim.x = _threads;
      for (blockIdx.x = 0; blockIdx.x < _blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < _threads; threadIdx.x++) {name}({arguments});
    }}"""
    text = SHIM + re.sub(r"#include .cupy/.*", "", source) + launch
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["c++", "-xc++", "-std=c++17", "-O1", "-shared", "-fPIC", "-", "-o", library]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(library)).launch


def install(monkeypatch):
    """Put the double under aps's GPU server."""
    pytest.importorskip("cupy", reason="CuPy, which transpiles the rules, is for Linux only")
    if not shutil.which("c++"):
        pytest.skip("the GPU's test double needs a C++ compiler; install g++")
    gpu = Gpu()
    monkeypatch.setattr("aps.kernels.cuda.cupy", gpu.module())
    return gpu
