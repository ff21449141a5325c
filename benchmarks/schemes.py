"""Schemes, for docs/reference/performance.md. Linux only; `urgent` and `keys` need root."""

import asyncio
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import time
from functools import partial

import numpy as np
import typer
import uvloop
from rig import PORT, Stand, isolate, mean_ms, side_by_side

import aps
from aps.base.processes import Family, start_servers
from aps.launch.bench import PERIOD, RULES

app = typer.Typer(add_completion=False)


def serve_turns(pipe, address, size, options):
    """A worker. For each count that it is sent, it takes that many steps."""

    async def work():
        arrays = np.zeros(size, np.float32), np.resize(PERIOD, size)
        options.update(address=address, optimizer=RULES["sgd"], check_finite=False)
        async with aps.Client(*arrays, transport="tcp", **options) as ps:
            while True:
                pipe.send(None)
                for _ in range(pipe.recv()):
                    await ps.step()

    uvloop.run(work())


class Crew:
    def __init__(self, stand, processes, size, **options):
        spawn, self.processes, self._pipes = multiprocessing.get_context("spawn"), [], []
        self.workers = options["workers"] = processes
        for _ in range(processes):
            ours, theirs = spawn.Pipe()
            arguments = theirs, stand.address, size, options
            self.processes.append(spawn.Process(target=serve_turns, args=arguments))
            self.processes[-1].start()
            stand.callback(self.processes[-1].kill)
            self._pipes.append(ours)
        for pipe in self._pipes:
            pipe.recv()

    def ms_per_step(self, count):
        began = time.perf_counter()
        for pipe in self._pipes:
            pipe.send(count)
        for pipe in self._pipes:
            pipe.recv()
        return 1e3 * (time.perf_counter() - began) / count


@app.command()
def sync(size: int = 25_000_000):
    """A step of two workers on two servers, in each mode."""
    with aps.LocalCluster(2) as cluster, Stand(cluster.address) as stand:
        modes = aps.Async(), aps.Bounded(2), aps.Sync()
        crews = {repr(m): Crew(stand, 2, size, table=repr(m), consistency=m) for m in modes}
        turns = {name: partial(crew.ms_per_step, 5) for name, crew in crews.items()}
        side_by_side(f"{size:,} elements", turns, "ms", rounds=20)


@app.command()
def crowd(size: int = 262_144):
    """Steps per second in all, with each worker a process."""
    with Stand() as stand:
        crews = [Crew(stand, workers, size, table=str(workers)) for workers in (4, 64)]

        def rate(crew):
            return 1e3 * crew.workers / crew.ms_per_step(2048 // crew.workers)

        turns = {f"{crew.workers} workers": partial(rate, crew) for crew in crews}
        side_by_side(f"{size:,} elements", turns, "steps/s", rounds=10)


@app.command()
def kill():
    """How long a synchronous worker's step takes when the other has just been killed."""
    with aps.LocalCluster(2) as cluster, Stand(cluster.address) as stand:
        ps = stand.client(262_144, table="t", consistency=aps.Sync())

        def pause():
            victim = Crew(stand, 1, 262_144, table="t").processes[0]
            os.kill(victim.pid, signal.SIGKILL)
            return stand.run(mean_ms(ps.step, 0))

        side_by_side("after kill -9", {"the next step": pause}, "ms", rounds=7)


def resnet50():
    """The sizes of its 161 tensors."""
    sizes, channels = [64 * 3 * 49, 64, 64], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            layers = [(channels, width), (9 * width, width), (width, 4 * width)]
            for inputs, outputs in layers + [(channels, 4 * width)] * (not block):
                sizes += [inputs * outputs, outputs, outputs]
            channels = 4 * width
    return [*sizes, 2048 * 1000, 1000]


@app.command()
def keys(peer: str = ""):
    """ResNet-50 as keys and as one buffer. A peer is a command that is given the sizes as JSON,
    and prints its milliseconds per step."""
    isolate()
    sizes = resnet50()
    grads = [np.resize(PERIOD, size) for size in sizes]
    params, numbers = [np.zeros_like(grad) for grad in grads], range(len(sizes))
    with Stand() as stand:
        flat = stand.client(sum(sizes))
        options = {"address": stand.address, "optimizer": RULES["sgd"], "check_finite": False}
        kv = stand.start(aps.KVStore(transport="tcp", **options))
        stand.run(kv.init(numbers, params))

        def each():
            for key in numbers:
                kv.push(key, grads[key], priority=-key)
                kv.pull(key, out=params[key], priority=-key)
            return kv.wait()

        together = partial(kv.pushpull, numbers, grads, params)
        steps = {"one buffer": flat.step, "push and pull by key": each, "one pushpull": together}
        stand.compare(f"{len(sizes)} tensors, {sum(sizes):,} elements", steps, 0.4, rounds=25)

        def theirs():
            output = subprocess.check_output([*shlex.split(peer), json.dumps(sizes)])
            return float(output.splitlines()[-1])

        if peer:
            turns = {"by key": lambda: stand.run(mean_ms(each, 2)), "the peer": theirs}
            side_by_side("beside the peer", turns, "ms", rounds=5)


@app.command()
def urgent():
    """A small key's round trip behind 100 MB on a 1 Gbit/s link, at each stage of that transfer."""
    isolate("1gbit")
    large, small = np.zeros(25_000_000, np.float32), np.zeros(256, np.float32)
    with Family() as family, Stand(*start_servers(family, [[f"--port={PORT}"]])) as stand:
        kv = stand.start(aps.KVStore(address=stand.address, optimizer=aps.Add(), transport="tcp"))
        stand.run(kv.init(["large", "small"], [large, small]))

        async def behind(delay):
            transfer = kv.pushpull("large", large)
            await asyncio.sleep(delay) if delay else None
            taken = await mean_ms(partial(kv.pushpull, "small", small, priority=1), 0)
            await transfer
            return taken

        turns = {"100 MB": lambda: stand.run(mean_ms(partial(kv.pushpull, "large", large), 0))}
        for delay in 0, 0.1, 0.3, 0.6:
            turns[f"urgent, after {delay} s"] = lambda delay=delay: stand.run(behind(delay))
        side_by_side("push and pull", turns, "ms", rounds=5)


if __name__ == "__main__":
    app()
