"""A server's tables and the sessions that may use them, as the lead's events leave them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from aps.base.errors import LimitError, MismatchError, ProtocolError
from aps.kernels.base import Backend
from aps.kernels.source import Variant
from aps.protocol import messages as m
from aps.shards import Shard
from aps.spec.layout import INTEGERS, Layout
from aps.spec.placement import Placement
from aps.spec.rules import Rule
from aps.store import accumulator, elastic, rows
from aps.store.cursor import Cursor
from aps.store.dense import DenseShard, state_places
from aps.store.fence import SHUT
from aps.store.round_index import RoundIndex
from aps.store.row_table import RowTable
from aps.store.rulebook import Rulebook, configured, require_same_kinds
from aps.store.table import Table

if TYPE_CHECKING:
    from aps.store.staging import Staging


@dataclass
class Needs:
    """What a change would take. Compiling it first means that making it never stalls the loop."""

    memory: int = 0
    dtypes: set[str] = field(default_factory=set)
    variants: set[Variant] = field(default_factory=set)

    def add(self, layout: Layout, rules: Iterable[Rule], memory: int) -> None:
        self.memory += memory
        self.dtypes.add(layout.dtype)
        self.variants |= {Variant.of(r, layout.master, by_row=layout.by_row) for r in set(rules)}
        if layout.by_row:
            self.variants.add(rows.assigning(layout))

    def change_rules(self, shard: DenseShard, rules: Sequence[Rule]) -> None:
        places = set(state_places(rules)) - set(shard.state)
        self.add(shard.layout, rules, len(places) * int(shard.values.nbytes))

    def compile(self, backend: Backend) -> None:
        for dtype in self.dtypes:
            backend.codec(dtype)
        for variant in self.variants:
            backend.kernel(variant)


def footprint(layout: Layout, size: int, arrays: int) -> int:
    """The bytes that a shard of `size` elements takes."""
    bookkeeping = size // layout.width * rows.BOOKKEEPING if layout.by_row else 0
    return arrays * size * layout.master.itemsize + bookkeeping


class Store:
    """A state machine, with no I/O and no clock. `serverside.replica.Replica` is its one writer.

    Given the same events and blocks in the same order, two stores end bit for bit the same.
    `check` says beforehand whether a change fits, and what must be compiled for it.
    """

    def __init__(self, backend: Backend, rulebook: Rulebook, max_memory: int) -> None:
        self.backend, self.rulebook, self.max_memory = backend, rulebook, max_memory
        self.allowance = max_memory  # that changes must fit: a backup goes by its primary's
        self.clear()

    def clear(self) -> None:
        self.index, self.placement = 0, Placement()  # this server's place in its job
        self.staging: Staging | None = None  # while a move is under way
        self.frozen = 0  # that move, once it holds every write
        self.tables: dict[int, Table] = {}
        self.sessions: dict[int, bool] = {}  # is it a reader?
        self.rosters: dict[str, m.Roster] = {}  # by group
        self.defaults: dict[str, m.Patterns] = {}
        self.round_index = RoundIndex()
        self.used = 0
        self._named: dict[str, Table] = {}

    @property
    def age(self) -> int:
        """A number that grows with each table that is made, and each update."""
        return sum(1 + sum(table.shard.versions) for table in self.tables.values())

    def check(self, change: m.Declaration | m.Change, home: int | None = None) -> Needs:
        """Raise if this server couldn't make the change. Nothing changes either way."""
        needs = Needs()
        if isinstance(change, m.Declaration) and change.name not in self._named:
            rules, layout = self._first_rules(change), change.layout
            # Until the lead has chosen its home, a whole table needs no room.
            size = 0 if change.whole and home is None else self.part(layout, home).size
            arrays = 1 + len(state_places(rules)) + change.mode.gathers
            needs.add(layout, rules, footprint(layout, size, arrays))
            if change.mode.gathers:
                needs.variants.update(accumulator.variants(layout))
        elif isinstance(change, m.Equip) and change.use == "push":
            table = self.table(change.table)
            needs.change_rules(table.shard, self._pushed_rules(table, change))
        elif isinstance(change, m.ClearState):
            self.table(change.table)
        elif isinstance(change, m.Equip):
            self._check_equipment(self.table(change.table), change.use, needs)
        else:
            for table, rules in self._new_rules(change).items():
                needs.change_rules(table.shard, rules)
        if needs.memory > (free := self.allowance - self.used):
            what = f"table {change.name!r}" if isinstance(change, m.Declaration) else "that change"
            raise LimitError(
                f"{what} needs {needs.memory:,} bytes here for values and state, and "
                f"{free:,} of {self.allowance:,} are free; add servers or raise --max-memory",
                table=change.name if isinstance(change, m.Declaration) else None,
            )
        return needs

    def needs_of(self, event: m.Event) -> Needs:
        """For a backup, which is not asked to check changes first."""
        match event:
            case m.Declared():
                return self.check(event.table, event.home)
            case m.Ruled():
                shard = self.table(event.table).shard
                return self.check(m.Declaration(shard.name, shard.layout, event.rules))
        return self.check(event) if isinstance(event, m.Change) else Needs()

    def apply(self, event: m.Event) -> None:
        match event:
            case m.Admitted():
                self.sessions[event.session] = event.readonly
            case m.Ended():
                del self.sessions[event.session]
                for table in self.tables.values():
                    table.forget(event.session)
                self.round_index.forget_session(event.session)
            case m.Roster():
                self.rosters[event.group] = event
                for table in self._of_group(event.group):
                    self._call_roll(table)
            case m.Declared():
                self._declare(event)
            case m.Ready():
                self.table(event.table).require_initialised()
                self.table(event.table).initialiser = None
            case m.Dropped() if event.table in self.tables:
                self.used -= self._named.pop(self.tables.pop(event.table).shard.name).memory
                self.round_index.forget_table(event.table)
            case m.Ruled():
                table = self.table(event.table)
                self._set_rules(m.Declaration(table.shard.name, table.shard.layout, event.rules))
                table.own_rules, table.declaration = (
                    True,
                    replace(table.declaration, rules=event.rules),
                )
            case m.Configure() | m.Default():
                self._set_rules(event)
            case m.Equip():
                self._equip(self.table(event.table), event)
            case m.ClearState():
                self.table(event.table).shard.clear_state()
            case m.Frozen():
                self.frozen = event.move
                for table in self.tables.values():
                    table.fences.append(SHUT)
            case m.Thawed() if self.frozen:
                self.unstage(self.frozen)
                self.frozen = 0
                for table in self.tables.values():
                    table.fences.remove(SHUT)
                    table.changed()
            case m.Moved():
                assert self.staging
                vars(self).update(vars(self.staging.store), allowance=self.allowance)
                self.placement = event.placement

    def unstage(self, move: int) -> None:
        if self.staging and self.staging.move.id == move:
            self.staging = None
            for table in self.tables.values():
                if isinstance(table.shard, rows.RowShard):
                    table.shard.changes = None

    def new_shard(self, table: m.Declaration, home: int | None) -> DenseShard:
        """This server's part of a table, with arrays of zeros."""
        name, layout, place = table.name, table.layout, (self.index, self.placement)
        if layout.by_row:
            return rows.RowShard(name, layout, place, table.scatter, self.backend)
        part = self.part(layout, home)
        return DenseShard(name, layout, part, self.backend, self.placement.halvings)

    def build(self, declared: m.Declared, shard: DenseShard | None = None) -> Table:
        """A table with no rules."""
        kind = RowTable if declared.table.layout.by_row else Table
        shard = shard or self.new_shard(declared.table, declared.home)
        return kind(declared, shard, self.backend, self.round_index.stale)

    def part(self, layout: Layout, home: int | None) -> Shard:
        return layout.shards(self.placement, home)[self.index]

    def add(self, table: Table) -> None:
        self.tables[table.id] = self._named[table.shard.name] = table
        self.charge(table)

    def table(self, table: int) -> Table:
        if table not in self.tables:
            raise ProtocolError(f"there is no table number {table}")
        return self.tables[table]

    def cursor(self, session: int, table: Table) -> Cursor:
        if session not in table.cursors:
            if table.initialiser not in (None, session) or not table.shard.blocks:
                raise ProtocolError(
                    f"table {table.shard.name!r} has nothing here for this session",
                    table=table.shard.name,
                )
            table.cursors[session] = Cursor(
                session, self.sessions[session], bool(table.initialiser)
            )
        return table.cursors[session]

    def agree(self, table: Table, cursor: Cursor, terms: m.Terms) -> None:
        table.agree(cursor, terms, self.rulebook.build(terms.rules, table.shard.layout.dtype))

    def skip_rounds(self, session: int, rounds: Mapping[int, int]) -> None:
        """Move a session up to these rounds, by table."""
        for number, passed in rounds.items():
            if (table := self.tables.get(number)) and table.rounds:
                table.rounds.skip(session, passed)
                table.changed()

    def rounds_passed(self, session: int) -> dict[int, int]:
        """By table."""
        return {
            table.id: table.rounds.completed(session)
            for table in self.tables.values()
            if table.rounds and session in table.rounds
        }

    def _declare(self, event: m.Declared) -> None:
        self.check(event.table, event.home)
        table = self.build(event)
        table.shard.set_rules(self._first_rules(event.table))
        self.add(table)
        self._call_roll(table)

    def _call_roll(self, table: Table) -> None:
        if table.rounds and (roster := self.rosters.get(table.group)):
            table.rounds.call(roster.working, short=roster.short)
            table.changed()

    def _check_equipment(self, table: Table, use: str, needs: Needs) -> None:
        name, layout = table.shard.name, table.shard.layout
        if layout.by_row:
            raise MismatchError(
                f"table {name!r} is reached by row, so it can't {use}()", table=name
            )
        if layout.dtype in INTEGERS and not (layout.viewed and use == "average"):
            raise MismatchError(
                f"table {name!r} is {layout.dtype}, and {use}() needs floats", table=name
            )
        runs_ahead = table.mode.lag is not None and not table.mode.gathers
        if runs_ahead if use == "average" else table.mode.gathers:
            other = "Sync()" if use == "average" else "Bounded()"
            raise MismatchError(
                f"table {name!r} is {table.mode}; {use}() needs Async() or {other}", table=name
            )
        if use == "exchange":
            needs.variants.add(elastic.variant(layout))
        elif not table.accumulator:
            needs.memory += int(table.shard.values.nbytes)
            needs.variants.update(accumulator.variants(layout))

    def _pushed_rules(self, table: Table, equip: m.Equip) -> list[Rule]:
        shard = table.shard
        shard.require_rules()
        rules = self.rulebook.build(equip.rules, shard.layout.dtype)
        for rule in rules:
            require_same_kinds(shard.name, shard.layout, shard.rules, [rule] * len(shard.rules))
        return rules

    def _equip(self, table: Table, equip: m.Equip) -> None:
        kinds = {(rule.kind, rule.live_state()) for rule in self.rulebook.build(equip.rules)}
        if not (kinds <= table.shard.allowed if kinds else equip in table.equipment):
            table.equipment.append(equip)
        if (use := equip.use) == "push":
            table.shard.allow(self._pushed_rules(table, equip))
            self.charge(table)
        elif use == "exchange" and table.shard.blocks:
            table.elastic = table.elastic or elastic.Elastic(table.shard, self.backend)
        elif use == "average" and not table.rounds:
            table.accumulate()
            self.charge(table)
            self._call_roll(table)

    def _first_rules(self, table: m.Declaration) -> list[Rule]:
        if table.rules:
            return self.rulebook.assign(table.rules, table.layout)
        return self.rulebook.suggest(self.defaults.get(table.group), table.layout)

    def _new_rules(
        self, change: m.Declaration | m.Configure | m.Default
    ) -> dict[Table, list[Rule]]:
        """The tables whose rules this would change, each with what they would be."""
        if isinstance(change, m.Configure):
            table = self.table(change.table)
            table.shard.require_rules()
            names = table.shard.layout.names
            return {table: configured(table.shard.rules, names, change.pattern, change.hyper)}
        if isinstance(change, m.Default):
            self.rulebook.build(change.rules.values())
            if change.weak and _only_assigns(change.rules) and change.group in self.defaults:
                return {}  # a store with no optimizer takes whichever the others have set
            tables = [table for table in self._of_group(change.group) if not table.own_rules]
            new = {t: self.rulebook.suggest(change.rules, t.shard.layout) for t in tables}
        else:
            # A joiner's idea of a table is the lead's to judge, and its rules replace none.
            table = self._named[change.name]
            layout, patterns = table.shard.layout, None if table.own_rules else change.rules
            new = {table: self.rulebook.assign(patterns, layout)} if patterns else {}
        for table, rules in new.items():
            require_same_kinds(table.shard.name, table.shard.layout, table.shard.rules, rules)
        return {table: rules for table, rules in new.items() if rules}

    def _set_rules(self, change: m.Declaration | m.Configure | m.Default) -> None:
        if isinstance(change, m.Default) and change.weak:
            earlier = self.defaults.get(change.group)
            if earlier and not _only_assigns(earlier):
                return
        for table, rules in self._new_rules(change).items():
            table.shard.set_rules(rules)
            self.charge(table)
        if isinstance(change, m.Default):
            self.defaults[change.group] = change.rules

    def charge(self, table: Table) -> None:
        arrays = 1 + len(table.shard.state) + bool(table.accumulator)
        memory = footprint(table.shard.layout, table.shard.part.size, arrays)
        self.used += memory - table.memory
        table.memory = memory

    def _of_group(self, group: str) -> list[Table]:
        return [table for table in self.tables.values() if table.group == group]


def _only_assigns(rules: m.Patterns) -> bool:
    return all(spec.kind == "Assign" for spec in rules.values())
