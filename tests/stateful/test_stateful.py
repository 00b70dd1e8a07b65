"""All features at once, in a seeded order, on self-checking data, with an audit of the store after every operation.

For a long run, set REPLAY_CORE_STATEFUL_RUNS to the number of seeds. To cover a new feature, add an operation to `Run`.
"""

import os
import shutil
import sys

import pytest

from tests.stateful.run import Run

TRANSPORTS = ["embedded", "auto", "embedded", "grpc", "embedded", "tcp"]
RUNS = int(os.environ.get("REPLAY_CORE_STATEFUL_RUNS", len(TRANSPORTS)))
OPERATIONS_A_RUN = 300


@pytest.mark.parametrize("seed", range(RUNS))
def test_interleaved_operations_keep_the_data_and_the_store_sound(seed, tmp_path):
    has_disk = seed % 5 in (2, 3) and sys.platform == "linux"
    with Run(seed, TRANSPORTS[seed % len(TRANSPORTS)], has_disk, tmp_path) as run:
        try:
            run.go(OPERATIONS_A_RUN)
        finally:
            print(f"the last of {len(run.done)} operations:", *run.done[-20:])
    shutil.rmtree(tmp_path)  # or a long run would fill the disk
