"""etcd loses a job's keys, or comes back with old ones. No server loses the model for that."""

import threading

import pytest

import aps
from aps.base.access import Access
from aps.base.address import parse
from aps.clientside.admin import stop_job
from aps.discovery.registry import Registry
from tests.support.jobs import eventually, ones, zeros
from tests.support.members import backed_up, crash, cut_from_etcd, leave, reconnect


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    for module in "presence", "tenure":
        monkeypatch.setattr(f"aps.serverside.election.{module}.LEASE_SECONDS", 1)


async def trained(job, steps=3):
    """A worker of a model whose every value is `steps`."""
    ps = await job.join(param := zeros(1000), ones(1000), optimizer=aps.Add(), timeout=20)
    ps.param = param
    for _ in range(steps):
        await ps.step()
    return ps


async def has_the_record(job, shard=0):
    async with Registry(parse(job.address)) as registry:
        node = job.server.election._node
        await eventually(lambda: getattr(registry.records.get(shard), "primary", None) == node)


async def goes_on_from(steps, ps, job):
    await ps.step()
    assert (ps.param == steps + 1).all()
    assert (await job.read(zeros(1000)) == steps + 1).all()


@pytest.mark.parametrize("revision", ["lower", "higher"])
@pytest.mark.parametrize("first", ["primary", "backup", "spare"])
async def test_whoever_finds_etcd_empty_first(join, etcd, revision, first):
    primary, backup = await join(1, 1), await join(1, 1)
    ps = await trained(primary)
    await backed_up(primary, backup)
    cut_from_etcd(primary, backup)
    await etcd.go_back_to([], revision=revision)
    if first == "spare":
        await has_the_record(spare := await join(1, 1))
    else:
        reconnect(early := primary if first == "primary" else backup)
        await eventually(lambda: not early.server.election._registry.trouble)
    reconnect(primary, backup)
    await has_the_record(primary)
    await goes_on_from(3, ps, primary)
    await backed_up(primary, backup)
    await crash(primary)
    await goes_on_from(4, ps, backup)
    assert first != "spare" or not spare.server.roles.primary


async def test_a_worker_that_reconnects_finds_its_server_behind_an_empty_one(join, etcd):
    ps = await trained(primary := await join(1, 0))
    cut_from_etcd(primary)
    await etcd.go_back_to([], revision="higher")
    spare = await join(1, 0)
    [link] = ps._member.session.links
    await eventually(lambda: link.address == spare.server.address)
    link.stream.fail(ConnectionResetError())
    await ps.step()
    assert (ps.param == 4).all()


async def test_an_empty_server_sends_no_healthy_shard_back_to_a_checkpoint(join, etcd, tmp_path):
    lead, other = [await join(2, 0, tmp_path / "saved") for _ in range(2)]
    ps = await trained(lead)
    await ps.checkpoint()
    await ps.step()
    cut_from_etcd(other)
    await etcd.go_back_to([], revision="higher")
    await has_the_record(lead)
    await has_the_record(await join(2, 0, tmp_path / "saved"), shard=1)
    with pytest.raises(aps.UnavailableError, match="still running, but etcd names an empty one"):
        await lead.read(zeros(1000))
    reconnect(other)
    await has_the_record(other, shard=1)
    await goes_on_from(4, ps, lead)


@pytest.mark.parametrize("revision", ["lower", "higher"])
async def test_keys_from_before_a_failover_bring_back_no_old_primary(join, etcd, revision):
    first, second = await join(1, 1), await join(1, 1)
    ps = await trained(first)
    await backed_up(first, second)
    old = await etcd.keys()
    await first.on_servers(break_feed(first))
    await backed_up(second, first)
    await ps.step()
    cut_from_etcd(first, second)
    await etcd.go_back_to(old, revision=revision)
    reconnect(first)
    await has_the_record(first)
    await ps.step()
    reconnect(second)
    await has_the_record(second)
    await goes_on_from(5, ps, second)


async def break_feed(job):
    """The backup wins the race that follows."""
    await (election := job.server.election).resign()
    job.server.roles.primary.feed.stream.fail(TimeoutError())
    await eventually(lambda: election._registry.records[0].primary != election._node)
    election.start()


async def test_a_struck_backup_is_not_promoted_by_keys_that_still_list_it(join, etcd):
    primary, backup = await join(1, 1), await join(1, 1)
    ps = await trained(primary)
    await backed_up(primary, backup)
    old = await etcd.keys()

    async def freeze():
        await backup.server.election.resign()
        backup.server.roles.backup.stream.fail(TimeoutError())

    cut_from_etcd(backup)
    await backup.on_servers(freeze())
    await ps.step()
    cut_from_etcd(primary)
    await etcd.go_back_to(old, revision="higher")
    reconnect(backup)

    async def thaw():
        backup.server.election.start()

    await backup.on_servers(thaw())
    await eventually(lambda: not backup.server.roles.full)
    reconnect(primary)
    await backed_up(primary, backup)
    await goes_on_from(4, ps, primary)


async def test_an_earlier_runs_keys_end_nothing(join, etcd):
    earlier = await join(1, 1)
    await (await trained(earlier, 1)).stop(shutdown=True)
    await leave(earlier)
    old = await etcd.keys()
    primary, backup = await join(1, 1), await join(1, 1)
    ps = await trained(primary)
    await backed_up(primary, backup)
    await etcd.go_back_to(old, revision="higher")
    await has_the_record(primary)
    await backed_up(primary, backup)
    await goes_on_from(3, ps, primary)
    assert not any(job.server._stopping.is_set() for job in (primary, backup))


@pytest.mark.parametrize("keys", ["none", "from before it was listed"])
async def test_a_backup_whose_primary_died_with_etcd_takes_over(join, etcd, keys):
    primary = await join(1, 1)
    old = await etcd.keys() if keys != "none" else []
    ps, backup = await trained(primary), await join(1, 1)
    await backed_up(primary, backup)
    cut_from_etcd(backup)
    await crash(primary)
    await etcd.go_back_to(old, revision="lower")
    await has_the_record(await join(1, 1))
    reconnect(backup)
    await has_the_record(backup)
    assert (await backup.read(zeros(1000)) == 3).all()
    assert ps.version == 3


async def test_a_worker_is_told_if_the_only_copy_left_lacks_its_writes(join, etcd, caplog):
    primary, backup = await join(1, 1), await join(1, 1)
    ps = await trained(primary)
    await backed_up(primary, backup)
    cut_from_etcd(backup)
    await backup.on_servers(lose_primary(backup))
    await ps.step()
    await crash(primary)
    await etcd.go_back_to([], revision="higher")
    reconnect(backup)
    with pytest.raises(aps.UnavailableError, match="lacks writes that its shard had acknowledged"):
        await ps.step()
    assert "any writes that the other took alone are lost" in caplog.text
    await goes_on_from(3, ps, backup)


async def lose_primary(backup):
    backup.server.roles.backup.stream.fail(TimeoutError())


async def test_a_struck_backup_doesnt_revive_a_shard_that_was_saved_since(join, tmp_path):
    primary, backup = [await join(1, 1, tmp_path / "saved") for _ in range(2)]
    ps = await trained(primary)
    await backed_up(primary, backup)
    cut_from_etcd(backup)
    await backup.on_servers(lose_primary(backup))
    await ps.step()
    await ps.stop()
    primary.server._hurried.set()
    await leave(primary)
    reconnect(backup)
    assert (await backup.read(zeros(1000)) == 4).all()


async def test_of_two_trained_servers_the_older_serves_and_the_other_keeps_its_values(
    join, serve, etcd, tmp_path, caplog
):
    ps = await trained(older := await join(1, 0))
    cut_from_etcd(older)
    await etcd.go_back_to([], revision="lower")
    await trained(newer := await join(1, 0, tmp_path / "saved"), steps=7)
    reconnect(older)
    await eventually(lambda: "keeps its own" in caplog.text)
    await goes_on_from(3, ps, older)
    assert (await newer.read(zeros(1000), address=newer.addresses) == 7).all()
    await leave(newer)
    [aside] = (tmp_path / "saved").glob("displaced-*")
    assert (await (await serve(checkpoint_dir=aside)).read(zeros(1000)) == 7).all()


async def test_a_server_that_has_only_restored_gives_way_whatever_its_epoch(join, etcd, tmp_path):
    earlier = await join(1, 0, folder := tmp_path / "saved")
    await (await trained(earlier)).stop()
    old = await etcd.keys()
    await leave(earlier)
    ps = await trained(primary := await join(1, 0, folder))
    cut_from_etcd(primary)
    await etcd.go_back_to(old, revision="higher")
    spare = await join(1, 0, folder)
    assert (await spare.read(zeros(1000)) == 3).all()
    reconnect(primary)
    await eventually(lambda: not spare.server.roles.primary)
    await goes_on_from(6, ps, primary)


@pytest.mark.parametrize("spare", ["old", "new"])
async def test_a_frozen_shard_is_not_replaced_just_because_etcd_forgot_it(
    join, etcd, tmp_path, caplog, spare
):
    lead, other = [await join(2, 0, tmp_path / "saved") for _ in range(2)]
    if spare == "old":
        await join(2, 0, tmp_path / "saved")
    ps, thawed = await trained(lead), threading.Event()
    await ps.checkpoint()
    await ps.step()
    other._thread.loop.call_soon_threadsafe(thawed.wait)
    try:
        await etcd.go_back_to([], revision="higher")
        await has_the_record(lead)
        if spare == "old":
            await eventually(lambda: "shard 1 stays with" in caplog.text)
        else:
            await join(2, 0, tmp_path / "saved")
            with pytest.raises(aps.UnavailableError, match="silent but may be alive"):
                await lead.read(zeros(1000))
    finally:
        thawed.set()
    await has_the_record(other, shard=1)
    await goes_on_from(4, ps, lead)


async def test_a_backup_that_old_keys_list_doesnt_serve_over_a_later_checkpoint(
    join, etcd, tmp_path
):
    primary, backup = [await join(1, 1, tmp_path / "saved") for _ in range(2)]
    ps = await trained(primary)
    await backed_up(primary, backup)
    old = await etcd.keys()
    await backup.on_servers(backup.server.election.resign())
    await backup.on_servers(lose_primary(backup))
    await ps.step()
    await ps.stop()
    cut_from_etcd(backup)
    primary.server._hurried.set()
    await leave(primary)
    await etcd.go_back_to(old, revision="lower")
    backup.server.election._registry.known.clear()  # as if it had been frozen throughout
    reconnect(backup)
    backup._thread.loop.call_soon_threadsafe(backup.server.election.start)
    assert (await backup.read(zeros(1000)) == 4).all()


@pytest.mark.parametrize("shards", [1, 2])
async def test_a_deposed_primary_takes_over_again_from_a_dead_successor(join, caplog, shards):
    *_, first = jobs = [await join(shards, 1) for _ in range(shards)]
    others, ps = [await join(shards, 1) for _ in range(shards)], await trained(jobs[0])
    heir = await eventually(
        lambda: first.server.election.backed_up and first.server.election.tenure.backup
    )
    [second] = [job for job in others if job.server.election._node == heir]

    async def freeze():
        await first.server.election.resign()
        first.server.roles.primary.feed.stream.fail(TimeoutError())

    await first.on_servers(freeze())
    await has_the_record(second, shards - 1)
    await crash(second)
    first._thread.loop.call_soon_threadsafe(first.server.election.start)
    await goes_on_from(3, ps, first)
    assert "this one has the only copy and takes over" in caplog.text


async def test_a_backup_that_caught_up_while_etcd_was_down_takes_over(join, monkeypatch):
    ps = await trained(primary := await join(1, 1))
    monkeypatch.setattr("aps.serverside.election.election.SETTLE_SECONDS", 0)
    primary.server.election._registry.swap = down
    backup = await join(1, 1)
    await eventually(lambda: primary.server.roles.primary.feed.listed)
    await crash(primary)
    await goes_on_from(3, ps, backup)


async def down(*arguments):
    raise aps.UnavailableError("the test says that etcd is down")


async def test_a_plain_stop_refuses_while_a_backup_has_an_unsaved_shard(join, etcd, tmp_path):
    primary, backup = [await join(1, 1, tmp_path / "saved") for _ in range(2)]
    await trained(primary)
    await backed_up(primary, backup)
    primary._thread.loop.call_soon_threadsafe((thawed := threading.Event()).wait)
    try:
        await etcd.go_back_to([], revision="higher")
        await eventually(
            lambda: backup.server.election._registry.nodes == [backup.server.election._node]
        )
        with pytest.raises(aps.UnavailableError, match="holds a shard that etcd has lost track of"):
            await stop_job(parse(etcd.address), Access(), 5)
    finally:
        thawed.set()
