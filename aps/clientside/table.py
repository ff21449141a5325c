"""A table as one session sees it: a lane to each shard, and the operations that span them."""

import asyncio
from functools import partial

from msgspec.structs import replace

from aps.arrays.buffer import Buffer
from aps.base.errors import ApsError, UnavailableError
from aps.clientside.residual import Residual
from aps.clientside.session import Session
from aps.clientside.transfer import Fragment, Read, Transfer, Write
from aps.coq import Job, Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, EXCHANGE, GRAD, LIVE, REPLIES
from aps.spec.consistency import Async
from aps.spec.layout import FLOATS


async def attach(session: Session, table: m.Declaration) -> m.Attached:
    """Find the table, or make it. Waits while another worker initialises it."""
    monitor = session.monitor
    if not session.options.readonly:
        assert monitor.joined
        grouped = table.within(session.options.group, monitor.joined.consistency)
        await session.call(monitor.ask_all(m.Prepare(grouped)))
    attached = await session.call(monitor.ask(m.Attach(table), m.Attached))
    try:
        await session.call(monitor.reach(attached.event))
    except ApsError:
        if attached.initialise and not session.over:
            await session.call(monitor.decide(m.Initialised(attached.table, failed=True)))
        raise
    return attached


class RemoteTable:
    """Work may be queued at once. It starts to move after `open`."""

    lane = Transfer

    def __init__(self, session: Session, attached: m.Attached) -> None:
        self.session, self._queue = session, session.queue
        self.id, self.layout = 0, attached.layout
        self.mode = attached.consistency or Async()
        self.paced = self.mode != Async()
        self.mirror: Buffer | None = None  # what the last pull filled
        self._attached = attached
        self._opened = asyncio.Event()
        self._equipped: list[m.Equip] = []
        parts = zip(
            session.links, self.layout.shards(len(session.links), attached.home), strict=True
        )
        self._lanes = [self.lane(link, self._queue, self.layout, p) for link, p in parts if p.size]
        options, self.blocks = session.options, 0
        self._halved = options.halved and self.layout.dtype in ("float32", "float64")
        for lane in self._lanes:
            lane.before, self.blocks = self.blocks, self.blocks + len(lane.blocks)
            if options.compression and self.layout.dtype in FLOATS and not self.layout.by_row:
                lane.feedback = Residual(options.compression)

    @property
    def versions(self) -> list[int]:
        """Each shard's, at the last pull."""
        return [lane.version for lane in self._lanes]

    @property
    def staleness(self) -> int:
        return max(lane.staleness for lane in self._lanes)

    def spans(self, fragment: Fragment) -> list[tuple[int, int]]:
        """The start and stop of each of its blocks."""
        return [lane.blocks[block] for lane in self._lanes for block in lane.numbers(fragment)]

    async def rounds_passed(self) -> int:
        await self.opened()
        places = await self.session.call(self.session.monitor.places())
        return max(each.get(self.id, 0) for each in places)

    def open(self, table: int) -> None:
        self.id = table
        for lane in self._lanes:
            lane.table = table
            lane.link.add(table, lane)
        self._opened.set()

    async def opened(self) -> None:
        if not self._opened.is_set():
            await self.session.unless_ended(self._opened.wait())

    def moved_to(self, session: Session, declaration: m.Declaration) -> "RemoteTable":
        """The same table in a later session, which may still be opening."""
        table = RemoteTable(session, self._attached)
        for lane, old in zip(table._lanes, self._lanes, strict=True):
            lane.saw(old.version)

        async def reopen() -> None:
            await session.opened()
            attached = await attach(session, declaration)
            if attached.initialise:  # ending the session drops the table again
                raise UnavailableError(
                    f"table {declaration.name!r} is newer than the checkpoint that the job went "
                    "back to; start this worker again"
                )
            table.open(attached.table)

        session.background(reopen())
        return table

    async def initialise(self, values: Buffer) -> None:
        """Give the table its first values. If they are refused, another worker may try."""
        session, operation = self.session, self.begin()
        self._write(operation, Write(ASSIGN, values), True, None)
        try:
            await operation
        finally:
            if operation.done() and not session.over:
                outcome = m.Initialised(self.id, failed=bool(operation.error))
                await session.call(session.monitor.decide(outcome))
        for lane in self._lanes:
            lane.saw(0)

    def begin(self, transfers: int = 1) -> Operation:
        self.session.require_unended()
        return self._queue.begin(transfers * (len(self._lanes) + 1), 0, self._subject)

    def push(self, operation: Operation, kind: int, source: Buffer, *, check_finite: bool) -> None:
        write = Write(kind, source, self.paced and kind == GRAD)
        self.write(operation, write, check_finite=check_finite)

    def write(self, operation: Operation, write: Write, *, check_finite: bool) -> None:
        """Queue one coroutine per shard, behind a gate if the source must be looked at first."""
        self._queue.meter.writes[self._attached.table] += 1
        self._write(operation, write, check_finite, None)

    def exchange(self, operation: Operation, write: Write, *, check_finite: bool) -> None:
        """Each block's reply lands where the block was sent from."""
        assert write.kind == EXCHANGE
        replies, self.mirror = Read(write.source, REPLIES), None
        self._queue.meter.writes[self._attached.table] += 1
        self._write(operation, write, check_finite, replies)
        for lane in self._lanes:
            lane.queue_read(operation, replies, ())

    def pull(
        self,
        operation: Operation,
        target: Buffer,
        cut: int = LIVE,
        *,
        exact: bool = False,
        fragment: Fragment | None = None,
    ) -> None:
        read, self.mirror = Read(target, cut, self._halved and not exact, fragment), target
        gate = (self._queue.put(self._settle(target), operation),) if target.sides else ()
        for lane in self._lanes:
            lane.queue_read(operation, read, gate)
        operation.on_cancel.append(partial(self._cancel, read))

    async def change(self, change: m.Configure | m.Equip) -> None:
        """Make a change to this table, whichever number it turns out to have."""
        await self.opened()
        if isinstance(change, m.Equip) and change in self._equipped:
            return
        await self.session.change(replace(change, table=self.id))
        if isinstance(change, m.Equip):
            self._equipped.append(change)

    def _subject(self) -> str:
        return f"table {self.session.options.group!r}"

    def _write(
        self, operation: Operation, write: Write, check_finite: bool, replies: Read | None
    ) -> None:
        gate: tuple[Job, ...] = ()
        if check_finite or write.source.sides:
            earlier = [job for lane in self._lanes for job in lane.tail]
            gate = (self._queue.put(self._gate(write, check_finite, replies), operation, earlier),)
        for lane in self._lanes:
            lane.queue_write(operation, write, gate)

    def _cancel(self, read: Read) -> None:
        read.target = self.mirror = None
        for lane in self._lanes:
            lane.forget(read)
        self._queue.run()

    async def _settle(self, buffer: Buffer) -> None:
        await self._queue.until(asyncio.get_running_loop().run_in_executor(None, buffer.settle))

    async def _gate(self, write: Write, check_finite: bool, replies: Read | None) -> None:
        try:
            if write.source.sides:
                await self._settle(write.source)
            if check_finite:
                write.source.require_finite()
        except Exception:
            write.refused = True
            if replies:
                replies.target = None
            raise
