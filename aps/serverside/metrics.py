"""A server's readings of its own work. Nothing is added up until somebody asks."""

import heapq
import time
from collections import defaultdict

from aps.base import limits, runtime
from aps.base.meter import Stopwatch
from aps.protocol import reports
from aps.store.sample import Sample
from aps.store.store import Store
from aps.store.table import Table


class Metrics:
    """One primary's totals, and its part of a survey.

    Each `DataConnection` and its `Outflow` add to the totals, and the `Primary` reads them. A new
    primary, or one that goes back to a checkpoint, starts from zero.
    """

    def __init__(self, store: Store) -> None:
        self.received = self.sent = 0
        self.staleness = defaultdict[str, dict[int, int]](lambda: defaultdict(int))  # by group
        self.blocked = defaultdict[int, Stopwatch](Stopwatch)  # by session
        self._store = store

    def forget(self, session: int) -> None:
        self.blocked.pop(session, None)

    def read(self, *, sample: bool) -> reports.ShardReport:
        """With `sample`, the tables shown also measure their next gradient."""
        store = self._store
        shown = heapq.nlargest(
            limits.TABLES_SHOWN, store.tables.values(), key=lambda table: table.shard.layout.size
        )
        tensors = limits.TENSORS_SHOWN
        for table in shown if sample else ():
            if table.shard.rules and tensors > 0:
                table.sample = table.sample or Sample(table.shard)
                table.sample.arm(tensors)
                tensors -= len(table.shard.layout.names)
        return reports.ShardReport(
            clock=runtime.now(),
            busy=time.process_time(),
            device=store.backend.name,
            memory=store.used,
            max_memory=store.max_memory,
            received=self.received,
            sent=self.sent,
            table_count=len(store.tables),
            tables=list(map(self._table, shown)),
            groups={table.group: self._activity(table) for table in self._most_written()},
            blocked={session: watch.seconds for session, watch in self.blocked.items()},
        )

    def _table(self, table: Table) -> reports.TableReport:
        shard = table.shard
        return reports.TableReport(
            shard.name,
            table.group,
            shard.layout.dtype,
            shard.layout.size,
            table.memory,
            _version(table),
            sorted({kind for kind, _ in shard.allowed}),
            table.sample.squares if table.sample else {},
            shard.layout.shapes[0][0] if shard.layout.by_row else 0,
        )

    def _most_written(self) -> list[Table]:
        """One table of each group, and one that is trained if there is any."""
        ranked = sorted(
            (table for table in self._store.tables.values() if table.shard.blocks),
            key=lambda table: (
                not table.shard.layout.viewed,
                bool(table.shard.rules),
                _version(table),
            ),
        )
        return list({table.group: table for table in ranked}.values())

    def _activity(self, table: Table) -> reports.Activity:
        version, rules = _version(table), table.pushed_rules or table.shard.rules
        lr = getattr(rules[0], "lr", None) if rules else None
        return reports.Activity(
            version,
            lr(version) if callable(lr) else lr,
            self.staleness.get(table.group, {}),
            {session: max(version - cursor.pulled, 0) for session, cursor in table.cursors.items()},
        )


def _version(table: Table) -> int:
    return table.shard.versions[-1] if table.shard.versions else 0
