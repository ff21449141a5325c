"""Nothing that runs in the background dies unseen, and no queued call fails unseen."""

import asyncio
import os
import subprocess

import numpy as np
import pytest

import aps
from aps.base.processes import python
from aps.control.lead import Lead
from aps.serverside.election import tenure
from aps.serverside.follower import Follower
from aps.transport.channel import Channel
from tests.support.jobs import Job, eventually, ones, zeros
from tests.support.members import backed_up

BUG = r"ZeroDivisionError.*bug in aps"


def broken(*arguments):
    return 1 / 0


async def test_a_server_whose_clock_dies_saves_and_fails(serve, tmp_path, monkeypatch, caplog):
    async with Job(1, checkpoint_dir=tmp_path) as job:
        [ps] = await job.crew(1, 4, optimizer=aps.Add())
        await ps.step()
        with monkeypatch.context() as patch, pytest.raises(aps.ApsError, match=BUG):
            patch.setattr(Lead, "tick", broken)
            await job.on_servers(job.servers[0].wait())
    assert "Traceback" in caplog.text
    assert (await (await serve(checkpoint_dir=tmp_path)).read(zeros(4)) == 1).all()


async def test_a_shard_that_can_no_longer_follow_the_lead_fails(serve, monkeypatch):
    job = await serve(2)
    await job.crew(1, 4)
    monkeypatch.setattr(Follower, "_place", broken)
    with pytest.raises(aps.ApsError, match=BUG):
        await job.on_servers(job.servers[1].wait())


async def test_a_primary_whose_election_dies_hands_over_and_fails(join, monkeypatch):
    primary, backup = await join(1, 1), await join(1, 1)
    [ps] = await primary.crew(1, 4, optimizer=aps.Add())
    await ps.step()
    await backed_up(primary, backup)
    with monkeypatch.context() as patch, pytest.raises(aps.ApsError, match=BUG):
        patch.setattr(tenure, "decide", broken)
        await primary.on_servers(primary.server.wait())
    await primary.on_servers(primary._running.aclose())
    await ps.step()
    assert (ps.param == 2).all()


async def test_a_client_whose_heartbeats_die_says_so(serve, monkeypatch):
    early, _ = await (await serve()).crew(2, 4)
    monkeypatch.setattr(Channel, "_beat", broken)
    with pytest.raises(aps.ApsError, match=BUG):
        await early.barrier()


def test_a_run_whose_output_cant_be_written_fails():
    command = python("aps", "run", "--no-dashboard", "--", "sh", "-c", "echo hello; sleep 100")
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert f"output can't be written ({os.strerror(28)})" in done.stderr


async def two_bad_pushes(job):
    store = await job.store(optimizer=aps.Add())
    await store.init(["a", "b", "c"], [zeros(2)] * 3)
    for key in "ab":
        store.push(key, ones(2) * np.nan)
    return store


async def test_wait_raises_one_failure_and_logs_the_other(serve, caplog):
    store = await two_bad_pushes(await serve())
    with pytest.raises(aps.NonFiniteError, match="'a'"):
        await store.wait()
    await store.wait()
    await store.stop()
    [line] = caplog.messages
    assert "key 'b'" in line and "NaN" in line


@pytest.mark.parametrize("error", [KeyError(), KeyboardInterrupt()], ids=repr)
async def test_failures_are_logged_when_the_callers_own_error_ends_the_block(serve, caplog, error):
    store = await two_bad_pushes(await serve())
    await store.push("c", ones(2))
    await store.__aexit__(type(error), error, None)
    assert [line.split(":")[0][-7:] for line in caplog.messages] == ["key 'a'", "key 'b'"]


async def test_stop_names_each_key_whose_write_it_cant_deliver(serve, proxy, caplog):
    link = await proxy((job := await serve()).address)
    store = await job.store(address=link.address, optimizer=aps.Add(), timeout=0.5)
    await store.init(["a", "b", "c"], [zeros(2)] * 3)
    link.refusing = True
    link.cut()
    await eventually(lambda: not store._member.session.links[0].stream)
    store.push("a", ones(2)), store.push("c", ones(2))
    await asyncio.wait_for(store.stop(), 60)
    [line] = caplog.messages
    assert line.startswith("queued work is unfinished for key") and "can't reach" in line
    assert ("'a'" in line, "'b'" in line, "'c'" in line) == (True, False, True)
