"""One connection's pulls. A block is copied out only when the socket can take it."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial

from aps.protocol.frames import DATA, pack
from aps.serverside.metrics import Metrics
from aps.serverside.pulls import Pull
from aps.store.table import Table
from aps.transport.stream import Stream

FETCHES = 4  # blocks that a device may be copying out for one connection
HELD_BYTES = 8 * 2**20  # that may wait for a backup
BYTES_PER_TURN = 4 * 2**20


class Outflow:
    """Sends the blocks that one client has asked for, the most urgent pull first.

    Its `DataConnection` adds pulls and calls `pump`. A table has at most one pull here at a time.
    `watch(table)` asks for a `wake` at the table's next change, and `later()` for another `pump`.
    """

    def __init__(
        self,
        stream: Stream,
        metrics: Metrics,
        watch: Callable[[Table], None],
        later: Callable[[], None],
    ) -> None:
        self._stream, self._metrics, self._watch, self._later = stream, metrics, watch, later
        self._pulls: dict[int, Pull] = {}  # by table
        self._ready: list[tuple[int, int, Pull]] = []  # the most urgent first, then the oldest
        self._order = itertools.count()
        self._fetching = 0
        self._pumping = False

    def add(self, pull: Pull) -> None:
        if earlier := self._pulls.get(pull.table.id):
            pull = pull.after(earlier)
        self._pulls[pull.table.id] = pull
        if pull.due():
            self.wake(pull.table)
        if len(self._ready) > 2 * len(self._pulls):
            self._ready = sorted(entry for entry in self._ready if self._wanted(entry[2]))

    def wake(self, table: Table) -> None:
        """Note that the table's pull may be able to go on."""
        if (pull := self._pulls.get(table.id)) and pull.parked:
            pull.parked = False
            heapq.heappush(self._ready, (-pull.urgency, next(self._order), pull))

    def room(self, table: Table, block: int) -> memoryview | None:
        """Where a write of this block may leave the new values, if they are what goes next."""
        pull = self._pulls.get(table.id)
        if not pull or not pull.echoes(block) or self._ready or self._fetching:
            return None
        return self._stream.room(table.shard.lengths[block])

    def echo(self, table: Table) -> None:
        """Send the block that has been left there."""
        block = (pull := self._pulls[table.id]).advance()
        if pull.finished:
            del self._pulls[table.id]
        length, version = table.shard.lengths[block], table.shard.versions[block]
        self._stream.write_room(self._header(pull, block, version, length))

    def pump(self) -> None:
        self._pumping, budget = True, BYTES_PER_TURN
        while self._ready and not self._stream.blocked and self._fetching < FETCHES:
            pull = self._ready[0][2]
            if self._stream.held > HELD_BYTES:
                break
            if budget <= 0:
                self._later()
                break
            if self._wanted(pull) and self._available(pull):
                self._fetching += 1
                budget -= pull.fetch(partial(self._deliver, pull))
                if pull.finished:
                    del self._pulls[pull.table.id]
            else:
                heapq.heappop(self._ready)
                pull.parked = True
        self._pumping = False

    def _wanted(self, pull: Pull) -> bool:
        return self._pulls.get(pull.table.id) is pull

    def _available(self, pull: Pull) -> bool:
        if not pull.due():
            return False  # its connection wakes it after each block that it writes
        if not (available := pull.available()):
            self._watch(pull.table)
        return available

    def _deliver(self, pull: Pull, block: int, version: int, payload: memoryview) -> None:
        self._fetching -= 1
        self._stream.lend(self._header(pull, block, version, len(payload)), payload)
        if not self._pumping:
            self._later()

    def _header(self, pull: Pull, block: int, version: int, length: int) -> bytes:
        self._metrics.sent += length
        pull.cursor.pulled = version
        return pack(DATA, 0, pull.table.id, pull.ticket, block, length, version)
