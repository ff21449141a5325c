"""One connection, driven by the loop's readiness callbacks.

asyncio's transports keep or copy what they are given, differently in each version, and read
into one buffer at a time. With the socket itself, a block leaves from where it lives and lands
where it belongs, on any loop, and it is always known which bytes have gone.

This copies every block into the socket. `shm` has a way round that.
"""

import asyncio
import contextlib
import os
import socket
import ssl
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from aps.base import limits, runtime
from aps.base.errors import ApsError, ProtocolError
from aps.protocol import frames
from aps.protocol.frames import Header
from aps.protocol.messages import Message, Refusal
from aps.transport.gate import Gate
from aps.transport.tls import Secure

READS_PER_TURN = 8  # then other connections have theirs
VECTORS = 512  # per system call; kernels take 1,024
SMALL = 16 * 1024  # payloads under this wait for company, and share a system call

# A forked child, such as a DataLoader's, would keep its parent's connections open and so hide
# the parent's death.
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


class Handler:
    """What a stream tells its owner. By default, no frame is welcome."""

    def on_message(self, number: int, body: Message) -> None:
        raise ProtocolError(f"a {type(body).__name__} message has no place here")

    def landing(self, header: Header) -> list[memoryview]:
        raise ProtocolError(f"a frame of kind {header[0]} has no place here")

    def on_frame(self, header: Header) -> None:
        raise ProtocolError(f"a frame of kind {header[0]} has no place here")

    def on_turn(self) -> None:
        """The frames of one read have been delivered, or the socket has room again."""

    def on_lost(self, error: Exception) -> None:
        """The stream has closed, other than by `close()`."""


class Stream:
    """It parses what arrives for its `Handler`, and sends frames in the order written.

    No call blocks. A writer of blocks stops while it is `blocked`, so what it holds stays bounded.
    """

    def __init__(self, sock: socket.socket, handler: Handler, message_limit: int) -> None:
        sock.setblocking(False)
        _sockets.add(sock)
        self.parser = frames.Parser(handler, message_limit, self._on_carrier)
        self.blocked = False  # there is no room: write no more blocks until `on_turn`
        self.closed = False
        self.heard = False  # set by every read, for the owner to clear
        self._silence = 0.0
        self.gate: Gate | None = None
        self.held = 0  # bytes behind the gate
        self._behind: deque[tuple[int, bytes]] = deque()  # with their positions
        self._due = False  # the loop has a read scheduled
        self._full = False  # the socket
        self._readable = runtime.current().poller(sock)
        self._io = Secure(sock) if isinstance(sock, ssl.SSLSocket) else sock
        self._sock, self._handler = sock, handler
        self._outgoing: list[bytes | memoryview] = [frames.PREAMBLE]
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock.fileno(), self._read)

    def hand_to(self, handler: Handler) -> None:
        self._handler = self.parser.receiver = handler
        self.parser.message_limit = limits.MESSAGE_BYTES

    def write(self, header: bytes, *payload: memoryview) -> None:
        """Queue a frame for `flush`. The payload is not copied: leave it alone until it is sent."""
        if (gate := self.gate) and (self._behind or gate.reached < gate.position):
            self._behind.append((gate.position, frame := b"".join((header, *payload))))
            self.held += len(frame)
            gate.waiting[self._pass_gate] = None
        else:
            self._outgoing += header, *payload

    def push(self, header: bytes, payload: Sequence[memoryview], length: int, kept: bool) -> None:
        """Write a client's block. If it is `kept`, it stays as it is until it is acknowledged."""
        self.write(header, *payload)
        if length >= SMALL:
            self.flush()

    def lend(self, header: bytes, payload: memoryview) -> None:
        """Write a frame whose payload may change as soon as this returns."""
        if len(payload) < SMALL:
            self.write(header + payload)
        elif room := self.room(len(payload)):
            room[:] = payload
            self.write_room(header)
        else:
            self.write(header, payload)
            self.flush()
            if self._outgoing and not self._behind:
                self._outgoing[-1] = bytes(self._outgoing[-1])

    def room(self, length: int) -> memoryview | None:
        """Memory of the stream's own to build the next payload in, if it has any."""
        return None

    def write_room(self, header: bytes) -> None:
        """Send a frame whose payload is in the `room` that was just asked for."""
        raise NotImplementedError

    def send(self, body: Message, number: int = 0) -> None:
        self.write(frames.message(body, number))
        self.flush()

    def ping(self) -> None:
        self.write(frames.pack(frames.PING, 0, 0, 0, 0, 0, 0))
        self.flush()

    def count_silence(self, seconds: float, limit: float) -> None:
        """Fail once nothing has been heard for `limit`. `seconds` is since the last call."""
        self._silence = 0.0 if self.heard else self._silence + seconds
        self.heard = False
        if self._silence > limit:
            self.fail(TimeoutError())

    def flush(self) -> None:
        if self.closed:
            self._outgoing.clear()
        elif self._outgoing and not self._full and not self._transmit():
            self._full = self.blocked = True
            self._loop.add_writer(self._sock.fileno(), self._writable)

    def poll(self) -> None:
        """Read whatever has arrived, without waiting for the loop to notice."""
        if self._readable(0):
            self._read()

    def close(self) -> None:
        """Close at once. What the socket hasn't taken is dropped."""
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self._outgoing.clear()
            self._behind.clear()

    def fail(self, error: Exception) -> None:
        """Close, and tell the owner. If the cause is not the network, tell the other end too."""
        if not self.closed:
            if isinstance(error, ApsError) or not isinstance(error, OSError):
                self.gate = None
                self.send(Refusal.of(error))
            self.close()
            self._handler.on_lost(error)

    def _on_carrier(self, header: Header, body: memoryview) -> None:
        raise ProtocolError(f"a frame of kind {header[0]} has no place here")

    def _pass_gate(self) -> None:
        if self.closed or not (gate := self.gate):
            return
        while self._behind and self._behind[0][0] <= gate.reached:
            self._outgoing.append(self._behind.popleft()[1])
            self.held -= len(self._outgoing[-1])
        if self._behind:
            gate.waiting[self._pass_gate] = None
        self.flush()
        self._handler.on_turn()
        self.flush()

    def _transmit(self) -> bool:
        """Send what the socket will take. Return whether nothing is left."""
        outgoing = self._outgoing
        try:
            while outgoing:
                sent = self._io.sendmsg(some := outgoing[:VECTORS])
                if sent == sum(map(len, some)):
                    del outgoing[:VECTORS]
                    continue
                frames.consume(outgoing, sent)
                if self._io is self._sock:  # TLS takes a record at a time
                    return False
        except BlockingIOError:
            return False
        except OSError:
            # Part of a frame may have gone, so nothing may follow it. The reader will meet the
            # end of the connection, after whatever the peer said last.
            outgoing.clear()
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._sock, socket.SHUT_RDWR)  # TLS's own would drop TLS
            self._read_soon()
        return True

    def _unblock(self) -> None:
        self.blocked = self._full

    def _writable(self) -> None:
        if self._transmit():
            self._full = False
            self._unblock()
            try:
                self._handler.on_turn()
            except Exception as error:  # a bug, and the other end must not be left waiting
                self.fail(error)
                raise
            self.flush()
            if not self._full and not self.closed:
                self._loop.remove_writer(self._sock.fileno())

    def _read(self) -> None:
        # Always read all that there is: after a reset, uvloop makes only one more callback.
        try:
            for _ in range(READS_PER_TURN):
                if self.closed:
                    return
                if len(buffers := self.parser.buffers()) == 1:
                    count = self._io.recv_into(buffers[0])
                else:
                    count = self._io.recvmsg_into(buffers[:VECTORS])[0]
                if not count:
                    raise ConnectionResetError("the connection was closed")
                self.heard = True
                self.parser.advance(count)
                self._handler.on_turn()
                if self._outgoing:
                    self.flush()
                if self._full or self.held:
                    self._limit_backlog()
                if self._io is self._sock and not self._readable(0):  # TLS may hold more
                    return
        except BlockingIOError:
            return
        except (OSError, ApsError) as error:
            self.fail(error)
        except Exception as error:  # a bug: the frame is half handled, so the stream can't go on
            self.fail(error)
            raise
        else:
            self._read_soon()

    def _read_soon(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._read_again)

    def _read_again(self) -> None:
        self._due = False
        self._read()

    def _limit_backlog(self) -> None:
        if (
            len(self._outgoing) + len(self._behind) > 4 * limits.TENSORS
            or sum(map(len, self._outgoing[:VECTORS])) > 2 * limits.MESSAGE_BYTES
        ):
            raise ProtocolError("it keeps asking, and never reads the answers")


Opener = Callable[[Handler, int], Stream]  # of a connected socket, given its message limit
