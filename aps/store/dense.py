"""One server's part of a table: its values, its rules' state, and each block's version."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.base.errors import MismatchError, NonFiniteError
from aps.kernels.base import Array, Backend, Launch, Slot
from aps.kernels.source import Variant
from aps.protocol import packing
from aps.shards import Shard
from aps.spec.layout import Layout, gaps
from aps.spec.rules import Rule
from aps.store.mark import Mark

Deliver = Callable[[int, int, memoryview], None]


@dataclass(slots=True)
class Run:
    """Elements of one block that share a rule and a step count. Runs only ever split."""

    start: int
    stop: int
    tensor: int  # the first
    steps: int = 0


class Update:
    """A rule, ready to launch."""

    def __init__(self, rule: Rule, shard: "DenseShard", backend: Backend) -> None:
        variant = Variant.of(rule, shard.layout.master, by_row=shard.layout.by_row)
        scalars = rule.scalars()
        self._kernel = backend.kernel(variant)
        self._state = [shard.state[place] for place in state_places([rule])]
        hyper = [scalars[name] for name in variant.hyper]
        self._hyper = [h if callable(h) else float(h) for h in hyper]
        self._scheduled = any(map(callable, self._hyper))

    def launch(self, run: Run, version: int, staleness: int) -> Launch:
        hyper = self._hyper
        if self._scheduled:
            hyper = [h(version) if callable(h) else h for h in hyper]
        scalars = (float(run.steps), float(staleness), *hyper)
        return Launch(self._kernel, run.start, run.stop, self._state, scalars)


def state_places(rules: Iterable[Rule]) -> list[int]:
    """Which of a shard's state arrays these rules use. Rules share them, since tensors don't."""
    return sorted({rule.state.index(name) for rule in set(rules) for name in rule.live_state()})


def _halve(values: NDArray[Any]) -> memoryview:
    with np.errstate(all="ignore"):
        halves = packing.to_bfloat16(values)
    halves[np.isnan(values)] = 0x7FC0  # a GPU's NaN would round up to zero
    return halves.data.cast("B")


class DenseShard:
    """Positions here count from the shard's start. `assign` and `update` give their slot back.

    A change to a block may be put off with `defer`. So whatever touches a block's arrays calls
    `settle` first, as every method here does.
    """

    def __init__(
        self, name: str, layout: Layout, part: Shard, backend: Backend, halvings: int = 0
    ) -> None:
        self.name, self.layout, self.part = name, layout, part
        self.blocks = [(a - part.offset, b - part.offset) for a, b in layout.blocks(part, halvings)]
        self.stripes = [(part.offset + start) // layout.stripe for start, _ in self.blocks]
        self.lengths = [(stop - start) * layout.itemsize for start, stop in self.blocks]
        self.window = layout.window(part, halvings)  # blocks
        self.versions = [0] * len(self.blocks)
        self.rules: Sequence[Rule] = ()
        self.allowed: set[tuple[str, tuple[str, ...]]] = set()  # kinds, each with its live state
        self.values = backend.zeros(part.size, layout.master)
        self.state: dict[int, Array] = {}
        self._runs = [[Run(start, stop, self._tensor_at(start))] for start, stop in self.blocks]
        self._updates: list[Update] = []  # by tensor
        self.codec, self._backend = backend.codec(layout.dtype), backend
        self._marks: dict[Mark, int] = {}  # each with how many were made before it
        self._marks_made = 0
        self._deferred: dict[int, tuple[Callable[[], None], int]] = {}  # with `_marks_made` then

    @property
    def arrays(self) -> dict[int, Array]:
        """The values as number 0, and then the state."""
        return {0: self.values} | {place + 1: self.state[place] for place in sorted(self.state)}

    def array(self, number: int) -> Array:
        """One of `arrays`, which is allocated if need be."""
        if number and number - 1 not in self.state:
            self.state[number - 1] = self._backend.zeros(self.part.size, self.layout.master)
        return self.state[number - 1] if number else self.values

    def block_at(self, position: int) -> int:
        return bisect.bisect_right(self.blocks, position, key=lambda block: block[0]) - 1

    def steps_in(self, block: int) -> list[tuple[int, int, int]]:
        offset = self.part.offset
        return [(offset + run.start, offset + run.stop, run.steps) for run in self._runs[block]]

    def steps(self) -> list[tuple[int, int, int]]:
        """Each run's start and stop in the table, and its step count."""
        return [run for block in range(len(self.blocks)) for run in self.steps_in(block)]

    def set_steps(self, steps: Sequence[Sequence[int]]) -> None:
        """The reverse, for ranges in order that may come from other shard boundaries."""
        starts = [start for start, _, _ in steps]
        self._split_at(one[0] for last, one in itertools.pairwise(steps) if one[2] != last[2])
        for run in itertools.chain(*self._runs):
            run.steps = steps[bisect.bisect_right(starts, self.part.offset + run.start) - 1][2]

    def set_rules(self, rules: Sequence[Rule]) -> None:
        """Give each tensor its rule. State and step counts carry on, unless its kind changes."""
        self.allow(rules)
        for run in itertools.chain(*self._runs):
            if self.rules and self.rules[run.tensor].kind != rules[run.tensor].kind:
                run.steps = 0
        places = {rule: place for place, rule in enumerate(set(rules))}
        self.rules, self._updates = rules, self.arrange(list(places), [places[r] for r in rules])

    def clear_state(self) -> None:
        """As if the rules had taken no step."""
        for run in itertools.chain(*self._runs):
            run.steps = 0
        for block in range(len(self.blocks)) if self.state else ():
            self.defer(block, partial(self._zero_state, *self.blocks[block]))

    def allow(self, rules: Sequence[Rule]) -> None:
        """Allocate the state that these rules, and those like them, use."""
        for place in state_places(rules):
            self.array(place + 1)
        self.allowed |= {(rule.kind, rule.live_state()) for rule in set(rules)}

    def arrange(self, rules: Sequence[Rule], groups: Sequence[int]) -> list[Update]:
        """Each tensor's update, given which of the rules it takes."""
        updates = [Update(rule, self, self._backend) for rule in rules]
        self._split(t for t in range(1, len(groups)) if groups[t] != groups[t - 1])
        return [updates[group] for group in groups]

    def isolate(self, tensors: Collection[int]) -> None:
        """Give these tensors runs of their own, so that `update` can leave them out."""
        self._split(edge for tensor in tensors for edge in (tensor, tensor + 1))

    def require_rules(self) -> None:
        if not self._updates:
            raise MismatchError(
                f"table {self.name!r} has no rule; give a worker an optimizer=, such as "
                "aps.SGD(lr=0.1), or aps.Assign() to store what is pushed",
                table=self.name,
            )

    def decode(self, block: int, slot: Slot, absent: Collection[int] = ()) -> None:
        """Turn the bytes in `slot` into values, and refuse them unless all are finite."""
        start, stop = self.blocks[block]
        values = slot.array(self.layout.master)
        if slot.form:
            self._unpack(block, slot, absent)
        if not (self.codec.finite if slot.form else self.codec.decode)(values, stop - start):
            first = start + int(np.isfinite(values[: stop - start]).argmin())
            raise self.non_finite(self._tensor_at(first))

    def non_finite(self, tensor: int) -> NonFiniteError:
        return NonFiniteError(
            f"tensor {self.layout.names[tensor]!r} of table {self.name!r} was sent NaN or "
            "infinity, and that block was left as it was; "
            "keep check_finite on to refuse such a write whole",
            table=self.name,
            tensor=self.layout.names[tensor],
        )

    def encoded(self, block: int, slot: Slot) -> bytes:
        """The reverse of `decode`."""
        start, stop = self.blocks[block]
        return bytes(self.codec.encode(slot.array(self.layout.master)[: stop - start]))

    def assign(self, block: int, slot: Slot) -> None:
        self._backend.assign(self.changing(block), *self.blocks[block], slot)

    def update(self, block: int, slot: Slot, launches: Sequence[Launch]) -> None:
        self._backend.update(self.changing(block), *self.blocks[block], slot, launches)

    def launches(
        self, block: int, staleness: int, absent: Collection[int], updates: Sequence[Update]
    ) -> list[Launch]:
        """A step of the rules. Absent tensors keep their values, state and step count."""
        launches, version, updates = [], self.versions[block], updates or self._updates
        for run in self._runs[block]:
            if run.tensor not in absent:
                run.steps += 1
                launches.append(updates[run.tensor].launch(run, version, staleness))
        return launches

    def changing(self, block: int) -> Array:
        """The values, for a change to this block. Each mark gets its copy first."""
        if self._deferred:
            self.settle(block)
        for mark in self._marks:
            mark.keep(block)
        return self.values

    def defer(self, block: int, change: Callable[[], None]) -> None:
        """Count the change as made, but leave its arithmetic until the block is next needed."""
        self.settle(block)
        self._deferred[block] = change, self._marks_made

    def settle(self, block: int) -> None:
        if block in self._deferred:
            change, earlier_marks = self._deferred.pop(block)
            for mark, number in self._marks.items():
                if number < earlier_marks:
                    mark.keep(block)
            change()

    def mark(self, *, with_state: bool) -> Mark:
        """Keep this moment, until `unmark`."""
        mark = self._new_mark(with_state)
        self._marks[mark] = self._marks_made
        self._marks_made += 1
        return mark

    def unmark(self, mark: Mark) -> None:
        del self._marks[mark]

    def read(self, block: int, deliver: Callable[[NDArray[Any]], None], array: int = 0) -> None:
        """Lend a block of one of `arrays` to `deliver`, now or later."""
        self.settle(block)
        self._backend.fetch(self.array(array), *self.blocks[block], deliver)

    def fetch(
        self, block: int, deliver: Deliver, mark: Mark | None = None, *, halved: bool = False
    ) -> None:
        """Call `deliver(block, version, bytes)`, now or later, with the block as it is now.

        With a `mark`, it is the block as it was then. With `halved`, it is bfloat16.
        """
        version, encode = self.versions[block], _halve if halved else self.codec.encode
        if mark:
            mark.fetch(0, block, lambda v: deliver(block, mark.version, encode(v)))
            return
        if self._deferred:  # `read` does the same, in three more calls for each pulled block
            self.settle(block)
        start, stop = self.blocks[block]
        self._backend.fetch(self.values, start, stop, lambda v: deliver(block, version, encode(v)))

    def zeros_for(self, block: int) -> Slot:
        start, stop = self.blocks[block]
        return self._zeros(stop - start)

    def _zero_state(self, start: int, stop: int) -> None:
        for array in self.state.values():
            self._backend.assign(array, start, stop, self._zeros(stop - start))

    def _zeros(self, count: int) -> Slot:
        slot = self._backend.take()
        slot.array(self.layout.master)[:count] = 0
        return slot

    def _new_mark(self, with_state: bool) -> Mark:
        arrays = self.arrays if with_state else {0: self.values}
        mark = Mark(arrays, self.blocks, self._backend, self.settle)
        mark.version = min(self.versions, default=0)
        mark.steps = self.steps() if with_state else []
        return mark

    def _unpack(self, block: int, slot: Slot, absent: Collection[int]) -> None:
        start, stop = (self.part.offset + edge for edge in self.blocks[block])
        singles = slot.array(np.dtype(np.float32))[: stop - start]
        packing.unpack(slot.form, bytes(slot.bytes[: slot.length]), singles)
        for gap in gaps(self.layout.pieces(start, stop), absent) if absent else ():
            singles[gap] = 0  # which a sign alone can't say, and a round would add up
        if self.layout.master != singles.dtype:
            with np.errstate(invalid="ignore"):
                slot.array(self.layout.master)[: stop - start] = singles.copy()

    def _tensor_at(self, position: int) -> int:
        return self.layout.tensor_at(self.part.offset + position)

    def _split(self, tensors: Iterable[int]) -> None:
        """Start a run where each of these tensors starts."""
        self._split_at(self.layout.offsets[tensor] for tensor in tensors)

    def _split_at(self, places: Iterable[int]) -> None:
        """These count from the table's start."""
        for place in places:
            if 0 < (at := place - self.part.offset) < self.part.size:
                runs = self._runs[self.block_at(at)]
                index = bisect.bisect_right(runs, at, key=lambda run: run.start)
                if (run := runs[index - 1]).start != at:
                    runs.insert(index, Run(at, run.stop, self._tensor_at(at), run.steps))
                    run.stop = at
