"""A stream over TCP."""

import contextlib
import socket
import sys
from collections.abc import Sequence

from aps.base import limits
from aps.protocol.frames import PAD, pack
from aps.transport.stream import SMALL, Handler, Stream

PADDING = pack(PAD, 0, 0, 0, 0, 0, 0)
TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25  # conda's `socket` lacks the name


class TcpStream(Stream):
    def __init__(self, sock: socket.socket, handler: Handler, message_limit: int) -> None:
        _tune(sock)
        super().__init__(sock, handler, message_limit)

    def push(self, header: bytes, payload: Sequence[memoryview], length: int, kept: bool) -> None:
        # A large NumPy array starts 16 bytes into a page, and a lone header would put its copy 32
        # bytes into the kernel's. AMD's Zen 3 copies 4 times slower across so short a distance.
        if length >= SMALL and not self._outgoing:
            header = PADDING + header
        super().push(header, payload, length, kept)


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # What waits in the kernel can't be overtaken, so let it hold only a block that it hasn't sent.
    sock.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, limits.BLOCK_BYTES)
    # Within one host nothing is congested, and BBR's pacing would cost a large step a third.
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and sock.getsockname()[0] == sock.getpeername()[0]:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
