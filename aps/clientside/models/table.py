"""One of a model's tables, bound to the model's own tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from aps.arrays.adopt import Sides
from aps.arrays.buffer import Buffer
from aps.clientside.binding import Binding
from aps.clientside.models.model import Model
from aps.clientside.snapshots import change_after
from aps.clientside.table_set import TableSet
from aps.clientside.writes_and_reads import Write
from aps.coq import Operation
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD
from aps.spec.layout import Layout
from aps.spec.rules import Rule, RuleSpec


class StepRules(NamedTuple):
    """The hyperparameters of one step, which replace the table's own."""

    specs: tuple[RuleSpec, ...]
    groups: Mapping[str, int]  # which of `specs` each trained tensor takes
    missed: int = 0  # steps, by which the schedule that they are from is behind the job
    yields: bool = False  # it may have started over


class ModelTable(Binding):
    """A `Binding` whose `param` is some of a model's tensors.

    `ModelTables` makes and opens it, and adapters step it. It holds trained parameters of one
    dtype, or else tensors that no rule touches. Its calls have two halves, as `Binding`'s do.
    """

    def __init__(
        self, tables: TableSet, declaration: m.Declaration, model: Model, check_finite: bool
    ) -> None:
        self.name, self.trained = declaration.name, not declaration.loose
        self._model = model
        self._sides: Sides = {}
        param = self._values(model.tensors, declaration.layout)
        super().__init__(tables, declaration, param, None, check_finite)

    @property
    def layout(self) -> Layout:
        return self.param.layout

    @property
    def names(self) -> Sequence[str]:
        """Of its tensors, in the table's order."""
        return self.layout.names

    @property
    def number(self) -> int:
        """The lead numbers tables in the order that they are made."""
        return self._latest.attached.table

    def bind(self, taken: Collection[str]) -> None:
        """`taken` are the tensors that later tables hold. Their stale copies here go nowhere."""
        nowhere = {name: self._model.placeholder(name) for name in self.names if name in taken}
        self.param = self.values({**self._model.tensors, **nowhere})

    def values(self, tensors: Mapping[str, Any]) -> Buffer:
        """This table's share of `tensors`, which stand in for the model's."""
        return self._values(tensors, self.layout)

    def spare(self) -> Buffer:
        elsewhere = self._model.spare(self.names)
        return self.values(elsewhere) if elsewhere else super().spare()

    def diverge(self) -> None:
        """Note that the model no longer holds what was last pulled."""
        self._latest.note_pulled(None)

    def is_equipped(self, rule: Rule) -> bool:
        return self._handle.is_equipped(rule)

    async def equip(self, rule: Rule) -> None:
        """Have the servers compile a rule that steps will bring."""
        await self._handle.equip(rule)

    async def clear_state(self) -> None:
        await change_after(table := self.live(), -1)  # an open round is queued work too
        await table.clear_state()

    async def count_steps(self) -> m.Steps:
        await (table := self.live()).opened()
        return await table.session.steps_in(table.id)

    def gradient_step(
        self,
        gradients: Mapping[str, Any] | None,
        rules: StepRules,
        target: Buffer | None = None,
        seen: int | None = None,
    ) -> Callable[[], Operation]:
        """A push, and behind it a pull into `target` or the model. The operation is the pull's.

        The caller has checked that the gradients are finite. None sends a refusal, which lets the
        other workers' round go on. `seen` is the version that they were worked out from, if that
        is not the last one pulled.
        """
        specs, places, missed, yields = rules
        groups = tuple(places.get(name, 0) for name in self.names) if specs else ()
        terms = self.terms(rules=specs, groups=groups, missed=missed, yields=yields)
        arrays = {name: (gradients or {}).get(name) for name in self.names}
        source = Buffer(arrays, "grad", self.name, self.layout, self._sides).marked()
        write = Write(GRAD, source, self._latest.paced, terms, refused=gradients is None, seen=seen)
        return partial(self._gradient_step, write, target or self.target())

    def publish(self, copies: Mapping[str, Any] | None = None) -> Callable[[], Operation]:
        """Replace the table's values with the model's, or with `copies`, finite or not."""
        return partial(self._publish, self.values(copies) if copies else self.target())

    def _gradient_step(self, write: Write, target: Buffer) -> Operation:
        table = self._handle.live()
        table.write(table.begin(), write, check_finite=False)
        table.pull(pull := table.begin(), target)
        return pull

    def _publish(self, source: Buffer) -> Operation:
        table = self._handle.live()
        table.push(operation := table.begin(), ASSIGN, source, check_finite=False)
        return operation

    def _values(self, tensors: Mapping[str, Any], layout: Layout) -> Buffer:
        as_bytes = bool(layout.viewed)
        arrays = {n: self._model.array(tensors[n], as_bytes=as_bytes) for n in layout.names}
        return Buffer(arrays, "param", self.name, layout, self._sides).marked()
