PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: run test pytest lint install docs gpu-check

run: install
	$(BIN)/bronx run generated --parts 4 --workers 2 --set halo.mode=sampled --set train.epochs=150
	@echo 'The bronx command is in $(BIN). To have it on your path: source $(BIN)/activate'

test: lint pytest

# Four tests at a time fill two cores, since many wait for a server or a peer.
# More threads would only wait for one another, or spin. OpenMP and BLAS read these before any fixture could set them.
pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check

docs: install
	$(BIN)/python docs/generate_settings.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --upgrade-deps .venv
	$(PIP_INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv --upgrade-deps .venv
	$(PIP_INSTALL) '.[dev]'
	touch .venv/installed $@
