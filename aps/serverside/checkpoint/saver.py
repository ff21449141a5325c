"""A server's part in saving a checkpoint. The loop copies blocks out, and a thread writes them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from aps.base import runtime
from aps.base.errors import CheckpointError
from aps.base.loops import patience
from aps.base.tasks import Tasks
from aps.control.saves import ABSENT_SECONDS
from aps.protocol import messages as m
from aps.serverside.checkpoint import shardfile
from aps.serverside.checkpoint.folder import Folder
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.parts import LocalFile, RemoteFile, write_part
from aps.serverside.contacts import Contacts
from aps.serverside.overflow import Overflows
from aps.serverside.replica import Replica
from aps.store.cut import ShardCut
from aps.store.image import describe
from aps.store.mark import Mark
from aps.store.rows import RowMark
from aps.transport.gate import Gate

log = logging.getLogger("aps")


class Saver:
    """It follows the lead's events: `Hold`, then `WriteFile`, then `Commit`, then `Saved`.

    An `Uncut` abandons whatever is under way, and leaves nothing that could pass for a checkpoint.
    `on_news` is called when there is something in `report` that the lead is waiting for.
    A lent server's file goes to the lead's folder, and so does that of any other that came late
    with no folder.
    """

    def __init__(
        self,
        replica: Replica,
        cut: ShardCut,
        folder: Folder | None,
        gate: Gate,
        overflows: Overflows,
        tasks: Tasks,
        on_news: Callable[[], None],
        contacts: Callable[[], Contacts],
    ) -> None:
        self._store, self._standing, self._cut = replica.store, replica.standing, cut
        self.report: m.SaveReport | None = None
        self.wish: m.Wish | None = None  # for a final checkpoint
        self.sealed = self._closed = False
        self._failure: str | None = None  # of the last wish
        self._folder, self._gate, self._on_news = folder, gate, on_news
        self._overflows, self._tasks, self._contacts = overflows, tasks, contacts
        self._remote = self._standing.kind == "lent" or (
            self._standing.kind == "added" and not folder
        )
        self._guests: dict[int, LocalFile] = {}  # by index, other servers' files that are coming
        self._task: asyncio.Task[None] | None = None
        self._uncommitted: list[Path] = []

    async def seal(self, lead_silence: Callable[[], float]) -> None:
        """Until the job has a checkpoint after which it takes no write, short of a failover."""
        self.wish = self.wish or m.Wish(runtime.current().random_id())
        self._failure = None
        self._on_news()
        while self.wish and not self.sealed:
            if self._closed or lead_silence() > ABSENT_SECONDS:
                cause = "this server has lost its shard" if self._closed else "the lead is silent"
                self.wish, self._failure = None, f"no checkpoint was saved, since {cause}"
            await asyncio.sleep(0.01)
        self.wish = None
        if self._failure:
            raise CheckpointError(self._failure)

    async def check_folder(self) -> None:
        """A backup that takes over may have been given another folder by mistake."""
        with contextlib.suppress(CheckpointError):  # the next save will say
            folder, latest = self._folder, self._standing.saving.checkpoint
            if folder and not self._remote and await folder.run(folder.highest) < latest:
                log.warning(
                    "%s lacks the job's checkpoint %d, so this shard's next files will lie apart "
                    "from its earlier ones; a backup should share its primary's --checkpoint-dir",
                    folder.path,
                    latest,
                )

    def apply(self, event: m.Event) -> None:
        store, founding = self._store, self._standing.founding
        match event:
            case m.Hold() if event.checkpoint:
                self.report, self._hold = m.SaveReport(event.checkpoint), event
                # Every shard has applied the same events, so these are the same on all.
                self._tables = list(map(describe, self._cut.marks))
                self._defaults = dict(store.defaults)
            case m.WriteFile() if self.report:
                self._start(partial(self._write, founding.label), self.report)
            case m.Commit() if self.report:
                self._uncommitted = []  # another server's manifest may name it from now on
                self._start(partial(self._commit, founding.identity, event), self.report)
            case m.Uncut() if event.checkpoint:
                self.sealed = False
                self._abandon()
            case m.Saved():
                self._note(event)

    async def take_part(self, part: m.WritePart) -> m.Done:
        folder, servers = self._folder, self._store.placement.servers
        if not (
            folder
            and self.report
            and self.report.number == part.checkpoint
            and part.index < servers
        ):
            raise CheckpointError(f"checkpoint {part.checkpoint} has been given up")
        if part.index not in self._guests:
            self._uncommitted.append(path := folder.file(part.checkpoint, part.index, servers))
            self._guests[part.index] = LocalFile(folder, path)
        try:
            await write_part(self._guests[part.index], part)
        except OSError as error:
            raise CheckpointError(f"can't write to {folder.path}: {error.strerror}") from None
        return m.Done()

    def close(self) -> None:
        self._closed = True
        if self.report and self.report.file:
            self._uncommitted = []  # the lead may have written a manifest that names it
        self._abandon()

    def _abandon(self) -> None:
        if self._task:
            self._task.cancel()
        for file in self._guests.values():
            file.close()
        for path in self._uncommitted:
            assert self._folder
            self._folder.run(partial(self._folder.discard, path))
        self.report, self._task, self._uncommitted, self._guests = None, None, [], {}

    def _note(self, saved: m.Saved) -> None:
        self.sealed |= saved.final
        if self.wish and self.wish.id in saved.wishes:
            self.wish, self._failure = None, saved.error

    def _start(
        self, work: Callable[[m.SaveReport], Coroutine[Any, Any, None]], report: m.SaveReport
    ) -> None:
        async def run() -> None:
            try:
                if not (self._folder or self._remote):
                    raise CheckpointError("it has no folder; give every server --checkpoint-dir")
                await self._confirm()
                await work(report)
            except OSError as error:
                where = self._folder and self._folder.path
                report.error = f"shard {index} can't write to {where}: {error.strerror}"
            except (CheckpointError, MemoryError) as error:
                report.error = f"shard {index}: {error or 'out of memory'}"
            except Exception as error:  # a bug, and the lead must not be left waiting
                report.error = f"shard {index}: {error!r}"
                raise
            finally:
                self._on_news()

        index = self._store.index
        self._task = self._tasks.start(run())

    async def _confirm(self) -> None:
        """A primary that has been deposed must not write over its successor's checkpoints."""
        try:
            async with patience(ABSENT_SECONDS):
                await self._gate.passed()
        except TimeoutError:
            raise CheckpointError("it can reach neither its backup nor etcd") from None

    async def _open(self, label: str, number: int) -> LocalFile | RemoteFile:
        folder, index, lead = self._folder, self._store.index, self._standing.job[0]
        if self._remote or not folder:
            return RemoteFile(self._contacts(), lead, number, index)
        await folder.run(partial(folder.claim, label))
        if await folder.run(folder.highest) >= number:  # another has saved here since
            await folder.step_aside(lead.instance)
        self._uncommitted.append(path := folder.file(number, index, self._store.placement.servers))
        return LocalFile(folder, path)

    async def _write(self, label: str, report: m.SaveReport) -> None:
        batch, size = list[bytes](), 0
        with contextlib.closing(await self._open(label, report.number)) as file:
            async for chunk in self._chunks(report):
                batch.append(chunk)
                if (size := size + len(chunk)) >= shardfile.CHUNK:
                    await file.write(batch)
                    batch, size, report.progress = [], 0, report.progress + 1
            await file.write(batch)
            report.file = m.ShardFile(self._store.index, *await file.finish())

    async def _chunks(self, report: m.SaveReport) -> AsyncIterator[bytes]:
        marks = enumerate(self._cut.marks.items())
        marked = [(n, table, mark) for n, (table, mark) in marks if mark and table.shard.blocks]
        contents: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        for place, table, mark in marked:
            name, steps = _steps(mark)
            kind = table.shard.layout.master, (table.shard.part.size,)
            contents[f"{place}/{name}"] = steps.dtype, steps.shape
            contents |= {f"{place}/{number}": kind for number in mark.arrays}
        yield shardfile.header(contents)
        for _, table, mark in marked:
            yield _steps(mark)[1].tobytes()
            for number in mark.arrays:
                for block in range(len(table.shard.blocks)):
                    chunk = await _take(mark, number, block)
                    values = np.frombuffer(chunk, table.shard.layout.master)
                    if table.id not in report.flaws and not self._overflows.check(
                        table, number, block, values
                    ):
                        flaw: m.Flaw = "state overflowed" if number else "overflowed"
                        report.flaws = report.flaws | {table.id: flaw}
                    yield chunk

    async def _commit(self, job: int, commit: m.Commit, report: m.SaveReport) -> None:
        if (folder := self._folder) and not self._remote:
            await folder.run(
                partial(folder.commit, self._manifest(job, folder, commit), self._store.index)
            )
        report.committed = True

    def _manifest(self, job: int, folder: Folder, commit: m.Commit) -> Manifest:
        numbered = zip(self._hold.tables, self._tables, strict=True)
        tables = [
            replace(
                table,
                version=commit.versions[number],
                flaws=commit.flaws.get(number, ()),
                steps=commit.steps.get(number),
            )
            for number, table in numbered
        ]
        contents = (
            tables,
            self._defaults,
            self._hold.plans,
            commit.files,
            self._store.placement.buckets,
        )
        return Manifest(job, folder.job, commit.checkpoint, runtime.current().time(), *contents)


def _steps(mark: Mark) -> tuple[str, NDArray[Any]]:
    if isinstance(mark, RowMark):
        return "counts", mark.counts
    return "steps", np.array(mark.steps, np.int64)


def _take(mark: Mark, number: int, block: int) -> "asyncio.Future[bytes]":
    taken = asyncio.get_running_loop().create_future()
    mark.fetch(number, block, lambda v: None if taken.done() else taken.set_result(v.tobytes()))
    mark.release(number, block)
    return taken
