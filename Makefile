PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest gpu-check install

demo: install
	$(BIN)/python examples/demo.py demo

# The static checks use one core, so they run beside the tests.
test: install
	$(MAKE) --jobs 2 lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest:
	$(BIN)/python -m compileall -q stegacli
	OMP_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# This installs nothing, so it needs no network. VIDEO stands in for Bunny, and SIZE= makes it all small.
DEVICE ?= cuda
SIZE ?= --full
CHECKER := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu-check:
	$(CHECKER) -m pytest --quiet tests/nerv/fitting/test_devices.py
	$(CHECKER) -m stegacli benchmark device $(VIDEO) $(SIZE) --device $(DEVICE) --time 5m -o benchmark/device --force

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
