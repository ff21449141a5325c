"""What a checkpoint holds, apart from its arrays. It is written last, and so marks it complete."""

from typing import Annotated

import msgspec
import xxhash
from msgspec import Struct

from aps.errors import ApsError, CheckpointError
from aps.protocol import messages as m
from aps.shards import Shard
from aps.store.image import Description

FORMAT = 2  # 1 had no tables of rows, and is otherwise the same


class FormatError(CheckpointError):
    """It is not damaged, so no older checkpoint may be taken in its place."""


class Manifest(Struct, frozen=True):
    job: int  # its identity
    name: str | None  # in etcd
    number: int
    time: Annotated[float, msgspec.Meta(ge=0, le=2**36)]
    tables: list[Description]
    defaults: dict[str, m.Patterns]
    plans: tuple[m.PlanState, ...]
    files: tuple[m.ShardFile, ...]

    def __post_init__(self) -> None:
        servers, names = len(self.files), {each.table.name for each in self.tables}
        if not servers or [file.index for file in self.files] != list(range(servers)):
            raise ValueError("its files are not one per shard")
        if len(names) < len(self.tables) or any((t.home or 0) >= servers for t in self.tables):
            raise ValueError("its tables don't fit together")

    @property
    def flaw(self) -> str | None:
        """What is wrong with its values, though its files are intact."""
        return next(filter(None, map(flaw_of, self.tables)), None)

    def gives_way_to(self, sound: "Manifest") -> bool:
        """Is an earlier, sound checkpoint better? Not if going back would lose sound training."""
        spoilt = {t.table.group for t in self.tables if t.overflowed or (t.torn and not t.rules)}
        earlier = {table.table.name: table for table in sound.tables}
        return bool(spoilt) and all(
            table.table.group in spoilt or table == earlier.get(table.table.name)
            for table in self.tables
        )

    def parts(self, table: Description) -> list[Shard]:
        """What each file has of it."""
        return table.table.layout.shards(len(self.files), table.home)


def flaw_of(table: Description) -> str | None:
    if table.overflowed:
        return f"table {table.table.name!r} had overflowed, and holds NaN or infinity"
    if table.torn:
        return f"table {table.table.name!r} has only part of a send_param, which was cut short"
    return None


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
