"""What `rows.py` and its peers time: pull a batch's rows, and then push their gradients."""

import asyncio
import itertools
import time

import numpy as np

WIDTH, BATCH, LR = 64, 4096, 0.1


def batches(rows):
    """Enough that their rows don't stay in cache."""
    rng = np.random.default_rng(0)
    return [rng.choice(rows, BATCH, replace=False) for _ in range(256)]


async def median_ms(step, inputs, seconds=0.5):
    for each in inputs[:8]:
        await step(each)
    stamps = [time.perf_counter()]
    for each in itertools.cycle(inputs):
        await step(each)
        stamps.append(time.perf_counter())
        if stamps[-1] - stamps[0] > seconds:
            return 1e3 * float(np.median(np.diff(stamps)))
    return None


def serve_turns(step, inputs):
    """Answer each line of input with a timing."""
    print("ready", flush=True)
    while input():
        print(asyncio.run(median_ms(step, inputs)), flush=True)
