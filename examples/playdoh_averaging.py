"""playdoh's averaging: each worker trains on its own part, and a reader evaluates meanwhile.

aps run --servers 2 --workers 2 -- python examples/playdoh_averaging.py

This saves every fifth round, and the same command resumes the job after Ctrl-C or a crash:

    aps run --workers 2 --checkpoint-dir saved -- python examples/playdoh_averaging.py --save
"""

import sys
import threading

import digits
import numpy as np

import aps

ROUNDS, BATCHES_PER_ROUND = 100, 15


def evaluate():
    """It skips ahead when it falls behind, so training never waits for it."""
    seen, last = digits.network()[0], 0
    with aps.blocking.Client(seen, readonly=True) as reader:
        for version in reader.follow():
            if version // 10 > last // 10:
                print(f"round {version}: {digits.accuracy(seen):.3f}")
            if version // 5 > last // 5 and "--save" in sys.argv:
                reader.checkpoint()
                reader.wait()
            last = version
            if version >= ROUNDS:
                return digits.conclude(seen)
    return None


weights, grad = digits.network()  # a job that resumes overwrites these
with aps.blocking.Client(weights) as ps:
    evaluator = threading.Thread(target=evaluate, daemon=True)
    if "--save" in sys.argv:  # so that a job which can't be saved fails before it trains
        ps.checkpoint()
        ps.wait()
    if ps.rank == 0:
        print(f"starting at round {ps.version}")
        evaluator.start()
    first, count = aps.shards.split(len(digits.TRAINING.labels), ps.num_workers)[ps.rank]
    rng = np.random.default_rng([ps.rank, ps.version])
    stepper = aps.blocking.Stepper(ps, aps.Averaging(every=BATCHES_PER_ROUND))
    while ps.version < ROUNDS:
        digits.backward(weights, first + rng.integers(count, size=digits.BATCH), grad)
        digits.descend(weights, grad)
        stepper.step()
    if ps.rank == 0:
        evaluator.join()
