PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
KERNEL := $(wildcard src/loopfold/kernels/csrc/*)

.PHONY: test lint demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py $(KERNEL) | $(BIN)/python
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/dev-installed: pyproject.toml setup.py $(KERNEL) | $(BIN)/python
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@ .venv/installed
