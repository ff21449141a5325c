"""aps opens a context only on the GPUs that it is given, and keeps the caller's GPU selected."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import aps
from aps.base.gpu_contexts import _has_context
from aps.server import Server
from tests.support import gpu_arrays
from tests.support.exporters import Exporter
from tests.support.jobs import Job, ones, zeros

exclusive = pytest.mark.parametrize("taken", [set(), {0, 2}], ids=["shared", "exclusive"])
CLIENTS = [
    ("cupy", False),
    ("managed", False),
    ("torch", False),
    ("cupy", True),
    ("managed", True),
]


async def use_every_kernel(job):
    """Dense in a round, and by row."""
    param, kv = zeros(4), await job.store(table="keys")
    ps = await job.join(param, ones(4), optimizer=aps.Add(), consistency=aps.Sync(), workers=1)
    await ps.step()
    assert_array_equal(param, ones(4))
    await ps.stop()
    await kv.init_rows("rows", (4, 2), aps.Add(), std=0)
    await kv.push("rows", ones((1, 2)), rows=[3])
    assert_array_equal(await kv.pull("rows", rows=[3, 0]), [[1, 1], [0, 0]])


def blocking_step(job, arrays, exported):
    param, grad = (arrays.array(ones((2, 3))).T for _ in range(2))
    given = map(Exporter, (param, grad)) if exported else (param, grad)
    with aps.blocking.Client(*given, address=job.address, optimizer=aps.Add()) as ps:
        ps.step()
    return param


@exclusive
async def test_a_server_opens_only_its_own_gpu(serve, fake_gpu, taken):
    fake_gpu.taken = taken
    await use_every_kernel(await serve(device="cuda:1"))
    assert fake_gpu.contexts == {1}


@exclusive
@pytest.mark.parametrize(("library", "exported"), CLIENTS)
async def test_a_client_opens_only_its_arrays_gpu(serve, monkeypatch, library, exported, taken):
    gpus, arrays = gpu_arrays.on_double(library, monkeypatch)
    gpus.taken = taken
    arrays.select(1)
    param = blocking_step(await serve(), arrays, exported)
    assert_array_equal(arrays.read(param), 2 * ones((3, 2)))
    assert gpus.contexts == {1}


@pytest.mark.parametrize("library", ["cupy", "managed", "torch"])
@pytest.mark.parametrize("other", [0, 2])
async def test_a_client_keeps_its_callers_gpu_selected(serve, monkeypatch, library, other):
    (gpus, arrays), job = gpu_arrays.on_double(library, monkeypatch), await serve()
    arrays.select(1)
    param, grad = arrays.array(ones(4)), arrays.array(ones(4))
    arrays.select(other)
    await (await job.join(param, grad, optimizer=aps.Add())).step()
    assert arrays.current() == other
    assert gpus.contexts == {1, other}
    assert_array_equal(arrays.read(param), 2 * ones(4))


async def test_a_torch_client_needs_no_set_device_to_keep_off_gpu_0(serve, monkeypatch):
    (gpus, arrays), job = gpu_arrays.on_double("torch", monkeypatch), await serve()
    with arrays.selected():
        param, grad = arrays.array(ones(4)), arrays.array(ones(4))
    await (await job.join(param, grad, optimizer=aps.Add())).step()
    assert_array_equal(arrays.read(param), 2 * ones(4))
    assert (arrays.current(), gpus.contexts) == (0, {1})


async def test_a_client_leaves_the_loops_executor_on_gpu_0_if_that_is_in_use(serve, monkeypatch):
    (_, arrays), job = gpu_arrays.on_double("cupy", monkeypatch), await serve()
    with arrays.selected():
        param = arrays.array(ones(4))
    await (await job.join(param)).recv_param()
    assert await asyncio.to_thread(arrays.current) == 0


async def test_servers_on_two_gpus_share_a_loop_with_a_user_of_a_third(fake_gpu):
    fake_gpu.set_device(0)
    async with Server(device="cuda:1") as first, Server(device="cuda:2") as second:
        param, address = zeros(4096), f"{first.address},{second.address}"
        async with aps.Client(param, ones(4096), address=address, optimizer=aps.Add()) as ps:
            await ps.step()
            assert fake_gpu.thread.device == 0
    assert_array_equal(param, ones(4096))


async def test_a_server_keeps_to_its_gpu_when_its_thread_selects_another(serve, fake_gpu):
    async def select_another():
        fake_gpu.set_device(2)

    job = await serve(device="cuda:1")
    await job.on_servers(select_another())
    await use_every_kernel(job)
    assert fake_gpu.contexts == {1, 2}


async def test_a_copy_for_a_snapshot_is_made_on_the_servers_gpu(fake_gpu):
    fake_gpu.set_device(0)
    async with Server(device="cuda:1") as server:
        backend, fetched = server.store.backend, asyncio.Future()
        copy = backend.copy(backend.zeros(4, zeros(0).dtype), 1, 3)
        backend.fetch(copy, 0, 2, lambda values: fetched.set_result(values.tolist()))
        assert await fetched == [0, 0]
    assert (copy.device.id, fake_gpu.thread.device) == (1, 0)


async def test_a_server_whose_gpu_is_taken_says_so(serve, fake_gpu):
    fake_gpu.taken = {1}
    with pytest.raises(aps.UnavailableError, match=r"cuda:1 .*busy or unavailable.*--device"):
        await serve(device="cuda:1")
    assert not fake_gpu.contexts


async def use_the_last_gpu(library, exported):
    """The body of a new process, since a context lasts as long as its process."""
    arrays = gpu_arrays.on_real(library)
    async with Job(1, device=f"cuda:{arrays.index}") as job:
        await use_every_kernel(job)
    async with Job(1) as job:
        arrays.select(arrays.index)
        param = blocking_step(job, arrays, exported)
    assert_array_equal(arrays.read(param), 2 * ones((3, 2)))
    assert list(filter(_has_context, range(arrays.index + 1))) == [arrays.index]


@pytest.mark.gpu
@pytest.mark.parametrize(("library", "exported"), CLIENTS)
def test_only_the_real_gpu_in_use_is_opened(library, exported):
    if not gpu_arrays.on_real(library).index:
        pytest.skip("needs two GPUs")
    program = f"import {__name__} as t; t.asyncio.run(t.use_the_last_gpu({library!r}, {exported}))"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
