"""Reading the pieces of a shard that another placement puts elsewhere. Nothing here changes it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.base.errors import ProtocolError, UnavailableError
from aps.kernels.base import Rows
from aps.protocol import messages as m
from aps.spec.placement import Placement
from aps.store.rows import Changes, RowShard
from aps.store.staging import SUM, DensePiece, RowPiece
from aps.store.store import Store
from aps.store.table import Table

STAMP_BITS = 32  # of a clock. The rest are the shard's epoch, since a backup has no stamps.

Lender = Callable[[Callable[[NDArray[Any]], None]], None]


async def dense_piece(store: Store, table: Table, start: int, stop: int) -> DensePiece:
    """The range must lie within one block, and the store must be frozen."""
    shard, gathers = table.shard, table.accumulator
    first, last = start - shard.part.offset, stop - shard.part.offset
    if not 0 <= first < last <= shard.part.size or last > shard.blocks[shard.block_at(first)][1]:
        raise ProtocolError(f"table {shard.name!r} has no such range here", table=shard.name)
    shard.settle(block := shard.block_at(first))
    tally = gathers.tallies.get(block) if gathers else None
    arrays = shard.arrays | ({SUM: gathers.sum} if gathers and tally and tally.begun else {})
    copies = {n: _copy(partial(store.backend.fetch, a, first, last)) for n, a in arrays.items()}
    runs = ((max(a, start), min(b, stop), steps) for a, b, steps in shard.steps_in(block))
    steps = [run for run in runs if run[0] < run[1]]
    return DensePiece(table.id, start, stop, {n: await c for n, c in copies.items()}, steps, tally)


async def row_piece(
    table: Table, asked: m.Fetch, placement: Placement, epoch: int
) -> tuple[RowPiece, int, int]:
    """At most a block of rows. Also returns how far through the range that is, and the clock."""
    shard = table.shard
    assert isinstance(shard, RowShard)
    if asked.since and (asked.since >> STAMP_BITS != epoch or not shard.changes):
        raise UnavailableError("a server has failed over while its rows were being copied")
    changes = shard.changes = shard.changes or Changes(shard.counts.size)
    rows, reached = _wanted(shard, changes, asked, placement)
    ids, counts, clock = shard.ids(rows), shard.counts[rows], epoch << STAMP_BITS | changes.now()
    numbers = shard.arrays if rows.size else ()
    copies = {number: _copy(partial(shard.read_rows, number, rows)) for number in numbers}
    arrays = {number: await copy for number, copy in copies.items()}
    return RowPiece(table.id, _bytes(ids), _bytes(counts), arrays), reached, clock


def _wanted(
    shard: RowShard, changes: Changes, asked: m.Fetch, placement: Placement
) -> tuple[Rows, int]:
    """It looks at a longer stretch each time, since few rows may have changed."""
    start, stop = asked.start, min(asked.stop, shard.counts.size)
    since = asked.since % 2**STAMP_BITS
    found, most = [np.empty(0, np.int64)], shard.layout.rows_per_block
    stretch = most
    while start < stop and sum(map(len, found)) < most:
        end = min(start + stretch, stop)
        changed = start + np.flatnonzero(changes.stamps[start:end] >= since)
        found.append(changed[placement.locate(shard.ids(changed))[0] == asked.server])
        start, stretch = end, 2 * stretch
    if (rows := np.concatenate(found)).size > most:
        return rows[:most], int(rows[most])
    return rows, start if start < stop else asked.stop


def _copy(lend: Lender) -> "asyncio.Future[memoryview]":
    copy = asyncio.get_running_loop().create_future()
    lend(lambda values: None if copy.done() else copy.set_result(_bytes(values.copy())))
    return copy


def _bytes(array: NDArray[Any]) -> memoryview:
    return array.view(np.uint8).data
