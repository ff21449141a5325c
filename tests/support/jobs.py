"""Real servers on real sockets, on a thread of the test's process, where they can be inspected."""

import asyncio
import contextlib
import inspect
import os
import socket
import time

import numpy as np

import aps
from aps.base.access import Access
from aps.base.address import Place, parse
from aps.base.limits import BLOCK_BYTES
from aps.base.loops import LoopThread
from aps.clientside.admin import ask_once
from aps.protocol.messages import Survey
from aps.server import Server

# Every deadline in the tests is a multiple of this. Raise it on a slow machine.
MOMENT = float(os.environ.get("APS_TEST_MOMENT", "1"))
BLOCK = BLOCK_BYTES // 4  # float32 elements
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = iter(range(12_000 + 1000 * (WORKER % 20), 32_000, 4))  # with room for a job's other servers


class Road:
    """How the test's blocks travel: "auto", or as the `transport` fixture says."""

    transport = "auto"
    zeros = np.zeros


class Job:
    def __init__(self, servers, **options):
        self.servers = []
        self._count, self._options = servers, options
        self._clients = []

    async def __aenter__(self):
        self._thread, self._running = LoopThread("test-servers"), contextlib.AsyncExitStack()

        async def start():
            for _ in range(self._count):
                self.servers.append(
                    await self._running.enter_async_context(Server(**self._options))
                )

        try:
            await self.on_servers(start())
        except BaseException:
            await self.__aexit__()
            raise
        self.addresses = [str(server.address) for server in self.servers]
        self.address = ",".join(self.addresses)
        return self

    async def __aexit__(self, *exception):
        for client in self._clients:
            await client.__aexit__(None, asyncio.CancelledError(), None)
        await self.on_servers(self._running.aclose())
        self._thread.close()

    async def on_servers(self, work):
        return await asyncio.wrap_future(self._thread.submit(work))

    def client(self, param, grad=None, **options):
        options = {"address": self.address, "transport": Road.transport, **options}
        self._clients.append(aps.Client(param, grad, **options))
        return self._clients[-1]

    async def join(self, param, grad=None, **options):
        client = self.client(param, grad, **options)
        await client.start()
        return client

    async def crew(self, count, size, **options):
        """Workers named w0, w1…, with float32 `param` and `grad` as attributes. w0's grad is 1."""
        workers = []
        for rank in range(count):
            param, grad = zeros(size), ones(size) + rank
            ps = await self.join(param, grad, **{"workers": count, "name": f"w{rank}", **options})
            ps.param, ps.grad = param, grad
            workers.append(ps)
        return workers

    async def store(self, make=aps.KVStore, **options):
        self._clients.append(
            store := make(**{"address": self.address, "transport": Road.transport, **options})
        )
        await store.start()
        return store

    async def evict(self, client):
        session = client._member.session

        async def end():
            self.servers[0].roles.primary.shard.events.lead.end(session.id, "the test says so")

        await self.on_servers(end())
        await eventually(lambda: session.over)

    async def read(self, like, **options):
        """The table's values, as a new reader finds them."""
        if isinstance(like, dict):
            values = {name: np.zeros(array.shape, array.dtype) for name, array in like.items()}
        else:
            values = np.zeros(like.shape, like.dtype)
        async with self.client(values, readonly=True, **options):
            return values


async def members(address):
    """The job's clients by name, as the lead sees them."""
    report = await ask_once(Place(parse(address)[0]), Access.of(None), Survey(), 10 * MOMENT)
    clients = report.lead.clients if report.lead else ()
    return {client.name: client for client in clients if client.state in ("present", "lost")}


async def until_waiting(address, name, words=""):
    """Wait until the lead says that `name` is waiting, and return what for."""

    async def waiting():
        text = getattr((await members(address)).get(name), "waiting", None)
        return text and words in text and text

    return await eventually(waiting)


async def eventually(condition, moments=30):
    deadline = time.monotonic() + moments * MOMENT
    while True:
        result = condition()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


def zeros(size, dtype=np.float32):
    return Road.zeros(size, dtype)


def ones(size, dtype=np.float32):
    (array := zeros(size, dtype)).fill(1)
    return array


def free_port():
    """It is below those that the system hands out, so no other test's connection takes it."""
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
