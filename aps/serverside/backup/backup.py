"""A backup's end of its primary: it applies each op in turn, and says how far it has got."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from aps.base.errors import ApsError, LimitError, ProtocolError
from aps.base.tasks import fault
from aps.kernels.base import Slot
from aps.protocol import messages as m
from aps.protocol.frames import ACK, ASSIGN, DATA, EXCHANGE, GRAD, PING, SKIP, Header, pack
from aps.serverside.backup import ops
from aps.serverside.replica import Replica, compile_off_loop
from aps.store import image
from aps.store.rows import RowShard
from aps.store.store import Store
from aps.transport.stream import Handler, Stream

log = logging.getLogger("aps")


class Backup(Handler):
    """The role of a server that a primary feeds. It can take over once it is `whole`.

    Changes go to its `Replica`, as they did on the primary. It first compiles what they need, so
    they wait in a queue. `on_lost` is called when the feed has ended.
    """

    def __init__(self, stream: Stream, store: Store, on_lost: Callable[[], None]) -> None:
        stream.hand_to(self)
        self.stream = stream
        self._replica = Replica(store, ops.Standing(0))
        self.whole = False
        self.frames = 0  # that it has had
        self._handed_over = False
        self._store, self._on_lost = store, on_lost
        self._queue = asyncio.Queue[ops.Op | tuple[Header, Slot | None]]()
        self._slot: Slot | None = None
        self._position = self._bytes = 0
        self._task = asyncio.create_task(self._run())

    @property
    def orphaned(self) -> bool:
        """Has its primary gone, perhaps leaving the only copy of some writes here?"""
        gone = self._handed_over or self.stream.closed
        return gone and self.may_take_over and not self.standing().saved

    @property
    def may_take_over(self) -> bool:
        return self.whole and not self.standing().out_of_step

    def standing(self) -> ops.Standing:
        return self._replica.standing

    def introduce(self, welcome: m.Welcome, hello: m.Hello) -> m.Welcome:
        """It names its shard only if it could take that over."""
        shard = self.standing() if self.may_take_over else ops.Standing(0)
        return replace(welcome, instance=shard.instance, epoch=shard.epoch)

    def resign(self) -> None:
        """This server is exiting, so it will take nothing over."""
        self.whole = False
        self.stream.send(m.Stopped())
        self.close()

    def close(self) -> None:
        """The primary has told nobody of an op that is left in the queue."""
        self._store.allowance = self._store.max_memory
        self.stream.close()
        self._task.cancel()

    def tick(self, seconds: float) -> None:
        self._acknowledge()
        self.stream.count_silence(seconds, ops.SILENT_SECONDS)

    def landing(self, header: Header) -> list[memoryview]:
        self._slot = self._store.backend.take()
        return self._slot.landing(header[5], header[1])

    def on_frame(self, header: Header) -> None:
        slot, self._slot, self.frames = self._slot, None, self.frames + 1
        if header[0] != PING:
            self._queue.put_nowait((header, slot))

    def on_message(self, number: int, body: m.Message) -> None:
        self._queue.put_nowait(ops.decode(body))

    def on_lost(self, error: Exception) -> None:
        self.close()
        self._on_lost()

    def _acknowledge(self) -> None:
        self.stream.write(pack(ACK, 0, 0, self._position, 0, 0, self._bytes))
        self.stream.flush()

    async def _run(self) -> None:
        try:
            while True:
                if isinstance(op := await self._queue.get(), tuple):
                    while self._store.backend.busy:
                        await asyncio.sleep(0.001)
                    self._write(*op)
                else:
                    await self._apply(op)
                self._position += 1
                if self._queue.empty():
                    self._acknowledge()
        except Exception as error:  # it no longer matches, so it must never take over
            refusal = error if isinstance(error, ApsError) else fault("backing up a shard", error)
            log.warning("can't back that shard up: %s", refusal)
            self.whole = False
            self.stream.fail(refusal)

    def _write(self, header: Header, slot: Slot | None) -> None:
        kind, array, number, session, block, length, seen = header
        table, self._bytes = self._store.table(number), self._bytes + length
        if kind == DATA and slot:
            table.shard.settle(block)
            gathers = table.accumulator if array == ops.SUM else None
            target = gathers.sum if gathers else table.shard.arrays[array]
            self._store.backend.assign(target, *table.shard.blocks[block], slot)
            return
        cursor = self._store.cursor(session, table)
        if kind not in (GRAD, ASSIGN, SKIP, EXCHANGE) or block != cursor.block:
            raise ProtocolError(
                f"table {table.shard.name!r} was fed a block out of turn", table=table.shard.name
            )
        self._replica.write(table, cursor, kind, slot, seen)

    async def _apply(self, op: ops.Op) -> None:
        store = self._store
        match op:
            case ops.Begin():
                store.clear()
                self._replica, self.whole = Replica(store, op.standing), False
                store.index, store.placement = op.index, op.placement
                store.allowance = op.max_memory
                store.sessions, store.rosters, store.defaults = op.sessions, op.rosters, op.defaults
            case image.TableImage():
                await self._revive(op)
            case ops.Reply():
                store.table(op.table).cursors[op.session].replies[op.block] = op.payload
            case ops.Counts() if isinstance(shard := store.table(op.table).shard, RowShard):
                shard.adopt(shard.span(op.block), np.frombuffer(op.payload, shard.counts.dtype))
            case ops.Whole():
                self.whole = True
            case ops.Handover():
                self._handed_over, self.standing().saved = True, op.saved
            case _ if isinstance(op, ops.Change):
                await self._prepare(op)  # first, since a takeover may come at any await
                self._replica.apply(op)
        if max(store.used, store.staging.store.used if store.staging else 0) > store.max_memory:
            raise LimitError("that shard needs more than this server's --max-memory")

    async def _revive(self, op: image.TableImage) -> None:
        store, description = self._store, op.description
        part = store.part(description.table.layout, description.home)
        await compile_off_loop(image.needs_of(store, description, part.size), store)
        table = image.revive(store, op.id, description)
        for equip in op.equipment:
            await compile_off_loop(store.check(equip), store)
            store.apply(equip)
        image.impose(store, table, op)

    async def _prepare(self, op: ops.Change) -> None:
        store = self._store
        for event in op.events if isinstance(op, ops.Decided) else ():
            with contextlib.suppress(ApsError):  # the replica will refuse it
                await compile_off_loop(store.needs_of(event), store)
        if isinstance(op, ops.Outlines) and store.staging:
            await compile_off_loop(store.staging.needs(op.outlines), store)
