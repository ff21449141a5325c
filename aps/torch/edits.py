"""Noticing that parameters have changed, when no step that aps saw has changed them.

torch counts in-place changes to each tensor, but not those made through `.data`. So a random
sample of each tensor's values is compared too, and a new sample is drawn every few steps.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from aps.torch.inventory import Inventory, local

SAMPLE = 64  # elements of each tensor
MARKS_PER_DRAW = 4
ROUNDING = 2 * torch.finfo(torch.float32).eps  # which a change that is undone again may leave


class Edits:
    """It watches every parameter that has needed a gradient at any `mark`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._unwatched = [n for n, t in inventory.tensors.items() if isinstance(t, nn.Parameter)]
        self._names: list[str] = []
        self._versions: list[int] | None = None  # while there is a mark
        self._samples: list[Tensor] = []
        self._places: dict[tuple[int, torch.device], Tensor] = {}  # by a tensor's size and device
        self._random, self._marks = torch.Generator().manual_seed(0), 0

    def mark(self) -> None:
        """The values are now as aps expects."""
        tensors = self._inventory.tensors
        if new := [name for name in self._unwatched if tensors[name].requires_grad]:
            self._unwatched = [name for name in self._unwatched if not tensors[name].requires_grad]
            self._names += new
        if not self._marks % MARKS_PER_DRAW:
            self._places.clear()
        self._marks += 1
        parts = self._parts()
        self._versions, self._samples = _versions(parts), self._sample(parts)

    def mark_again(self) -> None:
        """The same, if there is a mark."""
        if self._versions is not None:
            self.mark()

    def mark_if_clear(self) -> None:
        if self._versions is None:
            self.mark()

    def clear(self) -> None:
        """The values are about to change in ways that aps knows of."""
        self._versions = None

    def found(self) -> list[str]:
        """The parameters that have changed since the mark."""
        if self._versions is None:
            return []
        parts = self._parts()
        samples, versions = self._sample(parts), _versions(parts)
        if not _equal(samples, self._samples):
            pairs = zip(self._names, samples, self._samples, strict=True)
            if changed := [name for name, now, then in pairs if _differ(now, then)]:
                return changed
        if versions == self._versions:
            return []
        # A write that the sample doesn't show changed few elements. But if every tensor was
        # written, the loop has put the weights back, as after evaluating an average of them.
        counts = zip(self._names, parts, versions, self._versions, strict=True)
        written = {name: part.numel() for name, part, now, then in counts if now != then}
        if len(written) == len(parts) > 1:
            return []
        return [name for name, size in written.items() if size > SAMPLE]

    def _parts(self) -> list[Tensor]:
        tensors = self._inventory.tensors
        return [local(tensors[name]) for name in self._names]

    @torch.no_grad()
    def _sample(self, parts: Iterable[Tensor]) -> list[Tensor]:
        return [part.take(self._places_in(part)) for part in parts]

    def _places_in(self, part: Tensor) -> Tensor:
        size, device = key = part.numel(), part.device
        if key not in self._places:
            drawn = next((places for (n, _), places in self._places.items() if n == size), None)
            if drawn is None and size > SAMPLE:
                drawn = torch.randint(size, (SAMPLE,), generator=self._random, device="cpu")
            self._places[key] = (torch.arange(size) if drawn is None else drawn).to(device)
        return self._places[key]


def fingerprints(inventory: Inventory) -> dict[str, bytes]:
    """The first few values of each parameter that needs a gradient."""
    found = {}
    for name, tensor in inventory.tensors.items():
        if tensor.requires_grad and not (part := local(tensor).detach()).is_meta and part.numel():
            first = part.take(torch.arange(min(part.numel(), SAMPLE), device=part.device))
            found[name] = first.cpu().view(torch.uint8).numpy().tobytes()
    return found


def _versions(parts: Iterable[Tensor]) -> list[int]:
    return [0 if part.is_inference() else part._version for part in parts]


def _equal(samples: list[Tensor], earlier: list[Tensor]) -> bool:
    """A quick answer, which waits for a GPU only once. It can only acquit."""
    devices = {sample.device for sample in (*samples, *earlier)}
    return len(devices) == 1 and torch.cat(samples).equal(torch.cat(earlier))


def _differ(now: Tensor, then: Tensor) -> bool:
    now, then = now.cpu(), then.cpu()
    if now.dtype != then.dtype or not now.numel():
        return False
    scale = max(float(then.abs().nan_to_num(0, 0).max()), 1)
    return not now.allclose(then, rtol=0, atol=ROUNDING * scale, equal_nan=True)
