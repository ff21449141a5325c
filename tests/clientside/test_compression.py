"""Gradients in fewer bytes, and pulls as bfloat16."""

import asyncio
import contextlib
import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import aps
from aps.base.errors import ProtocolError
from aps.compression import BF16, FP16, Int8, OneBit, TopK, TwoBit
from aps.protocol import packing
from aps.protocol.frames import GRAD, OPEN, pack
from aps.protocol.messages import Refused
from tests.support.jobs import BLOCK, ones, zeros
from tests.support.wire import wire

NAMES = {"fp16": 2, "bf16": 2, "int8": 3.9, "2bit": 15.9, "1bit": 28, "topk": 49}  # times fewer
KINDS = [FP16(), BF16(), Int8(16), TwoBit(), OneBit(16), TopK(0.25)]
ADD = {"optimizer": aps.Add()}
LIMIT = float(np.float32(9e29))
blocks = arrays(np.float32, st.integers(1, 70), elements=st.floats(-LIMIT, LIMIT, width=32))


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def through(values, how):
    packing.unpack(
        packing.FORMS[type(how)].number, packing.pack(values, how), out := ones(values.size)
    )
    return out


def residual(ps):
    transfers = ps._binding._handle.remote._transfers
    return transfers[0].residual.values.copy()


@given(blocks)
def test_each_form_is_its_definition(x):
    groups, close = np.split(x, range(16, x.size, 16)), np.testing.assert_allclose
    assert (through(x, FP16()) == x.clip(-65504, 65504).astype(np.float16)).all()
    assert (through(x, BF16()) == x.astype(ml_dtypes.bfloat16)).all()
    assert (through(x, TwoBit(2)) == 2 * np.sign(x) * (abs(x) >= 2)).all()
    steps = np.concatenate([np.full(g.size, abs(g).max() / 127) for g in groups])
    assert (abs(through(x, Int8(16)) - x) <= 0.501 * steps + 1e-37).all()
    signs = [np.where(g >= 0, 1, -1) * abs(g).mean(dtype=float) for g in groups]
    close(through(x, OneBit(16)), np.concatenate(signs), rtol=1e-5, atol=1e-44)
    top, count = through(x, TopK(0.25)), -(-x.size // 4)
    assert ((top == x) | (top == 0)).all()
    assert sorted(abs(top)) == [0] * (x.size - count) + sorted(abs(x))[-count:]


@settings(max_examples=1500)
@given(st.sampled_from(KINDS), st.integers(1, 70), st.data())
def test_a_damaged_block_is_refused_or_stays_within_its_array(how, size, data):
    payload = bytearray(packing.pack(noise(size), how))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(payload)))
        payload[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    form, guarded = packing.FORMS[type(how)].number, np.full(size + 256, 7, np.float32)
    with contextlib.suppress(ProtocolError):
        packing.unpack(
            data.draw(st.just(form) | st.integers(1, 9)), bytes(payload), guarded[128:-128]
        )
    assert (guarded[:128] == 7).all()
    assert (guarded[-128:] == 7).all()


@pytest.mark.parametrize(
    ("form", "payload"),
    [
        (6, np.uint32([1, 8, 0])),  # a position past the end
        (6, np.uint32([2**32 - 1, 0, 0])),
        (6, np.uint32([1, 0, 0x7FC00000])),  # NaN
        (3, np.uint32([0, 0, 0, 0])),  # groups of none
        (3, np.uint32([16, 0x7F7FFFFF, 0x7F7F7F7F, 0])),  # it overflows
        (1, np.uint16([0] * 9)),
        (99, np.uint8([0])),
    ],
)
async def test_a_server_refuses_a_malformed_block(serve, form, payload):
    ps = await (job := await serve()).join(ones(8), **ADD)
    (session := ps._member.session).links[0].close(aps.ApsError())
    async with wire(job.address) as data:
        await data.greet("data", session.id)
        data.send(pack(OPEN, 0, 1, 0, 0, 0, 0), pack(GRAD, form, 1, 2, 0, payload.nbytes, 0))
        data.send(payload.tobytes())
        await data.receive()
        assert isinstance(await data.receive(), Refused)
    assert (await job.read(zeros(8)) == 1).all()


@pytest.mark.parametrize("name", NAMES)
async def test_fewer_bytes_go_and_nothing_is_lost(serve, device, name):
    job, size = await serve(2, device=device), 3 * BLOCK + 77
    ps = await job.join(param := noise(size), grad := zeros(size), compression=name, **ADD)
    assert (await job.read(param) == noise(size)).all()
    received, total = (
        sum(server.roles.primary.metrics.received for server in job.servers),
        noise(size),
    )
    for step in 1, 2, 3:
        grad[:] = noise(size, step)
        total += grad
        await ps.step()
    received = sum(server.roles.primary.metrics.received for server in job.servers) - received
    assert 3 * grad.nbytes / received >= NAMES[name]
    assert residual(ps).any()
    np.testing.assert_allclose(param + residual(ps), total, atol=1e-5)


@pytest.mark.usefixtures("transport")
async def test_a_resend_repeats_its_bytes(serve, proxy):
    job, size, rng = await serve(), 24 * BLOCK, random.Random(0)
    link = await proxy(job.address, lifetime=lambda: rng.randrange(2**20, 2**23))
    options = {"compression": "int8", "pull_dtype": "bfloat16", **ADD}
    params, grad = {"calm": zeros(size), "rough": zeros(size)}, noise(size)
    for (table, param), address in zip(params.items(), (job.address, link.address), strict=True):
        ps = await job.join(param, grad, table=table, address=address, **options)
        for _ in range(3):
            await ps.step()
    assert link.cuts > 3
    assert (params["calm"] == params["rough"]).all()


@pytest.mark.parametrize("check_finite", [True, False])
@pytest.mark.parametrize("name", NAMES)
async def test_nan_never_enters_a_residual(serve, name, check_finite):
    options = {"compression": name, "check_finite": check_finite, **ADD}
    ps = await (await serve()).join(param := zeros(300), grad := noise(300), **options)
    await ps.step()
    before = param.copy(), residual(ps)
    for poison in np.nan, -np.inf:
        grad[-1] = poison
        with pytest.raises(aps.NonFiniteError):
            await ps.step()
        np.testing.assert_array_equal((param, residual(ps)), before)
    grad[-1] = 3e38  # too large to scale, so its block goes as it is
    await ps.step()
    assert (param[-1], np.isfinite(residual(ps)).all()) == (np.float32(3e38), True)


async def test_mxnets_two_bits_apply_to_pushes_alone(serve):
    store = await (await serve()).store(compression=TwoBit(0.5), optimizer=aps.Assign())
    await store.init(["w", "n"], [first := np.float32([0.1, 0.2, 0.3]), np.int64([0])])
    assert (await store.pull("w") == first).all()
    for expected in [0, -0.5, 0.5], [0.5, -0.5, 0.5], [0, -0.5, 0.5]:
        await store.pushpull("w", np.float32([0.3, -0.6, 9]), out := zeros(3))
        assert out.tolist() == expected
    await store.assign("w", first)
    await store.push("n", np.int64([2**40 + 1]))
    assert [(await store.pull("w")).tolist(), await store.pull("n")] == [first.tolist(), 2**40 + 1]


async def test_an_absent_tensor_adds_nothing_to_a_round_and_keeps_its_residual(serve):
    job, options = await serve(), {"consistency": aps.Sync("sum"), "workers": 2, **ADD}
    grads = {"a": np.float32([1, 3]), "b": np.float32([8, 4])}
    param, other = ({"a": zeros(2), "b": zeros(2)} for _ in range(2))
    signs = await job.join(param, grads, compression="1bit", **options)
    plain = await job.join(other, {"a": ones(2)}, **options)
    await asyncio.gather(signs.step(), plain.step())
    assert (param["a"].tolist(), residual(signs).tolist()) == ([5, 5], [-3, -1, 4, 0])
    grads["a"] = None
    await asyncio.gather(signs.step(), plain.step())
    assert (param["a"].tolist(), residual(signs).tolist()[:2]) == ([6, 6], [-3, -1])


async def test_weights_are_never_compressed(serve):
    ps = await (job := await serve()).join(param := zeros(99), compression="1bit")
    for seed, send in enumerate(
        [ps.send_param, ps.average, lambda: ps.exchange(0, server_alpha=1)]
    ):
        param[:] = noise(99, seed)
        await send()
        np.testing.assert_allclose(await job.read(param), noise(99, seed), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
async def test_bfloat16_pulls_round_the_copy_and_not_the_table(serve, device, dtype):
    job, size = await serve(2, device=device), 2 * BLOCK + 6
    await job.join(first := noise(size).astype(dtype), **ADD)
    param, grad = (
        np.zeros((2, size // 2), dtype, order="F"),
        np.full((2, size // 2), 1 / 1024, dtype),
    )
    await job.join(first.reshape(param.shape), table="t", **ADD)
    ps = await job.join(param, grad, table="t", pull_dtype="bfloat16", compression="bf16")
    assert (param.ravel() == first).all()
    sent = sum(server.roles.primary.metrics.sent for server in job.servers)
    await ps.step()
    assert sum(server.roles.primary.metrics.sent for server in job.servers) - sent == 2 * size
    exact = await job.read(param, table="t")
    assert (exact.ravel() == first + grad.ravel()).all()
    rounded = exact.astype(np.float32).astype(ml_dtypes.bfloat16)
    assert (param == (exact if dtype == np.float16 else rounded)).all()


async def test_an_average_is_not_rounded_since_it_is_sent_back(serve):
    ps = await (await serve()).join(param := ones(3), pull_dtype="bfloat16")
    for _ in range(4):
        param += 1 / 1024
        await ps.average()
    assert (param == 1 + 4 / 1024).all()


def test_no_payload_is_longer_than_its_block():
    values = noise(BLOCK)
    assert all(len(packing.pack(values, how)) <= values.nbytes for how in (*KINDS, TopK(0.5)))


async def test_a_backup_decodes_the_same(fleet):
    job = await fleet(shards=1, backups=1)
    await job.add(2)
    param, grad = zeros(2 * BLOCK), noise(2 * BLOCK)
    async with aps.Client(param, grad, address=job.address, compression="topk", **ADD) as ps:
        await job.backup(0)
        await ps.step()
        await job.strike(0)
        await ps.step()
        assert (param + residual(ps) == 2 * grad).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: aps.Client(zeros(1), address="h:1", compression="int4"),
        lambda: aps.KVStore(address="h:1", compression=TopK),
        lambda: aps.Client(zeros(1), address="h:1", pull_dtype="int8"),
        lambda: TopK(1),
        lambda: TwoBit(0),
        lambda: Int8(1),
        lambda: OneBit(2**20),
    ],
)
def test_a_bad_setting_says_what_it_must_be(make):
    with pytest.raises(aps.UsageError, match="must be"):
        make()
