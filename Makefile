# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
EXTRAS ?= yes
PIP = -m pip install --quiet --disable-pip-version-check
SHARING_CORES = OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive

# The tests start hundreds of processes, and each would compile aps afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint simulate resolve matrix gpu-check clean

demo: .venv-demo/ready
	.venv-demo/bin/aps demo

test: .venv/ready
	tests/install-tools
	$(SHARING_CORES) .venv/bin/pytest -m "not gpu and not long" --numprocesses 3 --dist worksteal

# The examples' and the tutorial's whole training runs, the soaks and the sweeps.
test-long: .venv/ready
	tests/install-tools
	$(SHARING_CORES) .venv/bin/pytest -m long --numprocesses 2 --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# SEED=n replays one, SEEDS=n runs that many from FIRST, and MISTAKE=all looks for planted mistakes.
simulate: .venv/ready
	.venv/bin/python -m tests.simulator $(if $(SEED),--seed=$(SEED)) $(if $(FIRST),--first=$(FIRST)) \
		$(if $(SEEDS),--seeds=$(SEEDS)) $(if $(MISTAKE),--mistake="$(MISTAKE)")

resolve: .venv-matrix/ready
	.venv-matrix/bin/python -m tests.matrix.resolve

# CELLS="conda lowest" runs those alone. EXTRAS=no leaves out torch, Ray and CuPy.
matrix: .venv-matrix/ready
	tests/install-tools
	$(SHARING_CORES) .venv-matrix/bin/python -m tests.matrix.run --extras=$(EXTRAS) $(CELLS)

# On a machine with an NVIDIA GPU: the contract tests there, then the same step on both devices.
gpu-check: .venv/ready
	.venv/bin/pytest -m gpu --require-gpu
	for size in 262144 25000000; do for device in cpu cuda:0; do \
		echo $$device; .venv/bin/aps bench --size $$size --optimizer adam --device $$device || exit; \
	done; done

.venv-demo/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) --constraint requirements-dev.txt --editable .
	touch $@

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) --requirement requirements-dev.txt --editable .
	touch $@

.venv-matrix/ready: requirements-matrix.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) --requirement requirements-matrix.txt
	touch $@

clean:
	rm -rf .venv .venv-demo .venv-matrix build dist *.egg-info
