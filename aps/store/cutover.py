"""What a move carries apart from arrays: what each table is, and where its writes and rounds are.

At a move's cut every write is whole, so a table's shards agree on all that matters. The lead merges
their reports into one `Cutover`, and every new shard starts from that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from aps.base.errors import ApsError, ProtocolError, UnavailableError
from aps.protocol import messages as m
from aps.protocol.states import is_torn, least_steps
from aps.store import accumulator, elastic, image
from aps.store.accumulator import Tally
from aps.store.cursor import Cursor
from aps.store.rounds import RoundsState
from aps.store.store import Needs, Store, footprint
from aps.store.table import Table


class Outline(Struct, frozen=True):
    """A table without its contents. It is the same on every shard."""

    id: int
    description: image.Description
    equipment: list[m.Equip]
    arrays: list[int]

    @classmethod
    def of(cls, table: Table) -> "Outline":
        description = replace(image.describe(table), steps=None)
        return cls(table.id, description, list(table.equipment), list(table.shard.arrays))

    def needs(self, store: Store) -> Needs:
        layout = self.description.table.layout
        needs = image.needs_of(store, self.description, 0)
        for equip in self.equipment:
            needs.add(layout, store.rulebook.build(equip.rules), 0)
            if equip.use == "exchange":
                needs.variants.add(elastic.variant(layout))
            elif equip.use == "average":
                needs.variants.update(accumulator.variants(layout))
        size = store.part(layout, self.description.home).size
        sums = _has_sums(self.description.table, self.equipment)
        needs.memory = footprint(layout, size, len(self.arrays) + sums)
        return needs


class TableProgress(Struct, frozen=True):
    state: m.ShardState
    cursors: list[Cursor]
    rounds: RoundsState | None  # it counts whole rounds, and not blocks
    gathering: bool  # a round is open, and has contributions
    leading: Tally | None

    @classmethod
    def of(cls, table: Table) -> "TableProgress":
        blocks, gathers = len(table.shard.blocks), table.accumulator
        rounds = table.rounds.at.counted(lambda at: -(-at // blocks)) if table.rounds else None
        gathering, leading = (bool(gathers.tallies), gathers.leading) if gathers else (False, None)
        return cls(table.state(), list(table.cursors.values()), rounds, gathering, leading)


class Cutover(Struct, frozen=True, kw_only=True):
    tables: list[Outline]
    progress: dict[int, TableProgress]
    sessions: dict[int, bool]
    rosters: dict[str, m.Roster]
    defaults: dict[str, m.Patterns]
    event: int  # that froze the job
    founding: m.Founding
    checkpoint: int  # the latest that was begun


def outlines(store: Store) -> list[Outline]:
    return [Outline.of(table) for table in store.tables.values() if not table.initialiser]


def job_bytes(store: Store) -> int:
    """The memory that the tables take on all servers together. Any one of them can tell."""
    arrays = {
        t: len(t.shard.state) + 1 + _has_sums(t.declaration, t.equipment)
        for t in store.tables.values()
    }
    return sum(footprint(t.shard.layout, t.shard.layout.size, count) for t, count in arrays.items())


def _has_sums(table: m.Declaration, equipment: list[m.Equip]) -> bool:
    return table.mode.gathers or any(equip.use == "average" for equip in equipment)


def progress_of(store: Store) -> dict[int, TableProgress]:
    return {n: TableProgress.of(table) for n, table in store.tables.items() if table.shard.blocks}


def merged(shards: Sequence[Mapping[int, TableProgress]]) -> dict[int, TableProgress]:
    """Raises if they are not of one moment after all. A later try will find them so."""
    by_table: dict[int, list[TableProgress]] = {}
    for table, progress in (pair for shard in shards for pair in shard.items()):
        by_table.setdefault(table, []).append(progress)
    return {table: _merged(parts) for table, parts in by_table.items()}


def _merged(parts: list[TableProgress]) -> TableProgress:
    states, gathering = [part.state for part in parts], any(part.gathering for part in parts)
    rounds = [part.rounds for part in parts if part.rounds]
    if gathering and len({state.rounds for state in states}) > 1:
        raise UnavailableError("a round has closed on only some shards")
    state = replace(
        states[0],
        version=min(state.version for state in states),
        torn=is_torn(states),
        pushed=all(state.pushed for state in states),
        steps=least_steps(states),
    )
    leaders = [part.leading for part in parts if part.leading]
    leading = max(leaders, key=lambda tally: tally.position, default=None)
    return TableProgress(state, _cursors(parts), _furthest(rounds), gathering, leading)


def _cursors(parts: list[TableProgress]) -> list[Cursor]:
    """A client may have yet to hear how its last write went, so that goes along."""
    by_session: dict[int, list[Cursor]] = {}
    for cursor in (cursor for part in parts for cursor in part.cursors):
        by_session.setdefault(cursor.session, []).append(cursor)
    cursors = []
    for same in by_session.values():
        places = {(cursor.sequence, cursor.block) for cursor in same}
        places |= {(1, 0)} if len(same) < len(parts) else set()  # where it has never opened one
        if len(places) > 1 or same[0].block:
            raise UnavailableError("a write has got past the cut")
        last = max(same, key=lambda cursor: cursor.refused.sequence if cursor.refused else 0)
        staleness = max(cursor.staleness for cursor in same)
        cursors.append(replace(last, kind=0, terms=m.Terms(), staleness=staleness))
    return cursors


def _furthest(shards: list[RoundsState]) -> RoundsState | None:
    """Shards differ only where a newcomer has yet to skip to the latest of their rounds."""
    if not shards:
        return None
    closed = max(shard.closed for shard in shards)
    places = {s: max(closed, *(shard.places[s] for shard in shards)) for s in shards[0].places}
    rested = {s: p for shard in shards for s, p in shard.rested.items() if p > closed}
    return RoundsState(
        closed,
        max(shard.furthest for shard in shards),
        places,
        rested,
        short=all(shard.short for shard in shards),
        under_way=any(shard.under_way for shard in shards),
    )


def decode(payload: bytes, kind: Any) -> Any:
    """One of the store's structs, which a move's messages carry as bytes."""
    try:
        return msgspec.msgpack.decode(payload, type=kind)
    except (ValueError, RecursionError, ApsError) as error:
        raise ProtocolError(f"a move's message is malformed: {error}") from None
