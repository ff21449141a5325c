"""Sync and Bounded, as workers come, go, die and freeze."""

import asyncio
import json
import random
import signal
import subprocess

import numpy as np
import pytest
import torch

import aps
from aps.base.limits import WINDOW
from aps.base.processes import python
from tests.support.children import answer, worker_process
from tests.support.jobs import BLOCK, MOMENT, eventually, ones, until_waiting, zeros

SYNC = {"consistency": aps.Sync(), "optimizer": aps.Add()}


async def steps(ps, count):
    for _ in range(count):
        await ps.step()


@pytest.mark.parametrize("reduce", ["mean", "sum"])
async def test_parts_of_a_batch_are_the_same_as_the_whole(serve, device, reduce):
    job, size, rng = await serve(2, device=device), 3 * BLOCK + 1, np.random.default_rng(0)
    crew = await job.crew(3, size, consistency=aps.Sync(reduce), optimizer=aps.Adam(0.1, eps=1))
    want = torch.zeros(size, requires_grad=True)
    reference = torch.optim.Adam([want], 0.1, eps=1)
    for version in 1, 2, 3:
        for ps in crew:
            ps.grad[:] = rng.standard_normal(size)
        want.grad = torch.tensor(getattr(np, reduce)([ps.grad for ps in crew], axis=0))
        reference.step()
        await asyncio.gather(*(ps.step() for ps in crew))
        np.testing.assert_allclose(crew[0].param, want.detach(), atol=1e-6)
        assert all((ps.param == crew[0].param).all() for ps in crew)
        assert {(ps.version, ps.staleness) for ps in crew} == {(version, 0)}


async def test_one_of_two_workers_says_whom_it_waits_for(serve, caplog, monkeypatch):
    monkeypatch.setattr("aps.clientside.control_link.FIRST_NOTICE", 0)
    job, text = await serve(2), "in round 1 of 'params' for 1 of 2 workers that have yet to join"
    [first] = await job.crew(1, 4, workers=2, **SYNC)
    step = asyncio.create_task(first.step())
    await eventually(lambda: f"w0 is waiting {text}" in caplog.text)
    status = python("aps", "status", job.address)
    assert f"w0 is waiting {text}" in subprocess.check_output(status, text=True)
    assert json.loads(subprocess.check_output([*status, "--json"]))["workers"][0]["waiting"] == text
    second = await job.join(zeros(4), 3 * ones(4), name="late")
    await until_waiting(job.address, "w0", "for late")
    await asyncio.gather(step, second.step())
    assert (first.param == 2).all()


async def test_a_worker_can_give_up_on_a_round_and_leave(serve):
    job = await serve(2)
    [ps] = await job.crew(1, 4, workers=2, **SYNC)
    step = asyncio.create_task(ps.step())
    await until_waiting(job.address, "w0")
    step.cancel()
    await ps.stop()
    assert not (await job.read(ones(4))).any()


async def test_workers_with_3_and_5_batches_meet_at_a_barrier(serve, device):
    job = await serve(2, device=device)
    crew = await job.crew(2, 3 * BLOCK, **SYNC)

    async def work(ps, batches):
        await steps(ps, batches)
        await ps.barrier()
        await ps.step()

    await asyncio.gather(work(crew[0], 3), work(crew[1], 5))
    assert {*crew[0].param, *crew[1].param} == {3 * 1.5 + 2 * 2 + 1.5}


@pytest.mark.usefixtures("transport")
async def test_a_pull_follows_its_round_block_by_block(serve, proxy):
    job, size = await serve(), 8 * BLOCK
    link = await proxy(job.address)
    fast, slow = await job.crew(2, size, address=link.address, **SYNC)
    await fast.send_grad()
    link.stall("up", after=4 * size // 2)
    pull, step = fast.recv_param(), asyncio.create_task(slow.step())
    await eventually(lambda: fast.param[3 * BLOCK - 1] == 1.5)
    assert fast.param[-1] == 0
    link.flow()
    await asyncio.gather(pull, step)


async def test_pushes_queued_ahead_go_into_later_rounds(serve, device):
    job, size = await serve(device=device), (WINDOW + 3) * BLOCK
    fast, slow = await job.crew(2, size, **SYNC)
    for _ in range(3):
        fast.send_grad()
    fast.recv_param()
    for version in 1, 2, 3:
        await slow.step()
        assert set(slow.param) == {1.5 * version}
    await fast.wait()
    assert set(fast.param) == {4.5}


@pytest.mark.parametrize("fate", ["cut off", "frozen"])
@pytest.mark.usefixtures("transport")
@pytest.mark.long
async def test_a_worker_lost_mid_push_only_changes_some_divisors(serve, proxy, device, fate):
    job, size = await serve(device=device, evict_after=2 * MOMENT), 8 * BLOCK
    link, crew = await proxy(job.address), await job.crew(2, size, workers=3, **SYNC)
    lost = await job.join(zeros(size), 6 * ones(size), address=link.address, timeout=4 * MOMENT)
    link.stall("up", after=4 * 3.5 * BLOCK)
    push = lost.send_grad()
    await link.stalled.wait()
    cursors = job.servers[0].store.table(1).cursors  # a reset would drop what it has yet to read
    await eventually(lambda: cursors[lost._member.session.id].block == 3)
    link.refusing = True
    if fate == "frozen":
        lost._member.session._control._channels[0]._beat = lambda stream: None
    else:
        link.cut()
    await asyncio.gather(*(ps.step() for ps in crew))
    for ps in crew:
        assert [set(block) for block in ps.param.reshape(-1, BLOCK)] == [{3}] * 3 + [{1.5}] * 5
    link.refusing = False
    with pytest.raises(aps.UnavailableError):
        await push


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_process_that_is_killed_or_frozen_strands_nobody(serve, family, number):
    job, size = await serve(2, evict_after=2 * MOMENT), 40 * BLOCK
    crew = await job.crew(2, size, workers=3, **SYNC)
    victim = await worker_process(family, job.address, size)
    await answer(victim, "send_grad()")
    victim.send_signal(number)
    await asyncio.gather(*(steps(ps, 2) for ps in crew))
    assert (crew[0].param == crew[1].param).all()
    assert set(np.round(crew[0].param, 2).astype(float).round(2)) <= {3, 2.83}


async def test_workers_that_join_and_leave_at_any_moment_see_identical_rounds(serve):
    job, size, seen, rng = await serve(3), 4 * BLOCK, {}, random.Random(0)

    async def work(grad):
        for _ in range(6):
            param = zeros(size)
            async with job.client(param, grad * ones(size), **SYNC) as ps:
                for _ in range(rng.randrange(1, 6)):
                    await ps.step()
                    [value] = set(param[:: BLOCK // 2])
                    assert seen.setdefault(ps.version, value) == value

    await asyncio.gather(*(work(grad) for grad in (1, 3, 8)))
    assert len(seen) < 70


async def test_an_evicted_worker_does_not_wait_for_those_that_have_finished(serve):
    job = await serve(2)
    first, second = await job.crew(2, 4, **SYNC)
    await asyncio.gather(first.step(), second.step())
    await job.evict(second)
    await first.stop()
    await second.step()
    assert set(second.param) == {3.5}


async def test_two_calls_can_wait_for_the_same_round(serve):
    job = await serve(2)
    first, second = await job.crew(2, 4, consistency=aps.Sync(), optimizer=aps.SGD(lr=1))
    first.send_grad()
    both = asyncio.gather(first.configure(lr=0), first.snapshot())
    await eventually(lambda: len(job.servers[1].store.table(1).watchers) == 2)
    await second.send_grad()
    assert await both == [None, 1]


async def test_a_worker_that_made_no_table_leaves_no_mode(serve):
    job = await serve()
    with pytest.raises(aps.NonFiniteError):
        await job.join(np.nan * ones(2), consistency=aps.Sync())
    assert (await job.join(ones(2), consistency=aps.Async())).rank == 0


@pytest.mark.usefixtures("transport")
async def test_rounds_are_exact_through_cut_connections(serve, proxy):
    job, rng = await serve(2), random.Random(0)
    links = [await proxy(a, lifetime=lambda: int(2 ** rng.uniform(16, 23))) for a in job.addresses]
    crew = await job.crew(2, 6 * BLOCK, address=[link.address for link in links], **SYNC)
    await asyncio.gather(*(steps(ps, 20) for ps in crew))
    assert {*crew[0].param, *crew[1].param} == {30}
    assert min(link.cuts for link in links) > 20


@pytest.mark.parametrize("check_finite", [True, False])
@pytest.mark.parametrize("mode", [aps.Sync(), aps.Bounded(0)], ids=repr)
async def test_a_poisoned_gradient_strands_nobody(serve, mode, check_finite):
    job = await serve(2)
    good, bad = await job.crew(2, 4, check_finite=check_finite, **{**SYNC, "consistency": mode})
    bad.grad[:] = np.nan
    outcomes = await asyncio.gather(good.step(), bad.step(), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), aps.NonFiniteError]
    assert {*good.param, *bad.param} == {1}


async def test_a_missing_gradient_counts_as_zero_unless_all_are_missing(serve, device):
    job, shapes = await serve(device=device), {"both": 3, "one": 3 * BLOCK, "neither": 3}
    options = {"consistency": aps.Sync(), "optimizer": aps.SGD(1, weight_decay=1), "workers": 2}
    param = {name: ones(size) for name, size in shapes.items()}
    first = await job.join(param, {"both": ones(3), "one": ones(3 * BLOCK)}, **options)
    second = await job.join({n: v.copy() for n, v in param.items()}, {"both": ones(3)}, **options)
    await asyncio.gather(first.step(), second.step())
    assert [set(values) for values in param.values()] == [{-1}, {-0.5}, {1}]


async def test_configure_and_send_param_come_after_the_workers_own_round(serve):
    job = await serve(2)
    first, second = await job.crew(2, 4, consistency=aps.Sync(), optimizer=aps.SGD(lr=1))
    first.send_grad()
    configuring = asyncio.create_task(first.configure(lr=0))
    await until_waiting(job.address, "w0")
    await asyncio.gather(configuring, second.step())
    await asyncio.gather(first.step(), second.step())
    assert {*first.param, *second.param} == {-1.5}
    await first.configure(lr=1)
    first.param[:] = 7
    await asyncio.gather(first.send_grad(), first.send_param(), second.send_grad())
    assert set(await job.read(zeros(4))) == {7}


async def test_a_bounded_worker_is_at_most_so_far_ahead(serve, device):
    job = await serve(2, device=device)
    fast, slow = await job.crew(2, 3 * BLOCK, consistency=aps.Bounded(2), optimizer=aps.Add())
    await steps(fast, 2)
    third = asyncio.create_task(fast.step())
    assert await until_waiting(job.address, "w0") == "in round 1 of 'params' for w1"
    await slow.step()
    await third
    assert (set(fast.param), slow.staleness) == ({5}, 3)
    joiner = await job.join(zeros(3 * BLOCK), ones(3 * BLOCK), name="joiner")
    await steps(joiner, 2)  # it starts level with the slowest
    fourth = asyncio.create_task(joiner.step())
    await until_waiting(job.address, "joiner", "for w1")
    await slow.stop()
    await fourth


@pytest.mark.parametrize("mode", [aps.Async(), aps.Bounded(1), aps.Sync("sum")], ids=repr)
async def test_a_conflicting_mode_changes_nothing(serve, mode):
    job = await serve(2)
    [first] = await job.crew(1, 4, workers=2, **SYNC)
    step = asyncio.create_task(first.step())
    with pytest.raises(aps.MismatchError, match=rf"Sync.*mean.*asks for {type(mode).__name__}"):
        await job.join(zeros(4), consistency=mode)
    other = await job.join(zeros(4), ones(4), table="other", consistency=mode, optimizer=aps.SGD(1))
    await other.step()
    await asyncio.gather(step, (await job.join(zeros(4), 3 * ones(4))).step())
    assert (set(first.param), set(await job.read(zeros(4), table="other"))) == ({2}, {-1})


@pytest.mark.parametrize("make", [lambda: aps.Bounded(-1), lambda: aps.Sync("max")])
def test_a_bad_mode_is_refused_where_it_is_made(make):
    with pytest.raises(aps.UsageError):
        make()
