"""Opening a connection to a server: connect, say hello, and try again until a deadline."""

import asyncio
import contextlib
import itertools
import os
import socket

from aps import limits
from aps.address import Address
from aps.errors import ApsError, UnavailableError
from aps.loops import patience
from aps.protocol.frames import PING, Header
from aps.protocol.job import restarted
from aps.protocol.messages import Hello, Message, Refusal, Welcome
from aps.transport.tcp import Handler, Stream

ATTEMPT_SECONDS = 10.0  # a connection made during a partition may never recover
LONGEST_PAUSE = 0.25


async def dial(
    address: Address, hello: Hello, handler: Handler, timeout: float, instance: int | None = None
) -> tuple[Stream, Welcome]:
    """Return a stream that reports to `handler`. With `instance`, only that process will do."""
    reason = "no answer"
    with contextlib.suppress(TimeoutError):
        async with patience(timeout):
            for attempt in itertools.count() if timeout > 0 else ():
                try:
                    async with patience(ATTEMPT_SECONDS):
                        return await _greet(address, hello, handler, instance)
                except ApsError:  # an answer, and trying again would get the same
                    raise
                except OSError as error:
                    reason = _explain(error) or reason
                await asyncio.sleep(min(0.002 * 2 ** min(attempt, 10), LONGEST_PAUSE))
    raise UnavailableError(
        f"can't reach server {address} ({reason}); check that `aps serve` is running there"
    )


def _explain(error: OSError) -> str:
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return error.strerror or str(error)


async def _greet(
    address: Address, hello: Hello, handler: Handler, instance: int | None
) -> tuple[Stream, Welcome]:
    greeting = _Greeting(address)
    stream = Stream(await _connect(address), greeting, limits.MESSAGE_BYTES)
    try:
        stream.send(hello)
        await greeting.answered.wait()
        welcome = greeting.welcome
        if welcome and instance not in (None, welcome.instance):
            raise restarted(address)
        if greeting.error or not welcome:
            raise greeting.error or ConnectionResetError()
    except BaseException:
        stream.close()
        raise
    stream.hand_to(handler)
    return stream, welcome


async def _connect(address: Address) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError()
    for family, kind, _, _, where in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
        sock = socket.socket(family, kind)
        try:
            sock.setblocking(False)
            await loop.sock_connect(sock, where)
            if sock.getsockname() == sock.getpeername():  # TCP allows it, if nothing listens
                raise ConnectionRefusedError("connection refused")
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return sock
    raise failure


class _Greeting(Handler):
    """Waits for the welcome. Notices that follow it closely are repeated with each heartbeat."""

    def __init__(self, address: Address) -> None:
        self.answered = asyncio.Event()
        self.welcome: Welcome | None = None
        self.error: Exception | None = None
        self._address = address

    def on_message(self, number: int, body: Message) -> None:
        if isinstance(body, Welcome):
            self.welcome = body
        elif isinstance(body, Refusal):
            self.error = body.error(self._address)
        self.answered.set()

    def on_frame(self, header: Header) -> None:
        if header[0] != PING:
            super().on_frame(header)

    def on_lost(self, error: Exception) -> None:
        if isinstance(error, ApsError):
            error = type(error)(f"{self._address} is no server for this aps: {error}")
        self.error = self.error or error
        self.answered.set()
