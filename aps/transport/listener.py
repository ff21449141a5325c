"""Accepting connections."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from aps import limits
from aps.address import Address
from aps.errors import UnavailableError
from aps.transport import tls


def listen(host: str, port: int, options: str = "--host or --port") -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, where = min(found)  # IPv4 first, where a name has both
        return socket.create_server(where[:2], family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UnavailableError(
            f"can't listen on {Address(host, port)}: {reason}; choose another {options}"
        ) from None


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        context: ssl.SSLContext | None,
        accept: Callable[[socket.socket, str], None],
    ) -> None:
        self._sock, self._context, self._accept = sock, context, accept
        self._sock.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    async def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        if self._pause:
            self._pause.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._sock.close()

    def _listen(self) -> None:
        # A cancelled `sock_accept` would drop a socket that it had just accepted, unclosed.
        self._loop.add_reader(self._sock.fileno(), self._take)

    def _take(self) -> None:
        try:
            while True:
                sock, where = self._sock.accept()
                sock.setblocking(False)
                origin = str(Address(*where[:2]))
                if self._context:
                    self._secure_soon(sock, origin, self._context)
                else:
                    self._accept(sock, origin)
        except BlockingIOError:
            return
        except OSError:  # out of descriptors, or reset before it was accepted
            self._loop.remove_reader(self._sock.fileno())
            self._pause = self._loop.call_later(0.05, self._listen)

    def _secure_soon(self, sock: socket.socket, origin: str, context: ssl.SSLContext) -> None:
        async def secure() -> None:
            async with asyncio.timeout(limits.GREETING_SECONDS):
                self._accept(await tls.as_server(sock, context), origin)

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            sock.close()  # does nothing once TLS has taken it over
            if not task.cancelled() and not isinstance(task.exception(), OSError):
                task.result()

        self._tasks.add(task := asyncio.create_task(secure()))
        task.add_done_callback(finish)
