"""What is particular to a GPU server. The `device` fixture runs the contract there too."""

import asyncio

import pytest

import aps
from tests.support.jobs import BLOCK, eventually, ones, zeros


async def test_a_device_that_falls_behind_holds_writers_back_in_bounded_memory(serve, fake_gpu):
    from aps.kernels.cuda import RING

    job, size = await serve(device="cuda:0"), 4 * (RING + 1) * BLOCK
    param, grad = zeros(size), ones(size)
    workers = [await job.join(param, grad, optimizer=aps.Add()) for _ in range(3)]
    fake_gpu.running.clear()
    try:
        pushes = [worker.send_grad() for worker in workers]
        transfers = [worker._binding._handle.remote._transfers[0] for worker in workers]
        assert len(transfers[0]._spans) > RING  # or one worker might get all of its push in
        await eventually(lambda: not any(each._credit for each in transfers))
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
