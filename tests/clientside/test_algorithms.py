"""Exchanges, averages, and the algorithms on top of them, against NumPy."""

import asyncio
import random

import numpy as np
import pytest

import aps
from aps.base.limits import WINDOW
from aps.demo import model
from aps.kernels.cpu import CpuBackend
from aps.protocol import messages as m
from aps.protocol.frames import EXCHANGE
from aps.spec.layout import Layout
from aps.store.rulebook import Rulebook
from aps.store.store import Store
from tests.support.jobs import BLOCK, ones, until_waiting, zeros


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("server_alpha", [None, 0.5])
async def test_an_exchange_uses_the_values_from_before_it(serve, device, dtype, server_alpha):
    job, rng = await serve(2, device=device), np.random.default_rng(0)
    centre, w = rng.integers(-64, 64, (2, 3, BLOCK + 1)).astype(dtype)
    param = np.asfortranarray(centre)
    ps = await job.join(param)
    param[...] = w
    await ps.exchange(0.25, server_alpha=server_alpha)
    np.testing.assert_array_equal(param, w - 0.25 * (w - centre))
    np.testing.assert_array_equal(await job.read(w), centre + (server_alpha or 0.25) * (w - centre))
    assert ps.version == 1


@pytest.mark.usefixtures("transport")
@pytest.mark.long
async def test_exchanges_conserve_the_total_through_cut_connections(serve, proxy, device):
    job, size, rng = await serve(device=device), (WINDOW + 5) * BLOCK, random.Random(0)
    link = await proxy(job.address, lifetime=lambda: int(2 ** rng.uniform(16, 25)))
    crew = await job.crew(2, size, address=link.address)

    async def work(ps):
        for _ in range(4):
            ps.param += 256
            await ps.exchange(0.5)

    await asyncio.gather(*map(work, crew))
    assert set(crew[0].param + crew[1].param + await job.read(zeros(size))) == {8 * 256}
    assert link.cuts > 8
    assert max(len(c.replies) for c in job.servers[0].store.table(1).cursors.values()) == WINDOW


def test_a_window_of_replies_is_kept_however_late_the_device_delivers_them(monkeypatch):
    layout = Layout("float32", ("w",), ((2 * WINDOW * BLOCK,),))
    store = Store(CpuBackend(), Rulebook(), 2**30)
    store.apply(m.Admitted(1, False))
    store.apply(m.Declared(1, m.Declaration("t", layout, None), 1, None))
    store.apply(m.Equip(1, "exchange", ()))
    cursor = store.cursor(1, table := store.table(1))
    store.agree(table, cursor, m.Terms(1, 1, alphas=(0.5, 0.5)))
    late, fetch = [], store.backend.fetch
    monkeypatch.setattr(store.backend, "fetch", lambda *arguments: late.append(arguments))
    for length in table.shard.lengths:
        (slot := store.backend.take()).landing(length, 0)[0][:] = bytes(length)
        table.write(cursor, EXCHANGE, slot, 0)
    cursor.replies[WINDOW] = b"the primary's"  # as a backup gets when it has caught up
    for arguments in late:
        fetch(*arguments)
    assert list(cursor.replies) == list(range(WINDOW, 2 * WINDOW))
    assert cursor.replies[WINDOW] == b"the primary's"


@pytest.mark.parametrize("check_finite", [True, False])
async def test_a_poisoned_exchange_leaves_both_sides_as_they_were(serve, check_finite):
    job = await serve()
    [ps] = await job.crew(1, 2, check_finite=check_finite)
    ps.param[:] = 4, np.inf
    with pytest.raises(aps.NonFiniteError):
        await ps.exchange(0.5)
    assert ps.param.tolist() == [4, np.inf]
    ps.param[:] = 4
    await ps.exchange(0.5)
    assert ps.param.tolist() == [2, 2]


@pytest.mark.parametrize("mode", [aps.Async(), aps.Sync("sum")], ids=repr)
async def test_an_average_is_weighted_and_waits_for_every_worker(serve, device, mode):
    job, size, rng = await serve(2, device=device), 3 * BLOCK, np.random.default_rng(0)
    crew = await job.crew(3, size, consistency=mode)
    for version, weights in enumerate([(1, 1, 1), (0.5, 0, 7)], 1):
        for ps in crew:
            ps.param[:] = rng.standard_normal(size)
        want = np.average([ps.param for ps in crew], axis=0, weights=weights)
        early = asyncio.gather(crew[0].average(weights[0]), crew[1].average(weights[1]))
        await until_waiting(job.address, "w0", f"round {version} of 'params' for w2")
        await asyncio.gather(early, crew[2].average(weights[2]))
        np.testing.assert_allclose(await job.read(zeros(size)), want, atol=1e-6)
        assert all((ps.param == crew[0].param).all() and ps.version == version for ps in crew)


async def test_an_average_goes_on_without_the_poisoned_the_departed_and_the_resting(serve):
    job = await serve(2)
    crew = await job.crew(5, 4)
    for ps, value in zip(crew, (1, 3, np.nan, 50, 60), strict=True):
        ps.param[:] = value
    resting = asyncio.create_task(crew[3].barrier())
    averages = asyncio.gather(*(ps.average() for ps in crew[:3]), return_exceptions=True)
    await until_waiting(job.address, "w0", "for w4")
    await crew[4].stop()
    assert [type(outcome) for outcome in await averages] == [type(None)] * 2 + [aps.NonFiniteError]
    assert {*crew[0].param, *crew[1].param, *crew[2].param} == {2}
    await asyncio.gather(resting, *(ps.barrier() for ps in crew[:3]))


@pytest.mark.parametrize(
    ("options", "call", "complaint"),
    [
        ({"consistency": aps.Sync()}, lambda ps: ps.exchange(0.5), "needs Async"),
        ({"consistency": aps.Bounded(1)}, lambda ps: ps.average(), "needs Async"),
        ({}, lambda ps: ps.exchange(1.5), "from 0 to 1"),
        ({}, lambda ps: ps.average(-1), "at least 0"),
        ({"optimizer": aps.SGD()}, lambda ps: aps.Stepper(ps, aps.Downpour()), "Downpour.*SGD"),
        ({}, lambda ps: ps.average(1e-50), "0, or from 1e-15"),
        ({}, lambda ps: aps.Stepper(ps, aps.EASGD(0)), "every must be"),
        ({}, lambda ps: aps.Stepper(ps, aps.EASGD), "use aps"),
    ],
)
async def test_a_call_that_does_not_suit_changes_nothing(serve, options, call, complaint):
    job = await serve()
    ps = await job.join(ones(2), **options)
    with pytest.raises(aps.ApsError, match=complaint):
        await call(ps)
    assert await ps.snapshot() == 0


async def test_downpour_adds_each_workers_own_updates(serve):
    job = await serve(2)
    crew = await job.crew(2, 3 * BLOCK)
    steppers = [aps.Stepper(ps, aps.Downpour(every=2)) for ps in crew]
    history = []
    for _ in range(3):
        for ps, stepper in zip(crew, steppers, strict=True):
            ps.param += ps.grad
            history.append((await stepper.step(), *set(ps.param)))
    assert history == [(False, 1), (False, 2), (True, 2), (True, 6), (False, 3), (False, 8)]
    for stepper in steppers * 2:
        await stepper.finish()
    assert set(await job.read(crew[0].param)) == {9}


@pytest.mark.usefixtures("transport")
async def test_a_cancelled_downpour_step_still_adds_only_its_updates(serve, proxy):
    job, size = await serve(), 3 * WINDOW * BLOCK
    link, param = await proxy(job.address), 100 * ones(size)
    ps = await job.join(param, address=link.address)
    stepper = aps.Stepper(ps, aps.Downpour())
    param += 1
    link.stall("up", after=4 * BLOCK)
    step = asyncio.create_task(stepper.step())
    await link.stalled.wait()
    step.cancel()
    await asyncio.wait([step])
    link.flow()
    await stepper.step()
    assert (param == 101).all()


async def test_easgd_shares_its_pull_between_the_workers(serve):
    job = await serve()
    first, *_ = await job.crew(3, 2)
    first.param += 10
    await aps.Stepper(first, aps.EASGD(every=1)).step()
    np.testing.assert_allclose([first.param[0], (await job.read(zeros(2)))[0]], [7, 3])


@pytest.mark.parametrize(
    "algorithm", [aps.Downpour(), aps.Downpour(4), aps.EASGD(4), aps.Averaging(7)], ids=repr
)
async def test_a_single_worker_learns(serve, algorithm):
    job, rng = await serve(2), np.random.default_rng(0)
    (images, labels), held_out = model.load_digits()
    weights, grad, remote = model.new_weights(rng), model.new_weights(rng), algorithm.every == 1
    ps = await job.join(weights, grad, optimizer=aps.SGD(lr=0.3) if remote else None)
    stepper = aps.Stepper(ps, algorithm)
    for batch in rng.integers(len(labels), size=(400, 32)):
        model.backward(weights, images[batch], labels[batch], out=grad)
        for name in () if remote else weights:
            weights[name] -= 0.3 * grad[name]
        await stepper.step()
    await stepper.finish()
    assert model.accuracy(await job.read(weights), held_out) > 0.9
