"""With one worker, whatever a training loop does gives the weights that it gives without aps."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn, optim

import aps
import aps.torch
from tests.support.models import Net, assert_same, batch, loss_of, sgd, train

ALGORITHMS = [aps.Downpour(), aps.Downpour(3), aps.Averaging(2)]


def five_steps(model, optimizer):
    train(model, optimizer, range(5))


@pytest.mark.parametrize(
    "kind", ["SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop"]
)
def test_each_optimizer_runs_on_the_servers(compare, kind):
    def make(model):
        return getattr(optim, kind)(model.parameters(), lr=0.01, weight_decay=0.1)

    _, optimizer = compare(five_steps, make)
    assert not any(state.get("step", 1) for state in optimizer.state.values() if state)


@pytest.mark.parametrize("consistency", [aps.Async(), aps.Bounded(1), aps.Sync()], ids=repr)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=repr)
def test_groups_a_scheduler_clipping_and_accumulation(compare, algorithm, consistency):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        rest = [p for p in model.parameters() if p.ndim <= 1]
        return optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0, "eps": 1e-3}])

    def loop(model, optimizer):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], total_steps=7)
        for step in range(7):
            for half in 0, 1:
                loss_of(model, 2 * step + half, branch=step % 3 == 1).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    if (algorithm, consistency) == (aps.Averaging(2), aps.Bounded(1)):
        with pytest.raises(aps.UsageError, match=r"Averaging can't run under Bounded.*Sync\(\)"):
            compare(loop, make, algorithm=algorithm, consistency=consistency)
    else:
        compare(loop, make, algorithm=algorithm, consistency=consistency)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_either_way_of_clearing_gradients(compare, set_to_none):
    def loop(model, optimizer):
        for step in range(4):
            optimizer.zero_grad(set_to_none)
            loss_of(model, step, branch=step == 1).backward()
            before = model.first.weight.grad.clone()
            optimizer.step()
            assert model.first.weight.grad.equal(before)

    compare(loop, lambda model: sgd(model, weight_decay=0.1))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS[:2], ids=repr)
def test_a_grad_scaler_that_overflows(compare, place, fused, algorithm):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler(place, init_scale=1024)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (1e38 if step in (0, 2) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 256

    compare(
        loop, lambda model: optim.Adam(model.parameters(), 0.01, fused=fused), algorithm=algorithm
    )


def test_autocast(compare, place):
    def loop(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast(place, torch.bfloat16):
                loss = loss_of(model, step)
            loss.backward()
            optimizer.step()

    compare(loop, tolerance=1e-3)


def test_unused_frozen_and_tied_weights(compare, job):
    model, _ = compare(five_steps, lambda model: optim.AdamW(model.parameters(), weight_decay=1))
    assert model.branch.weight.cpu().equal(Net().branch.weight)
    assert model.first.weight is model.second.weight
    shards = {table.shard.name: table.shard for table in job.servers[0].store.tables.values()}
    assert shards["params/frozen"].layout.names == ("frozen.weight", "frozen.bias")
    assert (shards["params/frozen"].state, shards["params/frozen"].versions) == ({}, [0])
    assert "second.weight" not in shards["params"].layout.names


@pytest.mark.long
def test_batch_norm_scores_the_same_in_a_fresh_process(job):
    model = Net()
    with aps.torch.attach(model, optimizer := sgd(model)):
        five_steps(model, optimizer)
    program = (
        "import aps.torch; from tests.support.models import *; model = Net(seed=9).eval();"
        "print(aps.torch.load(model), loss_of(model, 7).item(), model.norm.num_batches_tracked)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["5", str(loss_of(model.eval(), 7).item()), "tensor(5)"]


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=repr)
def test_unfreezing_and_new_groups(compare, algorithm):
    def loop(model, optimizer):
        train(model, optimizer, range(2))
        optimizer.add_param_group({"params": model.frozen.requires_grad_().parameters(), "lr": 0.2})
        train(model, optimizer, range(2))
        model.conv.requires_grad_(False)
        train(model, optimizer, range(3))

    def make(model):
        return optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.5)

    compare(loop, make, algorithm=algorithm, consistency=aps.Sync())


def test_a_momentum_that_begins_at_zero(compare):
    def loop(model, optimizer):
        for momentum in 0, 0.9:
            optimizer.param_groups[0]["momentum"] = momentum
            train(model, optimizer, range(3))

    compare(loop, lambda model: sgd(model, momentum=0))


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=repr)
def test_channels_last_before_or_after_attaching(compare, algorithm):
    def loop(model, optimizer):
        for memory_format in torch.channels_last, torch.contiguous_format, torch.channels_last:
            train(model.to(memory_format=memory_format), optimizer, range(2))
        assert not model.conv.weight.is_contiguous()

    compare(
        loop,
        make_model=lambda seed: Net(seed).to(memory_format=torch.channels_last),
        algorithm=algorithm,
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=repr)
def test_bfloat16_with_a_float32_part(compare, algorithm):
    def make(seed):
        (model := Net(seed).bfloat16()).norm.float()
        return model

    model, _ = compare(five_steps, make_model=make, tolerance=0.05, algorithm=algorithm)
    assert (model.first.bias.float().cpu() - Net().first.bias).abs().max() > 0.1


def test_sparse_gradients(compare):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Embedding(5, 2, sparse=True)

    def loop(model, optimizer):
        for ids in [0, 0, 3], [1]:
            optimizer.zero_grad()
            model(torch.tensor(ids, device=model.weight.device)).square().sum().backward()
            optimizer.step()

    compare(loop, lambda model: sgd(model, momentum=0), make)


def test_a_closure_and_the_users_own_hooks(compare):
    def loop(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        seen = []
        optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
        optimizer.register_step_post_hook(lambda *_: seen.append(model.scale.grad is not None))
        assert optimizer.step(closure) > optimizer.step(closure=closure)
        assert seen == ["before", True] * 2

    compare(loop)


def test_a_compiled_model_and_step(job, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # or the compiler leaves its thread
    # From Python 3.14, tqdm's own lock starts multiprocessing's resource tracker, which stays.
    monkeypatch.setattr("tqdm.tqdm._lock", threading.RLock(), raising=False)
    reference, model, loaded = Net(), Net(), Net(1)
    five_steps(reference, sgd(reference))
    compiled, optimizer = torch.compile(model, backend="aot_eager"), sgd(model)
    with aps.torch.attach(compiled, optimizer):
        step = torch.compile(optimizer.step, backend="aot_eager")
        for number in range(5):
            optimizer.zero_grad()
            loss_of(compiled, number).backward()
            step()
    assert aps.torch.load(loaded) == 5
    assert_same(loaded, reference)


def test_state_dicts_and_copies(job, tmp_path):
    model, optimizer = (model := Net()), sgd(model)
    with aps.torch.attach(model, optimizer) as ps:
        train(model, optimizer, range(2))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
        earlier = copy.deepcopy(model)
        train(model, optimizer, range(2))
        weights, state = torch.load(tmp_path / "saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        ps.send_param()
        ps.wait()
    aps.torch.load(loaded := Net(1))
    assert_same(loaded, earlier, 0)
    train(model, optimizer, [0])  # it is an ordinary optimizer again
    assert not model.scale.equal(earlier.scale)


def test_a_change_that_the_next_step_overwrites_is_reported(job, caplog):
    with aps.torch.attach(model := Net(), optimizer := sgd(model)):
        train(model, optimizer, range(2))
        assert not caplog.messages
        nn.init.zeros_(model.first.bias)
        train(model, optimizer, range(2))
    [message] = caplog.messages
    assert "'first.bias' was changed here" in message


def test_a_bad_batch_changes_nothing(job, caplog):
    reference, model = Net(), Net()
    five_steps(reference, sgd(reference))
    with aps.torch.attach(model, optimizer := sgd(model)):
        train(model, optimizer, range(2))
        model(batch(0) * torch.nan).sum().backward()
        with pytest.raises(aps.NonFiniteError, match="gradient of 'scale'") as caught:
            optimizer.step()
        assert (caught.value.table, caught.value.tensor) == ("params", "scale")
        train(model, optimizer, range(2, 5))
    assert_same(model, reference)
    assert "'norm.running_mean' holds NaN" in caplog.text


class Probe(torch.utils.data.Dataset):
    def __init__(self, ps):
        self.ps = ps

    def __len__(self):
        return 5

    def __getitem__(self, number):
        with pytest.raises(aps.UsageError, match="parent process"):
            self.ps.recv_param()
        return number


def test_a_data_loader_with_worker_processes(job):
    reference, model = Net(), Net()
    five_steps(reference, sgd(reference))
    with aps.torch.attach(model, optimizer := sgd(model)) as ps:
        forked = {"num_workers": 2, "multiprocessing_context": "fork"}
        train(model, optimizer, torch.utils.data.DataLoader(Probe(ps), None, **forked))
    assert_same(model, reference)


def test_overlap_is_one_step_stale_and_changes_weights_only_in_a_step(job, place):
    model, reference, stale = (Net().to(place) for _ in range(3))
    optimizer = sgd(reference)
    for number in range(5):
        stale.zero_grad()
        loss_of(stale, number).backward()
        for old, new in zip(stale.parameters(), reference.parameters(), strict=True):
            old.data.copy_(new)
            new.grad = old.grad
        optimizer.step()
    with aps.torch.attach(model, optimizer := sgd(model), overlap=True) as ps:
        for number in range(5):
            before = [param.clone() for param in model.parameters()]
            optimizer.zero_grad()
            loss = loss_of(model, number)
            ps.wait()  # the last step's weights have now arrived, between forward and backward
            assert ps.staleness == (number > 1)
            loss.backward()
            assert all(map(torch.equal, before, model.parameters()))
            optimizer.step()
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))


class Lion(optim.SGD):
    pass


def stepped(model):
    train(model, optimizer := sgd(model), [0])
    return optimizer


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda model: optim.NAdam(model.parameters()), "NAdam"),
        (lambda model: Lion(model.parameters()), "test_torch.Lion"),
        (stepped, "state that this SGD has"),
    ],
)
def test_an_optimizer_that_must_stay_local(compare, make, complaint):
    with pytest.raises(aps.UsageError, match=f"{complaint}.*Downpour.*EASGD.*Averaging"):
        aps.torch.attach(model := Net(), make(model))
    compare(five_steps, make, algorithm=aps.Downpour(2))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda m: aps.torch.attach(sgd(m), m), "must be a torch.nn.Module, not a SGD"),
        (lambda m: aps.torch.attach(m, aps.SGD()), "takes the model's torch.optim.Optimizer"),
        (lambda m: aps.torch.attach(m.first, sgd(m)), "that the attached model lacks"),
        (lambda m: aps.torch.attach(m, sgd(m), algorithm=aps.EASGD), r"use aps.Downpour\(\)"),
        (lambda m: aps.torch.attach(m, sgd(m), readonly=True), "a reader can't train"),
        (lambda m: aps.torch.attach(m, sgd(m), overlap=True, consistency=aps.Sync()), "Async"),
        (lambda m: aps.torch.attach(nn.LazyLinear(2)), "'weight' has no shape yet"),
        (lambda m: aps.torch.attach(m.to("meta")), "is on meta"),
        (lambda m: aps.torch.attach(nn.ReLU()), "no parameters"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(job, call, complaint):
    with pytest.raises(aps.UsageError, match=complaint):
        call(Net())
    assert not job.servers[0].store.tables


def test_an_optimizer_is_attached_once(job):
    with (
        aps.torch.attach(model := Net(), optimizer := sgd(model)),
        pytest.raises(aps.UsageError, match="attached already"),
    ):
        aps.torch.attach(model, optimizer)


def test_importing_aps_loads_no_framework():
    program = "import aps, sys; print({'torch', 'ray', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_with_overlap_a_barrier_catches_up_and_a_stale_model_is_not_sent(job):
    model, loaded = Net(), Net()
    with aps.torch.attach(model, optimizer := sgd(model), overlap=True) as ps:
        train(model, optimizer, range(2))
        with pytest.raises(aps.UsageError, match="would undo that step"):
            ps.send_param()
        ps.barrier()
        aps.torch.load(loaded)
        assert_same(model, loaded)


def test_an_earlier_hook_still_sees_the_gradients(job):
    optimizer, seen = sgd(model := nn.Linear(1, 1)), []
    optimizer.register_step_post_hook(lambda *_: seen.append(model.bias.grad.item()))
    with aps.torch.attach(model, optimizer):
        model(torch.ones(1)).backward()
        optimizer.step()
    assert seen == [1]


@pytest.mark.parametrize(("attached", "warning"), [(False, "never sent"), (True, "new optimizer")])
def test_training_that_stays_local_is_warned_of(job, caplog, attached, warning):
    model = Net()
    with aps.torch.attach(model, sgd(model) if attached else None):
        train(model, sgd(model), range(1))
    assert warning in caplog.text


@pytest.mark.parametrize("forwarded", [False, True])
def test_a_restarted_scheduler_is_warned_of(job, caplog, monkeypatch, forwarded):
    for restarts in "01":
        monkeypatch.setenv("APS_RESTARTS", restarts)
        optimizer = sgd(model := Net())
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        with aps.torch.attach(model, optimizer):
            optimizer.param_groups[0]["lr"] /= 1 + forwarded
            train(model, optimizer, range(1))
    assert caplog.text.count("has resumed at version 1") == (not forwarded)


def test_a_follower_of_a_published_model_sees_it_trained(job):
    model, follower = Net(), Net(1)
    aps.torch.attach(model).stop()
    with aps.torch.attach(follower, readonly=True) as reader:
        versions = reader.follow()
        assert next(versions) == 0
        with aps.torch.attach(model, optimizer := sgd(model)):
            train(model, optimizer, range(3))
        assert next(versions) == 3
    assert_same(model, follower)
