"""A table on one server: when each block may be written or read, and what a write does."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from aps.base.errors import ApsError, ProtocolError
from aps.base.limits import SESSIONS, WEIGHTS
from aps.kernels.base import Backend, Slot
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, EXCHANGE, GRAD, SKIP
from aps.spec.layout import INTEGERS
from aps.spec.rules import Rule
from aps.store.accumulator import Accumulator
from aps.store.cursor import Cursor
from aps.store.dense import DenseShard
from aps.store.elastic import Elastic
from aps.store.fence import Assignments, Fence
from aps.store.rounds import Rounds
from aps.store.sample import Sample

DATA_CONNECTION = 0  # in the place of a request's number, among a table's watchers


class Table:
    """It applies each session's blocks exactly once, in order, when its rounds and fences allow.

    Whoever must wait leaves a callback in `watchers`, to be called once at the next change.

    At each change, a table that has rounds also puts itself in `stale`, for the `RoundIndex`.
    """

    def __init__(
        self, declared: m.Declared, shard: DenseShard, backend: Backend, stale: "dict[int, Table]"
    ) -> None:
        self.id, self.shard, self.group = declared.id, shard, declared.table.group
        self.declaration, self.home = declared.table, declared.home
        self.equipment: list[m.Equip] = []
        self.mode = declared.table.mode
        self.own_rules = bool(declared.table.rules)  # if not, it follows its group's default
        self.initialiser: int | None = declared.initialiser  # until it is ready
        self.cursors: dict[int, Cursor] = {}
        self.watchers: dict[tuple[int, int], Callable[[Table], None]] = {}  # by session, request
        self.rounds: Rounds | None = None
        self.accumulator: Accumulator | None = None
        self.elastic: Elastic | None = None
        self.fences: list[Fence] = []
        self.sample: Sample | None = None
        self.pushed_rules: Sequence[Rule] = ()  # that the latest push brought
        self.step_counts = m.StepCounts()
        self.memory = 0  # bytes, with state
        self._backend, self.assignments = backend, Assignments()
        self._first_round, self._stale = declared.table.first_round, stale
        self._asynchronous = self.mode.lag is None
        if self.mode.gathers:
            self.accumulate()
        elif self.mode.lag is not None and shard.blocks:
            self.rounds = Rounds(
                len(shard.blocks), self.mode.lag, lambda _: None, self._first_round
            )

    def accumulate(self) -> None:
        """Begin to gather rounds: of every push under Sync, and of averages under Async."""
        if self.shard.blocks and not self.accumulator:
            mean = self.mode.reduce == "mean"
            self.accumulator = Accumulator(self.shard, self._backend, mean=mean)
            self.rounds = Rounds(
                len(self.shard.blocks), 0, self.accumulator.close, self._first_round
            )

    def agree(self, cursor: Cursor, terms: m.Terms, rules: Sequence[Rule]) -> None:
        if not all(0 <= tensor < len(self.shard.layout.names) for tensor in terms.absent):
            raise ProtocolError(
                f"table {self.shard.name!r} has no such tensors", table=self.shard.name
            )
        if terms.weight is not None and not self.accumulator:
            raise ProtocolError(
                f"table {self.shard.name!r} is not equipped to average", table=self.shard.name
            )
        if terms.weight and not WEIGHTS[0] <= terms.weight <= WEIGHTS[1]:
            raise ProtocolError(f"{terms.weight} can't weigh an average")
        if rules:
            self._check_rules(rules, terms.groups)
            self.pushed_rules = rules
        if terms.sequence == cursor.sequence:
            cursor.terms = terms
            cursor.updates = self.shard.arrange(rules, terms.groups) if rules else ()
            self.shard.isolate(terms.absent)

    def require_block(self, kind: int, block: int, length: int, form: int) -> None:
        """Raise unless a write may have such a frame."""
        if block < len(lengths := self.shard.lengths):
            if not form and length == (0 if kind == SKIP else lengths[block]):
                return
            if form and length and kind == GRAD and self.shard.layout.dtype not in INTEGERS:
                return
        raise ProtocolError(
            f"table {self.shard.name!r} has no block {block} of {length} bytes",
            table=self.shard.name,
        )

    def require_initialised(self) -> None:
        cursor = self.cursors.get(self.initialiser or 0)
        if self.shard.blocks and not (cursor and cursor.sequence > 1 and not cursor.refused):
            raise ProtocolError(
                f"table {self.shard.name!r} was never given all its first values",
                table=self.shard.name,
            )

    def admits(self, cursor: Cursor, kind: int, block: int) -> bool:
        for fence in self.fences:
            if not fence.admits(cursor):
                return False
        if not (rounds := self.rounds):
            return True
        if cursor.session not in rounds:  # it is at a barrier, or waits for an order
            return not self._counts(cursor, kind)
        # A bounded push may run ahead, since only its pull is promised anything.
        return not (self.accumulator or kind == EXCHANGE) or rounds.allows(cursor.session, block)

    def readable(self, session: int, block: int) -> bool:
        return not self.rounds or self.rounds.allows(session, block)

    def steps_of(self, rank: int) -> m.Steps:
        version, counts = self.shard.versions[-1], self.step_counts
        rounds = version - counts.other_writes
        return m.Steps(version, rounds, counts.by_rank.get(rank), self.declaration.origin)

    def state(self) -> m.ShardState:
        """Of a shard that isn't empty."""
        shard, history = self.shard, self.assignments
        rounds = self.rounds.closed / len(shard.blocks) if self.rounds and self.accumulator else 0
        assigned = dict(history.completed), history.torn, history.pushed
        return m.ShardState(shard.versions[-1], rounds, *assigned, copied(self.step_counts))

    def awaited(self, fence: Fence) -> list[int]:
        """The sessions that hold the fence up, and aren't themselves held up by a round."""
        return [
            session
            for session in fence.owing(self.cursors)
            if not (self.accumulator and session in self.cursors)
            or self.readable(session, self.cursors[session].block)
        ]

    def write(self, cursor: Cursor, kind: int, slot: Slot | None, seen: int) -> None:
        """Take the block at the cursor, from a writer that knew of `seen` updates to it."""
        if kind == EXCHANGE and not (self.elastic and cursor.terms.alphas):
            raise ProtocolError(
                f"table {self.shard.name!r} is not equipped to exchange", table=self.shard.name
            )
        block, cursor.kind = cursor.block, kind
        staleness = max(self.shard.versions[block] - seen, 0)
        cursor.staleness = max(cursor.staleness, staleness) if block else staleness
        if not block:
            cursor.replies = {}
            if kind == ASSIGN:
                self.assignments.begin(cursor.session)
            else:
                self.assignments.pushed = True
        counts = self.rounds and self._counts(cursor, kind)
        accumulator = self.accumulator if counts else None
        try:
            self._check(cursor, slot, accumulator)
        except ApsError as error:
            self._refuse(cursor, slot, error)
        else:
            self._apply(cursor, slot, staleness, accumulator)
        if counts and self.rounds:
            self.rounds.advance(cursor.session, block)
            self.shard.settle(block)  # now, while its sum is in cache
        if cursor.terms.steps and block == len(self.shard.blocks) - 1:
            self._note_steps(cursor.terms)
        self._advance(cursor)
        if kind == ASSIGN and not cursor.block:
            self.assignments.complete(cursor.session, cursor.begun)
        for fence in self.fences:
            fence.progress += not fence.marked
        self.changed()

    def forget(self, session: int) -> None:
        """Skip the rest of a departed writer's write, so that versions stay in step."""
        self.watchers = {key: call for key, call in self.watchers.items() if key[0] != session}
        if cursor := self.cursors.pop(session, None):
            if cursor.block and cursor.kind == ASSIGN:
                self.assignments.tear()
            if self.sample:
                self.sample.forget(cursor)
            while cursor.block:
                self._advance(cursor)
        for fence in self.fences:
            if fence.owed:
                fence.owed.pop(session, None)
        self.changed()

    def changed(self) -> None:
        if self.rounds:
            self._stale[self.id] = self
        for fence in self.fences:
            if not fence.marked and fence.reached(self.cursors):
                self._mark(fence)
        if self.watchers:
            watchers, self.watchers = self.watchers, {}
            for watcher in watchers.values():
                watcher(self)

    def _check_rules(self, rules: Sequence[Rule], groups: Sequence[int]) -> None:
        shard = self.shard
        if len(groups) != len(shard.layout.names) or max(groups) >= len(rules):
            raise ProtocolError(
                f"a push must give each tensor of table {shard.name!r} a rule", table=shard.name
            )
        if not shard.allowed >= {(rule.kind, rule.live_state()) for rule in rules}:
            raise ProtocolError(
                f"table {shard.name!r} is not equipped for those rules", table=shard.name
            )

    def _mark(self, fence: Fence) -> None:
        mark = self.shard.mark(with_state=bool(fence.hold.checkpoint))
        if not self.shard.blocks:
            return fence.mark(mark, None)
        state = self.state() if fence.hold.checkpoint else replace(self.state(), steps=None)
        if fence.hold.final and self.accumulator and self.accumulator.tallies:
            self.accumulator.close_in(mark)  # its writes have returned, and no more may come
            state = replace(state, version=state.version + 1)
        return fence.mark(mark, state)

    def _note_steps(self, terms: m.Terms) -> None:
        by_rank = self.step_counts.by_rank
        if terms.rank in by_rank or len(by_rank) < SESSIONS:
            by_rank[terms.rank] = terms.steps

    def _counts(self, cursor: Cursor, kind: int) -> bool:
        """Is this write the session's part of a round?"""
        return kind != ASSIGN and not (self._asynchronous and cursor.terms.weight is None)

    def _check(self, cursor: Cursor, slot: Slot | None, accumulator: Accumulator | None) -> None:
        if slot:
            if cursor.kind == GRAD and cursor.terms.weight is None:
                self.shard.require_rules()
            self.shard.decode(cursor.block, slot, cursor.terms.absent)
        if accumulator and slot:
            accumulator.check(cursor.block, cursor.terms)

    def _apply(
        self, cursor: Cursor, slot: Slot | None, staleness: int, accumulator: Accumulator | None
    ) -> None:
        block, terms, sample = cursor.block, cursor.terms, self.sample
        if sample and sample.tensors and cursor.kind in (GRAD, SKIP) and terms.weight is None:
            sample.see(cursor, slot)
        if accumulator and self.rounds:
            if slot or terms.absent:
                last = self.rounds.awaits_only(cursor.session)
                accumulator.add(cursor, slot, staleness, last)
        elif slot and cursor.kind == GRAD:
            launches = self.shard.launches(block, staleness, terms.absent, cursor.updates)
            self.shard.update(block, slot, launches)
        elif slot and cursor.kind == ASSIGN:
            self.shard.assign(block, slot)
        elif slot and self.elastic and terms.alphas:
            self.elastic.exchange(block, slot, terms.alphas, self._keeper(cursor))

    def _refuse(self, cursor: Cursor, slot: Slot | None, error: ApsError) -> None:
        cursor.refused = m.Refused(self.id, cursor.sequence, m.Refusal.of(error))
        if self.sample:
            self.sample.forget(cursor)
        if cursor.kind == ASSIGN:
            self.assignments.tear()
        if slot:
            if cursor.kind == EXCHANGE:  # the worker keeps the values that it had
                self._keeper(cursor)(self.shard.encoded(cursor.block, slot))
            self._backend.give(slot)

    def _keeper(self, cursor: Cursor) -> Callable[[bytes], None]:
        """What keeps this block's reply, which a lost connection may yet ask for again."""
        replies, block = cursor.replies, cursor.block

        def keep(reply: bytes) -> None:
            replies.pop(block - self.shard.window, None)  # the client sent this once it had that
            replies.setdefault(block, reply)  # a backup may have its primary's, which counts
            if watcher := self.watchers.pop((cursor.session, DATA_CONNECTION), None):
                watcher(self)

        return keep

    def _advance(self, cursor: Cursor) -> None:
        gathered = self.accumulator and self._counts(cursor, cursor.kind)  # a round counts once
        if not gathered and not (cursor.initial and cursor.sequence == 1):
            self.shard.versions[cursor.block] += 1
            if self.accumulator and cursor.block == len(self.shard.blocks) - 1:
                self.step_counts.other_writes += 1
        cursor.block += 1
        if cursor.block == len(self.shard.blocks):
            cursor.next_write()


def copied(counts: m.StepCounts | None) -> m.StepCounts | None:
    """None if there is nothing in them, as for most keys of a store."""
    if counts and (counts.by_rank or counts.other_writes):
        return m.StepCounts(dict(counts.by_rank), counts.other_writes)
    return None
