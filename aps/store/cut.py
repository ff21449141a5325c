"""A server's part in the job's one cut: a fence on each of its tables."""

from collections.abc import Callable, Collection

from aps.protocol import messages as m
from aps.store.fence import Fence
from aps.store.table import Table


class Cut:
    def __init__(self) -> None:
        self.on_news: Callable[[], None] = lambda: None  # for the lead
        self.tables: list[Table] = []
        self._fences: list[Fence] = []
        self._unmarked = 0

    def hold(self, hold: m.Hold, tables: list[Table]) -> None:
        self.tables, self._unmarked = tables, len(tables)
        self._fences = [Fence(hold, self._marked) for _ in tables]
        for table, fence in zip(tables, self._fences, strict=True):
            table.fence = fence
        self.on_news()

    def mark(self, mark: m.Mark, sessions: Collection[int]) -> None:
        for table, fence in zip(self.tables, self._fences, strict=True):
            owed = mark.owed.get(table.id, {}) if table.shard.blocks else {}
            fence.owed = {session: last for session, last in owed.items() if session in sessions}
            table.changed()

    def end(self) -> None:
        tables, self.tables, self._fences = self.tables, [], []
        for table in tables:
            table.fence = table.shard.marked = None
            table.changed()

    def report(self) -> m.CutReport | None:
        if not (fences := self._fences):
            return None
        begun = {
            table.id: {s: cursor.begun for s, cursor in table.cursors.items() if cursor.begun}
            for table in (self.tables if fences[0].owed is None else ())
        }
        states = {t.id: f.state for t, f in zip(self.tables, fences, strict=True) if f.state}
        progress = sum(fence.progress for fence in fences)
        return m.CutReport(fences[0].cut, progress, begun, not self._unmarked, states)

    def _marked(self) -> None:
        self._unmarked -= 1
        if not self._unmarked:
            self.on_news()
