"""Training loops under faults, in islands and in JAX, for the performance page. Linux only."""

import asyncio
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import typer
from rig import Stand, ms, side_by_side

import aps
from aps.base.access import Access
from aps.base.address import Place, parse_one
from aps.base.processes import Family, python, start_servers
from aps.clientside.admin import ask_once
from aps.protocol.messages import Survey

app = typer.Typer(add_completion=False)

EXAMPLE = Path(__file__).parents[1] / "examples/pytorch/language_model.py"
EVICT_AFTER = 2


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Worker:
    """The language example, behind a link that can be cut."""

    def __init__(self, family, server, rank, arguments):
        self._family, self._server, self._rank, self._arguments = family, server, rank, arguments
        self._restarts, self._writers, self._up = itertools.count(), [], True

    async def start(self):
        self.link = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self._spawn()

    async def cut(self, seconds=EVICT_AFTER + 1):
        self._up = False
        while self._writers:
            self._writers.pop().transport.abort()
        await asyncio.sleep(seconds)
        self._up = True

    async def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(EVICT_AFTER + 1)
        self.process.send_signal(signal.SIGCONT)

    async def kill(self):
        self.process.kill()
        self.process.communicate()
        self._spawn()

    def _spawn(self):
        env = {
            "APS_ADDRESS": f"127.0.0.1:{self.link.sockets[0].getsockname()[1]}",
            "APS_RANK": str(self._rank),
            "APS_WORKERS": "2",
            "APS_RESTARTS": str(next(self._restarts)),
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, EXAMPLE, *self._arguments]
        self.process = self._family.spawn(command, env=os.environ | env, stdout=subprocess.PIPE)

    async def _carry(self, reader, writer):
        async def pipe(source, target):
            while data := await source.read(2**16):
                target.write(data)
                await target.drain()
            target.close()

        if not self._up:
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection(*parse_one(self._server))
        self._writers += writer, far_writer
        await asyncio.gather(
            pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True
        )
        return None


async def final_loss(faults, batches, sync, seed):
    async def done():
        report = await ask_once(Place(parse_one(server)), Access.of(None), Survey(), 10)
        progress = report.lead and report.lead.groups and report.lead.groups[0].progress
        return 1 - progress.batches_left / batches if progress else 0

    with Family() as family:
        [server] = start_servers(family, [[f"--evict-after={EVICT_AFTER}"]])
        arguments = [f"--batches={batches}", *["--sync"] * sync]
        workers, choice = (
            [Worker(family, server, rank, arguments) for rank in (0, 1)],
            random.Random(seed),
        )
        for worker in workers:
            await worker.start()
        for number in range(faults):
            while await done() < 0.8 * (number + 1) / faults:
                await asyncio.sleep(0.1)
            worker = choice.choice(workers)
            await [worker.cut, worker.freeze, worker.kill][number % 3]()
        outputs = await asyncio.gather(*(asyncio.to_thread(w.process.communicate) for w in workers))
        assert [worker.process.returncode for worker in workers] == [0, 0]
        for worker in workers:
            worker.link.close()
            await worker.cut(seconds=0.1)
    return float(re.search(rb"final loss (\S+)", outputs[0][0])[1])


@app.command()
def outages(faults: int = 20, batches: int = 6000, sync: bool = False, rounds: int = 2):
    """The language example's final loss, undisturbed and through cuts, evictions and restarts."""
    seeds = itertools.count()

    def run(count):
        return asyncio.run(final_loss(count, batches, sync, next(seeds)))

    turns = {"undisturbed": partial(run, 0), f"{faults} faults": partial(run, faults)}
    side_by_side(f"{batches:,} batches", turns, "nats", rounds)


@app.command()
def checks():
    """What it costs to look for changes to ResNet-50, in each step."""
    import torch
    from pytorch import resnet50, train

    import aps.torch

    with Stand() as stand:
        optimizer = torch.optim.SGD((model := resnet50()).parameters(), lr=1e-6, momentum=0.9)
        ps = stand.enter_context(aps.torch.attach(model, optimizer, address=stand.address))
        train(model, optimizer, inputs := torch.randn(8, 3, 224, 224))
        spent = []

        def timed(call):
            def measured():
                began = time.perf_counter()
                result = call()
                spent.append(time.perf_counter() - began)
                return result

            return measured

        edits, inventory = ps._link.edits, ps._link.model.inventory
        edits.mark, edits.found = timed(edits.mark), timed(edits.found)
        inventory.look_again = timed(inventory.look_again)

        def in_checks(steps=8):
            spent.clear()
            for _ in range(steps):
                optimizer.step()
            return 1e3 * sum(spent) / steps

        turns = {
            "optimizer.step()": partial(ms, optimizer.step),
            "its checks": in_checks,
            "a whole step, batch of 8": partial(ms, partial(train, model, optimizer, inputs)),
        }
        side_by_side("ResNet-50", turns, "ms", rounds=7)


@app.command()
def jax_step(size: int = 25_000_000):
    """Beside a flat client's step, both with their defaults."""
    import jax.numpy as jnp

    import aps.jax

    with Stand() as stand:
        options, ones = (
            {"address": stand.address, "optimizer": aps.SGD(lr=1e-3)},
            np.ones(size, "f"),
        )
        flat = stand.enter_context(aps.blocking.Client(ones.copy(), ones, table="flat", **options))
        tree = [jnp.ones(size // 100) for _ in range(100)]
        ps = stand.enter_context(aps.jax.attach(tree, **options))
        turns = {
            "one buffer": partial(ms, flat.step),
            "100 arrays": partial(ms, partial(ps.step, tree)),
        }
        side_by_side(f"{size:,} elements", turns, "ms", rounds=15)


@app.command(hidden=True)
def sharded_rank(way: str):
    import torch
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard

    import aps.torch

    distributed.init_process_group("gloo")
    model = nn.Sequential()
    for _ in range(32):
        model.append(fully_shard(nn.Linear(1448, 1448)))
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=1e-6)  # which has no state
    algorithms = {"Downpour()": aps.Downpour(), "DiLoCo(2)": aps.DiLoCo(2)}
    options = {"group": distributed.group.WORLD, "table": way, "transport": "tcp"}
    ps = way in algorithms and aps.torch.attach(
        model, optimizer, algorithm=algorithms[way], **options
    )
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(1, 1448)).sum().backward()
        optimizer.step()
    if ps:
        ps.stop()
    part = sum(param.to_local().nbytes for param in model.parameters())
    os.write(1, f"{distributed.get_rank()} {kibibytes('VmHWM') * 1024 / part}\n".encode())
    distributed.destroy_process_group()


@app.command()
def sharded(ranks: int = 2):
    """Each FSDP2 rank's peak memory over that without aps, in copies of its part of 256 MiB."""

    def peaks(way):
        launcher = python(
            "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"
        )
        lines = subprocess.check_output(
            [*launcher, __file__, "sharded-rank", way], env=env, text=True
        )
        return np.array([float(line.split()[1]) for line in sorted(lines.splitlines())])

    with aps.LocalCluster() as cluster:
        env = os.environ | {"APS_ADDRESS": cluster.address, "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}  # so that frees count
        plain = peaks("alone")
        for way in "Downpour()", "DiLoCo(2)":
            print(f"{way:<12}", np.round(peaks(way) - plain, 2))


@app.command(hidden=True)
def fill(folder: Path, gibibytes: int):
    with aps.LocalCluster(2, checkpoint_dir=folder) as cluster:
        aps.blocking.Client(np.zeros(gibibytes * 2**28, "f"), address=cluster.address).start()


@app.command()
def export(gibibytes: int = 4):
    """The peak memory of `aps export`, for one tensor of that size."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, "fill", folder, str(gibibytes)], check=True)
        began = time.monotonic()
        exporter = subprocess.Popen(python("aps", "export", folder, f"{folder}/out"))
        usage = os.wait4(exporter.pid, 0)[2]
        size = (Path(folder) / "out").stat().st_size / 2**30
        print(
            f"{size:.2f} GiB in {time.monotonic() - began:.0f} s, with {usage.ru_maxrss >> 10} MiB"
        )


if __name__ == "__main__":
    app()
