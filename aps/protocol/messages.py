"""Control messages: typed MessagePack, checked as it is decoded.

A request may be sent again after a reconnect, so answering one twice must do no harm.
"""

import functools
import operator
from typing import Annotated, Literal

import msgspec

from aps import errors, limits
from aps.consistency import Async, Consistency
from aps.layout import Layout
from aps.plan import Plan
from aps.protocol import reports
from aps.rules import Hyper, RuleSpec
from aps.stats import Effort

Name = Annotated[str, msgspec.Meta(max_length=limits.NAME_LENGTH)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Patterns = dict[Name, RuleSpec]


class Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Server(msgspec.Struct, frozen=True):
    """One of a job's servers. A process that restarts is a new instance."""

    instance: int
    address: Name


class Table(msgspec.Struct, frozen=True):
    """A table, as a client expects to find it or would make it."""

    name: Name
    layout: Layout
    rules: Patterns | None = None
    consistency: Consistency | None = None
    group: str = ""  # whose workers write it; the lead holds it to the maker's
    whole: bool = False  # lives on one server
    first_round: Count = 0  # a table that is made mid-run counts on from its group's others
    loose: bool = False  # asynchronous, whatever its group's consistency

    def within(self, group: str, consistency: Consistency | None) -> "Table":
        mode = Async() if self.loose else consistency
        return msgspec.structs.replace(self, group=group, consistency=mode)


# The first exchange on any connection


class Hello(Message, frozen=True):
    role: Literal["control", "data", "replica"]
    session: int = 0


class Welcome(Message, frozen=True):
    instance: int
    device: str
    evict_after: float
    address: str | None  # where other servers can find this one, if it knows
    job: tuple[Server, ...]  # empty until the first client binds it


# Answers to any request


class Done(Message, frozen=True):
    event: int = 0  # what the lead decided, if anything


class Refusal(Message, frozen=True):
    kind: str
    text: str

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        ours = isinstance(error, errors.ApsError)
        return cls(type(error).__name__, str(error) if ours else repr(error))

    def error(self, server: object) -> errors.ApsError:
        kinds = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
        error: errors.ApsError = kinds.get(self.kind, errors.ApsError)(
            f"server {server}: {self.text}"
        )
        return error


# Requests to any server


class Bind(Message, frozen=True):
    """Take your place in this job, or confirm that you have it."""

    job: Annotated[tuple[Server, ...], msgspec.Meta(min_length=1, max_length=limits.SERVERS)]
    lead: Name | None  # the lead's own idea of its address


class Prepare(Message, frozen=True):
    """Check that you could hold this table, and compile its kernels. Nothing changes yet."""

    table: Table


class Reach(Message, frozen=True):
    """Answer once you have applied this event."""

    event: int


class Stop(Message, frozen=True):
    pass


class Survey(Message, frozen=True):
    """Anyone may ask this, with no session. It changes nothing in the job."""

    sample: bool = False  # measure the next gradients
    dashboard: Name | None = None  # the asker's URL
    after: int = 0  # the last entry of the journal that it has


class Report(Message, frozen=True):
    instance: int
    job: tuple[Server, ...]
    shard: reports.Shard
    lead: reports.Job | None


class Configure(Message, frozen=True):
    """With `trial`, any server checks and compiles it. Without, the lead makes it an event."""

    table: int
    pattern: Name
    hyper: dict[Name, Hyper]
    trial: bool = False


class Default(Message, frozen=True):
    """The rules for a group's tables that have none of their own. It goes as `Configure` does."""

    group: Name
    rules: Patterns
    weak: bool  # replaces no earlier default
    trial: bool = False


class Equip(Message, frozen=True):
    """Make a table ready for a kind of write. It goes as `Configure` does."""

    table: int
    use: Literal["average", "exchange", "push"]
    rules: tuple[RuleSpec, ...] = ()  # like those that pushes will bring
    trial: bool = False


class Places(Message, frozen=True):
    """Skip these rounds, by table. The answer says how many the asker has then passed."""

    rounds: dict[int, Count] = {}


class Watch(Message, frozen=True):
    """Answer once the asker's own rounds have closed, and the table is past this version."""

    table: int
    version: int = -1


# Requests to the lead


class Join(Message, frozen=True):
    name: Name
    group: Name  # workers are counted, ranked and met within their group
    readonly: bool
    workers: Count
    rank: Count | None
    replaces: int = 0  # this client's last session
    consistency: Consistency | None = None


class Joined(Message, frozen=True):
    event: int
    rank: int | None
    workers: int
    barriers: int  # how many the group has passed
    consistency: Consistency | None = None
    paced: bool = False  # its workers go in rounds
    gathered: bool = False  # all that were expected have joined


class Attach(Message, frozen=True):
    """Answered when the table is ready, or when it falls to the asker to initialise it."""

    table: Table


class Find(Message, frozen=True):
    """Answered with `Attached` when the table is ready, or with `Done` if there is none."""

    name: Name
    patient: bool = False  # if there is none, wait for it


class Attached(Message, frozen=True):
    event: int
    table: int
    layout: Layout
    initialise: bool
    consistency: Consistency | None
    home: int | None


class Initialised(Message, frozen=True):
    table: int
    failed: bool = False


class Snapshot(Message, frozen=True):
    table: int


class Taken(Message, frozen=True):
    cut: int
    version: int
    total: int  # of the shards' versions, which tells it from every other state


class Release(Message, frozen=True):
    """The asker has finished with snapshots."""

    cut: int


class Released(Message, frozen=True):
    kept: bool  # that cut lasted until now


class Consult(Message, frozen=True):
    """To the controller. "done" reports the last order done, and "next" asks for another too."""

    plan: Plan
    wish: Literal["look", "done", "next"]
    number: int  # of the order that is wanted


class Told(Message, frozen=True):
    progress: reports.Progress
    order: Literal["train", "validate", "adjust"] | None = None
    epoch: int = 0
    batches: tuple[int, int] = (0, 0)
    event: int = 0  # that put the asker back into rounds, if it had left them


class Barrier(Message, frozen=True):
    """The answer names an event if the group is paced."""

    number: int


class Leave(Message, frozen=True):
    refused: bool = False  # it didn't fit the job, so it was not one of the expected workers
    failure: Name | None = None
    last: "Heartbeat | None" = None


# Notices, which are not answered by number


class Heartbeat(Message, frozen=True):
    metrics: Annotated[dict[Name, float], msgspec.Meta(max_length=limits.METRICS)] = {}
    effort: Effort = Effort()
    latencies: dict[Count, Annotated[int, msgspec.Meta(ge=0, le=2**32)]] = {}  # since the last


class Standing(Message, frozen=True):
    """A server's answer to a heartbeat. The lead's says how the session stands."""

    member: bool = True
    workers: int = 0
    gathered: bool = False
    waiting: str | None = None


class Terms(Message, frozen=True):
    """Goes ahead of a write that has more to say than a header holds."""

    table: int = 0
    sequence: int = 0
    absent: Annotated[frozenset[int], msgspec.Meta(max_length=limits.TENSORS)] = frozenset()
    weight: float | None = None  # of an average
    alphas: tuple[Fraction, Fraction] | None = None  # of an exchange: the worker's, the server's
    rules: tuple[RuleSpec, ...] = ()  # the table's kind, with this push's own hyperparameters
    groups: tuple[Count, ...] = ()  # which of those each tensor takes
    rank: Count = 0  # the lowest in a round has its way


class Refused(Message, frozen=True):
    """Goes ahead of the ACK of a write that had a block skipped."""

    table: int
    sequence: int
    refusal: Refusal


class HoldUp(msgspec.Struct, frozen=True):
    """A round that keeps some sessions waiting for others."""

    table: str
    round: int
    waiting: list[int]
    laggards: list[int]


class ShardState(msgspec.Struct, frozen=True):
    version: int
    rounds: float  # closed
    assigned: dict[int, int]  # by session, its last whole assignment; the latest is at the end
    torn: bool  # by an assignment that was cut short


class CutReport(msgspec.Struct, frozen=True):
    cut: int
    progress: int
    begun: dict[int, int]  # by session, its last write
    marked: bool
    state: ShardState | None  # at the mark, unless the shard is empty


class Following(Message, frozen=True):
    """A shard's heartbeat to the lead."""

    instance: int
    event: Count  # the last that it applied
    suspects: list[int] = []  # sessions that it hasn't heard from
    hold_ups: list[HoldUp] = []
    cut: CutReport | None = None


# The lead's decisions, which every shard applies in the same order


class Admitted(Message, frozen=True):
    session: int
    readonly: bool


class Ended(Message, frozen=True):
    session: int
    reason: str


class Declared(Message, frozen=True):
    id: int
    table: Table
    initialiser: int
    home: int | None = None  # the server that has all of it


class Ready(Message, frozen=True):
    table: int


class Dropped(Message, frozen=True):
    table: int


class Ruled(Message, frozen=True):
    table: int
    rules: Patterns


class Roster(Message, frozen=True):
    """Whom a group's rounds wait for."""

    group: str
    working: tuple[int, ...]
    short: bool  # and for workers that have yet to join


class Hold(Message, frozen=True):
    cut: int
    table: int


class Mark(Message, frozen=True):
    owed: dict[int, int]  # by session, the last write before the cut


class Uncut(Message, frozen=True):
    pass


class Stopped(Message, frozen=True):
    pass


Change = Configure | Default | Equip  # tried on every server, and then decided by the lead
Event = (
    Admitted | Ended | Roster | Declared | Ready | Dropped | Ruled | Change
    | Hold | Mark | Uncut | Stopped
)  # fmt: skip

encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(functools.reduce(operator.or_, Message.__subclasses__()))


def decode(payload: bytes | bytearray) -> Message:
    try:
        body: Message = _decoder.decode(payload)
    except (ValueError, RecursionError, errors.ApsError) as error:
        raise errors.ProtocolError(f"a message is malformed: {error}") from None
    return body
