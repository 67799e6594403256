# Each target but gpu-check first sets up .venv, if that is missing or older than the requirements.
PYTHON ?= python3
ARGS ?=
BIN := .venv/bin

.PHONY: train test lint setup gpu-check

train: .venv/.ready
	$(BIN)/python main.py $(ARGS)

# Many tests wait on processes and servers, so it takes three at a time to keep two cores busy.
# Reordering would start the files with few tests last, and those take longest.
test: .venv/.dev-ready
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It installs nothing, so it needs no network: without .venv it uses $(PYTHON) as it is.
gpu-check:
	$(if $(wildcard .venv/.dev-ready),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

setup: .venv/.ready

.venv/.ready: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	@touch $@

.venv/.dev-ready: .venv/.ready requirements-dev.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	@touch $@
