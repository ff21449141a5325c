"""Races between a shard's servers, forced by reaching into them."""

import asyncio
from unittest.mock import Mock

import pytest

import aps
from aps.protocol.frames import ACK
from aps.server import Server
from aps.serverside.backup import ops
from aps.serverside.backup.feed import Feed
from tests.support.jobs import eventually, ones, zeros
from tests.support.members import backed_up
from tests.support.saving import save


async def worker(job):
    return await job.join(zeros(1000), ones(1000), optimizer=aps.Add())


async def depose(primary, backup):
    """Cut it off from etcd and its backup, but not from its folder."""

    async def cut_off():
        await primary.server.election.resign()
        primary.server.roles.primary.feed.stream.fail(TimeoutError())

    await eventually(lambda: primary.server.election._registry.records[0].backup)
    await primary.on_servers(cut_off())
    await eventually(lambda: backup.server.roles.primary)


@pytest.mark.long
async def test_a_deposed_primary_neither_saves_nor_serves_its_stale_values(join, tmp_path):
    primary, backup = await join(1, 1, tmp_path / "saved"), await join(1, 1, tmp_path / "saved")
    ps = await worker(backup)
    await depose(primary, backup)
    await ps.step()
    await ps.checkpoint()
    await ps.stop()
    with pytest.raises(aps.CheckpointError, match="neither its backup nor etcd"):
        await primary.on_servers(primary.server.roles.primary.save())
    await backup.on_servers(backup._running.aclose())  # which deletes the record
    election = primary.server.election
    await eventually(lambda: not election._registry.records)

    async def reconnect():
        election.start()

    await primary.on_servers(reconnect())
    assert (await primary.read(zeros(1000)) == 1).all()


async def test_a_shard_reports_no_event_that_its_backup_lacks(join, monkeypatch):
    lead, primary, *others = [await join(2, 1) for _ in range(4)]
    await worker(lead)
    feed = primary.server.roles.primary.feed
    await eventually(lambda: feed.listed and feed.whole)
    [backup] = [
        job for job in others if job.server.election._node == primary.server.election.tenure.backup
    ]
    monkeypatch.setattr(backup.server.roles.backup._queue, "put_nowait", lambda op: None)
    before, joining = (
        primary.server.roles.primary.standing().applied,
        asyncio.create_task(worker(lead)),
    )
    await eventually(lambda: primary.server.roles.primary.standing().applied > before)

    async def report_and_die():
        primary.server.roles.primary.shard.events.report()
        await primary.server.election.resign()
        primary.server.roles.become_spare()

    await primary.on_servers(report_and_die())
    await (await joining).step()
    assert (await lead.read(zeros(1000)) == 1).all()


async def test_a_newcomer_is_not_whole_until_it_has_what_was_answered_without_it():
    feed = Feed(Server().store, lambda: ops.Standing(1), Mock(), Mock())
    feed.start(Mock(), 1)
    for _ in range(50):
        feed.send(ops.Skip(1, {}))
    for position, whole in (2, False), (51, False), (52, True):
        feed.on_frame((ACK, 0, 0, position, 0, 0, 0))
        assert feed.whole == whole


async def test_an_empty_disk_gives_way_to_one_with_a_checkpoint(join, tmp_path):
    await save(tmp_path / "kept", 2, servers=1)
    await join(1, 1, tmp_path / "empty")
    holder = await join(1, 1, tmp_path / "kept")
    await eventually(lambda: holder.server.roles.primary)
    assert (await holder.read(zeros(1000)) == 2).all()


async def test_a_shard_that_no_disk_holds_is_taken_and_the_job_falls_back(join, tmp_path):
    await save(folder := tmp_path / "saved", 2)
    (folder / "checkpoint-000002/shard-1-of-2.safetensors").unlink()
    jobs = [await join(2, 0, folder) for _ in range(2)]
    assert (await jobs[0].read(zeros(1000)) == 1).all()


async def test_a_key_that_the_primary_has_no_room_for_is_refused_by_its_backup_too(join):
    primary, backup = await join(1, 1, max_memory=6000), await join(1, 1, max_memory=10**6)
    await refuse_a_key(primary, backup)


async def test_a_backup_outlasts_a_key_that_is_refused_for_memory(join):
    await refuse_a_key(await join(1, 1, max_memory=6000), await join(1, 1, max_memory=6000))


async def refuse_a_key(primary, backup):
    store = await primary.store()
    await backed_up(primary, backup)
    stream, used = primary.server.roles.primary.feed.stream, []
    await store.init("fits", zeros(1000))
    charge = backup.server.store.charge
    backup.server.store.charge = lambda table: used.append(table) or charge(table)
    with pytest.raises(aps.LimitError, match="--max-memory"):
        await store.init("doesn't", zeros(1000))
    assert (await store.pull("fits") == 0).all()
    assert primary.server.roles.primary.feed.stream is stream and not stream.closed
    assert (used, backup.server.store.used) == ([], 4000)
