"""Small torch models, and a loop that trains them the same with aps and without."""

import torch
from torch import nn


class Net(nn.Module):
    """Has most of what troubles an adapter: tied, frozen and unused weights, and buffers."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(3, 4, 2, bias=False)  # BatchNorm would leave a bias only noise
        self.norm = nn.BatchNorm2d(4)
        self.frozen = nn.Linear(16, width).requires_grad_(False)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.branch = nn.Linear(width, width)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.arange(width) != 3)

    def forward(self, x, branch=False):
        x = self.frozen(self.norm(self.conv(x.to(self.conv.weight))).flatten(1))
        x = self.second(self.first(x).tanh()) * self.mask * self.scale
        return self.branch(x) if branch else x


def batch(number):
    return torch.randn(6, 3, 3, 3, generator=torch.Generator().manual_seed(number))


def loss_of(model, number, **options):
    return (model(batch(number), **options).float() - 1).square().mean()


def train(model, optimizer, batches, **options):
    for number in batches:
        optimizer.zero_grad()
        loss_of(model, number, **options).backward()
        optimizer.step()


def sgd(model, **hyper):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9, **hyper})


def assert_same(model, reference, tolerance=1e-5):
    torch.testing.assert_close(
        model.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance
    )
