"""Several attached models in one job. Each worker is a thread, so that it can wait for the rest."""

import asyncio
import copy

import pytest
import torch
from torch import nn

import aps
import aps.torch
from tests.support.jobs import until_waiting
from tests.support.models import Net, assert_same, loss_of, sgd, train


async def together(work, seeds=(0, 1), **options):
    """Attach a `Net` per seed, in order of rank, and run `work(ps, model, optimizer)` for each."""

    def run(ps, model, optimizer):
        with ps:
            work(ps, model, optimizer)
        return model

    crew = []
    for seed in seeds:
        optimizer = sgd(model := Net(seed))
        ps = aps.torch.attach(model, optimizer, workers=len(seeds), name=f"w{seed}", **options)
        crew.append((ps, model, optimizer))
    return await asyncio.gather(*(asyncio.to_thread(run, *worker) for worker in crew))


def parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def trained_alone(batches, **hyper):
    train(model := Net(), sgd(model, **hyper), batches)
    return model


async def test_the_lowest_ranks_hyperparameters_count_even_if_it_comes_last(job):
    late = asyncio.get_running_loop().create_task(until_waiting(job.address, "w1", "w0"))

    def work(ps, model, optimizer):
        if ps.rank == 0:
            asyncio.run_coroutine_threadsafe(asyncio.wait([late]), late.get_loop()).result()
        optimizer.param_groups[0]["lr"] = (0.3, 5.0)[ps.rank]
        train(model, optimizer, [0])

    for model in await together(work, consistency=aps.Sync()):
        assert_same(model, trained_alone([0], lr=0.3))
    await late


async def test_a_synchronous_workers_nan_strands_nobody(job):
    def work(ps, model, optimizer):
        loss_of(model, 0).backward()
        if ps.rank == 0:
            model.scale.grad.fill_(torch.nan)
            with pytest.raises(aps.NonFiniteError, match="'scale'"):
                optimizer.step()
        else:
            optimizer.step()
        train(model, optimizer, [1])

    for model in await together(work, consistency=aps.Sync()):
        assert_same(model, trained_alone([0, 1]))


@pytest.mark.parametrize(
    "options",
    [{"consistency": aps.Sync()}, {"algorithm": aps.Averaging(2)}, {"consistency": aps.Bounded(0)}],
    ids=repr,
)
async def test_unequal_numbers_of_batches(job, options):
    def work(ps, model, optimizer):
        train(model, optimizer, range(ps.rank, 3 + 5 * ps.rank))
        ps.barrier()
        ps.snapshot()

    first, second = await together(work, **options)
    assert_same(first, second, 0)
    assert loss_of(first, 0) < loss_of(Net(), 0) / 2


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"algorithm": aps.Averaging(3)}, (3 / 5, 2 / 5)),
        ({"algorithm": aps.Downpour(3), "consistency": aps.Sync()}, (1 / 2, 1 / 2)),
        ({"algorithm": aps.Downpour(3)}, (1, 1)),
        ({"algorithm": aps.Downpour(3), "consistency": aps.Bounded(1)}, (1, 1)),
    ],
    ids=repr,
)
async def test_how_local_updates_are_mixed(job, options, shares):
    batches, start = ([0, 1, 2], [3, 4]), parameters(Net())
    await together(lambda ps, *worker: train(*worker, batches[ps.rank]), **options)
    changes = [parameters(trained_alone(each)) - start for each in batches]
    aps.torch.load(result := Net(2))
    expected = start + shares[0] * changes[0] + shares[1] * changes[1]
    torch.testing.assert_close(parameters(result), expected)


@pytest.mark.parametrize("consistency", [aps.Async(), aps.Bounded(1)], ids=repr)
def test_easgd_moves_the_worker_and_the_centre(job, consistency):
    model, local, centre = Net(), parameters(trained_alone([0, 1])), parameters(Net())
    options = {"algorithm": aps.EASGD(2, alpha=0.25), "consistency": consistency}
    with aps.torch.attach(model, optimizer := sgd(model), **options):
        train(model, optimizer, [0, 1])
    torch.testing.assert_close(parameters(model), local.lerp(centre, 0.25))
    aps.torch.load(model)
    torch.testing.assert_close(parameters(model), centre.lerp(local, 0.25))


def test_a_restarted_worker_carries_on_with_the_servers_momentum(job):
    for seed, batches in (0, [0, 1]), (5, [2, 3]):
        with aps.torch.attach(model := Net(seed), optimizer := sgd(model)):
            train(model, optimizer, batches)
    assert_same(model, trained_alone(range(4)))


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"algorithm": aps.Downpour(2)}])
async def test_an_evicted_worker_joins_again_at_its_next_step(job, options):
    model, loaded = Net(), Net(1)
    with aps.torch.attach(model, optimizer := sgd(model), **options) as ps:
        train(model, optimizer, range(2))
        ps.wait()
        await job.evict(ps)
        train(model, optimizer, range(2, 4))
    assert aps.torch.load(loaded) == (2 if "algorithm" in options else 4)
    assert_same(loaded, model, 0)


def other(change):
    change(model := Net(1))
    return model


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (Net(width=9), r"'mask' is bool \(8,\) in the model of table 'params', but bool \(9,\)"),
        (Net().double(), r"'scale' is float32 \(\) .* but float64 \(\)"),
        (other(lambda m: setattr(m, "branch", nn.Linear(8, 2))), r"'branch.weight'.*\(2, 8\)"),
        (other(lambda m: setattr(m, "branch", None)), "'branch.weight' .* but missing in this"),
        (other(lambda m: setattr(m, "second", nn.Linear(8, 8))), "'second.weight' is missing"),
    ],
    ids=range(5),
)
def test_a_different_model_is_told_the_first_tensor_that_differs(job, model, complaint):
    before = copy.deepcopy(model)
    with aps.torch.attach(first := Net(), optimizer := sgd(first), consistency=aps.Sync()):
        for call in lambda: aps.torch.attach(model, sgd(model)), lambda: aps.torch.load(model):
            with pytest.raises(aps.MismatchError, match=complaint):
                call()
        train(first, optimizer, [0])
    assert_same(model, before, 0)
    assert_same(first, trained_alone([0]))


def test_a_different_optimizer_or_algorithm_is_refused(job):
    with aps.torch.attach(first := Net(), sgd(first)):
        with pytest.raises(aps.MismatchError, match=r"SGD.*Adam|Adam.*SGD"):
            aps.torch.attach(model := Net(), torch.optim.Adam(model.parameters()))
        with pytest.raises(aps.MismatchError, match=r"SGD.*Add|Add.*SGD"):
            aps.torch.attach(model := Net(), sgd(model), algorithm=aps.Downpour(2))


def test_an_actor_follows_whole_versions_until_the_job_stops():
    learner, actor = Net(), Net(1)
    optimizer = sgd(learner)
    with aps.LocalCluster(2) as cluster, aps.torch.attach(learner, address=cluster.address) as ps:
        reader = aps.torch.attach(actor, address=cluster.address, readonly=True)
        versions = reader.follow()
        for version in 0, 1, 2:
            assert next(versions) == version
            assert_same(actor, learner, 0)
            held = copy.deepcopy(actor)
            train(learner, optimizer, [version])
            ps.send_param()
            ps.wait()
            assert_same(actor, held, 0)
    with reader:
        assert list(versions) == []


def test_a_reader_follows_training_and_what_is_unfrozen(job):
    model, watcher = Net(), Net(1)
    with (
        aps.torch.attach(model, optimizer := sgd(model)),
        aps.torch.attach(watcher, readonly=True) as reader,
    ):
        for version in reader.follow():
            assert_same(watcher, model, 0)
            if version == 3:
                break
            model.frozen.requires_grad_(version > 0)
            train(model, optimizer, [version])


async def test_a_mismatch_names_its_tensor_in_a_field(job):
    with aps.torch.attach(nn.Linear(2, 3)), pytest.raises(aps.MismatchError) as caught:
        aps.torch.load(nn.Linear(2, 4))
    assert (caught.value.table, caught.value.tensor) == ("params", "weight")
