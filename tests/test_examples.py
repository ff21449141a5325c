"""Each command in an example's docstring trains about as well as one process does."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COMMANDS = [
    command
    for example in sorted(ROOT.glob("examples/*.py"))
    for command in re.findall(r"^(?:aps run|python) .*", example.read_text(), re.MULTILINE)
]


@functools.cache
def accuracy(command):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env["OPENBLAS_NUM_THREADS"] = "1"
    output = subprocess.check_output(command.split(), cwd=ROOT, env=env, text=True)
    [found] = re.findall(r"final accuracy (\S+)", output)
    return float(found)


def test_every_example_has_a_command():
    for example in ROOT.glob("examples/*.py"):
        assert example.name in " ".join([*COMMANDS, "digits.py"])


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.partition("/")[2])
def test_an_example(command):
    assert accuracy(command) >= accuracy("python examples/digits.py") - 0.02 > 0.94
