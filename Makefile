PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-all seaweedfs lint

setup: $(READY)

$(READY): pyproject.toml constraints.txt scripts/bootstrap.py
	$(PYTHON) scripts/bootstrap.py
	$(BIN)/python -m embodia.simulators.vulkan
	touch $@

demo: $(READY)
	$(BIN)/embodia run demo

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-all: $(READY) seaweedfs
	$(BIN)/pytest

seaweedfs: $(READY)
	$(BIN)/python -m tests.s3

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
