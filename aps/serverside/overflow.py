"""Noticing that a rule's own arithmetic has left NaN or infinity in a table.

Checking each update would slow every step. So a server reads a little of its shards at each tick,
and a checkpoint reads them all.
"""

import itertools
import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.protocol import reports
from aps.spec.layout import FLOATS
from aps.store.store import Store
from aps.store.table import Table

log = logging.getLogger("aps")

BYTES_PER_TICK = 2 * 2**20
BYTES_PER_TABLE = 16 * 1024  # what visiting one costs, however small
ROUNDS_TO_INFINITY = {"float16": 65520.0, "bfloat16": 3.3961775e38}  # servers keep these wider
SHOWN = 16


class Overflows:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._found: dict[int, dict[tuple[int, int], str]] = {}  # tensors, by table, array, block
        self._scanned: dict[int, int] = {}  # by table, the sum of its blocks' versions then
        self._sweep: Iterator[int] = iter(())
        self._swept_at: object = None

    def report(self) -> list[reports.OverflowReport]:
        tables = self._store.tables
        return [
            reports.OverflowReport(tables[table].shard.name, next(iter(blocks.values())))
            for table, blocks in self._found.items()
            if table in tables
        ][:SHOWN]

    def tick(self, activity: object) -> None:
        """Read on. `activity` is any value that changes when a table may have."""
        budget = BYTES_PER_TICK
        for cost in self._sweep:
            if (budget := budget - cost) <= 0:
                return
        if activity != self._swept_at:
            self._sweep, self._swept_at = self._read_changed(), activity

    def check(self, table: Table, array: int, block: int, values: NDArray[Any]) -> bool:
        """Return whether these values of the block are sound. The first that aren't are logged."""
        shard, layout = table.shard, table.shard.layout
        bound = math.inf if array else ROUNDS_TO_INFINITY.get(layout.dtype, math.inf)
        if layout.dtype not in FLOATS or (-bound < values.min() and values.max() < bound):
            return True
        first = shard.blocks[block][0] + int((np.abs(values) < bound).argmin())
        tensor = layout.names[0 if layout.by_row else layout.tensor_at(shard.part.offset + first)]
        if not self._found:
            log.error(
                "tensor %r of table %r has overflowed on this server, and %s NaN or infinity; "
                "lower the learning rate, and start again from the last sound checkpoint",
                tensor,
                shard.name,
                "its rule's state holds" if array else "holds",
            )
        self._found.setdefault(table.id, {})[array, block] = tensor
        return False

    def _read_changed(self) -> Iterator[int]:
        """Yield the bytes that each step has cost."""
        for table in list(self._store.tables.values()):
            shard, version = table.shard, sum(table.shard.versions)
            yield BYTES_PER_TABLE
            if self._scanned.get(table.id) != version:
                self._scanned[table.id] = version
                for block, array in itertools.product(range(len(shard.blocks)), shard.arrays):
                    shard.read(block, partial(self._recheck, table, array, block), array)
                    yield shard.lengths[block]

    def _recheck(self, table: Table, array: int, block: int, values: NDArray[Any]) -> None:
        if self.check(table, array, block, values) and (blocks := self._found.get(table.id)):
            blocks.pop((array, block), None)  # `send_param` has mended it
            if not blocks:
                del self._found[table.id]
