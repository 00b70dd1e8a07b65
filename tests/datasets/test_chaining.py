"""Whole episodes that have both `obs` and `next_obs`, of which a table stores only one."""

import io

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import replay_core as rc
from replay_core.datasets import columns
from tests.datasets.layout_support import steps_of
from tests.datasets.support import assert_same, local, save

random = np.random.default_rng(0)
WALK = np.cumsum(random.normal(size=(25, 3)), axis=0)
ORDER = random.permutation(12)
SLOW = 1000 + WALK / 100
DOT = np.full((25, 32, 32, 3), 60, np.uint8)
DOT[np.arange(25), 5, np.arange(25)] = 200
GRID = (DOT[:, 4:7] // 50).astype(np.uint8)  # small codes, and no pixels
GAPS = np.where(np.arange(3) == 0, [[np.nan], [np.inf]] * 12 + [[0]], WALK)


def episode(obs, next_obs):
    rows = np.arange(1, 13)
    return {"obs": obs, "next_obs": next_obs, "actions": rows, "rewards": rows / 2, "dones": rows == 12}


def as_jpeg(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=60)
    return np.asarray(Image.open(file))


def ragged(dtype):
    return np.fromiter((row[: 1 + index % 3].astype(dtype) for index, row in enumerate(WALK)), object)


JUMPING = {
    "subsampled": episode(WALK[:24:2], WALK[1::2]),
    "n-step": episode(WALK[:12], WALK[3:15]),
    "shuffled": episode(WALK[ORDER], WALK[ORDER + 1]),
    "slow": episode(SLOW[:24:2], SLOW[1::2]),
    "beside NaN": episode(GAPS[:12], GAPS[3:15]),
    "one NaN": episode(WALK[:12], GAPS[1:13]),
    "integers": episode(np.arange(12) + 10**6, np.arange(12) + 10**6 + 2),
    "a moving dot": episode(DOT[:24:2], DOT[1::2]),
    "a grid": episode(GRID[:24:2], GRID[1::2]),
    "one part": episode({"a": WALK[:12], "b": WALK[:12]}, {"a": WALK[1:13], "b": WALK[2:14]}),
    "ragged": episode(ragged("f4")[:12], ragged("f4")[4:16]),
}
ORDINARY = {
    "float32 and float64": episode(WALK[:12].astype("f4"), WALK[1:13]),
    "float64 and bfloat16": episode(WALK[:12], WALK[1:13].astype(ml_dtypes.bfloat16)),
    "once float32": episode(SLOW[:12], SLOW[1:13].astype("f4").astype("f8")),
    "decimals": episode(WALK[:12], WALK[1:13].round(4)),
    "NaN and infinity": episode(GAPS[:12], GAPS[1:13].round(4)),
    "JPEG": episode(DOT[:12], np.stack(list(map(as_jpeg, DOT[1:13])))),
    "JPEG as floats": episode(DOT[:12] / 255, np.stack(list(map(as_jpeg, DOT[1:13]))) / 255),
    "ragged": episode(ragged("f8")[:12], ragged("f4")[1:13]),
}


@pytest.mark.parametrize("name", JUMPING)
@pytest.mark.parametrize("form", [list, iter])
def test_a_jump_inside_a_whole_episode_is_refused(name, form):
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=r"batch 0: .*next_obs of row 0 is not the obs of the next row"):
            rc.load(client, "t", form([JUMPING[name]]), item=rc.Steps(), episodes=True)
        assert client.info("t").num_inserted == 0


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("form", [list, iter])
def test_rounding_and_lossy_images_are_no_jumps(name, form):
    steps = steps_of(form([ORDINARY[name]] * 2), episodes=True, transform=lambda steps: steps)
    assert np.flatnonzero(steps["terminated"] | steps["truncated"]).tolist() == [11, 23]


@pytest.mark.parametrize("chunk_bytes", [150, 2**24])
@pytest.mark.parametrize("row", [2, 3, 4, 10])
def test_one_missing_row_in_a_later_demonstration_is_named_and_the_load_taken_back(
    tmp_path, monkeypatch, chunk_bytes, row
):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    kept = np.delete(np.arange(13), row + 1)
    demos = {"demo_0": episode(WALK[:12], WALK[1:13]), "demo_1": episode(WALK[kept], WALK[kept + 1])}
    path = save(tmp_path / "a.hdf5", {"data": demos})
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=f"demo_1: .*next_obs of row {row} is not"):
            rc.load(client, "t", path, item=rc.Steps())
        assert client.info("t").size == 0
        assert rc.load(client, "t", path, item=rc.Steps(), episodes=[0]) == 12


def test_the_options_that_the_refusal_names_settle_it(tmp_path):
    data = JUMPING["n-step"]
    path = save(tmp_path / "a.hdf5", {"demo_0": data})
    with rc.open_dataset(path) as dataset:
        assert "max_episode_steps=1" in dataset.describe()
    for steps in (steps_of(path, None), steps_of(path, max_episode_steps=1)):
        assert_same([steps["obs"], steps["next_obs"]], [data["obs"], data["next_obs"]])
    assert_same(steps_of(path, fields={"next_obs": None})["next_obs"][:-1], data["obs"][1:])
