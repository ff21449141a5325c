"""How the lead's events reach the other shards: each dials the lead and follows its log."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable

from aps.base import runtime
from aps.base.address import Place, parse_one
from aps.base.errors import ApsError, MismatchError, ProtocolError, UnavailableError
from aps.base.loops import ticks
from aps.base.tasks import OnFault, Tasks
from aps.protocol import messages as m
from aps.serverside.settings import Settings
from aps.transport.dial import dial
from aps.transport.gate import Gate
from aps.transport.stream import Handler, Stream

log = logging.getLogger("aps")

PERIOD = 0.25
LISTEN_SECONDS = 6 * PERIOD  # for a server that is alive to be heard
PATIENCE = 4.0  # of silence, before the lead is dialled afresh
OUT_OF_STEP = (
    "this server took over with an old copy of its shard, which no longer fits the job's other "
    "shards; the job must go back to its last checkpoint"
)


class EventLog:
    """The lead's side. It keeps each event until every shard has applied it."""

    def __init__(
        self,
        followers: list[int],
        decided: int,
        on_report: Callable[[m.Following], None],
        on_fault: OnFault,
    ) -> None:
        self._inherited, self._on_fault = decided, on_fault
        self._applied = dict.fromkeys(followers, 0)  # by instance
        self._epochs = dict.fromkeys(followers, 0)
        self._streams: dict[int, Stream] = {}
        self.kept: deque[tuple[int, m.Event]] = deque()
        self._on_report, self._heard = on_report, Counter[int]()  # reports, by instance

    @property
    def delivered(self) -> bool:
        return not self.kept

    def append(self, number: int, event: m.Event) -> None:
        if self._applied:
            self.kept.append((number, event))
        for stream in self._streams.values():
            stream.send(event, number)

    async def hears(self, instance: int) -> bool:
        return await _grows(lambda: self._heard[instance], self._streams.get(instance))

    def hear(self, stream: Stream, report: m.Following) -> None:
        if report.instance not in self._applied:
            raise ProtocolError("that server is no shard of this job")
        if report.epoch < self._epochs[report.instance]:
            return None  # it has been deposed, and suspects workers that have merely moved on
        if report.event < self._applied[report.instance]:
            raise MismatchError(OUT_OF_STEP)
        if report.event > self._inherited and not self._heard[report.instance]:
            return self._on_fault(MismatchError(OUT_OF_STEP))
        self._epochs[report.instance], self._applied[report.instance] = report.epoch, report.event
        self._heard[report.instance] += 1
        while self.kept and self.kept[0][0] <= min(self._applied.values()):
            self.kept.popleft()
        if self._streams.get(report.instance) is not stream:
            self._streams[report.instance] = stream
            for number, event in self.kept:
                stream.send(event, number)
        stream.send(m.Status())
        return self._on_report(report)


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
        self._heard = 0  # messages
        self._tasks = Tasks(settings.on_fault)
        self._tasks.start(self._follow())
        self._tasks.start(self._beat())

    async def hears(self, instance: int) -> bool:
        return instance == self._lead and await _grows(lambda: self._heard, self._stream)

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
        self._tasks.cancel()

    def on_message(self, number: int, body: m.Message) -> None:
        self._heard += 1
        if isinstance(body, m.Event):
            self._apply(number, body)
        elif isinstance(body, m.Refusal) and body.text == OUT_OF_STEP:
            self._settings.on_fault(MismatchError(OUT_OF_STEP))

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
            began = runtime.now()
            await self._lost.wait()
            await asyncio.sleep(began + PERIOD - runtime.now())  # it may have been refused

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
            place = self._place()
            if silence > PATIENCE or (place and place.has_deposed(self._lead, self._epoch)):
                silence = 0.0
                stream.fail(TimeoutError())


async def _grows(count: Callable[[], int], stream: Stream | None) -> bool:
    """Does another message arrive, before the stream closes or has been silent for too long?"""
    before, waited, pauses = count(), 0.0, ticks(0.01)
    while stream and not stream.closed and count() == before and waited < LISTEN_SECONDS:
        waited += await anext(pauses)
    return count() > before
