"""What is particular to shared memory. The `transport` fixture runs the contract over it."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

import aps
from aps.arrays.shared import arena, sealed
from aps.base import libc
from aps.protocol import frames, messages
from aps.protocol.frames import GRAD, MAPPED, OPEN, RINGED, pack
from aps.transport.ring import RING_BYTES
from aps.transport.shm import EXTENT, SharedStream
from tests.support.children import answer, server_process, worker_process
from tests.support.jobs import BLOCK, MOMENT, eventually, ones, zeros
from tests.support.wire import wire


def streams(ps):
    return [link.stream for link in ps._member.session.links]


def mappings(process):
    return [each.path for each in process.memory_maps() if "memfd:aps" in each.path]


async def test_auto_shares_memory_with_each_server_that_it_can(serve, proxy):
    job, param = await serve(2), zeros(4 * BLOCK)
    address = [job.addresses[0], (await proxy(job.addresses[1])).address]
    ps = await job.join(param, ones(4 * BLOCK), optimizer=aps.Add(), address=address)
    await ps.step()
    assert [isinstance(stream, SharedStream) for stream in streams(ps)] == [True, False]
    assert (param == 1).all()
    with pytest.raises(aps.UnavailableError, match=f"share memory with server {address[1]}.*auto"):
        await job.join(param, address=address, transport="shm", timeout=MOMENT)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_server_on_every_interface_is_found(serve, host, monkeypatch):
    monkeypatch.setenv("APS_TOKEN", "secret")
    job = await serve(host="0.0.0.0", access=aps.base.access.Access("secret"))
    ps = await job.join(zeros(4), address=f"{host}:{job.servers[0].address.port}")
    assert isinstance(streams(ps)[0], SharedStream)


async def test_another_users_server_is_reached_by_tcp(serve, monkeypatch):
    job, ours = await serve(), os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: ours + 1)
    assert not isinstance(streams(await job.join(zeros(4)))[0], SharedStream)


async def test_no_ring_carries_the_arrays_of_zeros(serve):
    job, whole = await serve(), aps.zeros((2, 3 * BLOCK))
    param = {"a": whole[0, :1000], "b": whole[0, 1000:]}
    grad = {"a": aps.zeros(1000), "b": whole[1, 1000:]}
    ps = await job.join(param, grad, optimizer=aps.Add())
    grad["a"][:], grad["b"][:] = 1, 2
    await ps.step()
    assert (set(param["a"]), set(param["b"])) == ({1}, {2})
    assert not any(np.asarray(slot).any() for slot in streams(ps)[0]._out._slots)

    ps.reset(param, {"a": ones(1000), "b": (later := aps.zeros(grad["b"].shape))})
    later[:] = 5  # the arena has grown since the server mapped it
    await ps.step()
    assert (set(param["a"]), set(param["b"])) == ({2}, {7})


@pytest.mark.parametrize("size", [41 * BLOCK + 3, 81 * BLOCK + 3])
@pytest.mark.long
async def test_large_shards_have_larger_blocks_and_restore_as_small_ones(
    serve, transport, size, tmp_path
):
    job, param, grad = await serve(checkpoint_dir=tmp_path), zeros(size), zeros(size)
    grad[:] = np.arange(size) % 1021
    rule = aps.SGD(lr=1, momentum=0.5)
    async with job.client(param, grad, optimizer=rule) as ps:
        await ps.step()
        await ps.checkpoint()
    assert len(job.servers[0].store.table(1).shard.blocks) == 21
    await job.__aexit__()
    job.servers, job._count = [], 3
    await job.__aenter__()
    await (await job.join(param, grad, optimizer=rule)).step()
    np.testing.assert_array_equal(param, -2.5 * grad)


async def test_scribbling_on_a_gradient_poisons_nothing(family):
    _, address = await server_process(family)
    size, done, refused = 4 * BLOCK, threading.Event(), 0
    param, grad = aps.zeros(size), aps.zeros(size)

    def scribble():
        while not done.is_set():
            grad.fill(np.nan)
            grad.fill(1)

    options = {"address": address, "optimizer": aps.Add(), "check_finite": False}
    async with aps.Client(param, grad, transport="shm", **options) as ps:
        scribbling = asyncio.create_task(asyncio.to_thread(scribble))
        try:
            while refused < 100 or param.min() < 20:
                try:
                    await ps.step()
                except aps.NonFiniteError:
                    refused += 1
                assert np.isfinite(param).all()
        finally:
            done.set()
            await scribbling


@pytest.mark.parametrize("count", [0, 2**64 - 1])
async def test_a_false_count_in_a_ring_troubles_only_its_own_connection(serve, count):
    job, size = await serve(), 12 * BLOCK
    liar = await job.join(zeros(size), ones(size), optimizer=aps.Add())
    honest = await job.join(param := zeros(size), ones(size))
    streams(liar)[0]._in.give_back = lambda: streams(liar)[0]._in._taken.__setitem__(0, count)
    liar.recv_param()
    await liar.ping()
    for _ in range(3):
        await honest.step()
    assert (param == 3).all()


async def test_a_spoilt_count_is_put_right(serve):
    ps = await (await serve()).join(
        param := zeros(12 * BLOCK), ones(12 * BLOCK), optimizer=aps.Add()
    )
    reader = streams(ps)[0]._in
    reader.give_back = lambda: setattr(reader, "_count", reader._count + 1)
    await ps.step()
    assert (param == 1).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
async def test_blocks_of_which_half_has_no_gradient_come_back_whole(serve, dtype):
    param = {f"{n:02}": np.ones(BLOCK // 2, dtype) for n in range(32)}
    grad = {name: param[name].copy() if int(name) % 2 else None for name in param}
    ps = await (await serve()).join(param, grad, optimizer=aps.Add())
    for step in range(1, 6):
        await ps.step()
        assert all((param[name] == 1 + step * (int(name) % 2)).all() for name in param)


def test_zeros_is_numpys_where_files_may_not_grow():
    program = "import aps; print(aps.zeros(10**6).sum())"
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", sys.executable, "-Bc", program]
    assert subprocess.check_output(limited, text=True) == "0.0\n"


async def test_a_block_that_is_read_after_its_client_has_hung_up_is_dropped(family):
    process, address = await server_process(family, "--evict-after=1000")
    param, grad = zeros(BLOCK), aps.zeros(BLOCK)
    async with aps.Client(param, grad, address=address, optimizer=aps.Add()) as ps:
        process.send_signal(signal.SIGSTOP)
        await eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        grad[:] = 1
        push = ps.send_grad()
        await ps.ping()
        ps._member.session.end(aps.base.errors.EvictedError("the test says so"))
        with pytest.raises(aps.ApsError):
            await ps.wait()
        assert push.done()
        grad[:] = 7  # it is the caller's again
        process.send_signal(signal.SIGCONT)
        await ps.recv_param()
    assert not param.any()


@pytest.mark.parametrize("bad", ["none", "unsealed", "short", "pipe"])
async def test_memory_that_could_fault_is_refused(serve, bad):
    job = await serve()
    with contextlib.ExitStack() as stack:
        rings, arrays = sealed("test", 2 * RING_BYTES), sealed("test", 0)
        short, unsealed, pipe = sealed("test", 4096), libc.memory_file("test"), os.pipe()
        for file in rings, arrays, short, unsealed, *pipe:
            stack.callback(os.close, file)
        files = {
            "none": [], "unsealed": [rings, unsealed], "short": [short, arrays], "pipe": pipe,
        }  # fmt: skip
        async with wire(job.address, files[bad]) as caller:
            assert b"can't map this client's memory" in await caller.closed()
    await job.join(zeros(4), transport="shm")


@pytest.mark.parametrize(
    ("kind", "inner", "extents", "complaint"),
    [
        (MAPPED, (GRAD, 4 * BLOCK), [(2**40, 4 * BLOCK)], "outside"),
        (MAPPED, (GRAD, 4 * BLOCK), [(0, 4)], "no block"),
        (MAPPED, (frames.MESSAGE, 4), [(0, 4)], "no block"),
        (RINGED, (GRAD, 2**31), [], "no block"),
        (RINGED, (GRAD, 4), [(0, 4)], "no place"),
    ],
)
async def test_a_false_address_closes_its_connection(serve, kind, inner, extents, complaint):
    job, param = await serve(), zeros(BLOCK)
    ps = await job.join(param, ones(BLOCK), optimizer=aps.Add())
    other = await job.join(zeros(BLOCK))
    files = sealed("test", 2 * RING_BYTES), sealed("test", 4 * BLOCK)
    streams(other)[0].close()
    async with wire(job.address, files) as caller:
        await caller.greet("data", other._member.session.id)
        body = pack(inner[0], 0, 1, 1, 0, inner[1], 0) + b"".join(EXTENT.pack(*e) for e in extents)
        caller.send(pack(OPEN, 0, 1, 0, 0, 0, 0), pack(kind, 0, 0, 0, 0, len(body), 0), body)
        while not isinstance(refusal := await caller.receive(), messages.Refusal):
            pass
        assert complaint in str(refusal.error(job.address))
    for file in files:
        os.close(file)
    await ps.step()
    assert (param == 1).all()


async def test_nothing_is_left_of_a_killed_worker(family):
    process, address = await server_process(family)
    server, before = psutil.Process(process.pid), set(Path("/dev/shm").iterdir())
    descriptors = server.num_fds()
    worker = await worker_process(family, address, 8 * BLOCK, transport="shm")
    assert await answer(worker, "reset(aps.zeros(size), aps.zeros(size))") == "None"
    await answer(worker, "send_param()")
    assert await answer(worker, "wait()") == "None"
    assert len(mappings(server)) == 2
    worker.kill()
    await eventually(lambda: not mappings(server) and server.num_fds() == descriptors)
    assert not any("aps" in new.name for new in set(Path("/dev/shm").iterdir()) - before)


def test_it_needs_no_room_in_dev_shm(alone):
    program = (
        "import aps\n"
        "param, grad = aps.zeros(25_000_000), aps.zeros(25_000_000)\n"
        "grad[:] = 1\n"
        "with aps.LocalCluster() as cluster, aps.blocking.Client(\n"
        "    param, grad, address=cluster.address, optimizer=aps.Add(), transport='shm'\n"
        ") as ps:\n"
        "    ps.step()\n"
        "print(param.min())"
    )
    cramped = ["sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && "$@"', "-"]
    command = [*alone, *cramped, sys.executable, "-c", program]
    assert subprocess.check_output(command, timeout=120 * MOMENT) == b"1.0\n"


@pytest.mark.parametrize("shape", [5, (2, 3), [4, 0], (), np.int64(3), np.array([2, 2])])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", np.float64, float, "uint8"])
def test_zeros_is_like_numpys(shape, dtype):
    ours, theirs = aps.zeros(shape, dtype), np.zeros(shape, dtype)
    np.testing.assert_array_equal(ours, theirs, strict=True)
    assert ours.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((-1,), aps.UsageError, "dimension"),
        ((2.5,), aps.UsageError, "dimension"),
        ((3, "floaty"), aps.UsageError, "dtype"),
        ((3, object), aps.ApsError, "object"),
        ((2**50,), aps.LimitError, "memory"),
    ],
)
def test_zeros_explains_a_mistake(arguments, error, words):
    with pytest.raises(error, match=words):
        aps.zeros(*arguments)


def test_freed_arrays_give_their_memory_back_and_leave_no_values():
    gc.collect()
    kept, used = aps.zeros(1000), os.fstat(arena.file).st_blocks
    for _ in range(3):
        view = aps.zeros(BLOCK)[5:]
        assert not view.any()
        view[:] = 1
        del view
    assert os.fstat(arena.file).st_blocks == used
    assert not kept.any()


def test_a_forked_child_neither_changes_nor_frees_its_parents_arrays():
    program = (
        "import os, aps\n"
        "a, b = aps.zeros(9999), aps.zeros(9999)\n"
        "a[:] = b[:] = 1\n"
        "if not os.fork():\n"
        "    seen = a.min(); a[:] = 2; del b; aps.zeros(9999)[:] = 3\n"
        "    os._exit(int(seen))\n"
        "print(os.wait()[1] >> 8, a.max(), b.min(), b.max())"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1 1.0 1.0 1.0\n"
