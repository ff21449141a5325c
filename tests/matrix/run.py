"""Builds each cell's environment afresh, runs its tests there, and removes it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.matrix.cells import CELLS, EVERYWHERE, NEEDS_TORCH, OF_EXTRA, TEST_TOOLS
from tests.matrix.project import BUILD, DEPENDENCIES, EXTRAS, PINS, PYPROJECT, ROOT, UV


def call(*command, **options):
    subprocess.run(command, check=True, cwd=ROOT, **options)


def floors(requirements, file):
    """Write constraints that allow only the lowest version of each."""
    file.write_text("\n".join(each.replace(">=", "==") for each in requirements if ">=" in each))
    return file


def install(cell, folder):
    """Return the environment's Python."""
    base, python = sys.executable, folder / "venv/bin/python"
    if cell.python:
        base = folder / "conda/bin/python"
        options = "--quiet", "--yes", "--override-channels", "--channel=conda-forge"
        call("micromamba", "create", *options, f"--prefix={folder / 'conda'}", cell.python)
    call(*UV, "venv", f"--python={base}", folder / "venv")
    pip = *UV, "pip", "install", f"--python={python}", "--only-binary=:all:"
    call(*pip, f"--constraints={PINS}", *TEST_TOOLS)
    limits = []
    if cell.versions == "pinned":
        # As `make demo` does. Extras come after, unpinned: a new Python needs a new torch.
        call(*pip, f"--constraints={PINS}", f"--requirements={PYPROJECT}")
    elif cell.versions == "lowest":
        wanted = DEPENDENCIES + [each for extra in cell.extras for each in EXTRAS[extra]]
        limits = [
            f"--constraints={floors(wanted, folder / 'floors.txt')}",
            f"--build-constraints={floors(BUILD, folder / 'build-floors.txt')}",
        ]
    call(*pip, *limits, f"--editable=.[{','.join(cell.extras)}]")
    call(python, "--version")
    return python


def test(cell, folder):
    python = install(cell, folder)
    path = os.pathsep.join([str(folder), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "APS_TEST_STRICT": "1"}
    pytest = python, "-m", "pytest", "--quiet", "--numprocesses=3", "--dist=worksteal"
    if cell.newest_etcd:
        call("tests/matrix/fetch-etcd", folder)
        call("etcd", "--version", env=env)
    files = [*EVERYWHERE, *cell.tests, *(file for extra in cell.extras for file in OF_EXTRA[extra])]
    left_out = [] if "torch" in cell.extras else [f"--deselect=tests/{NEEDS_TORCH}"]
    call(*pytest, "-m", "not gpu", *left_out, *(f"tests/{file}" for file in files), env=env)
    if cell.newest_etcd:
        call(*pytest, "-m", "etcd and not gpu", env=env)


def main():
    parser = argparse.ArgumentParser(prog="make matrix", description=__doc__)
    parser.add_argument("cells", nargs="*", default=list(CELLS))
    parser.add_argument("--extras", choices=["yes", "no"], default="yes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cells if name not in CELLS]:
        sys.exit(f"There is no cell {unknown[0]!r}. Choose CELLS from: {' '.join(CELLS)}")
    if any(CELLS[name].python for name in arguments.cells) and not shutil.which("micromamba"):
        sys.exit(
            "The matrix takes its Pythons from conda-forge, and micromamba is not on PATH. Install "
            "it (`conda install -c conda-forge micromamba`, or see its manual), or test one Python "
            "of your own with `make clean test PYTHON=python3.13`."
        )

    lines, failed = [], False
    for name in arguments.cells:
        cell, began, verdict = CELLS[name], time.monotonic(), "passed"
        if arguments.extras == "no":
            cell = cell._replace(extras=())
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="aps-matrix-") as folder:
            try:
                test(cell, Path(folder))
            except subprocess.CalledProcessError:
                verdict, failed = "FAILED", True
        extras = ", ".join(cell.extras) or "no extras, so not the README's PyTorch program"
        lines.append(f"{name:8}{verdict} in {time.monotonic() - began:.0f} s, with {extras}")
    print(*lines, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
