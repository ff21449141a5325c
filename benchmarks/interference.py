"""What one part of a job costs the others, for docs/reference/performance.md."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import typer
import uvloop
from rig import side_by_side

import aps
from aps.base.address import parse_one
from aps.launch.bench import RULES
from aps.server import Server

app = typer.Typer(add_completion=False)


def client(address, size, **options):
    arrays = np.zeros(size, np.float32), np.ones(size, np.float32)
    return aps.Client(*arrays, address=address, optimizer=RULES["sgd"], **options)


class Line:
    """A link to a server, which can be made slow, or be cut after so many more bytes."""

    def __init__(self, address):
        self.rate = self.left = float("inf")
        self.cut = asyncio.Event()
        self._target, self._carrying = parse_one(address), set()

    async def __aenter__(self):
        self._door = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._door.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._door.close()
        self.cut.set()
        await asyncio.gather(*self._carrying)

    async def _carry(self, near_reader, near_writer):
        self._carrying.add(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection(*self._target)
        pipes = self._pipe(near_reader, far_writer), self._pipe(far_reader, near_writer)
        tasks = [asyncio.create_task(pipe) for pipe in pipes]
        await self.cut.wait()
        for task in tasks:
            task.cancel()
        near_writer.close(), far_writer.close()

    async def _pipe(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if (left := self.left - len(data)) < 0:
                    return self.cut.set()
                self.left = left
                writer.write(data)
                await asyncio.sleep(len(data) / self.rate)
        return None


@app.command()
def checkpoint(size: int = 4_000_000):
    """A checkpoint beside a reader on a link of 1 MB/s, and after a worker has died in a push."""

    async def slow_reader(line, other):
        line.rate, reading = 1e6, asyncio.create_task(other.snapshot())
        await asyncio.sleep(1)
        return reading

    async def dead_worker(line, other):
        line.left = 2 * size
        other.send_grad()
        await line.cut.wait()

    async def measure(trouble):
        with (
            tempfile.TemporaryDirectory() as folder,
            aps.LocalCluster(checkpoint_dir=folder) as job,
        ):
            async with client(job.address, size) as ps, Line(job.address) as line:
                await (other := client(line.address, size, transport="tcp")).start()
                await ps.step()
                reading = trouble and await trouble(line, other)
                began = time.perf_counter()
                await ps.checkpoint()
                took = time.perf_counter() - began
                if reading:
                    reading.cancel()
                await other.__aexit__(None, asyncio.CancelledError(), None)
        return took

    troubles = {"alone": None, "slow reader": slow_reader, "dead worker": dead_worker}
    runs = {name: partial(lambda t: uvloop.run(measure(t)), t) for name, t in troubles.items()}
    side_by_side(f"a checkpoint of {size:,} elements", runs, "s", rounds=5)


@app.command()
def keys(few: int = 2000, many: int = 20_000):
    """`init` of keys under Sync, one call each, and what the server then uses when idle."""

    async def measure(count):
        value, options = np.zeros(16, np.float32), {"optimizer": RULES["sgd"]}
        with aps.LocalCluster() as job:
            async with aps.KVStore(address=job.address, consistency=aps.Sync(), **options) as store:
                await store.init("first", value)
                began = time.perf_counter()
                await asyncio.gather(*(store.init(key, value) for key in range(count)))
                took, server = time.perf_counter() - began, psutil.Process(job.pids[0])
                await asyncio.sleep(count / 1000)  # for its one look for overflow in each key
                busy = sum(server.cpu_times()[:2])
                await asyncio.sleep(10)
                print(f"{count:,} keys idle: {10 * (sum(server.cpu_times()[:2]) - busy):.1f}%")
        return took

    runs = {f"{n:,} keys": partial(lambda n: uvloop.run(measure(n)), n) for n in (few, many)}
    side_by_side("init", runs, "s")


def serve_and_time(pipe):
    """Answer each message with the longest turn of the loop since the last."""

    async def run():
        async with Server() as server:
            pipe.send(str(server.address))
            longest = 0.0
            while True:
                began = time.perf_counter()
                await asyncio.sleep(0.001)
                longest = max(longest, time.perf_counter() - began)
                if pipe.poll() and pipe.recv():
                    pipe.send(longest)
                    longest = 0.0

    uvloop.run(run())


@app.command()
def leave(size: int = 250_000_000, times: int = 5):
    """The loop's longest stall, from a worker's leaving a round until the other has its result."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    (server := context.Process(target=serve_and_time, args=(theirs,), daemon=True)).start()

    def longest():
        pipe.send(True)
        return pipe.recv()

    async def measure(address):
        async with client(address, size, consistency=aps.Sync()) as ps:
            await ps.step()
            for _ in range(times):
                await (late := aps.Client(np.zeros(size, np.float32), address=address)).start()
                await ps.send_grad()
                pull = ps.recv_param()
                longest()
                await late.stop()
                await pull
                print(f"{1e3 * longest():.1f} ms")

    uvloop.run(measure(pipe.recv()))
    server.kill()


@app.command()
def release(checkout: Path, rounds: int = 10, seconds: float = 2):
    """`aps bench` here, over the same in another checkout."""

    def speed(folder, size):
        command = [sys.executable, "-m", "aps", "bench", f"--size={size}", f"--seconds={seconds}"]
        env = os.environ | {"PYTHONPATH": str(folder)}
        printed = subprocess.check_output(command, cwd=folder, env=env)
        return json.loads(printed.splitlines()[-1])["steps_per_s"]

    folders = {"that checkout": checkout.absolute(), "this one": Path(__file__).parents[1]}
    for size in 256, 262_144, 25_000_000:
        runs = {name: partial(speed, folder, size) for name, folder in folders.items()}
        side_by_side(f"{size:,} elements", runs, "steps/s", rounds)


if __name__ == "__main__":
    app()
