"""A tensor that FSDP2 has sharded, as one array that an island's first rank can read and write.

Each range is fetched from the ranks that hold it when a transfer gets to it. So no rank gathers
the model, and the job needn't know how any island is sharded.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from aps.arrays import host
from aps.base.errors import UsageError
from aps.spec.layout import numpy_dtype
from aps.torch.inventory import dtype_of, is_sharded, local
from aps.torch.ranks import Ranks


class Access(Struct, tag=True):
    """The first rank asks for these bytes of another's part, or with `write` sends them."""

    role: str  # "param", "grad" or "spare"
    name: str
    start: int
    stop: int
    write: bool


class Holder(NamedTuple):
    rank: int
    start: int  # in the whole tensor's bytes
    stop: int


class Parts:
    """One rank's parts of the sharded tensors.

    Every rank `lend`s its own. The first then makes `Access`es, which the others `serve`.
    """

    def __init__(self, ranks: Ranks, tensors: Mapping[str, Tensor], timeout: float) -> None:
        self._ranks, self._timeout = ranks, timeout
        self._like = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
        self.holders = {name: _holders(name, t, ranks.members) for name, t in self._like.items()}
        self._own: dict[str, dict[str, Tensor]] = {"spare": {}}  # by role and name, as bytes

    def lend(self, role: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns the same tensors, with a `Spread` for each that is sharded."""
        sharded = [name for name in tensors if name in self._like]
        self._own[role] = {name: _bytes(local(tensors[name]).detach()) for name in sharded}
        return {**tensors, **{name: self._spread(role, name) for name in sharded}}

    def spare(self, name: str) -> "Spread":
        """Each rank allocates its part when that is first used."""
        return self._spread("spare", name)

    def access(self, rank: int, access: Access, data: Tensor) -> None:
        if rank:
            self._ranks.tell(rank, access, self._timeout)
            move = self._ranks.send if access.write else self._ranks.receive
            move(rank, data, self._timeout)
        elif access.write:
            self._part(access).copy_(data)
        else:
            data.copy_(self._part(access))

    def serve(self, access: Access) -> None:
        part = self._part(access)
        if not access.write:
            self._ranks.send(0, part.cpu())
        elif part.is_cuda:
            self._ranks.receive(0, stage := torch.empty_like(part, device="cpu"))
            part.copy_(stage)
        else:
            self._ranks.receive(0, part)

    def _part(self, access: Access) -> Tensor:
        own = self._own[access.role]
        if access.name not in own:
            own[access.name] = torch.zeros_like(self._own["param"][access.name], device="cpu")
        return own[access.name][access.start : access.stop]

    def _spread(self, role: str, name: str) -> "Spread":
        like = self._like[name]
        return Spread(self, role, name, tuple(like.shape), numpy_dtype(dtype_of(like)))


class Spread(host.Tensor):
    def __init__(
        self, parts: Parts, role: str, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(torch.empty(shape, device="meta"), dtype)
        self._owner, self._role, self._name = parts, role, name

    def as_bytes(self) -> "Spread":
        shape = *self.shape, self.dtype.itemsize
        return Spread(self._owner, self._role, self._name, shape, np.dtype(np.uint8))

    def read(self, start: int, stop: int) -> memoryview:
        self._move(start, stop, view := self.landing(start, stop), write=False)
        return view

    def landed(self, start: int, stop: int, view: memoryview) -> None:
        self._move(start, stop, view, write=True)

    def _move(self, start: int, stop: int, view: memoryview, *, write: bool) -> None:
        """A part that is replicated is read from one of its holders, and written to all."""
        start, stop = start * self.dtype.itemsize, stop * self.dtype.itemsize
        data, read = torch.frombuffer(view, dtype=torch.uint8), set()
        for rank, begin, end in self._owner.holders[self._name]:
            first, last = max(start, begin), min(stop, end)
            if first < last and (write or first not in read):
                read.add(first)
                access = Access(self._role, self._name, first - begin, last - begin, write)
                self._owner.access(rank, access, data[first - start : last - start])


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0).byte()


def _holders(name: str, tensor: Any, members: list[int]) -> list[Holder]:
    mesh = tensor.device_mesh.mesh
    if sorted(mesh.flatten().tolist()) != sorted(members):
        raise UsageError(
            f"tensor {name!r} is sharded over ranks {mesh.flatten().tolist()}, but group= has "
            f"{members}; give attach() a group of all the ranks that share the model",
            tensor=name,
        )
    by_rows = (type(p).__name__ == "Shard" and p.dim == 0 for p in tensor.placements)
    simple = [
        shards or p.is_replicate() for shards, p in zip(by_rows, tensor.placements, strict=True)
    ]
    if not (all(simple) and tensor.ndim and local(tensor).is_contiguous()) or tensor.is_complex():
        raise UsageError(
            f"tensor {name!r} is {dtype_of(tensor)} with the placements {tensor.placements}, and "
            "aps follows only real tensors that are sharded by rows; use fully_shard's defaults",
            tensor=name,
        )
    row, holders = math.prod(tensor.shape[1:]) * tensor.itemsize, []
    for place in itertools.product(*map(range, mesh.shape)):
        start, stop = 0, tensor.shape[0]
        for index, count, placement in zip(place, mesh.shape, tensor.placements, strict=True):
            if placement.is_shard():  # as torch.chunk cuts
                chunk = -(-(stop - start) // count)
                start, stop = (
                    min(start + index * chunk, stop),
                    min(start + (index + 1) * chunk, stop),
                )
        holders.append(Holder(members.index(int(mesh[place])), start * row, stop * row))
    return sorted(holders)
