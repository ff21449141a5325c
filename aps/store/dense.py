"""One server's part of a table: its values, its rules' state, and each block's version."""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from aps.errors import MismatchError, NonFiniteError
from aps.kernels.base import Array, Backend, Launch, Slot
from aps.kernels.source import Variant
from aps.layout import Layout
from aps.rules import Rule
from aps.shards import Shard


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
        variant = Variant.of(rule, shard.layout.master)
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


class DenseShard:
    """Positions here count from the shard's start. Each method that takes a slot gives it back."""

    def __init__(self, name: str, layout: Layout, shard: Shard, backend: Backend) -> None:
        self.name, self.layout, self.shard = name, layout, shard
        self.blocks = [(a - shard.offset, b - shard.offset) for a, b in layout.blocks(shard)]
        self.lengths = [(stop - start) * layout.itemsize for start, stop in self.blocks]
        self.versions = [0] * len(self.blocks)
        self.rules: Sequence[Rule] = ()
        self.values = backend.zeros(shard.size, layout.master)
        self.state: dict[int, Array] = {}
        self._runs = [[Run(start, stop, self._tensor_at(start))] for start, stop in self.blocks]
        self._updates: list[Update] = []  # by tensor
        self._backend, self._codec = backend, backend.codec(layout.dtype)

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes) * (1 + len(self.state))

    def set_rules(self, rules: Sequence[Rule]) -> None:
        """Give each tensor its rule. State and step counts carry on."""
        for place in state_places(rules):
            if place not in self.state:
                self.state[place] = self._backend.zeros(self.shard.size, self.layout.master)
        updates = {rule: Update(rule, self, self._backend) for rule in set(rules)}
        self.rules, self._updates = rules, [updates[rule] for rule in rules]
        self._split(t for t in range(1, len(rules)) if self._updates[t] is not self._updates[t - 1])

    def isolate(self, tensors: Collection[int]) -> None:
        """Give these tensors runs of their own, so that `update` can leave them out."""
        self._split(edge for tensor in tensors for edge in (tensor, tensor + 1))

    def assign(self, block: int, slot: Slot) -> None:
        start, stop = self.blocks[block]
        self._check(block, slot)
        self._backend.assign(self.values, start, stop, slot)

    def update(self, block: int, slot: Slot, staleness: int, absent: Collection[int]) -> None:
        """Apply a gradient. Absent tensors keep their values, their state and their step count."""
        if not self._updates:
            self._backend.give(slot)
            raise MismatchError(f"table {self.name!r} has no rule; give a worker an optimizer=")
        self._check(block, slot)
        launches, version = [], self.versions[block]
        for run in self._runs[block]:
            if run.tensor not in absent:
                run.steps += 1
                launches.append(self._updates[run.tensor].launch(run, version, staleness))
        start, stop = self.blocks[block]
        self._backend.update(self.values, start, stop, slot, launches)

    def fetch(self, block: int, deliver: Callable[[int, int, memoryview], None]) -> None:
        """Call `deliver(block, version, bytes)`, now or later, with the block as it is now."""
        start, stop = self.blocks[block]
        version, encode = self.versions[block], self._codec.encode
        self._backend.fetch(self.values, start, stop, lambda v: deliver(block, version, encode(v)))

    def _check(self, block: int, slot: Slot) -> None:
        start, stop = self.blocks[block]
        values = slot.array(self.layout.master)
        if not self._codec.decode(values, stop - start):
            first = start + int(np.isfinite(values[: stop - start]).argmin())
            self._backend.give(slot)
            raise NonFiniteError(
                f"tensor {self.layout.names[self._tensor_at(first)]!r} of table {self.name!r} "
                "was sent NaN or infinity, and that block was left as it was; "
                "keep check_finite on to refuse such a write whole"
            )

    def _tensor_at(self, position: int) -> int:
        return self.layout.tensor_at(self.shard.offset + position)

    def _split(self, tensors: Iterable[int]) -> None:
        """Start a run where each of these tensors starts."""
        for tensor in tensors:
            at = self.layout.offsets[tensor] - self.shard.offset
            if 0 < at < self.shard.size:
                runs = self._runs[at // self.blocks[0][1]]
                index = bisect.bisect_right(runs, at, key=lambda run: run.start)
                if (run := runs[index - 1]).start != at:
                    runs.insert(index, Run(at, run.stop, self._tensor_at(at), run.steps))
                    run.stop = at
