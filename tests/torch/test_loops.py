"""Whatever a loop does, the job gets what torch would give, or the user is told which tensor."""

import asyncio
import copy
import io
import threading

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import aps
import aps.torch
from tests.support.jobs import MOMENT, until_waiting
from tests.support.models import Net, assert_same, loss_of, sgd, train

LOCAL = aps.Downpour(2)
BOTH = pytest.mark.parametrize("algorithm", [aps.Downpour(), LOCAL], ids=repr)


def wide(seed=0):
    """Its matrices are larger than the sample that aps takes of them."""
    return Net(seed, width=24)


def adam(model):
    return optim.Adam(model.parameters(), 0.01)


def steps(model, optimizer, count=3):
    train(model, optimizer, range(count))


def averaged_weights_for_evaluation(model, optimizer):
    average = copy.deepcopy(model.state_dict())
    for number in range(3):
        train(model, optimizer, [number])
        own = copy.deepcopy(model.state_dict())
        model.load_state_dict(average)
        model.load_state_dict(own)


def sharpness_aware(model, optimizer):
    for number in range(3):
        optimizer.zero_grad()
        loss_of(model, number).backward()
        climbs = {p.data: 0.05 * p.grad for p in model.parameters() if p.grad is not None}
        for values, climb in climbs.items():
            values += climb
        optimizer.zero_grad()
        loss_of(model, number).backward()
        for values, climb in climbs.items():
            values -= climb
        optimizer.step()


def long_accumulation(model, optimizer):
    for _ in range(120):
        model.scale.square().backward()
    model.scale.grad /= 120
    optimizer.step()


def saving_and_copying(model, optimizer):
    steps(model, optimizer)
    torch.save([model, optimizer.state_dict(), optimizer.state], io.BytesIO())
    steps(twin := copy.deepcopy(model), sgd(twin))
    steps(model, optimizer)


def wider_for_evaluation(model, optimizer):
    for _ in range(2):
        steps(model, optimizer)
        model.double().float()


def buffers_that_are_assigned(model, optimizer):
    for number in range(3):
        model.mask = torch.arange(24) != number
        model.register_buffer("cache", torch.ones(number + 1), persistent=False)
        train(model, optimizer, [number])


def compiled_part(model, optimizer):
    model.branch = torch.compile(model.branch, backend="eager")
    steps(model, optimizer)
    model.branch = model.branch._orig_mod


@BOTH
@pytest.mark.parametrize(
    "loop",
    [
        averaged_weights_for_evaluation,
        sharpness_aware,
        long_accumulation,
        saving_and_copying,
        wider_for_evaluation,
        buffers_that_are_assigned,
        compiled_part,
    ],
)
def test_a_correct_loop_gets_torchs_weights_and_no_warning(compare, caplog, loop, algorithm):
    compare(loop, make_model=wide, algorithm=algorithm)
    assert not caplog.messages


def reparametrised(seed):
    model = wide(seed)
    parametrizations.spectral_norm(model.branch)
    parametrizations.weight_norm(model.conv)
    prune.l1_unstructured(model.frozen.requires_grad_(), "weight", 0.5)
    return model


@BOTH
def test_weights_that_were_reparametrised_before(compare, caplog, algorithm):
    def loop(model, optimizer):
        train(model, optimizer, range(4), branch=True)

    compare(loop, make_model=reparametrised, algorithm=algorithm)
    assert not caplog.messages


def through_data(model):
    model.first.weight.data.clamp_(-0.1, 0.1)


def one_element(model):
    with torch.no_grad():
        model.first.weight[3, 5] = 0


def other_memory(model):
    model.first.weight.data = model.first.weight.data / 2


def through_numpy(model):
    model.first.weight.detach().numpy()[:] *= 0.99


@pytest.mark.parametrize("edit", [through_data, one_element, other_memory, through_numpy])
@pytest.mark.parametrize("last", [False, True])
def test_an_edit_that_the_job_loses_is_named(job, caplog, edit, last):
    with aps.torch.attach(model := wide(), optimizer := sgd(model)):
        steps(model, optimizer)
        edit(model)
        steps(model, optimizer, 0 if last else 2)
    [message] = caplog.messages
    assert "'first.weight' was changed here" in message


@pytest.mark.parametrize("algorithm", [LOCAL, aps.Averaging(2)], ids=repr)
def test_a_local_algorithm_sends_a_clamp_after_every_step(compare, caplog, algorithm):
    def loop(model, optimizer):
        for number in range(4):
            train(model, optimizer, [number])
            through_data(model)

    compare(loop, make_model=wide, algorithm=algorithm)
    assert not caplog.messages


@pytest.mark.parametrize("algorithm", [aps.DiLoCo(2), LOCAL], ids=repr)
def test_old_weights_that_are_loaded_after_attach_are_named(job, caplog, algorithm):
    with aps.torch.attach(model := wide(), optimizer := sgd(model), algorithm=algorithm):
        steps(model, optimizer)
    with aps.torch.attach(model, optimizer, algorithm=algorithm):
        model.load_state_dict(wide().state_dict())
        steps(model, optimizer)
    assert "'scale' was changed here" in caplog.text


@BOTH
def test_a_half_that_another_optimizer_steps_is_named(job, caplog, algorithm):
    model = Net()
    ours, other = sgd(model.first), sgd(model.conv)
    with aps.torch.attach(model, ours, algorithm=algorithm):
        for number in range(2):
            train(model, other, [number])
            train(model, ours, [number])
        assert "'conv.weight' was changed here" in caplog.text


def test_updates_by_hand_are_named_though_nothing_calls_aps_again(job, caplog):
    with aps.torch.attach(model := nn.Linear(2, 1), sgd(model)):
        for _ in range(100):
            model(torch.ones(2)).backward()
            model.weight.data -= 0.01
        assert "'weight' was changed here" in caplog.text


def test_two_models_of_one_module_in_two_tables_get_no_warning(job, caplog):
    model = Net()
    first, second = sgd(model.first), sgd(model.conv)
    with aps.torch.attach(model, first, table="a"), aps.torch.attach(model, second, table="b"):
        for number in range(2):
            train(model, first, [number])
            train(model, second, [number])
    assert not caplog.messages


def resized(model):
    model.mask.resize_(1)


def replaced(model):
    model.scale = nn.Parameter(torch.tensor(2.0))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (nn.Module.double, r"'scale' was float32 \(\) at attach\(\), and is now float64"),
        (resized, r"'mask' was bool \(8,\) at attach\(\), and is now bool \(1,\)"),
        (replaced, "'scale' was replaced after attach"),
    ],
)
@BOTH
def test_a_change_that_cannot_be_followed_is_refused_by_name(job, change, complaint, algorithm):
    with aps.torch.attach(model := Net(), optimizer := sgd(model), algorithm=algorithm):
        steps(model, optimizer, 2)
        change(model)
        with pytest.raises(aps.ApsError, match=complaint) as caught:
            steps(model, optimizer)
    assert caught.value.tensor in complaint


def test_a_parameter_that_is_added_to_the_optimizer_is_refused_by_name(job):
    with aps.torch.attach(model := Net(), optimizer := sgd(model)):
        model.extra = nn.Linear(1, 1)
        optimizer.add_param_group({"params": model.extra.parameters()})
        with pytest.raises(aps.UsageError, match=r"'extra.weight' was added after attach"):
            steps(model, optimizer)


def test_a_reparametrised_weight_is_followed_under_its_first_name(job, caplog):
    reference, model = Net(), Net()
    optimizers = sgd(reference), sgd(model)
    with aps.torch.attach(model, optimizers[1]):
        for each, optimizer in zip((reference, model), optimizers, strict=True):
            nn.utils.parametrize.register_parametrization(each.conv, "weight", nn.Tanh())
            steps(each, optimizer)
    assert_same(model, reference)
    [message] = caplog.messages
    assert "'conv.weight' is now 'conv.parametrizations.weight.original'" in message


def test_a_layer_that_is_swapped_for_its_like_is_published(job, caplog):
    with aps.torch.attach(model := Net()) as ps:
        model.branch = nn.Linear(8, 8)
        ps.send_param()
        ps.wait()
    aps.torch.load(loaded := Net(1))
    assert_same(loaded, model, 0)
    assert not caplog.messages


@pytest.mark.parametrize("first", [None, torch.empty(0)], ids=["None", "empty"])
def test_a_buffer_that_takes_its_shape_later_is_named(job, caplog, first):
    (model := Net()).register_buffer("range", copy.deepcopy(first))
    with aps.torch.attach(model, optimizer := sgd(model)):
        steps(model, optimizer)
        assert not caplog.messages
        model.range = torch.ones(2) if first is None else model.range.resize_(2)
        steps(model, optimizer)
    [message] = caplog.messages
    assert "'range' is new" in message


def test_storage_can_be_resized_after_stop(job):
    with aps.torch.attach(model := Net(), optimizer := sgd(model)):
        steps(model, optimizer)
    assert all(tensor.untyped_storage().resizable() for tensor in model.state_dict().values())


class Spectral(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.filter = nn.Parameter(torch.randn(2, dtype=torch.cfloat))
        self.scale = nn.Parameter(torch.ones(3))
        self.register_buffer("phase", torch.randn(2, dtype=torch.cfloat))

    def forward(self, x):
        spectrum = torch.fft.rfft(x.to(self.scale)) * self.filter * self.phase
        return torch.fft.irfft(spectrum, 3) * self.scale


@pytest.mark.parametrize("options", [{}, {"algorithm": LOCAL}], ids=repr)
def test_complex_parameters(compare, options):
    compare(steps, adam, Spectral, **options)


def test_a_model_that_was_made_in_inference_mode(job):
    with torch.inference_mode():
        published, reader = Net(), Net(1)
    with aps.torch.attach(published) as ps:
        ps.send_param()
    aps.torch.load(reader)
    assert_same(reader, published, 0)


def halves(model):
    matrices = [model.first.weight, model.branch.weight]
    rest = [p for p in model.parameters() if not any(p is each for each in matrices)]
    return matrices, rest


def together(model, optimizers):
    for number in range(6):
        model.zero_grad()
        loss_of(model, number, branch=True).backward()
        for optimizer in optimizers:
            optimizer.step()


def in_turns(model, optimizers):
    """As a GAN's are stepped: the first more often, and each with the other's half frozen."""
    for number, turn in enumerate([0, 0, 1] * 2):
        for place, optimizer in enumerate(optimizers):
            for param in optimizer.param_groups[0]["params"]:
                param.requires_grad_(place == turn)
        train(model, optimizers[turn], [number], branch=True)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="torch has Muon from 2.9")
@pytest.mark.parametrize(
    "algorithm",
    [
        aps.Downpour(4),
        aps.Averaging(4),
        aps.EASGD(4, alpha=0),
        aps.DiLoCo(4, outer=aps.SGD(1.0)),
        aps.DiLoCo(4, outer=aps.SGD(1.0), fragments=2),
    ],
    ids=repr,
)
def test_muon_with_adamw(job, caplog, algorithm):
    def make(model):
        matrices, rest = halves(model)
        return [optim.Muon(matrices, 0.02), optim.AdamW(rest, 0.01)]

    together(reference := Net(), make(reference))
    with aps.torch.attach(model := Net(), optimizers := make(model), algorithm=algorithm) as ps:
        together(model, optimizers)
        assert ps.steps_done == 6
    assert_same(model, reference, 2e-3)  # Muon works in bfloat16
    assert not caplog.messages


@pytest.mark.parametrize("loop", [together, in_turns])
@pytest.mark.parametrize(
    "options", [{}, {"consistency": aps.Sync()}, {"algorithm": LOCAL}], ids=repr
)
def test_several_optimizers(compare, caplog, loop, options):
    def make(model):
        matrices, rest = halves(model)
        return [optim.SGD(matrices, 0.1, momentum=0.9), optim.Adam(rest, 0.01)]

    compare(loop, make, **options)
    assert not caplog.messages


@BOTH
def test_optimizers_that_step_in_backward(compare, caplog, algorithm):
    def make(model):
        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        trained = [param for param in model.parameters() if param.requires_grad]
        optimizers = {param: optim.Adam([param], 0.01) for param in trained}
        for param in trained:
            param.register_post_accumulate_grad_hook(step)
        return list(optimizers.values())

    def loop(model, optimizers):
        for number in range(4):
            loss_of(model, number, branch=True).backward()

    compare(loop, make, algorithm=algorithm)
    assert not caplog.messages


def test_a_model_is_not_attached_twice_to_a_table_with_rounds(job):
    model = Net()
    with (
        aps.torch.attach(model, sgd(model.first), consistency=aps.Sync()),
        pytest.raises(aps.UsageError, match=r"list of its optimizers.*table="),
    ):
        aps.torch.attach(model, sgd(model.conv))


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("names", ["aa", "ab"])
def test_two_models_in_one_table_are_warned_of(job, caplog, at_once, names):
    clients = []
    for seed, name in enumerate(names):
        clients.append(aps.torch.attach(model := Net(seed), optimizer := sgd(model), name=name))
        steps(model, optimizer)
        if not at_once:
            clients.pop().stop()
    for client in clients:
        client.stop()
    assert ["table=" in message for message in caplog.messages] == [True] * (names == "aa")


def cleared(optimizer):
    optimizer.state.clear()


def renewed(optimizer):
    optimizer.state = type(optimizer.state)(dict)


@pytest.mark.parametrize("drop", [cleared, renewed])
def test_dropping_the_optimizers_state_resets_the_servers(compare, caplog, drop):
    def loop(model, optimizer):
        steps(model, optimizer)
        drop(optimizer)
        steps(model, optimizer)

    compare(loop, adam, consistency=aps.Sync())
    [message] = caplog.messages
    assert "is reset, for every worker" in message


@pytest.mark.parametrize("edit", [lambda state: state.pop(0, None), lambda state: state.values()])
def test_dropping_part_of_the_state_is_warned_of(job, caplog, edit):
    with aps.torch.attach(model := Net(), optimizer := adam(model)):
        steps(model, optimizer)
        edit(optimizer.state)
        steps(model, optimizer)
    [message] = caplog.messages
    assert "reset_optimizer()" in message


@pytest.mark.parametrize("reset", [False, True])
def test_a_new_optimizer_for_the_same_model(job, caplog, reset):
    reference, model = Net(), Net()
    kept = adam(reference)
    for again in False, True:
        steps(reference, adam(reference) if reset else kept)
        with aps.torch.attach(model, optimizer := adam(model)) as ps:
            if again and reset:
                ps.reset_optimizer()
            steps(model, optimizer)
    assert_same(model, reference)
    assert ("reset_optimizer()" in caplog.text) == (not reset)


def test_a_second_stage_is_told_what_it_inherits(job, caplog):
    with aps.torch.attach(model := Net(), optimizer := sgd(model)):
        steps(model, optimizer)
    model.load_state_dict(Net().state_dict())
    scheduler = optim.lr_scheduler.LinearLR(optimizer := sgd(model))
    aps.torch.attach(model, optimizer, scheduler=scheduler).stop()
    weights, schedule = caplog.messages
    assert "'scale' has changed here since stop()" in weights
    assert "scheduler is moved to the job's step, 3" in schedule


def test_reset_optimizer_reaches_the_rows_of_an_embedding(job):
    model, ids = aps.torch.Embedding(4, 1, std=0), torch.tensor([1])
    with aps.torch.attach(model, optimizer := optim.Adagrad(model.parameters(), 1)) as ps:
        for _ in range(2):
            optimizer.zero_grad()
            model(ids).sum().backward()
            optimizer.step()
            ps.reset_optimizer()
        assert model(ids).item() == pytest.approx(-2)


async def test_the_others_wait_for_rank_0_to_make_the_table(job, monkeypatch):
    monkeypatch.setenv("APS_RANK", "1")
    models, options = [Net(0), Net(1)], {"workers": 2, "consistency": aps.Sync()}
    early = asyncio.ensure_future(
        asyncio.to_thread(aps.torch.attach, models[1], sgd(models[1]), name="early", **options)
    )
    await until_waiting(job.address, "early", "to initialise")
    monkeypatch.setenv("APS_RANK", "0")
    with aps.torch.attach(models[0], sgd(models[0]), **options), await early:
        assert_same(models[1], Net(0), 0)


def test_a_rank_0_that_is_later_still_is_told(job, monkeypatch, caplog):
    for rank in 1, 0:
        monkeypatch.setenv("APS_RANK", str(rank))
        aps.torch.attach(model := Net(rank), sgd(model), workers=2, timeout=MOMENT).stop()
    assert [m[:19] for m in caplog.messages] == ["rank 0 has not made", "rank 0 came so late"]


def in_threads(*works):
    threads = [threading.Thread(target=work) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize(
    "options",
    [{"consistency": aps.Sync()}, {}, {"algorithm": LOCAL}, {"algorithm": aps.Averaging(2)}],
    ids=repr,
)
def test_a_worker_that_runs_out_first_has_the_jobs_weights_after_a_barrier(job, caplog, options):
    def worker(count):
        ps = aps.torch.attach(model := Net(), optimizer := sgd(model), workers=2, **options)
        models.append(model)

        def work():
            with ps:
                steps(model, optimizer, count)
                ps.barrier()

        return work

    models = []
    in_threads(worker(2), worker(6))
    aps.torch.load(final := Net(1))
    for model in models:
        torch.testing.assert_close(list(model.parameters()), list(final.parameters()))
    assert not caplog.messages


def test_averaging_takes_the_mean_of_batch_norms_statistics(job):
    def worker(centre, count):
        model = nn.BatchNorm1d(1, momentum=1)
        ps = aps.torch.attach(model, optimizer := sgd(model), workers=2, algorithm=aps.Averaging(4))

        def work():
            with ps:
                for _ in range(count):
                    model(torch.tensor([[centre - 1.0], [centre + 1.0]])).sum().backward()
                    optimizer.step()

        return work

    in_threads(worker(-4, 3), worker(4, 1))
    aps.torch.load(final := nn.BatchNorm1d(1))
    assert (final.running_mean.item(), final.num_batches_tracked.item()) == (-2, 3)
