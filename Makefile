PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNNABLE := .venv/.runnable
PIP := $(if $(shell command -v uv 2>/dev/null),uv pip install --python $(BIN)/python --compile-bytecode,$(BIN)/python -m pip install)

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-system lint bench docs constraints

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml guard/pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --quiet --constraint constraints.txt --editable '.[dev]' --editable ./guard
	touch $@ $(RUNNABLE)

# Without the test and lint tools.
$(RUNNABLE): pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --quiet --constraint constraints.txt --editable .
	touch $@

demo: $(RUNNABLE)
	$(BIN)/fleetlens demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(ARGS)

# These install the programs that they run against into .peers.
test-system: install
	$(BIN)/pytest -m system $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# About 90 minutes. It builds the Collector, which needs Go. ARGS names parts, such as `main` or `soak`.
bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

docs: install
	$(BIN)/python -m scripts.settings_reference > docs/reference/settings.md

# Pins what is installed in .venv.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt
