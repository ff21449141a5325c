"""What a checkpoint holds, apart from its arrays. It is written last, and so marks it complete."""

from functools import cached_property
from typing import Annotated

import msgspec
import xxhash
from msgspec import Struct

from aps.base.errors import ApsError, CheckpointError
from aps.protocol import messages as m
from aps.shards import Shard
from aps.spec.placement import Placement
from aps.store.image import Description

FORMAT = (
    3  # 2 had no buckets, which means that its servers took them in turn. 1 had no rows either.
)
UNFIT = {
    "overflowed": "had overflowed, and holds NaN or infinity",
    "torn": "has only part of a send_param, which was cut short",
}


class FormatError(CheckpointError):
    """It is not damaged, so no older checkpoint may be taken in its place."""


class Manifest(Struct, frozen=True, dict=True):
    job: int  # its identity
    name: str | None  # in etcd
    number: int
    time: Annotated[float, msgspec.Meta(ge=0, le=2**36)]
    tables: list[Description]
    defaults: dict[str, m.Patterns]
    plans: tuple[m.PlanState, ...]
    files: tuple[m.ShardFile, ...]
    buckets: tuple[int, ...] = ()  # each one's file

    def __post_init__(self) -> None:
        servers, names = len(self.files), {each.table.name for each in self.tables}
        if not servers or [file.index for file in self.files] != list(range(servers)):
            raise ValueError("its files are not one per shard")
        buckets = self.placement.owners.size
        if len(names) < len(self.tables) or any((t.home or 0) >= buckets for t in self.tables):
            raise ValueError("its tables don't fit together")

    @cached_property
    def placement(self) -> Placement:
        return Placement(len(self.files), self.buckets)

    @property
    def groups(self) -> dict[str, str]:
        """Each model or store, with what makes its values unfit to use, or else ""."""
        groups = {table.table.group: "" for table in self.tables}
        for table in self.tables:
            for flaw in filter(UNFIT.__contains__, table.flaws):
                groups[table.table.group] = f"table {table.table.name!r} {UNFIT[flaw]}"
        return groups

    @property
    def merits(self) -> set[tuple[str, str]]:
        """What makes it worth keeping, however old: the groups that are fit, or even flawless."""
        marred = {table.table.group for table in self.tables if table.flaws}
        fit = [group for group, flaw in self.groups.items() if not flaw]
        return {(g, "fit") for g in fit} | {(g, "flawless") for g in fit if g not in marred}

    def parts(self, table: Description) -> list[Shard]:
        """What each file has of it."""
        return table.table.layout.shards(self.placement, table.home)


class _Version(Struct):
    format: int


class _Envelope(_Version):
    checksum: str
    checkpoint: msgspec.Raw


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Envelope(FORMAT, xxhash.xxh3_64_hexdigest(body), msgspec.Raw(body)))


def decode(text: bytes, where: object) -> Manifest:
    try:
        if (version := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise FormatError(
                f"{where} has format {version}, and this aps reads up to {FORMAT}; upgrade aps"
            )
        envelope = msgspec.json.decode(text, type=_Envelope)
        if version < 1 or xxhash.xxh3_64_hexdigest(envelope.checkpoint) != envelope.checksum:
            raise ValueError("its checksum is wrong")
        found = msgspec.json.decode(envelope.checkpoint, type=Manifest)
        msgspec.msgpack.encode(found)  # JSON has integers that no message could carry
        return found
    except FormatError:
        raise
    except (ValueError, OverflowError, RecursionError, ApsError) as error:
        raise CheckpointError(f"{where} is damaged: {error}") from None
