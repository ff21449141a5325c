"""Requests that are answered when a table changes."""

from collections.abc import Callable
from functools import partial

from aps.base.errors import LimitError
from aps.protocol import messages as m
from aps.store.table import DATA_CONNECTION, Table

WATCHES = 256


def watch(
    send: Callable[[int, int, m.Message], None],
    session: int,
    number: int,
    version: int,
    table: Table,
) -> None:
    last = len(table.shard.blocks) - 1  # the last block is the last to change
    if last < 0 or (table.shard.versions[-1] > version and table.readable(session, last)):
        send(session, number, m.Done())
        return
    table.watchers[session, number] = partial(watch, send, session, number, version)
    requests = [n for s, n in table.watchers if s == session and n != DATA_CONNECTION]
    if len(requests) > WATCHES:  # the oldest has most likely been cancelled
        del table.watchers[session, min(requests)]
        refusal = LimitError(f"a client can wait for a table only {WATCHES} times at once")
        send(session, min(requests), m.Refusal.of(refusal))
