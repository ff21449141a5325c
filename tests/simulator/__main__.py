"""python -m tests.simulator: one seed with its trace, or many without."""

import multiprocessing
import sys
import time
from collections import Counter
from typing import Annotated

import typer

from aps.base import machine
from tests.simulator import mistakes
from tests.simulator.run import run


def main(
    seed: Annotated[int | None, typer.Option(help="Replay this one, and print its trace.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many to run.")] = 100,
    first: Annotated[int, typer.Option(help="The first of those.")] = 0,
    mistake: Annotated[
        str | None, typer.Option(help="Put one back first, or `all` in turn.")
    ] = None,
    processes: Annotated[int, typer.Option(min=1)] = machine.cores(),
):
    names = list(mistakes.MISTAKES) if mistake == "all" and seed is None else [mistake]
    if mistake and not set(names) <= mistakes.MISTAKES.keys():
        sys.exit("\n  ".join([f"{mistake!r} is none of the mistakes:", *mistakes.MISTAKES]))
    if seed is not None:
        mistakes.make(mistake)
        outcome = run(seed, show=True)
        print(outcome.violation or "no guarantee was broken", f"(trace {outcome.digest})")
        sys.exit(bool(outcome.violation))
    numbers = range(first, first + seeds)
    if mistake:
        sys.exit(not all([find(name, numbers, processes) for name in names]))  # noqa: C419
    sys.exit(not survive(numbers, processes))


def outcomes(numbers, processes, mistake=None):
    with multiprocessing.get_context("fork").Pool(processes, mistakes.make, [mistake]) as pool:
        yield from pool.imap(run, numbers)


def survive(numbers, processes):
    began, done = time.monotonic(), []
    for outcome in outcomes(numbers, processes):
        done.append(outcome)
        if outcome.violation:
            print(f"make simulate SEED={outcome.seed}: {outcome.violation}", flush=True)
    broken = sum(bool(outcome.violation) for outcome in done)
    faults = sum((outcome.faults for outcome in done), Counter())
    print(", ".join(f"{count:,} {kind}" for kind, count in faults.most_common()))
    print(
        f"{len(done):,} seeds, {faults.total():,} faults, {sum(o.moves for o in done):,} "
        "moves and "
        f"{sum(o.seconds for o in done) / 3600:.1f} hours of virtual time, in "
        f"{time.monotonic() - began:.0f} s: {broken} broke a guarantee, and in "
        f"{sum(o.forked for o in done)} the job split in two after etcd had lost data"
    )
    return not broken


def find(mistake, numbers, processes):
    """A seed counts only if it passes without the mistake."""
    failed = (outcome for outcome in outcomes(numbers, processes, mistake) if outcome.violation)
    found = next((o for o in failed if not next(outcomes([o.seed], 1)).violation), None)
    print(
        f"{mistake}: {f'seed {found.seed}: {found.violation}' if found else 'NOT FOUND'}",
        flush=True,
    )
    return found


if __name__ == "__main__":
    typer.run(main)
