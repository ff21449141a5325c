"""The engine's figures in docs/performance.md. Linux only; `link` and `peers` need root."""

import json
import re
import shlex
import subprocess
from functools import partial
from pathlib import Path

import typer
from rig import PORT, Stand, isolate, side_by_side

import aps
from aps.bench import Plan, measure
from aps.processes import Family, start_servers

SIZES = 256, 262_144, 25_000_000
SECONDS = 2

app = typer.Typer(add_completion=False)


def run(address, size, workers=1, optimizer="sgd"):
    result = measure(Plan(address, "bench", size, workers, optimizer, SECONDS))
    assert result["verified"]
    return result


def fresh(figure, size, servers=1, **options):
    with aps.LocalCluster(servers) as cluster:
        return run(cluster.address, size, **options)[figure]


@app.command()
def link(size: int = 5_000_000):
    """A step on a 1 Gbit/s link, against the time that its payload needs one way."""
    isolate("1gbit")

    def step():
        with Family() as family:
            return run(*start_servers(family, [[f"--port={PORT}"]]), size)["median_ms"]

    side_by_side(f"{size:,} elements", {"one way": lambda: size * 32 / 1e6, "aps": step}, "ms")


@app.command()
def peers(commands: list[str], size: list[int] = SIZES, rounds: int = 5):
    """aps beside other systems: commands that take the flags of `aps bench` and print its line."""
    isolate()

    def theirs(command, size, count):
        flags = [f"--size={size}", f"--servers={count}", f"--workers={count}"]
        output = subprocess.run(
            [*shlex.split(command), *flags, f"--seconds={SECONDS}"], capture_output=True, check=True
        )
        return json.loads(output.stdout.splitlines()[-1])["steps_per_s"]

    for count in 1, 2:
        for each in size:
            contenders = {"aps": partial(fresh, "steps_per_s", each, count, workers=count)}
            contenders |= {c[-27:]: partial(theirs, c, each, count) for c in commands}
            side_by_side(f"{each:,} elements, {count} x {count}", contenders, "steps/s", rounds)


@app.command()
def calls():
    """The cost of making the three calls in place of `step`, and of `check_finite`."""
    for size in SIZES:
        with Stand() as stand:
            ps, checking = stand.client(size), stand.client(size, check_finite=True)

            def queued(ps=ps):
                ps.send_grad()
                ps.recv_param()
                return ps.wait()

            steps = {"step": ps.step, "three calls": queued, "check_finite": checking.step}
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
