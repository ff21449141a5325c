"""The engine's figures in docs/reference/performance.md. Linux only; Shaped links need root."""

import asyncio
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import distance
import numpy as np
import psutil
import typer
from rig import PORT, Stand, isolate, side_by_side

import aps
from aps.base.processes import Family, start_servers
from aps.launch.bench import Workload, measure

SIZES = 256, 262_144, 25_000_000
SECONDS = 2
FIRST_STEP = """
import time, numpy, aps
with aps.LocalCluster() as cluster:
    arrays, rule = numpy.ones((2, 1000), "f4"), aps.SGD(lr=0.01, momentum=0.9)
    with aps.blocking.Client(*arrays, address=cluster.address, optimizer=rule) as ps:
        ps.step()
        print(time.time())
"""

app = typer.Typer(add_completion=False)


def run(address, size, workers=1, optimizer="sgd"):
    result = measure(Workload(address, "bench", size, workers, optimizer, SECONDS))
    assert result["verified"]
    return result


@app.command()
def link(size: int = 5_000_000):
    """A step on a 1 Gbit/s link, against the time that its payload needs one way."""
    isolate("1gbit")

    def step():
        with Family() as family:
            return run(*start_servers(family, [[f"--port={PORT}"]]), size)["median_ms"]

    side_by_side(f"{size:,} elements", {"one way": lambda: size * 32 / 1e6, "aps": step}, "ms")


@app.command()
def compressed(size: int = 5_000_000):
    """The same step with each compression, and with the way back halved too."""
    isolate("1gbit")
    halved = {"pull_dtype": "bfloat16"}
    ways = {"plain": {}, "int8, float32 back": {"compression": "int8"}}
    ways |= {
        n: {"compression": n, **halved} for n in ("fp16", "bf16", "int8", "2bit", "1bit", "topk")
    }
    with Family() as family, Stand(*start_servers(family, [[f"--port={PORT}"]])) as stand:
        clients = {name: stand.client(size, **options) for name, options in ways.items()}
        for ps in clients.values():
            np.random.default_rng(0).standard_normal(dtype="f4", out=ps._binding.grad.given)
        stand.compare(
            f"{size:,} elements", {n: ps.step for n, ps in clients.items()}, 0.4, rounds=7
        )


@app.command()
def far(size: int = 25_000_000, megabits: int = 200, round_trip: float = 0.05):
    """The same on a long link. TCP's own buffers are raised to hold it, as its owner would."""
    isolate(f"{megabits}mbit", round_trip)
    for name in "tcp_rmem", "tcp_wmem":
        least, usual, most = Path(path := f"/proc/sys/net/ipv4/{name}").read_text().split()
        Path(path).write_text(f"{least} {usual} {max(int(most), int(megabits * round_trip * 5e5))}")

    def step():
        with Family() as family:
            start_servers(family, [[f"--host={distance.NEAR}", f"--port={PORT}", "--insecure"]])
            return run(f"{distance.FAR}:{PORT}", size)["median_ms"]

    turns = {"one way": lambda: size * 32 / megabits / 1e3, "aps": step}
    side_by_side(f"{size:,} elements", turns, "ms")


@app.command()
def launch():
    """From starting a program that starts a server, until its first step has returned."""

    def seconds():
        began = time.time()
        return float(subprocess.check_output([sys.executable, "-c", FIRST_STEP])) - began

    seconds()  # fills the caches
    side_by_side("launch", {"first step": seconds}, "s", rounds=9)


@app.command()
def idle(seconds: float = 20):
    """The share of a core that a server takes while its worker makes no call."""
    with aps.LocalCluster() as cluster, Stand(cluster.address) as stand:
        stand.run(stand.client(262_144, transport="shm").step())
        server = psutil.Process(cluster.pids[0])
        server.cpu_percent()
        stand.run(asyncio.sleep(seconds))
        print(f"{server.cpu_percent():.2f}% of a core")


@app.command()
def calls():
    """The cost of making the three calls in place of `step`."""
    for size in SIZES:
        with Stand() as stand:
            ps = stand.client(size)

            def queued(ps=ps):
                ps.send_grad()
                ps.recv_param()
                return ps.wait()

            steps = {"step": ps.step, "three calls": queued}
            stand.compare(f"{size:,} elements", steps)


@app.command()
def scale():
    """Ten times the elements."""
    with Stand() as stand:
        steps = {f"{size:,}": stand.client(size).step for size in (25_000_000, 250_000_000)}
        stand.compare("elements", steps, seconds=1, rounds=10)


@app.command()
def memory(size: int = 25_000_000):
    """A server's peak memory with Adam, less its values and state."""

    def overhead(size, workers):
        with aps.LocalCluster() as cluster:
            run(cluster.address, size, workers, "adam")
            status = Path(f"/proc/{cluster.pids[0]}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024 - 3 * 4 * size / 2**20

    contenders = {"tiny table": partial(overhead, 256, 1)}
    contenders |= {f"{workers} workers": partial(overhead, size, workers) for workers in (1, 8)}
    side_by_side(f"{size:,} elements", contenders, "MiB", rounds=1)


if __name__ == "__main__":
    app()
