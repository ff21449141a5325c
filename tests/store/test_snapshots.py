import asyncio
import contextlib

import pytest
import safetensors.numpy

import aps
from aps.protocol.messages import Taken
from aps.serverside.checkpoint.export import export
from tests.support.jobs import BLOCK, MOMENT, eventually, members, ones, until_waiting, zeros


@pytest.mark.parametrize("mode", [aps.Async(), aps.Bounded(1), aps.Sync("sum")], ids=repr)
async def test_a_snapshot_holds_only_whole_writes(serve, device, mode):
    job, size = await serve(2, device=device), 12 * BLOCK
    crew, seen = await job.crew(2, size, consistency=mode, optimizer=aps.Add()), zeros(size)
    crew[1].grad[:] = 1
    reader, versions = await job.join(seen, readonly=True), []

    async def write(ps):
        while len(versions) < 6:
            await ps.step()
        await ps.barrier()

    writing = asyncio.gather(*map(write, crew))
    async for version in reader.follow():
        assert seen.min() == seen.max() == version * (2 if isinstance(mode, aps.Sync) else 1)
        assert reader.version == version > max(versions, default=-1)
        versions.append(version)
        if len(versions) == 6:
            break
    await writing


@pytest.mark.usefixtures("transport")
async def test_writers_go_on_while_a_snapshot_is_read(serve, proxy, device):
    job, size = await serve(device=device), 60 * BLOCK
    link, [ps] = await proxy(job.address), await job.crew(1, size, optimizer=aps.Add())
    reader = await job.join(seen := zeros(size), readonly=True, address=link.address)
    await ps.step()
    link.stall("down", after=0)
    snapshot = asyncio.create_task(reader.snapshot())
    await link.stalled.wait()
    await ps.step()
    link.flow()
    assert (await snapshot, set(seen)) == (1, {1})
    await eventually(lambda: not job.servers[0].roles.primary.shard.cuts.snapshot.marks)


@pytest.mark.usefixtures("transport")
async def test_a_reader_that_stalls_loses_its_snapshot_and_takes_another(serve, proxy, monkeypatch):
    monkeypatch.setattr("aps.control.cuts.READ_SECONDS", MOMENT)
    job, size = await serve(), 60 * BLOCK
    link, [ps] = await proxy(job.address), await job.crew(1, size, optimizer=aps.Add())
    reader = await job.join(seen := zeros(size), readonly=True, address=link.address)
    await ps.step()
    link.stall("down", after=0)
    snapshot = asyncio.create_task(reader.snapshot())
    await link.stalled.wait()
    await ps.send_grad()
    assert await ps.snapshot() == 2
    link.flow()
    assert (await snapshot, set(seen)) == (2, {2})


@pytest.mark.usefixtures("transport")
async def test_a_stalled_writer_delays_the_cut_but_not_the_other_writers(serve, proxy):
    job, size = await serve(), 8 * BLOCK
    link, [ps] = await proxy(job.address), await job.crew(1, size, optimizer=aps.Add())
    stalled = await job.join(zeros(size), ones(size), address=link.address)
    reader = await job.join(seen := zeros(size), readonly=True, name="reader")
    link.stall("up", after=4 * 2.5 * BLOCK)
    stalled.send_grad()
    await link.stalled.wait()
    snapshot = asyncio.create_task(reader.snapshot())
    await until_waiting(job.address, "reader", "a write that has stalled")
    await ps.step()
    link.flow()
    assert (await snapshot, set(seen)) == (2, {2})


@pytest.mark.parametrize("blocks_sent", [0, 2.5])
@pytest.mark.usefixtures("transport")
async def test_after_a_broken_send_param_it_waits_for_a_whole_one(serve, proxy, blocks_sent):
    job, size = await serve(2), 16 * BLOCK
    link, [ps] = await proxy(job.addresses[1]), await job.crew(1, size)
    broken = await job.join(param := zeros(size), address=[job.addresses[0], link.address])
    reader = await job.join(seen := zeros(size), readonly=True, name="reader")
    param[:] = 1
    link.stall("up", after=4 * blocks_sent * BLOCK)
    broken.send_param()
    await link.stalled.wait()
    await eventually(lambda: job.servers[0].store.table(1).shard.values.all())
    broken._member.abandon()
    snapshot = asyncio.create_task(reader.snapshot())
    await until_waiting(job.address, "reader", "a whole send_param")
    ps.param[:] = 2
    await ps.send_param()
    await snapshot
    assert set(seen) == {2}


async def test_an_unchanged_table_is_not_moved_again(serve):
    job = await serve(4)  # three shards are empty
    [ps], seen = await job.crew(1, 3, optimizer=aps.Add()), zeros(3)
    reader = await job.join(seen, readonly=True)
    await ps.step()
    assert await reader.snapshot() == 1
    seen[:] = -1
    assert (await reader.snapshot(), set(seen)) == (1, {-1})
    reader.reset(other := zeros(3))
    assert (await reader.snapshot(), set(other)) == (1, {1})


@pytest.mark.parametrize("while_waiting", [True, False])
async def test_follow_ends_when_the_job_stops(serve, while_waiting):
    job = await serve(2)
    await job.crew(1, 4)
    reader = await job.join(zeros(4), readonly=True)
    async with contextlib.aclosing(reader.follow()) as versions:
        assert await anext(versions) == 0
        following = anext(versions, "ended")
        if while_waiting:
            following = asyncio.ensure_future(following)
            await eventually(lambda: all(s.store.table(1).watchers for s in job.servers))
        await job.on_servers(job._running.aclose())
        assert await following == "ended"


async def test_a_session_that_ends_as_its_cut_is_granted_does_not_hang(serve, monkeypatch):
    job = await serve()
    await job.join(zeros(4))
    reader = await job.join(zeros(4), readonly=True)
    session = reader._member.session
    call = session._call

    async def call_and_end(work):
        if isinstance(answer := await call(work), Taken):
            session.end(aps.UnavailableError("the test says so"))
        return answer

    reader.reset(zeros(4))
    monkeypatch.setattr(session, "_call", call_and_end)
    with pytest.raises(aps.UnavailableError, match="the test says so"):
        await reader.snapshot()


async def test_no_reader_delays_a_checkpoint_and_none_loses_its_cut_to_one(
    serve, proxy, device, tmp_path, monkeypatch
):
    monkeypatch.setattr("aps.control.cuts.READ_SECONDS", 1000)
    job, size = await serve(device=device, checkpoint_dir=tmp_path), 60 * BLOCK
    link, [ps] = await proxy(job.address), await job.crew(1, size, optimizer=aps.Add())
    reader = await job.join(seen := zeros(size), readonly=True, address=link.address)
    await ps.step()
    link.stall("down", after=0)
    snapshot = asyncio.create_task(reader.snapshot())
    await link.stalled.wait()
    for number in 1, 2:
        await ps.step()
        assert await ps.checkpoint() == number
    link.flow()
    assert (await snapshot, set(seen)) == (1, {1})
    export(tmp_path, tmp_path / "out", None)
    assert (safetensors.numpy.load_file(tmp_path / "out")["params"] == 3).all()


@pytest.mark.parametrize("cut", ["snapshot", "checkpoint", "last checkpoint"])
@pytest.mark.parametrize("servers", [1, 2])
async def test_a_worker_that_dies_in_a_push_holds_up_no_cut(serve, proxy, tmp_path, cut, servers):
    job, size = await serve(servers, checkpoint_dir=tmp_path, evict_after=1000), 8 * BLOCK
    links = [await proxy(address) for address in job.addresses]
    [live] = await job.crew(1, size, optimizer=aps.Add())
    dead = await job.join(zeros(size), ones(size), address=[link.address for link in links])
    links[-1].stall("up", after=6 * BLOCK)
    dead.send_grad()
    await eventually(lambda: job.servers[-1].store.table(1).shard.values[0])
    for link in links:
        link.refusing = True
        link.cut()
    if cut == "last checkpoint":
        await job.on_servers(job.servers[0].roles.primary.save())
    else:
        await getattr(live, cut)()
    assert list(await members(job.address)) == ["w0"]


async def test_a_last_checkpoint_evicts_only_the_frozen_writer(serve, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr("aps.control.lead.LAST_CALL_SECONDS", 0)
    job, size = await serve(checkpoint_dir=tmp_path), 8 * BLOCK
    link, _ = await proxy(job.address), await job.crew(1, size, optimizer=aps.Add())
    frozen = await job.join(zeros(size), ones(size), address=link.address)
    link.stall("up", after=6 * BLOCK)
    frozen.send_grad()
    await eventually(lambda: job.servers[0].store.table(1).shard.values[0])
    await job.on_servers(job.servers[0].roles.primary.save())
    assert list(await members(job.address)) == ["w0"]
