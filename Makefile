# uv provides the Python of .python-version, whichever version is the default.
PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt
PYTEST_UNIT := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: setup demo test test-unit test-all lint faults bench constraints

setup: .venv/installed

.uv/bin/uv:
	@python3 -m venv .uv && .uv/bin/pip install --quiet --retries 1 --constraint constraints.txt uv || \
	{ echo "error: cannot install uv with python3 and pip; install it yourself: https://docs.astral.sh/uv/" >&2; exit 1; }

.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	@if [ -e $(BIN)/python ] && ! $(BIN)/python -V | grep -q " $$(cat .python-version)\."; then \
	echo "error: .venv has $$($(BIN)/python -V), and rayprh needs $$(cat .python-version); remove .venv" >&2; exit 1; fi
	@test -e $(BIN)/python || $(UV) venv --quiet --python $(PYTHON) .venv || \
	{ echo "error: uv can neither find nor download Python $(PYTHON); install it, or set PYTHON=/path/to/python" >&2; exit 1; }
	$(INSTALL) --editable '.[dev]'
	@touch $@

.venv/bench-installed: .venv/installed
	$(INSTALL) --editable '.[bench]'
	@touch $@

demo: setup
	@$(BIN)/rayprh run demo --address local

# Tests that need no Ray, subprocess or pretrained weights.
test-unit: setup
	$(PYTEST_UNIT) -m 'not integration and not slow'

test: test-unit
	$(BIN)/pytest -q -m 'integration and not slow'

# Adds the tests marked `slow`, which do not fit in CI.
test-all: setup
	$(BIN)/pytest -q -m ''

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: setup
	RAYPRH_FAULTS=50 $(BIN)/pytest -q -s -m '' tests/cluster/test_faults.py

bench: .venv/bench-installed
	$(BIN)/python -m benchmarks $(CASES)

# Pins the latest release of every dependency.
constraints: | $(UV)
	echo '# The versions that rayprh is tested with. `make constraints` writes this file.' > constraints.new
	$(UV) pip compile --quiet pyproject.toml --python-version $(PYTHON) --all-extras --no-annotate --no-header >> constraints.new
	mv constraints.new constraints.txt
