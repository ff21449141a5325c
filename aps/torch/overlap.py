"""A step's transfer, left to run during the next forward and backward pass.

Each trained tensor has one stage in main memory. The gradient leaves from it, and since a pull
follows its push block by block, the new weights can land in the same place. The model itself
changes only in `optimizer.step()`.
"""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.optim import Optimizer

from aps.arrays.buffer import Buffer
from aps.arrays.shared import zeros
from aps.base.errors import UsageError
from aps.coq import Operation
from aps.protocol import messages as m
from aps.torch.buffers import share_buffers
from aps.torch.part import Part
from aps.torch.remote import Gradients, Remote
from aps.torch.tables import Tables
from aps.torch.training import Call


class Overlapped(Remote):
    def __init__(self, tables: Tables, optimizer: Optimizer, call: Call) -> None:
        super().__init__(tables, optimizer, call)
        self._stages: dict[str, Tensor] = {}
        self._targets: dict[Part, Buffer] = {}  # over the stages
        self._pulls: dict[Part, Operation] = {}  # whose weights the model has yet to take
        self._versions: dict[Part, int] = {}  # of the model's weights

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

    def _transfer(self, gradients: Gradients | None, terms: Mapping[Part, m.Terms]) -> None:
        if not self._pulls:
            self._call(self._tables.member.wait)
        seen = {part: self._versions.get(part, part.binding.version) for part in terms}
        if self._pulls:
            self._land()
        else:
            self._versions = seen
        for part in terms.keys() - self._targets.keys():
            self._stage(part)
        staged = gradients and {name: self._stages[name].copy_(g) for name, g in gradients.items()}
        writes = {part: self._write(part, staged, terms[part]) for part in terms}
        share = share_buffers(self._tables, in_step=False, copy=True)

        async def queue() -> None:
            await share()
            for part, write in writes.items():
                write.seen = seen[part]
                self._pulls[part] = part.push_and_pull(write, self._targets[part])

        self._call(queue)

    def _land(self) -> None:
        pulls, self._pulls = self._pulls, {}
        try:
            self._call(self._tables.member.wait)
        finally:
            for part, pull in pulls.items():
                if pull.done() and not pull.error:
                    self._versions[part] = part.binding.version
                    for name in part.layout.names:
                        self._tables.inventory.tensors[name].copy_(self._stages[name])

    def _stage(self, part: Part) -> None:
        layout, tensors = part.layout, self._tables.inventory.tensors
        size = layout.size * layout.itemsize
        if any(tensors[name].is_cuda for name in layout.names):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            memory = torch.from_numpy(zeros(size, "uint8"))
        flat = memory.view(tensors[layout.names[0]].dtype)
        for name, (start, stop) in zip(layout.names, pairwise(layout.offsets), strict=True):
            self._stages[name] = flat[start:stop].view(tensors[name].shape)
        self._targets[part] = part.values(self._stages)
