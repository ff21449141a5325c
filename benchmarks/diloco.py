"""The language example by DiLoCo, by Sync and by DistributedDataParallel. Linux only.

Each worker and the server has a shaped link of its own, and bytes are counted on the workers'.
"""

import contextlib
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hosts
import psutil
import torch
import typer
from torch import distributed, nn

import aps
import aps.torch
from aps.base.processes import python

sys.path.insert(0, str(Path(__file__).parent.parent / "examples/pytorch"))
import language_model as example

app = typer.Typer(add_completion=False)
WORKERS, POINTS = 2, 25
SYSTEMS = {
    "Sync": {"consistency": aps.Sync()},
    "DiLoCo, Sync": example.diloco(sync=True),
    "DiLoCo, Async": example.diloco(sync=False),
    "DiLoCo, Sync, 4 fragments": example.diloco(sync=True, fragments=4),
    "DDP": None,
}


@app.command()
def compare(steps: int = 2000, rate: str = "100mbit", only: list[str] = tuple(SYSTEMS)):
    """`steps` are each worker's. Sync is there for its bytes and its loss, so its link is fast."""
    hosts.enter()
    runs = {}
    for name in only:
        runs[name] = run(name, steps, "20gbit" if name == "Sync" else rate)
        seconds, loss = runs[name]["curve"][-1]
        print(f"{name:<28}{runs[name]['bytes'] / 1e6:>9,.1f} MB  {seconds:4.0f} s  loss {loss:.4f}")
    goal = max(each["curve"][-1][1] for each in runs.values())
    for name, each in runs.items():
        seconds = next(seconds for seconds, loss in each["curve"] if loss <= goal)
        print(f"{name:<28}reaches {goal:.4f} in {seconds:.0f} s")


def run(name, steps, rate):
    with (
        hosts.switched(1 + WORKERS, rate) as (server, *machines),
        tempfile.TemporaryDirectory() as folder,
    ):
        options = f"--host={server.ip}", "--port=7000", "--insecure"
        server.spawn(python("aps", "serve", *options), stdout=subprocess.DEVNULL)
        env = os.environ | {"APS_ADDRESS": f"{server.ip}:7000", "GLOO_SOCKET_IFNAME": "up0"}
        command = [sys.executable, __file__, "work", name, str(steps), folder]
        crew = [
            host.spawn([*command, str(rank)], stdout=subprocess.PIPE, env=env)
            for rank, host in enumerate(machines)
        ]
        results = [json.loads(worker.stdout.readline()) for worker in crew]
    return {"bytes": sum(result["bytes"] for result in results), "curve": results[0]["curve"]}


@app.command(hidden=True)
def work(name: str, steps: int, folder: str, rank: int):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (text, held_out), model, history = example.load(), example.Transformer(), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    with contextlib.ExitStack() as stack:
        if name == "DDP":
            store = f"file://{folder}/store"
            distributed.init_process_group("gloo", store, rank=rank, world_size=WORKERS)
            stack.callback(distributed.destroy_process_group)
            trained, meet = nn.parallel.DistributedDataParallel(model), distributed.barrier
        else:
            ps = aps.torch.attach(model, optimizer, workers=WORKERS, **SYSTEMS[name])
            trained, meet = model, stack.enter_context(ps).barrier
        meet()
        began, before = time.monotonic(), traffic()
        for step in range(steps):
            example.learn(trained, optimizer, text, step * WORKERS + rank, steps * WORKERS)
            if step + 1 == steps:
                meet()
                if name != "DDP":
                    ps.snapshot()
            if (step + 1) % (steps // POINTS) == 0 or step + 1 == steps:
                history.append((time.monotonic() - began, copy.deepcopy(model)))
        moved = traffic() - before
    curve = [(seconds, example.validate(m, held_out)) for seconds, m in history if not rank]
    print(json.dumps({"bytes": moved, "curve": curve}), flush=True)


def traffic():
    counters = psutil.net_io_counters(pernic=True)["up0"]
    return counters.bytes_sent + counters.bytes_recv


if __name__ == "__main__":
    app()
