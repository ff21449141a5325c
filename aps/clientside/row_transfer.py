"""Writes to and reads from a shard of rows. Each has as many blocks as their rows need."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.arrays.ids import Ids
from aps.base.errors import ProtocolError
from aps.base.limits import WINDOW
from aps.clientside.transfer import Transfer
from aps.clientside.writes_and_reads import Read, Write
from aps.protocol import frames
from aps.protocol.frames import MORE, SKIP, pack
from aps.transport.stream import Stream

Batch = tuple[NDArray[np.int64], NDArray[Any]]  # a block's rows, by the shard's numbers; values


def _no_ids() -> Ids:
    return np.empty(0, np.int64)


@dataclass(slots=True)
class RowWrite(Write):
    ids: Ids = field(default_factory=_no_ids)
    batches: dict[Transfer, list[Batch]] = field(default_factory=dict)


@dataclass(slots=True)
class RowRead(Read):
    ids: Ids = field(default_factory=_no_ids)
    batches: dict[Transfer, list[Batch]] = field(default_factory=dict)


class RowTransfer(Transfer):
    """A `Transfer` whose blocks are batches of rows. A read asks for each batch by its ids."""

    _landing: Sequence[Batch] = ()  # of the read that is under way

    def _blocks(self, write: Write) -> int:
        assert isinstance(write, RowWrite)
        return max(len(write.batches[self]), 1)

    def _send(self, stream: Stream, write: Write, block: int) -> None:
        assert isinstance(write, RowWrite)
        seen, batches = self._announce(stream, write, block, frozenset()), write.batches[self]
        if not batches:
            stream.write(pack(SKIP, 0, self.table, self._sequence, block, 0, seen))
            return
        rows, values = batches[block]
        length, form = rows.nbytes + values.nbytes, MORE * (block + 1 < len(batches))
        header = pack(write.kind, form, self.table, self._sequence, block, length, seen)
        stream.push(header, [_bytes(values), _bytes(rows)], length, False)

    async def _read(self, read: Read, priority: int) -> None:
        assert isinstance(read, RowRead)
        if not read.target or not (batches := read.batches[self]):
            return
        self._begin_read(read, 0)
        self._landing, link, asked, ahead = batches, self.link, None, 0
        while self._pulled < len(batches):
            if not read.target:
                return
            if not link.stream or not self.table:
                await self._acknowledged
                continue
            if link.stream is not asked:
                asked, ahead = link.stream, self._pulled
            unasked, ahead = ahead, min(self._pulled + WINDOW, len(batches))
            for block in range(unasked, ahead):
                rows, where = _bytes(batches[block][0]), (self.table, self._sequence, block)
                asked.write(frames.pull_rows(*where, priority, self._ticket, len(rows)), rows)
            await self._arrived
        self._reading, self._landing = None, []
        self.saw(self._oldest)

    def _stage_for(self, read: Read, block: int, length: int) -> list[memoryview]:
        if block >= len(self._landing) or length != self._landing[block][1].nbytes:
            raise ProtocolError(f"block {block} of {length} bytes was not asked for")
        return [_bytes(self._landing[block][1])]

    def _landed(self, read: Read, stage: list[memoryview]) -> None:
        self._pulled += 1
        self._arrived.fire()


def _bytes(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
