"""A bad network between a client and one server."""

import asyncio
import math
import socket
import struct

from aps.address import parse_one


class Proxy:
    """`lifetime()` gives each connection a number of bytes, both ways together, to be cut at."""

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
        return self

    async def __aexit__(self, *exception):
        self._server.close()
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

    async def _carry(self, near_reader, near_writer):
        self._connections.add(asyncio.current_task())
        writers, pipes, left = [near_writer], [], [self._lifetime()]
        try:
            if not self.refusing:
                far_reader, far_writer = await asyncio.open_connection(*self._target)
                writers.append(far_writer)
                pipes.append(asyncio.create_task(self._pipe(near_reader, far_writer, "up", left)))
                pipes.append(asyncio.create_task(self._pipe(far_reader, near_writer, "down", left)))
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

    async def _pipe(self, reader, writer, direction, left):
        try:
            while left[0] > 0 and (data := await reader.read(min(left[0], 65536))):
                left[0] -= len(data)
                self._allowance[direction] -= len(data)
                if self._allowance[direction] < 0 and len(data) > 1024:  # not a heartbeat
                    self._allowance[direction] = math.inf
                    self.stalled.set()
                    await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        except OSError:
            pass
