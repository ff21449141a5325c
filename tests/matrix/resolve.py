"""Checks that the pins, and each pair of extras, can be installed from PyPI's wheels alone."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.matrix.project import EXTRAS, PINS, PYPROJECT, PYTHONS, UV

# Each is a name, a version of Python, and what is asked for beside aps.
INSTALLATIONS = [
    ("make demo", "3.15", [f"--constraints={PINS}"]),  # on the others, `make test` includes it
    *(("make test", python, [PINS]) for python in PYTHONS),
    *(
        (f"aps[{','.join(pair)}]", python, [f"--extra={extra}" for extra in pair])
        for pair in itertools.combinations(EXTRAS, 2)
        for python in (PYTHONS[0], PYTHONS[-1])
    ),
]


def complaint(installation):
    name, python, wanted = installation
    options = "--only-binary=:all:", f"--python-version={python}"
    command = [*UV, "pip", "compile", *options, PYPROJECT, *wanted]
    result = subprocess.run(command, capture_output=True, text=True)
    return f"{name} can't install on Python {python}:\n{result.stderr}" if result.returncode else ""


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        if complaints := "".join(pool.map(complaint, INSTALLATIONS)):
            sys.exit(complaints)
    print(f"All {len(INSTALLATIONS)} installations resolve")
