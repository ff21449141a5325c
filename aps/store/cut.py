"""A server's part in a cut: a fence on each of its tables."""

from collections.abc import Callable, Collection

from aps.protocol import messages as m
from aps.store.fence import Fence
from aps.store.mark import Mark
from aps.store.store import Store
from aps.store.table import Table


class ShardCut:
    """`on_news` is called when its `report` has something that the lead is waiting for."""

    def __init__(self, on_news: Callable[[], None]) -> None:
        self._on_news = on_news
        self._fences: dict[Table, Fence] = {}
        self._unmarked = 0

    @property
    def marks(self) -> dict[Table, Mark | None]:
        return {table: fence.marked for table, fence in self._fences.items()}

    def hold(self, hold: m.Hold, tables: list[Table]) -> None:
        self._fences = {table: Fence(hold, self._marked) for table in tables}
        self._unmarked = len(tables)
        for table, fence in self._fences.items():
            table.fences.append(fence)
        self._on_news()

    def mark(self, mark: m.MarkCut, sessions: Collection[int]) -> None:
        for table, fence in self._fences.items():
            owed = mark.owed.get(table.id, {}) if table.shard.blocks else {}
            fence.owed = {session: last for session, last in owed.items() if session in sessions}
            table.changed()
        if self._unmarked:
            self._on_news()

    def end(self) -> None:
        fences, self._fences = self._fences, {}
        for table, fence in fences.items():
            table.fences.remove(fence)
            if fence.marked:
                table.shard.unmark(fence.marked)
            table.changed()

    def report(self) -> m.CutReport | None:
        if not (fences := self._fences):
            return None
        first = next(iter(fences.values()))
        begun = {
            table.id: {s: cursor.begun for s, cursor in table.cursors.items() if cursor.begun}
            for table in (fences if first.owed is None else ())
        }
        states = {table.id: fence.state for table, fence in fences.items() if fence.state}
        progress = sum(fence.progress for fence in fences.values())
        awaited = {session for table, fence in fences.items() for session in table.awaited(fence)}
        return m.CutReport(first.cut, progress, begun, not self._unmarked, states, sorted(awaited))

    def _marked(self) -> None:
        self._unmarked -= 1
        if not self._unmarked:
            self._on_news()


class ShardCuts:
    """A primary's two cuts, which overlap freely. A backup has none: a failover ends them.

    A move's cut takes the place of a checkpoint's.
    """

    def __init__(self, store: Store, on_news: Callable[[], None] = lambda: None) -> None:
        self.snapshot, self.checkpoint = ShardCut(on_news), ShardCut(on_news)
        self._store = store

    def apply(self, event: m.Event) -> None:
        if isinstance(event, m.Hold | m.MarkCut | m.Uncut):
            readers = event.for_readers if isinstance(event, m.Hold) else not event.checkpoint
            cut = self.snapshot if readers else self.checkpoint
            if isinstance(event, m.Hold):
                cut.hold(event, [self._store.table(table) for table in event.tables])
            elif isinstance(event, m.MarkCut):
                cut.mark(event, self._store.sessions)
            else:
                cut.end()

    def end(self) -> None:
        self.snapshot.end()
        self.checkpoint.end()
