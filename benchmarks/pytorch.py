"""What attach() costs, for docs/reference/performance.md. Linux only; `overlap` needs root."""

import itertools
import multiprocessing
import os
import re
import time
from functools import partial
from pathlib import Path

import torch
import typer
from rig import PORT, Stand, isolate, mean_ms, ms, side_by_side
from torch import nn

import aps
import aps.torch
from aps.base.processes import Family, start_servers

app = typer.Typer(add_completion=False)
torch.set_num_threads(1)


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    return ResNetForImageClassification(ResNetConfig(num_labels=1000))


def train(model, optimizer, inputs):
    optimizer.zero_grad()
    output = model(inputs)
    getattr(output, "logits", output).square().mean().backward()
    optimizer.step()


@app.command()
def step(check_finite: bool = True):
    """ResNet-50's optimizer.step(), beside a flat buffer of that size."""
    with Stand() as stand:
        size = sum(param.numel() for param in resnet50().parameters())
        flat = stand.client(size, check_finite=check_finite)
        turns = {"one buffer": lambda: stand.run(mean_ms(flat.step, 0.4))}
        formats = {"attach": torch.contiguous_format, "channels_last": torch.channels_last}
        for name, memory_format in formats.items():
            model = resnet50().to(memory_format=memory_format)
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
            options = {"address": stand.address, "table": name, "check_finite": check_finite}
            stand.enter_context(aps.torch.attach(model, optimizer, transport="tcp", **options))
            train(model, optimizer, torch.randn(2, 3, 64, 64))
            turns[name] = partial(ms, optimizer.step)
        side_by_side(f"{size:,} elements", turns, "ms", rounds=30)


def peak_copies(options):
    """The most memory that training takes, in copies of the model."""
    model, inputs = resnet50(), torch.randn(2, 3, 32, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)  # which has no state
    ps = options and aps.torch.attach(model, optimizer, **options)
    for _ in range(8):
        train(model, optimizer, inputs)
    if ps:
        ps.stop()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return peak / sum(param.nbytes for param in model.parameters())


@app.command()
def memory():
    """A worker's peak with ResNet-50, over that of the same loop without aps."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors stop counting
    ways = {
        "Downpour()": {},
        "overlap": {"overlap": True},
        "Downpour(2)": {"algorithm": aps.Downpour(2)},
        "EASGD(2)": {"algorithm": aps.EASGD(2)},
        "Averaging(2)": {"algorithm": aps.Averaging(2)},
    }
    with (
        aps.LocalCluster() as cluster,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        plain = pool.apply(peak_copies, [None])
        for name, options in ways.items():
            peak = pool.apply(peak_copies, [options | {"address": cluster.address, "table": name}])
            print(f"{name:<14}{peak - plain:+.2f} copies")


@app.command()
def overlap():
    """5 million parameters on a 1 Gbit/s link, with a batch that takes as long as a transfer."""
    isolate("1gbit")

    def worker(**options):
        layers = itertools.chain(*((nn.Linear(1000, 1000), nn.Tanh()) for _ in range(5)))
        optimizer = torch.optim.SGD((model := nn.Sequential(*layers)).parameters(), lr=1e-3)
        if options:
            options |= {"address": address, "transport": "tcp"}
            stand.enter_context(aps.torch.attach(model, optimizer, **options))
        return model, optimizer

    def steady(call):
        """The mean of some steps, after one that fills the pipeline."""
        call()
        taken = ms(call, 1.5)
        time.sleep(0.3)  # for the last transfer to leave the link
        return taken

    with Family() as family, Stand(address := start_servers(family, [[f"--port={PORT}"]])) as stand:
        alone, serial, overlapped = worker(), worker(table="a"), worker(table="b", overlap=True)
        train(*serial, inputs := torch.randn(256, 1000))
        for _ in range(3):
            share = ms(serial[1].step) / ms(lambda: alone[0](inputs).sum().backward())  # noqa: B023
            inputs = torch.randn(round(len(inputs) * share), 1000)
        turns = {
            "the transfer": partial(steady, serial[1].step),
            "the computation": partial(steady, lambda: alone[0](inputs).sum().backward()),
            "one after the other": partial(steady, partial(train, *serial, inputs)),
            "overlap=True": partial(steady, partial(train, *overlapped, inputs)),
        }
        side_by_side(f"a batch of {len(inputs)}", turns, "ms", rounds=7)


if __name__ == "__main__":
    app()
