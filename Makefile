PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# This release has a small CPU build where pip is set up to find one; any torch that the extra allows will do.
TORCH ?= torch==2.13.0

.PHONY: test lint demo bench proto clean

test: lint
	$(BIN)/python -m pytest -q

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/demo-installed
	$(BIN)/python examples/dqn_jax.py

bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.run
	$(BIN)/python -m benchmarks.details

proto: $(VENV)/dev-installed
	cd replay_core/protocol && $(abspath $(BIN))/python -m grpc_tools.protoc -I. --descriptor_set_out=replay.desc *.proto

clean:
	rm -rf $(VENV) build dist benchmarks/.cache

-include *.mk

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --upgrade pip

$(VENV)/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[jax,examples]" optax
	touch $@

$(VENV)/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
