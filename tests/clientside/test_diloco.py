"""DiLoCo in NumPy loops and under `attach`, and its outer rule."""

import asyncio
import shutil

import numpy as np
import pytest
import torch

import aps
import aps.torch
from tests.support.jobs import BLOCK, ones, zeros
from tests.support.models import Net, assert_same, train

PLAIN = aps.SGD(lr=1)


@pytest.mark.parametrize("c", [0, 0.2])
async def test_delayed_nesterov_is_its_formula(serve, device, c):
    job, rng = await serve(device=device), np.random.default_rng(0)
    rule = aps.DelayedNesterov(0.5, 0.9, c=c)
    ps = await job.join(param := ones(5), grad := zeros(5), optimizer=rule, workers=3)
    theta, m, total = np.ones(5), 0, 0
    for push in range(1, 8):
        grad[:] = g = rng.standard_normal(5)
        await ps.step()
        total = total + g
        if push % 3:
            theta -= 0.5 * (c * 0.9 * m + g / 3)
        else:
            m, total = 0.9 * m + total / 3, 0
            theta -= 0.5 * ((1 - 3 * c + c) * 0.9 * m + g / 3)
        np.testing.assert_allclose(param, theta, atol=1e-5)


async def test_in_rounds_the_outer_rule_is_nesterov_on_the_mean(serve):
    workers = await (await serve(2)).crew(2, 5, consistency=aps.Sync())
    outer = torch.optim.SGD([theta := torch.zeros(5)], 0.7, 0.9, nesterov=True)

    async def work(ps):
        stepper = aps.Stepper(ps, aps.DiLoCo(2))
        for step in range(6):
            ps.param -= ps.grad
            assert await stepper.step() == step % 2

    await asyncio.gather(*map(work, workers))
    for _ in range(3):
        theta.grad = torch.full((5,), 3.0)
        outer.step()
    assert (workers[0].param == workers[1].param).all()
    np.testing.assert_allclose(workers[0].param, theta, rtol=1e-6)


async def test_otherwise_it_is_delayed_nesterov_for_that_many_workers(serve):
    first, second = await (await serve()).crew(2, 5)
    for ps in first, second:
        stepper = aps.Stepper(ps, aps.DiLoCo(1))
        ps.param -= 1
        await stepper.step()
    assert (first.param[0], second.param[0]) == pytest.approx((-0.35, -0.7 - 0.7 * 0.9))


@pytest.mark.parametrize("mode", [aps.Async(), aps.Sync(), aps.Bounded(1)], ids=repr)
@pytest.mark.parametrize("fragments", [1, 3])
async def test_one_worker_at_lr_1_equals_local_training_also_after_a_rejoin(serve, mode, fragments):
    job, target = await serve(2), np.random.default_rng(0).standard_normal(5 * BLOCK, np.float32)
    local = zeros(target.size)
    for life in range(2):
        async with job.client(param := zeros(target.size) + life, consistency=mode) as ps:
            stepper = aps.Stepper(ps, aps.DiLoCo(6, outer=PLAIN, fragments=fragments))
            for step in range(16):
                for weights in param, local:
                    weights += 0.05 * (target - weights)
                await stepper.step()
                np.testing.assert_allclose(param, local, atol=1e-5)
                if step == 8:
                    await ps.wait()
                    await job.evict(ps)
            await stepper.finish()
    np.testing.assert_allclose(await job.read(param), local, atol=1e-5)


@pytest.mark.usefixtures("transport")
async def test_fragments_take_turns_and_steps_go_on_meanwhile(serve, proxy):
    link = await proxy((job := await serve()).address)
    ps = await job.join(param := zeros(4 * BLOCK), address=link.address)
    stepper = aps.Stepper(ps, aps.DiLoCo(8, outer=aps.SGD(lr=0.5), fragments=2))
    link.stall("down", after=0)
    for step in range(1, 8):
        param += 1
        assert await stepper.step() == (step == 4)
    await link.stalled.wait()
    assert (param == 7).all()
    link.flow()
    await ps.wait()
    assert (await job.read(param))[::BLOCK].tolist() == [2, 0, 2, 0]
    param += 1
    await stepper.step()
    assert param[::BLOCK].tolist() == [6, 8, 6, 8]
    await stepper.finish()
    assert param[::BLOCK].tolist() == [4, 4, 4, 4]  # half of each of the 8 steps


async def test_a_joiner_sends_the_fragment_that_the_others_send(serve):
    job, algorithm = await serve(2), aps.DiLoCo(2, outer=PLAIN, fragments=2)
    old = await job.join(mine := zeros(4 * BLOCK), consistency=aps.Sync())
    first = aps.Stepper(old, algorithm)
    await first.step()
    await old.wait()
    second = aps.Stepper(new := await job.join(theirs := zeros(4 * BLOCK)), algorithm)
    mine += 2
    theirs += 4
    await asyncio.gather(first.step(), second.step())
    await asyncio.gather(old.wait(), new.wait())
    assert (await job.read(mine))[::BLOCK].tolist() == [0, 3, 0, 3]


async def test_each_fragment_keeps_its_step_count_on_another_server_count(serve, tmp_path):
    algorithm = aps.DiLoCo(2, outer=aps.DelayedNesterov(workers=2), fragments=2)
    job = await serve(checkpoint_dir=tmp_path / "saved")
    ps = await job.join(param := zeros(4 * BLOCK), ones(4 * BLOCK))
    stepper = aps.Stepper(ps, algorithm)
    param -= 1
    await stepper.step()
    await ps.wait()
    await ps.checkpoint()
    other = await serve(3, checkpoint_dir=shutil.copytree(tmp_path / "saved", tmp_path / "copy"))
    for each in ps, await other.join(zeros(4 * BLOCK), ones(4 * BLOCK)):
        await each.step()
    results = [await each.read(param) for each in (job, other)]
    assert results[0][0] != results[0][BLOCK]
    assert (results[0] == results[1]).all()


@pytest.mark.parametrize("fragments", [1, 2])
async def test_a_worker_that_diverges_begins_again_from_the_table(serve, fragments):
    ps = await (job := await serve()).join(param := ones(2 * BLOCK), compression="bf16")
    stepper = aps.Stepper(ps, aps.DiLoCo(2, outer=PLAIN, fragments=fragments))
    param[:] = np.nan
    with pytest.raises(aps.NonFiniteError):
        for _ in range(2):
            await stepper.step()
    assert (param == 1).all()
    param += 1
    await stepper.step()
    await stepper.finish()
    assert (await job.read(param) == 2).all()


@pytest.mark.parametrize("fragments", [1, 2])
async def test_attached_it_equals_local_training_also_after_a_rejoin(serve, fragments):
    job, algorithm = await serve(2), aps.DiLoCo(4, outer=PLAIN, fragments=fragments)
    reference, model = Net(0), Net(0)
    train(reference, torch.optim.Rprop(reference.parameters()), range(17))
    optimizer = torch.optim.Rprop(model.parameters())
    for steps in range(10), range(10, 17):
        with aps.torch.attach(model, optimizer, algorithm=algorithm, address=job.address):
            train(model, optimizer, steps)
        model.load_state_dict(Net(1).state_dict())
    aps.torch.load(model, address=job.address)
    assert_same(model, reference, 1e-5)


@pytest.mark.parametrize("lr", [0.001, 1])
async def test_a_table_that_has_other_hyperparameters_is_warned_of(serve, caplog, lr):
    await (job := await serve()).join(zeros(3), optimizer=aps.SGD(lr=lr))
    await aps.Stepper(await job.join(zeros(3)), aps.DiLoCo(1, outer=PLAIN)).step()
    assert ("lr=0.001, not 1" in caplog.text, bool(caplog.text)) == (lr != 1, lr != 1)


async def test_settings_that_cannot_work(serve):
    ps = await (await serve()).join(zeros(3), optimizer=aps.SGD(lr=0.1))
    for words, make in {
        "fewer fragments": lambda: aps.DiLoCo(2, fragments=3),
        "aps's rules": lambda: aps.DiLoCo(2, outer="nesterov"),
        "backward": lambda: aps.DiLoCo(2, outer=aps.Add()),
        "whole number": lambda: aps.DelayedNesterov(workers=1.5),
        "1 / workers": lambda: aps.DelayedNesterov(workers=4, c=0.5),
        "only one": lambda: aps.Stepper(ps, aps.DiLoCo(2, outer=PLAIN)),
    }.items():
        with pytest.raises(aps.UsageError, match=words):
            make()
