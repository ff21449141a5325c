"""A server's end of one data connection: blocks in, acknowledgements and pulled blocks out."""

import asyncio
from collections.abc import Callable

from aps.base.errors import ProtocolError
from aps.base.limits import CREDIT
from aps.base.spin import Spinner
from aps.base.stats import bucket
from aps.kernels.base import Slot
from aps.protocol.frames import (
    ACK,
    ASSIGN,
    EXCHANGE,
    GRAD,
    OPEN,
    PING,
    PULL,
    ROWS,
    SKIP,
    Header,
    pack,
)
from aps.protocol.messages import Message, Refusal, Refused, Terms
from aps.serverside import pulls
from aps.serverside.backup.feed import Feed
from aps.serverside.backup.ops import Agree
from aps.serverside.metrics import Metrics
from aps.serverside.outflow import Outflow
from aps.serverside.replica import Replica
from aps.store.cursor import Cursor
from aps.store.table import DATA_CONNECTION, Table
from aps.transport.stream import SMALL, Handler, Stream

ACKS = 4  # per window


class DataConnection(Handler):
    """One session's blocks, for all its tables. This is the server's hot path.

    It always reads. A block that can't be applied now is dropped, and the client is told to hold
    that write until it has credit again. So nothing here grows with what a client sends.
    """

    def __init__(
        self,
        stream: Stream,
        session: int,
        replica: Replica,
        feed: Feed,
        metrics: Metrics,
        spinner: Spinner,
        on_lost: Callable[[Exception], None],
    ) -> None:
        stream.hand_to(self)
        self.stream, self._session = stream, session
        self._replica, self._store, self._backend = replica, replica.store, replica.store.backend
        self._feed, self._metrics, self._on_lost = feed, metrics, on_lost
        self._spinner = spinner
        self._opened: dict[int, tuple[Table, Cursor]] = {}
        self._outflow = Outflow(stream, metrics, self._watch, self._later)
        self._held: dict[Table, int] = {}  # the kind of the write
        self._awaited: set[Table] = set()  # where it has nothing to do but wait for others
        self._blocked = metrics.blocked[session]
        self._slot: Slot | None = None  # of the block that is arriving
        self._due = False  # the loop has a turn scheduled

    def landing(self, header: Header) -> list[memoryview]:
        if header[0] not in (PULL, ROWS):
            self._check_write(header)
        self._slot = self._backend.take()
        return self._slot.landing(header[5], header[1])

    def on_frame(self, header: Header) -> None:
        kind, _, number, sequence, block, length, value = header
        if kind in (PULL, ROWS):
            slot, self._slot = self._slot, None
            self._outflow.add(pulls.asked(*self._open(number), header, slot))
            if slot:
                self._backend.give(slot)
        elif kind == PING:
            self.ping()
        elif kind == OPEN:
            self._open_table(number, sequence)
        else:
            if not length:
                self._check_write(header)
            self._metrics.received += length
            self._write(*self._opened[number], kind, sequence, block, value)

    def on_message(self, number: int, body: Message) -> None:
        if not isinstance(body, Terms):
            return super().on_message(number, body)
        self._open(body.table)
        return self._replica.apply(Agree(self._session, body))

    def on_turn(self) -> None:
        self._outflow.pump()
        self.stream.flush()
        self._spinner.stay_awake()

    def on_lost(self, error: Exception) -> None:
        self._on_lost(error)

    def close(self) -> None:
        self.stream.close()
        for table in list(self._awaited):
            self._unblock(table)

    def release(self) -> None:
        """Give back the credit of the held writes that can now go on."""
        for table in list(self._held):
            self._wake(table)

    def ping(self) -> None:
        """Show the client that its bytes are arriving, if they are."""
        if self.stream.heard and not self.stream.blocked:
            self.stream.heard = False
            self.stream.ping()

    def _open_table(self, number: int, answered: int) -> None:
        """The table may have been dropped meanwhile, since the lead's events come another way."""
        try:
            table = self._store.table(number)
        except ProtocolError as error:
            return self.stream.send(Refused(number, 0, Refusal.of(error)))
        known, cursor = number in self._opened, self._store.cursor(self._session, table)
        self._opened[number], cursor.answered = (table, cursor), answered
        if answered:
            table.changed()  # a move may be waiting for that
        return None if known and answered else self._acknowledge(table, cursor, CREDIT)

    def _write(
        self, table: Table, cursor: Cursor, kind: int, sequence: int, block: int, seen: int
    ) -> None:
        slot, self._slot = self._slot, None
        in_turn = block == cursor.block and sequence == cursor.sequence
        busy = self._backend.busy or self._feed.busy
        if in_turn and not busy and table.admits(cursor, kind, block):
            if slot and kind == GRAD and slot.length >= SMALL:
                self._write_through(table, cursor, slot, seen)
            else:
                self._apply(table, cursor, kind, slot, seen)
                self._outflow.wake(table)
            if not cursor.block and kind != ASSIGN:
                self._metrics.staleness[table.group][bucket(cursor.staleness)] += 1
            return
        # Nothing is kept of a block that can't be applied now: the client still has it.
        if slot:
            self._backend.give(slot)
        if in_turn:
            self._held[table] = kind
            self._acknowledge(table, cursor, 0)
            self._watch(table)

    def _apply(self, table: Table, cursor: Cursor, kind: int, slot: Slot | None, seen: int) -> None:
        """An acknowledgement is queued ahead of the block's reply, to share its system call."""
        self._replica.write(table, cursor, kind, slot, seen)
        if not cursor.block * ACKS % table.shard.window:
            self._acknowledge(table, cursor, CREDIT)

    def _write_through(self, table: Table, cursor: Cursor, slot: Slot, seen: int) -> None:
        """Send a large block back at once: from within its kernel, or while it is in cache."""
        slot.echo, slot.echoed = self._outflow.room(table, cursor.block), False
        self._apply(table, cursor, GRAD, slot, seen)
        slot.echo = None
        if slot.echoed:
            self._outflow.echo(table)
        else:
            self._outflow.wake(table)
            self._outflow.pump()

    def _watch(self, table: Table) -> None:
        table.watchers[self._session, DATA_CONNECTION] = self._wake
        idle = table in self._held or not self._opened[table.id][1].block
        if idle and (table.rounds or table.fences) and table not in self._awaited:
            self._awaited.add(table)
            self._blocked.start()

    def _unblock(self, table: Table) -> None:
        if table in self._awaited:
            self._awaited.remove(table)
            self._blocked.stop()

    def _wake(self, table: Table) -> None:
        if self.stream.closed:
            return
        self._unblock(table)
        if table in self._held:
            cursor = self._opened[table.id][1]
            # Waiting until a whole window will be taken spares the client from sending it twice.
            last = min(cursor.block + table.shard.window, len(table.shard.blocks)) - 1
            busy = self._backend.busy or self._feed.busy
            if busy or not table.admits(cursor, self._held[table], last):
                self._watch(table)
            else:
                del self._held[table]
                self._acknowledge(table, cursor, table.shard.window)
        self._outflow.wake(table)
        self._later()

    def _later(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._resume)

    def _resume(self) -> None:
        self._due = False
        try:
            if not self.stream.closed:
                self._outflow.pump()
                self.stream.flush()
        except Exception as error:  # a bug, and the client must not be left waiting
            self.stream.fail(error)
            raise

    def _acknowledge(self, table: Table, cursor: Cursor, credit: int) -> None:
        if cursor.refused and cursor.refused.sequence == cursor.sequence - 1 and not cursor.block:
            self.stream.send(cursor.refused)
        ack = pack(ACK, credit, table.id, cursor.sequence, cursor.block, 0, cursor.staleness)
        self.stream.write(ack)

    def _check_write(self, header: Header) -> None:
        kind, form, number, _, block, length, _ = header
        table, cursor = self._open(number)
        if kind not in (GRAD, ASSIGN, SKIP, EXCHANGE) or cursor.readonly:
            raise ProtocolError(f"this session can't send a frame of kind {kind}")
        table.require_block(kind, block, length, form)
        if kind != ASSIGN and table.initialiser:
            raise ProtocolError(
                f"table {table.shard.name!r} needs its first values", table=table.shard.name
            )

    def _open(self, table: int) -> tuple[Table, Cursor]:
        if table not in self._opened:
            raise ProtocolError(f"table number {table} was not opened")
        return self._opened[table]
