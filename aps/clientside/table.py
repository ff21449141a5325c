"""A table as one session sees it: a transfer to each shard, and the operations that span them."""

import asyncio
import contextlib
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Literal

from aps.arrays.buffer import Buffer
from aps.base.errors import UnavailableError, naming
from aps.clientside.pacing import Pacer
from aps.clientside.residual import Residual
from aps.clientside.session import Session
from aps.clientside.transfer import Transfer
from aps.clientside.writes_and_reads import Fragment, Read, Write
from aps.coq import Operation, QueuedCoroutine
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, EXCHANGE, GRAD, LIVE, REPLIES
from aps.shards import Shard
from aps.spec.consistency import Async
from aps.spec.layout import FLOATS
from aps.spec.rules import Hyper, Rule

Use = Literal["average", "exchange", "push"]


class RemoteTable:
    """Turns a write or a pull of a whole table into one coroutine for each of its shards.

    Only `TableHandle` makes one, and it serves a single session. Work may be queued at once, and
    starts to move after `open`. On each shard, writes and pulls happen in the order that they
    were queued, and a move keeps that order.
    `attached` may be from an earlier session, so the table's number comes with `open`.
    """

    _transfer_type = Transfer

    def __init__(self, session: Session, name: str, attached: m.Attached) -> None:
        self.session, self._queue, self._options = session, session.queue, session.options
        self.name, self.id, self.layout = name, 0, attached.layout
        self.mode = attached.consistency or Async()
        self.paced = self.mode != Async()
        self.attached = attached
        self._write_counts = self._queue.meter.writes
        self._pulled_into: Buffer | None = None  # holds the values of `versions`, unchanged
        self._opened = asyncio.Event()
        self._equipped: set[Hashable] = set()
        self._halved = self._options.halved and self.layout.dtype in ("float32", "float64")
        self._residual = self._new_residual()
        self._transfers = self._new_transfers()
        self.stripes = math.ceil(self.layout.size / self.layout.stripe)
        session.tables[self] = None

    @property
    def versions(self) -> list[int]:
        """Each shard's, at the last pull."""
        return [transfer.version for transfer in self._transfers]

    @property
    def staleness(self) -> int:
        return max(transfer.staleness for transfer in self._transfers)

    def spans(self, fragment: Fragment) -> list[tuple[int, int]]:
        """The start and stop of each of its stripes."""
        return self.layout.blocks(Shard(0, self.layout.size))[fragment.first :: fragment.stride]

    async def rounds_passed(self) -> int:
        await self.opened()
        return await self.session.rounds_passed_in(self.id)

    def open(self, table: int) -> None:
        self.id = table
        for transfer in self._transfers:
            transfer.open(table)
        self._opened.set()

    async def opened(self) -> None:
        if not self._opened.is_set():
            await self.session.unless_ended(self._opened.wait())

    def move(self, unfinished: Sequence[tuple[Operation, Write | Read]]) -> None:
        old, self._transfers, self._pulled_into = self._transfers, self._new_transfers(), None
        begun = (w.sequence for _, w in unfinished if isinstance(w, Write) and w.sequence)
        sequence = next(begun, None)
        for transfer in self._transfers:
            transfer.succeed(old, sequence)
            if self.id:
                transfer.open(self.id)
        if self._residual:
            self._residual.note_move()
        for operation, work in unfinished:
            if isinstance(work, Write):
                self._queue_write(operation, work)
            else:
                self._queue_read(operation, work)

    def assume_version(self, version: int) -> None:
        """The caller's values are of this version, though nothing was pulled here."""
        for transfer in self._transfers:
            transfer.saw(version)

    def is_current_in(self, buffer: Buffer, total: int) -> bool:
        """Does `buffer` hold the table as it is when its shards' versions add up to `total`?"""
        return self._pulled_into is buffer and sum(self.versions) == total

    def note_pulled(self, buffer: Buffer | None) -> None:
        """This buffer holds the values of `versions`. None says that no buffer does."""
        self._pulled_into = buffer

    async def initialise(self, values: Buffer) -> None:
        """Give the table its first values. If they are refused, another worker may try."""
        session, operation = self.session, self.begin()
        self._write(operation, Write(ASSIGN, values), True, None)
        try:
            await operation
        finally:
            if operation.done() and not session.over:
                await (
                    self._give_up() if operation.error else session.decide(m.Initialised(self.id))
                )
        self.assume_version(0)

    def begin(self, calls: int = 1) -> Operation:
        """With room for this many writes and pulls. Each is a gate and a coroutine per shard."""
        self.session.require_unended()
        return self._queue.begin(calls * (len(self._transfers) + 1), 0, self._subject)

    def push(self, operation: Operation, kind: int, source: Buffer, *, check_finite: bool) -> None:
        write = Write(kind, source, self.paced and kind == GRAD)
        self.write(operation, write, check_finite=check_finite)

    def write(self, operation: Operation, write: Write, *, check_finite: bool) -> None:
        """Queue one coroutine per shard, behind a gate if the source must be looked at first."""
        self._write_counts[self.attached.table] += 1
        self._write(operation, write, check_finite, None)

    def exchange(self, operation: Operation, write: Write, *, check_finite: bool) -> None:
        """Each block's reply lands where the block was sent from."""
        assert write.kind == EXCHANGE
        replies, self._pulled_into = Read(write.source, REPLIES), None
        self._write_counts[self.attached.table] += 1
        self._write(operation, write, check_finite, replies)
        self._queue_read(operation, replies)

    def pull(
        self,
        operation: Operation,
        target: Buffer,
        cut: int = LIVE,
        *,
        exact: bool = False,
        fragment: Fragment | None = None,
    ) -> None:
        read, self._pulled_into = Read(target, cut, self._halved and not exact, fragment), target
        self._queue_read(operation, read)
        operation.on_cancel.append(partial(self._cancel, read))

    async def finish(self, operation: Operation) -> None:
        """Wait for all queued work, of which `operation` is the last."""
        try:
            await self._queue.wait()
        except asyncio.CancelledError:
            operation.cancel()
            raise
        if operation.error:  # another task's wait has raised it too
            raise operation.error

    async def configure(self, pattern: str, hyper: dict[str, Hyper]) -> None:
        await self.opened()
        with naming(table=self.name):
            await self.session.change(m.Configure(self.id, pattern, hyper))

    async def clear_state(self) -> None:
        await self.opened()
        await self.session.change(m.ClearState(self.id))

    def is_equipped(self, use: Use, rule: Rule | None) -> bool:
        return _equipment(use, rule) in self._equipped

    async def equip(self, use: Use, rule: Rule | None = None) -> None:
        """Have the servers make ready for a kind of write, unless this session has already."""
        await self.opened()
        if not self.is_equipped(use, rule):
            await self.session.change(m.Equip(self.id, use, (rule.spec(),) if rule else ()))
            self._equipped.add(_equipment(use, rule))

    async def _give_up(self) -> None:
        """Have the table dropped. The session's end does that too, so a failure adds nothing."""
        for transfer in self._transfers:
            transfer.link.remove(self.id)
        del self.session.tables[self]
        with contextlib.suppress(UnavailableError):
            await self.session.decide(m.Initialised(self.id, failed=True))

    def _new_transfers(self) -> list[Transfer]:
        shards = self.layout.shards(self.session.placement, self.attached.home)
        halvings = self.session.placement.halvings
        self._abreast = bool(halvings) and self.attached.home is None
        return [
            self._transfer_type(link, self._queue, self.layout, shard, halvings, self._residual)
            for link, shard in zip(self.session.links, shards, strict=True)
            if shard.size
        ]

    def _new_residual(self) -> Residual | None:
        compressible = self.layout.dtype in FLOATS and not self.layout.by_row
        compression = self._options.compression
        return Residual(compression, self.layout) if compression and compressible else None

    def _subject(self) -> str:
        return f"table {self._options.group!r}"

    def _write(
        self, operation: Operation, write: Write, check_finite: bool, replies: Read | None
    ) -> None:
        write.table, write.check_finite, write.replies = self, check_finite, replies
        self._queue_write(operation, write)

    def _queue_write(self, operation: Operation, write: Write) -> None:
        gate: tuple[QueuedCoroutine, ...] = ()
        if (write.check_finite or write.source.sides) and not write.sequence:
            earlier = [queued for transfer in self._transfers for queued in transfer.tail]
            gate = (self._queue.put(self._gate(write), operation, earlier, None, write),)
        write.pacer = Pacer(self._queue, self._transfers) if self._abreast else None
        for transfer in self._transfers:
            transfer.queue_write(operation, write, gate)

    def _queue_read(self, operation: Operation, read: Read) -> None:
        read.table = self
        gate: tuple[QueuedCoroutine, ...] = ()
        if read.target and read.target.sides and read.source != REPLIES:
            gate = (self._queue.put(self._settle(read.target), operation, work=read),)
        for transfer in self._transfers:
            transfer.queue_read(operation, read, gate)

    def _cancel(self, read: Read) -> None:
        read.target = self._pulled_into = None
        for transfer in self._transfers:
            transfer.forget(read)
        self._queue.run()

    async def _settle(self, buffer: Buffer) -> None:
        await self._queue.until(asyncio.get_running_loop().run_in_executor(None, buffer.settle))

    async def _gate(self, write: Write) -> None:
        try:
            if write.source.sides:
                await self._settle(write.source)
            if write.check_finite:
                write.source.require_finite()
        except Exception:
            write.refused = True
            if write.replies:
                write.replies.target = None
            raise


def _equipment(use: Use, rule: Rule | None) -> Hashable:
    """What servers compile depends on the state that a rule keeps, not on its hyperparameters."""
    return (use, rule.kind, rule.live_state()) if rule else use
