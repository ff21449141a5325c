"""One membership of a job: a data link to each server, and a control link on a thread.

A session rides out lost connections and moves. Anything worse ends it, with all its queued work.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from aps.base import runtime
from aps.base.errors import ApsError, EvictedError, UnavailableError, for_good
from aps.base.loops import LoopThread
from aps.base.tasks import fault
from aps.clientside.control_link import ControlLink
from aps.clientside.data_link import DataLink
from aps.clientside.links import Links
from aps.clientside.options import Options
from aps.coq import CoQueue
from aps.discovery.directory import Directory
from aps.protocol import messages as m
from aps.spec.consistency import Consistency
from aps.spec.placement import Placement
from aps.spec.plan import Plan

T = TypeVar("T")
M = TypeVar("M", bound=m.Message)

JOIN_TRIES = 20  # in a row, since a client is turned away each time that the job goes back


class Session:
    """All that a client says to a job, from one join until it leaves or is evicted.

    `Membership` makes one after another, and tables and the controller send requests through it.
    Its methods run on the client's loop, but any thread may read its properties. It ends once, and
    then every queued transfer, and every request under way or made later, fails with that error.
    """

    def __init__(
        self,
        options: Options,
        directory: Directory,
        queue: CoQueue,
        previous: "Session | None" = None,
    ) -> None:
        self.id = runtime.current().random_id() | 1
        self.options, self.queue, self._meter = options, queue, queue.meter
        self.barriers = 0  # that this worker has passed
        self.orders = 0  # that it has had from a controller
        self.paced = False  # it may be waiting for other workers
        last = previous._control if previous else None
        self._control: ControlLink = ControlLink(
            options,
            self.id,
            directory,
            last,
            self._meter,
            self._move_from_thread,
            self._end_from_thread,
        )
        self._links = Links(options, self.id, queue, self._control.map, self.end)
        self.tables = self._links.tables
        self._join = m.Join(
            options.name,
            options.group,
            options.readonly,
            1 if options.restarted else options.workers,
            options.rank,
            consistency=options.consistency,
            machine=runtime.current().machine(),
        )
        self._turned_away: list[EvictedError] = []  # the sessions just before, which never joined
        if previous:
            self._join = previous._rejoin()
            if isinstance(ending := previous.ending, EvictedError) and not previous._control.joined:
                self._turned_away = [*previous._turned_away, ending]
            self._meter.forget_refusals()  # the lead has counted those
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[ApsError] = self._loop.create_future()
        self._opened = asyncio.Event()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._awaited: dict[asyncio.Future[Any], None] = {}
        self._thread = LoopThread("aps-control")

    @property
    def links(self) -> list[DataLink]:
        """One for each server of `placement`."""
        return self._links.all

    @property
    def placement(self) -> Placement:
        return self._links.map.placement

    @property
    def over(self) -> bool:
        """It has ended, or its control link has failed and it is about to end."""
        return self._ended.done() or self._control.error is not None

    @property
    def ending(self) -> ApsError | None:
        """Why it is over, if it is."""
        return self._ended.result() if self._ended.done() else self._control.error

    @property
    def workers(self) -> int:
        """The group's live workers, and those that have yet to join."""
        return self._control.workers

    @property
    def gathered(self) -> bool:
        """Have all the expected workers joined, at some time?"""
        return self._control.gathered

    @property
    def reachable(self) -> bool:
        """Is it open, with every connection up?"""
        return self._opened.is_set() and not self.over and all(link.stream for link in self.links)

    @property
    def trouble(self) -> float:
        """For how many seconds some server has not been heard."""
        return max(link.trouble for link in self.links)

    @property
    def run(self) -> int:
        """It changes only when the job goes back to a checkpoint."""
        return self._control.founding.run

    @property
    def founding(self) -> m.Founding:
        return self._control.founding

    @property
    def consistency(self) -> Consistency | None:
        """The group's, once the session is open."""
        assert self._control.joined
        return self._control.joined.consistency

    @property
    def epochs(self) -> list[int]:
        """They change when a link goes over to a backup."""
        return [link.epoch for link in self.links]

    @property
    def rank(self) -> int | None:
        return self._control.joined.rank if self._control.joined else self._join.rank

    def require_unended(self) -> None:
        """Its end aborts what is queued, so work that came later would wait for ever."""
        if self._ended.done():
            raise self._ended.result()

    async def open(self) -> None:
        if len(self._turned_away) >= JOIN_TRIES:
            raise _cannot_join(self._turned_away[-1])
        await self._call(self._control.join(self._join))
        joined = self._control.joined
        assert joined
        self.barriers, self.paced = joined.barriers, joined.paced
        self.require_unended()
        self._links.follow(self._control.map)
        while (opening := self._links.opening) and not opening.done():
            await self.unless_ended(asyncio.wait([opening]))
        self.require_unended()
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
        self._tasks[task := asyncio.create_task(work)] = None
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(_log_any_bug)
        return task

    def tell(self, request: m.Message) -> None:
        """Ask the lead something whose answer doesn't matter."""
        if not self.over:
            self.background(self._tell(request))

    async def change(self, change: m.Change) -> None:
        """Try a change on every server, and then have the lead make it."""
        await self.opened()
        await self.ask_all(replace(change, trial=True))
        await self.decide(change)
        if isinstance(change, m.Equip) and change.use == "average":
            self.paced = True

    async def ask(self, request: m.Message, expected: type[M]) -> M:
        """Ask the lead."""
        return await self._call(self._control.ask(request, expected))

    async def ask_all(self, request: m.Message) -> None:
        await self._call(self._control.ask_all(request))

    async def decide(self, request: m.Message) -> None:
        """Ask the lead for a change, and wait until every shard has made it."""
        await self._call(self._control.decide(request))

    async def reach(self, event: int) -> None:
        """Until every shard has applied this event of the lead's."""
        await self._call(self._control.reach(event))

    async def unless_ended(self, work: Awaitable[T]) -> T:
        self._awaited[future := asyncio.ensure_future(work)] = None
        try:
            if not self._ended.done():
                await asyncio.wait([future])  # `end` cancels it
            if future.done() and not future.cancelled():
                return future.result()
            raise self._ended.result()
        finally:
            del self._awaited[future]
            future.cancel()

    async def barrier(self) -> None:
        await self.opened()
        # Counted only once passed, so a call that was cancelled can be made again.
        number = self.barriers + 1
        with self._meter.meeting:
            await self._call(self._control.meet(m.Barrier(number), m.Done))
        self.barriers = number

    async def save(self) -> int:
        """A checkpoint that holds this worker's writes, and the rounds that they are part of."""
        await self.opened()
        if self.paced:
            for table in sorted({table for link in self.links for table in link.tables}):
                await self.ask_all(m.Watch(table))
        return (await self.ask(m.Save(), m.Saved)).checkpoint

    async def consult(
        self, plan: Plan, wish: Literal["look", "done", "next"], keep: int | None
    ) -> m.Told:
        """Ask the job's controller."""
        await self.opened()
        # Counted only once answered, so a call that was cancelled can be made again.
        request = m.Consult(plan, wish, self.orders + 1, keep)
        with self._meter.meeting:
            told = await self._call(self._control.meet(request, m.Told))
        self.orders += wish == "next"
        return told

    async def rounds_passed(self) -> int:
        """Where this worker has got to, and so the first round of a table that it makes now."""
        await self.opened()
        return await self._call(self._control.furthest()) if self.paced else 0

    async def rounds_passed_in(self, table: int) -> int:
        """The most that this worker has passed on any of the table's shards."""
        return max(rounds.get(table, 0) for rounds in await self._call(self._control.places()))

    async def steps_in(self, table: int) -> m.Steps:
        """The least that any of the table's shards has had."""
        answers = await self._call(self._control.ask_all(m.CountSteps(table, self.rank or 0)))
        shards = [answer for answer in answers if isinstance(answer, m.Steps)]
        return m.Steps(
            min(shard.version for shard in shards),
            min(shard.rounds for shard in shards),
            min(shard.of_rank or 0 for shard in shards) or None,
            shards[0].origin,
        )

    async def leave(self) -> None:
        await self._call(self._control.leave())

    def report(self, metrics: dict[str, float]) -> None:
        self._control.report(metrics)

    def note_failure(self, error: Exception) -> None:
        """What this worker is leaving for, which the job's status will show."""
        self._control.note_failure(error)

    def count_refusal(self) -> None:
        self._meter.count_refusal()

    def end_if_failed(self) -> None:
        """The control link's failure may be waiting for a loop that was too busy to take it."""
        if self._control.error:
            self.end(self._control.error)

    def end(self, error: ApsError) -> None:
        if self._ended.done():
            return
        self._ended.set_result(error)
        for future in self._awaited:
            future.cancel()
        self._links.close(error)
        self.queue.abort(error)
        self._thread.loop.call_soon_threadsafe(self._control.close, error)
        self._thread.close()

    def _move_from_thread(self) -> None:
        def move() -> None:
            if self._links.opening and not self._ended.done():  # or else `open` is about to
                self._links.follow(self._control.map)

        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(move)

    async def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run one of the control link's coroutines, on its thread."""
        self.end_if_failed()
        if self._ended.done():
            work.close()
            raise self._ended.result()
        return await self.unless_ended(asyncio.wrap_future(self._thread.submit(work)))

    async def _tell(self, request: m.Message) -> None:
        with contextlib.suppress(ApsError):
            await self.ask(request, m.Message)

    def _end_from_thread(self, error: ApsError) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(self.end, error)

    def _rejoin(self) -> m.Join:
        """How the session after this one joins: in the same rank, and ending this one first."""
        join = self._join
        workers = 1 if self._control.gathered else join.workers
        replaces = self.id if self._control.joined else join.replaces
        return replace(join, workers=workers, rank=self.rank, replaces=replaces)


def _cannot_join(last: EvictedError) -> UnavailableError:
    return for_good(
        f"server {last.server} has turned this client away {JOIN_TRIES} times, so it no longer "
        "fits the job's other servers; run `aps stop --force`, and start them again to restore "
        "the last checkpoint",
        server=last.server,
    )


def _log_any_bug(task: "asyncio.Task[Any]") -> None:
    """Whoever was waiting for it may have gone."""
    if not task.cancelled() and not isinstance(error := task.exception(), ApsError | None):
        fault("a background task", error)
