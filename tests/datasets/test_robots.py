"""Diffusion Policy's Zarr stores and ALOHA's folders, against what their own code reads."""

import json
import shutil

import cv2
import h5py
import numpy as np
import pytest
import zarr

import replay_core as rc
from replay_core.datasets import columns
from tests.datasets.layout_support import RECORDED, expected, layout_of, load, steps_of
from tests.datasets.support import assert_same, local, save

pytestmark = pytest.mark.filterwarnings("error::replay_core.ReplayWarning")
STORE = RECORDED / "diffusion-policy.zarr"
CAMERAS = ("cam_wrist", "cam_high")


def assert_refused(source, cause, **options):
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=cause):
            rc.load(client, "t", source, item=rc.Steps(), **options)
        assert client.info("t").num_inserted == 0


def buffer_as_dicts():
    want = expected("diffusion-policy")
    return {"meta": {"episode_ends": want.pop("episode_ends")}, "data": want}


def rewritten(folder):
    """By the installed library, in its newest format."""
    root = zarr.open_group(str(folder / "new.zarr"), mode="w")
    for path, array in columns.leaves_of(buffer_as_dicts()).items():
        root.zeros(name=path, shape=array.shape, chunks=(2, *array.shape[1:]), dtype=array.dtype)[:] = array
    return folder / "new.zarr"


SOURCES = {
    "folder": lambda folder: STORE,
    "zip with JPEG 2000": lambda folder: RECORDED / "diffusion-policy.zarr.zip",
    "zip of the folder": lambda folder: shutil.make_archive(folder / "a", "zip", RECORDED, STORE.name),
    "rewritten": rewritten,
    "open group": lambda folder: zarr.open_group(str(STORE), mode="r"),
    "dicts": lambda folder: buffer_as_dicts(),
    "hdf5": lambda folder: save(folder / "a.hdf5", buffer_as_dicts()),
}


@pytest.mark.parametrize("form", SOURCES)
def test_a_diffusion_policy_buffer_gives_every_action_in_its_episode(tmp_path, monkeypatch, form):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 700)
    source, want = SOURCES[form](tmp_path), expected("diffusion-policy")
    with rc.open_dataset(source) as dataset:
        assert (dataset.layout, dataset.num_episodes, dataset.num_rows) == ("Diffusion Policy", 3, 12)
    steps = steps_of(source, rc.Steps())
    assert_same(steps["obs"], {"img": want["img"], "state": want["state"]})
    assert_same(steps["action"], want["action"])
    assert_same(np.flatnonzero(steps["terminated"] | steps["truncated"]) + 1, want["episode_ends"])
    assert_same(steps_of(source, rc.Steps(), episodes=[0, 2])["action"], np.delete(want["action"], range(4, 9), 0))


@pytest.mark.parametrize(
    ("ends", "cause"),
    [([4, 9], "counts 9 rows, but data/.* has 12"), ([4, 9, 13], "counts 13 rows"), ([9, 4, 12], "must rise")],
)
def test_episode_ends_that_do_not_fit_the_rows_are_refused(ends, cause):
    assert_refused({**buffer_as_dicts(), "meta": {"episode_ends": np.array(ends)}}, cause)


def test_an_array_that_lacks_a_chunk_is_refused_unless_it_is_left_out(tmp_path):
    store = shutil.copytree(STORE, tmp_path / "a.zarr")
    (store / "data/img/1.0.0.0").unlink()
    assert_refused(store, "data/img has only 2 of its 3 chunks")
    assert len(steps_of(store, rc.Steps(), fields={"obs": "state"})["obs"]) == 12
    assert not steps_of(zarr.open_group(str(store), mode="r"), None)["img"][5:10].any()


def test_a_zarr_array_is_never_unpickled(tmp_path):
    store = shutil.copytree(STORE, tmp_path / "a.zarr")
    described = store / "data/state/.zarray"
    described.write_text(json.dumps({**json.loads(described.read_text()), "compressor": {"id": "pickle"}}))
    assert_refused(store, "data/state holds pickled objects")


def test_a_folder_of_stores_names_one(tmp_path):
    shutil.copytree(STORE, tmp_path / "replay_buffer.zarr")
    assert_refused(tmp_path, r"whole datasets, such as replay_buffer\.zarr")


def write_aloha(folder, form, lengths=(4, 6, 3)):
    """As Mobile ALOHA records. Returns the steps, with the images that its own loader decodes."""
    random = np.random.default_rng(0)
    episodes = []
    for number, length in zip((0, 2, 10), lengths):
        steps = {name: random.normal(size=(length, 14)).astype("f4") for name in ("qpos", "qvel", "action")}
        steps["base_action"] = random.normal(size=(length, 2)).astype("f4")
        frames = random.integers(0, 256, (len(CAMERAS), length, 16, 24, 3), np.uint8) // np.uint8([1, 4, 16])
        files = [[cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for frame in each] for each in frames]
        sizes = np.array([list(map(len, each)) for each in files])
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=form != "raw")
            for name, values in steps.items():
                file[name if "action" in name else f"observations/{name}"] = values
            for camera, raw, coded in zip(CAMERAS, frames, files):
                padded = np.stack([np.pad(each, (0, sizes.max() - len(each))) for each in coded])
                stored = {"raw": raw, "padded": padded, "strings": np.array(list(map(bytes, coded)))}
                file[f"observations/images/{camera}"] = stored[form]
                steps[camera] = raw if form == "raw" else np.stack([cv2.imdecode(row, 1) for row in padded])
            if form == "padded":
                file["compress_len"] = sizes.astype("f4")
        episodes.append(steps)
    return columns.map_leaves(lambda *arrays: np.concatenate(arrays), *episodes)


@pytest.mark.parametrize("form", ["raw", "padded", "strings"])
def test_an_aloha_folder_gives_every_action_and_the_images_that_its_loader_decodes(tmp_path, form):
    want = write_aloha(tmp_path, form)
    assert layout_of(tmp_path) == "ALOHA"
    steps = steps_of(tmp_path, rc.Steps())
    assert_same(steps["action"], want["action"])
    assert_same(steps["extras"], {"base_action": want["base_action"]})
    assert_same(steps["obs"]["qpos"], want["qpos"])
    assert np.flatnonzero(steps["terminated"] | steps["truncated"]).tolist() == [3, 9, 12]
    for camera in CAMERAS:
        assert np.abs(steps["obs"]["images"][camera].astype(int) - want[camera]).max() <= 2
    assert_same(steps_of(tmp_path, None)["observations"], steps["obs"])


def test_only_the_chosen_aloha_files_are_read(tmp_path):
    want = write_aloha(tmp_path, "padded")
    (tmp_path / "episode_2.hdf5").write_bytes(b"")
    assert_same(steps_of(tmp_path, rc.Steps(), episodes=[2])["action"], want["action"][10:])
    assert_refused(tmp_path, r"episode_2\.hdf5: the file is empty")


def test_a_jpeg_row_that_is_cut_short_is_refused(tmp_path):
    write_aloha(tmp_path, "padded")
    with h5py.File(tmp_path / "episode_10.hdf5", "a") as file:
        file["observations/images/cam_high"][0, -40:] = 0
    assert_refused(tmp_path, r"episode_10\.hdf5: .*cam_high.*lacks its end")
    with load(tmp_path, rc.Steps(), fields={"obs": "observations/qpos"}) as client:
        assert client.info("t").size == 13


def test_the_observation_is_every_array_without_another_role():
    buffer = buffer_as_dicts()
    pairs, numbers = np.ones((12, 2)), np.arange(12.0)
    buffer["data"].update(index_finger=pairs, mask=pairs, timestamp=numbers, score=numbers)
    steps = steps_of(buffer, rc.Steps(), fields={"reward": "score"})
    assert steps["obs"].keys() == {"img", "state", "index_finger", "mask"}


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_absent_chunk_of_zarr_3_is_lost_among_dense_rows_and_zeros_among_sparse_ones(tmp_path, zarr_format):
    arrays = {"obs": np.arange(1.0, 37).reshape(12, 3), "done": np.arange(12) == 11, "force": np.eye(12, 3)}
    root = zarr.open_group(str(store := tmp_path / "a.zarr"), mode="w", zarr_format=zarr_format)
    for name, array in arrays.items():
        root.create_array(name, shape=array.shape, chunks=(4, *array.shape[1:]), dtype=array.dtype)[:] = array
    assert_same(steps_of(store, None), arrays)
    (store / ("obs/c/1/0" if zarr_format == 3 else "obs/1.0")).unlink()
    with pytest.raises(rc.InvalidInputError, match="obs has only 2 of its 3 chunks"):
        load(store, None)
