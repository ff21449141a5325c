"""A small transformer, trained by DiLoCo on workers of unequal speed.

In the first run a worker is killed and comes back, and the job stops half way. The second resumes.

aps run --workers 3 --max-restarts 1 --checkpoint-dir saved -- \
    python examples/pytorch/language_model.py --kill-at 0.25 --stop-at 0.5
aps run --servers 2 --workers 3 --checkpoint-dir saved -- python examples/pytorch/language_model.py
"""

import argparse
import os
import signal
import time
from pathlib import Path

import glosses
import torch
from torch import nn

import aps
import aps.torch

WIDTH, LAYERS, CONTEXT, BATCH = 128, 3, 32, 8
LR, EVERY = 3e-3, 40


class Transformer(nn.Module):
    """It predicts the next byte."""

    def __init__(self):
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        settings = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **settings) for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, passages):
        """The mean loss per byte."""
        x = self.bytes(passages[:, :-1]) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), passages[:, 1:].flatten())


def diloco(sync, fragments=1):
    """The default momentum of 0.9 overshoots in a run of so few meetings."""
    outer = aps.SGD(1.0, 0.3, nesterov=True) if sync else aps.DelayedNesterov(1.0, 0.3)
    return {
        "algorithm": aps.DiLoCo(EVERY, outer=outer, fragments=fragments),
        "consistency": aps.Sync() if sync else aps.Async(),
        "compression": "int8",
        "pull_dtype": "bfloat16",
    }


def load(path=None):
    return [torch.frombuffer(bytearray(p.encode()), dtype=torch.uint8) for p in glosses.load(path)]


def passages(text, number, count=BATCH):
    """A batch depends on its number alone, so any worker can take it."""
    generator = torch.Generator().manual_seed(number)
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


def learn(model, optimizer, text, number, total, lr=LR):
    progress = (number + 1) / total
    optimizer.param_groups[0]["lr"] = lr * min(progress / 0.05, 1, 2 * (1 - progress))
    optimizer.zero_grad()
    (loss := model(passages(text, number))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return loss.item()


@torch.no_grad()
def validate(model, held_out):
    return sum(model(passages(held_out, number, 256)).item() for number in range(4)) / 4


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=4000, help="of all workers together")
    parser.add_argument("--kill-at", type=float, default=1, help="rank 1 dies, this far through")
    parser.add_argument("--stop-at", type=float, default=1, help="all stop, this far through")
    parser.add_argument("--sync", action="store_true", help="wait for each other at each meeting")
    parser.add_argument("--fragments", type=int, default=1)
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()

    text, held_out = load(args.text)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    with aps.torch.attach(model, optimizer, **diloco(args.sync, args.fragments)) as ps:
        print(f"starting at version {ps.version}, with loss {validate(model, held_out):.3f}")
        doomed = ps.rank == 1 and os.environ.get("APS_RESTARTS", "0") == "0"
        for order in ps.controller(aps.Plan(1, args.batches, batches_per_order=EVERY)):
            if not isinstance(order, aps.Train):
                continue
            if order.batches.start >= args.stop_at * args.batches:
                break
            for number in order.batches:
                if doomed and number >= args.kill_at * args.batches:
                    os.kill(os.getpid(), signal.SIGKILL)
                ps.report(loss=learn(model, optimizer, text, number, args.batches))
                time.sleep(0.005 * ps.rank)  # each rank stands for a slower machine
        ps.barrier()
        if ps.rank == 0:
            print(f"version {ps.snapshot()}: final loss {validate(model, held_out):.3f}")


if __name__ == "__main__":
    main()
