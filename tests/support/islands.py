"""For torchrun, with four ranks: an island of one and an island of three share each job."""

import os
import signal
import sys

import torch
from torch import distributed, nn, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import aps
import aps.torch

STEPS = 6


def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(5, 300), nn.Tanh(), nn.Linear(300, 701), nn.Tanh(), nn.Linear(701, 2)
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(*layers)


def batch(step, island):
    return torch.randn(6, 5, generator=torch.Generator().manual_seed(2 * step + island))


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()


def sgd(model):
    return optim.SGD(model.parameters(), 0.01, momentum=0.5)


def wrapped(kind, model):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, process_group=group)
    mesh = DeviceMesh.from_group(group, "cpu")
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def weights(model):
    whole = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def in_one_process(every):
    """Each island trains for `every` steps, and then both take their mean."""
    models = [network(), network()]
    optimizers = list(map(sgd, models))
    for first in range(0, STEPS, every):
        for number in 0, 1:
            steps = range(first, min(first + every, STEPS))
            train(models[number], optimizers[number], (batch(step, number) for step in steps))
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            theirs.data.copy_(ours.data.add_(theirs.data).div_(2))
    return weights(models[0])


def mixes_as_one_process_would(kinds, algorithm):
    model = wrapped(kinds[island], network())
    options = {"consistency": aps.Sync(), "workers": 2, "table": f"{kinds} {algorithm}"}
    with aps.torch.attach(
        model, optimizer := sgd(model), group=group, algorithm=algorithm, **options
    ) as ps:
        assert ps.num_workers == 2
        own = slice(group.rank(), None, group.size())
        train(model, optimizer, (batch(step, island)[own] for step in range(STEPS)))
        assert ps.steps_done == STEPS
        ps.barrier()
    torch.testing.assert_close(weights(model), in_one_process(algorithm.every))
    aps.torch.load(other := wrapped("fsdp", network(1)), group=group, table=options["table"])
    torch.testing.assert_close(weights(other), weights(model), rtol=0, atol=0)


def refused(complaint, call):
    try:
        call()
    except aps.ApsError as error:
        assert complaint in str(error), error
    else:
        raise AssertionError(f"it was not told {complaint!r}")


def mistakes_are_raised_on_every_rank():
    model = wrapped("fsdp", network())
    refused("group=", lambda: aps.torch.attach(model, sgd(model)))
    with aps.torch.attach(model, optimizer := sgd(model), group=group, table="mistakes") as ps:
        refused("make the same calls", ps.snapshot if group.rank() == 2 else ps.barrier)
        model(batch(0, 0)).sum().backward()
        if group.rank() == 1:
            model[2].bias.grad.to_local()[0] = torch.nan
        refused("'2.bias' holds NaN", optimizer.step)
        assert ps.steps_done == 1
        sampler = aps.torch.BatchSampler(ps, 7, 6, shuffle=False)
        assert next(iter(sampler)) == [group.rank(), group.rank() + 3]
        assert next(sampler) == [6]
    model = wrapped("ddp", network())
    if group.rank() == 0:
        with aps.torch.attach(model, optimizer := sgd(model), workers=1, table="alone"):
            refused("group=", optimizer.step)


def a_rank_dies(victim):
    model = wrapped("fsdp", network())
    ps = aps.torch.attach(model, optimizer := sgd(model), group=group, name="island")
    train(model, optimizer, [batch(0, 0)])
    if group.rank() == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    refused("start all its ranks again", optimizer.step)
    print("raised", flush=True)
    sys.stdin.read()  # so that no rank learns of it from another's exit
    refused("start all its ranks again", ps.stop)


distributed.init_process_group("gloo")
if sys.argv[1:]:
    group = distributed.group.WORLD
    a_rank_dies(int(sys.argv[1]))
else:
    island = int(distributed.get_rank() > 0)
    group = [distributed.new_group(ranks) for ranks in ([0], [1, 2, 3])][island]
    for kinds in ("ddp", "fsdp"), ("fsdp", "ddp"):
        for algorithm in aps.Downpour(), aps.Averaging(4), aps.DiLoCo(2, outer=aps.SGD(1.0)):
            mixes_as_one_process_would(kinds, algorithm)
    if island:
        mistakes_are_raised_on_every_rank()
    distributed.barrier()
    distributed.destroy_process_group()
