"""Noticing that parameters have changed, when no step that aps saw has changed them.

torch counts in-place changes to each tensor, but not those made through `.data`. So a random
sample of each tensor's values is compared too, and a new sample is drawn every few steps.
"""

import numpy as np
import torch
from torch import Tensor, nn

from aps.torch.inventory import Inventory, local

RUNS, RUN = 4, 16  # a run of elements shares a cache line or two
SAMPLE = RUNS * RUN  # elements of each tensor
MARKS_PER_DRAW = 8
ROUNDING = 2 * torch.finfo(torch.float32).eps  # which a change that is undone again may leave


class Edits:
    """It watches every parameter that has needed a gradient at any `mark`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._generation = inventory, -1
        self._unwatched = [n for n, t in inventory.tensors.items() if isinstance(t, nn.Parameter)]
        self._names: list[str] = []
        self._parts: list[Tensor] = []  # as of that generation
        self._counted, self._devices = True, 0  # torch counts no writes in inference mode
        self._places: list[Tensor] = []  # of each one's sample
        self._marked: tuple[list[int], list[Tensor]] | None = None  # their versions and samples
        self._random, self._marks = np.random.default_rng(0), 0

    def mark(self) -> None:
        """The values are now as aps expects."""
        tensors = self._inventory.tensors
        if new := [name for name in self._unwatched if tensors[name].requires_grad]:
            self._unwatched = [name for name in self._unwatched if not tensors[name].requires_grad]
            self._names, self._generation = self._names + new, -1
        if new or not self._marks % MARKS_PER_DRAW:
            self._draw()
        self._marks += 1
        self._marked = self._look() if self._inventory.fits else None

    def mark_again(self) -> None:
        """The same, if there is a mark."""
        if self._marked:
            self.mark()

    def mark_if_clear(self) -> None:
        if not self._marked:
            self.mark()

    def clear(self) -> None:
        """The values are about to change in ways that aps knows of."""
        self._marked = None

    def found(self) -> list[str]:
        """The parameters that have changed since the mark."""
        if not (self._marked and self._names):
            return []
        (versions, samples), (old_versions, old_samples) = self._look(), self._marked
        if not self._equal(samples, old_samples):
            pairs = zip(self._names, samples, old_samples, strict=True)
            if changed := [name for name, now, then in pairs if _differ(now, then)]:
                return changed
        if versions == old_versions:
            return []
        # A write that the sample doesn't show changed few elements. But if every tensor was
        # written, the loop has put the weights back, as after evaluating an average of them.
        counts = zip(self._names, self._parts, versions, old_versions, strict=True)
        written = {name: part.numel() for name, part, now, then in counts if now != then}
        if len(written) == len(self._names) > 1:
            return []
        return [name for name, size in written.items() if size > SAMPLE]

    def _draw(self) -> None:
        sizes = [local(self._inventory.tensors[name]).numel() for name in self._names]
        drawn = {size: self._places_in(size) for size in dict.fromkeys(sizes)}
        self._places = [drawn[size] for size in sizes]
        if any(part.is_cuda for part in self._parts):
            self._generation = -1

    def _places_in(self, size: int) -> Tensor:
        if size <= SAMPLE:
            return torch.from_numpy(np.arange(size))
        starts = self._random.integers(size, size=(RUNS, 1))
        return torch.from_numpy((starts + np.arange(RUN)).ravel() % size)

    @torch.no_grad()
    def _look(self) -> tuple[list[int], list[Tensor]]:
        if self._generation != self._inventory.generation:
            self._generation, tensors = self._inventory.generation, self._inventory.tensors
            self._parts = [local(tensors[name]) for name in self._names]
            pairs = list(zip(self._places, self._parts, strict=True))
            self._places = [places.to(part.device) for places, part in pairs]
            self._counted = not any(part.is_inference() for part in self._parts)
            self._devices = len({part.device for part in self._parts})
        versions = [part._version if self._counted else 0 for part in self._parts]
        return versions, list(map(Tensor.take, self._parts, self._places))

    def _equal(self, samples: list[Tensor], earlier: list[Tensor]) -> bool:
        """A quick answer, which waits for a GPU only once. It can only acquit."""
        alike = self._devices == 1 and samples[0].device == earlier[0].device
        return alike and torch.cat(samples).equal(torch.cat(earlier))


def fingerprints(inventory: Inventory) -> dict[str, bytes]:
    """The first few values of each parameter that needs a gradient."""
    found = {}
    for name, tensor in inventory.tensors.items():
        if tensor.requires_grad and not (part := local(tensor).detach()).is_meta and part.numel():
            first = part.take(torch.arange(min(part.numel(), SAMPLE), device=part.device))
            found[name] = first.cpu().view(torch.uint8).numpy().tobytes()
    return found


def _differ(now: Tensor, then: Tensor) -> bool:
    now, then = now.cpu(), then.cpu()
    if now.dtype != then.dtype or not now.numel():
        return False
    scale = max(float(then.abs().nan_to_num(0, 0).max()), 1)
    return not now.allclose(then, rtol=0, atol=ROUNDING * scale, equal_nan=True)
