"""What a job keeps in etcd, as JSON under /aps/JOB/.

servers/ID   a `Node`, for as long as its lease lasts
shards/N     a `Record`, which changes only by compare-and-swap
history/N    the last record of each of the shard's latest instances, which outlasts the record
ended        an `Ending`, written when the job is stopped, for backups and spares to go too
"""

from typing import Annotated

from msgspec import Meta, Struct

from aps.base import limits
from aps.base.address import parse_one

LENT = limits.SERVERS


class Node(Struct, frozen=True):
    """One server process."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]{1,16}$")]
    address: str
    shards: int  # that it was told the job has
    backups: int
    holds: tuple[int, ...] = ()  # the shards that it could restore, when it started
    saved: int = 0  # from this checkpoint
    lent: bool = False  # it takes a further shard, numbered from `LENT`, and is nobody's backup

    def __post_init__(self) -> None:
        parse_one(self.address)

    def checkpoint_of(self, shard: int) -> int:
        return self.saved if shard in self.holds else 0

    @property
    def number(self) -> int:
        return int(self.id, 16)

    @property
    def host(self) -> str:
        return parse_one(self.address).host


class Record(Struct, frozen=True):
    epoch: int  # grows with each new primary
    primary: Node
    backup: Node | None = None  # only one that has all that the primary has acknowledged
    instance: int = 0  # of the shard's values. A backup keeps it, and an empty server doesn't.
    serial: int = 0  # grows with each record that a holder of that instance writes
    began: float = 0.0  # when that instance did, by its first server's clock

    @property
    def holders(self) -> tuple[Node, ...]:
        return (self.primary, self.backup) if self.backup else (self.primary,)

    def succeeded_by(self, node: Node) -> "Record":
        return Record(self.epoch + 1, node, None, self.instance, self.serial + 1, self.began)


class Ending(Struct, frozen=True):
    """It names its servers, so that it means nothing to a later run."""

    servers: list[str] = []
    force: bool = False
