"""A model's tensors, under the names that its state_dict gives them. Tied ones count once."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from aps.base.errors import MismatchError, UsageError

log = logging.getLogger("aps")

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
INSERTED = ("", "_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile and checkpointing
AGAIN = "stop(), and attach the changed model with another table="


class Inventory:
    """The names are the job's, and are fixed when it is made. The model may change afterwards.

    `look_again` finds the tensor that now stands for each name. It follows a tensor that has moved
    or been replaced, warns once of each that is new, renamed or gone, and refuses one that has
    another shape or dtype. `generation` counts the times that any tensor's memory has changed.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules()):
            raise UsageError(
                "FullyShardedDataParallel hides the model's parameters; use "
                "torch.distributed.fsdp.fully_shard, and give attach() its process group as group="
            )
        self.model = unwrapped(model)
        self._sharded = [each for each in self.model.modules() if hasattr(each, "reshard")]
        self._reshard()
        state = self.model.state_dict(keep_vars=True)
        saved = {id(tensor) for tensor in (*state.values(), *self.model.parameters())}
        self._unsaved = {name for name, tensor in _walk(self.model) if id(tensor) not in saved}
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[int, str] = {}  # by each tensor's id
        for name, tensor in self._survey().items():
            _require_usable(name, tensor)
            if tensor.numel() and self.names.setdefault(id(tensor), name) == name:
                self.tensors[name] = tensor
        if not self.tensors:
            raise UsageError("this model has no parameters and no buffers")
        keys = {path("", key): self.names.get(id(value)) for key, value in state.items()}
        self.aliases = {alias: name for alias, name in keys.items() if name not in (None, alias)}
        self.buffers = [n for n, t in self.tensors.items() if not isinstance(t, nn.Parameter)]
        self.generation, self.fits = 0, True  # each tensor has its first shape and dtype
        self._kinds = {name: _kind(tensor) for name, tensor in self.tensors.items()}
        self._strangers: dict[int, tuple[str, Tensor]] = {}  # what befell parameters not in the job
        self._reported: set[str] = set()
        self._structure, self._memory = self._list_structure(), self._list_memory()

    def look_again(self) -> None:
        self._reshard()
        if self._list_structure() != self._structure:
            self._follow(self._survey())
            self._structure = self._list_structure()
            self.generation += 1
        if (memory := self._list_memory()) != self._memory or not self.fits:
            self.fits = False
            for name, tensor in self.tensors.items():
                self._require_same_kind(name, tensor)
            self._memory, self.fits = memory, True
            self.generation += 1

    def refusal_of(self, parameter: Tensor) -> UsageError | None:
        """For a parameter that an optimizer has and the job lacks, if the model explains why."""
        if not (found := self._strangers.get(id(parameter))):
            return None
        name = found[0]
        if name in self.tensors:
            text = "was replaced after attach(), and the optimizer still has the old one"
            fix = "copy the new values into it, or stop() and attach a new optimizer"
        else:
            text, fix = "was added after attach(), so the job can't train it", AGAIN
        return UsageError(f"parameter {name!r} {text}; {fix}", tensor=name)

    def _reshard(self) -> None:
        """After a forward pass, FSDP2 leaves a gathered copy in the place of each parameter."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]

    def _survey(self) -> dict[str, Tensor]:
        found = {name: tensor for name, tensor in _walk(self.model) if name not in self._unsaved}
        self._modules = list(self.model.modules())
        self._held = [*_members(self._modules)]  # so that no other object can take their ids
        self._empty = [t for t in found.values() if nn.parameter.is_lazy(t) or not t.numel()]
        return found

    def _list_structure(self) -> list[int]:
        return [*map(id, _members(self._modules)), *map(Tensor.numel, self._empty)]

    def _list_memory(self) -> list[tuple[int, torch.Size]]:
        tensors = map(local, self.tensors.values()) if self._sharded else self.tensors.values()
        return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]

    def _follow(self, found: dict[str, Tensor]) -> None:
        """A parameter keeps its name wherever it goes, since the optimizer knows it by itself."""
        places = {id(tensor): name for name, tensor in reversed(found.items())}
        kept = {id(t) for t in self.tensors.values() if isinstance(t, nn.Parameter)} & places.keys()
        changes, tensors = {}, dict(self.tensors)
        for name, old in self.tensors.items():
            if (new := found.get(name)) is old:
                continue
            if id(old) not in kept and new is not None and id(new) not in kept:
                tensors[name] = new
                if isinstance(old, nn.Parameter):
                    self._strangers[id(old)] = name, old
            else:
                changes[name] = f"is now {places[id(old)]!r}" if id(old) in places else "is gone"
        self.tensors, self.names = tensors, {id(tensor): name for name, tensor in tensors.items()}
        for name, tensor in reversed(found.items()):
            lazy = nn.parameter.is_lazy(tensor)
            if id(tensor) not in self.names and (lazy or tensor.numel()):
                changes[name] = "is new"
                if isinstance(tensor, nn.Parameter):
                    self._strangers[id(tensor)] = name, tensor
        self._report(dict(reversed(changes.items())))

    def _report(self, changes: dict[str, str]) -> None:
        if news := [f"{name!r} {changes[name]}" for name in changes if name not in self._reported]:
            self._reported.update(changes)
            log.warning(
                "the job has only the tensors that this model had at attach(), but tensor %s%s; "
                "make such changes first, and run a batch first if tensors take their shape from "
                "one, or else %s",
                ", ".join(news[:4]),
                f", and {len(news) - 4} more have changed" if len(news) > 4 else "",
                AGAIN,
            )

    def _require_same_kind(self, name: str, tensor: Tensor) -> None:
        if (kind := _kind(tensor)) != self._kinds[name]:
            raise MismatchError(
                f"tensor {name!r} was {self._kinds[name]} at attach(), and is now {kind}; cast or "
                "resize it first, and run a batch first if it takes its shape from one, or else "
                f"{AGAIN}",
                tensor=name,
            )


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DistributedDataParallel, which torch.compile may have wrapped in its turn."""
    wrapper = getattr(model, "_orig_mod", model)
    inner: nn.Module = wrapper.module if isinstance(wrapper, WRAPPERS) else model
    return inner


def path(prefix: str, key: str) -> str:
    """A tensor's name, from its module's and its attribute's."""
    return ".".join(part for part in f"{prefix}.{key}".split(".") if part not in INSERTED)


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_sharded(tensor: Tensor) -> bool:
    """Is it a DTensor? That class is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This process's part of it."""
    return getattr(tensor, "_local_tensor", tensor)


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    # One norm waits for a GPU only once. It may overflow by itself, so it can only acquit.
    if not tensors or nn.utils.get_total_norm(tensors.values()).isfinite():
        return None
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def _kind(tensor: Tensor) -> str:
    return f"{dtype_of(tensor)} {tuple(tensor.shape)}"


def _members(modules: list[nn.Module]) -> list[Any]:
    members: list[Any] = []
    for module in modules:
        for held in module._parameters, module._buffers, module._modules:
            if held:
                members += held.keys()
                members += held.values()
    return members


def _walk(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every parameter and persistent buffer, under each of its names."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield path(prefix, key), tensor


def _require_usable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        fault = "has no shape yet; run the model on one batch first"
    elif tensor.device.type not in ("cpu", "cuda"):
        fault = f"is on {tensor.device}; move the model to cpu or cuda"
    elif tensor.layout != torch.strided:
        fault = "is sparse; make it dense, or a buffer with persistent=False"
    elif tensor.is_quantized or hasattr(local(tensor), "__tensor_flatten__"):
        fault = (
            "is quantized or otherwise packed, so aps can't move it; attach only the modules "
            "that are trained, in a torch.nn.ModuleDict"
        )
    else:
        return
    raise UsageError(f"tensor {name!r} {fault}", tensor=name)
