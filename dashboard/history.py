"""The whole run in bounded memory: its last minutes by the second, and the rest ever coarser."""

from collections import deque
from collections.abc import Collection

from msgspec import Struct, structs

from aps.dashboard.snapshot import Event, Snapshot

RECENT = 600  # points, one per snapshot
SETTLED = 1200  # points at most. When they are full, neighbours merge.
SERIES = 64  # reported metrics, and learning rates
MARKS = 1000


class Point(Struct, frozen=True):
    time: float
    values: dict[str, float | None]  # by series: "metric:NAME", "lr:GROUP" or "rate:NAME"


class Run(Struct, frozen=True):
    """All that a page needs."""

    snapshot: Snapshot
    times: list[float]
    series: dict[str, list[float | None]]
    events: list[Event]


class History:
    def __init__(self) -> None:
        self._recent: deque[Point] = deque()
        self._settling: list[Point] = []
        self._settled: list[Point] = []
        self._stride = 1  # snapshots per settled point
        self._names: set[str] = set()
        self._events: deque[Event] = deque(maxlen=MARKS)
        self._training = False

    def add(self, snapshot: Snapshot) -> Point | None:
        """Return its point. A job at rest adds none, or its run would shrink to a corner."""
        last = self._events[-1].id if self._events else 0
        self._events += [event for event in snapshot.events if event.id > last]
        was_training, self._training = self._training, snapshot.state in ("training", "down")
        if not self._training and not was_training:
            return None
        self._recent.append(point := Point(snapshot.time, self._values(snapshot)))
        if len(self._recent) > RECENT:
            self._settle(self._recent.popleft())
        return point

    def run(self, snapshot: Snapshot) -> Run:
        settling = [_merged(self._settling)] if self._settling else []
        points = [*self._settled, *settling, *self._recent]
        names = dict.fromkeys(name for point in points for name in point.values)
        series = {name: [point.values.get(name) for point in points] for name in names}
        return Run(snapshot, [point.time for point in points], series, list(self._events))

    def _values(self, snapshot: Snapshot) -> dict[str, float | None]:
        values = {f"metric:{name}": value for name, value in snapshot.metrics.items()}
        values |= {
            f"lr:{group.name}": group.lr for group in snapshot.groups if group.lr is not None
        }
        for name in values:
            if len(self._names) < SERIES:
                self._names.add(name)
        known = self._names if snapshot.state != "down" else ()
        rates = {f"rate:{name}": value for name, value in structs.asdict(snapshot.rates).items()}
        return {name: value for name, value in values.items() if name in known} | rates

    def _settle(self, point: Point) -> None:
        self._settling.append(point)
        if len(self._settling) == self._stride:
            self._settled.append(_merged(self._settling))
            self._settling = []
        if len(self._settled) == SETTLED:
            self._settled = [_merged(self._settled[i : i + 2]) for i in range(0, SETTLED, 2)]
            self._stride *= 2


def _merged(points: Collection[Point]) -> Point:
    """Their mean. A NaN survives it, so that a gap stays a gap."""
    values: dict[str, list[float]] = {}
    for point in points:
        for name, value in point.values.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    time = sum(point.time for point in points) / len(points)
    return Point(time, {name: sum(each) / len(each) for name, each in values.items()})
