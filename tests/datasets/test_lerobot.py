"""LeRobot datasets, against what LeRobot reads from the same files."""

import contextlib
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replay_core as rc
from replay_core.datasets import columns
from replay_core.datasets.formats.video import Camera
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
        ("episode_000002.parquet", Path.unlink, "1 of 3 episodes is missing: episode 2"),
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


def test_videos_without_the_list_of_episodes_are_refused(tmp_path):
    root = copy_of("lerobot-v3", tmp_path)
    shutil.rmtree(root / "meta" / "episodes")
    with pytest.raises(rc.InvalidInputError, match="episode 0: meta/episodes/ does not list it"):
        steps_of(root)


def copy_of(name, folder, **changes):
    """With these entries of `info.json` changed."""
    root = shutil.copytree(RECORDED / name, folder / "robot")
    info = root / "meta" / "info.json"
    info.write_text(json.dumps({**json.loads(info.read_text()), **changes}))
    return root


def test_depths_and_the_names_of_openpi_are_read_as_lerobot_reads_them():
    want = expected("lerobot-depth")
    steps = steps_of(RECORDED / "lerobot-depth", rc.Steps())
    obs = steps["obs"]
    assert obs.keys() == want.keys() - {"actions"}
    assert_same(steps["action"], want["actions"])
    for name in ("state", "wrist_image", "wrist_depth"):
        assert_same(obs[name], want[name])
    assert (obs["depth"].dtype, obs["depth"].shape) == (np.uint16, want["depth"].shape)
    assert np.abs(obs["depth"] - want["depth"]).max() <= 1  # it rounds in float32
    assert np.abs(obs["image"].astype(int) - want["image"]).max() <= 3


def test_a_camera_outside_the_observation_joins_it(tmp_path):
    root = copy_of("lerobot-depth", tmp_path)
    (path,) = root.glob("data/*/*.parquet")
    pq.write_table(pq.read_table(path).rename_columns({"state": "observation.state"}), path)
    assert steps_of(root)["obs"].keys() == {"state", "image", "wrist_image", "depth", "wrist_depth"}


@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_only_the_videos_that_are_asked_for_need_be_there(tmp_path, name):
    root = copy_of(name, tmp_path)
    shutil.rmtree(root / "videos")
    assert_same(steps_of(root, fields={"obs": "observation.state"})["obs"], expected(name)["observation.state"])
    assert len(steps_of(root, None, fields="action")) == 12
    with pytest.raises(rc.InvalidInputError, match="is missing; fields= can leave its camera out"):
        steps_of(root)
    assert steps_of(root, fields={"ignore": "observation.images.top"})["obs"]["images"].keys() == {"wrist"}


def test_a_part_of_a_download_loads_only_if_its_episodes_are_named(tmp_path):
    root = copy_of("lerobot-v2", tmp_path)
    next(root.rglob("episode_000001.mp4")).unlink()
    next(root.rglob("episode_000001.parquet")).unlink()
    assert len(steps_of(root, split="2:3")["action"]) == 3
    for options in ({}, {"split": "train"}, {"split": "1:3"}, {"episodes": [0, 1]}):
        with pytest.raises(rc.InvalidInputError, match="is missing: episode 1"):
            steps_of(root, **options)
    for split in ("5:9", "2:4", "1:1"):
        with pytest.raises(rc.InvalidInputError, match="but the dataset has 3"):
            steps_of(root, split=split)
    (root / "data/chunk-000/episode_000001.parquet").write_text("version https://git-lfs")
    assert len(steps_of(root, episodes=[0, 2])["action"]) == 7


def test_the_data_lies_where_data_path_says(tmp_path):
    root = copy_of("lerobot-v2", tmp_path, data_path="frames/{episode_index:d}.parquet")
    (root / "frames").mkdir()
    for index, path in enumerate(sorted(root.glob("data/*/*.parquet"))):
        path.rename(root / "frames" / f"{index}.parquet")
    assert_same(steps_of(root), steps_of(RECORDED / "lerobot-v2"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.slice(0, 11), "counts 3 frames in episode 2, but it has 2"),
        (lambda table: pa.concat_tables([table, table.slice(0, 4)]), "episode 0 are not all together"),
        (lambda table: table.drop_columns("observation.state"), "lists observation.state, which file-000"),
        (lambda table: table.drop_columns("observation.images.wrist"), "lists the camera observation.images.wrist"),
        (
            lambda table: table.drop_columns("timestamp").append_column("timestamp", pa.array([0.4] * 12)),
            "episode 0: its part of the video .* lasts 0.400 s",
        ),
    ],
)
def test_data_that_its_metadata_contradicts_is_refused_before_the_first_insert(tmp_path, change, cause):
    root = copy_of("lerobot-v3", tmp_path)
    (path,) = root.glob("data/*/*.parquet")
    pq.write_table(change(pq.read_table(path)), path)
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=cause):
            rc.load(client, "t", root, item=TRANSITIONS)
        assert client.info("t").num_inserted == 0


@pytest.mark.parametrize(("codec", "interval"), [("hevc", 2), ("hevc", 12), ("h264", 5)])
def test_a_seek_finds_every_frame(tmp_path, codec, interval):
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        options = {"g": str(interval), **({"x265-params": "log-level=none"} if codec == "hevc" else {})}
        stream = file.add_stream(codec, 30, options=options)
        stream.width, stream.height, stream.pix_fmt = 64, 64, "yuv420p"
        for index in range(40):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 6 * index, np.uint8), "rgb24")))
        file.mux(stream.encode())
    with av.open(str(tmp_path / "a.mp4")) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    with contextlib.closing(Camera(tmp_path, 30, None)) as camera:
        column = camera.column("a.mp4", np.arange(40) / 30)
        for index in reversed(range(40)):
            assert_same(column[index : index + 1][0], frames[index])
        column.check()
        with pytest.raises(rc.InvalidInputError, match="no frame at"):
            camera.column("a.mp4", np.arange(41) / 30).check()
