"""How a model lies in a job's tables. With `table="params"`, they are:

params, params/1, …   the trained parameters. There is one table for each dtype of each optimizer,
                      and one more whenever parameters are unfrozen.
params/frozen         the other parameters, as bytes. No step moves them, and they have no state.
params/buffers        the persistent buffers, as bytes.
params/statistics     under `Averaging`, the buffers that are averaged.

Where nothing is trained, `params` holds everything as bytes, so that one snapshot covers it all.
The first worker decides, and the others look. Of two tables with one tensor, the later counts.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from aps.base.errors import EvictedError, StoppedError
from aps.base.loops import patience
from aps.clientside.binding import Work
from aps.clientside.models.model import Model, require_same_tensors
from aps.clientside.models.table import ModelTable
from aps.clientside.session import Session
from aps.clientside.snapshots import change_after
from aps.clientside.table_set import TableSet
from aps.protocol import messages as m
from aps.spec.rules import Optimizer, patterns

log = logging.getLogger("aps")

Origin = m.Origin
Trained = Mapping[str, int]  # the tensors that steps change, each with the number of its rule


class ModelTables:
    """Finds or makes the tables that hold a model, and keeps them bound to its tensors.

    An adapter has one. From `open` on, each tensor is bound to just one table, the latest that
    holds it. The coroutines run on the client's loop, while the caller's thread waits for them.
    """

    def __init__(
        self, tables: TableSet, model: Model, check_finite: bool, *, averaging: bool = False
    ) -> None:
        self.model, self.member, self.check_finite = model, tables.member, check_finite
        self.trained: list[ModelTable] = []
        self.covered: dict[str, None] = {}  # the tensors of those, in order
        self._set, self._averaging = tables, averaging
        self._opened: dict[str, ModelTable] = {}  # by name, oldest first
        self._root = self.member.options.group
        self._rules: Sequence[m.Patterns | None] = ()  # for the trained tables

    def __iter__(self) -> Iterator[ModelTable]:
        return iter(self._opened.values())

    @property
    def main(self) -> ModelTable:
        """The table whose version stands for the model's."""
        return self.trained[0] if self.trained else self._opened[self._root]

    @property
    def buffers(self) -> list[ModelTable]:
        names = f"{self._root}/buffers", f"{self._root}/statistics"
        return [self._opened[name] for name in names if name in self._opened]

    def holding(self, names: Collection[str] | None) -> list[ModelTable]:
        """The trained tables that hold any of these tensors, or all of them for None."""
        return [t for t in self.trained if names is None or any(name in names for name in t.names)]

    def refresh(self) -> None:
        """Follow tensors that have moved. Call it on the caller's thread, before any transfer."""
        self.member.running()
        if self.model.look_again():
            self._bind()

    def newer(self, version: int) -> Work[int | None]:
        """A snapshot of the main table past `version`, or None once the job has stopped."""
        newer = self.main.newer(version)

        async def newer_or_trained() -> int | None:
            """A worker that begins to train a published model makes another table for that."""
            with contextlib.suppress(EvictedError, StoppedError):
                while self.member.connected and not await self._changes_soon(version):
                    await self.extend()
                    if self.trained:
                        return await self.main.snapshot()()
            return await newer()

        return newer if self.trained else newer_or_trained

    async def open(
        self,
        session: Session,
        trained: Trained,
        rules: Sequence[Optimizer | None],
        origin: Origin,
    ) -> None:
        """Take the job's model, or give it this one."""
        self._opened, self.trained, self.covered = {}, [], {}
        options = self.member.options
        self._rules = [patterns(rule, options.workers) for rule in rules]
        found = await self._set.describe(session, self._root, patient=options.readonly)
        if not found and options.rank and options.workers > 1:
            found = await self._wait_for_rank_0(session)
            origin = replace(origin, without_rank_0=True)
        if not found:
            # Whoever initialises the root makes the rest first, so nobody finds half a model.
            root, *others = self._first_tables(trained)

            async def make_others() -> None:
                for table in others:
                    await self._open(session, table)

            root = replace(root, aliases=self.model.aliases, origin=origin)
            await self._open(session, root, make_others)
        await self.extend(trained, session)

    async def extend(self, trained: Trained | None = None, session: Session | None = None) -> None:
        """Pull the tables that other workers have made, and make any that `trained` still needs."""
        session, trained = session or self.member.live(), trained or {}
        await session.opened()
        await self._discover(session, trained)
        for table in list(self._missing_tables(trained, await session.rounds_passed())):
            await self._open(session, table)

    async def _wait_for_rank_0(self, session: Session) -> m.Attached | None:
        """Many scripts load their weights on that rank alone, so it is the last to come."""
        options = self.member.options
        with contextlib.suppress(TimeoutError):
            async with patience(options.timeout):
                return await self._set.describe(session, self._root, patient=True)
        log.warning(
            "rank 0 has not made table %r in %g s, so another rank's weights begin the job; "
            "if only rank 0 loads the weights, give attach() a longer timeout=",
            *(self._root, options.timeout),
        )
        return None

    async def _changes_soon(self, version: int) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await change_after(self.main.live(), version)
            return True
        return False

    async def _discover(self, session: Session, trained: Trained) -> None:
        root, found = self._root, dict[str, m.Attached]()
        for name in self._unopened():
            if not (attached := await self._set.describe(session, name)):
                break
            found[name] = attached
        untrained = f"{root}/frozen", f"{root}/buffers", f"{root}/statistics"
        for name in untrained:
            if name not in self._opened and (attached := await self._set.describe(session, name)):
                found[name] = attached
        layouts = [table.layout for table in self] + [each.layout for each in found.values()]
        require_same_tensors(self.model, layouts, root)
        for name in sorted(found, key=lambda name: found[name].table):
            layout = found[name].layout
            loose = bool(layout.viewed) or name in untrained
            rules = None if loose else self._rules_of(layout.names, trained)
            await self._open(session, m.Declaration(name, layout, rules, loose=loose))

    def _rules_of(self, names: Sequence[str], trained: Trained) -> m.Patterns | None:
        if len(self._rules) == 1:
            return self._rules[0]
        return next((self._rules[trained[name]] for name in names if name in trained), None)

    def _first_tables(self, trained: Trained) -> Iterator[m.Declaration]:
        model = self.model
        if not trained:
            yield m.Declaration(self._root, model.byte_layout(model.tensors), loose=True)
            return
        yield from self._missing_tables(trained, 0)
        placed = {*trained, *model.buffers}
        if frozen := [name for name in model.tensors if name not in placed]:
            yield m.Declaration(f"{self._root}/frozen", model.byte_layout(frozen), loose=True)

    def _missing_tables(self, trained: Trained, first_round: int) -> Iterator[m.Declaration]:
        model, kinds = self.model, dict[tuple[int, str], list[str]]()
        uncovered = [name for name in model.tensors if name in trained and name not in self.covered]
        for name in sorted(uncovered, key=trained.__getitem__):
            kinds.setdefault((trained[name], model.dtype(name)), []).append(name)
        for names, name in zip(kinds.values(), self._unopened(), strict=False):
            rules = self._rules_of(names, trained)
            yield m.Declaration(name, model.layout(names), rules, first_round=first_round)
        averaged = list(model.statistics) if self._averaging else []
        chosen = [name for name in model.buffers if name not in averaged]
        for kind, names in ("buffers", chosen), ("statistics", averaged):
            if trained and names and (table := f"{self._root}/{kind}") not in self._opened:
                layout = model.layout(names) if names is averaged else model.byte_layout(names)
                yield m.Declaration(table, layout, first_round=first_round, loose=True)

    def _unopened(self) -> Iterator[str]:
        numbered = (f"{self._root}/{number}" for number in itertools.count(1))
        return (
            name for name in itertools.chain([self._root], numbered) if name not in self._opened
        )

    async def _open(
        self, session: Session, declaration: m.Declaration, before_ready: Work[None] | None = None
    ) -> None:
        new = ModelTable(self._set, declaration, self.model, self.check_finite)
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
