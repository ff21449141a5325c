"""A pull never writes into an array that its library hasn't offered for writing."""

import sys
import types
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aps
from tests.support.exporters import COPIED, READ_ONLY, Exporter, Jax, Unversioned
from tests.support.gpu_arrays import arrays_of
from tests.support.jobs import ones, zeros

PLACES = [
    "host",
    "double-cupy",
    "double-managed",
    pytest.param("real-cupy", marks=pytest.mark.gpu),
    pytest.param("real-managed", marks=pytest.mark.gpu),
]
read_only = pytest.mark.parametrize(
    "export",
    [partial(Exporter, flags=READ_ONLY), Jax, Unversioned],
    ids=["flagged", "jax", "unversioned"],
)


@pytest.fixture(params=PLACES)
def arrays(request, monkeypatch):
    if request.param == "host":
        yield types.SimpleNamespace(array=np.array, read=np.array)
    else:
        with arrays_of(*request.param.split("-"), monkeypatch) as arrays:
            yield arrays


@read_only
async def test_a_read_only_array_is_refused_as_param(serve, arrays, export):
    job = await serve()
    with pytest.raises(aps.UsageError, match=r"param\['w'\] is read-only.*NumPy, torch or CuPy"):
        await job.join({"w": export(arrays.array(ones(4)))})


@read_only
async def test_a_read_only_array_is_refused_as_out(serve, arrays, export):
    kv, array = await (await serve()).store(), arrays.array(ones(4))
    await kv.init("w", zeros(4))
    for out in export(array), [zeros(4), export(array)]:
        with pytest.raises(aps.UsageError, match=r"'w' is read-only.*NumPy, torch or CuPy"):
            await kv.pull("w", out=out)
    with pytest.raises(aps.UsageError, match="'w' is read-only"):
        await kv.pushpull("w", export(array))
    assert_array_equal(arrays.read(array), ones(4))


@read_only
async def test_a_read_only_array_may_be_pushed(serve, arrays, export):
    job, param = await serve(), ones(4)
    ps = await job.join(param, export(arrays.array(ones(4))), optimizer=aps.Add())
    await ps.step()
    assert_array_equal(param, 2 * ones(4))


async def test_a_writable_array_is_pulled_into(serve, arrays):
    job, param = await serve(), arrays.array(ones(4))
    ps = await job.join(Exporter(param), ones(4), optimizer=aps.Add())
    await ps.step()
    assert_array_equal(arrays.read(param), 2 * ones(4))


@pytest.mark.parametrize("role", ["param", "grad"])
async def test_a_client_refuses_an_array_that_exports_a_copy(serve, arrays, role):
    job, given = await serve(), {"param": ones(4), "grad": ones(4)}
    given[role] = Exporter(arrays.array(ones(4)), flags=COPIED)
    with pytest.raises(aps.UsageError, match=f"{role} gives DLPack a copy"):
        await job.join(**given)


async def test_a_store_takes_a_copys_values_but_pulls_into_no_copy(serve, arrays):
    kv, copied = await (await serve()).store(), Exporter(arrays.array(ones(4)), flags=COPIED)
    await kv.init("w", copied)
    assert_array_equal(await kv.pull("w"), ones(4))
    with pytest.raises(aps.UsageError, match="'w' is read-only"):
        await kv.pull("w", out=copied)


@pytest.mark.parametrize("library", ["cupy", "managed"])
def test_without_cupy_the_error_names_the_extra(monkeypatch, library):
    with arrays_of("double", library, monkeypatch) as arrays:
        param = Exporter(arrays.array(ones(4)))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(aps.UsageError, match=r"param .* CuPy.*cuda12 or cuda13"):
        aps.Client(param, address="127.0.0.1:7000")


async def test_an_array_that_its_library_has_withdrawn_is_not_pushed(serve, monkeypatch):
    def withdrawn(**options):
        raise RuntimeError("Array has been deleted")

    job = await serve()
    with arrays_of("double", "cupy", monkeypatch) as arrays:
        grad = Jax(arrays.array(ones(4)))
        ps = await job.join(ones(4), grad, optimizer=aps.Add())
        grad.__dlpack__ = withdrawn
        with pytest.raises(aps.UsageError, match="grad can't be used: Array has been deleted"):
            await ps.step()
