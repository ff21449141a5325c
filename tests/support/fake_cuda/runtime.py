"""Devices, contexts, streams and events, by the rules of the CUDA 12 runtime."""

import asyncio
import ctypes
import functools
import itertools
import threading
import types
import weakref
from collections import deque

import numpy as np

DEVICES = 3
LEGACY_STREAM = 1  # the default stream's handle in DLPack


class CudaError(RuntimeError):
    pass


class _Thread(threading.local):
    """What CUDA and its libraries keep for each thread. A new thread is on device 0."""

    def __init__(self):
        self.device = 0
        self.streams = {}  # the current ones, by library and device


class Gpus:
    def __init__(self):
        self.lock = threading.RLock()
        self.running = threading.Event()  # clear it, and no event is reached
        self.running.set()
        self.fault = None  # what waiting for an event raises
        self.contexts = set()  # the devices on which this process has opened one
        self.taken = set()  # the devices that another process holds in exclusive mode
        self.pinned = []
        self.thread = _Thread()
        self.handles = itertools.count(0x1000)
        self.streams = weakref.WeakValueDictionary()  # by handle
        self.defaults = [Stream(self, device, default=True) for device in range(DEVICES)]

    def set_device(self, device):
        """Since CUDA 12, this opens the device's context at once."""
        if not 0 <= device < DEVICES:
            raise CudaError("cudaErrorInvalidDevice: invalid device ordinal")
        if device in self.taken:
            raise CudaError("cudaErrorDevicesUnavailable: the device is busy or unavailable")
        self.contexts.add(device)
        self.thread.device = device

    def call(self):
        """Nearly any call opens the current device's context, whatever its arguments are on."""
        self.set_device(self.thread.device)
        return self.thread.device

    def current_stream(self, library, device):
        return self.thread.streams.get((library, device), self.defaults[device])

    def stream_at(self, handle):
        default = handle in (None, LEGACY_STREAM)
        return self.defaults[self.thread.device] if default else self.streams[handle]

    def alloc_pinned(self, size):
        self.call()
        self.pinned.append(np.full(size, 0xFF, np.uint8))
        return self.pinned[-1]

    def pinned_at(self, address, count):
        for memory in self.pinned:
            if 0 <= (offset := address - memory.ctypes.data) <= memory.size - count:
                return memory[offset : offset + count]
        raise AssertionError("an asynchronous copy was given memory that isn't pinned")

    def driver(self):
        """libcuda, as ctypes loads it."""
        pointers = ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_int)

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *pointers)
        def state(device, flags, active):
            flags[0], active[0] = 0, device in self.contexts
            return 0

        return types.SimpleNamespace(cuDevicePrimaryCtxGetState=state)


class Stream:
    """Does its work only when it is waited for. No stream follows another unless it is told to."""

    def __init__(self, gpus, device, default=False):
        self._gpus, self._work, self.device_id = gpus, deque(), device
        self._given = self._done = 0
        self.ptr = 0 if default else next(gpus.handles)
        gpus.streams[self.ptr] = self

    def enqueue(self, work):
        self._gpus.call()
        with self._gpus.lock:
            self._work.append(work)
            self._given += 1

    def launch(self, kernel):
        if self._gpus.call() != self.device_id:
            raise CudaError("cudaErrorInvalidResourceHandle: the stream is on another device")
        self.enqueue(kernel)

    def record(self, event=None):
        self._gpus.call()
        event = event or Event(self._gpus)
        if event.device_id != self.device_id:
            raise CudaError("cudaErrorInvalidResourceHandle: the event is on another device")
        event.reach = functools.partial(self._run_to, self._given)
        return event

    def wait_event(self, event):
        self.enqueue(event.reach)

    def synchronize(self):
        self._gpus.call()
        self._run_to(self._given)

    def _run_to(self, mark):
        with self._gpus.lock:
            while self._done < mark:
                self._done += 1
                self._work.popleft()()


class Event:
    def __init__(self, gpus):
        self._gpus, self.device_id = gpus, gpus.call()

    def synchronize(self):
        assert asyncio._get_running_loop() is None, "the loop waited for the device"
        self._gpus.call()
        self._gpus.running.wait()
        if self._gpus.fault:
            raise self._gpus.fault
        self.reach()


def fresh(shape, dtype):
    """Device memory that nothing has written. As floats, it is NaN."""
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8).fill(0xFF)
    return memory
