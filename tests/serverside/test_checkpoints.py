"""Saving and restoring a job. `test_checkpoint_faults.py` has what goes wrong."""

import asyncio
import contextlib
import shutil
import signal
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import aps
import aps.torch
from aps.base.processes import python
from aps.serverside.checkpoint import shardfile
from aps.serverside.checkpoint.export import export
from tests.support.children import answer, server_process, worker_process
from tests.support.jobs import BLOCK, Job, eventually, free_port, ones, zeros

SHAPES = {"big": (2 * BLOCK + 5,), "rare": (3, 7), "bias": (11,)}
ADD = {"optimizer": aps.Add()}


def saved(folder):
    return sorted(int(path.parent.name[-6:]) for path in folder.glob("*/manifest.json"))


async def train(job, steps, dtype=np.float32, mode=None):
    """Steps of Adam in which one tensor often has no gradient, and one is configured."""
    param = {name: ones(shape, dtype) for name, shape in SHAPES.items()}
    rules = {"bias": aps.SGD(lr=0.1, momentum=0.9), "*": aps.Adam(lr=aps.schedules.Cosine(0.1, 12))}
    async with job.client(param, optimizer=rules, consistency=mode) as ps:
        for step in steps:
            assert ps.version == step
            rng = np.random.default_rng(step)
            grad = {
                name: rng.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()
            }
            ps.reset(param, grad | ({"rare": None} if step % 3 else {}))
            await ps.step()
            if step == 2:
                await ps.configure("bias", lr=0.5)
        await ps.checkpoint()
    return param


@pytest.mark.parametrize(
    ("before", "after", "dtype", "mode"),
    [
        (2, 3, np.float32, None),
        (3, 1, ml_dtypes.bfloat16, aps.Sync()),
        (1, 2, np.float64, aps.Bounded(1)),
    ],
)
async def test_five_steps_and_five_more_on_other_servers_equal_ten(
    serve, tmp_path, before, after, dtype, mode
):
    expected = await train(await serve(checkpoint_dir=tmp_path / "whole"), range(10), dtype, mode)
    async with Job(before, checkpoint_dir=tmp_path / "parts") as job:
        await train(job, range(5), dtype, mode)
    found = await train(await serve(after, checkpoint_dir=tmp_path / "parts"), range(5, 10), dtype)
    assert all((found[name] == expected[name]).all() for name in SHAPES)


async def test_a_checkpoint_moves_between_devices(serve, tmp_path, device):
    expected = await train(await serve(checkpoint_dir=tmp_path / "whole"), range(9))
    for first, where in enumerate(["cpu", device, "cpu"]):
        async with Job(2, device=where, checkpoint_dir=tmp_path / "parts") as job:
            found = await train(job, range(3 * first, 3 * first + 3))
    assert all(np.allclose(found[name], expected[name], atol=1e-5) for name in SHAPES)


async def test_format_1_opens(serve, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "checkpoints/format-1", tmp_path / "job")
    job = await serve(3, checkpoint_dir=tmp_path / "job")
    ps = await job.join(param := {"w": zeros(5), "b": zeros(2)}, {"w": ones(5), "b": ones(2)})
    await ps.step()  # the third, of SGD(lr=Constant(1), momentum=0.5), and of Add
    assert (ps.version, param["w"].tolist(), param["b"].tolist()) == (3, [-4.25] * 5, [3, 3])
    assert await (await ps.controller(aps.Plan(3, 2))).epoch() == (1, 1)
    store = await job.store()
    await store.pushpull(7, count := np.ones(1, np.int64))
    assert count == 43


async def test_a_stores_keys_and_optimizer_are_kept(serve, tmp_path):
    async with Job(3, checkpoint_dir=tmp_path) as job:
        store = await job.store()
        await store.set_optimizer(aps.SGD(lr=1, momentum=1))
        await store.init(list(range(5)), [zeros(key + 1) for key in range(5)])
        store.push(4, ones(5))
        checkpoint = store.checkpoint()
        store.push(4, 100 * ones(5))  # queued behind it, so not in it
        assert await checkpoint == 1
    store = await (await serve(2, checkpoint_dir=tmp_path)).store()
    await store.init("new", zeros(1))
    await store.pushpull([4, "new"], values := [ones(5), ones(1)])
    assert [each[0] for each in values] == [-3, -1]


async def test_the_controller_hands_out_what_was_unfinished(serve, tmp_path):
    async def take(controller, count):
        batches = []
        while len(batches) < count and (order := await controller.next()):
            batches += [(order.epoch, *order.batches)] if isinstance(order, aps.Train) else []
        return batches

    plan = aps.Plan(2, 3)
    async with Job(1, checkpoint_dir=tmp_path) as job:
        slow, quick = await job.crew(2, 4)
        assert await take(await slow.controller(plan), 1) == [(0, 0)]
        assert await take(await quick.controller(plan), 3) == [(0, 1), (0, 2), (1, 0)]
        await quick.checkpoint()
    ps = await (await serve(checkpoint_dir=tmp_path)).join(zeros(4))
    assert await take(await ps.controller(plan), 9) == [(0, 0), (1, 0), (1, 1), (1, 2)]


@pytest.mark.parametrize("mode", [aps.Async(), aps.Bounded(1), aps.Sync("sum")], ids=repr)
async def test_checkpoints_during_training_are_cuts_and_the_last_three_stay(serve, tmp_path, mode):
    job = await serve(2, checkpoint_dir=tmp_path)
    workers, stop = await job.crew(2, 5 * BLOCK, consistency=mode, **ADD), asyncio.Event()

    async def work(ps):
        while not stop.is_set():
            await ps.step()
        await ps.stop()

    working = asyncio.gather(*map(work, workers))
    reader, levels = await job.join(zeros(5 * BLOCK), readonly=True), set()
    while len(levels) < 5:
        last = await reader.checkpoint()
        export(tmp_path, tmp_path / "out", None)
        [level] = np.unique(safetensors.numpy.load_file(tmp_path / "out")["params"])
        assert level % 3 == 0 or mode != aps.Sync("sum")
        levels.add(level)
    stop.set()
    await working
    assert saved(tmp_path) == [last - 2, last - 1, last]


async def test_training_goes_on_while_a_checkpoint_is_written(serve, tmp_path, monkeypatch, device):
    loop, writing, write = asyncio.get_running_loop(), asyncio.Event(), shardfile.FileWriter.write
    stepped = loop.create_future()

    async def pause():
        writing.set()
        await stepped

    def slowly(writer, chunks):
        asyncio.run_coroutine_threadsafe(pause(), loop).result()
        write(writer, chunks)

    rule = {"optimizer": aps.SGD(lr=1, momentum=1)}
    async with Job(1, checkpoint_dir=tmp_path, device=device) as job:
        [ps] = await job.crew(1, 12 * BLOCK, **rule)
        await ps.step()
        monkeypatch.setattr(shardfile.FileWriter, "write", slowly)
        checkpoint = (await job.join(zeros(12 * BLOCK), readonly=True)).checkpoint()
        await writing.wait()
        await ps.step()
        stepped.set_result(None)
        await checkpoint
    [ps] = await (await serve(checkpoint_dir=tmp_path)).crew(1, 12 * BLOCK)
    await ps.step()
    assert (ps.param == -3).all()


async def test_the_timer_saves_and_the_dashboard_says_so(family, tmp_path):
    options = f"--checkpoint-dir={tmp_path}", "--checkpoint-every=0.2"
    _, address = await server_process(family, *options)
    async with aps.Client(zeros(4), address=address):
        await eventually(lambda: len(saved(tmp_path)) > 1)
    assert "s old" in subprocess.check_output(python("aps", "status", address), text=True)


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGTERM to one", "aps stop", "--exit-when-done"])
@pytest.mark.long
async def test_every_orderly_exit_saves_all_that_was_acknowledged(family, tmp_path, ending):
    folders = [f"--checkpoint-dir={tmp_path}/{name}" for name in "ab"]  # each on its own disk
    flags = [ending] * ending.startswith("--")
    servers, address = zip(*[await server_process(family, f, *flags) for f in folders], strict=True)
    param, steps = zeros(3 * BLOCK), 0
    with contextlib.suppress(aps.UnavailableError):
        async with aps.Client(param, ones(param.size), address=address, **ADD) as ps:
            while steps < 5 or not flags:
                await ps.step()
                if (steps := steps + 1) == 5 and ending == "aps stop":
                    family.spawn(python("aps", "stop", *address))
                elif steps == 5 and not flags:
                    for server in servers[ending != "SIGTERM" :]:
                        server.send_signal(signal.SIGTERM)
    assert servers[1].wait() == 0
    servers[0].send_signal(signal.SIGTERM)
    assert servers[0].wait() == 0
    address = [(await server_process(family, folder))[1] for folder in folders]
    async with aps.Client(param, address=address):
        assert set(np.unique(param)) in ({steps}, {steps + 1})  # the last may lack only its pull


async def test_a_worker_that_is_stuck_mid_write_costs_no_last_checkpoint(family, proxy, tmp_path):
    server, address = await server_process(family, f"--checkpoint-dir={tmp_path}")
    link = await proxy(address)
    worker = await worker_process(family, link.address, 4 * BLOCK)
    link.stall("up", after=6 * BLOCK)
    await answer(worker, "send_param()")
    await link.stalled.wait()
    server.terminate()
    assert (await asyncio.to_thread(server.wait), saved(tmp_path)) == (0, [1])


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_server_that_restarts_takes_the_job_back_and_says_so(
    family, tmp_path, caplog, victim
):
    options = [[f"--port={free_port()}", f"--checkpoint-dir={tmp_path}"] for _ in range(2)]
    servers, address = zip(*[await server_process(family, *each) for each in options], strict=True)
    param = zeros(4)
    async with aps.Client(param, ones(4), address=address, **ADD) as ps:
        await ps.step()
        await ps.checkpoint()
        await ps.step()
        servers[victim].kill()
        servers[victim].wait()
        pending = ps.send_grad()
        await server_process(family, *options[victim])
        with pytest.raises(aps.UnavailableError, match="since the job's last checkpoint are lost"):
            await pending
        await ps.step()
        assert (param.tolist(), ps.version) == ([2] * 4, 2)
    assert "restored from checkpoint 1: a server had restarted" in caplog.text


def test_an_export_loads_with_load_state_dict(tmp_path):
    def make():
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 3),
            torch.nn.BatchNorm1d(3),
            torch.nn.Linear(3, 3),
            torch.nn.Linear(3, 3),
        )
        model[2].weight = model[0].weight
        model[3].to(torch.bfloat16).bias.requires_grad_(False)
        model.register_buffer("mask", torch.rand(2) > 0.5)
        return model

    model, fresh = make(), make()
    with aps.LocalCluster(2, checkpoint_dir=tmp_path / "my run") as cluster:
        optimizer = torch.optim.Adam(model.parameters())
        with aps.torch.attach(model, optimizer, address=cluster.address):
            model[3](model[:3](torch.randn(4, 3)).bfloat16()).sum().backward()
            optimizer.step()
        assert (
            subprocess.check_output(python("aps", "checkpoint", cluster.address))
            == b"saved checkpoint 1\n"
        )
    said = subprocess.check_output(
        python("aps", "export", tmp_path / "my run", tmp_path / "m.safetensors")
    )
    assert b"checkpoint 2" in said
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "m.safetensors"))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


async def test_an_export_of_two_models_asks_which(serve, tmp_path):
    job = await serve(checkpoint_dir=tmp_path)
    await job.join({"w": zeros(2)}, table="actor")
    await (await job.join({"w": ones(2)}, table="critic")).checkpoint()
    with pytest.raises(aps.UsageError, match="pick one with --table"):
        export(tmp_path, tmp_path / "out", None)
    assert export(tmp_path / "checkpoint-000001", tmp_path / "out", "critic") == (1, 1)
    assert safetensors.numpy.load_file(tmp_path / "out")["w"].tolist() == [1, 1]
