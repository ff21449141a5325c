"""For torchrun: train one model under DistributedDataParallel and one under Sync, and compare."""

import os

import torch
from torch import distributed, nn

import aps
import aps.torch
from tests.support.models import Net, assert_same, loss_of


def train(model, optimizer, rank):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, 2 * step + rank, branch=step + rank == 3).backward()
        optimizer.step()
        scheduler.step()


distributed.init_process_group("gloo")
rank = distributed.get_rank()
reference = Net(seed=0)
wrapped = nn.parallel.DistributedDataParallel(reference, find_unused_parameters=True)
train(wrapped, torch.optim.AdamW(reference.parameters(), 0.05), rank)
for buffer in reference.norm.buffers():  # as its next forward pass would
    distributed.broadcast(buffer, 0)

model = Net(seed=0)
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
with aps.torch.attach(model, optimizer, consistency=aps.Sync()) as ps:
    place = f"{rank}: {ps.rank} of {ps.num_workers}\n"
    train(model, optimizer, rank)
assert_same(model, reference)
os.write(1, place.encode())
distributed.destroy_process_group()
