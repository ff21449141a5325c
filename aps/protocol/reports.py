"""What a server says about itself when it is surveyed. Counts are totals since it started."""

from typing import Literal

from msgspec import Struct

from aps.base.stats import Effort
from aps.spec.consistency import Consistency

State = Literal["present", "lost", "left", "failed", "dead"]
JOURNAL_BITS = 32  # of an entry's number. The rest tell one lead's journal from the next's.


def is_after(number: int, last: int) -> bool:
    return number > last or number >> JOURNAL_BITS != last >> JOURNAL_BITS


class Progress(Struct, frozen=True):
    epoch: int
    epochs: int
    workers: int
    batches_per_second: float
    batches_left: int


class SessionReport(Struct):
    """A session, or one that has lately ended."""

    session: int
    name: str
    group: str
    rank: int | None
    state: State = "present"
    waiting: str | None = None
    silence: float = 0.0  # seconds since its last heartbeat
    metrics: dict[str, float] = {}
    effort: Effort = Effort()
    earlier: tuple[Effort, Effort] = (Effort(), Effort())  # so that one survey shows its pace


class GroupReport(Struct, frozen=True):
    name: str
    consistency: Consistency | None
    workers: int  # that are present
    missing: int  # that have yet to join
    progress: Progress | None


class Stall(Struct, frozen=True):
    """A round or a barrier that some have reached, and others have not."""

    group: str
    kind: Literal["round", "barrier"]
    number: int
    laggards: tuple[int, ...]  # sessions
    seconds: float = 0.0


class JournalEntry(Struct, frozen=True):
    number: int
    age: float  # since machines' clocks differ
    kind: str
    text: str


class ShareReport(Struct, frozen=True):
    """One of the job's servers, or one that has offered itself."""

    instance: int
    address: str
    lent: bool
    share: float
    link: float | None  # bytes per second each way
    why: str = ""  # it has no share


class MoveReport(Struct, frozen=True):
    age: float
    cause: str
    bytes: int  # that changed servers
    seconds: float
    held: float  # seconds for which writes waited


class JobReport(Struct, frozen=True):
    """The lead's part."""

    clients: list[SessionReport]
    groups: list[GroupReport]
    stalls: list[Stall]
    journal: list[JournalEntry]
    latencies: dict[int, int]  # a histogram of all clients' calls, in microseconds
    refused: int
    dashboard: str | None  # the URL of one that is watching
    shares: list[ShareReport] = []
    moves: list[MoveReport] = []  # the latest


class Saving(Struct):
    checkpoint: int = 0  # the last that was saved or restored
    time: float | None = None
    error: str | None = None  # of a later attempt


class TableReport(Struct, frozen=True):
    name: str
    group: str
    dtype: str
    size: int  # elements, on all servers
    memory: int  # bytes here, with state
    version: int
    rules: list[str]
    squares: dict[str, float]  # by tensor, the sum of a sampled gradient's squares here
    rows: int = 0  # on all servers, if it is by row


class Activity(Struct, frozen=True):
    """A group on one shard, as its most written table shows it."""

    version: int
    lr: float | None
    staleness: dict[int, int]  # a histogram of its writes
    lags: dict[int, int]  # by session, the updates since its last pull


class OverflowReport(Struct, frozen=True):
    """A tensor in which the server has found NaN or infinity."""

    table: str
    tensor: str


class ShardReport(Struct, frozen=True):
    """Every server's part."""

    clock: float
    busy: float  # seconds of processor time
    device: str
    memory: int
    max_memory: int
    received: int  # bytes of blocks
    sent: int
    table_count: int
    tables: list[TableReport]  # the largest
    groups: dict[str, Activity]
    blocked: dict[int, float]  # by session, seconds held for other workers or for a cut
    overflows: list[OverflowReport] = []
