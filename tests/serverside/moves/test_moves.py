"""A job that moves ends with the very values of one that stays where it is."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import aps
from aps.base.loops import run_on_thread
from aps.protocol import messages as m
from aps.serverside.moves import plans
from tests.support.jobs import BLOCK, eventually, ones, zeros
from tests.support.moving import Halt, add, drain, offer, shares, survey

SHAPES = {"a": (2 * BLOCK + 5,), "b": (3, 7), "c": (BLOCK,)}


async def train(job, between, mode, **options):
    param = {name: ones(shape) for name, shape in SHAPES.items()}
    grad = {name: zeros(shape) for name, shape in SHAPES.items()}
    rules = {"b": aps.SGD(0.1, momentum=0.9), "*": aps.Adam(0.1)}
    ps = await job.join(param, grad, optimizer=rules, consistency=mode, **options)
    for step, change in enumerate([*between, None]):
        for array in grad.values():
            array[...] = np.random.default_rng(step).normal(size=array.shape)
        ps.reset(param, grad | {"c": None} if step == 1 else grad)  # so its step count is behind
        await ps.step()
        if change:
            await change()
    return param, ps.version


@pytest.mark.parametrize("mode", [aps.Async(), aps.Bounded(1), aps.Sync()])
async def test_values_state_and_step_counts_move(serve, device, mode, monkeypatch):
    monkeypatch.setattr(plans, "_halvings", lambda servers: len(servers) % 4)  # as slow links do
    expected = await train(await serve(device=device), [None] * 4, mode)
    job, added = await serve(2, device=device), []

    async def grow():
        added.append(await add(job))

    changes = grow, grow, lambda: drain(job.servers[1]), lambda: drain(added[0])
    param, version = await train(job, changes, mode)
    assert all(np.allclose(param[name], expected[0][name], atol=1e-6) for name in SHAPES)
    assert (version, await shares(job)) == (5, [0.5, 0.5])


async def test_every_write_of_busy_workers_counts_once(serve, transport):
    job, stopping = await serve(), asyncio.Event()
    crew = await job.crew(3, 3 * BLOCK + 1, optimizer=aps.Add(), check_finite=False)

    async def work(ps):
        steps = 0
        while not stopping.is_set():
            for _ in range(3):  # several are queued when a move comes
                ps.send_grad(), ps.recv_param()
            await ps.wait()
            steps += 3
            assert ps.param.min() >= steps * ps.grad[0]
        return steps * ps.grad[0]

    working = asyncio.gather(*map(work, crew))
    for server in [await add(job) for _ in range(3)]:
        await drain(server)
    stopping.set()
    total = sum(await working)
    assert set(await job.read(crew[0].param)) == {total}


async def test_an_open_round_moves(serve, device):
    job = await serve(device=device)
    fast, slow = await job.crew(2, 2 * BLOCK + 9, optimizer=aps.SGD(1), consistency=aps.Sync())
    await fast.send_grad()
    pull = fast.recv_param()
    await add(job, device=device), await add(job, device=device)
    assert not pull.done()
    await slow.step(), await pull
    assert (set(fast.param), set(slow.param), fast.version) == ({-1.5}, {-1.5}, 1)


async def test_a_held_write_and_its_pull_follow_the_move(serve, monkeypatch):
    job = await serve()
    [ps] = await job.crew(1, 3 * BLOCK, optimizer=aps.Add())
    halt = Halt(monkeypatch, m.Finish)
    await offer(job), await halt.reached()
    step = asyncio.ensure_future(ps.step())
    [connection] = job.servers[0].roles.primary.connections.data.values()
    await eventually(lambda: connection._held)
    halt.go()
    await step
    assert (set(ps.param), await shares(job)) == ({1}, [0.5, 0.5])


async def test_a_client_that_slept_through_moves_finds_the_job(serve):
    job = await serve(2)
    [ps] = await job.crew(1, 10, optimizer=aps.Add())
    await ps.step()

    async def moves():
        await drain(await add(job))
        await add(job), await drain(job.servers[1])

    run_on_thread(moves())  # this loop stands still meanwhile, as a busy worker's does
    await ps.step()
    assert set(ps.param) == {2}


async def test_a_refusal_that_was_on_its_way_is_still_raised(serve):
    job = await serve()
    [ps] = await job.crew(1, 8, optimizer=aps.Add(), check_finite=False, transport="tcp")
    ps.grad[0], stream = np.nan, ps._member.session.links[0].stream
    asyncio.get_running_loop().remove_reader(stream._sock.fileno())
    push = ps.send_grad()
    await eventually(lambda: any(c.refused for c in job.servers[0].store.table(1).cursors.values()))
    await add(job)
    with pytest.raises(aps.NonFiniteError):
        await push


async def test_a_move_waits_for_an_exchanges_replies(serve):
    job = await serve()
    [ps] = await job.crew(1, 2 * BLOCK, transport="tcp")
    await ps.exchange(0.5)
    ps.param[:], stream = 8, ps._member.session.links[0].stream
    asyncio.get_running_loop().remove_reader(stream._sock.fileno())
    exchange = asyncio.ensure_future(ps.exchange(0.5))
    await eventually(lambda: job.servers[0].store.table(1).shard.values.all())
    await offer(job)
    cut = job.servers[0].roles.primary.shard.cuts.checkpoint
    await eventually(lambda: (report := cut.report()) and report.awaited)
    asyncio.get_running_loop().add_reader(stream._sock.fileno(), stream._read)
    await exchange
    await eventually(lambda: len(ps._member.session.links) == 2)
    await ps.exchange(0.5)
    assert set(ps.param) == set(await job.read(ps.param)) == {4}


async def test_a_compressed_write_that_was_held_enters_the_residual_once(serve, monkeypatch):
    job = await serve()
    [ps] = await job.crew(1, 3 * BLOCK, optimizer=aps.Add(), compression="1bit")
    ps.grad[:] = np.random.default_rng(0).normal(size=ps.grad.size)
    await ps.step()
    halt = Halt(monkeypatch, m.Finish)
    await offer(job), await halt.reached()
    step, residual = asyncio.ensure_future(ps.step()), ps._binding.live()._residual
    await eventually(lambda: residual._sent)
    halt.go()
    await step
    np.testing.assert_allclose(ps.param + residual.values, 2 * ps.grad, atol=1e-5)


async def test_fragments_are_the_same_in_every_placement(serve):
    async def run(job, change):
        ps = await job.join(param := zeros(7 * BLOCK + 3), consistency=aps.Sync())
        stepper = aps.Stepper(ps, aps.DiLoCo(every=3, fragments=3))
        for step in range(9):
            param += np.arange(param.size) % 5
            await stepper.step()
            await ps.wait()
            if change and step % 4 == 1:
                await add(job)
        return await job.read(param)

    np.testing.assert_array_equal(await run(await serve(), True), await run(await serve(), False))


async def test_rows_that_change_while_they_are_copied(serve, device, monkeypatch):
    job, count = await serve(2, device=device), 30_000
    stores = [await job.store(), await (await serve(device=device)).store()]

    async def push(seed):
        ids = np.random.default_rng(seed).integers(count, size=9000)
        for store in stores:
            await store.push("t", ones((ids.size, 16)) * seed, rows=ids)

    for store in stores:
        await store.init_rows("t", (count, 16), aps.Adam(0.1))
    await push(1)
    halt = Halt(monkeypatch, m.CopyRows, after=True)
    added = await offer(job)
    await halt.reached()
    await eventually(
        lambda: added.store.staging and added.store.staging.store.table(1).shard._made.all()
    )
    await push(2)  # it returns, so the job trains meanwhile
    for store in stores:
        await store.init("late", ones(3), aps.Add())
    halt.go()
    await eventually(lambda: added.store.index > 0)
    await push(3), await drain(job.servers[1]), await push(4)
    moved, stayed = [await store.pull("t", rows=range(count)) for store in stores]
    np.testing.assert_array_equal(moved, stayed)
    assert (await stores[0].pull("late")).tolist() == [1, 1, 1]
    moves = (await survey(job)).moves
    assert 1 < moves[0].bytes / (count * 16 * 4 * 3 / 3) < 1.5  # a third, and those that changed


async def test_rows_keep_their_step_counts_if_their_rule_changes_in_a_move(serve, monkeypatch):
    job = await serve()
    store = await job.store(optimizer=aps.Assign())
    await store.init_rows("t", (50, 2))
    halt = Halt(monkeypatch, m.CopyRows)
    added, _ = await offer(job), await halt.reached()
    await store.set_optimizer(aps.Adam())
    await store.push("t", ones((50, 2)), rows=range(50))
    halt.go()
    await eventually(lambda: added.store.index > 0)
    assert set(added.store.table(1).shard.counts) == {1}


async def test_the_old_shards_are_freed(serve):
    job = await serve()
    [ps] = await job.crew(1, BLOCK, optimizer=aps.Adam(), consistency=aps.Sync())
    await ps.step()
    old = weakref.ref(job.servers[0].store.table(1).shard)
    gc.disable()
    try:
        await add(job)
        await eventually(lambda: not old(), 5)
    finally:
        gc.enable()


async def test_small_keys_follow_the_shares(serve):
    job = await serve()
    store = await job.store()
    await store.init(keys := list(range(60)), [ones(4) * key for key in keys], aps.Add())
    added = await add(job)
    await store.pushpull(keys, values := [ones(4) for _ in keys])
    assert [value[0] for value in values] == [key + 1 for key in keys]
    assert 20 <= sum(bool(t.shard.blocks) for t in added.store.tables.values()) <= 40


async def test_a_reader_follows_through_a_move(serve):
    job = await serve()
    [ps] = await job.crew(1, 2 * BLOCK, optimizer=aps.Add())
    reader = await job.join(param := zeros(2 * BLOCK), readonly=True)
    versions = reader.follow()
    assert await anext(versions) == 0
    waiting = asyncio.ensure_future(anext(versions))
    await eventually(lambda: job.servers[0].store.table(1).watchers)
    await add(job), await ps.step()
    assert (await waiting, set(param)) == (1, {1})
    await versions.aclose()


async def test_a_moves_cut_is_not_taken_for_a_readers_of_the_same_number(serve, monkeypatch):
    job = await serve()
    [ps] = await job.crew(1, 8, optimizer=aps.Add())
    reader = await job.join(param := ones(8), readonly=True)
    table = reader._binding.live()
    taken = await table.session.ask(m.TakeSnapshot(table.id), m.Taken)
    await ps.step()
    halt = Halt(monkeypatch, m.Progress)
    await offer(job), await halt.reached()
    table.pull(operation := table.begin(), reader._binding.param, taken.cut)
    await operation
    halt.go()
    assert set(param) == {0}


async def test_the_leads_address_is_enough_and_an_old_list_still_works(serve):
    job = await serve(2)
    [ps] = await job.crew(1, 9, optimizer=aps.Add())
    await ps.step()
    assert set(await job.read(ps.param, address=job.addresses[0])) == {1}
    added = await add(job)
    await drain(job.servers[1])
    for address in job.addresses[0], job.address, f"{job.address},{added.address}":
        assert set(await job.read(ps.param, address=address)) == {1}
    with pytest.raises(aps.MismatchError, match=f"list {job.addresses[0]} first"):
        await job.read(ps.param, address=str(added.address))
