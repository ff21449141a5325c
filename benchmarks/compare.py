"""aps, its peers and the machine's floor, in turns. Writes into docs/reference/performance.md.

The peers are scripts in a folder. Each takes the flags of `aps bench` and prints its line of JSON.
Linux only, and needs root.
"""

import itertools
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from rig import Stand, isolate, mean_ms

DOCS = Path(__file__).parent.parent / "docs/reference"
SIZES = 256, 262_144, 25_000_000
CLOSE = 1.6  # a peer this many times slower than the best is not run again


class Entrant(NamedTuple):
    name: str
    script: str  # or "" for aps
    transport: str
    flags: tuple[str, ...] = ()
    only: int | None = None  # the size that its flags suit


class Cell(NamedTuple):
    size: int
    optimizer: str
    count: int  # of servers, and of workers

    def __str__(self):
        optimizer = {"sgd": "SGD", "adam": "Adam"}[self.optimizer]
        return f"{self.size:,}, {optimizer}, {self.count} \N{MULTIPLICATION SIGN} {self.count}"


OURS = TCP, SHM = Entrant("aps", "", "tcp"), Entrant("aps", "", "shm")
PEERS = [
    Entrant("gloo", "torch_gloo", "tcp"),
    Entrant("gloo", "torch_gloo", "tcp", ("--chunk=131072",), only=262_144),
    Entrant("torch RPC", "torch_rpc", "tcp"),
    Entrant("torch RPC", "torch_rpc", "local"),
    Entrant("MXNet", "mxnet_kvstore", "tcp"),
    Entrant("MXNet", "mxnet_kvstore", "local"),
    Entrant("TensorFlow", "tensorflow_ps", "tcp"),
    Entrant("Ray", "ray_actors", "local"),
]
TITLES = {TCP: "Over TCP", SHM: "On one host, by any transport"}


def main(
    folder: Path,
    python: Annotated[
        list[str] | None,
        typer.Option(help="SCRIPT=PYTHON, for a peer with an environment of its own"),
    ] = None,
    rounds: int = 3,
    seconds: float = 1.5,
    size: list[int] = SIZES,
    docs: Path = DOCS,
):
    isolate()
    pythons = dict(pair.split("=", 1) for pair in python or ())
    results, floors = defaultdict(partial(defaultdict, list)), defaultdict(list)
    cells = list(itertools.starmap(Cell, itertools.product(size, ("sgd", "adam"), (1, 2))))
    for cell, turn in itertools.product(cells, range(rounds)):
        flags = [f"--size={cell.size}", f"--optimizer={cell.optimizer}", f"--seconds={seconds}"]
        peers = close_peers(results[cell]) if turn else PEERS
        for each in (*peers[:1], *OURS, *peers[1:]):
            if each.only in (None, cell.size):
                program = [str(folder / f"{each.script}.py")] if each.script else ["-maps", "bench"]
                shape = [f"--servers={cell.count}", f"--workers={cell.count}", *each.flags]
                command = [pythons.get(each.script, sys.executable), *program, *flags, *shape]
                line = last_line([*command, f"--transport={each.transport}"])
                assert line["verified"], command
                results[cell][each].append(line["steps_per_s"])
        if cell.count == 1:
            floor = [sys.executable, str(folder / "floor.py"), *flags[:2], "--seconds=0.5"]
            floors[cell].append(last_line(floor))
    parts = [table(results, ours) for ours in OURS]
    parts += [floor_table(results, floors), checking_table(size)]
    draw(results, docs / "peers.svg")
    page = docs / "performance.md"
    marked = r"(?s)(?<=<!-- compare.py -->\n).*(?=<!-- end -->)"
    page.write_text(re.sub(marked, "\n" + "\n".join(parts) + "\n", page.read_text()))


def last_line(command):
    line = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1]
    print(line.decode(), flush=True)
    return json.loads(line)


def rivals(speeds, ours):
    """The peers that aps meets on this transport, the fastest first."""
    fair = [e for e in speeds if e.script and (ours is SHM or e.transport == "tcp")]
    return sorted(fair, key=lambda each: -statistics.median(speeds[each]))


def close_peers(speeds):
    """By the first round alone, so that the same ones run in all the others."""
    close = []
    for ranked in (rivals(speeds, ours) for ours in OURS):
        best = max(speeds[each][0] for each in ranked)
        close += [each for each in ranked if CLOSE * speeds[each][0] > best]
    return list(dict.fromkeys(close))


def ratios(speeds, ours):
    """In each round, over whichever peer was the fastest in that round."""
    best = itertools.zip_longest(*(speeds[each] for each in rivals(speeds, ours)), fillvalue=0)
    return np.divide(speeds[ours], list(map(max, best)))


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(title, heads, rows):
    lines = [f"| {' | '.join(row)} |" for row in (heads, *rows)]
    return "\n".join([f"### {title}", "", lines[0], "|---" * len(heads) + "|", *lines[1:], ""])


def table(results, ours):
    names = list(dict.fromkeys(e.name for e in PEERS if ours is SHM or e.transport == "tcp"))
    rows = []
    for cell, speeds in results.items():
        best = {each.name: speeds[each] for each in reversed(rivals(speeds, ours))}
        medians = [figure(statistics.median(s)) for s in (speeds[ours], *map(best.get, names))]
        lost = "**lost:** " * bool(np.median(ratio := ratios(speeds, ours)) < 1)
        rows.append([str(cell), *medians, lost + spread(ratio)])
    return markdown(TITLES[ours], ["Steps per second", "aps", *names, "aps ÷ the fastest"], rows)


def floor_table(results, floors):
    rows = []
    for cell, lines in floors.items():
        rows.append(row := [str(cell)])
        for ours, key in (TCP, "sockets_ms"), (SHM, "local_ms"):
            floor = [line[key] for line in lines]
            row += [
                f"{figure(np.median(floor))} ms",
                spread(1e3 / np.multiply(results[cell][ours], floor)),
            ]
    heads = ["Step", "Bare sockets", "TCP ÷ that", "Kernel alone", "Shared memory ÷ that"]
    return markdown("Against the floor", heads, rows)


def checking_table(sizes):
    rows = []
    for size in sizes:
        rows.append(row := [f"{size:,}"])
        for ours in OURS:
            with Stand() as stand:
                pair = [
                    stand.client(size, transport=ours.transport, check_finite=c) for c in (0, 1)
                ]
                times = [[stand.run(mean_ms(ps.step, 0.2)) for ps in pair] for _ in range(15)]
            row.append(spread([checked / plain for plain, checked in times]))
    heads = ["Elements", "Over TCP", "By shared memory"]
    return markdown("A step with `check_finite`, divided by one without", heads, rows)


def draw(results, path):
    from matplotlib import figure, rc_context

    axes = figure.Figure((7, 5), layout="constrained").subplots()
    places = np.arange(len(results))
    for ours, shift in (TCP, -0.2), (SHM, 0.2):
        each = [ratios(speeds, ours) for speeds in results.values()]
        least, middle, most = np.percentile(each, (0, 50, 100), axis=1)
        whiskers = {"xerr": (middle - least, most - middle), "error_kw": {"linewidth": 0.8}}
        axes.barh(places + shift, middle, 0.4, label=TITLES[ours], **whiskers)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, list(map(str, results)))
    axes.invert_yaxis()
    axes.set(xlabel="Steps per second, over those of the fastest peer")
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
