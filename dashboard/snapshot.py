"""A job at one moment. It feeds the page, /api/status, /metrics and `aps status`.

Its JSON is public: see docs/reference/dashboard.md. Times are seconds, and sizes are bytes. What
isn't known is None, and JSON has null for that and for NaN alike.
"""

from typing import Literal

from msgspec import Struct, field

Level = Literal["ok", "idle", "warning", "error"]


class Finding(Struct, frozen=True):
    kind: str
    level: Level
    text: str
    advice: str


class Shares(Struct, frozen=True):
    """Of a worker's recent time. They add up to 1."""

    computing: float
    transferring: float
    blocked: float


class Worker(Struct, kw_only=True):
    name: str
    group: str
    rank: int
    state: Literal["working", "waiting", "silent", "lost", "dead", "failed", "left", "unknown"]
    waiting: str | None
    steps: int
    steps_per_second: float | None = None
    step_seconds: float | None = None  # without the time that others kept it waiting
    lag: int | None = None
    last_heartbeat: float  # when
    time: Shares | None = None
    refused: int
    metrics: dict[str, float | None]

    @property
    def live(self) -> bool:
        return self.state in ("working", "waiting", "silent")


class Plan(Struct, frozen=True):
    epoch: int  # how many are complete
    epochs: int
    batches_per_second: float
    seconds_left: float | None


class HoldUp(Struct, frozen=True):
    kind: str
    number: int
    ranks: list[int]
    seconds: float


class Group(Struct, kw_only=True):
    """The workers of one table, model or key-value store."""

    name: str
    consistency: str
    workers: int
    missing: int
    updates: int
    lr: float | None
    staleness: dict[int, int]  # recent writes, by the least staleness of each bucket
    staleness_bound: int | None
    plan: Plan | None
    hold_up: HoldUp | None


class Server(Struct, kw_only=True):
    address: str
    state: Literal["up", "unreachable", "restarted", "refused", "stopped"]
    error: str | None = None
    device: str | None = None
    memory: int = 0
    max_memory: int = 0
    load: float | None = None
    received: int = 0
    sent: int = 0
    backup: str | None = None  # the address of one that can take over
    backup_progress: float | None = None  # 1 once it has caught up
    share: float | None = None  # of the model, from 0 to 1
    link: float | None = None  # bytes per second each way, where that has been measured
    lent: bool = False


class Offer(Struct, frozen=True):
    """A server that has come to the job, and has no share."""

    address: str
    link: float | None
    reason: str | None  # or else it is about to get one


class Move(Struct, frozen=True):
    time: float  # when it ended
    cause: str
    bytes: int  # that changed servers
    seconds: float
    held: float  # seconds for which writes waited


class Table(Struct, kw_only=True):
    name: str
    dtype: str
    size: int  # elements
    rows: int = 0  # if it is reached by row
    version: int
    rules: list[str]
    memory: list[int]  # by server
    gradient_norms: dict[str, float | None]


class Overflow(Struct, frozen=True):
    """A tensor in which a server has found NaN or infinity."""

    table: str
    tensor: str


class Event(Struct, frozen=True):
    id: int
    time: float
    kind: str
    text: str


class Checkpoint(Struct, frozen=True):
    number: int | None  # the last that was saved or restored
    time: float | None
    error: str | None  # of a later attempt


class Discovery(Struct, frozen=True):
    backups: int  # that each shard should have
    spares: list[str]
    error: str | None


class Rates(Struct):
    """Over the last second."""

    updates: float | None = None
    received: float | None = None
    sent: float | None = None
    latency_median: float | None = None
    latency_p99: float | None = None


class Snapshot(Struct, kw_only=True):
    time: float
    address: str
    job: str | None = None  # tells it from others at that address
    state: Literal["waiting", "training", "finished", "stopped", "down"] = "waiting"
    level: Level = "idle"
    summary: str = ""
    activity: str = ""
    findings: list[Finding] = []
    metrics: dict[str, float | None] = {}  # the mean of the live workers'
    rates: Rates = field(default_factory=Rates)
    refused: int = 0
    groups: list[Group] = []
    workers: list[Worker] = []  # slowest first
    readers: list[str] = []
    servers: list[Server] = []
    offers: list[Offer] = []
    moves: list[Move] = []  # the latest
    table_count: int = 0
    tables: list[Table] = []
    overflows: list[Overflow] = []
    events: list[Event] = []  # the latest
    checkpoint: Checkpoint | None = None
    etcd: Discovery | None = None
    dashboard: str | None = None
