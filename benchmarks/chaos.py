"""Kill, freeze and cut off a job's processes, and check that each write is there exactly once.

Two shards with backups and a spare, three workers and etcd each have a host. The workers write
under all three consistency modes, with compression, by DiLoCo and by row, all at once. The job is
saved every few seconds.
"""

import asyncio
import contextlib
import itertools
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import hosts
import ledger
import numpy as np
import safetensors.numpy
import typer

from aps.base.address import parse
from aps.base.processes import python
from aps.discovery.registry import Registry

SHARDS, SERVERS, WORKERS = 2, 5, 3
PATIENCE = 60  # seconds without progress that count as a hang
TARGETS = "worker", "primary", "primaries", "backup", "etcd"
FAULTS = [f"{action} {target}" for action in ("kill", "freeze", "cut") for target in TARGETS]
FAULTS += ["split primary"]  # from the other server of its shard only
FAULTS += ["strand primary"]  # from all but the workers
BROKEN = """
from aps.cli import main
from aps.protocol.frames import GRAD, SKIP
from aps.serverside.backup.feed import Feed
def write(feed, session, table, kind, block, slot, seen, write=Feed.write):
    lost = kind == GRAD and table.shard.versions[-1] % 10 == 0
    write(feed, session, table, SKIP if lost else kind, block, None if lost else slot, seen)
Feed.write = write
main()
"""


class Violation(Exception):
    pass


class Actor:
    """A process with a host to itself."""

    def __init__(self, host, launch):
        self.host, self._launch = host, partial(launch, host)
        self.process = self._launch()

    @contextlib.contextmanager
    def killed(self):
        self.host.bury(process := self.process)
        process.wait()
        self.process = None
        yield
        self.process = self._launch()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)


class Job:
    def __init__(self, network, registry, folder, broken):
        self.registry, self.folder, self._broken = registry, folder, broken
        self.etcd = Actor(network[1], lambda host: host.start_etcd(folder / "etcd"))
        self.servers = [Actor(host, self._serve) for host in network[2:][:SERVERS]]
        self.workers = [Actor(host, self._work) for host in network[-WORKERS:]]
        self.actors = [self.etcd, *self.servers, *self.workers]

    def _serve(self, host):
        program = [sys.executable, "-c", BROKEN] if self._broken else python("aps")
        options = {
            "host": "0.0.0.0", "port": 7000, "join": self.registry.where, "shards": SHARDS,
            "backups": 1, "evict-after": 6, "checkpoint-dir": self.folder / "saved",
            "checkpoint-every": 3,
        }  # fmt: skip
        arguments = [f"--{name}={value}" for name, value in options.items()]
        return host.spawn([*program, "serve", *arguments], stdout=subprocess.DEVNULL)

    def _work(self, host):
        return host.spawn([sys.executable, ledger.__file__, self.folder, str(host.number)])

    def server(self, shard, role):
        node = getattr(self.registry.records[shard], role)
        return next(server for server in self.servers if server.host.ip == node.host)

    def accounts(self):
        return {table: ledger.accounts(self.folder, table) for table in ledger.OPTIONS}

    def errors(self, workers):
        numbers = [worker.host.number for worker in workers]
        return sum(
            a.raised for a in itertools.chain(*self.accounts().values()) if a.worker in numbers
        )

    async def until(self, condition, goal):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            for actor in self.actors:
                if actor.process and actor.process.poll():
                    raise Violation(f"the process on host {actor.host.number} has failed")
            if time.monotonic() > deadline:
                raise Violation(f"a hang, waiting for {goal}")
            await asyncio.sleep(0.05)

    async def progress(self, workers):
        def counts():
            return np.array([
                sum(account.returned for account in each if account.worker == worker.host.number)
                for each in self.accounts().values() for worker in workers
            ])  # fmt: skip

        before = counts()
        await self.until(lambda: (counts() > before + 2).all(), "writes to return")

    async def recovery(self):
        """Until every worker writes, and every shard could lose a server again."""

        def covered():
            registry = self.registry
            held = [node for r in registry.records.values() for node in (r.primary, r.backup)]
            return not registry.trouble and len(set(held) & set(registry.nodes)) == 2 * SHARDS

        await self.progress(self.workers)
        await self.until(covered, "backups")
        await self.progress(self.workers)
        await self.until(covered, "backups")

    async def suffer(self, fault, rng, least=0.0):
        """Half of the faults last until training has gone on in spite of them."""
        (action, target), shard = fault.split(), rng.randrange(SHARDS)
        victims = {
            "worker": [rng.choice(self.workers)],
            "primary": [self.server(shard, "primary")],
            "primaries": [self.server(each, "primary") for each in range(SHARDS)],
            "backup": [self.server(shard, "backup")],
            "etcd": [self.etcd],
        }[target]
        unreachable = {
            "cut": self.actors,
            "split": [self.server(shard, "backup")],
            "strand": [self.etcd, *self.servers],
        }.get(action, [])
        others = [actor.host for actor in unreachable if actor not in victims]
        bystanders = [worker for worker in self.workers if worker not in victims]
        errors, seconds, lasting = self.errors(bystanders), rng.uniform(0, 3), rng.random() < 0.5
        with contextlib.ExitStack() as faults:
            for victim in victims:
                cut = partial(hosts.partition, victim.host, others)
                faults.enter_context(
                    {"kill": victim.killed, "freeze": victim.frozen}.get(action, cut)()
                )
            await asyncio.sleep(least or (0 if lasting else seconds))
            if least or lasting:
                await self.progress(bystanders)
        await self.recovery()
        if self.errors(bystanders) > errors:
            raise Violation("a worker saw more than a pause")

    async def audit(self):
        """Check the tables, both as they are served and as the last checkpoint has them."""
        for worker in self.workers:
            worker.process.terminate()
        await self.until(lambda: all(w.process.poll() == 0 for w in self.workers), "the workers")
        grids = [(table, await ledger.read(table)) for table in ledger.OPTIONS]
        subprocess.run(python("aps", "stop"), check=True, stdout=subprocess.DEVNULL)
        await self.until(lambda: all(s.process.poll() == 0 for s in self.servers), "the servers")
        for table in ledger.OPTIONS:
            export = "export", self.folder / "saved", self.folder / "export", f"--table={table}"
            subprocess.run(python("aps", *export), check=True, stdout=subprocess.DEVNULL)
            [grid] = safetensors.numpy.load_file(self.folder / "export").values()
            grids.append((table, grid.reshape(ledger.GRID)))
        if wrong := [line for each in grids for line in ledger.audit(self.folder, *each)]:
            raise Violation("; ".join(wrong))


async def run(network, folder, faults, rng, outage, broken):
    os.environ.update(APS_ADDRESS=f"etcd://{network[1].ip}/chaos", APS_TOKEN=secrets.token_hex())
    async with Registry(parse(os.environ["APS_ADDRESS"])) as registry:
        job = Job(network, registry, folder, broken)
        await job.recovery()
        if outage:
            await job.suffer("kill etcd", rng, outage)
        for number, fault in enumerate(faults, 1):
            print(f"{time.strftime('%X')} {number}: {fault}", flush=True)
            await job.suffer(fault, rng)
        await job.audit()
    writes = sum(account.returned for each in job.accounts().values() for account in each)
    print(f"{len(faults)} faults: each of {writes:,} acknowledged writes is there exactly once")


def main(
    faults: int = 200,
    seed: int = 0,
    only: str = typer.Option("", help="Only faults with this in their name."),
    outage: float = typer.Option(60, help="First, keep etcd down for this many seconds."),
    broken: bool = typer.Option(False, help="Keep every tenth write from the backups."),
):
    hosts.enter()
    rng, deck = random.Random(seed), [fault for fault in FAULTS if only in fault]
    if not deck:
        sys.exit(f"no fault has {only!r} in its name: {', '.join(FAULTS)}")
    dealt = [fault for _ in range(faults) for fault in rng.sample(deck, len(deck))][:faults]
    with tempfile.TemporaryDirectory() as folder, hosts.network(2 + SERVERS + WORKERS) as network:
        try:
            asyncio.run(run(network, Path(folder), dealt, rng, outage, broken))
        except Violation as violation:
            sys.exit(f"FAILED: {violation}")


if __name__ == "__main__":
    typer.run(main)
