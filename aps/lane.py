"""One table's transfers to and from one shard: the coroutines that the queue runs.

A lane has at most one write under way, and one pull, which follows that write block by block.
The caller's buffer is the only copy of a write, and stays ours until the server's cursor has
passed its end. So after a hold or a reconnect, the lane just goes back to the cursor.
"""

from aps.arrays.buffer import Buffer
from aps.coq import CoQueue, Job, Operation, Signal, turn
from aps.errors import ProtocolError
from aps.layout import Layout
from aps.link import Link
from aps.protocol import frames
from aps.protocol.frames import PULL, SKIP, pack
from aps.protocol.messages import Refused, Terms
from aps.shards import Shard
from aps.transport.tcp import SMALL, Stream


class Pull:
    """Where pulled blocks go. With no target, they are dropped."""

    __slots__ = ("target",)

    def __init__(self, target: Buffer) -> None:
        self.target: Buffer | None = target


class Lane:
    def __init__(self, link: Link, queue: CoQueue, layout: Layout, shard: Shard) -> None:
        self.link = link
        self.table = 0  # its number, which the lead gives
        self.version = 0  # the least of the blocks', at the last pull
        self.staleness = 0
        self.tail: tuple[Job, ...] = ()  # what the next write must wait for
        self._before_pull: tuple[Job, ...] = ()  # and the next pull
        self._queue = queue
        blocks = layout.blocks(shard)
        self._pieces = [layout.pieces(start, stop) for start, stop in blocks]
        self._lengths = [(stop - start) * layout.itemsize for start, stop in blocks]

        self._sequence = 0  # of the latest write begun
        self._next = 0  # its next block to send
        self._cursor = (1, 0)  # the server's
        self._credit = 0
        self._refused: Refused | None = None
        self._acknowledged = Signal(queue)
        self._unseen = 0  # version - sequence at the last pull: updates that weren't ours

        self._pull: Pull | None = None
        self._pulled = 0  # blocks
        self._oldest = 0  # their least version
        self._stage: list[memoryview] = []
        self._arrived = Signal(queue)

    def queue_write(
        self, operation: Operation, kind: int, source: Buffer, gate: tuple[Job, ...]
    ) -> None:
        self._before_pull = gate or self.tail
        write = self._write(operation, kind, source)
        self.tail = (self._queue.put(write, operation, self._before_pull),)

    def queue_pull(self, operation: Operation, pull: Pull, gate: tuple[Job, ...]) -> None:
        job = self._queue.put(self._read(pull), operation, self._before_pull + gate)
        self.tail, self._before_pull = (*self.tail[:1], job), (job,)

    def forget(self, pull: Pull) -> None:
        """Stop a cancelled pull's block from landing any further."""
        if self._pull is pull and self.link.arriving is self and self.link.stream:
            self.link.stream.parser.discard()

    def saw(self, version: int) -> None:
        """Note that the caller has this version, which follows all our writes so far."""
        self.version, self._unseen = version, version - self._sequence

    async def _write(self, operation: Operation, kind: int, source: Buffer) -> None:
        if operation.error:  # its gate refused it
            return
        self._sequence = sequence = self._sequence + 1
        self._next, link = 0, self.link
        while self._cursor[0] <= sequence:
            block, stream = max(self._next, self._cursor[1]), link.stream
            if block >= min(self._cursor[1] + self._credit, len(self._lengths)):
                await self._acknowledged
            elif not stream or stream.blocked:
                await link.writable
            else:
                self._send(stream, kind, source, block)
                await (turn() if self._next < len(self._lengths) else self._acknowledged)
        if self._refused and self._refused.sequence == sequence:
            raise self._refused.refusal.error(link.address)

    def _send(self, stream: Stream, kind: int, source: Buffer, block: int) -> None:
        table, sequence, pieces = self.table, self._sequence, self._pieces[block]
        if source.absent and not self._next:
            stream.write(frames.message(Terms(table, sequence, source.absent)))
        self._next = block + 1
        if source.absent and all(piece.tensor in source.absent for piece in pieces):
            stream.write(pack(SKIP, 0, table, sequence, block, 0, self._seen()))
            return
        length = self._lengths[block]
        header = pack(kind, 0, table, sequence, block, length, self._seen())
        stream.write(header, *source.read(pieces))
        if length >= SMALL:
            stream.flush()

    def _seen(self) -> int:
        """The version that this write would meet if nobody else had written since our pull."""
        return max(self._unseen + self._sequence - 1, 0)

    async def _read(self, pull: Pull) -> None:
        if not pull.target:
            return
        self._pull, self._pulled = pull, 0
        asked, link = None, self.link
        while self._pulled < len(self._lengths):
            if not link.stream or not self.table:
                await self._acknowledged
                continue
            if link.stream is not asked:
                asked = link.stream
                asked.write(pack(PULL, 0, self.table, self._sequence, self._pulled, 0, 0))
            await self._arrived
        self._pull = None
        if pull.target:
            self.saw(self._oldest)

    def on_ack(self, sequence: int, block: int, credit: int, staleness: int) -> None:
        if (sequence, block) != self._cursor:
            self.link.trouble = 0.0
        self._cursor, self._credit = (sequence, block), credit
        if not credit:  # held: what was sent past the cursor has been dropped
            self._next = 0
        if sequence > self._sequence:
            self.staleness = staleness
        self._acknowledged.fire()

    def on_refused(self, refused: Refused) -> None:
        self._refused = refused

    def on_new_stream(self) -> None:
        self._credit = self._next = 0
        self._arrived.fire()

    def landing(self, block: int, length: int) -> list[memoryview]:
        if not self._pull or block != self._pulled or self._lengths[block : block + 1] != [length]:
            raise ProtocolError(f"block {block} of {length} bytes was not asked for")
        if not (target := self._pull.target):
            return frames.nowhere(length)
        self._stage = target.landing(self._pieces[block])
        return self._stage.copy()

    def on_data(self, version: int) -> None:
        if self._pull and (target := self._pull.target) and target.staged:
            target.landed(self._pieces[self._pulled], self._stage)
        if not self._pulled or version < self._oldest:
            self._oldest = version
        self._pulled += 1
        self.link.trouble = 0.0
        if self._pulled == len(self._lengths):
            self._arrived.fire()
