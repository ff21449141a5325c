"""Accepting connections."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial

from aps.arrays.shared import SUPPORTED
from aps.base import limits, runtime
from aps.base.address import Address, parse_host
from aps.base.errors import UnavailableError
from aps.base.machine import lack_of_descriptors
from aps.protocol import frames
from aps.protocol.messages import Refusal
from aps.transport import shm, tls
from aps.transport.stream import Opener
from aps.transport.tcp import TcpStream

log = logging.getLogger("aps")

COMPLAINT_SECONDS = 60.0


def listen(host: str, port: int, options: str = "--host or --port") -> socket.socket:
    host = parse_host(host)
    try:
        return runtime.current().listen(Address(host, port))
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise UnavailableError(
            f"can't listen on {Address(host, port)}: {reason}; choose another {options}"
        ) from None


class Listener:
    """Listens on `sock`, and beside it for clients that can share memory."""

    def __init__(
        self,
        sock: socket.socket,
        context: ssl.SSLContext | None,
        accept: Callable[[Opener, str], None],
    ) -> None:
        self._context, self._accept = context, accept
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._pauses: dict[socket.socket, asyncio.TimerHandle] = {}
        self._socks, self._complaint_due = [sock], 0.0
        if SUPPORTED and runtime.current().shares_memory:
            with contextlib.suppress(OSError):  # the name is taken, and TCP will have to do
                name = shm.door(Address(*sock.getsockname()[:2]))
                self._socks.append(socket.create_server(name, family=socket.AF_UNIX, backlog=4096))
        for each in self._socks:
            each.setblocking(False)
            self._listen(each)

    async def close(self) -> None:
        for sock in self._socks:
            self._loop.remove_reader(sock.fileno())
        for pause in self._pauses.values():
            pause.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for sock in self._socks:
            sock.close()

    def _listen(self, listening: socket.socket) -> None:
        # A cancelled `sock_accept` would drop a socket that it had just accepted, unclosed.
        self._loop.add_reader(listening.fileno(), self._take, listening)

    def _take(self, listening: socket.socket) -> None:
        try:
            while True:
                sock, where = listening.accept()
                sock.setblocking(False)
                if sock.family == socket.AF_UNIX:
                    self._open_soon(sock, "this host", self._share)
                elif self._context:
                    self._open_soon(sock, str(Address(*where[:2])), self._secure)
                else:
                    self._accept(partial(TcpStream, sock), str(Address(*where[:2])))
        except BlockingIOError:
            return
        except OSError as error:  # out of descriptors, or reset before it was accepted
            if (cause := lack_of_descriptors(error)) and runtime.now() > self._complaint_due:
                self._complaint_due = runtime.now() + COMPLAINT_SECONDS
                log.warning("new clients must wait, since %s", cause)
            self._loop.remove_reader(listening.fileno())
            self._pauses[listening] = self._loop.call_later(0.05, self._listen, listening)

    async def _share(self, sock: socket.socket) -> Opener:
        await tls.ready(sock, writing=False)
        try:
            memory = shm.take(sock)
        except OSError as error:
            sock.send(frames.PREAMBLE + frames.message(Refusal.of(shm.unmappable(error))))
            raise
        return partial(shm.SharedStream, socket.socket(fileno=sock.detach()), memory=memory)

    async def _secure(self, sock: socket.socket) -> Opener:
        assert self._context
        return partial(TcpStream, await tls.as_server(sock, self._context))

    def _open_soon(
        self,
        sock: socket.socket,
        origin: str,
        prepare: Callable[[socket.socket], Awaitable[Opener]],
    ) -> None:
        async def run() -> None:
            async with asyncio.timeout(limits.GREETING_SECONDS):
                self._accept(await prepare(sock), origin)

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            sock.close()  # does nothing once a stream has taken it over
            if not task.cancelled() and not isinstance(task.exception(), OSError):
                task.result()

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(finish)
