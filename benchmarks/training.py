"""Whole trainings on Fashion-MNIST, for docs/reference/performance.md. Linux only; needs root."""

import contextlib
import copy
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import typer
from rig import isolate
from torch import distributed, multiprocessing, nn

import aps
import aps.torch
from aps.base.processes import python

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "examples/pytorch"))
import fashion_mnist as example  # noqa: E402

app = typer.Typer(add_completion=False)
WORKERS, SLOWDOWN, POINTS = 4, 4, 20


@app.command()
def algorithms():
    """The example, alone and with two workers on each algorithm."""
    for name in example.ALGORITHMS:
        score(name, f"--algorithm={name}")


@app.command()
def compressions():
    """The example with two synchronous workers, plainly and with each compression."""
    for name in "none", *example.COMPRESSIONS:
        score(name, "--algorithm=sync", *[f"--compression={name}"] * (name != "none"))


def score(name, *options):
    command = [sys.executable, example.__file__, *options]
    if name != "alone":
        command = python("aps", "run", "--servers=2", "--workers=2", "--", *command)
    output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    print(f"{name:<12}{re.search('final accuracy (.*)', output)[1]}", flush=True)


class Worker:
    """Trains on numbered batches, at the learning rate of that point in the whole run."""

    def __init__(self, rank, epochs, seconds, lr, betas):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.images, self.labels = example.load("train")
        self.batches = example.shuffled(len(self.labels), epochs)
        self.model = example.network()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=betas)
        self._seconds, self._lr = seconds * (SLOWDOWN if rank == WORKERS - 1 else 1), lr
        self.history = []  # (seconds, weights), which are scored once the clock has stopped

    def begin(self):
        self._began = time.monotonic()
        self.note()

    def train(self, model, number):
        due, rows = time.monotonic() + self._seconds, self.batches[number]
        progress = (number + 1) / len(self.batches)
        rate = min(progress / 0.1, (1 + math.cos(math.pi * progress)) / 2)
        self.optimizer.param_groups[0]["lr"] = self._lr * rate
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(self.images[rows]), self.labels[rows])
        # Sleeping here, before DistributedDataParallel's all-reduce, is what a slow GPU does.
        time.sleep(max(due - time.monotonic(), 0))
        loss.backward()
        self.optimizer.step()
        if progress * POINTS >= len(self.history):
            self.note()

    def note(self):
        self.history.append(
            (time.monotonic() - self._began, copy.deepcopy(self.model.state_dict()))
        )


def under_ddp(worker, rank, folder):
    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", store, rank=rank, world_size=WORKERS)
    model = nn.parallel.DistributedDataParallel(worker.model)
    distributed.barrier()
    worker.begin()
    for number in range(rank, len(worker.batches) // WORKERS * WORKERS, WORKERS):
        worker.train(model, number)
    worker.note()
    distributed.destroy_process_group()


def under_aps(worker, rank, folder):
    with aps.torch.attach(worker.model, worker.optimizer, workers=WORKERS, transport="tcp") as ps:
        ps.barrier()
        worker.begin()
        for order in ps.controller(aps.Plan(1, len(worker.batches), batches_per_order=2)):
            for number in getattr(order, "batches", ()):
                worker.train(worker.model, number)
        ps.snapshot()
        worker.note()


def work(rank, system, folder, settings):
    system(worker := Worker(rank, *settings), rank, folder)
    if rank == 0:
        torch.save(worker.history, f"{folder}/history")


def curve(system, *settings):
    """Seconds and test accuracy, along one run."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if system is under_aps:
            os.environ["APS_ADDRESS"] = stack.enter_context(aps.LocalCluster()).address
        multiprocessing.spawn(work, (system, folder, settings), WORKERS)
        history = torch.load(f"{folder}/history")
    model, test, points = example.network(), example.load("t10k"), []
    for seconds, weights in history:
        model.load_state_dict(weights)
        points.append((seconds, example.accuracy(model, *test)))
    return points


@app.command()
def straggler(
    epochs: int = 3, seconds: float = 0.1, plot: Path = ROOT / "docs/reference/straggler.svg"
):
    """Four workers whose steps are padded to `seconds`, and one's to four times that."""
    isolate()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    curves = {
        # Its batches are four times as large, and Adam's rate grows with their square root. Its
        # gradients are fresh, so it keeps the usual momentum.
        "DistributedDataParallel": curve(under_ddp, epochs, seconds, 2 * example.LR, (0.9, 0.999)),
        "aps": curve(under_aps, epochs, seconds, example.LR, example.BETAS),
    }
    for name, (*_, (taken, accuracy)) in curves.items():
        print(f"{name:<26}{epochs * 60_000 / taken:,.0f} samples/s  {taken:.0f} s  {accuracy:.4f}")
    draw(curves, plot)


def draw(curves, path):
    from matplotlib import figure, rc_context

    axes = figure.Figure((7, 3.6), layout="constrained").subplots()
    for (name, points), style in zip(curves.items(), ("s--", "o-"), strict=True):
        axes.plot(*zip(*points, strict=True), style, markersize=3, label=name)
    axes.set(xlabel="Seconds", ylabel="Test accuracy", xlim=0, ylim=(0.7, 0.93))
    axes.set_title("Fashion-MNIST on four workers, one of them 4 times slower")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    app()
