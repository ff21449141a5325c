"""What a server refuses, and how it ends."""

import asyncio
import random

import pytest

import aps
from aps.base import limits
from aps.protocol import frames
from aps.protocol import messages as m
from aps.protocol.frames import ACK, ASSIGN, DATA, GRAD, MESSAGE, OPEN, PREAMBLE, PULL, pack
from tests.support.jobs import BLOCK, eventually, ones, until_waiting, zeros
from tests.support.wire import wire


@pytest.mark.parametrize(
    "junk",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(5000),
        b"aps 0002\r\n\r\n",
        PREAMBLE + b"\xff" * 64,
        PREAMBLE + pack(MESSAGE, 0, 0, 0, 0, limits.GREETING_BYTES + 1, 0),
        PREAMBLE + pack(MESSAGE, 0, 0, 0, 0, 4, 0) + b"junk",
        PREAMBLE + pack(GRAD, 0, 1, 1, 0, 16, 0) + bytes(16),
        PREAMBLE + frames.message(m.Stop()),
        PREAMBLE + frames.message(m.Hello("data", 12345)),
        PREAMBLE + frames.message(m.Hello("control", 1))[:-3],
        b"",
    ],
    ids=range(11),
)
async def test_junk_closes_its_own_connection_only(serve, monkeypatch, junk):
    job, param = await serve(), zeros(4)
    ps = await job.join(param, ones(4), optimizer=aps.Add())
    monkeypatch.setattr("aps.base.limits.GREETING_SECONDS", 0.3)
    async with wire(job.address) as stranger:
        stranger.send(junk)
        await stranger.closed()
    await ps.step()
    assert (param == 1).all()


@pytest.fixture
async def insider(serve):
    """A job with a table of ones, and a session's data connection with that table open."""
    job = await serve()
    await job.join(ones(BLOCK + 4), optimizer=aps.Add())
    async with wire(job.address) as control, wire(job.address) as data:
        await control.greet("control", 7)
        await control.ask(m.Join("insider", "params", False, 1, None))
        await data.greet("data", 7)
        data.send(pack(OPEN, 0, 1, 0, 0, 0, 0))
        assert (await data.receive())[0][0] == ACK
        yield job, data


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (pack(GRAD, 0, 1, 1, 0, 2**32 - 1, 2**40), "claims 4,294,967,295 bytes"),
        (pack(MESSAGE, 0, 0, 0, 0, 2**32 - 1, 0), "claims"),
        (pack(GRAD, 0, 1, 1, 0, 16, 0) + bytes(16), "no block 0 of 16 bytes"),
        (pack(GRAD, 0, 1, 1, 0, 0, 0), "no block 0 of 0 bytes"),
        (pack(ASSIGN, 0, 1, 1, 2, 16, 0), "no block 2"),
        (pack(PULL, 0, 1, 0, 2, 0, 0), "no block 2"),
        (pack(GRAD, 0, 2, 1, 0, 16, 0), "not opened"),
        (pack(DATA, 0, 1, 1, 1, 16, 0), "kind 8"),
        (pack(200, 0, 1, 1, 1, 0, 0), "kind 200"),
        (frames.message(m.Terms(1, 1, frozenset({5}))), "no such tensors"),
        (frames.message(m.Stop()), "no place"),
        (frames.message(m.Terms(1, 1, rules=(aps.Add().spec(),), groups=(1,))), "each tensor"),
        (frames.message(m.Terms(1, 1, rules=(aps.Adam().spec(),), groups=(0,))), "not equipped"),
    ],
    ids=range(13),
)
async def test_a_bad_frame_from_a_member_changes_nothing(insider, frame, complaint):
    job, data = insider
    data.send(frame)
    assert complaint in (await data.receive()).text
    await data.closed()
    assert (await job.read(zeros(BLOCK + 4)) == 1).all()


async def test_opening_a_table_that_is_gone_is_refused_and_the_connection_lasts(insider):
    _, data = insider
    data.send(pack(OPEN, 0, 2, 0, 0, 0, 0), pack(OPEN, 0, 1, 0, 0, 0, 0))
    refused = await data.receive()
    assert (refused.table, refused.sequence) == (2, 0)
    assert "no table" in refused.refusal.text
    assert (await data.receive())[0][0] == ACK


async def test_only_whole_blocks_at_the_cursor_are_applied(insider):
    job, data = insider
    first = pack(GRAD, 0, 1, 1, 0, 4 * BLOCK, 0) + ones(BLOCK).tobytes()
    last = pack(GRAD, 0, 1, 1, 1, 16, 0) + ones(4).tobytes()
    data.send(last, first, first, pack(OPEN, 0, 1, 0, 0, 0, 0), last[:-1])
    assert (await data.receive())[0][3:5] == (1, 1)
    assert (await job.read(zeros(BLOCK + 4))).tolist() == [2] * BLOCK + [1] * 4


async def test_max_memory_counts_values_and_state_before_anything_is_allocated(serve):
    job = await serve(2, max_memory=1000)
    with pytest.raises(aps.LimitError, match=r"needs 1,200 bytes.*--max-memory"):
        await job.join(zeros(200), optimizer=aps.Adam())
    ps = await job.join(zeros(200), ones(200), optimizer=aps.SGD(lr=1))
    await job.join(zeros(200), table="second")
    with pytest.raises(aps.LimitError, match="200 of 1,000 are free"):
        await job.join(zeros(200), table="third")
    with pytest.raises(aps.LimitError, match="needs 400 bytes"):
        await ps.configure(momentum=0.9)
    await ps.step()
    assert (await job.read(zeros(200)) == -1).all()


@pytest.mark.parametrize(
    ("limit", "value", "complaint"),
    [("CONNECTIONS", 2, "2 connections"), ("SESSIONS", 1, "2 clients"), ("TABLES", 1, "2 tables")],
)
async def test_a_client_past_a_limit_is_refused_and_the_rest_go_on(
    serve, monkeypatch, limit, value, complaint
):
    job = await serve()
    ps = await job.join(zeros(2), ones(2), optimizer=aps.Add())
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(aps.LimitError, match=complaint):
        await job.join(zeros(2), table="another")
    await ps.step()
    assert ps.version == 1


async def test_exit_when_done_waits_for_every_expected_worker(serve):
    job = await serve(2, exit_when_done=True)
    async with job.client(zeros(2), workers=2):
        pass
    async with job.client(zeros(2), workers=2):
        await job.read(zeros(2))
        assert not any(server.roles.primary.shard.done for server in job.servers)
    for server in job.servers:
        await job.on_servers(server.wait())


async def test_shutdown_stops_every_server(serve):
    job = await serve(3)
    ps = await job.join(zeros(2))
    await ps.stop(shutdown=True)
    for server in job.servers:
        await job.on_servers(server.wait())


async def test_clients_hear_that_the_job_was_stopped(serve):
    job = await serve(2)
    ps = await job.join(zeros(2), workers=2, name="early")
    meeting = asyncio.create_task(ps.barrier())
    await until_waiting(job.address, "early")
    await job.on_servers(job._running.aclose())
    with pytest.raises(aps.UnavailableError, match="was stopped"):
        await meeting


async def test_a_shard_that_loses_the_lead_catches_up(serve):
    job = await serve(2)
    await job.join(ones(4))
    follower = job.servers[1].roles.primary.shard.events

    async def cut():
        follower._stream.fail(ConnectionResetError())

    for table in "abc":
        await eventually(lambda: follower._stream)
        await job.on_servers(cut())
        await job.join(ones(4), table=table)
        assert (await job.read(zeros(4), table=table) == 1).all()
