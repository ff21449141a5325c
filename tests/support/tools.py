"""What the tests need beyond Python's packages. `tests/install-tools` installs it."""

import os
import shutil

import pytest


def require(found, package):
    """Skip the test if `found` is false. In CI, fail it."""
    if not found:
        give_up = pytest.fail if os.environ.get("APS_TEST_STRICT") else pytest.skip
        give_up(f"needs {package}: sudo apt-get install {package}")
    return found


def program(name, package):
    return require(shutil.which(name), package)
