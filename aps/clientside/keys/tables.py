"""A store's keys, each with a table of its own.

As in `Binding`, a call has two halves: the first runs on the caller's thread, and returns the
second, which runs on the loop.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from aps.arrays.adopt import Sides
from aps.arrays.buffer import PASS_A_COPY, Buffer
from aps.arrays.host import Tensor, on_host
from aps.arrays.ids import read_ids
from aps.base import limits
from aps.base.errors import ApsError, MismatchError, UsageError, fill_in, naming
from aps.base.loops import everyone, ticks
from aps.clientside import options, snapshots
from aps.clientside.binding import Work
from aps.clientside.control_link import FIRST_NOTICE
from aps.clientside.keys import values
from aps.clientside.keys.moves import KnownKey, Move, fits, keys_of, require_fit, tensor_of
from aps.clientside.keys.selection import Selection, row_layout
from aps.clientside.keys.values import Key
from aps.clientside.row_table import RemoteRows
from aps.clientside.session import Session
from aps.clientside.table import RemoteTable
from aps.clientside.table_set import TableSet
from aps.coq import Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD, PULL
from aps.spec.layout import Layout
from aps.spec.rules import Optimizer, Rule, patterns

log = logging.getLogger("aps")

SPLIT_FROM = 1_000_000  # elements; a smaller key lives whole on one server


class KeyTables:
    """Turns calls that name keys into writes and pulls of those keys' tables.

    The key-value stores and the torch adapter's embeddings call it. Calls for one key take effect
    in the order that they were queued, even while the key is being looked up. A key is looked up
    when a session first uses it, so a client needn't have made it.
    """

    def __init__(self, tables: TableSet, check_finite: bool) -> None:
        self._tables, self._member = tables, tables.member
        self._check_finite = options.flag("check_finite", check_finite)
        self._known: dict[Key, KnownKey] = {}
        self._sides: Sides = {}

    def init(self, key: Any, value: Any, optimizer: Optimizer | None) -> Work[None]:
        self._member.require_worker("init a key")
        rules, tables = patterns(optimizer, self._member.options.workers), []
        for each, given in values.paired(key, value, "value"):
            # Copies on several devices are one value, not terms of a sum.
            given = given[0] if values.several(given) and given else given
            [(_, known, tensor)] = self.writes(ASSIGN, each, given)
            assert isinstance(tensor, Tensor)
            layout = Layout(tensor.dtype.name, (str(each),), (tensor.shape,))
            table = m.Declaration(known.name, layout, rules, whole=layout.size < SPLIT_FROM)
            tables.append((known, table, tensor))

        async def initialise() -> None:
            session = self._member.live()
            step = await session.rounds_passed()
            # A failure cancels nothing, since other workers may be waiting for those keys.
            tasks = [
                session.spawn(self._declare(session, known, replace(t, first_round=step), value))
                for known, t, value in tables
            ]
            await asyncio.shield(asyncio.gather(*tasks, return_exceptions=True))
            for task in tasks:
                task.result()

        return initialise

    def init_rows(
        self,
        key: Any,
        shape: Any,
        dtype: Any,
        optimizer: Optimizer | None,
        first: m.Scatter,
    ) -> Work[None]:
        self._member.require_worker("init a key")
        self._member.running()
        known = self._known_key(values.plain_key(key))
        rules = patterns(optimizer, self._member.options.workers)
        with naming(**known.fields):
            layout = row_layout(known.key, shape, dtype)
        table = m.Declaration(known.name, layout, rules, loose=True, scatter=first)

        async def initialise() -> None:
            await (session := self._member.live()).opened()
            await asyncio.shield(session.spawn(known.handle.declare(session, table, None)))

        return initialise

    def is_equipped(self, key: Key, rule: Rule) -> bool:
        return self._known_key(key).handle.is_equipped(rule)

    async def equip(self, key: Key, rule: Rule) -> None:
        """Have the servers compile a rule that pushes will bring."""
        await (await self._remote(key)).equip("push", rule)

    async def clear_state(self, key: Key) -> None:
        await (await self._remote(key)).clear_state()

    async def settle(self) -> None:
        """Finish queued work, and wait for the rounds that it is part of."""
        await self._member.wait()
        session = self._member.live()
        handles = [known.handle for known in self._known.values()]
        tables = [each.remote for each in handles if each.remote and each.is_open_in(session)]
        await everyone(snapshots.change_after(table, -1) for table in tables if table.paced)

    def assign_rows(self, key: Key, rows: Any, value: Any) -> Callable[[], Operation]:
        return self.call(self.writes(ASSIGN, key, value, rows), 0)

    def push_rows(
        self, key: Key, rows: Any, value: Any, rule: Rule | None
    ) -> Callable[[], Operation]:
        """The hyperparameters of `rule` replace the table's for this push. `equip` it first."""
        [(kind, known, selection)] = self.writes(GRAD, key, value, rows)
        assert isinstance(selection, Selection)
        terms = m.Terms(rules=(rule.spec(),), groups=(0,)) if rule else None
        return self.call([(kind, known, Selection(selection.ids, selection.tensor, terms))], 0)

    def writes(self, kind: int, key: Any, value: Any, rows: Any = None) -> list[Move]:
        self._member.require_worker("write")
        if kind == GRAD and values.several(key) and rows is None:
            key, value = values.merged(key, value)
        moves = self._moves(kind, key, value, "value", rows)
        for _, known, what in moves:
            if kind != GRAD and not tensor_of(what):
                raise UsageError(
                    f"the value for key {known.key!r} must be an array, not None", **known.fields
                )
        return moves

    def pulls(self, key: Any, out: Any, rows: Any = None) -> list[Move]:
        """Into new arrays if there is no `out`. A None among several is left out."""
        if out is None:
            nothing = [None] * len(key) if values.several(key) else None
            return self._moves(PULL, key, nothing, "out", rows)
        moves = [move for move in self._moves(PULL, key, out, "out", rows) if tensor_of(move[2])]
        for _, known, what in moves:
            if (tensor := tensor_of(what)) and not tensor.writable:
                raise UsageError(
                    f"out for key {known.key!r} is read-only; {PASS_A_COPY}", **known.fields
                )
        return moves

    def both(self, key: Any, value: Any, out: Any, rows: Any = None) -> list[Move]:
        pushes = self.writes(GRAD, key, value, rows)
        if out is None and value is None:
            return pushes
        pulls = self.pulls(key, value if out is None else out, rows)
        # Each key's pull goes right behind its push, so that both directions are busy.
        places = {known: place for place, (_, known, _) in enumerate(pushes)}
        return sorted(pushes + pulls, key=lambda move: places[move[1]])

    def call(
        self, moves: Sequence[Move], priority: int, *, as_list: bool = False
    ) -> Callable[[], Operation]:
        """The result is the new arrays, or without `as_list` the only one."""
        if not isinstance(priority, (int, np.integer)):
            raise UsageError(f"priority must be a whole number, not {priority!r}")
        return partial(self._queue, moves, int(priority), as_list)

    def _known_key(self, key: Key) -> KnownKey:
        if not (known := self._known.get(key)):
            name = limits.name("a key", f"{self._member.options.group}[{key!r}]")
            known = self._known[key] = KnownKey(key, name, self._tables.handle(name))
        return known

    async def _remote(self, key: Key) -> RemoteTable:
        known, session = self._known_key(key), self._member.live()
        await session.opened()
        await self._find(session, known, False, asyncio.Event())
        assert known.handle.remote
        return known.handle.remote

    def _moves(self, kind: int, key: Any, arrays: Any, role: str, rows: Any) -> list[Move]:
        self._member.running()
        moves: list[Move] = []
        lists = None if rows is None else (ids for _, ids in values.paired(key, rows, "rows"))
        for each, value in values.paired(key, arrays, role):
            known = self._known_key(each)
            table = None if lists else known.handle.remote
            if type(value) is np.ndarray and table and fits(value, table.layout):
                moves.append((kind, known, on_host(value)))  # the usual case, kept short
            else:
                try:
                    tensor = values.tensor(each, value, role, self._sides)
                except ApsError as error:
                    fill_in(error, **known.fields)
                    raise
                what = Selection(read_ids(next(lists), self._sides), tensor) if lists else tensor
                require_fit(known, what)
                moves.append((kind, known, what))
        for side in self._sides.values():
            side.mark()
        return moves

    def _queue(self, moves: Sequence[Move], priority: int, as_list: bool) -> Operation:
        session = self._member.live()
        coroutines = len(moves) * (len(session.links) + 1) + 1
        operation = session.queue.begin(coroutines, priority, partial(keys_of, moves))
        for _, known, _ in moves:
            if not known.handle.is_open_in(session) or (known.pending and not known.pending.done):
                break
        else:
            self._issue(operation, moves, as_list)
            return operation
        # Later calls for these keys wait behind this one, which keeps each key's order.
        earlier = dict.fromkeys(known.pending for _, known, _ in moves if known.pending)
        look_up = session.queue.put(
            self._look_up(session, operation, moves, as_list), operation, earlier
        )
        for _, known, _ in moves:
            known.pending = look_up
        return operation

    async def _look_up(
        self, session: Session, operation: Operation, moves: Sequence[Move], as_list: bool
    ) -> None:
        cancelled = asyncio.Event()
        operation.on_cancel.append(cancelled.set)
        written = {known for kind, known, _ in moves if kind != PULL}
        if unknown := dict.fromkeys(e for _, e, _ in moves if not e.handle.is_open_in(session)):

            async def find_all() -> None:
                await session.opened()
                await everyone(self._find(session, e, e not in written, cancelled) for e in unknown)

            await session.queue.until(session.spawn(find_all()))
        for _, known, tensor in moves:
            require_fit(known, tensor)
        moves = [move for move in moves if move[0] != PULL or not cancelled.is_set()]
        self._issue(operation, moves, as_list)

    def _issue(self, operation: Operation, moves: Sequence[Move], as_list: bool) -> None:
        made: list[object] = []
        for kind, known, tensor in moves:
            table = known.handle.remote
            assert table
            if isinstance(tensor, Selection):
                assert isinstance(table, RemoteRows)
                made += tensor.issue(operation, kind, table, self._sides, self._check_finite)
                continue
            layout = table.layout
            if kind == PULL and not tensor:
                made.append(array := np.empty(layout.shapes[0], layout.element))
                tensor = on_host(array)
            buffer = Buffer.around(tensor, "value", known.name, layout, self._sides)
            if kind == PULL:
                table.pull(operation, buffer)
            elif tensor or table.paced:  # the others' round can't close without a word from us
                table.push(operation, kind, buffer, check_finite=self._check_finite)
        if made:
            operation.result = made if as_list else made[0]

    async def _declare(
        self, session: Session, known: KnownKey, declaration: m.Declaration, tensor: Tensor
    ) -> None:
        def first_values(layout: Layout) -> Buffer:
            return Buffer.around(tensor, "value", known.name, layout, self._sides)

        await known.handle.declare(session, declaration, first_values)

    async def _find(
        self, session: Session, known: KnownKey, patient: bool, cancelled: asyncio.Event
    ) -> None:
        """A pull may be early, so it gives any other worker `timeout` to begin the key's init."""
        waited, pauses, given = 0.0, ticks(0.05), self._member.options
        while not await known.handle.find(session) and not (patient and cancelled.is_set()):
            alone = session.workers <= 1 and not given.readonly
            if not patient or alone or waited > given.timeout:
                raise MismatchError(
                    f"there is no key {known.key!r} in this store; init() it first", **known.fields
                )
            before, waited = waited, waited + await anext(pauses)
            if before < FIRST_NOTICE <= waited:
                log.warning("%s is waiting for a worker to init key %r", given.name, known.key)
