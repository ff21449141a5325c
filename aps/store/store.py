"""A server's shards and the sessions that may use them, as the lead's events leave them."""

from dataclasses import dataclass, field

from aps import shards
from aps.errors import LimitError, MismatchError, ProtocolError
from aps.kernels.base import Backend
from aps.kernels.source import Variant
from aps.layout import Layout
from aps.protocol import messages as m
from aps.rules import Rule
from aps.store.cursor import Cursor
from aps.store.dense import DenseShard, state_places
from aps.store.rulebook import Rulebook, configured


@dataclass
class Session:
    readonly: bool
    cursors: dict[int, Cursor] = field(default_factory=dict)


@dataclass(frozen=True)
class Needs:
    """What must be compiled before a change is made, so that making it never stalls the loop."""

    dtype: str
    variants: frozenset[Variant]

    @classmethod
    def of(cls, layout: Layout, rules: list[Rule]) -> "Needs":
        return cls(layout.dtype, frozenset(Variant.of(rule, layout.master) for rule in set(rules)))

    def compile(self, backend: Backend) -> None:
        backend.codec(self.dtype)
        for variant in self.variants:
            backend.kernel(variant)


class Store:
    def __init__(self, backend: Backend, rulebook: Rulebook, max_memory: int) -> None:
        self.backend = backend
        self.index, self.servers = 0, 1  # this server's place in its job
        self.shards: dict[int, DenseShard] = {}
        self.sessions: dict[int, Session] = {}
        self._rulebook, self._max_memory = rulebook, max_memory
        self._initialisers: dict[int, int] = {}  # by table, until it is ready
        self._named: dict[str, DenseShard] = {}
        self._used = 0

    def check(self, change: m.Table | m.Configure) -> Needs:
        """Raise if this server couldn't make the change. Nothing changes either way."""
        if isinstance(change, m.Configure):
            shard = self._shard(change.table)
            name, layout, rules = shard.name, shard.layout, self._configured(change)
        else:
            name, layout = change.name, change.layout
            rules = self._rulebook.assign(change.rules, layout) if change.rules else []
        known = self._named.get(name)
        # A joiner's idea of a table is the lead's to judge, and its rules replace none.
        if not known or isinstance(change, m.Configure) or not known.rules:
            self._check_room(name, known.layout if known else layout, rules)
        return Needs.of(layout, rules)

    def apply(self, event: m.Event) -> None:
        match event:
            case m.Admitted():
                self.sessions[event.session] = Session(event.readonly)
            case m.Ended():
                for cursor in self.sessions.pop(event.session).cursors.values():
                    cursor.abandon()
            case m.Declared():
                self._declare(event)
            case m.Ready():
                self._open(event.table)
            case m.Dropped() if event.table in self.shards:
                shard = self.shards.pop(event.table)
                del self._named[shard.name], self._initialisers[event.table]
                self._used -= shard.nbytes
            case m.Ruled():
                shard = self._shard(event.table)
                self._set_rules(shard, self._rulebook.assign(event.rules, shard.layout))
            case m.Configure():
                self._set_rules(self._shard(event.table), self._configured(event))

    def cursor(self, session: int, table: int) -> Cursor:
        member = self.sessions[session]
        if table not in member.cursors:
            shard, initialiser = self._shard(table), self._initialisers.get(table)
            if initialiser not in (None, session) or not shard.blocks:
                raise ProtocolError(f"table {shard.name!r} has nothing here for this session")
            member.cursors[table] = Cursor(
                table, shard, readonly=member.readonly, initial=initialiser is not None
            )
        return member.cursors[table]

    def ready(self, table: int) -> bool:
        return table not in self._initialisers

    def _declare(self, event: m.Declared) -> None:
        name, layout = event.table.name, event.table.layout
        rules = self._rulebook.assign(event.table.rules, layout) if event.table.rules else []
        self._check_room(name, layout, rules)
        shard = DenseShard(name, layout, self._part(layout), self.backend)
        shard.set_rules(rules)
        self.shards[event.id] = self._named[name] = shard
        self._initialisers[event.id] = event.initialiser
        self._used += shard.nbytes

    def _open(self, table: int) -> None:
        """Serve a table, but only if its initialiser really did send every block."""
        shard = self._shard(table)
        cursor = self.sessions[self._initialisers[table]].cursors.get(table)
        if shard.blocks and not (cursor and cursor.sequence > 1 and not cursor.refused):
            raise ProtocolError(f"table {shard.name!r} was never given all its first values")
        del self._initialisers[table]

    def _set_rules(self, shard: DenseShard, rules: list[Rule]) -> None:
        before = shard.nbytes
        shard.set_rules(rules)
        self._used += shard.nbytes - before

    def _configured(self, change: m.Configure) -> list[Rule]:
        shard = self._shard(change.table)
        if not shard.rules:
            raise MismatchError(f"table {shard.name!r} has no rule; give a worker an optimizer=")
        return configured(shard.rules, shard.layout.names, change.pattern, change.hyper)

    def _check_room(self, name: str, layout: Layout, rules: list[Rule]) -> None:
        known = self._named.get(name)
        arrays = 1 + len({*state_places(rules), *(known.state if known else ())})
        needed = arrays * self._part(layout).size * layout.master.itemsize
        free = self._max_memory - self._used + (known.nbytes if known else 0)
        if needed > free:
            raise LimitError(
                f"table {name!r} needs {needed:,} bytes here with its rule's state, and "
                f"{free:,} of {self._max_memory:,} are free; add servers or raise --max-memory"
            )

    def _part(self, layout: Layout) -> shards.Shard:
        return shards.split(layout.size, self.servers)[self.index]

    def _shard(self, table: int) -> DenseShard:
        if table not in self.shards:
            raise ProtocolError(f"there is no table number {table}")
        return self.shards[table]
