"""A client's copies follow the work given to a GPU, and have finished when its call returns."""

import contextlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import aps
from tests.support.exporters import Exporter, UnversionedMutable
from tests.support.gpu_arrays import MACHINES, arrays_of
from tests.support.jobs import BLOCK

pytestmark = pytest.mark.parametrize("machine", MACHINES)
LIBRARIES = ["cupy", "managed", "torch"]
VALUES = np.arange(3.0 * BLOCK, dtype=np.float32).reshape(3, -1)


@contextlib.asynccontextmanager
async def stepper(client):
    """Starts a client of either kind, and gives a coroutine function for its `step`."""

    async def call(method):
        result = method()
        return result if isinstance(client, aps.blocking.Client) else await result

    await call(client.start)
    try:
        yield lambda: call(client.step)
    finally:
        await call(client.stop)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed"])
@pytest.mark.parametrize("make", [aps.Client, aps.blocking.Client], ids=["async", "blocking"])
async def test_a_client_follows_the_callers_stream(
    serve, monkeypatch, machine, library, transposed, make
):
    job, values = await serve(2), VALUES.T if transposed else VALUES
    with arrays_of(machine, library, monkeypatch) as arrays:
        param, grad = (arrays.array(0 * VALUES) for _ in range(2))
        param, grad = (param.T, grad.T) if transposed else (param, grad)
        arrays.write_late(param, values)
        async with stepper(make(param, grad, address=job.address, optimizer=aps.Add())) as step:
            arrays.write_late(grad, values * np.nan)
            with pytest.raises(aps.NonFiniteError):
                await step()
            arrays.write_late(grad, 2 * values)
            arrays.write_late(param, -values)  # must not land on top of the pull
            await step()
            assert_array_equal(arrays.peek(param), 3 * values)
        assert_array_equal(arrays.read(param), 3 * values)


@pytest.mark.parametrize("library", LIBRARIES)
async def test_rows_and_their_ids_follow_the_callers_stream(serve, monkeypatch, machine, library):
    kv = await (await serve(2)).store()
    await kv.init_rows("rows", (8, 3), aps.Add(), std=0)
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    with arrays_of(machine, library, monkeypatch) as arrays:
        ids, given = arrays.array(np.array([0, 1])), arrays.array(0 * values)
        out = arrays.array(0 * values.T).T
        arrays.write_late(ids, np.array([5, 2]))
        arrays.write_late(given, values)
        await kv.push("rows", given, rows=ids)
        arrays.write_late(out, -values)
        await kv.pull("rows", out=out, rows=[2, 5])
        assert_array_equal(arrays.peek(out), values[::-1])
        assert_array_equal(arrays.read(out), values[::-1])


async def test_torch_bfloat16_with_strides(serve, monkeypatch, machine):
    job, values = await serve(), np.arange(6, dtype=np.float32).reshape(2, 3)
    with arrays_of(machine, "torch", monkeypatch) as arrays:
        param, grad = (arrays.array(values, torch.bfloat16).T for _ in range(2))
        ps = await job.join(param, grad, optimizer=aps.Add())
        arrays.write_late(grad, 2 * values.T)
        await ps.step()
        assert_array_equal(arrays.peek(param), 3 * values.T)


@pytest.mark.parametrize("library", ["cupy", "managed"])
@pytest.mark.parametrize("export", [Exporter, UnversionedMutable])
async def test_every_call_follows_the_stream_of_a_dlpack_arrays_own_library(
    serve, monkeypatch, machine, library, export
):
    job = await serve(2)
    with arrays_of(machine, library, monkeypatch) as arrays:
        theirs, (param, grad) = arrays.stream(), (arrays.array(0 * VALUES) for _ in range(2))
        exported = (export(array, own_stream=theirs) for array in (param, grad))
        ps = await job.join(*exported, optimizer=aps.Add())
        for step in 1, 2:
            with theirs:
                arrays.write_late(grad, step * VALUES)
                arrays.write_late(param, -VALUES)
            await ps.step()
        assert_array_equal(arrays.peek(param), 3 * VALUES)
        with theirs:
            assert_array_equal(arrays.read(param), 3 * VALUES)


@pytest.mark.parametrize("library", ["cupy", "managed"])
async def test_a_store_follows_the_stream_of_a_dlpack_arrays_own_library(
    serve, monkeypatch, machine, library
):
    kv = await (await serve()).store()
    with arrays_of(machine, library, monkeypatch) as arrays:
        theirs, array = arrays.stream(), arrays.array(0 * VALUES)
        with theirs:
            arrays.write_late(array, VALUES)
        await kv.init("key", Exporter(array, own_stream=theirs))
        assert_array_equal(await kv.pull("key"), VALUES)
