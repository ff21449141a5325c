"""Bad networks, and processes that are slow, frozen or dead."""

import asyncio
import contextlib
import errno
import http.server
import random
import signal
import socket
import threading
import time

import numpy as np
import psutil
import pytest

import aps
from aps.base.errors import EvictedError
from aps.base.limits import LARGEST_BLOCK
from aps.transport.ring import SLOTS
from tests.support.children import answer, server_process, worker_process
from tests.support.jobs import (
    BLOCK,
    MOMENT,
    eventually,
    free_port,
    members,
    ones,
    until_waiting,
    zeros,
)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("fake-gpu", marks=pytest.mark.long),
        pytest.param("cuda:0", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
@pytest.mark.usefixtures("transport")
async def test_the_sum_is_exact_through_connections_cut_at_random_bytes(serve, proxy, device):
    job, size, steps = await serve(2, device=device), 7 * BLOCK + 5, 25
    rng = random.Random(0)

    def lifetime():  # from inside the greeting to a few blocks
        return int(2 ** rng.uniform(3, 23))

    await job.join(zeros(size), optimizer=aps.Add())
    links = [await proxy(address, lifetime=lifetime) for address in job.addresses]

    async def work():
        param = zeros(size)
        async with job.client(param, ones(size), address=[link.address for link in links]) as ps:
            for step in range(1, steps + 1):
                await ps.step()
                assert param.min() >= step

    await asyncio.gather(work(), work())
    assert (await job.read(zeros(size)) == 2 * steps).all()
    assert min(link.cuts for link in links) > steps


@pytest.mark.usefixtures("transport")
@pytest.mark.long
async def test_a_reader_never_sees_a_torn_block(serve, proxy, device):
    job, size = await serve(device=device), 48 * BLOCK  # more than the sockets hold
    link, seen, states = await proxy(job.address), zeros(size), set()
    writers = [await job.join(zeros(size), ones(size), optimizer=aps.Add()) for _ in range(2)]
    reader = await job.join(seen, readonly=True, address=link.address)
    for round_ in range(6):
        link.stall("down", after=(round_ + 0.5) * 4 * BLOCK)
        pull = reader.recv_param()
        await link.stalled.wait()
        await asyncio.gather(*(writer.send_grad() for writer in writers))
        pushes = [writer.send_grad() for writer in writers]
        link.flow()
        await asyncio.gather(pull, *pushes)
        blocks = seen.reshape(-1, BLOCK)
        assert (blocks == blocks[:, :1]).all()
        assert reader.version == blocks.min()
        states.add(len(set(blocks[:, 0])))
    assert max(states) > 1  # the writes really did fall inside the pulls


@pytest.mark.usefixtures("transport")
async def test_a_client_that_stops_reading_stalls_nobody(serve, proxy):
    job, size = await serve(), 100 * BLOCK
    link, param = await proxy(job.address), zeros(size)
    ps = await job.join(param, ones(size), optimizer=aps.Add())
    stuck = await job.join(zeros(size), readonly=True, address=link.address)
    link.stall("down", after=0)
    pull = stuck.recv_param()
    await link.stalled.wait()
    await ps.step()
    assert param.all()
    assert not pull.done()
    unsent = (
        job.servers[0].roles.primary.connections.data[stuck._member.session.id].stream._outgoing
    )
    assert sum(map(len, unsent)) < 2 * LARGEST_BLOCK


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.usefixtures("transport")
@pytest.mark.long
async def test_the_others_wait_for_the_initialiser_or_replace_it(serve, proxy, dies):
    job, size = await serve(2), 16 * BLOCK
    links = [await proxy(address) for address in job.addresses]
    links[1].stall("up", after=4 * 2 * BLOCK)
    timeout = (4 if dies else 30) * MOMENT
    address, param, seen = [link.address for link in links], 2 * ones(size), zeros(size)
    first = asyncio.create_task(
        job.join(ones(size), address=address, name="first", timeout=timeout)
    )
    await links[1].stalled.wait()
    others = asyncio.gather(job.join(param, name="second"), job.join(seen, readonly=True))
    assert await until_waiting(job.address, "second") == "for first to initialise table 'params'"
    for link in links:
        link.refusing = dies
        link.cut() if dies else link.flow()
    with pytest.raises(aps.UnavailableError) if dies else contextlib.nullcontext():
        await first
    await others
    assert set(param) == set(seen) == {2 if dies else 1}


@pytest.mark.usefixtures("transport")
async def test_an_upload_that_stalls_is_moved_to_a_new_connection(serve, proxy):
    job, size = await serve(), 8 * BLOCK
    link, param = await proxy(job.address), {"a": zeros(size), "absent": ones(5)}
    options = {"optimizer": aps.SGD(lr=1, weight_decay=1), "timeout": 2 * MOMENT}
    ps = await job.join(param, {"a": ones(size)}, address=link.address, **options)
    link.stall("up", after=0)
    await ps.step()
    assert link.stalled.is_set()
    assert (set(param["a"]), set(param["absent"])) == ({-1}, {1})


@pytest.mark.usefixtures("transport")
async def test_nothing_follows_a_frame_that_the_system_failed_to_send(serve):
    job, param = await serve(), zeros(4 * BLOCK)
    ps = await job.join(param, ones(4 * BLOCK), optimizer=aps.Add())
    stream = ps._member.session.links[0].stream

    class Failing(socket.socket):
        def sendmsg(self, buffers):
            self.sendmsg = super().sendmsg
            self.send(b"".join(buffers)[:1000])
            raise OSError(errno.ENOBUFS, "no buffer space")

    stream._sock = Failing(fileno=stream._sock.detach())
    stream._sock.setblocking(False)
    await ps.step()
    assert (param == 1).all()


@pytest.mark.usefixtures("transport")
async def test_time_spent_computing_is_not_charged_to_a_reconnect(serve):
    job, param = await serve(), zeros(4)
    ps = await job.join(param, ones(4), optimizer=aps.Add(), timeout=MOMENT)
    ps._member.session.links[0].stream.fail(ConnectionResetError())
    await ps.ping()
    time.sleep(1.5 * MOMENT)
    await ps.step()
    assert (param == 1).all()


async def test_nothing_listens():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(aps.UnavailableError, match=f"{address}.*refused.*aps serve"):
        async with asyncio.timeout(10 * MOMENT):
            await aps.Client(zeros(2), address=address, timeout=0.2).start()


@pytest.mark.parametrize("answers", [True, False])
async def test_something_else_listens(answers):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web:
        address = f"127.0.0.1:{web.server_port}"
        if answers:
            threading.Thread(target=web.handle_request).start()
        complaint = f"{address}.*{'speak aps' if answers else 'no answer'}"
        with pytest.raises(aps.UnavailableError, match=complaint):
            async with asyncio.timeout(10 * MOMENT):
                await aps.Client(zeros(2), address=address, timeout=MOMENT).start()


async def test_workers_may_start_before_the_servers(serve, proxy):
    port, param = free_port(), ones(4)
    async with contextlib.AsyncExitStack() as stack:
        client = aps.Client(param, address=f"127.0.0.1:{port}")
        joining = asyncio.create_task(stack.enter_async_context(client))
        await asyncio.wait([joining], timeout=0.2)
        assert not joining.done()
        job = await serve(port=port)
        await joining
        assert (await job.read(param) == 1).all()


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_server_that_restarts_empty_is_named_and_serves_nothing(family, victim):
    servers = [await server_process(family) for _ in range(2)]
    addresses, param = [address for _, address in servers], ones(10)
    process, address = servers[victim]
    async with aps.Client(param, ones(10), address=addresses, optimizer=aps.Add()) as ps:
        process.kill()
        process.wait()
        await server_process(family, f"--port={address.split(':')[1]}")  # the same port, at once
        for _ in range(2):
            with pytest.raises(aps.UnavailableError, match=f"{address} has restarted"):
                await ps.step()
    assert param.all()
    with pytest.raises(aps.UnavailableError, match=f"{address} has restarted"):
        await aps.Client(param, address=addresses).start()


async def test_a_frozen_server_fails_pending_calls_and_stop_returns(family):
    process, address = await server_process(family)
    ps = aps.Client(zeros(4), ones(4), address=address, optimizer=aps.Add(), timeout=MOMENT)
    await ps.start()
    process.send_signal(signal.SIGSTOP)
    await eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    push = ps.send_grad()
    async with asyncio.timeout(10 * MOMENT):
        await ps.stop()
    with pytest.raises(aps.UnavailableError, match=address):
        await push


async def test_a_worker_that_never_yields_is_alive(serve):
    job, param = await serve(2, evict_after=MOMENT), zeros(4)
    ps = await job.join(param, ones(4), optimizer=aps.Add(), timeout=MOMENT)
    session = ps._member.session
    ps.send_grad()
    until = time.monotonic() + 3 * MOMENT
    while time.monotonic() < until:
        pass
    await ps.step()
    assert (param == 2).all()
    assert ps._member.session is session


@pytest.mark.usefixtures("transport")
async def test_a_frozen_worker_is_evicted_and_joins_again(serve, family):
    job, param = await serve(2, evict_after=MOMENT), zeros(4)
    ps = await job.join(param, ones(4), optimizer=aps.Add(), workers=2, name="patient")
    other = await worker_process(family, job.address, 4, name="frozen")
    other.send_signal(signal.SIGSTOP)
    await ps.barrier()
    assert (list(await members(job.address)), ps.num_workers) == (["patient"], 1)
    await ps.step()
    other.send_signal(signal.SIGCONT)
    if (outcome := await answer(other, "step()")) != "None":  # if it steps before it hears
        assert outcome.startswith("EvictedError")
        assert await answer(other, "step()") == "None"
    assert await answer(other, "rank") == "1"
    await asyncio.gather(ps.barrier(), answer(other, "barrier()"))
    assert (await job.read(param) == 2).all()


@pytest.mark.usefixtures("transport")
async def test_a_write_cut_off_by_eviction_raises_and_is_never_resent(serve, proxy):
    job, size = await serve(evict_after=MOMENT), 8 * BLOCK
    link, param = await proxy(job.address), zeros(size)
    ps = await job.join(param, ones(size), optimizer=aps.Add(), address=link.address)
    link.stall("up", after=4 * 3.5 * BLOCK)
    push = ps.send_grad()
    await link.stalled.wait()
    await eventually(lambda: job.servers[0].store.table(1).shard.versions[2])
    link.refusing = True
    link.cut()
    await eventually(lambda: not job.servers[0].store.sessions)
    link.refusing = False
    with pytest.raises(EvictedError, match="partly applied"):
        await push
    await ps.step()
    assert [set(block) for block in param.reshape(-1, BLOCK)] == [{2}] * 3 + [{1}] * 5
    assert ps.version == 2


async def test_a_killed_worker_holds_up_no_barrier(serve, family):
    job = await serve(2, evict_after=1000)
    ps = await job.join(zeros(4), workers=2, name="patient")
    other = await worker_process(family, job.address, 4, name="doomed")
    meeting = asyncio.create_task(ps.barrier())
    assert await until_waiting(job.address, "patient") == "at a barrier for doomed"
    other.kill()
    await meeting


async def test_servers_listed_in_another_order(serve):
    job = await serve(2)
    await job.join(ones(4))
    for address in job.addresses[::-1], job.addresses[1:]:
        with pytest.raises(aps.MismatchError, match=f"servers are {job.address}.*same order"):
            await job.join(zeros(4), address=address)
    with pytest.raises(aps.UsageError, match="one server"):
        await job.join(zeros(4), address=[job.addresses[0], f"localhost:{job.addresses[0][10:]}"])


async def test_of_two_first_workers_with_different_orders_one_wins(serve):
    job = await serve(3)
    joins = [job.join(ones(4), address=order) for order in (job.addresses, job.addresses[::-1])]
    outcomes = await asyncio.gather(*joins, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {aps.Client, aps.MismatchError}


async def test_host_names_ipv6_and_spaces(serve):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    first, second = await serve(host="localhost"), await serve(host="::1")
    assert second.address.startswith("[::1]:")
    address = f" localhost:{first.servers[0].address.port}, {second.address} "
    async with aps.Client(ones(4), address=address):
        assert (await first.read(zeros(4), address=address) == 1).all()


@pytest.mark.parametrize("kind", ["tcp", "shm"])
@pytest.mark.long
async def test_64_workers_wait_for_a_slow_server_whose_memory_stays_flat(family, kind):
    process, address = await server_process(family)
    size, server = 32 * BLOCK, psutil.Process(process.pid)
    param, grad = zeros(size), ones(size)
    async with contextlib.AsyncExitStack() as stack:
        options = {"address": address, "optimizer": aps.Add(), "check_finite": False}
        options["transport"] = kind
        workers = [
            await stack.enter_async_context(aps.Client(param, grad, **options)) for _ in range(64)
        ]
        await workers[0].step()
        usage = [server.memory_info()]
        process.send_signal(signal.SIGSTOP)
        pushes = [worker.send_grad() for worker in workers]
        assert all([await worker.ping() for worker in workers])
        process.send_signal(signal.SIGCONT)
        for push in pushes:
            await push
            usage.append(server.memory_info())
        await workers[0].recv_param()
    assert (param == 65).all()
    rings = [each.shared * (kind == "shm") for each in usage]  # which are the clients' memory
    own = [each.rss - ring for each, ring in zip(usage, rings, strict=True)]
    assert max(own) - own[0] < 64 * 2 * 4 * BLOCK  # two blocks each, of the 32 that each one sent
    assert max(rings) - rings[0] < 64 * (SLOTS + 1) * 4 * BLOCK


@pytest.mark.long
async def test_10000_reconnects_leave_nothing_behind(family):
    process, address = await server_process(family)
    param, processes = zeros(4), [psutil.Process(process.pid), psutil.Process()]
    async with aps.Client(param, ones(4), address=address, optimizer=aps.Add()) as ps:
        link = ps._member.session.links[0]

        async def usage_after(reconnects):
            for _ in range(reconnects):
                ps.send_grad()
                await ps.ping()
                link.stream.fail(ConnectionResetError())
                await ps.wait()
                await ps.recv_param()
            return np.array([(each.num_fds(), each.memory_info().rss) for each in processes])

        before = await usage_after(1000)
        growth = await usage_after(9000) - before
    assert (param == 10_000).all()
    assert (growth < (3, 8 * 2**20)).all()


@pytest.mark.skipif(psutil.virtual_memory().available < 5.5 * 2**30, reason="needs 5.5 GiB free")
@pytest.mark.timeout(600)
@pytest.mark.long
async def test_a_tensor_over_4_gib(serve, tmp_path):
    job, size = await serve(), 2**32 + 3 * BLOCK
    param = np.memmap(tmp_path / "param", np.uint8, "w+", shape=size)  # spares memory
    param.filename.unlink()
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, size - 1]
    param[marks] = range(1, 7)
    ps = await job.join(param, param, optimizer=aps.Add())
    await ps.step()
    assert param[marks].tolist() == [2, 4, 6, 8, 10, 12]
    assert np.count_nonzero(param) == 6
