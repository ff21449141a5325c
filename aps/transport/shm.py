"""A stream within one host: frames on a Unix socket, and blocks in shared memory.

The client brings two sealed files. One holds a ring of slots for each direction. The other is its
arena, from which the server reads the arrays of `aps.zeros` in place. A server never writes to the
arena, so neither a cancelled pull nor a server that wakes from a freeze can change an array.

The other process may change that memory at any moment, so a block is copied out before anything
looks at it.
"""

import errno
import itertools
import mmap
import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

from aps.arrays.shared import arena, sealed
from aps.base import libc
from aps.base.address import Address
from aps.base.errors import ProtocolError, _SharingError
from aps.protocol.frames import HEADER, MAPPED, NUDGE, RINGED, ROOM, Header, pack
from aps.transport.ring import RING_BYTES, RingReader, RingWriter
from aps.transport.stream import SMALL, Handler, Stream

EXTENT = struct.Struct("<QI")  # an offset in the arena, and a length
CREDENTIALS = struct.Struct("iII")  # process, user, group


class Memory(NamedTuple):
    """What one end has of a connection's shared memory."""

    outbound: memoryview
    inbound: memoryview
    arena: int | None = None  # the client's file, at the server's end


def door(listening: Address) -> str:
    """The socket's name. It is in no file system, and belongs to the network namespace."""
    return f"\0aps/{listening}"


def require_own_user(sock: socket.socket) -> None:
    """Such a socket has no permissions, so either end may be anybody's."""
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    if CREDENTIALS.unpack(packed)[1] != os.geteuid():
        raise PermissionError("it runs as another user")


def offer(sock: socket.socket) -> Memory:
    require_own_user(sock)
    rings = sealed("aps-rings", 2 * RING_BYTES)
    try:
        socket.send_fds(sock, [b"\0"], [rings, arena.file])
        memory = libc.mapped(rings, 0, 2 * RING_BYTES, writable=True).data
    finally:
        os.close(rings)
    return Memory(memory[:RING_BYTES], memory[RING_BYTES:])


def take(sock: socket.socket) -> Memory:
    require_own_user(sock)
    _, files, flags, _ = socket.recv_fds(sock, 1, 2)
    try:
        if flags & socket.MSG_CTRUNC and len(files) < 2:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        sizes = list(map(_safe_size, files))
        if len(files) != 2 or sizes[0] < 2 * RING_BYTES:
            raise ConnectionRefusedError("it has brought no rings and arena")
        memory = libc.mapped(files[0], 0, 2 * RING_BYTES, writable=True).data
        return Memory(memory[RING_BYTES:], memory[:RING_BYTES], os.dup(files[1]))
    finally:
        for file in files:
            os.close(file)


def unmappable(error: OSError) -> _SharingError:
    return _SharingError(f"it can't map this client's memory ({error.strerror or error})")


def _safe_size(file: int) -> int:
    """Touching a page that has been cut off, or a huge one that isn't to be had, is fatal."""
    if libc.can_shrink(file) or os.fstatvfs(file).f_bsize != mmap.PAGESIZE:
        raise ConnectionRefusedError("its memory isn't sealed")
    return os.fstat(file).st_size


class SharedStream(Stream):
    """A `Stream` that passes large blocks through shared memory, and all else through its socket.

    Its handler is given the same frames, in the same order, as over TCP.
    """

    def __init__(
        self, sock: socket.socket, handler: Handler, message_limit: int, memory: Memory
    ) -> None:
        super().__init__(sock, handler, message_limit)
        self._out, self._in = RingWriter(memory.outbound), RingReader(memory.inbound)
        self._arena = memory.arena
        self._arrays = memoryview(b"")  # the start of the arena, as far as blocks have needed
        self._hang_up = select.poll()
        self._hang_up.register(sock, select.POLLRDHUP)

    def push(self, header: bytes, payload: Sequence[memoryview], length: int, kept: bool) -> None:
        if length < SMALL:
            self.write(header, *payload)
        elif kept and None not in (offsets := list(map(arena.find, payload))):
            body = header + b"".join(map(EXTENT.pack, offsets, map(len, payload)))
            self.write(pack(MAPPED, 0, 0, 0, 0, len(body), 0) + body)
            self.flush()
        elif room := self.room(length):
            for view in payload:
                room[: len(view)], room = view, room[len(view) :]
            self.write_room(header)
        else:
            super().push(header, payload, length, kept)

    def room(self, length: int) -> memoryview | None:
        return None if self.closed else self._out.room(length)

    def write_room(self, header: bytes) -> None:
        self.write(pack(RINGED, 0, 0, 0, self._out.lend(), len(header), 0) + header)
        self.flush()
        if not self.blocked:
            self._unblock()
            self.flush()

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._out.close()
            self._in.close()
            self._arrays = memoryview(b"")
            if self._arena is not None:
                os.close(self._arena)

    def _unblock(self) -> None:
        self.blocked = self._full or not self._out.has_room()
        if self.blocked and not self._full:
            self.write(pack(NUDGE, 0, 0, 0, 0, 0, 0))

    def _on_carrier(self, header: Header, body: memoryview) -> None:
        kind = header[0]
        if self.closed:
            return
        if kind == RINGED and len(body) == HEADER.size:
            inner: Header = HEADER.unpack(body)
            self.parser.copy_in(inner, [self._in.slot(header[4], inner[5])])
            self._in.give_back()
            self.parser.receiver.on_frame(inner)
        elif kind == MAPPED and len(body) in range(HEADER.size, len(body) + 1, EXTENT.size):
            inner, extents = HEADER.unpack_from(body), EXTENT.iter_unpack(body[HEADER.size :])
            self.parser.copy_in(inner, list(itertools.starmap(self._extent, extents)))
            if self._hang_up.poll(0):  # the arrays are the caller's again, and may have changed
                raise ConnectionResetError("the connection was closed")
            self.parser.receiver.on_frame(inner)
        elif kind == NUDGE:
            self._in.publish()  # in case a stray write has spoilt the count
            self.write(pack(ROOM, 0, 0, 0, 0, 0, 0))
        elif kind == ROOM:
            self._unblock()
        else:
            raise ProtocolError(f"a frame of kind {kind} and {len(body)} bytes has no place here")

    def _extent(self, offset: int, length: int) -> memoryview:
        if offset + length > len(self._arrays) and self._arena is not None:
            size = min(os.fstat(self._arena).st_size, 2 * (offset + length))
            try:
                self._arrays = libc.mapped(self._arena, 0, size, writable=False).data
            except OSError as error:
                raise unmappable(error) from None
        if offset + length > len(self._arrays):
            raise ProtocolError("a block lies outside the shared memory")
        return self._arrays[offset : offset + length]
