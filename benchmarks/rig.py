"""What the benchmarks share: runs taken side by side, and a link of a given speed."""

import asyncio
import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import time
from functools import partial

import distance
import numpy as np
import uvloop

import aps
from aps.launch.bench import PERIOD, RULES

PORT = 7000  # of the server behind a shaped link


def side_by_side(title, contenders, unit, rounds=3):
    """Run each of `{name: measure}` in turn, `rounds` times over.

    Prints each one's median and range, and the median of its ratios to the first in each round.
    """
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    first = next(iter(samples.values()))
    print(title)
    for name, values in samples.items():
        median, ratio = statistics.median(values), statistics.median(np.divide(values, first))
        spread = f"{min(values):.4g} to {max(values):.4g}"
        print(f"  {name:<28}{median:>10.4g} {unit}  ({spread})  {ratio:.3f} x", flush=True)


class Stand(contextlib.ExitStack):
    """Servers, and clients in this process. Short turns cancel the noise of a shared machine."""

    def __init__(self, address=None):
        super().__init__()
        self.address = address or self.enter_context(aps.LocalCluster()).address
        self.runner = self.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        self.run = self.runner.run

    def start(self, client):
        self.run(client.start())
        self.callback(lambda: self.run(client.stop()))
        return client

    def client(self, size, **options):
        arrays = np.zeros(size, np.float32), np.resize(PERIOD, size)
        if options.setdefault("transport", "tcp") == "shm":
            arrays, pattern = (aps.zeros(size), aps.zeros(size)), arrays[1]
            arrays[1][:] = pattern
        options = {"table": secrets.token_hex(4), "check_finite": False} | options
        return self.start(
            aps.Client(*arrays, address=self.address, optimizer=RULES["sgd"], **options)
        )

    def compare(self, title, steps, seconds=0.2, rounds=40):
        def turn(step):
            return self.run(mean_ms(step, seconds))

        side_by_side(title, {name: partial(turn, s) for name, s in steps.items()}, "ms", rounds)


async def mean_ms(step, seconds):
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        await step()
        count += 1
    return 1e3 * (time.perf_counter() - began) / count


def ms(call, seconds=0.4):
    async def step():
        call()

    return asyncio.run(mean_ms(step, seconds))


def isolate(rate=None, round_trip=0):
    """Start this program again in a network namespace that has only loopback. Needs root.

    With a `rate` such as "1gbit", traffic to PORT and traffic from it each get that much.
    With a `round_trip` in seconds, it is `distance.FAR` that has that link.
    """
    if not os.environ.get("APS_BENCH_ISOLATED"):
        command = ["unshare", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {"APS_BENCH_ISOLATED": "1"})
    commands, dev = ["ip link set lo up"], distance.lay(round_trip) if round_trip else "lo"
    if rate:
        commands += [f"ip link set {dev} mtu 9000", f"tc qdisc add dev {dev} root handle 1: htb"]
        for lane, end in ("1:1", "dport"), ("1:2", "sport"):
            commands += [
                f"tc class add dev {dev} classid {lane} htb rate {rate} burst 256k cburst 256k "
                "quantum 60000",
                f"tc filter add dev {dev} protocol ip u32 match ip {end} {PORT} 0xffff "
                f"flowid {lane}",
            ]
    for command in commands:
        subprocess.run(command.split(), check=True)
