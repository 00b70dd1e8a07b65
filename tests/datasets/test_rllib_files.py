"""What RLlib and Ray Data write, read without Ray and without unpickling."""

import base64
import pickle
import subprocess
import sys

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replay_core as rc
from replay_core.datasets import columns
from replay_core.datasets.formats import inert_pickle
from tests.datasets.layout_support import (
    RECORDED,
    assert_reads_as_its_library,
    expected,
    load,
    steps_of,
)
from tests.datasets.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::replay_core.ReplayWarning")


@pytest.mark.parametrize("chunk_bytes", [40, 2**24])
@pytest.mark.parametrize("form", ["episodes", "columns"])
def test_steps_are_those_that_rllib_reads(form, chunk_bytes, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    assert_reads_as_its_library(f"rllib-{form}", f"rllib-{form}", f"RLlib {form}")


def test_ray_tensors_keep_their_shape_with_and_without_ray(tmp_path):
    script = f"""
import sys, numpy as np, replay_core as rc
for _ in range(2):
    with rc.open_dataset({str(RECORDED / "ray-tensors.parquet")!r}) as dataset:
        print(dataset.fields["data"].shape, "ray" in sys.modules)
    import ray.data
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["(2, 4, 3) False", "(2, 4, 3) True"]
    assert_same(steps_of(RECORDED / "ray-tensors.parquet", None), expected("ray-tensors"))


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_an_array_is_found_in_its_pickle(protocol, order):
    array = np.arange(6, dtype=">i2").reshape(2, 3).copy(order)
    assert inert_pickle.parse_array(pickle.dumps(array, protocol)).tolist() == array.tolist()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_packed_cell_that_is_no_array_is_refused_and_not_run(tmp_path):
    def pack(value):
        return base64.b64encode(lz4.frame.compress(pickle.dumps(value, 5))).decode()

    cells = [pack(np.ones(2)), pack(Touch(tmp_path / "ran"))]
    pq.write_table(pa.table({"obs": cells, "new_obs": cells, "actions": [0, 1]}), tmp_path / "a.parquet")
    with pytest.raises(rc.InvalidInputError, match=r"a\.parquet: column (new_)?obs: .*pickle"):
        load(tmp_path / "a.parquet", None)
    assert not (tmp_path / "ran").exists()
