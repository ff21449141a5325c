"""A primary is lost, and workers see only a pause."""

import asyncio
import contextlib
import json
import signal
import subprocess

import numpy as np
import pytest

import aps
from aps.base.address import parse
from aps.base.processes import python
from aps.store.image import image_of
from tests.support.jobs import BLOCK, eventually, ones, until_waiting, zeros

ADD = {"optimizer": aps.Add()}


@contextlib.asynccontextmanager
async def training(address, count, size, **options):
    """Workers that step without a pause. At the end, every step must be there exactly once."""
    stop, steps, params = asyncio.Event(), [0] * count, [zeros(size) for _ in range(count)]

    async def work(rank):
        options.update(address=address, workers=count, **ADD)
        async with aps.Client(params[rank], ones(size), **options) as ps:
            while not stop.is_set():
                await ps.step()
                steps[rank] += 1
            await ps.barrier()
            await ps.recv_param()

    async def progress():
        before = steps.copy()
        await eventually(
            lambda: all(now > then + 2 for now, then in zip(steps, before, strict=True))
        )

    async with asyncio.TaskGroup() as group:
        for rank in range(count):
            group.create_task(work(rank))
        await progress()
        yield progress
        await progress()
        stop.set()
    assert all((param == sum(steps)).all() for param in params)


OTHER_MODES = [pytest.param(m, marks=pytest.mark.long) for m in (aps.Async(), aps.Bounded(1))]


@pytest.mark.parametrize("mode", [aps.Sync("sum"), *OTHER_MODES], ids=repr)
async def test_each_primary_is_killed_and_then_the_spare_that_caught_up_takes_over(fleet, mode):
    job = await fleet(shards=2, backups=1)
    await job.add(5)
    async with training(job.address, 2, 5 * BLOCK, consistency=mode) as progress:
        for shard in 0, 0, 1:  # in this order, the one spare can only go to shard 0
            await job.strike(shard)
            await progress()


async def test_a_deposed_primary_that_wakes_up_becomes_the_backup(fleet, monkeypatch):
    monkeypatch.setenv("APS_TOKEN", "between servers too")
    job = await fleet(shards=1, backups=1)
    await job.add(2)
    async with training(job.address, 2, 3 * BLOCK) as progress:
        deposed = await job.strike(0, signal.SIGSTOP)
        await progress()
        deposed.send_signal(signal.SIGCONT)
        assert await job.backup(0) is deposed
        await job.strike(0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.long
async def test_a_primary_goes_on_without_its_backup_and_the_dashboard_warns(fleet, number):
    job = await fleet(shards=1, backups=1)
    await job.add(2)
    async with training(job.address, 1, BLOCK):
        (await job.backup(0)).send_signal(number)
        await eventually(lambda: not job.registry.records[0].backup)
        printed = await asyncio.to_thread(
            subprocess.check_output, python("aps", "status", "--json", job.address)
        )
    assert "no-backup" in [finding["kind"] for finding in json.loads(printed)["findings"]]


async def test_a_new_lead_keeps_ranks_barriers_orders_and_checkpoints(fleet, tmp_path):
    job, plan = await fleet(shards=2, backups=1), aps.Plan(1, 4)
    await job.add(4, f"--checkpoint-dir={tmp_path}/saved")
    options = {"address": job.address, "workers": 2}
    async with (
        aps.Client(zeros(4), name="early", **options) as early,
        aps.Client(zeros(4), **options) as late,
    ):
        controller, batches = await early.controller(plan), []
        while not batches:
            batches += getattr(await controller.next(), "batches", ())
        assert await early.checkpoint() == 1
        waiting = asyncio.create_task(early.barrier())
        await until_waiting(job.registry.records[0].primary.address, "early", "barrier")
        await job.strike(0)
        await asyncio.gather(waiting, late.barrier())
        async for order in controller:
            batches += getattr(order, "batches", ())
        async with (
            aps.Client(zeros(9), address=job.address, table="new"),
            aps.Client(zeros(4), **options) as third,
        ):
            assert (batches, third.rank, await third.snapshot()) == ([0, 1, 2, 3], 2, 0)
        assert (await job.strike(1, signal.SIGTERM)).wait() == 0  # it saves, and hands over
        await late.send_param()
        assert await late.checkpoint() == 3


@pytest.mark.long
async def test_sigterm_to_all_at_once_saves_everything(fleet, tmp_path):
    job, param = await fleet(shards=2, backups=1), zeros(4)
    for level in 1, 2:
        servers = [job.servers[a] for a in await job.add(4, f"--checkpoint-dir={tmp_path}/saved")]
        async with aps.Client(param, ones(4), address=job.address, **ADD) as ps:
            await ps.step()
        assert (param == level).all()
        await job.backup(0), await job.backup(1)
        for server in servers:
            server.terminate()
        assert [server.wait() for server in servers] == [0] * 4


async def test_nothing_leaves_a_primary_until_its_backup_has_it(etcd, serve, monkeypatch):
    options = {"join": parse(etcd.address), "backups": 1}
    job, param = await serve(2, **options), zeros(4)
    ps = await job.join(param, ones(4), address=etcd.address, **ADD)
    reader = await job.join(seen := zeros(4), address=etcd.address, readonly=True)
    feed = job.servers[0].roles.primary.feed
    await eventually(lambda: feed.listed and feed.whole)
    queue, held = job.servers[1].roles.backup._queue, []
    monkeypatch.setattr(queue, "put_nowait", held.append)
    push = ps.send_grad()
    await eventually(lambda: held)
    pull = reader.recv_param()
    await eventually(
        lambda: all(
            peer.stream.held for peer in job.servers[0].roles.primary.connections.data.values()
        )
    )
    assert (push.done(), pull.done(), seen[0]) == (False, False, 0)
    monkeypatch.undo()

    async def release():
        for op in held:
            queue.put_nowait(op)

    await job.on_servers(release())
    await push, await pull
    assert (seen == 1).all()


async def test_a_spare_that_catches_up_under_load_ends_bit_for_bit_the_same(etcd, serve, device):
    options = {"join": parse(etcd.address), "backups": 1, "device": device}
    job, stop = await serve(**options), asyncio.Event()
    rng, sizes = np.random.default_rng(0), {"a": 14 * BLOCK + 1, "b": 9, "c": 5}

    async def work(table, call, **options):
        param, grad = (
            {n: rng.standard_normal(s).astype("f2") for n, s in sizes.items()} for _ in "pg"
        )
        ps = await job.join(param, grad | {"b": None}, address=etcd.address, table=table, **options)
        while not stop.is_set():
            await call(ps)
        await ps.barrier()

    adam = {"optimizer": aps.Adam(lr=0.01, eps=1e-3), "consistency": aps.Sync(), "workers": 2}
    async with asyncio.TaskGroup() as group:
        for _ in range(2):
            group.create_task(work("adam", lambda ps: ps.step(), **adam))
            group.create_task(work("mean", lambda ps: ps.average(), workers=2))
        group.create_task(work("elastic", lambda ps: ps.exchange(0.5)))
        primary = job.servers[0]
        await eventually(
            lambda: sum(t.shard.versions[0] > 1 for t in primary.store.tables.values()) == 3
        )
        spare = await serve(**options)
        await eventually(lambda: primary.roles.primary.feed.listed)
        stop.set()

    async def contents(server):
        found = []
        for table in server.store.tables.values():
            for array in table.shard.arrays:
                for number in range(len(table.shard.blocks)):
                    block = asyncio.get_running_loop().create_future()
                    table.shard.read(number, lambda v, b=block: b.set_result(v.tobytes()), array)
                    found.append(await block)
            state = image_of(table)
            cursors = {
                s: (c.sequence, c.block, c.replies) for s, c in table.cursors.items() if c.begun
            }
            found += [state.versions, state.steps, state.rounds, state.tallies, cursors]
        return found

    gate = primary.roles.primary.feed.gate
    await eventually(lambda: gate.reached == gate.position)
    assert await job.on_servers(contents(primary)) == await spare.on_servers(
        contents(spare.servers[0])
    )


async def test_a_backup_moves_to_another_host_when_one_comes(fleet):
    job = await fleet(shards=1, backups=1)
    await job.add(2)
    async with training(job.address, 1, BLOCK):
        await job.backup(0)
        [elsewhere] = await job.add(1, "--host=127.0.0.2")
        await eventually(
            lambda: getattr(job.registry.records[0].backup, "address", "") == elsewhere
        )
        await job.strike(0)
