"""Values that have overflowed, or are half of a send_param, are never passed off as sound."""

import asyncio
import shutil

import numpy as np
import pytest
import safetensors.numpy

import aps
from aps.base.access import Access
from aps.base.address import parse
from aps.clientside.admin import save_job
from aps.dashboard.watcher import Watcher
from aps.serverside.checkpoint import shardfile
from aps.serverside.checkpoint.export import export
from tests.support.jobs import BLOCK, Job, eventually, ones, until_waiting, zeros
from tests.support.saving import save


def numbers(folder):
    return sorted(int(path.parent.name[-6:]) for path in folder.glob("*/manifest.json"))


async def findings(job):
    async with Watcher(parse(job.address), Access(), 5) as watcher:
        return {finding.kind: finding.text for finding in (await watcher.look()).findings}


@pytest.mark.parametrize(("dtype", "huge"), [("float32", 3e38), ("float16", 6e4)])
async def test_an_overflow_is_logged_and_shown_until_it_is_mended(
    serve, device, caplog, dtype, huge
):
    job = await serve(2, device=device)
    param, grad = ({n: np.zeros(3 * BLOCK, dtype) for n in "ab"} for _ in "pg")
    grad["b"][-1] = huge
    ps = await job.join(param, grad, optimizer=aps.Add())
    await ps.send_grad()
    assert "overflow" not in await findings(job)
    await ps.send_grad()
    await eventually(lambda: "tensor 'b' of table 'params' has overflowed" in caplog.text)
    assert "“b” has overflowed" in (await findings(job))["overflow"]
    await ps.send_param()

    async def mended():
        return "overflow" not in await findings(job)

    await eventually(mended)
    assert caplog.text.count("has overflowed") == 1


async def overflow(folder, *, beside_another=False):
    """Checkpoint 1 has ones, and the five after it have an infinity."""
    async with Job(2, checkpoint_dir=folder) as job:
        [ps] = await job.crew(1, 1000, optimizer=aps.Add())
        other = beside_another and await job.join(zeros(4), ones(4), table="b", optimizer=aps.Add())
        for number in range(6):
            for _ in range(2 if number else 1):
                await ps.send_grad()
            if other:
                await other.send_grad()
            await ps.checkpoint()
            ps.grad[-1] = 3e38


async def test_the_last_sound_checkpoint_is_kept_restored_and_exported(serve, tmp_path, caplog):
    await overflow(folder := tmp_path / "saved")
    assert numbers(folder) == [1, 4, 5, 6]
    assert export(folder, tmp_path / "out", None) == (1, 1)
    assert (await (await serve(checkpoint_dir=folder)).read(zeros(1000)) == 1).all()
    assert "checkpoint 6 can't be used (table 'params' had overflowed" in caplog.text


async def test_an_overflow_doesnt_cost_another_table_its_training(serve, tmp_path, caplog):
    await overflow(folder := tmp_path / "saved", beside_another=True)
    job = await serve(3, checkpoint_dir=folder)
    assert (await job.read(zeros(4), table="b") == 6).all()
    assert (await job.read(zeros(1000)) == 1).all()
    assert "infinity, so 'params' is from checkpoint 1" in caplog.text
    assert [export(folder, tmp_path / "out", table)[0] for table in ("b", "params")] == [6, 1]
    export(folder / "checkpoint-000006", tmp_path / "out", "params")
    assert np.isinf(safetensors.numpy.load_file(tmp_path / "out")["params"][-1])


async def test_an_overflow_in_a_rules_state_is_logged_and_keeps_a_checkpoint(
    serve, tmp_path, caplog
):
    async with Job(1, checkpoint_dir=tmp_path) as job:
        [ps] = await job.crew(1, 4, optimizer=aps.Adam(lr=0.1))
        for _ in range(5):
            await ps.step()
            await ps.checkpoint()
            ps.grad[0] = 1e30
    assert "its rule's state holds NaN or infinity" in caplog.text
    assert numbers(tmp_path) == [1, 3, 4, 5]
    assert (await (await serve(checkpoint_dir=tmp_path)).read(zeros(4)) == ps.param).all()


async def tear(folder, proxy, *, saved_before, servers, pushes=0):
    """A learner dies while it replaces zeros with ones, and then the job is saved."""
    async with Job(servers, checkpoint_dir=folder) as job:
        link = await proxy(job.addresses[-1])
        address = [*job.addresses[:-1], link.address]
        ps = await job.join(param := zeros(8 * BLOCK), address=address, optimizer=aps.Add())
        if saved_before:
            await ps.checkpoint()
        param[:] = 1
        link.stall("up", after=BLOCK * 6 if servers == 1 else 0)
        ps.send_param()
        await link.stalled.wait()
        await eventually(lambda: job.servers[0].store.table(1).shard.values[0])
        await ps.__aexit__(None, asyncio.CancelledError(), None)
        for _ in range(pushes):
            await eventually(lambda: not job.servers[0].store.sessions)
            await (await job.join(zeros(8 * BLOCK), ones(8 * BLOCK))).step()
        await save_job(parse(job.address), Access(), 10)


@pytest.mark.parametrize("servers", [1, 2])
async def test_a_restart_goes_back_to_the_last_whole_send_param(serve, proxy, tmp_path, servers):
    await tear(tmp_path, proxy, saved_before=True, servers=servers)
    assert not (await (await serve(checkpoint_dir=tmp_path)).read(zeros(8 * BLOCK))).any()


@pytest.mark.parametrize("servers", [1, 2])
async def test_with_none_to_go_back_to_snapshots_wait_for_one(serve, proxy, tmp_path, servers):
    await tear(tmp_path, proxy, saved_before=False, servers=servers)
    with pytest.raises(aps.CheckpointError, match=r"only part of a send_param.*no earlier one"):
        export(tmp_path, tmp_path / "out", None)
    job = await serve(3, checkpoint_dir=tmp_path)
    reader = await job.join(seen := zeros(8 * BLOCK), readonly=True, name="actor")
    snapshot = asyncio.create_task(reader.snapshot())
    await until_waiting(job.address, "actor", "a whole send_param")
    learner = await job.join(param := zeros(8 * BLOCK))
    param[:] = 2
    await learner.send_param()
    await snapshot
    assert (seen == 2).all()


async def test_a_torn_table_that_has_trained_on_is_not_set_back(serve, proxy, tmp_path):
    await tear(tmp_path, proxy, saved_before=True, servers=1, pushes=1)
    assert export(tmp_path, tmp_path / "out", None)[0] == 2
    assert (await (await serve(checkpoint_dir=tmp_path)).read(zeros(8 * BLOCK))).min() == 1


async def test_an_export_overwrites_no_part_of_a_checkpoint(tmp_path):
    await save(tmp_path, 1, servers=1)
    with pytest.raises(aps.UsageError, match="is part of a checkpoint"):
        export(tmp_path, tmp_path / "checkpoint-000001/shard-0-of-1.safetensors", None)


async def test_a_folder_that_is_deleted_is_made_again(serve, tmp_path, caplog):
    async with Job(2, checkpoint_dir=(folder := tmp_path / "runs/saved")) as job:
        [ps] = await job.crew(1, 1000, optimizer=aps.Add())
        await ps.checkpoint()
        shutil.rmtree(folder.parent)
        ps.send_grad()
        assert await ps.checkpoint() == 2
    assert "has been deleted with its checkpoints" in caplog.text
    assert (await (await serve(checkpoint_dir=folder)).read(zeros(1000)) == 1).all()


@pytest.mark.parametrize("method", ["write", "finish"])
async def test_a_save_whose_folder_is_deleted_under_it_fails(serve, tmp_path, monkeypatch, method):
    job, real = await serve(checkpoint_dir=tmp_path), getattr(shardfile.FileWriter, method)
    [ps] = await job.crew(1, 20 * BLOCK)

    def then_delete(writer, *arguments):
        monkeypatch.setattr(shardfile.FileWriter, method, real)
        result = real(writer, *arguments)
        shutil.rmtree(tmp_path / "checkpoint-000001")
        return result

    monkeypatch.setattr(shardfile.FileWriter, method, then_delete)
    with pytest.raises(aps.CheckpointError, match="No such file"):
        await ps.checkpoint()
    assert (await ps.checkpoint(), numbers(tmp_path)) == (2, [2])


async def test_a_server_saves_nothing_over_a_later_checkpoint(serve, tmp_path, caplog):
    [ps] = await (await serve(checkpoint_dir=tmp_path)).crew(1, 4)
    await ps.checkpoint()
    shutil.copytree(tmp_path / "checkpoint-000001", tmp_path / "checkpoint-000002")
    assert [await ps.checkpoint() for _ in range(2)] == [2, 3]
    [aside] = tmp_path.glob("displaced-*")
    assert (numbers(tmp_path), numbers(aside)) == ([1, 2], [3])
    assert f"checkpoints go to {aside}" in caplog.text
