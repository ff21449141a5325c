"""The benchmark's workload. A step pushes a float32 gradient and pulls the new parameters.

Run as a module, this is one worker: it takes a `Workload` as JSON, and prints its `Timing`.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import numpy as np
import uvloop
from numpy.typing import NDArray

from aps.arrays.shared import zeros
from aps.base.errors import ApsError
from aps.base.processes import Family, first_failure, python
from aps.client import Client
from aps.spec.optimizers import SGD, Adam

RULES = {"sgd": SGD(lr=0.01, momentum=0.9), "adam": Adam(lr=1e-3)}
# Every gradient repeats this, so one period of it is enough for the reference.
PERIOD = (np.linspace(0.5, 1.5, 251) * np.resize([1, -1], 251)).astype(np.float32)
WARM_UP_SECONDS = 0.5


class Workload(msgspec.Struct):
    address: str
    table: str
    size: int
    workers: int
    optimizer: str
    seconds: float
    check_finite: bool = False
    transport: str = "tcp"


class Timing(msgspec.Struct):
    seconds: list[float]  # of each timed step
    steps: int  # the warm-up's included
    version: int  # once all workers had finished
    verified: bool


def measure(plan: Workload) -> dict[str, Any]:
    """Run the plan's workers, and sum up."""
    command = python("aps.launch.bench", msgspec.json.encode(plan).decode())
    with Family() as family, contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(plan.workers)]
        for file in files:
            family.spawn(command, stdin=subprocess.DEVNULL, stdout=file)
        while any(child.poll() is None for child in family.children):
            if first_failure("worker", family.children):
                break
            time.sleep(0.05)
        if failure := first_failure("worker", family.children):
            raise ApsError(f"the benchmark's {failure.text}")
        timings = []
        for file in files:
            file.seek(0)
            timings.append(msgspec.json.decode(file.read(), type=Timing))
    steps = sum(timing.steps for timing in timings)
    return {
        "steps_per_s": round(sum(len(t.seconds) / sum(t.seconds) for t in timings), 2),
        "median_ms": round(1e3 * float(np.median([s for t in timings for s in t.seconds])), 4),
        "verified": all(t.verified and t.version == steps for t in timings),
    }


def agrees(param: NDArray[np.float32], steps: int, optimizer: str) -> bool:
    """Is every parameter within half an update of where NumPy puts it after `steps`?"""
    want, first, second, change = np.zeros((4, PERIOD.size), np.float32)
    for step in range(1, steps + 1):
        if optimizer == "sgd":
            first = first * 0.9 + PERIOD
            change = first * 0.01
        else:
            first, second = first * 0.9 + PERIOD * 0.1, second * 0.999 + PERIOD**2 * 0.001
            change = first * 1e-3 / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        want -= change
    slack = np.abs(change) / 2 + np.abs(want) * 1e-5
    whole = param.size // PERIOD.size * PERIOD.size
    rows, rest = param[:whole].reshape(-1, PERIOD.size), param[whole:]
    extremes = [rows.min(axis=0), rows.max(axis=0), rest] if whole else [rest]
    return all(np.all(np.abs(got - want[: got.size]) <= slack[: got.size]) for got in extremes)


async def _work(plan: Workload) -> Timing:
    param, grad = np.zeros(plan.size, np.float32), np.resize(PERIOD, plan.size)
    if plan.transport == "shm":
        param, grad, pattern = zeros(plan.size), zeros(plan.size), grad
        grad[:] = pattern
    client = Client(
        param,
        grad,
        address=plan.address,
        table=plan.table,
        optimizer=RULES[plan.optimizer],
        workers=plan.workers,
        check_finite=plan.check_finite,
        transport=plan.transport,
    )
    step = client.step
    async with client:
        warm_up = await _time(step, WARM_UP_SECONDS) + await _time(step, 0) + await _time(step, 0)
        await client.barrier()
        timed = await _time(step, plan.seconds)
        await client.barrier()
        await client.recv_param()
    verified = agrees(param, client.version, plan.optimizer)
    return Timing(timed, len(warm_up) + len(timed), client.version, verified)


async def _time(step: Callable[[], Awaitable[None]], seconds: float) -> list[float]:
    stamps = [time.perf_counter()]
    while len(stamps) == 1 or stamps[-1] - stamps[0] < seconds:
        await step()
        stamps.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(stamps)]


if __name__ == "__main__":
    try:
        timing = uvloop.run(_work(msgspec.json.decode(sys.argv[1], type=Workload)))
    except ApsError as error:
        sys.exit(f"aps: {error}")
    sys.stdout.buffer.write(msgspec.json.encode(timing))
