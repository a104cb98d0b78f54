PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test test-slurm lint format

run: $(INSTALLED)
	$(BIN)/python -m runner device=mncore2 mode=train

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

# Installs Slurm from Debian's packages if it is missing. Needs root.
test-slurm: $(INSTALLED)
	TEST_SLURM=1 tests/sweep/with-slurm.sh $(BIN)/python -m pytest -k submitit_slurm tests/sweep/test_launchers.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
