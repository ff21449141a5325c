"""A bad network between a client and one server."""

import asyncio
import math
import os
import socket
import struct

from aps.base.address import parse_one
from aps.protocol import frames
from aps.transport import shm, tls
from tests.support.jobs import Road


class Proxy:
    """`lifetime()` gives each connection a number of bytes, both ways together, to be cut at.

    Under the `transport` fixture it stands between the ends of shared memory too, where a frame
    counts for the bytes of its block.
    """

    def __init__(self, address, lifetime=lambda: math.inf):
        self.cuts = 0
        self.refusing = False
        self.stalled = asyncio.Event()
        self._target, self._lifetime = parse_one(address), lifetime
        self._allowance = {"up": math.inf, "down": math.inf}
        self._flowing = asyncio.Event()
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._door = None
        if Road.transport == "shm":
            self._door = socket.create_server(shm.door(self.address), family=socket.AF_UNIX)
            asyncio.get_running_loop().add_reader(self._door, self._admit)
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        if self._door:
            asyncio.get_running_loop().remove_reader(self._door)
            self._door.close()
        self.cut()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def stall(self, direction, after):
        """Hold up whichever connection takes the bytes going "up" or "down" past `after`."""
        self._allowance[direction] = after
        self._flowing.clear()
        self.stalled.clear()

    def flow(self):
        self._flowing.set()

    def cut(self):
        for connection in self._connections:
            connection.cancel()

    def _admit(self):
        self._connections.add(task := asyncio.create_task(self._share(self._door.accept()[0])))
        task.add_done_callback(self._connections.discard)

    async def _share(self, near):
        with near, socket.socket(socket.AF_UNIX) as far:
            await tls.ready(near, writing=False)
            files = socket.recv_fds(near, 1, 2)[1]
            try:
                far.connect(shm.door(self._target))
                socket.send_fds(far, [b"\0"], files)
            except OSError:
                return
            finally:
                for file in files:
                    os.close(file)
            await self._carry(*await asyncio.open_unix_connection(sock=near), far)

    async def _carry(self, near_reader, near_writer, far=None):
        self._connections.add(asyncio.current_task())
        writers, pipes, left = [near_writer], [], [self._lifetime()]
        try:
            if not self.refusing:
                far_reader, far_writer = await (
                    asyncio.open_unix_connection(sock=far)
                    if far
                    else asyncio.open_connection(*self._target)
                )
                read = _frames if far else _chunks
                writers.append(far_writer)
                pipes.append(
                    asyncio.create_task(self._pipe(read(near_reader), far_writer, "up", left))
                )
                pipes.append(
                    asyncio.create_task(self._pipe(read(far_reader), near_writer, "down", left))
                )
                await asyncio.wait(pipes, return_when=asyncio.FIRST_COMPLETED)
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self.cuts += left[0] <= 0
            for writer in writers:
                if left[0] <= 0 and self.cuts % 2 and not writer.is_closing():  # a reset, not a FIN
                    linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(*linger)
                writer.transport.abort()
            for pipe in pipes:
                pipe.cancel()
            self._connections.discard(asyncio.current_task())

    async def _pipe(self, source, writer, direction, left):
        try:
            async for data, weight in source:
                if weight > left[0]:
                    data = data[: len(data) * max(left[0], 0) // weight]
                left[0] -= weight
                self._allowance[direction] -= weight
                if self._allowance[direction] < 0 and weight > 1024:  # not a heartbeat
                    self._allowance[direction] = math.inf
                    self.stalled.set()
                    await self._flowing.wait()
                writer.write(data)
                await writer.drain()
                if left[0] <= 0:
                    return
        except (OSError, asyncio.IncompleteReadError):
            pass
        finally:
            await source.aclose()


async def _chunks(reader):
    while data := await reader.read(65536):
        yield data, len(data)


async def _frames(reader):
    yield await reader.readexactly(len(frames.PREAMBLE)), len(frames.PREAMBLE)
    while True:
        head = await reader.readexactly(frames.HEADER_BYTES)
        kind, *_, length, _ = frames.HEADER.unpack(head)
        body = await reader.readexactly(length)
        if kind in (frames.RINGED, frames.MAPPED):
            length = frames.HEADER.unpack_from(body)[5]
        yield head + body, len(head) + length
