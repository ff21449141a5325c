"""A convolutional network on Fashion-MNIST. `--algorithm alone` trains it without aps.

aps run --servers 2 --workers 2 -- python examples/pytorch/fashion_mnist.py

The data is Zalando Research's (Xiao, Rasul and Vollgraf, 2017). Install Debian's
dataset-fashion-mnist, or give --data a folder with its four .gz files.
"""

import argparse
import gzip
import sys
from pathlib import Path

import torch
from torch import nn

import aps
import aps.torch

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, LR = 128, 3e-3
BETAS = 0.3, 0.999  # stale gradients act as momentum, so the optimizer needs less of its own
ALGORITHMS = {
    "alone": None,
    "async": {},
    "overlap": {"overlap": True},
    "bounded": {"consistency": aps.Bounded(2)},
    "sync": {"consistency": aps.Sync()},
    "downpour": {"algorithm": aps.Downpour(every=4)},
    "easgd": {"algorithm": aps.EASGD(every=4)},
    "averaging": {"algorithm": aps.Averaging(every=8)},
}
# MXNet's threshold of 0.5 is for gradients that are summed over a batch, and these are means.
COMPRESSIONS = {name: name for name in ("fp16", "bf16", "int8", "1bit", "topk")}
COMPRESSIONS["2bit"] = aps.compression.TwoBit(threshold=0.005)


def load(part, folder=DATA):
    """The images and labels of "train" or "t10k"."""

    def read(name, header):
        if not (path := folder.expanduser() / f"{part}-{name}-ubyte.gz").exists():
            sys.exit(f"there is no {path}; install dataset-fashion-mnist, or pass --data FOLDER")
        return torch.frombuffer(
            bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header
        )

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def network():
    def stage(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head).to(memory_format=torch.channels_last)


def shuffled(count, epochs):
    """The rows of every batch. All workers shuffle alike."""
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(count, generator=generator) for _ in range(epochs))
    return [rows for order in orders for rows in order.split(BATCH)]


@torch.no_grad()
def accuracy(model, images, labels):
    guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(500)])
    return (guesses == labels).float().mean().item()


def train(model, optimizer, images, labels, batches):
    """An ordinary training loop."""
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LR, total_steps=len(batches), cycle_momentum=False
    )
    for step, rows in enumerate(batches):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 100 == 0:
            print(f"step {step} of {len(batches)}: loss {loss:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="async")
    parser.add_argument("--compression", choices=COMPRESSIONS)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()

    torch.manual_seed(0)
    images, labels = load("train", args.data)
    batches, model = shuffled(len(labels), args.epochs), network()
    optimizer = torch.optim.AdamW(model.parameters(), betas=BETAS)
    if args.algorithm == "alone":
        train(model, optimizer, images, labels, batches)
    else:
        options = {"compression": COMPRESSIONS.get(args.compression), **ALGORITHMS[args.algorithm]}
        with aps.torch.attach(model, optimizer, **options) as ps:
            mine = batches[ps.rank :: ps.num_workers]
            ps.barrier()  # so that the workers' schedules start together
            train(model, optimizer, images, labels, mine)
            ps.barrier()
        if ps.rank:
            return
        aps.torch.load(model)
    print(f"final accuracy {accuracy(model, *load('t10k', args.data)):.4f}")


if __name__ == "__main__":
    main()
