"""One of a model's tables, bound to the model's own tensors."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from aps.arrays.adopt import Sides
from aps.arrays.buffer import Buffer
from aps.clientside.binding import Binding, Work
from aps.clientside.membership import Membership
from aps.clientside.session import Session
from aps.clientside.transfer import Write
from aps.coq import Operation
from aps.protocol import messages as m
from aps.torch.inventory import as_bytes


class Part:
    def __init__(
        self,
        member: Membership,
        declaration: m.Declaration,
        tensors: Mapping[str, Tensor],
        check_finite: bool,
    ) -> None:
        self.name, self.layout = declaration.name, declaration.layout
        self.number = 0  # which the lead gives, in the order that tables are made
        self.trained = not self.layout.viewed
        self._sides: Sides = {}
        self.binding = Binding(member, declaration, self.values(tensors), check_finite)

    async def open(self, session: Session, first: Work[None] | None) -> None:
        await self.binding.open(session, first)
        assert self.binding.table
        self.number, self.layout = self.binding.table.id, self.binding.table.layout
        self.mode = self.binding.table.mode

    def bind(self, tensors: Mapping[str, Tensor], taken: Collection[str]) -> None:
        """`taken` are the tensors that later tables hold. Their stale copies here go nowhere."""
        nowhere = {
            name: torch.zeros((), dtype=tensors[name].dtype).expand(tensors[name].shape)
            for name in self.layout.names
            if name in taken
        }
        self.binding.param = self.values({**tensors, **nowhere})

    def diverge(self) -> None:
        """Note that the model no longer holds what was last pulled."""
        if self.binding.table:
            self.binding.table.mirror = None

    def push_and_pull(self, write: Write, target: Buffer) -> Operation:
        """Queue both, from the loop. Returns the pull."""
        table = self.binding.live()
        table.write(table.begin(), write, check_finite=False)
        table.pull(pull := table.begin(), target)
        return pull

    def values(self, tensors: Mapping[str, Tensor]) -> Buffer:
        view = torch.Tensor.detach if self.trained else as_bytes
        return self._buffer({name: view(tensors[name]) for name in self.layout.names}, "param")

    def gradients(self, tensors: Mapping[str, Tensor]) -> Buffer:
        return self._buffer({name: tensors.get(name) for name in self.layout.names}, "grad")

    def _buffer(self, arrays: Mapping[str, Tensor | None], role: str) -> Buffer:
        return Buffer(arrays, role, self.name, self.layout, self._sides).marked()
