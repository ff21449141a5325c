"""PyTorch models and optimizers, trained through a job. See docs/reference/pytorch.md."""

from collections.abc import Sequence
from typing import Any

import torch

from aps.spec.algorithms import Algorithm, Downpour
from aps.torch.client import AttachedClient
from aps.torch.modules import Embedding, EmbeddingBag
from aps.torch.sampler import BatchSampler

__all__ = ["BatchSampler", "Embedding", "EmbeddingBag", "attach", "load"]

EVERY_STEP = Downpour()


def attach(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    algorithm: Algorithm = EVERY_STEP,
    overlap: bool = False,
    scheduler: Any = None,
    group: Any = None,
    reconnect: float | None = None,
    **options: Any,
) -> AttachedClient:
    """Join a job, so that `optimizer.step()` trains its weights. Returns a started client.

    The first worker's model initialises the job, and every other receives it. `options` are
    `aps.Client`'s. Without an optimizer, the client publishes the model, or follows it.

    `scheduler` is kept at the job's step. With `group`, the ranks of that process group are one
    worker. An outage is a pause of up to `reconnect` seconds: 600, or 0 if `timeout` is given.
    """
    options |= {"scheduler": scheduler, "group": group, "reconnect": reconnect}
    client = AttachedClient(model, optimizer, algorithm, overlap, **options)
    client.start()
    return client


def load(model: torch.nn.Module, **options: Any) -> int:
    """Give `model` the job's current weights and buffers. Returns their version."""
    options["readonly"] = True
    with attach(model, **options) as reader:
        return reader.snapshot()
