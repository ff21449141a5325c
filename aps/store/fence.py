"""A shard's part in a cut.

The fence first holds back every write that has not begun here. The lead then names each
session's last write that has begun anywhere. When those are complete, the shard is marked, and
writes go on around a copy-on-write snapshot.
"""

from collections.abc import Callable, Mapping

from aps.protocol.messages import CutReport, ShardState
from aps.store.cursor import Cursor

ASSIGNERS_KEPT = 1024


class Fence:
    def __init__(self, cut: int, on_marked: Callable[[], None]) -> None:
        self.cut = cut
        self.owed: dict[int, int] | None = None  # by session, the last write before the cut
        self.marked = False
        self.progress = 0  # blocks that have moved for the cut's sake
        self._state: ShardState | None = None
        self._on_marked = on_marked

    def mark(self, state: ShardState | None) -> None:
        self.marked, self._state = True, state
        self._on_marked()

    def report(self, cursors: Mapping[int, Cursor]) -> CutReport:
        begun = {session: cursor.begun for session, cursor in cursors.items() if cursor.begun}
        return CutReport(self.cut, self.progress, begun, self.marked, self._state)

    def admits(self, cursor: Cursor) -> bool:
        if self.marked or cursor.block:
            return True
        return self.owed is not None and cursor.sequence <= self.owed.get(cursor.session, 0)

    def reached(self, cursors: Mapping[int, Cursor]) -> bool:
        return self.owed is not None and all(
            session in cursors and cursors[session].sequence > last
            for session, last in self.owed.items()
        )


class Assignments:
    """Enough of a shard's history for the lead to tell whether the last `send_param` was whole."""

    def __init__(self) -> None:
        self.completed: dict[int, int] = {}  # by session, with the latest at the end
        self.torn = False
        self._intact: set[int] = set()  # sessions whose assignment began after the last tear

    def begin(self, session: int) -> None:
        self._intact.add(session)

    def tear(self) -> None:
        self.torn = True
        self._intact.clear()

    def complete(self, session: int, sequence: int) -> None:
        self.torn &= session not in self._intact
        self._intact.discard(session)
        self.completed.pop(session, None)
        self.completed[session] = sequence
        if len(self.completed) > ASSIGNERS_KEPT:
            del self.completed[next(iter(self.completed))]
