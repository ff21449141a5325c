"""An error says in fields which server, table and tensor it is about."""

import copy
import pickle

import numpy as np
import pytest

import aps
from aps.base import errors
from aps.protocol.messages import Refusal
from tests.released.surface import HERE
from tests.support.jobs import MOMENT, ones, zeros

KINDS = [
    kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, aps.ApsError)
]


def about(error):
    return error.server, error.table, error.tensor


async def failure(kind, work):
    with pytest.raises(kind) as caught:
        await work
    return about(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_fields_are_optional_leave_the_text_alone_and_outlast_pickling(kind):
    assert about(kind("text")) == about(kind()) == (None, None, None)
    error = kind("text", server="node:1", table="params", tensor="w")
    for each in error, pickle.loads(pickle.dumps(error)), copy.copy(error):
        assert (type(each), str(each), each.args) == (kind, "text", ("text",))
        assert about(each) == ("node:1", "params", "w")


def test_errors_that_a_release_without_fields_pickled_have_none():
    old = pickle.loads((HERE / "b66d66a.pickle").read_bytes())
    assert [about(each) for each in old if isinstance(each, Exception)] == [(None, None, None)] * 2


def test_a_refusal_is_about_its_sender_unless_it_names_another_server():
    error = Refusal.of(aps.MismatchError("text", table="t", tensor="w")).error("sender:1")
    assert (str(error), about(error)) == ("server sender:1: text", ("sender:1", "t", "w"))
    assert Refusal.of(aps.ApsError("text", server="other:2")).error("sender:1").server == "other:2"


@pytest.mark.parametrize("kind", ["KeyError", "Iterator", "fields"])
def test_a_refusal_of_an_unknown_kind_is_a_plain_error(kind):
    assert type(Refusal(kind, "text").error("sender:1")) is aps.ApsError


async def test_a_refused_configure_names_its_table(serve):
    job = await serve()
    ps = await job.join(zeros(2), ones(2), table="net", optimizer=aps.SGD())
    assert await failure(aps.ApsError, ps.configure("nope", lr=1)) == (job.address, "net", None)


async def test_what_a_server_refuses_names_the_server_too(serve):
    job, grad = await serve(), {"a": ones(2), "b": ones(2) * np.nan}
    param = {"a": zeros(2), "b": zeros(2)}
    ps = await job.join(param, grad, table="net", optimizer=aps.Add(), check_finite=False)
    assert await failure(aps.NonFiniteError, ps.step()) == (job.address, "net", "b")
    shaped = job.join({"a": zeros(2), "b": zeros(3)}, table="net")
    assert await failure(aps.MismatchError, shaped) == (job.address, "net", "b")
    ruled = job.join(param, table="net", optimizer=aps.Adam())
    assert await failure(aps.MismatchError, ruled) == (job.address, "net", "a")
    paced = job.join(param, table="net", consistency=aps.Sync())
    assert await failure(aps.MismatchError, paced) == (job.address, "net", None)


async def test_what_a_client_refuses_names_no_server(serve):
    job = await serve()
    ps = await job.join({"w": zeros(2)}, {"w": ones(2) * np.inf}, optimizer=aps.Add())
    assert await failure(aps.NonFiniteError, ps.step()) == (None, "params", "w")
    for kind, param in (aps.MismatchError, zeros(3)), (aps.UsageError, "no array"):
        with pytest.raises(kind) as caught:
            ps.reset({"w": param})
        assert about(caught.value) == (None, "params", "w")


async def test_a_key_is_the_tensor_of_a_table_of_its_own(serve):
    kv = await (await serve()).store(optimizer=aps.Add())
    await kv.init(3, zeros(2))
    await kv.init_rows("e", (4, 2))
    assert await failure(aps.MismatchError, kv.pull("x")) == (None, "kvstore['x']", "x")
    broken = kv.push("e", ones((1, 2)) * np.nan, rows=[0])
    assert await failure(aps.NonFiniteError, broken) == (None, "kvstore['e']", "e")
    for key, call in [
        (3, lambda: kv.push(3, ones(5))),
        (3, lambda: kv.push(3, "no array")),
        (3, lambda: kv.assign(3, None)),
        ("e", lambda: kv.pull("e", rows=[4])),
    ]:
        with pytest.raises(aps.ApsError) as caught:
            call()
        assert about(caught.value) == (None, f"kvstore[{key!r}]", str(key))


async def test_a_stopped_server_is_named(serve):
    job = await serve()
    ps = await job.join(zeros(2))
    reader = await job.join(zeros(2), readonly=True, timeout=MOMENT)
    await ps.stop(shutdown=True)
    await job.on_servers(job._running.aclose())
    assert await failure(aps.UnavailableError, reader.snapshot()) == (job.address, None, None)
