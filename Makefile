PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
KERNEL := $(wildcard src/loopfold/kernels/cpu/csrc/*)

# These install nothing, so that they need no network: .venv if it is there, or else $(PYTHON).
ON_GPU = PYTHONPATH=src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(or $(wildcard $(BIN)/python),$(PYTHON)) \
	-m benchmarks.gpu $(if $(DATA),--data "$(DATA)")

.PHONY: test lint reference results demo speed gpu gpu-tests gpu-benchmarks

test: lint
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

reference: .venv/installed
	$(BIN)/python docs/reference.py

results: .venv/installed
	$(BIN)/python -m benchmarks.publish

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

speed: .venv/dev-installed
	$(BIN)/python -m benchmarks.speed $(if $(LLAMA_CPP),--llama-cpp "$(LLAMA_CPP)")
	$(BIN)/python -m benchmarks.publish

gpu:
	$(ON_GPU)

gpu-tests gpu-benchmarks: gpu-%:
	$(ON_GPU) --only $*

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py $(KERNEL) | $(BIN)/python
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/dev-installed: pyproject.toml setup.py $(KERNEL) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[dev]"
	touch $@ .venv/installed
