"""One table of rules, through every back end, against torch."""

import dataclasses
import inspect

import ml_dtypes
import numpy as np
import pytest
import torch

import aps
from aps import schedules
from tests.support.jobs import ones, zeros
from tests.support.plugin import cautious, lion, uncompilable

SETTINGS = {
    "SGD": [
        {},
        {"lr": 0.1, "momentum": 0.9},
        {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"lr": 0.1, "dampening": 0.3, "maximize": True},
        {"lr": 0.1, "momentum": 0.8, "nesterov": True},
    ],
    "Adam": [
        {},
        {"lr": 0.1, "betas": (0.8, 0.5), "amsgrad": True, "eps": 1e-3},
        {"lr": 0.1, "weight_decay": 0.1, "maximize": True},
        {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    "AdamW": [{}, {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True}],
    "Adamax": [{}, {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.1, "maximize": True}],
    "Adagrad": [
        {},
        {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5},
    ],
    "Adadelta": [{}, {"lr": 0.5, "rho": 0.5, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}],
    "RMSprop": [
        {},
        {"lr": 0.1, "alpha": 0.9, "momentum": 0.5, "weight_decay": 0.1},
        {"lr": 0.1, "centered": True, "maximize": True},
    ],
}


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
async def test_optimizers_agree_with_torch(serve, device, kind, dtype, tolerance):
    job, rng = await serve(2, device=device), np.random.default_rng(0)
    for number, setting in enumerate(SETTINGS[kind]):
        param = {name: rng.standard_normal(n).astype(dtype) for name, n in [("a", 301), ("b", 99)]}
        theirs = {name: torch.tensor(values, requires_grad=True) for name, values in param.items()}
        reference, grad = getattr(torch.optim, kind)(theirs.values(), **setting), {}
        ps = await job.join(param, grad, optimizer=getattr(aps, kind)(**setting), table=str(number))
        for step in range(20):
            for name, tensor in theirs.items():
                # "b" often has no gradient, and then neither decays nor counts the step.
                skipped = name == "b" and step % 3 == 0
                grad[name] = None if skipped else rng.standard_normal(len(tensor)).astype(dtype)
                tensor.grad = None if skipped else torch.tensor(grad[name])
            reference.step()
            await ps.step()
        for name, tensor in theirs.items():
            np.testing.assert_allclose(param[name], tensor.detach(), tolerance, tolerance)


@pytest.mark.parametrize("kind", SETTINGS)
def test_arguments_and_defaults_are_those_of_torch(kind):
    def described(function):
        tuning = ("params", "foreach", "fused", "capturable", "differentiable")
        arguments = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in arguments if each.name not in tuning]

    ours, theirs = described(getattr(aps, kind)), described(getattr(torch.optim, kind))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_half_precision_tables_keep_updates_too_small_for_their_dtype(serve, device, dtype):
    job = await serve(2, device=device)
    param = ones(70_000, dtype)
    ps = await job.join(param, ones(70_000, dtype), optimizer=aps.SGD(lr=2**-13))
    await ps.step()
    assert (param == 1).all()
    for _ in range(127):
        ps.send_grad()
    await ps.recv_param()
    assert (param == 1 - 2**-6).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
async def test_integers_are_added_and_assigned_exactly(serve, device, dtype):
    job, top = await serve(device=device), np.iinfo(dtype).max
    param = {"sum": np.full(3, top - 2, dtype), "latest": zeros(3, dtype)}
    grad = {"sum": ones(3, dtype), "latest": np.full(3, top - 1, dtype)}
    ps = await job.join(param, grad, optimizer={"sum": aps.Add(), "*": aps.Assign()})
    await ps.step()
    assert param["sum"].tolist() == param["latest"].tolist() == [top - 1] * 3
    with pytest.raises(aps.MismatchError, match=f"SGD can't train {np.dtype(dtype)}"):
        await job.join(zeros(3, dtype), optimizer=aps.SGD(), table="other")


async def test_a_users_rule(serve, device):
    job, rng = await serve(2, device=device, rules=[lion]), np.random.default_rng(0)
    param, grad, want, m = zeros(100), zeros(100), zeros(100), zeros(100)
    ps = await job.join(param, grad, optimizer=lion(lr=0.25))
    for _ in range(5):
        grad[:] = rng.standard_normal(100)
        want, m = lion.formula(want, grad, m, 0.25, 0.9, 0.99)
        await ps.step()
    np.testing.assert_array_equal(param, want)


async def test_the_server_fills_in_step_and_staleness(serve, device):
    job = await serve(device=device, rules=[cautious])
    param, grad = zeros(2), np.array([9, -0.25], np.float32)
    fast = await job.join(zeros(2), grad, optimizer=cautious())
    slow = await job.join(param, grad)
    await fast.step()
    await fast.step()
    await slow.step()
    assert (fast.staleness, slow.staleness) == (0, 2)
    np.testing.assert_allclose(param, np.array([-0.5, 0.25]) * (1 + 1 / 2 + 1 / 3 / 3), 1e-6)


async def test_a_rule_that_a_server_lacks_or_cannot_compile_changes_nothing(serve, device):
    job = await serve(device=device, rules=[uncompilable])
    with pytest.raises(aps.MismatchError, match=r"no rule 'lion'.*--plugin"):
        await job.join(zeros(2), optimizer=lion())
    with pytest.raises(aps.UsageError, match="uncompilable can't be compiled"):
        await job.join(zeros(2), optimizer=uncompilable())
    await job.join(ones(5), optimizer=aps.Add())
    assert (await job.read(ones(5)) == 1).all()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.Constant(2), [2, 2, 2, 2, 2]),
        (schedules.Linear(4, 1, floor=2), [4, 3, 2, 2, 2]),
        (schedules.Step(8, every=2, factor=0.5), [8, 8, 4, 4, 2]),
        (schedules.Cosine(5, steps=2, floor=1), [5, 3, 1, 1, 1]),
        (schedules.Warmup(4, steps=2), [2, 4, 4, 4, 4]),
        (schedules.Warmup(schedules.Linear(4, 1), steps=2), [2, 4, 4, 3, 2]),
    ],
)
async def test_schedules_follow_the_tables_version(serve, schedule, rates):
    job, param = await serve(2), zeros(4)
    workers = [await job.join(param, ones(4), optimizer=aps.SGD(lr=schedule)) for _ in range(2)]
    for n in range(5):
        await workers[n % 2].step()
        assert param.tolist() == [-sum(rates[: n + 1])] * 4


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: aps.SGD(lr=-1), "SGD's lr must be at least 0"),
        (lambda: aps.SGD(lr=float("nan")), "finite"),
        (lambda: aps.SGD(lr="1e-3"), "not the str '1e-3'"),
        (lambda: aps.SGD(momentum=True), "a number"),
        (lambda: aps.SGD(momentum=schedules.Constant(1)), "momentum must be a number"),
        (lambda: aps.SGD(nesterov=True), "needs a momentum"),
        (lambda: aps.Adam(betas=0.9), "a pair"),
        (lambda: aps.Adam(betas=(0.9, 1)), "beta2"),
        (lambda: aps.Adam(amsgrad=0.5), "True or False"),
        (lambda: schedules.Cosine(0.1, steps=0), "steps"),
        (lambda: schedules.Step(0.1, every=5, factor=2), "at most 1"),
        (lambda: aps.rule(lambda p, g: p), "def"),
        (lambda: aps.rule(state=["v"], lr=1, beta1=1, beta2=1)(lion.formula), "must begin with"),
        (lambda: aps.rule(state=["m"], lr=1, beta1=1)(lion.formula), "no default for beta2"),
        (lambda: aps.rule(lr=1, rate=1)(cautious.formula), "rate, which is no hyperparameter"),
    ],
)
def test_bad_settings_are_refused_where_they_are_given(make, complaint):
    with pytest.raises(aps.UsageError, match=complaint):
        make()


def test_rules_are_frozen_plain_data_whatever_they_were_given():
    rule = aps.Adam(lr=torch.tensor(0.5), betas=[np.float32(0.5), 0], amsgrad=np.True_)
    assert {rule} == {aps.Adam(0.5, (0.5, 0.0), amsgrad=True)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.lr = 1
