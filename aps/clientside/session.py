"""One membership of a job: a link to each server, and the monitor's thread.

A session rides out lost connections. Anything worse ends it, along with all its queued work.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from aps.base import runtime
from aps.base.address import Place
from aps.base.errors import ApsError
from aps.base.loops import LoopThread, everyone
from aps.base.tasks import fault
from aps.clientside.control_link import ControlLink
from aps.clientside.data_link import DataLink
from aps.clientside.options import Options
from aps.coq import CoQueue
from aps.protocol import messages as m

T = TypeVar("T")


class Session:
    def __init__(
        self,
        options: Options,
        places: Sequence[Place],
        queue: CoQueue,
        previous: "Session | None" = None,
    ) -> None:
        self.id = runtime.current().random_id() | 1
        self.options, self.queue = options, queue
        self.barriers = 0  # that this worker has passed
        self.orders = 0  # that it has had from a controller
        self.paced = False  # it may be waiting for other workers
        access = dataclasses.replace(options.access, transport=options.transport)
        self.links = [
            DataLink(place, access, self.id, options.timeout, queue, self.end) for place in places
        ]
        last = previous.monitor if previous else None
        self.monitor: ControlLink = ControlLink(
            options, self.id, places, last, queue.meter, self._end_from_thread
        )
        self._join = m.Join(
            options.name,
            options.group,
            options.readonly,
            1 if options.restarted else options.workers,
            options.rank,
            consistency=options.consistency,
        )
        if previous:
            self._join = previous._rejoin()
            queue.meter.refused = 0  # the lead has counted those
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[ApsError] = self._loop.create_future()
        self._opened = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread = LoopThread("aps-control")

    @property
    def over(self) -> bool:
        # The monitor's news may be waiting for a loop that has been too busy to take it.
        if self.monitor.error:
            self.end(self.monitor.error)
        return self._ended.done()

    @property
    def ending(self) -> ApsError | None:
        return self._ended.result() if self.over else None

    @property
    def epochs(self) -> list[int]:
        """They change when a link goes over to a backup."""
        return [link.welcome.epoch for link in self.links]

    @property
    def rank(self) -> int | None:
        return self.monitor.joined.rank if self.monitor.joined else self._join.rank

    def require_unended(self) -> None:
        """Its end aborts what is queued, so work that came later would wait for ever."""
        if self._ended.done():
            raise self._ended.result()

    async def open(self) -> None:
        await self.call(self.monitor.join(self._join))
        assert self.monitor.joined
        self.barriers, self.paced = self.monitor.joined.barriers, self.monitor.joined.paced
        servers = zip(self.links, self.monitor.job, strict=True)
        await self.unless_ended(everyone(link.open(server.instance) for link, server in servers))
        self._opened.set()

    async def opened(self) -> None:
        if not self._opened.is_set():
            await self.unless_ended(self._opened.wait())

    def background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` that queued transfers depend on. If it fails, they do."""

        def finish(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.end(error if isinstance(error, ApsError) else ApsError(repr(error)))

        self.spawn(work).add_done_callback(finish)

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run `work` to its end, even if whoever wanted it has stopped waiting."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(_log_any_bug)
        return task

    def tell(self, request: m.Message) -> None:
        """Ask the lead something whose answer doesn't matter."""
        if not self.over:
            self.background(self._tell(request))

    async def change(self, change: m.Change) -> None:
        """Try a change on every server, and then have the lead make it."""
        await self.opened()
        await self.call(self.monitor.ask_all(replace(change, trial=True)))
        await self.call(self.monitor.decide(change))

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run one of the monitor's coroutines, on its thread."""
        if self.over:
            work.close()
            raise self._ended.result()
        return await self.unless_ended(asyncio.wrap_future(self._thread.submit(work)))

    async def unless_ended(self, work: Awaitable[T]) -> T:
        future = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [future, self._ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if future.done() and not future.cancelled():
                return future.result()
            raise self._ended.result()
        finally:
            future.cancel()

    async def barrier(self) -> None:
        await self.opened()
        # Counted only once passed, so a call that was cancelled can be made again.
        number = self.barriers + 1
        with self.queue.meter.meeting:
            await self.call(self.monitor.meet(m.Barrier(number), m.Done))
        self.barriers = number

    async def save(self) -> int:
        """A checkpoint that holds this worker's writes, and the rounds that they are part of."""
        await self.opened()
        tables = {table for link in self.links for table in link.tables} if self.paced else ()
        for table in tables:
            await self.call(self.monitor.ask_all(m.Watch(table)))
        return (await self.call(self.monitor.ask(m.Save(), m.Saved))).checkpoint

    async def rounds_passed(self) -> int:
        """Where this worker has got to, and so the first round of a table that it makes now."""
        await self.opened()
        return await self.call(self.monitor.furthest()) if self.paced else 0

    def end(self, error: ApsError) -> None:
        if self._ended.done():
            return
        self._ended.set_result(error)
        for link in self.links:
            link.close(error)
        self.queue.abort(error)
        self._thread.loop.call_soon_threadsafe(self.monitor.close, error)
        self._thread.close()

    async def _tell(self, request: m.Message) -> None:
        with contextlib.suppress(ApsError):
            await self.call(self.monitor.ask(request, m.Message))

    def _end_from_thread(self, error: ApsError) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(self.end, error)

    def _rejoin(self) -> m.Join:
        """How the session after this one joins: in the same rank, and ending this one first."""
        join = self._join
        workers = 1 if self.monitor.gathered else join.workers
        replaces = self.id if self.monitor.joined else join.replaces
        return replace(join, workers=workers, rank=self.rank, replaces=replaces)


def _log_any_bug(task: "asyncio.Task[Any]") -> None:
    """Whoever was waiting for it may have gone."""
    if not task.cancelled() and not isinstance(error := task.exception(), ApsError | None):
        fault("a background task", error)
