"""LeRobot datasets, against what LeRobot reads from the same files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.datasets import columns
from tests.datasets.layout_support import (
    RECORDED,
    TRANSITIONS,
    expected,
    load,
    steps_of,
)
from tests.datasets.support import assert_same, local

pytestmark = pytest.mark.filterwarnings("error::replay_core.ReplayWarning")


@pytest.mark.parametrize("chunk_bytes", [40_000, 2**24])
@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_lerobot_frames_are_those_that_lerobot_reads(name, chunk_bytes, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    want = expected(name)
    rows = steps_of(RECORDED / name, None)
    assert rows.keys() == want.keys() - {"action_is_pad"}
    for key in rows.keys() - {"action", "observation.images.top"}:
        assert rows[key].tolist() == want[key].tolist(), key
    top = want["observation.images.top"].astype(int)
    assert np.abs(rows["observation.images.top"] - top).max() <= 3  # decoders round otherwise; frames differ by 20

    steps = steps_of(RECORDED / name, rc.Sequences(3, stride=1), fields={"extras": {"task": "task"}})
    whole = ~want["action_is_pad"].any(axis=1)
    assert_same(steps["action"], want["action"][whole])
    assert_same(steps["obs"]["state"][:, 0], want["observation.state"][whole])
    assert_same(steps["obs"]["images"]["wrist"][:, 0], want["observation.images.wrist"][whole])
    assert np.abs(steps["obs"]["images"]["top"][:, 0] - top[whole]).max() <= 3
    assert steps["extras"]["task"][:, 0].tolist() == want["task"][whole].tolist()

    steps = steps_of(RECORDED / name)
    assert np.flatnonzero(steps["terminated"]).tolist() == [3, 8, 11]
    assert steps["reward"].tolist() == want.get("next.reward", np.zeros(12)).tolist()


@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_windows_of_steps_are_lerobots_action_chunks_with_their_padding(name):
    want = expected(name)
    with load(RECORDED / name, rc.Steps()) as client:
        windows = client.get("t", client.keys("t"), view=rc.Window({"obs/state": [0], "action": range(3)})).data
    assert_same(windows["action"], want["action"])
    assert_same(windows["mask"]["action"], ~want["action_is_pad"])
    assert_same(windows["obs"]["state"][:, 0], want["observation.state"])


@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_a_lerobot_split_seeks_to_its_episodes(name):
    rows = steps_of(RECORDED / name, None, split="1:3")
    assert_same(rows["observation.images.top"], steps_of(RECORDED / name, None)["observation.images.top"][4:])


@pytest.mark.parametrize(
    ("pattern", "change", "cause"),
    [
        ("episode_000002.mp4", Path.unlink, r"episode 2: the video .*000002\.mp4 is missing"),
        ("episode_000002.mp4", lambda path: path.write_bytes(path.read_bytes()[:300]), r"000002\.mp4.*damaged"),
        ("episode_000001.mp4", lambda path: shutil.copy(path.with_stem("episode_000002"), path), "no frame at 0.4"),
        ("episode_000002.parquet", Path.unlink, "counts 3 episodes, but data/ holds 2"),
        ("info.json", lambda path: path.write_text("{"), "info.json"),
        ("info.json", lambda path: path.write_text(json.dumps({"codebase_version": "v1.6"})), "version v1.6"),
    ],
)
def test_an_incomplete_lerobot_dataset_is_refused_before_the_first_insert(tmp_path, pattern, change, cause):
    root = shutil.copytree(RECORDED / "lerobot-v2", tmp_path / "robot")
    change(next(root.rglob(pattern)))
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=f"robot: .*{cause}"):
            rc.load(client, "t", root, item=TRANSITIONS)
        assert client.info("t").num_inserted == 0


def test_a_lerobot_root_without_info_is_still_only_its_data(tmp_path):
    root = shutil.copytree(RECORDED / "lerobot-v3", tmp_path / "robot")
    (root / "meta" / "info.json").unlink()
    assert len(steps_of(root, None, fields="action")) == 12
