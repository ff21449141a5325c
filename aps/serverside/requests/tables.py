"""Requests about this server's own part of the tables."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from aps.base import runtime
from aps.base.errors import ProtocolError
from aps.protocol import messages as m
from aps.protocol.job import evicted
from aps.serverside.backup.ops import Skip
from aps.serverside.checkpoint.restorer import caught_up
from aps.serverside.replica import Replica
from aps.serverside.requests.watches import watch
from aps.store.dense import DenseShard
from aps.store.rows import RowShard
from aps.store.store import Needs

# A message, or work that will give one, or None if the answer is sent some other way
Answer = m.Message | Coroutine[Any, Any, m.Message | None] | None
ASKED = m.Prepare | m.Fill | m.Places | m.Furthest | m.Watch | m.CountSteps


class TableRequests:
    def __init__(self, replica: Replica, send: Callable[[int, int, m.Message], None]) -> None:
        self._replica, self._store, self._send = replica, replica.store, send
        self._compiler = runtime.current().worker_thread("aps-compile")

    def takes(self, body: m.Message) -> bool:
        trial = isinstance(body, m.Change) and body.trial
        return trial or isinstance(body, ASKED)

    def answer(self, session: int, number: int, body: m.Message) -> Answer:
        store = self._store
        match body:
            case m.Prepare():
                return self._compile(store.check(body.table))
            case m.Configure() | m.Default() | m.Equip() | m.ClearState():
                return self._compile(store.check(body))
            case m.Fill():
                return self._fill(store.table(body.table).shard)
            case m.Places():
                return (
                    self._skip_later(session, body) if store.frozen else self._skip(session, body)
                )
            case m.Furthest():
                return m.Furthest(store.round_index.furthest(session))
            case m.CountSteps():
                table = store.table(body.table)
                return table.steps_of(body.rank) if table.shard.blocks else m.Done()
            case m.Watch():
                if session not in store.sessions:
                    raise evicted()
                watch(self._send, session, number, body.version, store.table(body.table))
                return None
        raise ProtocolError(f"{type(body).__name__} is no request about a table")

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)

    def _skip(self, session: int, body: m.Places) -> m.Places | None:
        if body.generation != self._store.placement.generation:
            return None
        self._replica.apply(Skip(session, body.rounds))
        return m.Places(self._store.rounds_passed(session))

    async def _skip_later(self, session: int, body: m.Places) -> m.Message | None:
        """Skipping may close a round, which would change what a move is copying."""
        while self._store.frozen:
            await asyncio.sleep(0.01)
        return self._skip(session, body)

    async def _compile(self, needs: Needs) -> m.Done:
        await asyncio.wrap_future(self._compiler.submit(needs.compile, self._store.backend))
        return m.Done()

    async def _fill(self, shard: DenseShard) -> m.Done:
        if isinstance(shard, RowShard):
            for block in range(len(shard.blocks)):
                shard.make_block(block)
                await caught_up(self._store.backend)
        return m.Done()
