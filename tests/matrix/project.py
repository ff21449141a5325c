"""What pyproject.toml declares, and the installer that reads it."""

import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINS = ROOT / "requirements-dev.txt"
PYPROJECT = ROOT / "pyproject.toml"
# uv reads none of pip's settings, so it sees no local wheel. It reads a wheel's metadata alone.
UV = Path(sys.executable).with_name("uv"), "--quiet", "--no-config", "--no-python-downloads"

_declared = tomllib.loads(PYPROJECT.read_text())
BUILD = _declared["build-system"]["requires"]
DEPENDENCIES = _declared["project"]["dependencies"]
EXTRAS = _declared["project"]["optional-dependencies"]
LOWEST_PYTHON = _declared["project"]["requires-python"].removeprefix(">=") + ".0"
PYTHONS = "3.11", "3.12", "3.13", "3.14"  # those for which every extra has wheels
