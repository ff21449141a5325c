"""A session's control connections. They run on a thread, so a busy worker is still heard from."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from aps.base import limits, runtime
from aps.base.address import Etcd, Place
from aps.base.errors import ApsError, StoppedError, UnavailableError
from aps.base.loops import everyone
from aps.base.meter import Meter
from aps.clientside.bootstrap import found
from aps.clientside.options import Options
from aps.protocol import messages as m
from aps.protocol.job import evicted
from aps.transport.channel import Channel

log = logging.getLogger("aps")

FIRST_NOTICE, LATER_NOTICES = 3.0, 30.0  # seconds of waiting before it is logged

M = TypeVar("M", bound=m.Message)
Met = TypeVar("Met", m.Done, m.Told)


class ControlLink:
    """A session's requests and heartbeats, over one channel to each server. The first is the lead.

    Only `Session` calls it. Its coroutines and `close` run on the session's control thread. Any
    thread may read its attributes, and call `report` and `note_failure`. It calls `on_failure` at
    most once, and `error` is set before that.
    """

    def __init__(
        self,
        options: Options,
        session: int,
        places: Sequence[Place],
        previous: "ControlLink | None",
        meter: Meter,
        on_failure: Callable[[ApsError], None],
    ) -> None:
        self.job: tuple[m.ServerId, ...] = previous.job if previous else ()
        self.founding: m.Founding = previous.founding if previous else m.Founding()
        self.joined: m.Joined | None = None
        self.workers = options.workers
        self.gathered = False  # at some time, no expected worker was missing
        self._metrics: dict[str, float] = previous._metrics if previous else {}
        self.error: ApsError | None = None
        self._failure: BaseException | None = None  # that the worker is leaving for
        self._meter = meter
        self._name, self._timeout, self._on_failure = options.name, options.timeout, on_failure
        self._discovered = isinstance(options.where, Etcd)
        (lead, *others), access = places, options.access
        self._channels = [
            Channel(
                lead, access, session, options.timeout, self._fail, self._hear_lead, self._heartbeat
            ),
            *(Channel(other, access, session, options.timeout, self._fail) for other in others),
        ]
        self._waiting: str | None = None
        self._notice_due = 0.0

    async def join(self, request: m.Join) -> None:
        await everyone(channel.open() for channel in self._channels)
        known, identity = self.job, self.founding.identity
        self.job, founding = await found(
            self._channels, known, identity, discovered=self._discovered
        )
        went_back_while_joined = identity and founding.restored
        if founding != self.founding and (founding.loss or went_back_while_joined):
            loss = founding.loss or "the writes after it are lost"
            log.warning("the job was restored from checkpoint %d: %s", founding.restored, loss)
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
        answers = await everyone(channel.ask(m.Places()) for channel in self._channels)
        return [answer.rounds for answer in answers if isinstance(answer, m.Places)]

    async def furthest(self) -> int:
        """The most rounds that this worker has passed, in any table on any server."""
        asked = (channel.expect(m.Furthest(), m.Furthest) for channel in self._channels)
        return max(answer.rounds for answer in await everyone(asked))

    async def ask_all(self, request: m.Message) -> list[m.Message]:
        return await everyone(channel.ask(request) for channel in self._channels)

    async def decide(self, request: m.Message) -> None:
        """Ask the lead for a change, and wait until every shard has made it."""
        await self.reach((await self.ask(request, m.Done)).event)

    async def reach(self, event: int) -> None:
        await everyone(self._reach(channel, event) for channel in self._channels)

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
        for channel in self._channels:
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
        return m.Heartbeat(self._metrics.copy(), self._meter.effort(), self._meter.take_latencies())

    def _farewell(self, refused: bool) -> m.Leave:
        text = repr(self._failure)[: limits.NAME_LENGTH] if self._failure else None
        return m.Leave(refused, text, self._heartbeat())

    def _hear_lead(self, notice: m.Message) -> None:
        if isinstance(notice, m.Ended):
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
