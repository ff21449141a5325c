"""The lead's decisions in a move: cut every table, freeze the job, and then commit or thaw."""

from collections.abc import Callable

from msgspec.structs import replace

from aps.control.catalog import Catalog
from aps.control.cuts import MOVE, Cuts
from aps.control.saves import Saves
from aps.protocol import messages as m

MOVER = -1  # in the place of a session, for the cut's asker


class Moves:
    """`serverside/moves/mover.py` calls it, between the steps in which servers copy their shards.

    From `freeze` until `commit` or `end`, the lead must be given no other input. So every shard
    stands still at one event, and the very next event says which placement holds.
    """

    def __init__(
        self,
        catalog: Catalog,
        snapshots: Cuts,
        cuts: Cuts,
        saves: Saves,
        decide: Callable[[m.Event], int],
    ) -> None:
        self.frozen = 0  # the event
        self._catalog, self._snapshots, self._cuts = catalog, snapshots, cuts
        self._saves, self._decide = saves, decide
        self._tables: tuple[int, ...] = ()

    @property
    def obstacle(self) -> str:
        return self._cuts.waiting(MOVER) or "a table's first values"

    def hold(self, cut: int) -> m.Hold:
        self._tables = tuple(self._catalog.ready)
        return m.Hold(cut, self._tables, moving=True)

    def freeze(self, move: int) -> bool:
        """Call it until it returns true. It needs a cut that covers every table."""
        cut, tables = self._cuts.current, len(self._catalog.entries)
        taken = cut and cut.table == MOVE and cut.taken
        if not tables or (taken and len(self._tables) == tables):
            self.frozen = self._decide(m.Frozen(move))
        elif taken or self._catalog.count_ready() < tables:
            self._cuts.release(MOVER)
        else:
            self._cuts.ask(MOVER, 0, MOVE)
        return bool(self.frozen)

    def commit(self, move: m.Move) -> None:
        placement = replace(move.new, generation=self.frozen + 1)
        self._decide(m.Moved(move.new_job, placement))
        self.frozen, self._cuts.servers = 0, placement.servers
        self._snapshots.servers = placement.servers
        self._catalog.place(placement)
        self._saves.forget_servers()
        self._snapshots.abandon("a move")
        self.end()

    def end(self) -> None:
        """Let writes go on, in whichever placement holds."""
        if self.frozen:
            self._decide(m.Thawed())
        self.frozen = 0
        self._cuts.retries.pop(MOVE, None)
        self._cuts.release(MOVER)
