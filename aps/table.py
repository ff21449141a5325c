"""A table as one session sees it: a lane to each shard, and the operations that span them."""

import asyncio

from aps import shards
from aps.arrays.buffer import Buffer
from aps.coq import Job, Operation
from aps.lane import Lane, Pull
from aps.layout import Layout
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN
from aps.rules import Hyper
from aps.session import Session


async def attach(session: Session, table: m.Table) -> m.Attached:
    """Find the table, or make it. Waits while another worker initialises it."""
    monitor = session.monitor
    if not session.options.readonly:
        await session.call(monitor.ask_all(m.Prepare(table)))
    attached = await session.call(monitor.ask(m.Attach(table), m.Attached))
    await session.call(monitor.reach(attached.event))
    return attached


class RemoteTable:
    """Work may be queued at once. It starts to move after `open`."""

    def __init__(self, session: Session, layout: Layout) -> None:
        self.session, self._queue = session, session.queue
        self._layout = layout
        self._id = 0
        self._opened = asyncio.Event()
        parts = zip(session.links, shards.split(layout.size, len(session.links)), strict=True)
        self._lanes = [Lane(link, self._queue, layout, part) for link, part in parts if part.size]

    @property
    def version(self) -> int:
        return min(lane.version for lane in self._lanes)

    @property
    def staleness(self) -> int:
        return max(lane.staleness for lane in self._lanes)

    def open(self, table: int) -> None:
        self._id = table
        for lane in self._lanes:
            lane.table = table
            lane.link.add(table, lane)
        self._opened.set()

    def moved_to(self, session: Session, declaration: m.Table) -> "RemoteTable":
        """The same table in a later session, which may still be opening."""
        table = RemoteTable(session, self._layout)
        for lane, old in zip(table._lanes, self._lanes, strict=True):
            lane.saw(old.version)

        async def reopen() -> None:
            await session.opened()
            table.open((await attach(session, declaration)).table)

        session.background(reopen())
        return table

    async def initialise(self, values: Buffer) -> None:
        await self.write(ASSIGN, values, check_finite=True)
        await self.session.call(self.session.monitor.decide(m.Initialised(self._id)))
        for lane in self._lanes:
            lane.saw(0)

    def write(self, kind: int, source: Buffer, *, check_finite: bool) -> Operation:
        """Queue one coroutine per shard, behind a gate if the source must be looked at first."""
        operation = self._queue.begin(len(self._lanes) + 1)
        gate: tuple[Job, ...] = ()
        if check_finite or source.sides:
            earlier = [job for lane in self._lanes for job in lane.tail]
            gate = (self._queue.put(self._gate(source, check_finite), operation, earlier),)
        for lane in self._lanes:
            lane.queue_write(operation, kind, source, gate)
        return operation

    def pull(self, target: Buffer) -> Operation:
        operation, pull = self._queue.begin(len(self._lanes) + 1), Pull(target)
        gate = (self._queue.put(self._gate(target, False), operation),) if target.sides else ()
        for lane in self._lanes:
            lane.queue_pull(operation, pull, gate)

        def cancel() -> None:
            pull.target = None
            for lane in self._lanes:
                lane.forget(pull)

        operation.on_cancel = cancel
        return operation

    async def configure(self, pattern: str, hyper: dict[str, Hyper]) -> None:
        session = self.session
        await session.unless_ended(self._opened.wait())
        await session.call(session.monitor.ask_all(m.Configure(self._id, pattern, hyper, True)))
        await session.call(session.monitor.decide(m.Configure(self._id, pattern, hyper)))

    async def _gate(self, buffer: Buffer, check_finite: bool) -> None:
        if buffer.sides:
            await self._queue.until(asyncio.get_running_loop().run_in_executor(None, buffer.settle))
        if check_finite:
            buffer.require_finite()
