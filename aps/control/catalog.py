"""The job's tables: what each holds, and who is initialising it."""

from collections.abc import Callable
from dataclasses import dataclass

from aps import limits
from aps.errors import MismatchError, ProtocolError
from aps.protocol import messages as m
from aps.rules import choose


@dataclass
class Entry:
    id: int
    table: m.Table
    initialiser: int | None  # a session, until the table is ready
    event: int  # the latest that a shard needs before it can serve the table


class Catalog:
    def __init__(self, decide: Callable[[m.Event], int]) -> None:
        self.entries: dict[str, Entry] = {}
        self._by_id: dict[int, Entry] = {}
        self._made = 0
        self._decide = decide

    def attach(self, session: int, table: m.Table, *, readonly: bool) -> m.Attached | None:
        """The table, if it is ready or this session is to initialise it. None means wait."""
        entry = self.entries.get(table.name)
        if entry:
            self._reconcile(entry, table, readonly)
        elif not readonly:
            entry = self._declare(session, table)
        if not entry or entry.initialiser not in (None, session):
            return None
        return m.Attached(entry.event, entry.id, entry.table.layout, entry.initialiser == session)

    def initialised(self, session: int, table: int) -> int:
        entry = self.entry(table)
        if entry.initialiser == session:
            entry.initialiser, entry.event = None, self._decide(m.Ready(table))
        return entry.event

    def entry(self, table: int) -> Entry:
        if table not in self._by_id:
            raise ProtocolError(f"there is no table number {table}")
        return self._by_id[table]

    def unfinished(self, session: int) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.initialiser == session]

    def forget(self, session: int) -> None:
        """Drop the tables that `session` never finished, so that another worker can start anew."""
        for entry in self.unfinished(session):
            del self.entries[entry.table.name], self._by_id[entry.id]
            self._decide(m.Dropped(entry.id))

    def _declare(self, session: int, table: m.Table) -> Entry:
        limits.at_most(len(self.entries) + 1, limits.TABLES, "tables", "put tensors in a dict")
        self._made += 1
        entry = Entry(self._made, table, session, 0)
        entry.event = self._decide(m.Declared(entry.id, table, session))
        self.entries[table.name] = self._by_id[entry.id] = entry
        return entry

    def _reconcile(self, entry: Entry, asked: m.Table, readonly: bool) -> None:
        table = entry.table
        table.layout.require(asked.layout, f"table {table.name!r}", "this client's param")
        if asked.rules and table.rules:
            names = table.layout.names
            pairs = zip(names, choose(table.rules, names), choose(asked.rules, names), strict=True)
            for name, ours, theirs in pairs:
                if ours.kind != theirs.kind:
                    raise MismatchError(
                        f"tensor {name!r} of table {table.name!r} is updated by {ours.kind}, but "
                        f"this client asks for {theirs.kind}; use the same rule, or another table="
                    )
        elif asked.rules and not readonly and entry.initialiser is None:
            entry.table = m.Table(table.name, table.layout, asked.rules, table.consistency)
            entry.event = self._decide(m.Ruled(entry.id, asked.rules))
