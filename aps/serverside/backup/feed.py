"""A primary's end of its backup: each change to its shard goes here too.

Catching up takes no snapshot and no pause. Blocks are copied within the same stream, each as it is
at that position, and overwrite whatever the earlier ops made of it on the backup.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from aps.kernels.base import Slot
from aps.protocol import frames
from aps.protocol import messages as m
from aps.protocol.frames import ACK, DATA, Header, pack
from aps.serverside.backup import ops
from aps.store.image import image_of
from aps.store.rows import RowShard
from aps.store.store import Store
from aps.store.table import Table
from aps.transport.gate import Gate
from aps.transport.stream import Handler, Stream

log = logging.getLogger("aps")

BACKLOG = 48 * 2**20  # bytes that the backup may be behind, before writers lose their credit
FILLS = 8  # blocks of a catch-up in flight


class Feed(Handler):
    """The `Replica` sends through it, and the election starts and drops it.

    Whenever the backup may take over, `gate` holds back all that the backup has yet to acknowledge.
    `on_ready` is called when `busy` ends, and `on_change` when the backup is whole, or lost.
    """

    def __init__(
        self,
        store: Store,
        standing: Callable[[], ops.Standing],
        on_ready: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        self.gate = Gate()
        self.stream: Stream | None = None
        self.busy = self._halted = False  # give it no more blocks
        self.listed = False  # etcd may say that it can take over
        self.whole = False
        self.node = 0  # the backup's id in etcd
        self.dismissed = False  # the last backup was told to exit
        self.progress = 0.0
        self._store, self._standing = store, standing
        self._on_ready, self._on_change = on_ready, on_change

    @property
    def live(self) -> bool:
        return bool(self.stream and not self.stream.closed)

    @property
    def lost(self) -> bool:
        return bool(self.stream and self.stream.closed)

    @property
    def covers(self) -> bool:
        """Would the backup take over?"""
        return self.live and self.whole and self.listed

    def start(self, stream: Stream, node: int) -> None:
        stream.hand_to(self)
        self.stream, self.node, self.dismissed = stream, node, False
        self._base = self._position = self._reached = max(self.gate.position, self.gate.reached)
        self._bytes = self._taken = 0
        self._gating_from = 0  # nobody need wait while a newcomer compiles its kernels
        self._waiting: deque[list[bytes]] = deque()  # behind a block that a GPU has yet to give
        self.restart()

    def restart(self) -> None:
        """The store has been replaced."""
        if not self.stream:
            return
        store, self.whole = self._store, False
        place, members = (store.index, store.placement), (store.sessions, store.rosters)
        self.send(ops.Begin(self._standing(), *place, *members, store.defaults, store.max_memory))
        for table in store.tables.values():
            self.send(image_of(table))
        self._imaged, self._whole_at = self._position, 0
        self._fills, self._filling = self._catch_up(), deque[int]()
        self._fill()

    def drop(self) -> None:
        """Go on alone. The gate may open only once the backup can no longer take over."""
        if self.stream:
            self.stream.close()
        self.stream, self.busy, self.listed, self.whole = None, self._halted, False, False
        self.gate.open_to(self.gate.position)
        self._on_ready()

    def halt(self) -> None:
        """Stay busy for good, so that the shard takes no more writes."""
        self.busy = self._halted = True

    async def confirmed(self) -> bool:
        """Is it certain that no backup has taken over?"""
        return not self.listed or await self._acknowledged(ops.Check())

    async def hand_over(self, *, saved: bool) -> bool:
        """Return whether a backup that can take over now answers for the shard."""
        return self.listed and self.whole and await self._acknowledged(ops.Handover(saved))

    def send(self, op: ops.Op) -> None:
        self._emit(frames.message(m.Copy(m.encode(op))), memoryview(b""))

    def write(
        self, session: int, table: Table, kind: int, block: int, slot: Slot | None, seen: int
    ) -> None:
        payload, form = (slot.bytes[: slot.length], slot.form) if slot else (memoryview(b""), 0)
        self._emit(pack(kind, form, table.id, session, block, len(payload), seen), payload)

    def tick(self, seconds: float) -> None:
        if (stream := self.stream) and not stream.closed:
            stream.ping()
            stream.count_silence(seconds, ops.SILENT_SECONDS)

    def on_frame(self, header: Header) -> None:
        if header[0] != ACK:
            return super().on_frame(header)
        reached, self._taken = self._base + header[3], header[6]
        self._reached = reached
        if not self._gating_from and reached >= self._imaged:
            self._gating_from = self._position
        while self._filling and self._filling[0] <= reached:
            self._filling.popleft()
        self._fill()
        self.gate.open_to(reached)
        if self.busy and not self._halted and self._bytes - self._taken < BACKLOG // 2:
            self.busy = False
            self._on_ready()
        if not self.whole and 0 < self._whole_at <= reached and self._gating_from <= reached:
            self.whole = True
            self._on_change()
        return None

    def on_message(self, number: int, body: m.Message) -> None:
        if isinstance(body, m.Stopped):
            self.dismissed = True  # it will never take over, so etcd needn't strike it first
            self.drop()
        elif isinstance(body, m.Refusal):
            log.warning("the backup has given up: %s", body.text)
        else:
            super().on_message(number, body)

    def on_lost(self, error: Exception) -> None:
        self._on_change()

    async def _acknowledged(self, op: ops.Op) -> bool:
        stream = self.stream
        assert stream
        self.send(op)
        position = self._position
        while self._reached < position and not stream.closed:
            await asyncio.sleep(0.002)
        return self.stream is stream and self._reached >= position

    def _advance(self, size: int) -> None:
        self._position, self._bytes = self._position + 1, self._bytes + size
        self.busy |= self._bytes - self._taken > BACKLOG
        if self._gating_from:
            self.gate.position = self._position

    def _emit(self, header: bytes, payload: memoryview) -> None:
        assert self.stream
        self._advance(len(payload))
        if self._waiting:
            self._waiting.append([header + payload])
        else:
            self.stream.lend(header, payload)
            self.stream.flush()

    def _fill(self) -> None:
        while len(self._filling) < FILLS and next(self._fills, False):
            self._filling.append(self._position)

    def _catch_up(self) -> Iterator[bool]:
        store, tables = self._store, list(self._store.tables.values())
        blocks = [(table, block) for table in tables for block in range(len(table.shard.blocks))]
        for done, (table, block) in enumerate(blocks):
            self.progress = done / len(blocks)
            if store.tables.get(table.id) is table:
                self._copy(table, block)
                yield True
        while self._waiting:  # a device delivers in order, so earlier replies may be on their way
            yield True
        for table in store.tables.values():
            for session, cursor in table.cursors.items():
                for block, reply in cursor.replies.items():
                    self.send(ops.Reply(table.id, session, block, reply))
        self.send(ops.Whole())
        self._whole_at = self._position

    def _copy(self, table: Table, block: int) -> None:
        shard, (start, stop) = table.shard, table.shard.blocks[block]
        shard.settle(block)
        if isinstance(shard, RowShard):
            shard.make_block(block)
            self.send(ops.Counts(table.id, block, shard.counts[shard.span(block)].tobytes()))
        arrays = shard.arrays | ({ops.SUM: table.accumulator.sum} if table.accumulator else {})
        for number, array in arrays.items():
            self._advance(size := (stop - start) * shard.layout.master.itemsize)
            self._waiting.append(frame := list[bytes]())
            header = pack(DATA, number, table.id, 0, block, size, 0)
            self._store.backend.fetch(array, start, stop, partial(self._fetched, frame, header))

    def _fetched(self, frame: list[bytes], header: bytes, values: NDArray[Any]) -> None:
        frame.append(header + values.tobytes())
        while self.stream and self._waiting and self._waiting[0]:
            self.stream.write(self._waiting.popleft()[0])
            self.stream.flush()
