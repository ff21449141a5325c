"""A model of a step's time, and how many servers it asks for. docs/how-to/sizing.md explains it."""

import itertools
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import hosts
import numpy as np
import typer

import aps
from aps.base.processes import python
from aps.launch.bench import RULES

app = typer.Typer(add_completion=False)
WORKERS = 2, 8, 32, 128, 1000
WARM_UP = 3.0  # seconds


@dataclass(frozen=True)
class Job:
    size: int  # float32 elements
    megabits: float  # of each machine's link, each way
    workers: int
    servers: int = 1
    compute: float = 0.0  # seconds between a worker's steps
    round_trip: float = 0.0
    core: float = 1.2e9  # bytes of gradient that one server takes per second, and answers
    fixed: float = 60e-6  # seconds that a worker and a server each spend on one shard's transfer
    together: bool = False  # all workers send at the same moment, as they do under Sync

    @property
    def alone(self):
        """A worker's period, if no other were in its way."""
        rate = min(self.megabits * 125e3, self.core)
        return self.compute + self.round_trip + self.servers * self.fixed + 4 * self.size / rate

    @property
    def service(self):
        """How long one step keeps a server's link or its core busy."""
        shard = 4 * self.size / self.servers
        return max(shard / (self.megabits * 125e3), self.fixed + shard / self.core)

    @property
    def period(self):
        """Seconds from one of a worker's steps to its next.

        For workers that send at times of their own, it is the mean-value analysis of a closed
        network with one shared station.
        """
        if self.together:
            return max(self.alone, self.compute + self.round_trip + self.workers * self.service)
        queued, period = 0.0, self.alone
        for workers in range(1, self.workers + 1):
            busy = self.service * (1 + queued)
            period = max(self.alone, self.alone - self.service + busy)
            queued = workers * busy / period
        return period

    def both_ways(self):
        return replace(self, together=False), replace(self, together=True)

    def enough_servers(self, slack=1.25):
        """The fewest that keep a worker within `slack` times its period alone, if any number do."""
        goal = slack * replace(self, servers=1).alone
        counts = range(1, aps.base.limits.SERVERS + 1)
        return next((s for s in counts if replace(self, servers=s).period <= goal), None)


@app.command()
def servers(size: int, megabits: float, workers: int, compute: float, round_trip: float = 0.0):
    """How many servers a job needs. COMPUTE is a worker's seconds per step."""
    if min(size, megabits, workers) <= 0 or min(compute, round_trip) < 0:
        sys.exit("the size, the link and the workers must be above 0, and the times at least 0")
    for job in Job(size, megabits, workers, 1, compute, round_trip).both_ways():
        print("in step:" if job.together else "spread out:", end=" ")
        if count := job.enough_servers():
            period = replace(job, servers=count).period
            print(f"{count} servers, for a step every {period:.3g} s ({job.alone:.3g} s alone)")
        else:
            print("no number of servers is enough; meet less often, or send fewer bytes")


@app.command()
def table():
    """The table of docs/how-to/sizing.md."""
    print(f"| Elements | Link | Computation | {' | '.join(f'{w:,}' for w in WORKERS)} |")
    print("|---" * (3 + len(WORKERS)) + "|")
    settings = (1_000_000, 25_000_000), (1_000, 10_000), (0.1, 1.0, 10.0)
    for size, megabits, compute in itertools.product(*settings):
        pairs = (Job(size, megabits, w, compute=compute).both_ways() for w in WORKERS)
        cells = " | ".join(", ".join(str(j.enough_servers() or "none") for j in p) for p in pairs)
        print(f"| {size:,} | {megabits // 1000} Gbit/s | {compute:g} s | {cells} |")


@app.command()
def check(seconds: float = 6.0):
    """The model beside real jobs, with each process on a shaped link of its own. Linux only."""
    hosts.enter()
    base = Job(1_000_000, 200, 1)
    jobs = [
        replace(base, workers=w, servers=s) for w, s in [(1, 1), (1, 4), (4, 1), (4, 2), (4, 4)]
    ]
    jobs += [replace(base, workers=8, servers=s, compute=0.5) for s in (1, 2, 4)]
    jobs += [Job(5_000_000, 1000, 1), Job(5_000_000, 1000, 2), Job(262_144, 100, 16, 2, 1.0)]
    print("| Elements | Mbit/s | Computation | Workers | Servers | Spread out | In step | Real |")
    print("|---" * 8 + "|")
    for job in jobs:
        periods = *(each.period for each in job.both_ways()), run(job, seconds)
        row = [f"{job.size:,}", f"{job.megabits:,}", f"{job.compute:g} s", job.workers, job.servers]
        row += [f"{1e3 * period:,.0f} ms" for period in periods]
        print("|", *(f"{cell} |" for cell in row), flush=True)


def run(job, seconds):
    with hosts.switched(job.servers + job.workers, f"{job.megabits}mbit") as machines:
        for host in machines[: job.servers]:
            options = f"--host={host.ip}", "--port=7000", "--insecure"
            host.spawn(python("aps", "serve", *options), stdout=subprocess.DEVNULL)
        address = ",".join(f"{host.ip}:7000" for host in machines[: job.servers])
        settings = map(str, (address, job.size, job.workers, job.compute, seconds))
        command = [sys.executable, __file__, "work", *settings]
        crew = [host.spawn(command, stdout=subprocess.PIPE) for host in machines[job.servers :]]
        return job.workers / sum(float(worker.stdout.readline()) for worker in crew)


@app.command(hidden=True)
def work(address: str, size: int, workers: int, compute: float, seconds: float):
    """Prints its steps per second. It goes on for a while, so that none is timed alone."""
    arrays, stamps = np.zeros((2, size), np.float32), []
    with aps.blocking.Client(
        *arrays, address=address, optimizer=RULES["sgd"], workers=workers
    ) as ps:
        ps.barrier()
        began = time.monotonic() + WARM_UP
        while time.monotonic() < began + seconds + WARM_UP:
            time.sleep(compute)
            ps.step()
            stamps.append(time.monotonic())
    timed = [stamp for stamp in stamps if began < stamp < began + seconds]
    print((len(timed) - 1) / (timed[-1] - timed[0]), flush=True)


if __name__ == "__main__":
    app()
