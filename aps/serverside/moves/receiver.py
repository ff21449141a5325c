"""One server's part in a move: it answers the lead's steps, and the other servers' fetches."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from aps.base import runtime
from aps.base.errors import ProtocolError, UnavailableError
from aps.base.loops import everyone, ticks
from aps.protocol import messages as m
from aps.serverside.backup import ops
from aps.serverside.checkpoint.restorer import caught_up
from aps.serverside.contacts import PATIENCE, Contacts
from aps.serverside.moves import source
from aps.serverside.replica import Replica, compile_off_loop
from aps.store import cutover
from aps.store.cutover import Cutover, Outline, decode
from aps.store.staging import Piece, Staging
from aps.transport.gate import Gate

ASKED = m.Stage | m.CopyRows | m.Progress | m.Finish | m.Fetch
PIECE_BYTES = 256 * 1024  # of each array, so that a piece's copies stay in cache
LANES = 8  # fetches in flight to each source
OUTLINES_AT_ONCE = 256  # between two turns of the loop


class Receiver:
    """A `JobShard` gives it the requests in `ASKED`. It changes only the replica's staging store.

    The lead's steps run one at a time, and each may be asked for twice. `contacts()` gives a fresh
    way to the other servers. `unwilling()` says that this one is exiting, and must take no share.
    """

    def __init__(
        self,
        replica: Replica,
        gate: Gate,
        contacts: Callable[[], Contacts],
        unwilling: Callable[[], bool],
    ) -> None:
        self._replica, self._store, self._gate = replica, replica.store, gate
        self._contacts, self._unwilling, self._stepping = contacts, unwilling, asyncio.Lock()
        self._clocks: dict[tuple[int, int, int], int] = {}  # by table, source and first row
        self._bytes = 0  # from other servers, in this move

    async def answer(self, body: m.Message) -> m.Message:
        if isinstance(body, m.Fetch):
            piece, reached, clock = await self._read(body)
            return m.Fetched(m.encode(piece), reached, clock)
        async with self._stepping:
            match body:
                case m.Stage():
                    await self._stage(body.move, decode(body.tables, list[Outline]))
                case m.CopyRows():
                    await self._copy(self._staging(body.move), dense=False)
                case m.Progress():
                    return await self._progress(body.move)
                case m.Finish():
                    await self._finish(self._staging(body.move), decode(body.cutover, Cutover))
        return m.Copied(self._bytes)

    def _staging(self, move: int) -> Staging:
        if self._unwilling():
            raise UnavailableError("it is exiting")
        if not (staging := self._store.staging) or staging.move.id != move:
            raise UnavailableError("it has given that move up")
        return staging

    async def _stage(self, move: m.Move, outlines: list[Outline]) -> None:
        if not self._store.staging and not self._store.frozen:
            self._replica.apply(ops.Stage(move))
            self._clocks, self._bytes = {}, 0
        staging = self._staging(move.id)
        with self._contacts() as contacts:
            others = (s for s in move.new_job if s.instance != self._replica.standing.instance)
            await everyone(map(contacts.greet, () if staging.leaving else others))
        await self._outline(staging, outlines)
        for table in list(staging.store.tables.values()):
            for block in range(0 if table.shard.layout.by_row else len(table.shard.blocks)):
                began = runtime.now()
                self._staging(move.id).touch(table, block)
                await asyncio.sleep(2 * (runtime.now() - began))  # steps keep most of the core
                await caught_up(self._store.backend)

    async def _outline(self, staging: Staging, outlines: list[Outline]) -> None:
        if not (lacking := list(filter(staging.lacks, outlines))):
            return
        staging.require_room(outlines)
        for start in range(0, len(lacking), OUTLINES_AT_ONCE):
            op = ops.Outlines(lacking[start : start + OUTLINES_AT_ONCE])
            await compile_off_loop(staging.needs(op.outlines), self._store)
            await self._apply(staging, op)

    async def _progress(self, move: int) -> m.Progress:
        waited, pauses = 0.0, ticks(0.001)
        while self._staging(move) and self._store.frozen != move:
            if (waited := waited + await anext(pauses)) > PATIENCE:
                raise UnavailableError("it doesn't hear the lead's events")
        return m.Progress(move, m.encode(cutover.progress_of(self._store)))

    async def _finish(self, staging: Staging, last: Cutover) -> None:
        if not staging.ready:
            await self._outline(staging, last.tables)
            await self._copy(staging, dense=True)
            await self._apply(staging, ops.Ready(last))

    async def _apply(self, staging: Staging, op: ops.Staged) -> None:
        """It waits for the backup and the device, so that neither falls far behind."""
        self._staging(staging.move.id)
        self._replica.apply(op)
        await self._gate.passed()
        await caught_up(self._store.backend)

    async def _copy(self, staging: Staging, *, dense: bool) -> None:
        async def lane(fetches: Iterable[m.Fetch], origin: int) -> None:
            for fetch in fetches:
                await self._fetch(staging, contacts, origin, fetch)

        origins = range(staging.move.old.servers)
        wanted = [_fetches(staging, origin, dense=dense) for origin in origins]
        with self._contacts() as contacts:
            await everyone(lane(wanted[origin], origin) for origin in origins for _ in range(LANES))

    async def _fetch(
        self, staging: Staging, contacts: Contacts, origin: int, fetch: m.Fetch
    ) -> None:
        server, key = staging.move.old_job[origin], (fetch.table, origin, fetch.start)
        fetch, first_clock = replace(fetch, since=self._clocks.get(key, 0)), 0
        while fetch.start < fetch.stop:
            if server.instance == self._replica.standing.instance:
                piece, reached, clock = await self._read(fetch)
            else:
                answer = await contacts.ask(server, fetch, m.Fetched)
                piece = decode(answer.piece, Piece)
                reached, clock = answer.reached, answer.clock
                self._bytes += sum(map(len, piece.arrays.values()))
            if piece.arrays:
                await self._apply(staging, piece)
            fetch, first_clock = replace(fetch, start=reached), first_clock or clock
        if first_clock:
            self._clocks[key] = first_clock

    async def _read(self, fetch: m.Fetch) -> tuple[Piece, int, int]:
        store, move = self._store, self._staging(fetch.move).move
        if (table := store.table(fetch.table)).shard.layout.by_row:
            return await source.row_piece(table, fetch, move.new, self._replica.standing.epoch)
        if store.frozen != move.id:
            raise ProtocolError("a dense table can be fetched only while it is frozen")
        return await source.dense_piece(store, table, fetch.start, fetch.stop), fetch.stop, 0


def _fetches(staging: Staging, origin: int, *, dense: bool) -> Iterator[m.Fetch]:
    """All that the staged shards need from one server of the old placement."""
    move, index = staging.move, staging.store.index
    for table in list(staging.store.tables.values()):
        layout, ours = table.shard.layout, table.shard.part
        theirs = layout.shards(move.old, table.home)[origin]
        if layout.by_row and ours.size:
            edges = sorted({theirs.size // layout.width * n // LANES for n in range(LANES + 1)})
            yield from (m.Fetch(move.id, table.id, *e, index) for e in itertools.pairwise(edges))
        elif dense and not layout.by_row:
            for start, stop in layout.blocks(theirs, move.old.halvings):
                last, stride = min(stop, sum(ours)), PIECE_BYTES // layout.master.itemsize
                for first in range(max(start, ours.offset), last, stride):
                    yield m.Fetch(move.id, table.id, first, min(first + stride, last))
