"""A folder of checkpoints, which a job's servers may share. Its calls block: `run` them."""

import asyncio
import contextlib
import fcntl
import logging
import math
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from msgspec.structs import replace

from aps.base import runtime
from aps.base.errors import CheckpointError
from aps.protocol import messages as m
from aps.serverside.checkpoint import manifest, shardfile
from aps.serverside.checkpoint.manifest import FormatError, Manifest

log = logging.getLogger("aps")

KEPT = 3
NAME = re.compile(r"checkpoint-([0-9]{6,18})")

T = TypeVar("T")


class Folder:
    """A job's checkpoints on one disk, each in a subfolder with a manifest and the shards' files.

    A server opens one when it starts, and its `Saver` and `Restorer` use it, as does `aps export`.
    A checkpoint counts only once it has its manifest, which is written last and deleted first.
    `run` does one call at a time, in order, on the folder's own thread.
    """

    def __init__(self, path: Path, job: str | None = None) -> None:
        self.path, self.job = path.expanduser().absolute(), job
        self.verified: set[tuple[Path, m.ShardFile, int]] = set()  # with when it was modified
        self._disk = runtime.current().worker_thread("aps-disk")
        self._lock: IO[str] | None = None
        self._opened = False

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._disk.submit(work))

    def close(self) -> None:
        self._disk.shutdown()
        if self._lock:
            self._lock.close()

    def open(self) -> Manifest | None:
        """The newest checkpoint whose files here are intact. Raises if there are only others."""
        if (self.path / "manifest.json").exists():
            raise CheckpointError(
                f"{self.path} is one checkpoint; to resume from it, copy it into an empty folder "
                "under its name checkpoint-NUMBER, and give that folder as --checkpoint-dir"
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            text = f"can't make the folder {self.path}: {error.strerror}"
            raise CheckpointError(f"{text}; choose another --checkpoint-dir") from None
        self._opened = True
        if not os.access(self.path, os.W_OK):
            log.warning("%s is read-only, so no checkpoint can be saved there", self.path)
        found = self.newest(whole=False)
        for number in set(self._numbers()) - set(self._complete()):
            if not found or number > found.number:
                log.warning("%s is missing, as if saving had been cut off", self._manifest(number))
        if found and None not in (found.name, self.job) and found.name != self.job:
            raise CheckpointError(
                f"{self.path} belongs to the job {found.name!r}; "
                f"give {self.job!r} a --checkpoint-dir of its own"
            )
        return found

    def newest(self, *, whole: bool, before: float = math.inf) -> Manifest | None:
        """With `whole`, it must have every shard's file."""
        faults = []
        for number in (number for number in self._complete() if number < before):
            try:
                found = self.read(number)[1]
                for file in found.files if whole else self.present(found) or found.files:
                    self.verify(found, file)
            except FormatError:
                raise
            except CheckpointError as error:
                faults.append(str(error))
            else:
                for fault in faults:
                    log.warning("going back to checkpoint %d, since %s", number, fault)
                return found
        if faults:
            gather = "copy every server's files into this folder, if each has its own"
            raise CheckpointError(
                f"no checkpoint in {self.path} is intact: {'; '.join(faults)}. Put back a good "
                f"copy, or {gather if whole else 'move the folder away to start afresh'}"
            )
        return None

    def shelf(self) -> m.Shelf:
        shelf = m.Shelf({}, max(self._numbers(), default=0), {}, {})
        for number in self._complete():
            try:
                found = self.read(number)[1]
                shelf.checkpoints[number], shelf.groups[number] = found.job, found.groups
            except FormatError:
                raise
            except CheckpointError as error:
                shelf.damage[number] = str(error)
        return shelf

    def read(self, number: int) -> tuple[bytes, Manifest]:
        path = self._manifest(number)
        try:
            found = manifest.decode(text := path.read_bytes(), path)
        except OSError as error:
            raise CheckpointError(f"can't read {path}: {error.strerror}") from None
        if found.number != number:
            raise CheckpointError(f"{path} is of checkpoint {found.number}")
        return text, found

    def file(self, number: int, index: int, servers: int) -> Path:
        return self._manifest(number).with_name(f"shard-{index}-of-{servers}.safetensors")

    def present(self, found: Manifest) -> list[m.ShardFile]:
        return [
            f for f in found.files if self.file(found.number, f.index, len(found.files)).exists()
        ]

    def verify(self, found: Manifest, file: m.ShardFile) -> Path:
        path = self.file(found.number, file.index, len(found.files))
        try:
            if (key := (path, file, path.stat().st_mtime_ns)) not in self.verified:
                shardfile.verify(path, file)
                self.verified.add(key)
        except OSError as error:
            raise CheckpointError(f"can't read {path}: {error.strerror}") from None
        return path

    def claim(self, label: str) -> None:
        """Raise if another job is running in this folder. Each of a job's servers shares a lock."""
        if self._lock:
            self._lock.close()
        if not self.path.exists():
            log.warning("%s has been deleted with its checkpoints, so it is made again", self.path)
            with contextlib.suppress(OSError):  # the save will say why
                self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # read-only, or a file system without locks
            self._lock = lock = (self.path / ".lock").open("a+", errors="replace")
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock.truncate(0)
                print(label, end="", file=lock, flush=True)
            fcntl.flock(lock, fcntl.LOCK_SH)
            lock.seek(0)
            if (holder := lock.read()) not in ("", label):
                lock.close()
                raise CheckpointError(
                    f"{self.path} is in use by another job, that of {holder}; "
                    "give each job a --checkpoint-dir of its own"
                )

    def highest(self) -> int:
        """The number of the latest complete checkpoint, or 0."""
        return max(self._complete(), default=0)

    def step_aside(self, job: int) -> "asyncio.Future[None]":
        """The job has gone on without this server, which must not save its values over that."""

        def move() -> None:
            self.path = self.path / f"displaced-{job:016x}"
            log.warning(
                "another server has this one's place, so its checkpoints go to %s", self.path
            )
            with contextlib.suppress(OSError):  # the save will say why
                self.path.mkdir(parents=True, exist_ok=True)

        return self.run(move)

    def commit(self, complete: Manifest, index: int) -> None:
        self.file(complete.number, index, len(complete.files)).stat()  # raises if it was deleted
        writer = shardfile.FileWriter(self._manifest(complete.number))
        try:
            writer.write([manifest.encode(complete)])
            writer.finish()
        finally:
            writer.abandon()
        kept = self._worth_keeping()
        for number in self._numbers():
            if number < complete.number and number not in kept:
                with contextlib.suppress(OSError):  # the manifest first, so that it is then absent
                    self._manifest(number).unlink(missing_ok=True)
                    shutil.rmtree(self._manifest(number).parent, ignore_errors=True)

    def discard(self, file: Path) -> None:
        with contextlib.suppress(OSError):
            file.unlink(missing_ok=True)
            file.parent.rmdir()

    def _worth_keeping(self) -> list[int]:
        """The last few that differ, and the last sound one of each model, however old it is.

        So neither a run that trains nothing nor one that has overflowed pushes the good ones out.
        """
        kept, contents, merits = [], list[Manifest](), set[tuple[str, str]]()
        for number in self._complete():
            enough = len(contents) >= KEPT
            try:
                found = replace(self.read(number)[1], number=0, time=0.0)
            except CheckpointError:
                kept += [] if enough else [number]
                continue
            current = (contents or [found])[0].groups
            new = {merit for merit in found.merits - merits if merit[0] in current}
            if new or not (enough or found in contents):
                kept.append(number)
                contents.append(found)
                merits |= new
        return kept

    def _manifest(self, number: int) -> Path:
        return self.path / f"checkpoint-{number:06d}" / "manifest.json"

    def _numbers(self) -> list[int]:
        try:
            names = [entry.name for entry in self.path.iterdir()]
        except OSError as error:
            if self._opened and isinstance(error, FileNotFoundError):
                return []  # it has been deleted under a running server
            raise CheckpointError(f"can't read the folder {self.path}: {error.strerror}") from None
        return sorted(
            (int(match[1]) for match in map(NAME.fullmatch, names) if match), reverse=True
        )

    def _complete(self) -> list[int]:
        return [number for number in self._numbers() if self._manifest(number).exists()]
