"""A session's control connections. They run on a thread, so a busy worker is still heard from."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from aps.base import limits, runtime
from aps.base.errors import ApsError, StoppedError, UnavailableError
from aps.base.loops import everyone
from aps.base.meter import Meter
from aps.base.tasks import Tasks
from aps.clientside.finding import Finder
from aps.clientside.job_map import JobMap
from aps.clientside.options import Options
from aps.discovery.directory import Directory
from aps.protocol import messages as m
from aps.protocol.job import evicted, restarted
from aps.transport.channel import Channel

log = logging.getLogger("aps")

FIRST_NOTICE, LATER_NOTICES = 3.0, 30.0  # seconds of waiting before it is logged

T = TypeVar("T")
M = TypeVar("M", bound=m.Message)
Met = TypeVar("Met", m.Done, m.Told)


class ControlLink:
    """A session's requests and heartbeats, over one channel to each server. The first is the lead.

    Only `Session` calls it. Its coroutines and `close` run on the session's control thread. Any
    thread may read its attributes, and call `report` and `note_failure`. It calls `on_failure` at
    most once, and `error` is set before that. It calls `on_move` after each move, and
    begins any request to every server again, on the servers of the new `map`.
    """

    def __init__(
        self,
        options: Options,
        session: int,
        directory: Directory,
        previous: "ControlLink | None",
        meter: Meter,
        on_move: Callable[[], None],
        on_failure: Callable[[ApsError], None],
    ) -> None:
        self.map: JobMap = previous.map if previous else JobMap.listed([directory.lead])
        self.founding: m.Founding = previous.founding if previous else m.Founding()
        self.joined: m.Joined | None = None
        self.workers = options.workers
        self.gathered = False  # at some time, no expected worker was missing
        self._metrics: dict[str, float] = previous._metrics if previous else {}
        self.error: ApsError | None = None
        self._failure: BaseException | None = None  # that the worker is leaving for
        self._meter = meter
        self._name, self._timeout, self._on_failure = options.name, options.timeout, on_failure
        self._directory, self._on_move = directory, on_move
        self._machine, self._tasks = runtime.current().machine(), Tasks(self._fail)
        self._channel = partial(
            Channel,
            access=options.access,
            session=session,
            timeout=options.timeout,
            on_failure=self._fail,
        )
        lead = self._channel(directory.lead, on_notice=self._hear_lead, heartbeat=self._heartbeat)
        self._channels = [lead]
        self._opening: dict[Channel, asyncio.Task[None]] = {}
        self._placed: m.Placed | None = None  # the lead's latest word
        self._attempts: dict[asyncio.Future[Any], None] = {}  # that the next move interrupts
        self._waiting: str | None = None
        self._notice_due = 0.0

    async def join(self, request: m.Join) -> None:
        known, identity = self.map, self.founding.identity
        await self._channels[0].open()
        founding = await self._unless_moved(partial(self._find, known, identity))
        went_back_while_joined = identity and founding.restored
        if founding != self.founding and (founding.loss or went_back_while_joined):
            loss = founding.loss or "the writes after it are lost"
            how = f"was restored from checkpoint {founding.restored}"
            log.warning("the job %s: %s", how if founding.restored else "has begun afresh", loss)
        self.founding = founding
        self.joined = joined = await self.ask(request, m.Joined)
        self.workers = joined.workers
        self.gathered |= joined.gathered
        await self.reach(joined.event)
        if joined.paced and joined.rank is not None:
            await self._fall_in(mid_step=joined.workers > 1)

    async def meet(self, request: m.Message, expected: type[Met]) -> Met:
        """Ask for something that may take this worker out of its rounds, until it is answered."""
        answer = await self.ask(request, expected)
        if answer.event:
            await self.reach(answer.event)
            await self._fall_in(mid_step=False)
        return answer

    async def ask(self, request: m.Message, expected: type[M]) -> M:
        """Ask the lead."""
        return await self._channels[0].expect(request, expected)

    async def places(self) -> list[dict[int, int]]:
        """How many rounds this worker has passed, by server and table."""
        answers = await self.ask_all(m.Places())
        return [answer.rounds for answer in answers if isinstance(answer, m.Places)]

    async def furthest(self) -> int:
        """The most rounds that this worker has passed, in any table on any server."""
        answers = await self.ask_all(m.Furthest())
        return max(answer.rounds for answer in answers if isinstance(answer, m.Furthest))

    async def ask_all(self, request: m.Message) -> list[m.Message]:
        async def ask(channel: Channel) -> m.Message:
            if not (generation := self.map.placement.generation):
                return await channel.ask(request)
            await self._reach(channel, generation)  # or a new server might not know of the move
            dated = (
                replace(request, generation=generation)
                if isinstance(request, m.Places)
                else request
            )
            return await channel.ask(dated)

        return await self._unless_moved(lambda: everyone(map(ask, self._channels)))

    async def decide(self, request: m.Message) -> None:
        """Ask the lead for a change, and wait until every shard has made it."""
        await self.reach((await self.ask(request, m.Done)).event)

    async def reach(self, event: int) -> None:
        await self._unless_moved(lambda: everyone(self._reach(c, event) for c in self._channels))

    async def leave(self) -> None:
        await self.ask(self._farewell(refused=False), m.Done)

    def report(self, metrics: dict[str, float]) -> None:
        """The latest value of each goes with every heartbeat."""
        names = {*self._metrics, *metrics}
        limits.at_most(len(names), limits.METRICS, "metrics", "report fewer")
        self._metrics.update(metrics)

    def note_failure(self, error: Exception) -> None:
        """The lead is told of it when this worker leaves."""
        self._failure = error

    def close(self, error: ApsError) -> None:
        if self.joined and (stream := self._channels[0].stream):
            refused = not isinstance(error, UnavailableError)
            stream.send(self._farewell(refused))  # spares the others a wait, if it gets through
        self.error = self.error or error
        self._tasks.cancel()
        for channel in self._channels:
            self._close(channel, error)

    async def _find(self, known: JobMap, identity: int) -> m.Founding:
        if not (placed := self._placed):
            finder = Finder(self._directory, self._channel, self._timeout)
            self.map, self._channels, founding = await finder.founders(
                self._channels[0], known, identity
            )
            return founding
        if identity not in (0, placed.founding.identity):
            raise restarted(self._channels[0].address)
        if self._opening:  # or the others might wait for a worker that can't send to every shard
            await asyncio.wait(self._opening.values())
        return placed.founding

    async def _unless_moved(self, begin: Callable[[], Awaitable[T]]) -> T:
        """Begin it again at each move, until it ends."""
        while True:
            self._attempts[attempt := asyncio.ensure_future(begin())] = None
            try:
                await asyncio.wait([attempt])
            finally:
                del self._attempts[attempt]
                attempt.cancel()
            if not attempt.cancelled():
                return attempt.result()

    def _follow(self, placed: m.Placed) -> None:
        if self._placed and self._placed.placement == placed.placement:
            return
        lead, *others = self._channels
        old = dict(zip((s.instance for s in self.map.job[1:]), others, strict=False))
        self._placed, self._channels = placed, [lead]
        for server in placed.job[1:]:
            if not (channel := old.pop(server.instance, None)):
                channel = self._channel(self._directory.place_of(server))
                self._opening[channel] = channel.open_soon(server.instance)
                self._tasks.start(self._report_dial(server, self._opening[channel], channel))
            self._channels.append(channel)
        for attempt in self._attempts:
            attempt.cancel()
        for channel in old.values():
            self._close(channel, ApsError())
        self.map = JobMap(placed.job, placed.placement, [c.place for c in self._channels])
        self._on_move()

    async def _try_newcomer(self, server: m.ServerId) -> None:
        channel = self._channel(self._directory.place_of(server), on_failure=lambda error: None)
        opening = channel.open_soon(server.instance)
        try:
            await self._report_dial(server, opening, channel)
        finally:
            opening.cancel()
            channel.close(ApsError())

    async def _report_dial(
        self, server: m.ServerId, opening: "asyncio.Task[None]", channel: Channel
    ) -> None:
        """The lead gives no share to a server that some client can't reach."""
        await asyncio.wait([opening], timeout=limits.DIAL_SECONDS)
        if not opening.cancelled():
            reached = opening.done() and not channel.error
            with contextlib.suppress(ApsError):
                await self.ask(
                    m.Dialled(server.instance, self._name, self._machine, reached), m.Done
                )

    def _close(self, channel: Channel, error: ApsError) -> None:
        if opening := self._opening.pop(channel, None):
            opening.cancel()
        channel.close(error)

    async def _fall_in(self, *, mid_step: bool) -> None:
        """Each shard has put this worker in its own first open round. Make those agree."""
        places = await self.places()
        rounds = latest_rounds(places, mid_step=mid_step)
        if any(passed != rounds[table] for each in places for table, passed in each.items()):
            await self.ask_all(m.Places(rounds))

    async def _reach(self, channel: Channel, event: int) -> None:
        try:
            # A little longer than a silent server is given, which makes the better message.
            async with asyncio.timeout(self._timeout + 1):
                await channel.ask(m.Reach(event))
        except TimeoutError:
            raise UnavailableError(
                f"server {channel.address} can't reach the lead, {self._channels[0].address}; "
                "start the lead with --advertise and an address that the other servers can use",
                server=channel.address,
            ) from None

    def _heartbeat(self) -> m.Heartbeat:
        effort, latencies = self._meter.effort(), self._meter.take_latencies()
        return m.Heartbeat(self._metrics.copy(), effort, latencies, client=True)

    def _farewell(self, refused: bool) -> m.Leave:
        text = repr(self._failure)[: limits.NAME_LENGTH] if self._failure else None
        return m.Leave(refused, text, self._heartbeat())

    def _hear_lead(self, notice: m.Message) -> None:
        if isinstance(notice, m.Placed):
            self._follow(notice)
        elif isinstance(notice, m.Newcomer):
            self._tasks.start(self._try_newcomer(notice.server))
        elif isinstance(notice, m.Ended):
            self._fail(evicted(notice.reason))
        elif isinstance(notice, m.Status) and notice.member:
            self.workers = notice.workers
            self.gathered |= notice.gathered
            self._note_waiting(notice.waiting)
        elif self.joined:
            self._fail(evicted())

    def _note_waiting(self, waiting: str | None) -> None:
        if waiting != self._waiting:
            self._waiting, self._notice_due = waiting, runtime.now() + FIRST_NOTICE
        elif waiting and runtime.now() > self._notice_due:
            self._notice_due += LATER_NOTICES
            log.warning("%s is waiting %s", self._name, waiting)

    def _fail(self, error: ApsError) -> None:
        if not self.error:
            self._failure = None if isinstance(error, StoppedError) else error
            self.close(error)
            self._on_failure(error)


def latest_rounds(places: list[dict[int, int]], *, mid_step: bool) -> dict[int, int]:
    """For each table, the most rounds that any shard has passed.

    With `mid_step`, the others may have pushed only some of their keys in this step. They would
    wait for us on the rest while we waited for them on the first, so we skip the rest.
    """
    rounds: dict[int, int] = {}
    for table, passed in (pair for each in places for pair in each.items()):
        rounds[table] = max(rounds.get(table, 0), passed)
    step = max(rounds.values(), default=0)
    unpushed = [table for table, passed in rounds.items() if mid_step and passed == step - 1]
    return rounds | dict.fromkeys(unpushed, step)
