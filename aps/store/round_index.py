"""Where sessions stand in the rounds of all a store's tables, at no cost for those that rest."""

from collections import defaultdict

from aps.protocol.messages import HoldUp
from aps.store.table import Table

LAGGARDS = 6  # enough to name a few, and to show that there are more


class RoundIndex:
    """A table puts itself in `stale` when its rounds may have moved, and only those are read."""

    def __init__(self) -> None:
        self.stale: dict[int, Table] = {}  # by table
        self._waiting: dict[int, list[int]] = {}  # by table, the sessions that it keeps waiting
        self._hold_ups = defaultdict[int, dict[int, HoldUp]](dict)  # by session, then table
        self._furthest: dict[int, int] = {}  # by session

    def hold_ups(self) -> list[HoldUp]:
        """One round for each session that is waiting for any."""
        self._refresh()
        firsts = (next(iter(held.items())) for held in self._hold_ups.values() if held)
        return list(dict(firsts).values())

    def furthest(self, session: int) -> int:
        """The most rounds that the session has passed in any one table."""
        self._refresh()
        return self._furthest.get(session, 0)

    def forget_session(self, session: int) -> None:
        self._hold_ups.pop(session, None)
        self._furthest.pop(session, None)

    def forget_table(self, table: int) -> None:
        self.stale.pop(table, None)
        for session in self._waiting.pop(table, ()):
            self._hold_ups.get(session, {}).pop(table, None)

    def _refresh(self) -> None:
        for table in list(self.stale.values()):
            self.forget_table(table.id)
            assert table.rounds
            number, waiting, laggards = table.rounds.hold_up()
            if waiting:
                self._waiting[table.id] = waiting
                held = HoldUp(table.shard.name, number, waiting, laggards[:LAGGARDS])
                for session in waiting:
                    self._hold_ups[session][table.id] = held
            for session in table.rounds.at.places:
                passed = table.rounds.completed(session)
                self._furthest[session] = max(self._furthest.get(session, 0), passed)
        self.stale.clear()  # a dict keeps the room of what was popped, and walks over it
