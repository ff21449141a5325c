# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
PIP = -m pip install --quiet --disable-pip-version-check

# The tests start hundreds of processes, and each would compile aps afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu-check clean

demo: .venv-demo/ready
	.venv-demo/bin/aps demo

test: .venv/ready
	tests/install-tools
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
		.venv/bin/pytest -m "not gpu" --numprocesses 3 --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# On a machine with an NVIDIA GPU: the contract tests there, then the same step on both devices.
gpu-check: .venv/ready
	.venv/bin/pytest -m gpu --require-gpu
	for size in 262144 25000000; do for device in cpu cuda:0; do \
		echo $$device; .venv/bin/aps bench --size $$size --optimizer adam --device $$device || exit; \
	done; done

.venv-demo/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --constraint requirements-dev.txt --editable .
	touch $@

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --requirement requirements-dev.txt --editable .
	touch $@

clean:
	rm -rf .venv .venv-demo build dist *.egg-info
