"""A step's transfer, left to run during the next forward and backward pass.

Each trained tensor has one stage in main memory. The gradient leaves from it, and since a pull
follows its push block by block, the new weights can land in the same place. The model itself
changes only in `optimizer.step()`.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from aps.arrays.buffer import Buffer
from aps.arrays.shared import zeros
from aps.base.errors import UsageError
from aps.clientside.binding import Call
from aps.clientside.models.buffers import share_buffers, together
from aps.clientside.models.table import ModelTable, StepRules
from aps.clientside.models.tables import ModelTables
from aps.clientside.models.training import Gradients, ServerTraining
from aps.coq import Operation
from aps.torch.model import as_reals


class OverlappedTraining(ServerTraining):
    """A step takes the weights that the step before it pulled, and only queues its own push."""

    overlaps = True

    def __init__(self, tables: ModelTables, call: Call) -> None:
        super().__init__(tables, call)
        self._stages: dict[str, Tensor] = {}
        self._targets: dict[ModelTable, Buffer] = {}  # over the stages
        self._pulls: dict[ModelTable, Operation] = {}  # whose weights the model has yet to take
        self._versions: dict[ModelTable, int] = {}  # of the model's weights

    @property
    def unsent(self) -> int:
        return int(any(pull.error or not pull.done() for pull in self._pulls.values()))

    @property
    def is_settled(self) -> bool:
        return not self._pulls

    def flush(self, *, edited: bool = False) -> None:
        self._tables.refresh()
        self._land(list(self._pulls))

    def require_current(self) -> None:
        if self._pulls:
            raise UsageError(
                "with overlap the model is a step behind, and sending it would undo that step; "
                "call recv_param() and wait() before you change or send the weights"
            )

    def forget(self) -> None:
        self._pulls, self._versions = {}, {}

    def transfer(
        self,
        tables: Sequence[ModelTable],
        gradients: Gradients | None,
        rules: StepRules,
        *,
        buffers: bool,
    ) -> None:
        if not self._pulls:
            self._call(self._member.wait)
        seen = {table: self._versions.setdefault(table, table.version) for table in tables}
        self._land([table for table in tables if table in self._pulls])
        for table in tables:
            if table not in self._targets:
                self._stage(table)
        staged = gradients and {name: self._stages[name].copy_(g) for name, g in gradients.items()}
        steps = {
            table: table.gradient_step(staged, rules, self._targets[table], seen[table])
            for table in tables
        }
        shares = share_buffers(self._tables, in_step=False, copy=True) if buffers else []

        async def queue() -> None:
            await together(shares)
            for table, step in steps.items():
                self._pulls[table] = step()

        self._call(queue)

    def _land(self, tables: Sequence[ModelTable]) -> None:
        pulls = {table: self._pulls.pop(table) for table in tables}
        try:
            if pulls:
                self._call(self._member.wait)
        finally:
            for table, pull in pulls.items():
                if pull.done() and not pull.error:
                    self._versions[table] = table.version
                    for name in table.names:
                        self._tensor(name).copy_(self._stages[name])

    def _tensor(self, name: str) -> Tensor:
        return as_reals(self._tables.model.tensors[name])

    def _stage(self, table: ModelTable) -> None:
        layout = table.layout
        tensors, size = [self._tensor(name) for name in layout.names], layout.size * layout.itemsize
        if any(tensor.is_cuda for tensor in tensors):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            memory = torch.from_numpy(zeros(size, "uint8"))
        flat = memory.view(tensors[0].dtype)
        spans = zip(layout.names, layout.shapes, pairwise(layout.offsets), strict=True)
        for name, shape, (start, stop) in spans:
            self._stages[name] = flat[start:stop].view(shape)
        self._targets[table] = table.values(self._stages)
