"""Control messages: typed MessagePack, checked as it is decoded.

A request may be sent again after a reconnect, so answering one twice must do no harm.
"""

import functools
import operator
from typing import Annotated, Literal

import msgspec

from aps import errors, limits
from aps.consistency import Consistency
from aps.layout import Layout
from aps.rules import Hyper, RuleSpec

Name = Annotated[str, msgspec.Meta(max_length=limits.NAME_LENGTH)]
Count = Annotated[int, msgspec.Meta(ge=0)]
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


class Configure(Message, frozen=True):
    """With `trial`, any server checks and compiles it. Without, the lead makes it an event."""

    table: int
    pattern: Name
    hyper: dict[Name, Hyper]
    trial: bool = False


# Requests to the lead


class Join(Message, frozen=True):
    name: Name
    group: Name  # workers are counted, ranked and met within their group
    readonly: bool
    workers: Count
    rank: Count | None
    replaces: int = 0  # this client's last session


class Joined(Message, frozen=True):
    event: int
    rank: int | None
    workers: int
    barriers: int  # how many the group has passed


class Attach(Message, frozen=True):
    """Answered when the table is ready, or when it falls to the asker to initialise it."""

    table: Table


class Attached(Message, frozen=True):
    event: int
    table: int
    layout: Layout
    initialise: bool


class Initialised(Message, frozen=True):
    table: int


class Barrier(Message, frozen=True):
    number: int


class Leave(Message, frozen=True):
    pass


class Describe(Message, frozen=True):
    pass


class Member(msgspec.Struct, frozen=True):
    name: str
    group: str
    rank: int | None
    present: bool
    waiting: str | None
    metrics: dict[str, float]


class Description(Message, frozen=True):
    members: list[Member]
    tables: list[str]


# Notices, which are not answered by number


class Heartbeat(Message, frozen=True):
    metrics: Annotated[dict[Name, float], msgspec.Meta(max_length=limits.METRICS)] = {}


class Standing(Message, frozen=True):
    """A server's answer to a heartbeat. The lead's says how the session stands."""

    member: bool = True
    workers: int = 0
    waiting: str | None = None


class Terms(Message, frozen=True):
    """Goes ahead of a write that has more to say than a header holds."""

    table: int
    sequence: int
    absent: Annotated[frozenset[int], msgspec.Meta(max_length=limits.TENSORS)] = frozenset()


class Refused(Message, frozen=True):
    """Goes ahead of the ACK of a write that had a block skipped."""

    table: int
    sequence: int
    refusal: Refusal


class Following(Message, frozen=True):
    """A shard's heartbeat to the lead."""

    instance: int
    event: Count  # the last that it applied
    suspects: list[int] = []  # sessions that it hasn't heard from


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


class Ready(Message, frozen=True):
    table: int


class Dropped(Message, frozen=True):
    table: int


class Ruled(Message, frozen=True):
    table: int
    rules: Patterns


class Stopped(Message, frozen=True):
    pass


Event = Admitted | Ended | Declared | Ready | Dropped | Ruled | Configure | Stopped

encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(functools.reduce(operator.or_, Message.__subclasses__()))


def decode(payload: bytes | bytearray) -> Message:
    try:
        body: Message = _decoder.decode(payload)
    except (ValueError, RecursionError, errors.ApsError) as error:
        raise errors.ProtocolError(f"a message is malformed: {error}") from None
    return body
