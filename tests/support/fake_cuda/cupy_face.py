"""The parts of CuPy that aps and its tests use."""

import contextlib
import functools
import types

import numpy as np

from tests.support.fake_cuda import runtime
from tests.support.fake_cuda.kernels import RawKernel

DLPACK_CUDA, DLPACK_MANAGED = 2, 13
MANAGED = object()  # the allocator


def module(gpus):
    cupy = _Functions(gpus)
    calls = types.SimpleNamespace(
        getDeviceCount=lambda: runtime.DEVICES,
        getDevice=lambda: gpus.thread.device,
        setDevice=gpus.set_device,
        CUDARuntimeError=runtime.CudaError,
    )
    cuda = types.SimpleNamespace(
        Device=functools.partial(Device, gpus),
        Stream=lambda non_blocking: Stream(gpus, gpus.call()),
        Event=lambda **flags: runtime.Event(gpus),
        get_current_stream=functools.partial(_current_stream, gpus),
        alloc_pinned_memory=gpus.alloc_pinned,
        using_allocator=cupy.using_allocator,
        malloc_managed=MANAGED,
        runtime=calls,
    )
    names = ("empty", "zeros", "asarray", "isfinite", "from_dlpack")
    return types.SimpleNamespace(
        cuda=cuda,
        ndarray=Array,
        RawKernel=functools.partial(RawKernel, gpus),
        **{name: getattr(cupy, name) for name in names},
    )


def _current_stream(gpus):
    return gpus.current_stream("cupy", gpus.thread.device)


def _launch(gpus, kernel, *arrays):
    if any(array.device.id != gpus.thread.device for array in arrays):
        raise ValueError("the device where the array resides is not the current device")
    _current_stream(gpus).launch(kernel)


class _Functions:
    def __init__(self, gpus):
        self._gpus, self._managed = gpus, False
        self._exported = {}  # by address, shape and strides

    @contextlib.contextmanager
    def using_allocator(self, allocator):
        self._managed = allocator is MANAGED
        try:
            yield
        finally:
            self._managed = False

    def empty(self, shape, dtype):
        device = Device(self._gpus, self._gpus.call())
        return Array(self, self._gpus, runtime.fresh(shape, dtype), device, self._managed)

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        _launch(self._gpus, lambda: array.memory.fill(0))
        return array

    def asarray(self, host):
        array, copy = self.empty(host.shape, host.dtype), host.copy()
        _launch(self._gpus, lambda: np.copyto(array.memory, copy))
        return array

    def isfinite(self, source):
        array = self.empty(source.shape, bool)
        _launch(self._gpus, lambda: np.isfinite(source.memory, out=array.memory), source)
        return array

    def to_capsule(self, array, max_version):
        self._exported[array.memory.ctypes.data, array.shape, array.memory.strides] = array
        return array.memory.__dlpack__(max_version=max_version)

    def from_dlpack(self, source):
        """Takes a capsule too. Like CuPy's, it ignores the read-only flag."""
        capsule = source
        if hasattr(source, "__dlpack_device__"):
            with Device(self._gpus, source.__dlpack_device__()[1]):
                stream = _current_stream(self._gpus).ptr or runtime.LEGACY_STREAM
                try:
                    capsule = source.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
                except TypeError:
                    capsule = source.__dlpack__(stream=stream)
        view = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **options: capsule))
        array = self._exported[view.ctypes.data, view.shape, view.strides]
        if array.managed:
            self._gpus.call()  # to ask which device the pointer is on
        return array[...]


class Device:
    def __init__(self, gpus, id):
        self._gpus, self.id = gpus, id

    @property
    def mem_info(self):
        with self:
            return 2**34, 2**34

    def use(self):
        self._gpus.set_device(self.id)

    def __enter__(self):
        vars(self._gpus.thread).setdefault("devices_left", []).append(self._gpus.thread.device)
        self.use()

    def __exit__(self, *exception):
        self._gpus.set_device(self._gpus.thread.devices_left.pop())


class Stream(runtime.Stream):
    def __enter__(self):
        thread = self._gpus.thread
        if thread.device != self.device_id:
            raise RuntimeError("the stream's device does not match with the current device")
        vars(thread).setdefault("streams_left", []).append(_current_stream(self._gpus))
        thread.streams["cupy", self.device_id] = self
        return self

    def __exit__(self, *exception):
        thread = self._gpus.thread
        thread.streams["cupy", self.device_id] = thread.streams_left.pop()


class Array:
    def __init__(self, cupy, gpus, memory, device, managed):
        self._cupy, self._gpus, self.memory = cupy, gpus, memory
        self.device, self.managed = device, managed
        self.dtype, self.shape = memory.dtype, memory.shape
        self.nbytes, self.flags = memory.nbytes, memory.flags

    def __dlpack_device__(self):
        self._gpus.call()  # to ask what kind of memory the pointer is to
        return DLPACK_MANAGED if self.managed else DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Orders the consumer's stream after the current one. The host waits for nothing."""
        self._gpus.stream_at(stream).wait_event(_current_stream(self._gpus).record())
        return self._cupy.to_capsule(self, max_version)

    def __getitem__(self, index):
        return self._view(self.memory[index])

    def __setitem__(self, index, source):
        _launch(self._gpus, lambda: self.memory.__setitem__(index, source.memory), self, source)

    @property
    def T(self):
        return self._view(self.memory.T)

    def view(self, dtype):
        return self._view(self.memory.view(dtype))

    def reshape(self, shape):
        return self._view(self.memory.reshape(shape, copy=False))

    def all(self):
        result = self._cupy.empty((), bool)
        _launch(self._gpus, lambda: self.memory.all(out=result.memory), self)
        return result

    def get(self):
        with self.device:
            _current_stream(self._gpus).synchronize()
        return self.memory.copy()

    @property
    def data(self):
        return Pointer(self._gpus, self.memory.view(np.uint8))

    def _view(self, memory):
        return Array(self._cupy, self._gpus, memory, self.device, self.managed)


class Pointer:
    def __init__(self, gpus, memory):
        self._gpus, self.memory = gpus, memory

    def copy_from_host_async(self, address, count, stream):
        self._copy(self.memory[:count], self._gpus.pinned_at(address, count), stream)

    def copy_to_host_async(self, address, count, stream):
        self._copy(self._gpus.pinned_at(address, count), self.memory[:count], stream)

    def copy_from_device_async(self, source, count, stream):
        self._copy(self.memory[:count], source.memory[:count], stream)

    def _copy(self, to, source, stream):
        assert to.size == source.size
        stream.enqueue(lambda: np.copyto(to, source))
