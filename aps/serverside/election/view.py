"""What the election's rules go by, and the questions that they may ask."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aps.discovery.placement import placement
from aps.discovery.records import LENT, Node, Record
from aps.protocol.messages import Welcome

ASK_SECONDS = 1.0
GLANCE_SECONDS = 0.25  # where workers are waiting, and silence changes nothing

T = TypeVar("T")


class Absence(enum.Enum):
    GONE = "its port refuses connections, or what answers there doesn't serve that shard"
    SILENT = "it may be frozen or cut off"


class Question(Generic[T]):
    """Something that takes I/O or time to find out."""


@dataclass(frozen=True)
class Greet(Question[Welcome | Absence]):
    """What does that server say of itself?"""

    node: Node
    seconds: float = ASK_SECONDS


@dataclass(frozen=True)
class BehindFolder(Question[bool]):
    """Has the run that `began` then saved a checkpoint since the last this server heard of?"""

    began: float


@dataclass(frozen=True)
class Undeposed(Question[bool]):
    """Is it certain that no backup of this primary's has taken over?"""


@dataclass(frozen=True)
class Trained(Question[bool]):
    """Does this primary hold anything that it didn't restore?"""


@dataclass(frozen=True)
class Relisted(Question[None]):
    """Bring the records up to date."""


class Unanswered(Exception):
    """The rules need this answer. They are then run again from the start, on a fresh view."""

    def __init__(self, question: Question[Any]) -> None:
        self.question = question


@dataclass(frozen=True, kw_only=True)
class View:
    """A job's keys in etcd at one moment, as one server sees them."""

    me: Node
    records: Mapping[int, Record]
    nodes: Sequence[Node]  # whose leases last
    known: Mapping[int, tuple[int, Record]]  # by instance: its shard, and the latest record seen
    forgotten: Collection[int]  # the instances of which etcd now knows less than that
    full: bool = False  # this server holds tables
    saves: bool = False  # it has a folder
    deferred: float = 0.0  # seconds for which its decisions have been to defer
    answers: Mapping[Question[Any], Any]

    def ask(self, question: Question[T]) -> T:
        if question not in self.answers:
            raise Unanswered(question)
        answer: T = self.answers[question]
        return answer

    def ask_primary(self, node: Node, instance: int, seconds: float) -> Welcome | Absence:
        """What the server says, if it is the primary of that instance of a shard."""
        answer = self.ask(Greet(node, seconds))
        other = isinstance(answer, Welcome) and (answer.standby or answer.instance != instance)
        return Absence.GONE if other else answer

    def holder(self, record: Record, seconds: float = ASK_SECONDS) -> Welcome | Absence:
        """The record's primary, if it is another server. It is GONE only if its backup is too."""
        answer: Welcome | Absence = Absence.GONE
        if record.primary != self.me:
            if _is_taking_over(self.ask(Greet(record.primary, seconds)), record):
                return Absence.SILENT
            answer = self.ask_primary(record.primary, record.instance, seconds)
        return Absence.SILENT if answer is Absence.GONE and self._has_heir(record) else answer

    def may_revive(self, instance: int) -> bool:
        """Its later holders are dead. Are this server's values now the best that there are?"""
        shard, latest = self.known[instance]
        current = shard in self.records and self.records[shard].instance == instance
        left_in_order = not (current or instance in self.forgotten)
        return not ((left_in_order and self.saves) or self.ask(BehindFolder(latest.began)))

    def listed_for(self) -> int | None:
        """The shard whose record names this server as its backup."""
        return next((s for s, record in self.records.items() if record.backup == self.me), None)

    def backups(self) -> dict[int, Node]:
        """None are chosen while a shard has no primary, since that needs a server more."""
        records = {s: r for s, r in self.records.items() if s < self.me.shards}
        ready = self.me.backups and len(records) == self.me.shards
        lent = {shard: record for shard, record in self.records.items() if shard >= LENT}
        return placement(records | lent, self.nodes) if ready else {}

    def betters(self, shard: int) -> frozenset[Node]:
        """Those with no shard of their own, and a later checkpoint of this one than ours."""
        primaries, ours = {r.primary for r in self.records.values()}, self.me.checkpoint_of(shard)
        return frozenset(n for n in self.nodes if n.checkpoint_of(shard) > ours) - primaries

    def _has_heir(self, record: Record) -> bool:
        """The record's backup is another live server, which hasn't gone on to other work."""
        if not record.backup or record.backup == self.me or record.backup not in self.nodes:
            return False
        answer = self.ask(Greet(record.backup))
        return not isinstance(answer, Welcome) or answer.instance == record.instance


def _is_taking_over(answer: Welcome | Absence, record: Record) -> bool:
    """A backup that has swapped its record in is a backup until it hears that it has."""
    backup = isinstance(answer, Welcome) and answer.standby and answer
    return bool(backup and backup.instance == record.instance and backup.epoch < record.epoch)
