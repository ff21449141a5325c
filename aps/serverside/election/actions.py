"""What the election's rules can decide. `Election._act` carries each out."""

from dataclasses import dataclass, field

from aps.discovery.records import Node, Record

REVIVED = (
    "the server of shard {shard} is dead, so this one has the only copy and takes over; "
    "any writes that the other took alone are lost"
)


@dataclass(frozen=True)
class Action:
    say: str = field(default="", kw_only=True)  # for the log


class Wait(Action):
    """Until something changes."""


class Defer(Action):
    """Wait, and count the time in `View.deferred`."""


class StandDown(Action):
    """Forget the shard, and become a spare."""


class Displace(Action):
    """Keep the shard, but leave its record to another for good."""


@dataclass(frozen=True)
class GiveUp(Action):
    """Delete the record of an unused shard, for a server with a better disk to claim."""

    betters: frozenset[Node]


@dataclass(frozen=True)
class WriteRecord(Action):
    backup: Node | None


class DropBackup(Action):
    """Strike it from the record if it may be there, and then go on alone."""


@dataclass(frozen=True)
class StartFeed(Action):
    spare: Node


@dataclass(frozen=True)
class Unlist(Action):
    """Strike this server from a record, as the backup that it isn't."""

    shard: int


@dataclass(frozen=True)
class Claim(Action):
    """Seek a shard as a new, empty instance of it."""

    shard: int
    epoch: int


@dataclass(frozen=True)
class Take(Action):
    """Become the shard's primary. With a `predecessor`, it goes on with the values that it has."""

    shard: int
    record: Record
    predecessor: Node | None = None


@dataclass(frozen=True)
class Seek(Action):
    """Swap the record in. The shard is taken once the record is seen to be there."""

    take: Take
