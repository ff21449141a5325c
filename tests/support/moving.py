"""Servers that come to a `Job` and go, and a way to stop a move at any of its steps."""

import asyncio
import contextlib
import threading

from aps.base.access import Access
from aps.base.address import Place
from aps.base.errors import ApsError
from aps.clientside import resizing
from aps.clientside.admin import ask_once
from aps.protocol import messages as m
from aps.server import Server
from aps.serverside.moves.receiver import Receiver
from aps.serverside.settings import Offer
from tests.support.jobs import MOMENT, eventually


async def offer(job, kind="added", **options):
    """A server on the job's thread, which exits when it is told to. `crash()` ends it at once."""
    given = {**job._options, **({"checkpoint_dir": None} if kind == "lent" else {}), **options}

    async def start():
        server, listening = (
            Server(offer=Offer(kind, job.servers[0].address), **given),
            asyncio.Event(),
        )

        async def live():
            async with server:
                listening.set()
                await server.wait()

        async def crash():
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError, ApsError):
                await running

        server.running = running = asyncio.create_task(live())
        server.crash = lambda: job.on_servers(crash())
        job._running.push_async_callback(crash)
        await listening.wait()
        return server

    return await job.on_servers(start())


async def add(job, kind="added", **options):
    await resizing.begin_job(job.servers[0].address, Access())
    server = await offer(job, kind, **options)
    await resizing.await_share(job.servers[0].address, server.address, Access())
    await eventually(lambda: server.store.index > 0)
    return server


async def drain(server):
    await ask_once(Place(server.address), Access(), m.Drain(), 10 * MOMENT)


async def survey(job):
    return (await ask_once(Place(job.servers[0].address), Access(), m.Survey(), 10 * MOMENT)).lead


async def shares(job):
    return [round(each.share, 2) for each in (await survey(job)).shares]


class Halt:
    """Servers wait before they answer that kind of request, or `after`, until `go` is called."""

    def __init__(self, monkeypatch, kind, *, after=False):
        self._reached, self._released = threading.Event(), threading.Event()
        answer = Receiver.answer

        async def halted(receiver, body):
            result = after and await answer(receiver, body)
            if isinstance(body, kind):
                self._reached.set()
                while not self._released.is_set():
                    await asyncio.sleep(0.002)
            return result or await answer(receiver, body)

        monkeypatch.setattr(Receiver, "answer", halted)

    async def reached(self):
        await eventually(self._reached.is_set)

    def go(self):
        self._released.set()
