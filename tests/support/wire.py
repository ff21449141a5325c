"""A client that says exactly what a test tells it to."""

import asyncio
import contextlib
import socket

from aps.base.address import parse_one
from aps.protocol import frames, messages
from aps.transport.shm import door
from tests.support.jobs import MOMENT


class Wire:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    def send(self, *parts):
        for part in parts:
            self._writer.write(frames.message(part) if isinstance(part, messages.Message) else part)

    async def greet(self, role, session):
        self.send(frames.PREAMBLE, messages.Hello(role, session))
        assert await self._reader.readexactly(len(frames.PREAMBLE)) == frames.PREAMBLE
        return await self.receive()

    async def ask(self, request, number=1):
        self.send(frames.message(request, number))
        while isinstance(answer := await self.receive(), messages.Status):
            pass
        return answer

    async def receive(self):
        """The next message, or the next other frame as (header, payload)."""
        while True:
            header = frames.HEADER.unpack(await self._reader.readexactly(frames.HEADER.size))
            payload = await self._reader.readexactly(header[5])
            if header[0] != frames.PING:
                return (
                    messages.decode(payload) if header[0] == frames.MESSAGE else (header, payload)
                )

    async def closed(self):
        """Wait for the server to close the connection. Return what it said last."""
        async with asyncio.timeout(15 * MOMENT):
            with contextlib.suppress(ConnectionResetError):
                return await self._reader.read()
        return b""


@contextlib.asynccontextmanager
async def wire(address, files=None):
    """Over TCP, or to the door for shared memory with these `files`."""
    if files is None:
        reader, writer = await asyncio.open_connection(*parse_one(address))
    else:
        (sock := socket.socket(socket.AF_UNIX)).connect(door(address))
        socket.send_fds(sock, [b"\0"], files)
        reader, writer = await asyncio.open_unix_connection(sock=sock)
    try:
        yield Wire(reader, writer)
    finally:
        writer.transport.abort()
