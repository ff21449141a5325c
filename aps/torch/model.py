"""A torch module, as the `Model` that `ModelTables` moves."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from aps.clientside.models.tables import Origin
from aps.spec.layout import FLOATS, PARTS, Layout
from aps.torch.inventory import Inventory, dtype_of, first_non_finite, is_sharded, local
from aps.torch.spread import Parts, Spread


class TorchModel:
    """Trained tables hold a complex tensor as pairs of reals, as torch's optimizers see it.

    With `parts`, a tensor that FSDP2 has sharded is a `Spread` here, which reaches the other ranks.
    """

    def __init__(self, inventory: Inventory, parts: Parts | None) -> None:
        self.inventory, self.buffers, self.aliases = inventory, inventory.buffers, inventory.aliases
        self.stale = False  # the user's code has run since the inventory last looked
        self.touched = False  # by a transfer, since someone last cleared this
        self._parts = parts
        self._generation = self._bound = inventory.generation
        self.tensors = self.lend("param", inventory.tensors)
        norms = (each for each in inventory.model.modules() if isinstance(each, _NormBase))
        kept = (tensor for norm in norms for tensor in (norm.running_mean, norm.running_var))
        names = [name for tensor in kept if (name := inventory.names.get(id(tensor)))]
        self.statistics = [name for name in names if self.dtype(name) == self.dtype(names[0])]
        self._watched: set[str] = set()

    def origin(self, first_step: int) -> Origin:
        pairs = tuple(
            name for name, tensor in self.inventory.tensors.items() if tensor.is_complex()
        )
        configs = getattr(self.inventory.model, "peft_config", {})
        lora = {name: json.dumps(each.to_dict(), default=list) for name, each in configs.items()}
        return Origin(first_step, pairs=pairs, lora=lora)

    def update(self) -> None:
        """Every rank of an island does so before each call. One process can wait for a transfer."""
        self.inventory.look_again()
        self.stale = False
        if self._generation != self.inventory.generation:
            self._generation = self.inventory.generation
            self.tensors = self.lend("param", self.inventory.tensors)

    def look_again(self) -> bool:
        if self.stale:
            self.update()
        moved = self._bound != self._generation
        self._bound, self.touched = self._generation, True
        return moved

    def lend(self, role: str, tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
        return self._parts.lend(role, tensors) if self._parts else tensors

    def spare(self, names: Iterable[str]) -> Mapping[str, Any] | None:
        if not self._parts:
            return None
        tensors = self.inventory.tensors
        return {
            name: self._parts.spare(name)
            if is_sharded(tensors[name])
            else torch.zeros_like(
                tensors[name], device="cpu", memory_format=torch.contiguous_format
            )
            for name in names
        }

    def watch(self) -> None:
        """Expect what is finite now to stay so. A mask or an observer may begin at infinity."""
        self._watched = {
            name
            for name, tensor in self.inventory.tensors.items()
            if dtype_of(tensor) in FLOATS and not first_non_finite({name: local(tensor)})
        }

    def spoilt(self, names: Iterable[str]) -> str | None:
        tensors = self.inventory.tensors
        return first_non_finite({n: local(tensors[n]) for n in names if n in self._watched})

    def copies(self, names: Iterable[str]) -> Mapping[str, Tensor]:
        return {name: self.inventory.tensors[name].clone() for name in names}

    def layout(self, names: Iterable[str]) -> Layout:
        tensors = {name: self.inventory.tensors[name] for name in names}
        [dtype] = set(map(dtype_of, tensors.values()))
        pair = (2,) if dtype in PARTS else ()
        shapes = tuple((*tensor.shape, *pair) for tensor in tensors.values())
        return Layout(PARTS.get(dtype, dtype), tuple(tensors), shapes)

    def byte_layout(self, names: Iterable[str]) -> Layout:
        tensors = {name: self.inventory.tensors[name] for name in names}
        shapes = tuple((*t.shape, t.itemsize) for t in tensors.values())
        return Layout("uint8", tuple(tensors), shapes, tuple(map(dtype_of, tensors.values())))

    def dtype(self, name: str) -> str:
        return dtype_of(self.inventory.tensors[name])

    def array(self, tensor: Tensor | Spread, *, as_bytes: bool) -> Tensor | Spread:
        if isinstance(tensor, Spread):
            return tensor.as_bytes() if as_bytes else tensor
        array = tensor.detach().unsqueeze(-1).view(torch.uint8) if as_bytes else as_reals(tensor)
        # NumPy's view would forbid resizing the storage for good, so it is given a twin.
        return array if array.is_cuda else torch.from_dlpack(array)  # type: ignore[attr-defined]

    def placeholder(self, name: str) -> Tensor:
        tensor = self.inventory.tensors[name]
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    def settle(self) -> None:
        """Wait for the model's GPUs, since a new table has no stream of the caller's to follow."""
        for device in dict.fromkeys(tensor.device for tensor in self.inventory.tensors.values()):
            if device.type == "cuda":
                torch.cuda.synchronize(device)


def as_reals(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
