"""A step's transfer, left to run during the next forward and backward pass.

Each trained tensor has one stage in main memory. The gradient leaves from it, and since a pull
follows its push block by block, the new weights can land in the same place. The model itself
changes only in `optimizer.step()`.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.optim import Optimizer

from aps.arrays.buffer import Buffer
from aps.arrays.shared import zeros
from aps.base.errors import UsageError
from aps.clientside.models.table import ModelTable, StepRules
from aps.coq import Operation
from aps.torch.buffers import share_buffers
from aps.torch.remote import Gradients, ServerTraining
from aps.torch.training import Attachment


class OverlappedTraining(ServerTraining):
    """A step takes the weights that the step before it pulled, and only queues its own push."""

    def __init__(self, attachment: Attachment, optimizer: Optimizer) -> None:
        super().__init__(attachment, optimizer)
        self._stages: dict[str, Tensor] = {}
        self._targets: dict[ModelTable, Buffer] = {}  # over the stages
        self._pulls: dict[ModelTable, Operation] = {}  # whose weights the model has yet to take
        self._versions: dict[ModelTable, int] = {}  # of the model's weights

    def flush(self) -> None:
        self._tables.refresh()
        with torch.no_grad():
            self._land()
        self._edits = self._count_edits()

    def require_current(self) -> None:
        if self._pulls:
            raise UsageError(
                "with overlap the model is a step behind, and sending it would undo that step; "
                "call recv_param() and wait() before you change or send the weights"
            )

    def forget(self) -> None:
        super().forget()
        self._pulls, self._versions = {}, {}

    def _transfer(self, gradients: Gradients | None, rules: StepRules) -> None:
        trained = self._tables.trained
        if not self._pulls:
            self._call(self._member.wait)
        seen = {table: self._versions.get(table, table.version) for table in trained}
        if self._pulls:
            self._land()
        else:
            self._versions = seen
        for table in trained:
            if table not in self._targets:
                self._stage(table)
        staged = gradients and {name: self._stages[name].copy_(g) for name, g in gradients.items()}
        steps = {
            table: table.gradient_step(staged, rules, self._targets[table], seen[table])
            for table in trained
        }
        share = share_buffers(self._tables, self._inventory, in_step=False, copy=True)

        async def queue() -> None:
            await share()
            for table, step in steps.items():
                self._pulls[table] = step()

        self._call(queue)

    def _land(self) -> None:
        pulls, self._pulls = self._pulls, {}
        try:
            self._call(self._member.wait)
        finally:
            for table, pull in pulls.items():
                if pull.done() and not pull.error:
                    self._versions[table] = table.version
                    for name in table.names:
                        self._inventory.tensors[name].copy_(self._stages[name])

    def _stage(self, table: ModelTable) -> None:
        layout, tensors = table.layout, self._inventory.tensors
        size = layout.size * layout.itemsize
        if any(tensors[name].is_cuda for name in layout.names):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            memory = torch.from_numpy(zeros(size, "uint8"))
        flat = memory.view(tensors[layout.names[0]].dtype)
        for name, (start, stop) in zip(layout.names, pairwise(layout.offsets), strict=True):
            self._stages[name] = flat[start:stop].view(tensors[name].shape)
        self._targets[table] = table.values(self._stages)
