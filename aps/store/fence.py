"""A shard's part in a cut.

The fence first holds back every write that has not begun here. The lead then names each
session's last write that has begun anywhere. When those are complete, the shard is marked, and
writes go on around a copy-on-write snapshot.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct

from aps.protocol.messages import Hold, ShardState
from aps.store.cursor import Cursor
from aps.store.mark import Mark

ASSIGNERS_KEPT = 1024


class Fence:
    def __init__(self, hold: Hold, on_marked: Callable[[], None]) -> None:
        self.cut, self.hold = hold.cut, hold
        self.owed: dict[int, int] | None = None  # by session, the last write before the cut
        self.marked: Mark | None = None
        self.progress = 0  # blocks that have moved for the cut's sake
        self.state: ShardState | None = None
        self._on_marked = on_marked

    def mark(self, mark: Mark, state: ShardState | None) -> None:
        self.marked, self.state = mark, state
        self._on_marked()

    def admits(self, cursor: Cursor) -> bool:
        if self.marked or cursor.block:
            return not (self.marked and (self.hold.final or self.hold.moving))
        return self.owed is not None and cursor.sequence <= self.owed.get(cursor.session, 0)

    def reached(self, cursors: Mapping[int, Cursor]) -> bool:
        return self.owed is not None and not self.owing(cursors)

    def owing(self, cursors: Mapping[int, Cursor]) -> list[int]:
        """The sessions that have yet to finish a write from before the cut.

        An exchange's replies don't move, so a move waits until the client has them.
        """
        return [
            session
            for session, last in (self.owed or {}).items()
            if session not in cursors
            or cursors[session].sequence <= last
            or (self.hold.moving and cursors[session].awaits_replies)
        ]


# A frozen store's. It belongs to no cut, so it admits nothing new and is never marked.
SHUT = Fence(Hold(-1, ()), lambda: None)


class Assignments(Struct):
    """Enough of a shard's history for the lead to tell whether the last `send_param` was whole."""

    completed: dict[int, int] = {}  # by session, with the latest at the end
    torn: bool = False
    pushed: bool = False  # a gradient has come since any assignment or tear
    intact: set[int] = set()  # sessions whose assignment began after the last tear

    def begin(self, session: int) -> None:
        self.intact.add(session)
        self.pushed = False

    def tear(self) -> None:
        self.torn, self.pushed = True, False
        self.intact.clear()

    def complete(self, session: int, sequence: int) -> None:
        self.torn &= session not in self.intact
        self.intact.discard(session)
        self.completed.pop(session, None)
        self.completed[session] = sequence
        if len(self.completed) > ASSIGNERS_KEPT:
            del self.completed[next(iter(self.completed))]
