"""A store's keys, each with a table of its own.

As in `Binding`, a call has two halves: the first runs on the caller's thread, and returns the
second, which runs on the loop.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from aps.arrays.adopt import Sides
from aps.arrays.buffer import PASS_A_COPY, Buffer
from aps.arrays.host import Tensor, on_host
from aps.arrays.ids import read_ids
from aps.base import limits
from aps.base.errors import MismatchError, UsageError
from aps.base.loops import everyone, ticks
from aps.clientside import options, snapshots
from aps.clientside.binding import Work
from aps.clientside.control_link import FIRST_NOTICE
from aps.clientside.keys import values
from aps.clientside.keys.selection import Selection, row_layout
from aps.clientside.keys.values import Key
from aps.clientside.membership import Membership
from aps.clientside.row_table import RemoteRows
from aps.clientside.session import Session
from aps.clientside.table import RemoteTable, attach
from aps.coq import Job, Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD, PULL
from aps.spec.layout import Layout
from aps.spec.rules import Optimizer, RuleSpec, patterns

log = logging.getLogger("aps")

SPLIT_FROM = 1_000_000  # elements; a smaller key lives whole on one server
AT_ONCE = 32  # keys being initialised or looked up


@dataclass(eq=False)
class Entry:
    key: Key
    name: str  # of its table
    table: RemoteTable | None = None
    pending: Job | None = None  # the latest call that had to look a key up first
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


# GRAD, ASSIGN or PULL. With no tensor, a push is skipped and a pull makes a new array.
Move = tuple[int, Entry, Tensor | Selection | None]


class Keyring:
    def __init__(self, member: Membership, check_finite: bool) -> None:
        self._member = member
        self._check_finite = options.flag("check_finite", check_finite)
        self._entries: dict[Key, Entry] = {}
        self._sides: Sides = {}
        self._room = asyncio.Semaphore(AT_ONCE)

    def init(self, key: Any, value: Any, optimizer: Optimizer | None) -> Work[None]:
        self._member.require_worker("init a key")
        rules, tables = patterns(optimizer, self._member.options.workers), []
        for each, given in values.paired(key, value, "value"):
            # Copies on several devices are one value, not terms of a sum.
            given = given[0] if values.several(given) and given else given
            [(_, entry, tensor)] = self.writes(ASSIGN, each, given)
            assert isinstance(tensor, Tensor)
            layout = Layout(tensor.dtype.name, (str(each),), (tensor.shape,))
            table = m.Declaration(entry.name, layout, rules, whole=layout.size < SPLIT_FROM)
            tables.append((entry, table, tensor))

        async def initialise() -> None:
            session = self._member.live()
            step = await session.rounds_passed()
            # A failure cancels nothing, since other workers may be waiting for those keys.
            tasks = [
                session.spawn(self._initialise(session, entry, replace(t, first_round=step), value))
                for entry, t, value in tables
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
        entry = self._entry(values.plain_key(key))
        rules = patterns(optimizer, self._member.options.workers)
        layout = row_layout(entry.key, shape, dtype)
        table = m.Declaration(entry.name, layout, rules, loose=True, scatter=first)

        async def initialise() -> None:
            await (session := self._member.live()).opened()
            await asyncio.shield(session.spawn(self._initialise(session, entry, table, None)))

        return initialise

    async def equip(self, key: Key, rule: RuleSpec) -> None:
        """Have the servers compile a rule that pushes will bring."""
        entry, session = self._entry(key), self._member.live()
        await session.opened()
        await self._find(session, entry, False, asyncio.Event())
        assert entry.table
        await entry.table.change(m.Equip(0, "push", (rule,)))

    async def settle(self) -> None:
        """Finish queued work, and wait for the rounds that it is part of."""
        await self._member.wait()
        session = self._member.live()
        tables = [e.table for e in self._entries.values() if e.table and _found(e, session)]
        await everyone(snapshots.change_after(table, -1) for table in tables if table.paced)

    def writes(self, kind: int, key: Any, value: Any, rows: Any = None) -> list[Move]:
        self._member.require_worker("write")
        if kind == GRAD and values.several(key) and rows is None:
            key, value = values.merged(key, value)
        moves = self._moves(kind, key, value, "value", rows)
        for _, entry, what in moves:
            if kind != GRAD and not _tensor(what):
                raise UsageError(f"the value for key {entry.key!r} must be an array, not None")
        return moves

    def pulls(self, key: Any, out: Any, rows: Any = None) -> list[Move]:
        """Into new arrays if there is no `out`. A None among several is left out."""
        if out is None:
            nothing = [None] * len(key) if values.several(key) else None
            return self._moves(PULL, key, nothing, "out", rows)
        moves = [move for move in self._moves(PULL, key, out, "out", rows) if _tensor(move[2])]
        for _, entry, what in moves:
            if (tensor := _tensor(what)) and not tensor.writable:
                raise UsageError(f"out for key {entry.key!r} is read-only; {PASS_A_COPY}")
        return moves

    def both(self, key: Any, value: Any, out: Any, rows: Any = None) -> list[Move]:
        pushes = self.writes(GRAD, key, value, rows)
        if out is None and value is None:
            return pushes
        pulls = self.pulls(key, value if out is None else out, rows)
        # Each key's pull goes right behind its push, so that both directions are busy.
        places = {entry: place for place, (_, entry, _) in enumerate(pushes)}
        return sorted(pushes + pulls, key=lambda move: places[move[1]])

    def call(
        self, moves: Sequence[Move], priority: int, *, as_list: bool = False
    ) -> Callable[[], Operation]:
        """The result is the new arrays, or without `as_list` the only one."""
        if not isinstance(priority, (int, np.integer)):
            raise UsageError(f"priority must be a whole number, not {priority!r}")
        return partial(self._queue, moves, int(priority), as_list)

    def _entry(self, key: Key) -> Entry:
        if not (entry := self._entries.get(key)):
            name = limits.name("a key", f"{self._member.options.group}[{key!r}]")
            entry = self._entries[key] = Entry(key, name)
        return entry

    def _moves(self, kind: int, key: Any, arrays: Any, role: str, rows: Any) -> list[Move]:
        self._member.running()
        moves: list[Move] = []
        lists = None if rows is None else (ids for _, ids in values.paired(key, rows, "rows"))
        for each, value in values.paired(key, arrays, role):
            entry = self._entry(each)
            table = None if lists else entry.table
            if type(value) is np.ndarray and table and _fits(value, table.layout):
                moves.append((kind, entry, on_host(value)))  # the usual case, kept short
            else:
                tensor = values.tensor(each, value, role, self._sides)
                what = Selection(read_ids(next(lists), self._sides), tensor) if lists else tensor
                _require_fit(entry, what)
                moves.append((kind, entry, what))
        for side in self._sides.values():
            side.mark()
        return moves

    def _queue(self, moves: Sequence[Move], priority: int, as_list: bool) -> Operation:
        session = self._member.live()
        coroutines = len(moves) * (len(session.links) + 1) + 1
        operation = session.queue.begin(coroutines, priority, partial(_keys_of, moves))
        for _, entry, _ in moves:
            if not _found(entry, session) or (entry.pending and not entry.pending.done):
                break
        else:
            self._issue(operation, moves, as_list)
            return operation
        # Later calls for these keys wait behind this one, which keeps each key's order.
        earlier = dict.fromkeys(entry.pending for _, entry, _ in moves if entry.pending)
        job = session.queue.put(
            self._look_up(session, operation, moves, as_list), operation, earlier
        )
        for _, entry, _ in moves:
            entry.pending = job
        return operation

    async def _look_up(
        self, session: Session, operation: Operation, moves: Sequence[Move], as_list: bool
    ) -> None:
        cancelled = asyncio.Event()
        operation.on_cancel.append(cancelled.set)
        written = {entry for kind, entry, _ in moves if kind != PULL}
        if unknown := dict.fromkeys(e for _, e, _ in moves if not _found(e, session)):

            async def find_all() -> None:
                await session.opened()
                await everyone(self._find(session, e, e not in written, cancelled) for e in unknown)

            await session.queue.until(session.spawn(find_all()))
        for _, entry, tensor in moves:
            _require_fit(entry, tensor)
        moves = [move for move in moves if move[0] != PULL or not cancelled.is_set()]
        self._issue(operation, moves, as_list)

    def _issue(self, operation: Operation, moves: Sequence[Move], as_list: bool) -> None:
        made: list[object] = []
        for kind, entry, tensor in moves:
            table = entry.table
            assert table
            if isinstance(tensor, Selection):
                assert isinstance(table, RemoteRows)
                made += tensor.issue(operation, kind, table, self._sides, self._check_finite)
                continue
            layout = table.layout
            if kind == PULL and not tensor:
                made.append(array := np.empty(layout.shapes[0], layout.element))
                tensor = on_host(array)
            buffer = Buffer.around(tensor, "value", entry.name, layout, self._sides)
            if kind == PULL:
                table.pull(operation, buffer)
            elif tensor or table.paced:  # the others' round can't close without a word from us
                table.push(operation, kind, buffer, check_finite=self._check_finite)
        if made:
            operation.result = made if as_list else made[0]

    async def _initialise(
        self, session: Session, entry: Entry, declaration: m.Declaration, tensor: Tensor | None
    ) -> None:
        async with entry.lock, self._room:
            attached = await attach(session, declaration)
            if not _found(entry, session):
                table = _opened(session, attached)
                if attached.initialise and isinstance(table, RemoteRows):
                    await table.fill()
                elif attached.initialise:
                    layout = attached.layout
                    await table.initialise(
                        Buffer.around(tensor, "value", entry.name, layout, self._sides)
                    )
                entry.table = table

    async def _find(
        self, session: Session, entry: Entry, patient: bool, cancelled: asyncio.Event
    ) -> None:
        """A pull may be early, so it gives any other worker `timeout` to begin the key's init."""
        waited, monitor, name = 0.0, session.monitor, session.options.name
        pauses = ticks(0.05)
        while not await self._open(session, entry) and not (patient and cancelled.is_set()):
            alone = monitor.workers <= 1 and not session.options.readonly
            if not patient or alone or waited > session.options.timeout:
                raise MismatchError(f"there is no key {entry.key!r} in this store; init() it first")
            before, waited = waited, waited + await anext(pauses)
            if before < FIRST_NOTICE <= waited:
                log.warning("%s is waiting for a worker to init key %r", name, entry.key)

    async def _open(self, session: Session, entry: Entry) -> bool:
        async with entry.lock, self._room:
            if not _found(entry, session):
                answer = await session.call(session.monitor.ask(m.Find(entry.name), m.Message))
                if not isinstance(answer, m.Attached):
                    return False
                await session.call(session.monitor.reach(answer.event))
                entry.table = _opened(session, answer)
        return True


def _opened(session: Session, attached: m.Attached) -> RemoteTable:
    table = (RemoteRows if attached.layout.by_row else RemoteTable)(session, attached)
    table.open(attached.table)
    return table


def _keys_of(moves: Sequence[Move]) -> str:
    return ", ".join(dict.fromkeys(f"key {entry.key!r}" for _, entry, _ in moves))


def _tensor(what: Tensor | Selection | None) -> Tensor | None:
    return what.tensor if isinstance(what, Selection) else what


def _found(entry: Entry, session: Session) -> bool:
    return bool(entry.table and entry.table.session is session)


def _fits(array: Any, layout: Layout) -> bool:
    return bool(
        array.shape == layout.shapes[0] and array.dtype == layout.element and not layout.by_row
    )


def _require_fit(entry: Entry, tensor: Tensor | Selection | None) -> None:
    if entry.table:
        layout = entry.table.layout
        if isinstance(tensor, Selection):
            tensor.require_fit(entry.key, layout)
        elif layout.by_row:
            raise MismatchError(f"key {entry.key!r} is from init_rows(); say which with rows=")
        elif tensor and not _fits(tensor, layout):
            raise MismatchError(
                f"key {entry.key!r} holds {layout.dtype} of shape {layout.shapes[0]}, but this "
                f"array is {tensor.dtype} of shape {tensor.shape}; cast or reshape it"
            )
