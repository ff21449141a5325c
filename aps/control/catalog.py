"""The job's tables: what each holds, and who is initialising it."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from aps.base import limits
from aps.base.errors import MismatchError, ProtocolError
from aps.protocol import messages as m
from aps.spec.placement import Homes, Placement
from aps.spec.rules import choose


@dataclass
class CatalogEntry:
    id: int
    table: m.Declaration
    initialiser: int | None  # a session, until the table is ready
    home: int | None
    event: int = 0  # the latest that a shard needs before it can serve the table

    def attached(self) -> m.Attached:
        table, new = self.table, bool(self.initialiser)
        return m.Attached(
            self.event, self.id, table.layout, new, table.consistency, self.home, table.rules
        )


class Catalog:
    """The lead's list of tables, by name and by number.

    Only the `Lead` changes it, and each change that shards must make goes to `decide` as an event.
    Until a table is ready it has one initialiser, and no other session can attach it.
    """

    def __init__(self, placement: Placement, decide: Callable[[m.Event], int]) -> None:
        self.entries: dict[str, CatalogEntry] = {}
        self._by_id: dict[int, CatalogEntry] = {}
        self.made = self._unready = 0
        self._decide = decide
        self.place(placement)

    def place(self, placement: Placement) -> None:
        self._homes = Homes(placement)
        for entry in self.entries.values():
            self._homes.count(entry.home, entry.table.layout.size)

    @property
    def ready(self) -> list[int]:
        return [entry.id for entry in self.entries.values() if not entry.initialiser]

    def count_ready(self) -> int:
        return len(self.entries) - self._unready

    def any_ready(self) -> bool:
        return self.count_ready() > 0

    def adopt(self, entry: CatalogEntry) -> None:
        """Take in a table that the shards have already."""
        self.entries[entry.table.name] = self._by_id[entry.id] = entry
        self.made = max(self.made, entry.id)
        self._unready += bool(entry.initialiser)
        self._homes.count(entry.home, entry.table.layout.size)

    def attach(self, session: int, table: m.Declaration, *, readonly: bool) -> m.Attached | None:
        """The table, if it is ready or this session is to initialise it. None means wait."""
        entry = self.entries.get(table.name)
        if entry:
            self._reconcile(entry, table, readonly)
        elif not readonly:
            entry = self._declare(session, table)
        return entry.attached() if entry and entry.initialiser in (None, session) else None

    def find(self, wanted: m.Find) -> m.Attached | m.Done | None:
        if not (entry := self.entries.get(wanted.name)):
            return None if wanted.patient else m.Done()
        return None if entry.initialiser else entry.attached()

    def initialised(self, session: int, outcome: m.Initialised) -> int:
        if outcome.failed and outcome.table not in self._by_id:  # a repeat
            return 0
        entry = self.entry(outcome.table)
        if entry.initialiser == session and outcome.failed:
            return self._drop(entry)
        if entry.initialiser == session:
            entry.initialiser, entry.event = None, self._decide(m.Ready(entry.id))
            self._unready -= 1
        return entry.event

    def entry(self, table: int) -> CatalogEntry:
        if table not in self._by_id:
            raise ProtocolError(f"there is no table number {table}")
        return self._by_id[table]

    def has_tables(self, group: str) -> bool:
        return any(entry.table.group == group for entry in self.entries.values())

    def unfinished(self, session: int) -> list[CatalogEntry]:
        return [entry for entry in self.entries.values() if entry.initialiser == session]

    def forget(self, session: int) -> None:
        """Drop the tables that `session` never finished, so that another worker can start anew."""
        for entry in self.unfinished(session):
            self._drop(entry)

    def _drop(self, entry: CatalogEntry) -> int:
        del self.entries[entry.table.name], self._by_id[entry.id]
        self._unready -= 1
        self._homes.count(entry.home, -entry.table.layout.size)
        return self._decide(m.Dropped(entry.id))

    def _declare(self, session: int, table: m.Declaration) -> CatalogEntry:
        limits.at_most(len(self.entries) + 1, limits.TABLES, "tables", "put tensors in a dict")
        self.made, self._unready = self.made + 1, self._unready + 1
        entry = CatalogEntry(self.made, table, session, None)
        if table.whole:
            entry.home = self._homes.choose(entry.id, table.layout.size)
        entry.event = self._decide(m.Declared(entry.id, table, session, entry.home))
        self.entries[table.name] = self._by_id[entry.id] = entry
        return entry

    def _reconcile(self, entry: CatalogEntry, asked: m.Declaration, readonly: bool) -> None:
        table = entry.table
        table.layout.require(asked.layout, table.name, "this client's")
        if table.group != asked.group and not readonly:
            raise MismatchError(
                f"table {table.name!r} belongs to {table.group!r}; use another", table=table.name
            )
        if asked.rules and table.rules:
            names = table.layout.names
            pairs = zip(names, choose(table.rules, names), choose(asked.rules, names), strict=True)
            for name, ours, theirs in pairs:
                if ours.kind != theirs.kind:
                    raise MismatchError(
                        f"tensor {name!r} of table {table.name!r} is updated by {ours.kind}, but "
                        f"this client asks for {theirs.kind}; use the same rule, or another table=",
                        table=table.name,
                        tensor=name,
                    )
        elif asked.rules and not readonly and entry.initialiser is None:
            entry.table = replace(table, rules=asked.rules)
            entry.event = self._decide(m.Ruled(entry.id, asked.rules))
