"""How the lead's events reach the other shards: each dials the lead and follows its log."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from aps.address import parse_one
from aps.errors import ApsError, ProtocolError
from aps.loops import ticks
from aps.protocol import messages as m
from aps.transport.dial import dial
from aps.transport.tcp import Handler, Stream

log = logging.getLogger("aps")

PERIOD = 0.25
PATIENCE = 4.0  # of silence, before the lead is dialled afresh


class EventLog:
    """The lead's side. It keeps each event until every shard has applied it."""

    def __init__(self, followers: list[int], on_report: Callable[[m.Following], None]) -> None:
        self._applied = dict.fromkeys(followers, 0)  # by instance
        self._streams: dict[int, Stream] = {}
        self._kept: deque[tuple[int, m.Event]] = deque()
        self._on_report = on_report

    @property
    def delivered(self) -> bool:
        return not self._kept

    def append(self, number: int, event: m.Event) -> None:
        if self._applied:
            self._kept.append((number, event))
        for stream in self._streams.values():
            stream.send(event, number)

    def hear(self, stream: Stream, report: m.Following) -> None:
        if report.instance not in self._applied:
            raise ProtocolError("that server is no shard of this job")
        self._applied[report.instance] = report.event
        while self._kept and self._kept[0][0] <= min(self._applied.values()):
            self._kept.popleft()
        if self._streams.get(report.instance) is not stream:
            self._streams[report.instance] = stream
            for number, event in self._kept:
                stream.send(event, number)
        stream.send(m.Standing())
        self._on_report(report)


class Follower(Handler):
    """Any other shard's side."""

    def __init__(
        self,
        lead: int,
        report: Callable[[], m.Following],
        apply: Callable[[int, m.Event], None],
    ) -> None:
        self._lead, self._report, self._apply = lead, report, apply
        self._addresses: deque[str] = deque()
        self._stream: Stream | None = None
        self._lost = asyncio.Event()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._beat())]

    def learn(self, own: str | None, clients: str) -> None:
        """Note where the lead says it is, and where the latest client found it."""
        self._addresses = deque(dict.fromkeys(filter(None, (own, clients))))

    def report(self) -> None:
        if self._stream:
            self._stream.send(self._report())

    async def close(self) -> None:
        self.report()
        if self._stream:
            self._stream.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def on_message(self, number: int, body: m.Message) -> None:
        if isinstance(body, m.Event):
            self._apply(number, body)

    def on_lost(self, error: Exception) -> None:
        self._stream = None
        self._lost.set()

    async def _follow(self) -> None:
        complained = False
        while True:
            address = self._addresses[0]
            try:
                self._stream, _ = await dial(
                    parse_one(address), m.Hello("replica"), self, PATIENCE / 2, self._lead
                )
            except ApsError as error:
                if not complained:
                    log.warning("can't follow the lead: %s", error)
                complained = True
                self._addresses.rotate()
                await asyncio.sleep(PERIOD)
                continue
            complained = False
            self._lost.clear()
            self._stream.send(self._report())
            await self._lost.wait()

    async def _beat(self) -> None:
        silence = 0.0
        async for passed in ticks(PERIOD):
            if not (stream := self._stream):
                continue
            silence = 0.0 if stream.heard else silence + passed
            stream.heard = False
            stream.send(self._report())
            if silence > PATIENCE:
                silence = 0.0
                stream.fail(TimeoutError())
