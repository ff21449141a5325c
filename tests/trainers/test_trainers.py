"""A trainer with the callback ends where it would alone, even if it is killed on the way."""

import shutil
import signal
import subprocess

import pytest
import torch

import aps
from aps.base.processes import python
from aps.serverside.checkpoint.folder import Folder
from aps.torch.trainers import Run

pytestmark = pytest.mark.long


@pytest.mark.parametrize("kind", ["transformers", "lightning"])
def test_a_killed_run_takes_40_updates_on_the_same_schedule(kind, tmp_path, monkeypatch):
    def run(folder, *arguments, status=0):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        command = python("tests.trainers.programs", kind, folder, *arguments)
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert "attach()" not in result.stderr
        return not status and torch.load(folder / "result.pt")

    def in_job(*arguments, **outcome):
        with aps.LocalCluster(checkpoint_dir=tmp_path / "job") as cluster:
            monkeypatch.setenv("APS_ADDRESS", cluster.address)
            return run("worker", *arguments, **outcome)

    reference = run("alone", "alone")
    in_job("17", status=-signal.SIGKILL)  # 7 steps past the trainer's checkpoint
    torch.testing.assert_close(in_job(), reference)
    shutil.rmtree(tmp_path / "worker")  # a trainer with no checkpoint has nothing left to do
    torch.testing.assert_close(in_job(), reference)
    assert (reference[0], Folder(tmp_path / "job").newest(whole=True).tables[0].version) == (40, 40)


@pytest.mark.parametrize("kind", ["LambdaLR", "LinearLR"])
def test_a_trainer_that_is_ahead_of_its_job_keeps_its_schedule(kind, caplog):
    def rates(steps, first=0):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 1)
        arguments = {"LambdaLR": [lambda step: 1 - step / 8], "LinearLR": [1, 0, 8]}[kind]
        scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, *arguments)
        for _ in range(first):
            optimizer.step(), scheduler.step()
        run = Run(model, [optimizer], [scheduler], (first, 8), options)
        while run.step < steps:
            run.before_step()
            yield round(8 * optimizer.param_groups[0]["lr"])
            optimizer.step(), scheduler.step(), run.after_step()
        run.finish() if first else run.abandon(KeyboardInterrupt())

    with aps.LocalCluster() as cluster:
        options = {"address": cluster.address, "algorithm": aps.DiLoCo(4)}
        assert list(rates(6)) == [8, 7, 6, 5, 4, 3]
        assert list(rates(7, first=6)) == ([4, 3, 2] if kind == "LambdaLR" else [2, 2, 2])
    assert "has ended at step 7 of 8" in caplog.text
