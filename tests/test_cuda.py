"""What is particular to a GPU. The `device` fixture runs the contract there too."""

import asyncio
import contextlib
import sys
import types

import numpy as np
import pytest
import torch

import aps
from aps.arrays.gpu import OnGpu, TorchSide
from aps.limits import WINDOW
from tests.support import fake_cuda
from tests.support.jobs import BLOCK, eventually, ones, zeros


async def test_a_device_that_falls_behind_holds_writers_back_in_bounded_memory(serve, fake_gpu):
    from aps.kernels.cuda import RING

    job, size = await serve(device="cuda:0"), 3 * WINDOW * BLOCK
    param, grad = zeros(size), ones(size)
    workers = [await job.join(param, grad, optimizer=aps.Add()) for _ in range(3)]
    fake_gpu.running.clear()
    try:
        pushes = [worker.send_grad() for worker in workers]
        lanes = [worker._binding.table._lanes[0] for worker in workers]
        await eventually(lambda: not any(lane._credit for lane in lanes))
        assert not any(push.done() for push in pushes)
    finally:
        fake_gpu.running.set()
    await asyncio.gather(*pushes)
    assert (await job.read(param) == 3).all()
    assert len(fake_gpu.pinned) <= RING + 4 * len(workers)


async def test_readers_never_hold_writers_back(serve, fake_gpu):
    job, size = await serve(device="cuda:0"), 8 * BLOCK
    await job.join(zeros(size))
    readers = [await job.join(zeros(size), readonly=True) for _ in range(10)]
    fake_gpu.running.clear()
    try:
        pulls = [reader.recv_param() for reader in readers]
        await eventually(lambda: len(fake_gpu.pinned) >= 40)
        assert not job.servers[0].store.backend.busy
    finally:
        fake_gpu.running.set()
    await asyncio.gather(*pulls)


async def test_a_device_fault_stops_the_server_with_its_cause(serve, fake_gpu):
    job = await serve(device="cuda:0")
    ps = await job.join(zeros(4), ones(4), optimizer=aps.Add())
    fake_gpu.fault = RuntimeError("illegal address")
    ps.recv_param()
    with pytest.raises(aps.UnavailableError, match="cuda:0 failed: illegal address"):
        await job.on_servers(job.servers[0].wait())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("blocking", [False, True])
async def test_a_client_follows_the_callers_stream(serve, monkeypatch, transposed, blocking):
    gpu, job = fake_cuda.Gpu(), await serve(2)
    monkeypatch.setitem(sys.modules, "cupy", gpu.module())
    values = np.arange(3.0 * BLOCK, dtype=np.float32).reshape(3, -1)
    values = values.T if transposed else values
    client = aps.blocking.Client if blocking else aps.Client

    async def call(method):
        result = method()
        return result if blocking else await result

    with fake_cuda.Stream(gpu):  # nothing on it happens unless aps waits for it
        param, grad = gpu.asarray(values), gpu.asarray(values * np.nan)
        ps = client(param, grad, address=job.address, optimizer=aps.Add())
        await call(ps.start)
        try:
            with pytest.raises(aps.NonFiniteError):
                await call(ps.step)
            grad[...] = gpu.asarray(2 * values)
            param[...] = gpu.asarray(-values)  # must not land on top of the pull
            await call(ps.step)
        finally:
            await call(ps.stop)
        np.testing.assert_array_equal(param.memory, 3 * values)  # there for any stream
        np.testing.assert_array_equal(param.get(), 3 * values)


def test_torchs_copies_happen_on_a_stream_that_waits_for_the_callers():
    """With CPU tensors in the place of CUDA ones."""
    log = []

    @contextlib.contextmanager
    def on(stream):
        log.append(stream)
        yield

    stream = types.SimpleNamespace(wait_stream=log.append)
    cuda = types.SimpleNamespace(Stream=lambda _: stream, current_stream=str, stream=on)
    library = types.SimpleNamespace(cuda=cuda, from_numpy=torch.from_numpy, isfinite=torch.isfinite)
    array, side = torch.arange(6, dtype=torch.bfloat16).view(2, 3).T, TorchSide(library, "caller's")
    tensor = OnGpu(array, aps.layout.numpy_dtype("bfloat16"), side, contiguous=False)
    side.mark()
    tensor.landed(0, 2, tensor.read(4, 6))
    assert tensor.finite()
    assert array.tolist() == [[2, 5], [1, 4], [2, 5]]
    assert log == ["caller's", stream, stream, stream]


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
async def test_real_gpu_arrays(serve, library):
    import cupy

    if library == "torch" and not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    job, shape = await serve(2), (2048, 2048)
    if library == "cupy":
        stream, full = cupy.cuda.Stream(non_blocking=True), cupy.full
    else:
        stream = torch.cuda.stream(torch.cuda.Stream())
        full = lambda shape, value: torch.full(shape, value, device="cuda")  # noqa: E731
    with stream:
        param, grad, mean = full(shape, 1.0).T, full(shape, 0.0), full(shape, 1 / shape[0])
        ps = await job.join(param, grad, optimizer=aps.Add())
        for _ in range(50):  # keeps the stream busy well past the call to step
            grad[...] = grad @ mean + 1
        await ps.step()
    assert abs(float(param.min()) - 51) < 0.5 > abs(float(param.max()) - 51)
