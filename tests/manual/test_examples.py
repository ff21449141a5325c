"""Each command in an example's docstring trains about as well as one process does."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.tools import require

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"^(?:aps run|python) .*", re.MULTILINE)
COMMANDS = [
    command
    for example in sorted(ROOT.glob("examples/*.py"))
    for command in COMMAND.findall(re.sub(r"\\\n *", "", example.read_text()))
]


def environment():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "OPENBLAS_NUM_THREADS": "1"}


def output(command):
    return subprocess.check_output(command.split(), cwd=ROOT, env=environment(), text=True)


def documented(example, number=0):
    text = re.sub(r"\\\n *", "", (ROOT / "examples/pytorch" / example).read_text())
    return COMMAND.findall(text)[number]


@functools.cache
def accuracy(command):
    [found] = re.findall(r"final accuracy (\S+)", output(command))
    return float(found)


def test_every_example_has_a_command():
    for example in ROOT.glob("examples/*.py"):
        assert example.name in " ".join([*COMMANDS, "digits.py"])


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.partition("/")[2])
def test_an_example(command, request):
    if "etcd://" in command:
        command = command.replace("127.0.0.1:2379", request.getfixturevalue("etcd").endpoints)
    assert accuracy(command) >= accuracy("python examples/digits.py") - 0.02 > 0.94


def test_the_averaging_example_resumes_after_a_crash(tmp_path, family):
    script = "-- python examples/playdoh_averaging.py --save"
    command = f"aps run --no-dashboard --workers 2 --checkpoint-dir {tmp_path} {script}"
    run = family.spawn(command.split(), cwd=ROOT, env=environment(), stdout=subprocess.PIPE)
    while not re.search(rb"round [23]\d", line := run.stdout.readline()):
        assert line
    for process in psutil.Process(run.pid).children():
        process.kill()
    run.wait()
    said = output(command.replace("aps run", "aps run --servers 2"))
    assert int(re.search(r"starting at round (\d+)", said)[1]) >= 5
    assert float(re.search(r"final accuracy (\S+)", said)[1]) > 0.95


@pytest.mark.parametrize(
    ("example", "shorter", "least"),
    [("fashion_mnist.py", "--epochs 1", 0.86), ("learner_actors.py", "--updates 200", 0.55)],
)
def test_an_example_on_fashion_mnist(example, shorter, least):
    require(Path("/usr/share/datasets/fashion-mnist").exists(), "dataset-fashion-mnist")
    assert accuracy(f"{documented(example)} {shorter}") > least


def test_word_vectors():
    require(Path("/usr/share/wordnet/data.noun").exists(), "wordnet-base")
    assert accuracy(f"{documented('word_vectors.py')} --steps 150") > 0.3  # chance is under 1 / 6


def test_the_language_model_survives_a_death_and_a_stop(tmp_path):
    require(Path("/usr/share/wordnet/data.noun").exists(), "wordnet-base")
    commands = (documented("language_model.py", number) for number in (0, 1))
    first, second = (output(f"{c} --batches 480".replace("saved", str(tmp_path))) for c in commands)
    assert first.count("[1] starting") == 2
    version, half_way = re.search(r"version (\d+): final loss (\S+)", first).groups()
    assert f"starting at version {version}," in second
    assert float(re.search(r"final loss (\S+)", second)[1]) < float(half_way) < 4


def test_fine_tuning_lowers_the_loss():
    said = output(f"{documented('finetune_gpt2.py')} --steps 4")
    before, after = re.search(r"loss went from (\S+) to (\S+)", said).groups()
    assert float(after) < float(before) - 0.1
