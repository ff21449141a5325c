"""A short seed of `benchmarks/chaos.py`, and proof that it can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import program

pytestmark = pytest.mark.long

CHAOS = Path(__file__).parent.parent / "benchmarks/chaos.py"


@pytest.fixture
def chaos(alone):
    program("etcd", "etcd-server")
    return lambda *options: subprocess.run(
        [sys.executable, CHAOS, "--outage=0", *options], capture_output=True, text=True
    )


def test_a_short_seed_loses_nothing(chaos):
    run = chaos("--faults=5", "--seed=1")
    assert "exactly once" in run.stdout, run.stdout + run.stderr


def test_a_build_whose_backups_miss_writes_is_caught(chaos):
    run = chaos("--faults=5", "--only=kill primary", "--broken")
    assert (run.returncode, "a write was lost or doubled" in run.stderr) == (1, True), run.stderr
