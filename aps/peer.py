"""A server's end of one data connection: blocks in, acknowledgements and pulled blocks out."""

import asyncio
from collections.abc import Callable
from functools import partial

from aps.errors import ProtocolError
from aps.kernels.base import Slot
from aps.protocol.frames import ACK, ASSIGN, DATA, GRAD, OPEN, PING, PULL, SKIP, Header, pack
from aps.protocol.messages import Message, Terms
from aps.store.cursor import Cursor
from aps.store.store import Store
from aps.transport.tcp import Handler, Stream

CREDIT = 16  # blocks per table: 8 MiB, or 1 Gbit/s with 64 ms round trips
ACK_EVERY = CREDIT // 4
FETCHES = 4  # blocks that a device may be copying out for one connection
BLOCKS_PER_TURN = 8


class Pull:
    """A cursor too. Block k leaves once the write that it follows has passed block k."""

    __slots__ = ("block", "cursor", "follows")

    def __init__(self, cursor: Cursor, follows: int, block: int) -> None:
        self.cursor, self.follows, self.block = cursor, follows, block


class Peer(Handler):
    def __init__(
        self, stream: Stream, session: int, store: Store, on_lost: Callable[[Exception], None]
    ) -> None:
        self.stream = stream
        self._session, self._store, self._backend = session, store, store.backend
        self._on_lost = on_lost
        self._cursors: dict[int, Cursor] = {}
        self._pulls: dict[int, Pull] = {}
        self._held: set[Cursor] = set()
        self._slot: Slot | None = None  # of the block that is arriving
        self._fetching = 0
        self._pumping = False

    def landing(self, header: Header) -> list[memoryview]:
        self._check_write(header)
        self._slot = self._backend.take()
        return [self._slot.bytes[: header[5]]]

    def on_frame(self, header: Header) -> None:
        kind, _, table, sequence, block, length, seen = header
        if kind == PULL:
            cursor = self._cursor(table)
            if block >= len(cursor.shard.blocks) or not self._store.ready(table):
                raise ProtocolError(f"table {cursor.shard.name!r} has no block {block} to pull")
            self._pulls[table] = Pull(cursor, sequence, block)
        elif kind == PING:
            self.ping()
        elif kind == OPEN:
            self._cursors[table] = self._store.cursor(self._session, table)
            self._acknowledge(self._cursors[table], CREDIT)
        else:
            if not length:
                self._check_write(header)
            self._write(self._cursors[table], kind, sequence, block, seen)

    def on_message(self, number: int, body: Message) -> None:
        if not isinstance(body, Terms):
            return super().on_message(number, body)
        return self._cursor(body.table).agree(body)

    def on_turn(self) -> None:
        """Copy out pulled blocks, for as long as the socket takes them."""
        self._pumping, budget = True, BLOCKS_PER_TURN
        for pull in list(self._pulls.values()):
            cursor = pull.cursor
            while not self.stream.blocked and cursor.passed(pull.follows, pull.block):
                if self._fetching == FETCHES or not budget:
                    break
                self._fetching += 1
                budget -= 1
                cursor.shard.fetch(pull.block, partial(self._deliver, cursor.table))
                pull.block += 1
                if pull.block == len(cursor.shard.blocks):
                    self._pulls.pop(cursor.table, None)
                    break
        self._pumping = False
        if not budget:
            asyncio.get_running_loop().call_soon(self._resume)

    def on_lost(self, error: Exception) -> None:
        self._on_lost(error)

    def release(self) -> None:
        """Give back the credit of the writes that were held."""
        while self._held:
            self._acknowledge(self._held.pop(), CREDIT)
        self.stream.flush()

    def ping(self) -> None:
        """Show the client that its bytes are arriving, if they are."""
        if self.stream.heard and not self.stream.blocked:
            self.stream.heard = False
            self.stream.write(pack(PING, 0, 0, 0, 0, 0, 0))
            self.stream.flush()

    def _write(self, cursor: Cursor, kind: int, sequence: int, block: int, seen: int) -> None:
        slot, self._slot = self._slot, None
        in_turn = block == cursor.block and sequence == cursor.sequence
        if in_turn and not self._backend.busy:
            cursor.write(kind, slot, seen)
            if not cursor.block % ACK_EVERY:
                self._acknowledge(cursor, CREDIT)
            return
        # Nothing is kept of a block that can't be applied now: the client still has it.
        if slot:
            self._backend.give(slot)
        if in_turn:
            self._held.add(cursor)
            self._acknowledge(cursor, 0)

    def _acknowledge(self, cursor: Cursor, credit: int) -> None:
        if cursor.refused and cursor.refused.sequence == cursor.sequence - 1 and not cursor.block:
            self.stream.send(cursor.refused)
        ack = pack(ACK, credit, cursor.table, cursor.sequence, cursor.block, 0, cursor.staleness)
        self.stream.write(ack)

    def _deliver(self, table: int, block: int, version: int, payload: memoryview) -> None:
        self._fetching -= 1
        self.stream.lend(pack(DATA, 0, table, 0, block, len(payload), version), payload)
        if not self._pumping:
            self._resume()

    def _resume(self) -> None:
        if not self.stream.closed:
            self.on_turn()
            self.stream.flush()

    def _check_write(self, header: Header) -> None:
        kind, _, table, _, block, length, _ = header
        cursor = self._cursor(table)
        lengths = cursor.shard.lengths
        if kind not in (GRAD, ASSIGN, SKIP) or cursor.readonly:
            raise ProtocolError(f"this session can't send a frame of kind {kind}")
        if block >= len(lengths) or length != (0 if kind == SKIP else lengths[block]):
            raise ProtocolError(
                f"table {cursor.shard.name!r} has no block {block} of {length} bytes"
            )
        if kind != ASSIGN and not self._store.ready(table):
            raise ProtocolError(f"table {cursor.shard.name!r} needs its first values")

    def _cursor(self, table: int) -> Cursor:
        if table not in self._cursors:
            raise ProtocolError(f"table number {table} was not opened")
        return self._cursors[table]
