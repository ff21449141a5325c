"""A round that is still open when its job stops, or when a worker leaves it."""

import asyncio

import numpy as np
import pytest

import aps
from aps.kernels.cpu import CpuBackend
from aps.store.rounds import Rounds
from tests.support.jobs import BLOCK, Job, eventually, ones, until_waiting, zeros

SIZE = 6 * BLOCK + 5
ADAM = {"optimizer": aps.Adam(lr=0.1), "consistency": aps.Sync()}


async def open_round(job, **options):
    """One whole round, and then two of three workers' pushes."""
    crew = await job.crew(3, SIZE, **options)
    await asyncio.gather(*(ps.step() for ps in crew))
    crew[0].grad[:] = -7
    await asyncio.gather(crew[0].send_grad(), crew[1].send_grad())
    return crew


async def one_more_step(job):
    [ps] = await job.crew(1, SIZE, **ADAM)
    await ps.step()
    return ps.param, ps.version


async def test_a_clean_stop_saves_it_as_if_the_late_worker_had_left(serve, device, tmp_path):
    async with Job(2, device=device, checkpoint_dir=tmp_path) as job:
        await open_round(job, **ADAM)
        await job.on_servers(job.servers[1].roles.primary.save())
    for ps in reversed(await open_round(reference := await serve(device=device), **ADAM)):
        await ps.stop()
    restored = await serve(3, device=device, checkpoint_dir=tmp_path)
    (found, version), (expected, _) = await one_more_step(restored), await one_more_step(reference)
    np.testing.assert_array_equal(found, expected)
    assert version == 3


async def test_saving_it_changes_nothing_for_a_job_that_goes_on(serve, tmp_path):
    params = []
    for stopped in False, True:
        job = await serve(checkpoint_dir=tmp_path / str(stopped))
        crew, primary = await open_round(job, **ADAM), job.servers[0].roles.primary

        async def save_and_go_on(primary=primary):
            await primary.save()
            primary.shard.events.take_over()

        if stopped:
            await job.on_servers(save_and_go_on())
        await crew[2].step()
        params.append(crew[2].param)
    np.testing.assert_array_equal(*params)


async def test_a_worker_that_leaves_costs_the_loop_no_arithmetic_at_once(serve, monkeypatch):
    job, applied, apply = await serve(), [], CpuBackend.apply
    crew = await open_round(job, optimizer=aps.Add(), consistency=aps.Sync("sum"))
    monkeypatch.setattr(CpuBackend, "apply", lambda *a: (applied.append(1), apply(*a)))
    primary = job.servers[0].roles.primary

    async def leave():
        applied.clear()
        primary.shard.events.lead.end(crew[2]._member.session.id, "the test says so")
        primary.shard.events.carry_out()
        return len(applied), job.servers[0].store.table(1).shard.versions.copy()

    assert await job.on_servers(leave()) == (0, [2] * 7)
    await crew[0].recv_param()
    assert (crew[0].param == 6 - 7 + 2).all()


@pytest.mark.parametrize("leaves", ["before", "after"])
async def test_a_snapshot_has_the_round_only_if_it_closed_before_the_cut(
    serve, proxy, monkeypatch, leaves
):
    monkeypatch.setattr(
        "aps.serverside.overflow.Overflows.tick", lambda *a: None
    )  # it would touch blocks
    job, size = await serve(), 60 * BLOCK
    link = await proxy(job.address)
    early, late = await job.crew(2, size, optimizer=aps.Add(), consistency=aps.Sync("sum"))
    reader = await job.join(seen := ones(size), readonly=True, address=link.address)
    await asyncio.gather(early.step(), late.step())
    await early.send_grad()
    if leaves == "before":
        await late.stop()
    link.stall("down", after=0)
    snapshot = asyncio.create_task(reader.snapshot())
    await link.stalled.wait()
    await late.stop()
    await early.step()
    link.flow()
    assert (await snapshot, set(seen)) == ((2, {4}) if leaves == "before" else (1, {3}))


async def test_keys_at_rest_are_not_visited(serve, monkeypatch):
    job, visits, hold_up = await serve(), [], Rounds.hold_up
    options = {"optimizer": aps.Add(), "consistency": aps.Sync(), "workers": 2}
    early, _ = [await job.store(name=name, **options) for name in ("early", "late")]
    await early.init(list(range(300)), [zeros(2)] * 300)
    await eventually(lambda: not job.servers[0].store.round_index.stale)
    monkeypatch.setattr(Rounds, "hold_up", lambda rounds: (visits.append(1), hold_up(rounds))[1])
    monkeypatch.setattr(Rounds, "skip", None)
    await early.init("one more", zeros(2))
    await early.push(7, ones(2))
    assert "[7]" in await until_waiting(job.address, "early", "late")
    assert len(visits) < 10
