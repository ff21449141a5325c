"""The simulator takes over its process, so each test runs it in another."""

import os
import subprocess
import sys

import pytest

from tests.simulator.mistakes import MISTAKES, rewritten

LONG = [pytest.param(first, 40, marks=pytest.mark.long) for first in range(20, 180, 40)]


def simulate(*arguments, **variables):
    command = [sys.executable, "-m", "tests.simulator", "--processes=1", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(("first", "count"), [(0, 20), *LONG])
def test_no_seed_breaks_a_guarantee(first, count):
    done = simulate(f"--first={first}", f"--seeds={count}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{count} seeds, " in done.stdout


def test_a_seed_replays_exactly_in_another_process():
    first, second = (simulate("--seed=1142", PYTHONHASHSEED=salt).stdout for salt in "12")
    assert first == second
    assert first.count("FAULT") >= 100
    assert "no guarantee was broken" in first


def test_a_mistake_is_found_and_its_seed_shows_it():
    mistake = "--mistake=a pull overtakes its own write"
    found = simulate(mistake)
    assert found.returncode == 0, found.stdout + found.stderr
    seed = found.stdout.split()[found.stdout.split().index("seed") + 1].rstrip(":")
    shown = simulate(mistake, f"--seed={seed}")
    assert shown.returncode == 1
    assert "guarantee" in shown.stdout.splitlines()[-1]


def test_a_misspelt_mistake_lists_the_others():
    done = simulate("--mistake=typo")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1 + len(MISTAKES))


@pytest.mark.parametrize("name", MISTAKES)
def test_each_mistake_still_fits_the_code(name):
    function, mistaken = rewritten(name)
    assert mistaken.__code__.co_freevars == function.__code__.co_freevars
