"""A model's tensors, under the names that its state_dict gives them. Tied ones count once."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from aps.base.errors import UsageError
from aps.spec.layout import Layout

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPILED = "_orig_mod"  # what torch.compile adds to a name


class Inventory:
    """A torch module, as the `Model` that `ModelTables` moves.

    The names are fixed when it is made. The tensors behind them are as of the last `look_again`.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        model = unwrapped(model)
        self._places = dict(_places(model))
        self.tensors = self._look()
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.aliases: dict[str, str] = {}
        for key, value in model.state_dict(keep_vars=True).items():
            alias, name = key.replace(f"{COMPILED}.", ""), names.get(id(value))
            if name is not None and name != alias:
                self.aliases[alias] = name
        if not self.tensors:
            raise UsageError("this model has no parameters and no buffers")
        self.buffers = [n for n, t in self.tensors.items() if not isinstance(t, nn.Parameter)]
        self._addresses = self._locate()
        self._watched: set[str] = set()

    def watch(self) -> None:
        """Expect what is finite now to stay so. A mask or an observer may begin at infinity."""
        self._watched = {
            name
            for name, tensor in self.tensors.items()
            if tensor.dtype in FLOATS and not first_non_finite({name: tensor})
        }

    def watched(self, names: Iterable[str] = ()) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in names or self.tensors if name in self._watched}

    def look_again(self) -> bool:
        """Has `.to()` or an assignment given any tensor other memory?"""
        before, self.tensors = self._addresses, self._look()
        self._addresses = self._locate()
        return self._addresses != before

    def layout(self, names: Iterable[str]) -> Layout:
        """For parameters of one dtype."""
        tensors = {name: self.tensors[name] for name in names}
        [dtype] = set(map(dtype_of, tensors.values()))
        return Layout(dtype, tuple(tensors), tuple(tuple(t.shape) for t in tensors.values()))

    def byte_layout(self, names: Iterable[str]) -> Layout:
        tensors = {name: self.tensors[name] for name in names}
        shapes = tuple((*t.shape, t.itemsize) for t in tensors.values())
        return Layout("uint8", tuple(tensors), shapes, tuple(map(dtype_of, tensors.values())))

    def dtype(self, name: str) -> str:
        return dtype_of(self.tensors[name])

    def array(self, tensor: Tensor, *, as_bytes: bool) -> Tensor:
        return tensor.detach().unsqueeze(-1).view(torch.uint8) if as_bytes else tensor.detach()

    def placeholder(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)

    def settle(self) -> None:
        """Wait for the model's GPUs, since a new table has no stream of the caller's to follow."""
        for device in dict.fromkeys(tensor.device for tensor in self.tensors.values()):
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def _look(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in self._places.items()}

    def _locate(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors.values()]


def unwrapped(model: nn.Module) -> nn.Module:
    inner: nn.Module = model.module if isinstance(model, WRAPPERS) else model
    return inner


def path(prefix: str, key: str) -> str:
    """A tensor's name, from its module's and its attribute's."""
    return ".".join(part for part in (*prefix.split("."), key) if part not in ("", COMPILED))


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    # One norm waits for a GPU only once. It may overflow by itself, so it can only acquit.
    if not tensors or nn.utils.get_total_norm(tensors.values()).isfinite():
        return None
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def _places(model: nn.Module) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
    """Each tensor's name, with the module and the attribute that hold it."""
    unseen = {id(value) for value in model.state_dict(keep_vars=True).values()}
    unseen |= set(map(id, model.parameters()))
    for prefix, module in model.named_modules():
        own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
        for key, tensor in own:
            if id(tensor) in unseen:
                unseen.remove(id(tensor))
                _require_usable(name := path(prefix, key), tensor)
                if tensor.numel():
                    yield name, (module, key)


def _require_usable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise UsageError(
            f"tensor {name!r} has no shape yet; run the model on one batch first", tensor=name
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise UsageError(
            f"tensor {name!r} is on {tensor.device}; move the model to cpu or cuda", tensor=name
        )
    if tensor.layout != torch.strided:
        raise UsageError(
            f"tensor {name!r} is sparse; make it dense, or a buffer with persistent=False",
            tensor=name,
        )
