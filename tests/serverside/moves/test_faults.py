"""Moves that can't be made, or are struck part of the way, and servers that vanish."""

import asyncio
import shutil
import signal
import threading
from pathlib import Path

import pytest
import safetensors.numpy

import aps
from aps.base import limits, runtime
from aps.base.access import Access
from aps.base.address import Place, parse_one
from aps.base.processes import start_servers
from aps.clientside import resizing
from aps.dashboard.watcher import Watcher
from aps.discovery.directory import Directory
from aps.protocol import messages as m
from aps.serverside.checkpoint.export import export
from tests.support.jobs import BLOCK, Job, eventually, free_port, ones, zeros
from tests.support.moving import Halt, add, drain, offer, shares, survey


async def why(job):
    async def reason():
        return next((each.why for each in (await survey(job)).shares if each.why), None)

    return await eventually(reason)


@pytest.mark.parametrize(
    ("step", "after"), [(m.Stage, False), (m.Progress, False), (m.Fetch, False), (m.Finish, True)]
)
async def test_a_newcomer_that_dies_in_its_move_leaves_the_old_placement(
    serve, monkeypatch, step, after
):
    monkeypatch.setattr("aps.serverside.contacts.PATIENCE", 0.5)
    job = await serve(2)
    [ps] = await job.crew(1, 3 * BLOCK, optimizer=aps.Add())
    halt = Halt(monkeypatch, step, after=after)
    newcomer = await offer(job)
    await halt.reached(), await newcomer.crash()
    stepping = asyncio.ensure_future(ps.step())
    halt.go()
    await stepping
    await eventually(lambda: not any(server.store.staging for server in job.servers))
    assert (set(ps.param), await shares(job)) == ({1}, [0.5, 0.5])


async def test_a_drain_for_which_there_is_no_memory_is_refused(serve):
    job = await serve(2, max_memory=3000)
    [ps] = await job.crew(1, 1000, optimizer=aps.Add())
    with pytest.raises(aps.LimitError, match="the other servers lack 1,000 bytes"):
        await drain(job.servers[1])
    await ps.step()
    await add(job, max_memory=1200), await drain(job.servers[1])
    assert (set(await job.read(ps.param)), await shares(job)) == ({1}, [0.71, 0.29])


async def test_a_share_that_whole_keys_would_overshoot_is_made_smaller(serve):
    job = await serve(1)
    await fill(job)
    added = await add(job, max_memory=110)
    assert 0 < added.store.used <= 110


async def test_a_drain_that_waits_for_a_dead_server_is_refused(serve, monkeypatch):
    monkeypatch.setattr("aps.serverside.moves.balancer.DRAIN_SECONDS", 0.2)
    job = await serve(2)
    await job.crew(1, 4)
    await (dead := await add(job)).crash()
    with pytest.raises(aps.UnavailableError, match=f"server {dead.address} doesn't answer"):
        await drain(job.servers[1])


async def test_the_lead_is_not_drained_without_a_backup(serve):
    job = await serve(2)
    with pytest.raises(aps.UsageError, match="has yet to begin"):
        await drain(job.servers[0])
    await job.crew(1, 4)
    with pytest.raises(aps.UsageError, match="has no backup to hand over to"):
        await drain(job.servers[0])


async def test_a_lent_server_gets_no_share_of_a_job_that_it_could_lose(serve, caplog):
    job = await serve()
    await job.crew(1, 4)
    await offer(job, "lent")
    assert "--checkpoint-dir" in await why(job)
    await eventually(lambda: "this server has no share, since a lent server may" in caplog.text)
    assert await shares(job) == [1, 0]


async def test_a_server_that_cannot_be_dialled_is_told_so(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("aps.serverside.contacts.PATIENCE", 0.3)
    job = await serve(checkpoint_dir=tmp_path)
    [ps] = await job.crew(1, 4, optimizer=aps.Add())
    await offer(job, "lent", advertise=f"127.0.0.1:{free_port()}")
    assert "can't dial it" in await why(job)
    await ps.step()
    assert await shares(job) == [1, 0]


@pytest.mark.parametrize("late", [False, True])
async def test_a_server_that_one_worker_cannot_dial_has_no_share(serve, monkeypatch, late):
    monkeypatch.setattr(limits, "DIAL_SECONDS", 0.3)
    job = await serve()
    [ps] = await job.crew(1, 4, optimizer=aps.Add())
    if late:
        await add(job)
    nowhere = Place(parse_one(f"127.0.0.1:{free_port()}"))
    monkeypatch.setattr(Directory, "place_of", lambda directory, server: nowhere)
    monkeypatch.setattr(runtime.Runtime, "machine", lambda _: threading.current_thread().name)
    await job.join(zeros(4), name="walled in")
    if not late:
        await offer(job)
    assert "can't dial it" in await why(job)
    await ps.step()
    assert (set(ps.param), await shares(job)) == ({1}, [1, 0])


async def test_a_server_that_lacks_a_rule_gets_no_share(serve):
    @aps.rule
    def Halve(w, g):
        return w - g / 2

    job = await serve(rules=[Halve])
    [ps] = await job.crew(1, 4, optimizer=Halve())
    await offer(job, rules=[])
    assert "there is no rule 'Halve' here" in await why(job)
    await ps.step()
    assert set(ps.param) == {-0.5}


async def test_a_lent_server_that_vanishes_sends_the_job_back(serve, tmp_path, caplog):
    job = await serve(2, checkpoint_dir=tmp_path)
    [ps] = await job.crew(1, 3 * BLOCK, optimizer=aps.Add())
    await ps.step()
    lent, other = await add(job, "lent"), await add(job, "lent")  # which saves first
    await ps.step(), await ps.checkpoint(), await ps.step()
    await lent.crash()
    with pytest.raises(aps.EvictedError, match="went back to its last checkpoint"):
        await ps.step()
    await ps.step()
    assert set(ps.param) == {3}
    assert f"server {lent.address} has vanished, so the writes after that checkpoint" in caplog.text
    async with Watcher((job.servers[0].address,), Access()) as watcher:
        assert "has vanished" in (await watcher.glance()).findings[0].advice
    await eventually(lambda: other.store.index == 2 and other.store.placement.servers == 3)
    assert set(await job.read(ps.param)) == {3}


async def test_a_table_that_is_made_after_lending_is_saved_soon(serve, tmp_path):
    job = await serve(checkpoint_dir=tmp_path)
    lent = await add(job, "lent")
    [ps] = await job.crew(1, 8, optimizer=aps.Add())
    await eventually(lambda: job.servers[0].roles.primary.standing().saving.checkpoint)
    await lent.crash()
    await eventually(lambda: ps._member.session.over)
    await ps.step()
    assert set(ps.param) == {1}


async def test_a_lent_server_gives_its_share_back_when_it_is_stopped(serve, tmp_path):
    job = await serve(checkpoint_dir=tmp_path)
    [ps] = await job.crew(1, 8, optimizer=aps.Add())
    lent = await add(job, "lent")
    await ps.step()

    async def stop():
        lent.stop()
        await lent.running

    await job.on_servers(stop())
    await ps.step()
    assert (set(ps.param), await shares(job)) == ({2}, [1])


async def fill(job):
    """Row r is r, the dense key counts up, and each has had one step with momentum."""
    store, rule = await job.store(), aps.SGD(1, momentum=1)
    await store.init_rows("rows", (9, 2), rule, std=0)
    await store.init(["small", "large"], [zeros(2), zeros(5)], rule)
    await store.push("rows", -ones((9, 2)).cumsum(0) + 1, rows=range(9))
    await store.push(["small", "large"], [-ones(2), -ones(5)])
    return store


@pytest.mark.parametrize("servers", [1, 2, 4])
async def test_an_uneven_checkpoint_restores_onto_any_servers(serve, tmp_path, servers):
    """Each of them has a folder of its own, and only the first has any files."""
    async with Job(1, checkpoint_dir=tmp_path / "0") as job:
        store, _ = await fill(job), await job.join(ones(2 * BLOCK), table="flat")
        await add(job, "lent", max_memory=200_000), await add(job, "lent")
        assert await shares(job) == [0.41, 0.17, 0.41]
        await store.checkpoint()
    export(tmp_path / "0", tmp_path / "out", None, ["rows"])
    assert safetensors.numpy.load_file(tmp_path / "out")["rows"][:, 0].tolist() == list(range(9))
    jobs = [await serve(checkpoint_dir=tmp_path / str(number)) for number in range(servers)]
    store = await jobs[0].store(address=(address := ",".join(job.address for job in jobs)))
    await store.pushpull("rows", rows := zeros((9, 2)), rows=range(9))
    assert rows[:, 0].tolist() == list(range(0, 18, 2))
    assert set(await jobs[0].read(zeros(2 * BLOCK), table="flat", address=address)) == {1}


async def test_format_3_opens(serve, tmp_path):
    """It is `fill`'s, after two moves onto three servers."""
    shutil.copytree(Path(__file__).parents[2] / "checkpoints" / "format-3", tmp_path / "job")
    store = await (await serve(2, checkpoint_dir=tmp_path / "job")).store()
    await store.pushpull("rows", rows := zeros((9, 2)), rows=range(9))
    await store.pushpull(["small", "large"], dense := [zeros(2), zeros(5)])
    assert rows[:, 1].tolist() == list(range(0, 18, 2))
    assert [array.tolist() for array in dense] == [[2] * 2, [2] * 5]


async def test_a_lent_server_with_a_backup_fails_over(fleet, family):
    job = await fleet(shards=1, backups=1)
    await job.add(3)
    ps = aps.Client(
        param := zeros(3 * BLOCK), ones(3 * BLOCK), address=job.address, optimizer=aps.Add()
    )
    async with ps:
        await ps.step()
        lending = [f"--join={job.address}", "--kind=lent"]
        await asyncio.to_thread(start_servers, family, [lending])
        await eventually(
            lambda: len(ps._member.session.links) == 2
        )  # with no folder, once it is backed up
        await ps.step()
        family.children[-1].send_signal(signal.SIGKILL)
        await ps.step()
        lead = job.registry.records[0].primary.address
        await job.backup(0)
        await resizing.drain(parse_one(lead), Access(), 10)
        await ps.step()
        assert (set(param), await asyncio.to_thread(job.servers[lead].wait)) == ({4}, 0)
