"""A server that is told to exit saves its shard or hands it over, or else says that it hasn't."""

import asyncio
import signal
import threading

import pytest

import aps
from aps.base.errors import ApsError
from aps.clientside import finding
from aps.clientside.admin import stop_job
from aps.serverside.backup.backup import Backup
from aps.serverside.checkpoint import shardfile
from tests.support.children import server_process
from tests.support.jobs import BLOCK, eventually, ones, zeros
from tests.support.members import backed_up, crash, cut_from_etcd, leave, reconnect
from tests.support.saving import save

SIZE = 20 * BLOCK


async def trained(job):
    ps = await job.join(param := zeros(SIZE), ones(SIZE), optimizer=aps.Add())
    await ps.step()
    ps.param = param
    return ps


@pytest.fixture
def slow_catch_up(monkeypatch):
    """No backup gets anywhere, until the list that this returns is made non-empty."""
    go, revive = [], Backup._revive

    async def held(standby, op):
        await eventually(lambda: go, 120)
        await revive(standby, op)

    monkeypatch.setattr(Backup, "_revive", held)
    return go


def fill_the_disk(monkeypatch):
    def full(writer, chunks):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shardfile.FileWriter, "write", full)


@pytest.fixture
async def leaving(join, slow_catch_up, monkeypatch, caplog):
    """A primary that has been told to exit, while its backup is catching up."""
    monkeypatch.setattr("aps.serverside.election.election.SETTLE_SECONDS", 0)
    monkeypatch.setattr("aps.serverside.departure.PATIENCE", 0.5)

    async def start(folder=None):
        primary = await join(1, 1, folder)
        await eventually(lambda: primary.server.roles.primary)
        primary.worker, primary.backup = await trained(primary), await join(1, 1, folder)
        await eventually(lambda: primary.backup.server.roles.backup)
        primary.exit = asyncio.create_task(leave(primary))
        await eventually(lambda: "waiting for the backup to catch up" in caplog.text)
        return primary

    return start


@pytest.mark.parametrize("saves", [False, True])
async def test_a_primary_waits_for_its_backup_to_catch_up(leaving, slow_catch_up, tmp_path, saves):
    primary = await leaving(tmp_path / "saved" if saves else None)
    assert not primary.exit.done()
    assert (tmp_path / "saved/checkpoint-000001/manifest.json").exists() == saves
    slow_catch_up.append(True)
    await primary.exit
    await primary.worker.step()
    assert (primary.worker.param == 2).all()


@pytest.mark.parametrize("mishap", ["the backup dies", "a second signal", "etcd is down"])
async def test_exiting_with_the_only_copy_is_a_failure(leaving, slow_catch_up, mishap):
    primary = await leaving()
    if mishap == "the backup dies":
        await crash(primary.backup)
    elif mishap == "a second signal":
        primary._thread.loop.call_soon_threadsafe(primary.server.hurry)
    else:
        cut_from_etcd(primary)
        slow_catch_up.append(True)
    with pytest.raises(ApsError, match=r"only copy of its shard.*--checkpoint-dir"):
        await primary.exit


async def test_stopping_both_servers_of_a_job_with_no_folder_is_no_failure(leaving):
    primary = await leaving()
    await leave(primary.backup)
    await primary.exit
    assert not primary.server.roles.full


async def test_a_forced_stop_ends_the_wait(leaving):
    primary = await leaving()
    options = primary.worker._member.options
    await stop_job(options.where, options.access, 5, force=True)
    await primary.exit
    assert not primary.server.roles.full


async def test_if_no_save_works_the_last_holder_fails(join, tmp_path, monkeypatch):
    primary, backup = [await join(1, 1, tmp_path / "saved") for _ in range(2)]
    await trained(primary)
    await backed_up(primary, backup)
    fill_the_disk(monkeypatch)
    await leave(primary)
    with pytest.raises(aps.CheckpointError, match="No space left"):
        await leave(backup)


@pytest.mark.parametrize("etcd_returns", [True, False])
async def test_a_backup_whose_primary_has_died_saves_before_it_exits(
    join, serve, tmp_path, monkeypatch, etcd_returns
):
    primary, backup = [await join(1, 1, tmp_path / "saved") for _ in range(2)]
    await (await trained(primary)).stop()
    await backed_up(primary, backup)
    cut_from_etcd(backup)
    await crash(primary)
    await eventually(lambda: backup.server.roles.backup.stream.closed)
    if not etcd_returns:
        monkeypatch.setattr("aps.serverside.departure.PATIENCE", 0.2)
        with pytest.raises(aps.CheckpointError, match="only copy of its shard"):
            await leave(backup)
        return
    leaving = asyncio.create_task(leave(backup))
    await eventually(backup.server._stopping.is_set)
    reconnect(backup)
    await leaving
    assert (await (await serve(checkpoint_dir=tmp_path / "saved")).read(zeros(SIZE)) == 1).all()


async def test_a_backup_whose_primary_has_just_frozen_saves_before_it_exits(join, tmp_path):
    primary, backup = [await join(1, 1, tmp_path / "saved") for _ in range(2)]
    await (await trained(primary)).stop()
    await backed_up(primary, backup)
    frozen, thawed = threading.Event(), threading.Event()
    primary._thread.loop.call_soon_threadsafe(lambda: (frozen.set(), thawed.wait()))
    try:
        await eventually(frozen.is_set)
        await backup.on_servers(asyncio.sleep(0.01))  # for it to read what has been sent
        await leave(backup)
    finally:
        thawed.set()
    assert (tmp_path / "saved/checkpoint-000001/manifest.json").exists()


@pytest.mark.parametrize("backups_go", ["in order", "killed"])
async def test_a_job_that_is_stopped_while_etcd_is_down_is_saved(join, serve, tmp_path, backups_go):
    jobs = [await join(2, 1, tmp_path / "saved") for _ in range(4)]
    primaries, backups = jobs[:2], jobs[2:]
    await (await trained(jobs[0])).stop()
    await eventually(lambda: all(job.server.election.backed_up for job in primaries))
    cut_from_etcd(*jobs)
    await eventually(lambda: all(job.server.election._registry.trouble for job in jobs))
    await asyncio.gather(*map(leave if backups_go == "in order" else crash, backups))
    for job in primaries:
        job.server._hurried.set()
    await asyncio.gather(*map(leave, primaries))
    assert (await (await serve(checkpoint_dir=tmp_path / "saved")).read(zeros(SIZE)) == 1).all()


@pytest.mark.parametrize("lacking", [0, 1])
async def test_a_stop_that_cant_save_ends_no_server(serve, tmp_path, caplog, lacking):
    jobs = [await serve(checkpoint_dir=None if n == lacking else tmp_path) for n in range(2)]
    jobs[0].address = [job.address for job in jobs]
    options = (await trained(jobs[0]))._member.options
    assert "this server has no --checkpoint-dir" in caplog.text
    with pytest.raises(aps.CheckpointError, match=r"--checkpoint-dir.*still running"):
        await stop_job(options.where, options.access, 5)
    assert not any(job.servers[0]._stopping.is_set() for job in jobs)


async def test_a_backup_with_another_folder_says_so_when_it_takes_over(join, tmp_path, caplog):
    primary, backup = [await join(1, 1, tmp_path / name) for name in ("ck", "kc")]
    await (await trained(primary)).checkpoint()
    await backed_up(primary, backup)
    await crash(primary)
    await eventually(lambda: "kc lacks the job's checkpoint 1" in caplog.text)


async def test_a_finished_job_that_cant_be_saved_lives_on_in_its_backup(
    join, tmp_path, monkeypatch
):
    folder = tmp_path / "saved"
    primary, backup = [await join(1, 1, folder, exit_when_done=True) for _ in range(2)]
    ps = await trained(primary)
    await backed_up(primary, backup)
    fill_the_disk(monkeypatch)
    await ps.stop()
    await eventually(primary.server._stopping.is_set)
    with pytest.raises(aps.CheckpointError, match="No space left"):
        await leave(primary)
    assert (await backup.read(zeros(SIZE)) == 1).all()


async def test_a_server_that_has_only_restored_exits_well_though_it_cant_save(
    serve, tmp_path, monkeypatch
):
    async def leave_after_founding(*arguments, **options):
        await found(*arguments, **options)
        raise aps.UnavailableError("another server has gone")

    await save(tmp_path, 1, servers=1)
    job, found = await serve(checkpoint_dir=tmp_path), finding.found
    monkeypatch.setattr(finding, "found", leave_after_founding)
    with pytest.raises(aps.UnavailableError):
        await job.join(zeros(1000))
    fill_the_disk(monkeypatch)
    [server] = job.servers

    async def terminate():
        server.stop()
        await server.wait()

    await job.on_servers(terminate())
    assert server.store.tables


async def test_a_closed_terminal_saves_the_job(family, serve, tmp_path, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    server, address = await server_process(family, f"--checkpoint-dir={tmp_path}")
    async with aps.Client(zeros(4) + 5, address=address):
        server.send_signal(signal.SIGHUP)
        assert await asyncio.to_thread(server.wait) == 0
    assert (await (await serve(checkpoint_dir=tmp_path)).read(zeros(4)) == 5).all()


@pytest.mark.parametrize("mode", [aps.Sync(), aps.Async()], ids=repr)
async def test_exit_when_done_waits_for_a_worker_whose_link_broke(serve, proxy, mode):
    job = await serve(exit_when_done=True)
    link, lead = await proxy(job.address), lambda: job.servers[0].roles.primary.shard.events.lead
    [ps] = await job.crew(1, 4, address=link.address, consistency=mode, optimizer=aps.Add())
    await ps.step()
    link.refusing = True
    link.cut()
    await eventually(lambda: not any(member.present for member in lead().members.values()))
    link.refusing = False
    await eventually(lambda: ps._member.session.over or lead().groups["params"].workers)
    await ps.step()
    assert (ps.param[0], job.servers[0].roles.primary.shard.done) == (2, False)
    await ps.stop()
    await job.on_servers(job.servers[0].wait())


async def test_exit_when_done_gives_up_on_a_worker_that_stays_away(serve, proxy):
    job = await serve(exit_when_done=True, evict_after=1)
    link = await proxy(job.address)
    await job.crew(1, 4, address=link.address, consistency=aps.Sync())
    link.refusing = True
    link.cut()
    await eventually(lambda: job.servers[0].roles.primary.shard.done)
