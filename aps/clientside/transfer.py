"""One table's writes to and reads from one shard: the coroutines that the queue runs."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from aps.base.errors import EvictedError, NonFiniteError, ProtocolError
from aps.clientside.data_link import DataLink
from aps.clientside.residual import Residual
from aps.clientside.window import Window
from aps.clientside.writes_and_reads import Fragment, Read, Write
from aps.coq import CoQueue, Operation, QueuedCoroutine, Signal, turn
from aps.protocol import frames, packing
from aps.protocol.frames import EXCHANGE, GRAD, MANNER, SKIP, pack
from aps.protocol.messages import Refused, Terms
from aps.shards import Shard
from aps.spec.layout import Layout, next_in_fragment
from aps.transport.stream import Stream


class Transfer:
    """Moves one table's blocks to and from one shard, within one session.

    `RemoteTable` queues writes and reads here, and `DataLink` hands it the server's frames. At
    most one write is under way, and one read, which follows that write block by block. The
    caller's buffer is the only copy of a write, and stays ours until the server's cursor has
    passed its end. So after a hold or a reconnect, sending just goes back to the cursor.
    """

    def __init__(
        self,
        link: DataLink,
        queue: CoQueue,
        layout: Layout,
        shard: Shard,
        halvings: int,
        residual: Residual | None,
    ) -> None:
        self.link = link
        self.table = 0  # its number, from `open` on
        self.residual = residual  # if gradients are compressed
        self.answered = 0
        self.version = 0  # the least of the blocks', at the last pull
        self.staleness = 0
        self.tail: tuple[QueuedCoroutine, ...] = ()  # what the next write must wait for
        self._before_read: tuple[QueuedCoroutine, ...] = ()  # and the next read
        self._queue = queue
        self._shard, self._spans = (
            shard,
            (blocks := [] if layout.by_row else layout.blocks(shard, halvings)),
        )
        self._stripes = [start // layout.stripe for start, _ in blocks]
        self._pieces = [layout.pieces(start, stop) for start, stop in blocks]
        self._lengths = [(stop - start) * layout.itemsize for start, stop in blocks]

        self._sequence = 0  # of the latest write begun
        self._next = 0  # its next block to send
        self._cursor = (1, 0)  # the sequence and the block that the server expects next
        self._credit = 0  # blocks that the server will take past its cursor
        self._window = Window(layout.window(shard, halvings))
        self._refused: Refused | None = None
        self._acknowledged = Signal(queue)
        self._unseen = 0  # version - sequence at the last pull: updates that weren't ours

        self._reading: Read | None = None
        self._ticket = 0  # tells its blocks from those of a read that was cancelled
        self._pulled = 0  # its next block
        self._oldest = 0  # the least version so far
        self._stage: list[memoryview] | None = None  # of the block that is arriving, if wanted
        self._arrived = Signal(queue)

    def open(self, table: int) -> None:
        """Let queued work move, now that the lead has given the table's number."""
        self.table = table
        self.link.add(table, self)

    def queue_write(
        self, operation: Operation, write: Write, gate: tuple[QueuedCoroutine, ...]
    ) -> None:
        self._before_read = gate or self.tail
        self.tail = (
            self._queue.put(self._write(write), operation, self._before_read, None, write),
        )

    def queue_read(
        self, operation: Operation, read: Read, gate: tuple[QueuedCoroutine, ...]
    ) -> None:
        # However urgent it is, it must not start before the write that it follows has.
        priority = operation.priority
        if self.tail and not self.tail[0].done:
            priority = min(priority, self.tail[0].priority)
        work = (
            self._collect(read, operation.priority)
            if read.source == frames.REPLIES
            else self._read(read, operation.priority)
        )
        job = self._queue.put(work, operation, self._before_read + gate, priority, read)
        self.tail, self._before_read = (*self.tail[:1], job), (job,)

    def forget(self, read: Read) -> None:
        """End a cancelled read, and stop its block from landing any further."""
        if self._reading is read:
            self.link.discard_arriving(self)
            self._reading = self._stage = None
            self._arrived.fire()

    def succeed(self, others: "Sequence[Transfer]", sequence: int | None) -> None:
        """Take the place of a table's transfers, after a move. The next write has `sequence`."""
        self._sequence = sequence - 1 if sequence else max(each._sequence for each in others)
        self._unseen = min(each._unseen for each in others)
        self.version = min(each.version for each in others)
        self.staleness = max(each.staleness for each in others)

    def saw(self, version: int) -> None:
        """Note that the caller has this version, which follows all our writes so far."""
        self.version, self._unseen = version, version - self._sequence

    async def _write(self, write: Write) -> None:
        if write.refused and not write.owed:
            return
        self._sequence = write.sequence = sequence = self._sequence + 1
        self._next, link, blocks, window = 0, self.link, self._blocks(write), self._window
        # The server keeps only a window of replies, so an exchange waits for them to arrive.
        answered = write.kind == EXCHANGE and not write.refused
        if answered:
            self._pulled = 0
        pacer = write.pacer
        while self._cursor[0] <= sequence:
            block, stream = max(self._next, self._cursor[1]), link.stream
            if (
                block >= blocks  # all are sent
                or (in_flight := block - self._cursor[1]) >= self._credit
                or in_flight >= window.size
                or (answered and block >= self._pulled + window.least)
            ):
                await self._acknowledged
            elif pacer and pacer.is_ahead(block / blocks):
                await pacer.moved
            elif not stream or stream.blocked:
                await link.writable
                link.offer_room()
            else:
                self._send(stream, write, block)
                if pacer:
                    pacer.note(self, self._next / blocks)
                if blocks > window.least:
                    window.on_send(block, self._cursor[1])
                await (turn() if self._next < blocks else self._acknowledged)
        if pacer:
            pacer.note(self, 1)
        if self._refused and self._refused.sequence == sequence:
            error = self._refused.refusal.error(link.address)
            if self.residual and not isinstance(error, NonFiniteError):
                # Or part of a refused gradient would follow later
                self.residual.forget(self._shard.offset, sum(self._shard))
            raise error

    def _blocks(self, write: Write) -> int:
        return len(self._lengths)

    def _announce(self, stream: Stream, write: Write, block: int, absent: frozenset[int]) -> int:
        """Do what goes before each block. Returns the version for its header."""
        if not self._next and (absent or write.terms):
            where = {"table": self.table, "sequence": self._sequence, "absent": absent}
            stream.write(frames.message(replace(write.terms or Terms(), **where)))
        self._next = block + 1
        if write.seen is not None:
            return write.seen
        # What this write would meet if nobody else had written since our pull
        return max(self._unseen + self._sequence - 1, 0)

    def _send(self, stream: Stream, write: Write, block: int) -> None:
        table, sequence, pieces = self.table, self._sequence, self._pieces[block]
        absent = frozenset[int]() if write.refused else write.source.absent
        seen, residual = self._announce(stream, write, block, absent), self.residual
        if (
            write.refused
            or (absent and all(piece.tensor in absent for piece in pieces))
            or (write.fragment and not self._is_in(write.fragment, block))
        ):
            stream.write(pack(SKIP, 0, table, sequence, block, 0, seen))
            return
        if (
            residual
            and write.is_gradient
            and (packed := residual.pack(sequence, self._spans[block], write.source))
        ):
            header = pack(GRAD, residual.form, table, sequence, block, len(packed), seen)
            stream.push(header, [memoryview(packed)], len(packed), False)
            stream.flush()  # however small it is, since the next takes a while to pack
            return
        length = self._lengths[block]
        header = pack(write.kind, 0, table, sequence, block, length, seen)
        stream.push(header, write.source.read(pieces), length, not (absent or write.source.staged))

    def _is_in(self, fragment: Fragment, block: int) -> bool:
        return self._stripes[block] % fragment.stride == fragment.first

    def _begin_read(self, read: Read, first: int) -> None:
        self._reading, self._pulled, self._ticket = read, first, (self._ticket + 1) % 2**32
        self._oldest = 2**64

    async def _collect(self, replies: Read, priority: int) -> None:
        """Read an exchange's replies, and tell the server that a move needn't wait for them."""
        await self._read(replies, priority)
        self.answered = self._sequence
        self.link.say_answered(self.table)

    async def _read(self, read: Read, priority: int) -> None:
        first, manner = 0, b""
        if read.fragment or read.halved:
            fragment, blocks = read.fragment or Fragment(0, 1), len(self._stripes)
            first = next((b for b in range(blocks) if self._is_in(fragment, b)), blocks)
            manner = MANNER.pack(fragment.stride, read.halved)
        if not read.target or first >= len(self._lengths):
            return
        self._begin_read(read, first)
        asked, link = None, self.link
        while self._pulled < len(self._lengths):
            if not read.target:
                return
            if not link.stream or not self.table:
                await self._acknowledged
                continue
            if link.stream is not asked:
                asked = link.stream
                where = self.table, self._sequence, self._pulled
                asked.write(frames.pull(*where, priority, self._ticket, read.source, manner))
            await self._arrived
        self._reading = None
        self.saw(self._oldest)

    def on_ack(self, sequence: int, block: int, credit: int, staleness: int) -> None:
        if (sequence, block) != self._cursor:
            if (sequence, block) < self._cursor:  # a backup has had to take over with no record
                lost = f"server {self.link.address} lacks writes that its shard had acknowledged"
                return self.link.fail(
                    EvictedError(f"{lost}; the next call joins again", server=self.link.address)
                )
            self.link.trouble = 0.0
        self._cursor, self._credit = (sequence, block), credit
        if self.residual:
            done = sum(self._shard) if sequence > self._sequence else self._spans[block][0]
            self.residual.acknowledge(self._shard.offset, done)
        if not credit:  # held: what was sent past the cursor has been dropped
            self._next = 0
        if credit and block:
            self._window.on_ack(block)
        else:
            self._window.interrupt()
        if sequence > self._sequence:
            self.staleness = staleness
        return self._acknowledged.fire()

    def on_refused(self, refused: Refused) -> None:
        self._refused = refused

    def on_new_stream(self) -> None:
        self._credit = self._next = 0
        self._window = Window(self._window.least)
        self._arrived.fire()

    def landing(self, ticket: int, block: int, length: int) -> list[memoryview]:
        if ticket != self._ticket or not self._reading or not self._reading.target:
            self._stage = None
            return frames.nowhere(length)
        if block != self._pulled:
            raise ProtocolError(f"block {block} of {length} bytes was not asked for")
        self._stage = self._stage_for(self._reading, block, length)
        return self._stage.copy()

    def on_data(self, version: int) -> None:
        if (stage := self._stage) is None or not (read := self._reading) or not read.target:
            return
        self._oldest, self._stage, self.link.trouble = min(version, self._oldest), None, 0.0
        self._landed(read, stage)

    def _stage_for(self, read: Read, block: int, length: int) -> list[memoryview]:
        assert read.target
        whole = length * read.target.layout.itemsize // 2 if read.halved else length
        if self._lengths[block : block + 1] != [whole]:
            raise ProtocolError(f"block {block} of {length} bytes was not asked for")
        if read.halved:
            return [np.empty(length, np.uint8).data]
        return read.target.landing(self._pieces[block])

    def _landed(self, read: Read, stage: list[memoryview]) -> None:
        assert read.target
        if read.halved:
            values = packing.from_bfloat16(np.frombuffer(stage[0], np.uint16))
            read.target.fill(self._pieces[self._pulled], values)
        elif read.target.staged:
            read.target.landed(self._pieces[self._pulled], stage)
        if read.fragment:
            self._pulled = next_in_fragment(self._stripes, self._pulled, read.fragment.stride)
        else:
            self._pulled += 1
        if read.source == frames.REPLIES:
            self._acknowledged.fire()
        if self._pulled >= len(self._lengths):
            self._arrived.fire()
