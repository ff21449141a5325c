"""How the lead's events reach the other shards: each dials the lead and follows its log."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from aps.address import Place, parse_one
from aps.errors import ApsError, ProtocolError, UnavailableError
from aps.loops import ticks
from aps.protocol import messages as m
from aps.settings import Settings
from aps.transport.dial import dial
from aps.transport.gate import Gate
from aps.transport.stream import Handler, Stream

log = logging.getLogger("aps")

PERIOD = 0.25
PATIENCE = 4.0  # of silence, before the lead is dialled afresh


class EventLog:
    """The lead's side. It keeps each event until every shard has applied it."""

    def __init__(self, followers: list[int], on_report: Callable[[m.Following], None]) -> None:
        self._applied = dict.fromkeys(followers, 0)  # by instance
        self._epochs = dict.fromkeys(followers, 0)
        self._streams: dict[int, Stream] = {}
        self.kept: deque[tuple[int, m.Event]] = deque()
        self._on_report = on_report

    @property
    def delivered(self) -> bool:
        return not self.kept

    def append(self, number: int, event: m.Event) -> None:
        if self._applied:
            self.kept.append((number, event))
        for stream in self._streams.values():
            stream.send(event, number)

    def hear(self, stream: Stream, report: m.Following) -> None:
        if report.instance not in self._applied:
            raise ProtocolError("that server is no shard of this job")
        if report.epoch < self._epochs[report.instance]:
            return  # it has been deposed, and suspects workers that have merely moved on
        self._epochs[report.instance], self._applied[report.instance] = report.epoch, report.event
        while self.kept and self.kept[0][0] <= min(self._applied.values()):
            self.kept.popleft()
        if self._streams.get(report.instance) is not stream:
            self._streams[report.instance] = stream
            for number, event in self.kept:
                stream.send(event, number)
        stream.send(m.Standing())
        self._on_report(report)


class Follower(Handler):
    """Any other shard's side."""

    def __init__(
        self,
        lead: int,
        settings: Settings,
        gate: Gate,
        report: Callable[[], m.Following],
        apply: Callable[[int, m.Event], None],
    ) -> None:
        self._lead, self._report, self._apply = lead, report, apply
        self.silence = 0.0  # since the lead was last heard
        self._settings, self._gate = settings, gate
        self._addresses: deque[str] = deque()
        self._epoch = 0  # of the lead that it has dialled
        self._stream: Stream | None = None
        self._lost = asyncio.Event()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._beat())]

    def learn(self, own: str | None, clients: str) -> None:
        """Note where the lead says it is, and where the latest client found it."""
        self._addresses = deque(dict.fromkeys(filter(None, (own, clients))))

    def report(self) -> None:
        if self._stream:
            self._stream.send(self._report())

    def close(self) -> None:
        self.report()
        if self._stream:
            self._stream.close()
        for task in self._tasks:
            task.cancel()

    def on_message(self, number: int, body: m.Message) -> None:
        if isinstance(body, m.Event):
            self._apply(number, body)

    def on_lost(self, error: Exception) -> None:
        self._stream = None
        self._lost.set()

    def _place(self) -> Place | None:
        return (
            self._settings.lead() if self._settings.lead else Place(parse_one(self._addresses[0]))
        )

    async def _follow(self) -> None:
        complained = False
        while True:
            try:
                if not (place := self._place()):
                    raise UnavailableError("etcd has no record of it")
                access, hello = self._settings.access, m.Hello("replica")
                self._stream, welcome = await dial(
                    place, access, hello, self, PATIENCE / 2, self._lead
                )
            except ApsError as error:
                if not complained:
                    log.warning("can't follow the lead: %s", error)
                complained = True
                self._addresses.rotate()
                await asyncio.sleep(PERIOD)
                continue
            complained, self._epoch = False, welcome.epoch
            self._stream.gate = self._gate  # or the lead would forget events that a backup lacks
            self._lost.clear()
            self._stream.send(self._report())
            await self._lost.wait()

    async def _beat(self) -> None:
        silence = 0.0
        async for passed in ticks(PERIOD):
            self.silence += passed
            if not (stream := self._stream):
                continue
            silence += passed
            if stream.heard:
                self.silence = silence = 0.0
            stream.heard = False
            stream.send(self._report())
            if silence > PATIENCE or ((place := self._place()) and place.now[1] > self._epoch):
                silence = 0.0
                stream.fail(TimeoutError())
