"""One of the demo's workers. It finds its job as any program under `aps run` does."""

import sys

import numpy as np
import uvloop

from aps.base.errors import ApsError
from aps.client import Client
from aps.demo import model
from aps.schedules import Cosine
from aps.shards import split
from aps.spec.optimizers import AdamW

UPDATES = 3000  # by all workers together
BATCH = 32


async def train() -> None:
    rng = np.random.default_rng()
    (images, labels), _ = model.load_digits()
    weights = model.new_weights(rng)
    grad = {name: np.zeros_like(weight) for name, weight in weights.items()}
    async with Client(weights, grad, optimizer=AdamW(lr=Cosine(5e-3, UPDATES))) as ps:
        first, count = split(len(labels), ps.num_workers)[ps.rank or 0]
        await ps.barrier()
        while ps.version < UPDATES:
            batch = first + rng.integers(count, size=BATCH)
            ps.report(loss=model.backward(weights, images[batch], labels[batch], out=grad))
            await ps.step()


if __name__ == "__main__":
    try:
        uvloop.run(train())
    except ApsError as error:
        sys.exit(f"aps: {error}")
