"""JAX pytrees, trained through a job. See docs/reference/jax.md."""

from typing import Any

from aps.jax.client import AttachedClient
from aps.spec.algorithms import Algorithm, Downpour
from aps.spec.rules import Optimizer

__all__ = ["attach"]

EVERY_STEP = Downpour()


def attach(
    params: Any,
    optimizer: Optimizer | None = None,
    *,
    algorithm: Algorithm = EVERY_STEP,
    reconnect: float | None = None,
    **options: Any,
) -> AttachedClient:
    """Join a job with a pytree of arrays. Returns a started client, whose `params` are the job's.

    With one of aps's rules as `optimizer`, call `step(grads)`. Without, step with optax yourself,
    and then call `after_step(params)`. `options` are `aps.Client`'s.
    """
    client = AttachedClient(params, optimizer, algorithm, reconnect, **options)
    client.start()
    return client
