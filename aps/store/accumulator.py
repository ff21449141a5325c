"""The open round's contributions to each block of a shard: gradients, or values to average.

Where contributions can't be mixed, the lowest rank's is taken. That goes for the hyperparameters
that pushes bring, and for the average of a table of bytes. A worker that has missed rounds has an
old learning rate, so it has no say until its schedule has got as far as the job's.
"""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from aps.base.errors import MismatchError
from aps.kernels.base import Array, Backend, Launch, Slot
from aps.kernels.source import Variant
from aps.protocol.messages import Terms
from aps.spec.layout import INTEGERS, Layout
from aps.spec.optimizers import Add, Assign
from aps.store.cursor import Cursor
from aps.store.dense import DenseShard, Update
from aps.store.mark import Mark

Span = tuple[int, int]  # start and stop


def begin_sum(total: float, x: float, weight: float, divisor: float) -> float:
    return weight * x / divisor


def add_to_sum(total: float, x: float, weight: float, divisor: float) -> float:
    return (total + weight * x) / divisor


def variants(layout: Layout) -> list[Variant]:
    """The kernels that begin a sum, add to it, and copy it."""
    exact = layout.dtype in INTEGERS
    formulas = (Assign.formula, Add.formula) if exact else (begin_sum, add_to_sum)
    return [Variant(formula, (), (), layout.master) for formula in (*formulas, Assign.formula)]


def _precedence(terms: Terms) -> tuple[int, bool, int]:
    return terms.missed, terms.yields, terms.rank


class Tally(Struct, dict=True):
    """What one block's open round has had so far."""

    averaging: bool
    absent: frozenset[int]  # from every contribution so far
    weight: float = 0.0
    staleness: int = 0
    begun: bool = False
    divided: bool = False
    terms: Terms | None = None  # of the contribution that has its way
    position: int = 0  # of that one's schedule, in versions

    def __post_init__(self) -> None:
        self.updates: Sequence[Update] = ()  # compiled from those terms


class Accumulator:
    """A `Table` adds each write of a round to it, and its `Rounds` close each block in turn."""

    def __init__(self, shard: DenseShard, backend: Backend, *, mean: bool) -> None:
        self._shard, self._backend, self._mean = shard, backend, mean
        self._exact = shard.layout.dtype in INTEGERS
        self.sum = backend.zeros(shard.part.size, shard.layout.master)
        self._begin, self._add, self._copy = map(backend.kernel, variants(shard.layout))
        self.tallies: dict[int, Tally] = {}
        self.leading: Tally | None = None  # the round whose schedule had got furthest

    def check(self, block: int, terms: Terms) -> None:
        averaging, name = terms.weight is not None, self._shard.name
        if (tally := self.tallies.get(block)) and tally.averaging != averaging:
            raise MismatchError(
                f"a round of table {name!r} has both a gradient and an average; "
                "make the same calls on every worker, or put a barrier() between the two",
                table=name,
            )
        if self._exact and self._mean:
            raise MismatchError(
                f'table {name!r} has integers, so no mean; use Sync(reduce="sum")', table=name
            )

    def add(self, cursor: Cursor, slot: Slot | None, staleness: int, last: bool) -> None:
        """Count a contribution. One with no slot counts as zeros, as it would in an all-reduce."""
        block, terms = cursor.block, cursor.terms
        weight = 1.0 if terms.weight is None else terms.weight
        if not (tally := self.tallies.get(block)):
            tally = self.tallies[block] = Tally(terms.weight is not None, terms.absent)
        elif tally.averaging != (terms.weight is not None):
            return  # only a block with nothing in it can get past `check` like this
        tally.weight += weight
        tally.absent &= terms.absent
        if lowest := weight and (not tally.terms or _precedence(terms) < _precedence(tally.terms)):
            tally.terms, tally.updates = terms, cursor.updates
            tally.position = self._shard.versions[block] - terms.missed
        choosing = self._exact and tally.averaging
        if slot and choosing and not lowest:
            self._backend.give(slot)
        elif slot:
            self._shard.settle(block)  # the last round's sum may still be needed
            start, stop = self._shard.blocks[block]
            divisor = self._divisor(tally) if last else 1.0  # saves `close` a pass
            scalars = (0.0, 0.0) if self._exact else (0.0, 0.0, weight, divisor)
            kernel = self._add if tally.begun and not choosing else self._begin
            launch = Launch(kernel, start, stop, (), scalars)
            self._backend.update(self.sum, start, stop, slot, [launch])
            tally.begun, tally.divided = True, last
            tally.staleness = max(tally.staleness, staleness)

    def close(self, block: int) -> None:
        """Apply whatever the block's round has gathered.

        The arithmetic is deferred, since a worker that leaves may close every block at once.
        """
        shard, tally = self._shard, self.tallies.pop(block, None)
        if tally and tally.begun and tally.weight:
            launches, span = self._launches(block, tally), shard.blocks[block]
            shard.defer(block, partial(self._apply, tally, self.sum, shard.values, span, launches))
        shard.versions[block] += 1

    def close_in(self, mark: Mark) -> None:
        """Have the mark show the open round as closed. In the shard itself, it stays open."""
        shard, steps = self._shard, self._shard.steps()
        for block, tally in self.tallies.items():
            if tally.begun and tally.weight:
                launches = self._launches(block, tally)
                mark.amendments[block] = partial(self._apply_to_copies, block, tally, launches)
        mark.steps = shard.steps()
        shard.set_steps(steps)

    def _launches(self, block: int, tally: Tally) -> list[Launch]:
        if tally.averaging:
            return [Launch(self._copy, *self._shard.blocks[block], (), (0.0, 0.0))]
        updates, missed = tally.updates, tally.terms and tally.terms.missed
        if missed and self.leading and tally.position < self.leading.position:
            updates = self.leading.updates
        elif updates:
            self.leading = tally
        return self._shard.launches(block, tally.staleness, tally.absent, updates)

    def _apply(
        self, tally: Tally, sums: Array, values: Array, span: Span, launches: Sequence[Launch]
    ) -> None:
        start, stop = span
        total = sums[start:stop]
        if not tally.divided and (divisor := self._divisor(tally)) != 1:
            divide = Launch(self._begin, start, stop, (), (0.0, 0.0, 1.0, divisor))
            self._backend.apply(sums, start, total, [divide])
        self._backend.apply(values, start, total, launches)

    def _apply_to_copies(
        self, block: int, tally: Tally, launches: Sequence[Launch], copies: dict[int, Array]
    ) -> None:
        start, stop = self._shard.blocks[block]
        copy_of = {id(self._shard.array(number)): copy for number, copy in copies.items()}
        moved = [
            Launch(kernel, first - start, last - start, [copy_of[id(s)] for s in state], scalars)
            for kernel, first, last, state, scalars in launches
        ]
        sums = self._backend.copy(self.sum, start, stop)
        self._apply(tally, sums, copies[0], (0, stop - start), moved)

    def _divisor(self, tally: Tally) -> float:
        mean = (tally.averaging or self._mean) and not self._exact
        return tally.weight if tally.weight and mean else 1.0
