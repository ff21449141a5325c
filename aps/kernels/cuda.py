"""Shards in a GPU's memory.

A block goes from a pinned slot to that slot's twin on the device (upload stream), through its
kernels (compute stream), and on a pull from a twin back to a slot (download stream). Shards are
touched by the compute stream alone, so its order is the store's order and a pull is never torn.
A thread waits for each event in turn; the loop never does.

The current device belongs to the thread, which other servers or the user's code may share. So each
call selects this back end's GPU for itself.
"""

import asyncio
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

import cupy
import numpy as np
from numpy.typing import NDArray

from aps.base.errors import UnavailableError
from aps.base.gpu_contexts import selected
from aps.base.limits import BLOCK_BYTES, LARGEST_BLOCK
from aps.kernels.base import Array, Backend, Kernel, Launch, Rows, Slot
from aps.kernels.cuda_source import KERNEL_NAME, gather_source, transpile
from aps.kernels.source import Variant

RING = 32  # written blocks on the device at once; past this, writes are held back
THREADS = 256
ROWS_AT, STEPS_AT = BLOCK_BYTES, 2 * BLOCK_BYTES  # in a slot, past the values of a block of rows

P = ParamSpec("P")
T = TypeVar("T")


def count_gpus(wanted: str) -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except Exception as error:  # no driver, no device, or no runtime library
        reason = str(error).splitlines()[0]
        raise UnavailableError(f"no GPU for {wanted} ({reason}); use --device cpu") from None


def _on_its_gpu(
    method: Callable[Concatenate["CudaBackend", P], T],
) -> Callable[Concatenate["CudaBackend", P], T]:
    @functools.wraps(method)
    def call(backend: "CudaBackend", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with selected(cupy, backend._device.id):
            return method(backend, *args, **kwargs)

    return call


class _PinnedSlot(Slot):
    def __init__(self) -> None:
        pinned = cupy.cuda.alloc_pinned_memory(LARGEST_BLOCK)
        super().__init__(np.frombuffer(pinned, np.uint8, LARGEST_BLOCK))
        self.twin = cupy.empty(LARGEST_BLOCK, np.uint8)
        self.handed_over = cupy.cuda.Event(disable_timing=True)
        self.listed = cupy.cuda.Event(disable_timing=True)
        self.finished = cupy.cuda.Event(block=True, disable_timing=True)


class CudaBackend(Backend):
    """The back end for one GPU, which `open_device` makes. A call only queues its work.

    It is `busy` while the device is too far behind, and calls `on_ready` when that ends.
    `on_failure` hears of an error in work that was queued.
    """

    def __init__(
        self, index: int, on_failure: Callable[[Exception], None], on_ready: Callable[[], None]
    ) -> None:
        super().__init__()
        self.name = f"cuda:{index}"
        if index >= (count := count_gpus(self.name)):
            raise UnavailableError(f"no GPU for {self.name}: the last is cuda:{count - 1}")
        self._on_failure, self._on_ready = on_failure, on_ready
        self._device = cupy.cuda.Device(index)
        try:
            with selected(cupy, index):
                self.capacity = self._device.mem_info[0]
                self._upload, self._compute, self._download = (
                    cupy.cuda.Stream(non_blocking=True) for _ in range(3)
                )
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise UnavailableError(
                f"{self.name} can't be opened ({error}); see in nvidia-smi whether another process "
                "has filled it or holds it in exclusive mode, or choose another --device"
            ) from None
        self._waiter = ThreadPoolExecutor(1, "aps-cuda", initializer=self._device.use)
        self._in_flight = 0
        self._gathers: dict[np.dtype[Any], Kernel] = {}

    @_on_its_gpu
    def zeros(self, size: int, dtype: np.dtype[Any]) -> Array:
        with self._compute:
            return cupy.zeros(size, dtype)

    @_on_its_gpu
    def assign(self, values: Array, start: int, stop: int, slot: Slot) -> None:
        assert isinstance(slot, _PinnedSlot)
        block = self._send_up(slot, values.dtype, stop - start)
        values[start:stop].data.copy_from_device_async(block.data, block.nbytes, self._compute)
        self._release_after(self._compute, slot)

    @_on_its_gpu
    def update(
        self, values: Array, start: int, stop: int, slot: Slot, launches: Sequence[Launch]
    ) -> None:
        assert isinstance(slot, _PinnedSlot)
        self.apply(values, start, self._send_up(slot, values.dtype, stop - start), launches)
        self._release_after(self._compute, slot)

    @_on_its_gpu
    def apply(self, values: Array, start: int, grad: Array, launches: Sequence[Launch]) -> None:
        with self._compute:
            for kernel, first, last, state, scalars in launches:
                arrays = [values[first:last], grad[first - start :]]
                arrays += [array[first:last] for array in state]
                # A raw kernel takes scalars as they come, so their types must be its own.
                arguments = (*arrays, np.int32(last - first), *map(np.float64, scalars))
                kernel((-(-(last - first) // THREADS),), (THREADS,), arguments)

    @_on_its_gpu
    def copy(self, values: Array, start: int, stop: int) -> Array:
        with self._compute:
            copy = cupy.empty(stop - start, values.dtype)
        copy.data.copy_from_device_async(values[start:stop].data, copy.nbytes, self._compute)
        return copy

    @_on_its_gpu
    def fetch(
        self, values: Array, start: int, stop: int, deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        slot = self.take()
        assert isinstance(slot, _PinnedSlot)
        host = slot.array(values.dtype)[: stop - start]
        slot.twin.data.copy_from_device_async(values[start:stop].data, host.nbytes, self._compute)
        self._send_down(slot, host, deliver)

    @_on_its_gpu
    def update_rows(
        self, values: Array, rows: Rows, steps: NDArray[np.uint32], slot: Slot, launch: Launch
    ) -> None:
        assert isinstance(slot, _PinnedSlot)
        kernel, _, width, state, scalars = launch
        lists = self._list(slot, ROWS_AT, rows), self._list(slot, STEPS_AT, steps)
        grad = self._send_up(slot, values.dtype, count := rows.size * width)
        sizes = np.int32(width), np.int32(count)
        with self._compute:
            arguments = (values, grad, *state, *lists, *sizes, *map(np.float64, scalars))
            kernel((-(-count // THREADS),), (THREADS,), arguments)
        self._release_after(self._compute, slot)

    @_on_its_gpu
    def fetch_rows(
        self, values: Array, rows: Rows, width: int, deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        slot, count = self.take(), rows.size * width
        assert isinstance(slot, _PinnedSlot)
        arrays = values, slot.twin.view(values.dtype), self._list(slot, ROWS_AT, rows)
        self._compute.wait_event(self._upload.record(slot.listed))
        with self._compute:
            arguments = (*arrays, np.int32(width), np.int32(count))
            self._gathers[values.dtype]((-(-count // THREADS),), (THREADS,), arguments)
        self._send_down(slot, slot.array(values.dtype)[:count], deliver)

    def _list(self, slot: _PinnedSlot, at: int, numbers: NDArray[Any]) -> Array:
        """Begin to upload them, by way of that part of the slot."""
        span = slice(at, at + numbers.nbytes)
        host, twin = slot.array(np.dtype(np.uint8))[span], slot.twin[span]
        host.view(numbers.dtype)[:] = numbers
        twin.data.copy_from_host_async(host.ctypes.data, host.nbytes, self._upload)
        return twin.view(numbers.dtype)

    def _send_down(
        self, slot: _PinnedSlot, host: NDArray[Any], deliver: Callable[[NDArray[Any]], None]
    ) -> None:
        self._download.wait_event(self._compute.record(slot.handed_over))
        slot.twin.data.copy_to_host_async(host.ctypes.data, host.nbytes, self._download)
        self._release_after(self._download, slot, lambda: deliver(host))

    def close(self) -> None:
        self._waiter.shutdown()

    def _send_up(self, slot: _PinnedSlot, dtype: np.dtype[Any], count: int) -> Array:
        host = slot.array(dtype)[:count]
        slot.twin.data.copy_from_host_async(host.ctypes.data, host.nbytes, self._upload)
        self._compute.wait_event(self._upload.record(slot.handed_over))
        return slot.twin.view(dtype)[:count]

    def _release_after(
        self, stream: Any, slot: _PinnedSlot, deliver: Callable[[], None] | None = None
    ) -> None:
        """Once `stream` has done its work so far, `deliver` any pull and take the slot back.

        Pulls never make the device busy: each connection has only a few, and they would starve
        the writers.
        """

        def finish(waited: "asyncio.Future[None]") -> None:
            if error := waited.exception():
                self._on_failure(UnavailableError(f"{self.name} failed: {error}"))
                return
            if deliver:
                deliver()
            self.give(slot)
            self._in_flight -= not deliver
            if self.busy and self._in_flight <= RING // 2:
                self.busy = False
                self._on_ready()

        self._in_flight += not deliver
        self.busy |= self._in_flight >= RING
        event = stream.record(slot.finished)
        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._waiter, event.synchronize).add_done_callback(finish)

    @_on_its_gpu
    def _new_slot(self) -> Slot:
        # CuPy pools memory by stream. A twin must not be cut from a dropped shard, which the
        # compute stream may still be working on.
        with self._upload:
            return _PinnedSlot()

    @_on_its_gpu
    def _compile(self, variant: Variant) -> Kernel:
        if variant.by_row and variant.dtype not in self._gathers:
            self._gathers[variant.dtype] = self._build(variant, gather_source(variant.dtype), ())
        return self._build(variant, *transpile(variant))

    def _build(self, variant: Variant, source: str, options: tuple[str, ...]) -> Kernel:
        kernel = cupy.RawKernel(source, KERNEL_NAME, options)
        try:
            kernel.compile()
        except cupy.cuda.compiler.CompileException as error:
            raise variant.failure(str(error).splitlines()[0]) from error
        launch: Kernel = kernel
        return launch
