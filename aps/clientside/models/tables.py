"""How a model lies in a job's tables. With `table="params"`, they are:

params, params/1, …   the trained parameters. There is one table per dtype, and one more whenever
                      parameters are unfrozen.
params/frozen         the other parameters, as bytes. No step moves them, and they have no state.
params/buffers        the persistent buffers, as bytes.

Where nothing is trained, `params` holds everything as bytes, so that one snapshot covers it all.
The first worker decides, and the others look. Of two tables with one tensor, the later counts.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from aps.base.errors import EvictedError, StoppedError
from aps.clientside.binding import Work
from aps.clientside.models.model import Model, require_same_tensors
from aps.clientside.models.table import ModelTable
from aps.clientside.session import Session
from aps.clientside.snapshots import change_after
from aps.clientside.table_set import TableSet
from aps.protocol import messages as m
from aps.spec.rules import Optimizer, patterns


class ModelTables:
    """Finds or makes the tables that hold a model, and keeps them bound to its tensors.

    An adapter has one. From `open` on, each tensor is bound to just one table, the latest that
    holds it. The coroutines run on the client's loop, while the caller's thread waits for them.
    """

    def __init__(self, tables: TableSet, model: Model, check_finite: bool) -> None:
        self.check_finite = check_finite
        self.trained: list[ModelTable] = []
        self.covered: dict[str, None] = {}  # the tensors of those, in order
        self._set, self._member, self._model = tables, tables.member, model
        self._opened: dict[str, ModelTable] = {}  # by name, oldest first
        self._root = self._member.options.group
        self._rules: m.Patterns | None = None  # for the trained tables

    def __iter__(self) -> Iterator[ModelTable]:
        return iter(self._opened.values())

    @property
    def main(self) -> ModelTable:
        """The table whose version stands for the model's."""
        return self.trained[0] if self.trained else self._opened[self._root]

    @property
    def buffers(self) -> ModelTable | None:
        return self._opened.get(f"{self._root}/buffers")

    def refresh(self) -> None:
        """Follow tensors that have moved. Call it on the caller's thread, before any transfer."""
        self._member.running()
        if self._model.look_again():
            self._bind()

    def newer(self, version: int) -> Work[int | None]:
        """A snapshot of the main table past `version`, or None once the job has stopped."""
        newer = self.main.newer(version)

        async def newer_or_trained() -> int | None:
            """A worker that begins to train a published model makes another table for that."""
            with contextlib.suppress(EvictedError, StoppedError):
                while self._member.connected and not await self._changes_soon(version):
                    await self.extend()
                    if self.trained:
                        return await self.main.snapshot()()
            return await newer()

        return newer if self.trained else newer_or_trained

    async def open(
        self, session: Session, trained: Collection[str], rule: Optimizer | None
    ) -> None:
        """Take the job's model, or give it this one. `rule` is for the `trained` tensors."""
        self._opened, self.trained, self.covered = {}, [], {}
        options = self._member.options
        self._rules = patterns(rule, options.workers)
        if not await self._set.describe(session, self._root, patient=options.readonly):
            # Whoever initialises the root makes the rest first, so nobody finds half a model.
            root, *others = self._first_tables(trained)

            async def make_others() -> None:
                for table in others:
                    await self._open(session, table)

            await self._open(session, replace(root, aliases=self._model.aliases), make_others)
        await self.extend(trained, session)

    async def extend(self, trained: Collection[str] = (), session: Session | None = None) -> None:
        """Pull the tables that other workers have made, and make any that `trained` still needs."""
        session = session or self._member.live()
        await session.opened()
        await self._discover(session)
        for table in list(self._missing_tables(trained, await session.rounds_passed())):
            await self._open(session, table)

    async def _changes_soon(self, version: int) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await change_after(self.main.live(), version)
            return True
        return False

    async def _discover(self, session: Session) -> None:
        root, found = self._root, dict[str, m.Attached]()
        for name in self._unopened():
            if not (attached := await self._set.describe(session, name)):
                break
            found[name] = attached
        for name in f"{root}/frozen", f"{root}/buffers":
            if name not in self._opened and (attached := await self._set.describe(session, name)):
                found[name] = attached
        layouts = [table.layout for table in self] + [each.layout for each in found.values()]
        require_same_tensors(self._model, layouts, root)
        for name in sorted(found, key=lambda name: found[name].table):
            layout = found[name].layout
            rules = None if layout.viewed else self._rules
            await self._open(session, m.Declaration(name, layout, rules))

    def _first_tables(self, trained: Collection[str]) -> Iterator[m.Declaration]:
        model = self._model
        if not trained:
            yield m.Declaration(self._root, model.byte_layout(model.tensors), loose=True)
            return
        yield from self._missing_tables(trained, 0)
        if frozen := [n for n in model.tensors if n not in {*trained, *model.buffers}]:
            yield m.Declaration(f"{self._root}/frozen", model.byte_layout(frozen), loose=True)

    def _missing_tables(
        self, trained: Collection[str], first_round: int
    ) -> Iterator[m.Declaration]:
        model, by_dtype = self._model, dict[str, list[str]]()
        for name in model.tensors:
            if name in trained and name not in self.covered:
                by_dtype.setdefault(model.dtype(name), []).append(name)
        for names, name in zip(by_dtype.values(), self._unopened(), strict=False):
            yield m.Declaration(name, model.layout(names), self._rules, first_round=first_round)
        if trained and model.buffers and not self.buffers:
            name, layout = f"{self._root}/buffers", model.byte_layout(model.buffers)
            yield m.Declaration(name, layout, first_round=first_round, loose=True)

    def _unopened(self) -> Iterator[str]:
        numbered = (f"{self._root}/{number}" for number in itertools.count(1))
        return (
            name for name in itertools.chain([self._root], numbered) if name not in self._opened
        )

    async def _open(
        self, session: Session, declaration: m.Declaration, before_ready: Work[None] | None = None
    ) -> None:
        new = ModelTable(self._set, declaration, self._model, self.check_finite)
        await new.open(session, before_ready)
        tables = sorted([*self, new], key=lambda table: table.number)
        self._opened = {table.name: table for table in tables}
        self.trained = [table for table in tables if table.trained]
        self.covered = dict.fromkeys(name for table in self.trained for name in table.names)
        self._bind()

    def _bind(self) -> None:
        taken: set[str] = set()
        for table in reversed(self._opened.values()):
            table.bind(taken)
            taken.update(table.names)
