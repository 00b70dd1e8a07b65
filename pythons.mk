# The core's tests on the oldest and the newest supported Python, each in an environment of its own, with no framework.
PYTHONS ?= python3.10 python3.13
PYTHONS_TOOLS := pytest pytest-timeout psutil scipy pandas cryptography grpcio-health-checking
PYTHONS_TESTS ?= \
	tests/core/test_tables.py tests/core/test_loader.py tests/core/test_leases.py tests/core/test_processes.py \
	tests/writers/test_env_cases.py tests/writers/test_trajectory.py tests/interrupts/test_signals.py \
	tests/ops/test_access.py tests/ops/test_format.py tests/ops/test_same_host.py tests/ops/test_server_stop.py \
	tests/datasets/test_files.py tests/cli tests/shards/test_calls.py

.PHONY: pythons

pythons:
	set -e; for python in $(PYTHONS); do \
		venv=build/python-$$($$python -c 'import platform; print(platform.python_version())'); \
		$$python -m venv $$venv; \
		$$venv/bin/python -m pip install -q -e ".[datasets,compress,metrics,examples]" $(PYTHONS_TOOLS); \
		$$venv/bin/python -m pytest -q -k "not jitted" $(PYTHONS_TESTS); \
	done
