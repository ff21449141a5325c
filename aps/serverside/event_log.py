"""The lead's end of its connections with the other shards. `follower.py` is the other end."""

from collections import Counter, deque
from collections.abc import Callable, Mapping

from aps.base.errors import MismatchError
from aps.base.loops import ticks
from aps.base.tasks import OnFault
from aps.protocol import messages as m
from aps.serverside.backup.ops import InStep, OutOfStep
from aps.serverside.replica import Replica
from aps.transport.stream import Stream

PERIOD = 0.25  # between a shard's reports
LISTEN_SECONDS = 6 * PERIOD  # for a server that is alive to be heard
OUT_OF_STEP = (
    "a server has taken over with an old copy of its shard, so the job's shards no longer fit "
    "together; the job must go back to its last checkpoint"
)


class EventLog:
    """It keeps each event until every shard has applied it.

    A lead that took over with an old copy would give new events the numbers of those that it has
    missed. So it sends a shard nothing until it has seen that the shard has no such event.
    """

    def __init__(
        self, replica: Replica, on_report: Callable[[m.Following], None], on_fault: OnFault
    ) -> None:
        self._replica, standing = replica, replica.standing
        followers = [server.instance for server in standing.job[1:]]
        self.kept = deque(standing.kept if followers else ())
        self._latest = standing.applied
        standing.unchecked = dict.fromkeys(followers, standing.applied) | standing.unchecked
        self._applied = dict.fromkeys(followers, self.last_delivered)  # by instance
        self._epochs = dict.fromkeys(followers, 0)
        self._streams: dict[int, Stream] = {}
        self._heard = Counter[int]()  # reports, by instance
        self._on_report, self._on_fault = on_report, on_fault

    @property
    def delivered(self) -> bool:
        return not self.kept

    @property
    def last_delivered(self) -> int:
        """The last event that every shard has."""
        return self.kept[0][0] - 1 if self.kept else self._latest

    def append(self, number: int, event: m.Event) -> None:
        self._latest = number
        if self._applied:
            self.kept.append((number, event))
        for stream in self._streams.values():
            stream.send(event, number)

    def regroup(self, event: m.Moved, streams: Mapping[int, Stream | None]) -> None:
        """The job has moved, and these are its followers. A new one has all but the last event."""
        moved, known = self._latest, self._applied
        if not self.kept:
            self.kept.append((moved, event))
        self._applied = {each: self._applied.get(each, moved - 1) for each in streams}
        self._epochs = {each: self._epochs.get(each, 0) for each in streams}
        self._streams = {each: s for each, s in self._streams.items() if each in streams}
        for instance, stream in streams.items():
            if stream and instance not in known:
                self._streams[instance] = stream
                stream.send(event, moved)
        if not streams:
            self.kept.clear()

    async def hears(self, instance: int) -> bool:
        return await grows(lambda: self._heard[instance], self._streams.get(instance))

    def hear(self, stream: Stream, report: m.Following) -> None:
        """From one of the job's shards."""
        if report.claim.generation == m.OUTSIDE and report.event < self._applied[report.instance]:
            return None  # from before it had its share
        if report.epoch < self._epochs[report.instance]:
            return None  # it has been deposed, and suspects workers that have merely moved on
        if report.event < self._applied[report.instance]:
            raise MismatchError(OUT_OF_STEP)
        if (inherited := self._replica.standing.unchecked.get(report.instance)) is not None:
            if report.event > inherited:
                return give_up(self._replica, self._on_fault)
            self._replica.apply(InStep(report.instance))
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


def give_up(replica: Replica, on_fault: OnFault) -> None:
    """The server exits. Its backup has the same copy, and would otherwise take over in vain."""
    replica.apply(OutOfStep())
    on_fault(MismatchError(OUT_OF_STEP))


async def grows(count: Callable[[], int], stream: Stream | None) -> bool:
    """Does another message arrive, before the stream closes or has been silent for too long?"""
    before, waited, pauses = count(), 0.0, ticks(0.01)
    while stream and not stream.closed and count() == before and waited < LISTEN_SECONDS:
        waited += await anext(pauses)
    return count() > before
