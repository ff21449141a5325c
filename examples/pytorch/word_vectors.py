"""Word vectors whose tables live on the servers, beside a dense layer.

aps run --servers 2 --workers 2 -- python examples/pytorch/word_vectors.py

The model tells the word in the middle of six others from five random words.
"""

import argparse
import collections
import re
from pathlib import Path

import glosses
import torch
from torch import nn

import aps
import aps.torch

WIDTH, REACH, DECOYS, BATCH = 64, 3, 5, 1024


class Model(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.context = aps.torch.EmbeddingBag(words, WIDTH, optimizer=aps.Adagrad(0.2), std=0.1)
        self.middle = aps.torch.Embedding(words, WIDTH, optimizer=aps.Adagrad(0.2), std=0.1)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def prefetch(self, around, choices):
        self.context.prefetch(around)
        self.middle.prefetch(choices)

    def forward(self, around, choices):
        context = self.context(around)
        return torch.einsum("bw,bcw->bc", context + self.mix(context), self.middle(choices))


def batch(text):
    """Each row's first choice is the right one."""
    places = torch.randint(REACH, len(text) - REACH, (BATCH, 1))
    offsets = torch.tensor([offset for offset in range(-REACH, REACH + 1) if offset])
    decoys = torch.randint(len(text), (BATCH, DECOYS))
    return text[places + offsets], text[torch.cat([places, decoys], 1)]


def train(model, optimizer, text, steps):
    upcoming = batch(text)
    for step in range(steps):
        scores = model(*upcoming)
        model.prefetch(*(upcoming := batch(text)))  # they travel during the backward pass
        loss = -scores.log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 250 == 0:
            print(f"step {step} of {steps}: loss {loss:.3f}")


@torch.no_grad()
def show(model, words, held_out):
    common = nn.functional.normalize(model.middle(torch.arange(min(len(words), 5000))))
    for word in {"red", "france", "three", "father"} & set(words[:5000]):
        nearest = (common @ common[words.index(word)]).topk(6).indices[1:]
        print(f"{word}: {' '.join(words[each] for each in nearest)}")
    scores = torch.cat([model(*batch(held_out)) for _ in range(20)])
    print(f"final accuracy {(scores[:, 0] > scores[:, 1:].amax(1)).float().mean():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="of each worker")
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()

    parts = [re.findall(r"\w+", part.lower()) for part in glosses.load(args.text)]
    words = [word for word, _ in collections.Counter(parts[0] + parts[1]).most_common()]
    numbers = {word: number for number, word in enumerate(words)}
    text, held_out = (torch.tensor([numbers[word] for word in part]) for part in parts)
    model = Model(len(words))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    with aps.torch.attach(model, optimizer) as ps:
        torch.manual_seed(ps.rank)
        train(model, optimizer, text, args.steps)
        ps.barrier()
        if ps.rank == 0:
            show(model, words, held_out)


if __name__ == "__main__":
    main()
