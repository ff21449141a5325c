"""A table of rows as one session sees it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.arrays.buffer import Buffer
from aps.arrays.host import Tensor, on_host
from aps.arrays.ids import Distinct, Ids
from aps.base.errors import NonFiniteError
from aps.clientside.row_transfer import Batch, RowRead, RowTransfer, RowWrite
from aps.clientside.table import RemoteTable
from aps.clientside.transfer import Transfer
from aps.clientside.writes_and_reads import Read, Write
from aps.coq import Operation, QueuedCoroutine
from aps.protocol import messages as m
from aps.protocol.frames import GRAD


class RemoteRows(RemoteTable):
    """A `RemoteTable` that is written and pulled by row, for the key-value store.

    Its `Buffer`s each have one tensor, with a row for each id. A repeated id travels once.
    """

    _transfer_type = RowTransfer
    # The end of the last pull, whose array a write may be from
    _filled: tuple[QueuedCoroutine, ...] = ()

    async def fill(self) -> None:
        """Have the servers give every row its first values, and then open the table to others."""
        await self.session.ask_all(m.Fill(self.id))
        await self.session.decide(m.Initialised(self.id))

    def write_rows(self, operation: Operation, ids: Ids, write: RowWrite, check: bool) -> None:
        self._write_counts[self.attached.table] += 1
        write.table, write.ids, write.check_finite = self, ids, check
        self._queue_write(operation, write)

    def pull_rows(self, operation: Operation, ids: Ids, target: Buffer) -> None:
        self._queue_read(operation, read := RowRead(target, table=self, ids=ids))
        operation.on_cancel.append(partial(self._cancel, read))

    def _queue_write(self, operation: Operation, write: Write) -> None:
        assert isinstance(write, RowWrite)
        sort = self._when_settled(write.source, partial(self._sort, write))
        earlier = [
            *self._filled,
            *(queued for transfer in self._transfers for queued in transfer.tail),
        ]
        gate = (self._queue.put(sort, operation, earlier, work=write),)
        for transfer in self._transfers:
            transfer.queue_write(operation, write, gate)

    def _queue_read(self, operation: Operation, read: Read) -> None:
        assert isinstance(read, RowRead)
        distinct, layout = self._distinct(read.ids), self.layout
        found = np.empty((distinct.size, layout.width), layout.element)
        read.batches = self._batches(distinct, found)
        for transfer in self._transfers:
            transfer.queue_read(operation, read, ())
        spread = self._when_settled(read.target, partial(_spread, read, distinct, found))
        earlier = [*self._filled, *(transfer.tail[-1] for transfer in self._transfers)]
        self._filled = (self._queue.put(spread, operation, earlier, work=read),)

    async def _when_settled(self, buffer: Buffer | None, work: Callable[[], None]) -> None:
        if buffer and buffer.sides:
            await self._settle(buffer)
        work()

    def _sort(self, write: RowWrite) -> None:
        distinct, layout = self._distinct(ids := write.ids), self.layout
        given = np.frombuffer(_only(write.source).read(0, ids.size * layout.width), layout.element)
        given = given.reshape(ids.size, layout.width)
        values = distinct.sums(given, layout.master) if write.kind == GRAD else distinct.last(given)
        if write.check_finite and not write.sequence and not on_host(values).finite():
            raise NonFiniteError(
                f"the rows for table {write.source.table!r} hold NaN or infinity, or a repeated "
                "id's sum overflows, so nothing was sent; skip this step, or lower the "
                "learning rate",
                table=self.name,
                tensor=layout.names[0],
            )
        write.batches, write.refused = self._batches(distinct, values), False

    def _distinct(self, ids: Ids) -> Distinct:
        return Distinct(ids.reshape(-1), self.session.placement, self.layout.shapes[0][0])

    def _batches(self, distinct: Distinct, values: NDArray[Any]) -> dict[Transfer, list[Batch]]:
        batches, lists = {}, dict(zip(self.session.links, distinct.by_server(), strict=True))
        for transfer in self._transfers:
            rows, start = lists[transfer.link]
            ours = values[start : start + rows.size]
            count = math.ceil(rows.size / self.layout.rows_per_block)
            stride = math.ceil(rows.size / count) if count else 1  # blocks of like size
            spans = (slice(at, at + stride) for at in range(0, rows.size, stride))
            batches[transfer] = [(rows[span], ours[span]) for span in spans]
        return batches


def _spread(read: RowRead, distinct: Distinct, found: NDArray[Any]) -> None:
    if read.target:
        tensor = _only(read.target)
        view = tensor.landing(0, size := math.prod(tensor.shape))
        distinct.spread(found, np.frombuffer(view, found.dtype).reshape(-1, found.shape[1]))
        tensor.landed(0, size, view)


def _only(buffer: Buffer) -> Tensor:
    [tensor] = buffer.tensors
    assert tensor
    return tensor
