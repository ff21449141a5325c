"""playdoh's averaging: each worker trains on its own part, and a reader evaluates meanwhile.

aps run --servers 2 --workers 2 -- python examples/playdoh_averaging.py
"""

import threading

import digits
import numpy as np

import aps

ROUNDS, BATCHES_PER_ROUND = 100, 15


def evaluate():
    """Every tenth round. It skips ahead when it falls behind, so training never waits for it."""
    seen, due = digits.network()[0], 10
    with aps.blocking.Client(seen, readonly=True) as reader:
        for version in reader.follow():
            if version >= due:
                print(f"round {version}: {digits.accuracy(seen):.3f}")
                due = version - version % 10 + 10
            if version >= ROUNDS:
                return digits.conclude(seen)
    return None


weights, grad = digits.network()  # or a saved model's
with aps.blocking.Client(weights) as ps:
    evaluator = threading.Thread(target=evaluate, daemon=True)
    if ps.rank == 0:
        evaluator.start()
    first, count = aps.shards.split(len(digits.TRAINING.labels), ps.num_workers)[ps.rank]
    rng = np.random.default_rng(ps.rank)
    stepper = aps.blocking.Stepper(ps, aps.Averaging(every=BATCHES_PER_ROUND))
    while ps.version < ROUNDS:
        digits.backward(weights, first + rng.integers(count, size=digits.BATCH), grad)
        digits.descend(weights, grad)
        stepper.step()
    if ps.rank == 0:
        evaluator.join()
