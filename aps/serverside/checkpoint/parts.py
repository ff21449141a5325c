"""Shard files that cross the network: from a lent server to the lead's folder, and from one
server's folder to another's that needs them for a restore.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import xxhash
from msgspec.structs import replace

from aps.base.errors import ApsError, CheckpointError, ProtocolError, UnavailableError
from aps.protocol import messages as m
from aps.serverside.checkpoint.folder import Folder
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.shardfile import CHUNK, FileWriter
from aps.serverside.contacts import Contacts


class LocalFile:
    def __init__(self, folder: Folder, path: Path) -> None:
        self.size = 0
        self._folder, self._writer = folder, FileWriter(path)
        self._finished: asyncio.Future[tuple[int, str]] | None = None

    @property
    def checksum(self) -> str:
        return self._writer.checksum

    async def write(self, chunks: Sequence[bytes]) -> None:
        self.size += sum(map(len, chunks))
        await self._folder.run(partial(self._writer.write, chunks))

    async def finish(self) -> tuple[int, str]:
        """Return its size and its checksum, once it is synced."""
        self._finished = self._finished or self._folder.run(self._writer.finish)
        return await self._finished

    def close(self) -> None:
        self._folder.run(self._writer.abandon)


class RemoteFile:
    """The same for a file in the lead's folder."""

    def __init__(self, contacts: Contacts, lead: m.ServerId, checkpoint: int, index: int) -> None:
        self._contacts, self._lead, self._name = contacts, lead, (checkpoint, index)
        self._hash, self._size = xxhash.xxh3_64(), 0

    async def write(self, chunks: Sequence[bytes]) -> None:
        joined = b"".join(chunks)
        self._hash.update(joined)
        for start in range(0, len(joined), CHUNK):
            await self._send(joined[start : start + CHUNK])

    async def finish(self) -> tuple[int, str]:
        await self._send(b"")
        return self._size, self._hash.hexdigest()

    def close(self) -> None:
        self._contacts.close()

    async def _send(self, part: bytes) -> None:
        try:
            await self._contacts.ask(self._lead, m.WritePart(*self._name, self._size, part), m.Done)
        except ApsError as error:
            raise CheckpointError(f"it can't write to the lead's folder: {error}") from None
        self._size += len(part)


async def write_part(file: LocalFile, part: m.WritePart) -> None:
    """A part may come twice, after a reconnect."""
    if part.offset > file.size:
        raise ProtocolError("a part of a checkpoint's file is missing")
    if part.offset == file.size and part.data:
        await file.write([part.data])
    elif not part.data:
        await file.finish()


async def read_part(folder: Folder | None, asked: m.ReadPart) -> m.ReadPart:
    """It has no bytes if this folder lacks them."""

    def read(path: Path) -> bytes:
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(asked.offset)
            return file.read(CHUNK)
        return b""

    if not folder:
        return asked
    path = folder.file(asked.checkpoint, asked.index, asked.files)
    return replace(asked, data=await folder.run(partial(read, path)))


async def gather(
    folder: Folder, found: Manifest, index: int, servers: Sequence[m.ServerId], contacts: Contacts
) -> None:
    """Copy that file into the folder, from the first of the servers whose own copy is intact.

    A failure to copy is no `CheckpointError`, or the job would go back to an earlier checkpoint.
    """
    expected, name = found.files[index], (found.number, index, len(found.files))
    for server in servers:
        with contextlib.closing(LocalFile(folder, folder.file(*name))) as file, _copying(folder):
            while (
                part := await contacts.ask(server, m.ReadPart(*name, file.size), m.ReadPart)
            ).data:
                await file.write([part.data])
            if (file.size, file.checksum) == (expected.size, expected.checksum):
                await file.finish()
                return


@contextlib.contextmanager
def _copying(folder: Folder) -> Iterator[None]:
    try:
        yield
    except ApsError:
        raise
    except OSError as error:
        text = f"it must copy a checkpoint's file into {folder.path}, and can't: {error.strerror}"
        raise UnavailableError(text) from None
