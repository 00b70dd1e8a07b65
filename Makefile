PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# This release has a small CPU build where pip is set up to find one; any torch that the extra allows will do.
TORCH ?= torch==2.13.0

JOBS ?= 2
# Each process takes whole files, in their usual order; tests/conftest.py makes the groups.
PYTEST := $(BIN)/python -m pytest -q -n $(JOBS) --dist loadgroup --no-loadscope-reorder
QUICK_TESTS := tests/core tests/writers
CHECKED_TESTS := $(wildcard tests/*/test_*kernels.py) tests/core/test_model.py tests/core/test_leases.py \
	tests/ops/test_protocol.py tests/ops/test_damage.py tests/ops/test_format.py \
	tests/writers/test_env_properties.py tests/writers/test_env_frames.py tests/steps/test_step_model.py \
	tests/steps/test_plain_steps.py tests/stateful/test_stateful.py

.PHONY: test test-checked check lint docs demo bench proto clean

test: lint docs test-checked
	$(PYTEST)

test-checked: $(VENV)/dev-installed
	REPLAY_CORE_CHECK_BOUNDS=1 $(PYTEST) $(CHECKED_TESTS)

check: lint
	$(PYTEST) -m "not slow" -k "not socket" $(QUICK_TESTS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev-installed
	$(BIN)/mkdocs build --strict

demo: $(VENV)/demo-installed
	$(BIN)/python examples/dqn_jax.py

bench: $(VENV)/cpprb-installed benchmarks/.cache/flashbax/installed benchmarks/.cache/torchrl/installed
	$(BIN)/python -m benchmarks.suite

$(VENV)/cpprb-installed: $(VENV)/dev-installed
	$(BIN)/python -m pip install -q cpprb==11.0.0
	touch $@

benchmarks/.cache/torchrl/installed: benchmarks/torchrl.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --upgrade --target $(@D) -r $<
	touch $@

benchmarks/.cache/flashbax/installed: benchmarks/flashbax.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $(@D) -r $<
	touch $@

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
