PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-system lint bench docs constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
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

# About 40 minutes. It builds the Collector, which needs Go. ARGS names parts, such as `main` or `soak`.
bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

docs: install
	$(BIN)/python -m scripts.settings_reference > docs/settings.md

# Pins what is installed in .venv.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt
