"""Each format, written by its own library."""

import contextlib
import functools
import pickle
import subprocess
import sys
import zipfile

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from minari.data_collector import EpisodeBuffer
from pyarrow import feather

import replay_core as rc
from replay_core.datasets import columns
from replay_core.datasets.formats import parquet
from replay_core.datasets.formats.npz import NpyColumn
from tests.datasets.support import (
    assert_same,
    assert_same_tables,
    contents,
    flat,
    local,
    make_episodes,
    online,
    save,
    without,
)

formats = pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".parquet"])


def rows_of(source, **options):
    rc.load(client := local(), "t", source, **options)
    return contents(client).data


@formats
@pytest.mark.parametrize("order", ["<C", ">F"])
def test_rows_become_items_as_they_are(tmp_path, suffix, order, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 500)
    data = {"obs": {"image": np.arange(1200, dtype=np.int16).reshape(50, 2, 3, 4), "x": np.ones((50, 1))}}
    data["Done"] = np.arange(50, dtype=np.float32)
    stored = columns.map_leaves(lambda x: x.astype(x.dtype.newbyteorder(order[0]), order[1]), data)
    assert_same(rows_of(save(tmp_path / f"rows{suffix}", stored)), data)


@formats
def test_open_dataset_tells_counts_and_fields(tmp_path, suffix):
    with rc.open_dataset(save(tmp_path / f"a{suffix}", flat(make_episodes()))) as dataset:
        assert (dataset.format, dataset.num_rows, dataset.num_episodes) == (suffix[1:], 11, 4)
        assert dataset.fields["observations"] == rc.Field((2,), "float32")
        assert [rc.load(local(), "t", dataset, item=item) for item in (None, rc.Episodes())] == [11, 4]
    with pytest.raises(rc.ClosedError):
        rc.load(local(), "t", dataset)


def test_d4rl_metadata_holds_no_rows_and_text_is_text(tmp_path):
    path = save(tmp_path / "a.hdf5", {**flat(make_episodes()), "infos": {"qpos": np.ones((11, 3))}})
    with h5py.File(path, "a") as file:
        file.update({"metadata/algorithm": "SAC", "metadata/policy/weight": np.ones((4, 4)), "seed": 3})
        file["task"] = ["é"] * 11
    rows = rows_of(path)
    assert rows.keys() == {*flat(make_episodes()), "infos", "task"} and rows["task"][0] == "é"


@pytest.mark.parametrize("suffix", [".hdf5", ".npz"])
def test_robomimic_splits_by_group_and_never_by_dones(tmp_path, suffix):
    episodes, demos = make_episodes([3] * 12, [True, False] * 6), {}
    for index, each in enumerate(episodes):
        obs, dones = each["observations"], np.array([0, 1, each["terminals"][-1]])
        demos[f"demo_{index}"] = {"actions": each["actions"], "rewards": each["rewards"], "dones": dones}
        demos[f"demo_{index}"].update(states=np.ones((3, 9)), obs={"x": obs[:-1]}, next_obs={"x": obs[1:]})
    path = save(tmp_path / f"a{suffix}", {"data": demos, "mask": {"valid": np.array([b"demo_10", b"demo_2"])}})
    fields, kind = {"obs": "obs/x", "next_obs": "next_obs/x"}, rc.Transitions(2)
    rc.load(client := local(), "t", path, item=kind, fields=fields)
    assert_same_tables(client, online(episodes, kind))
    with rc.open_dataset(path, split="valid") as dataset:
        assert (dataset.num_rows, dataset.num_episodes) == (6, 2)
        assert rows_of(dataset, item=rc.Episodes())["obs"]["x"][:, -1, 0].tolist() == [203, 1003]
    assert rows_of(path, item=kind, fields={"next_obs": None})["reward"].shape == (30,)
    with pytest.raises(rc.InvalidInputError, match=r"no split 'test'.*valid"):
        rows_of(path, split="test")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari(tmp_path, monkeypatch, storage):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes, box = make_episodes([2, 3, 1] * 4, [True, False] * 6), gym.spaces.Box
    spaces = {
        "x": box(-1e4, 1e4, (2,)),
        "pair": gym.spaces.Tuple([gym.spaces.Discrete(9), box(0, 255, (32, 32, 3), np.uint8)]),
    }
    buffers = []
    for each in episodes:
        time = np.arange(len(each["observations"]))
        pixels = np.broadcast_to((time * 50).astype(np.uint8)[:, None, None, None], (len(time), 32, 32, 3))
        buffers.append(
            EpisodeBuffer(
                observations={"x": each["observations"], "pair": (time, pixels)},
                actions=each["actions"],
                rewards=list(each["rewards"]),
                terminations=list(each["terminals"]),
                truncations=list(each["timeouts"]),
                infos={"time": time[:, None]},
            )
        )
    made = minari.create_dataset_from_buffers(
        "toy/count-v0",
        buffers,
        observation_space=gym.spaces.Dict(spaces),
        action_space=gym.spaces.Discrete(200),
        data_format=storage,
    )
    folder, kind = tmp_path / "toy" / "count-v0", rc.Transitions(2)
    for source in (folder, folder / "data", "toy/count-v0", made, made.iterate_episodes()):
        rc.load(client := local(), "t", source, item=kind, fields={"obs": "observations/x"})
        assert_same_tables(client, online(episodes, kind))
    rc.load(client := local(), "t", folder, item=kind, fields={"obs": "observations/x"}, episodes=[1, 10])
    assert_same_tables(client, online([episodes[1], episodes[10]], kind))
    items = rows_of(folder, item=rc.Transitions(), fields={"extras": "infos"})
    time, pixels = items["next_obs"]["pair"]
    assert np.abs(pixels[:, 0, 0, 0] - 50 * time).max() <= 2 and np.array_equal(items["extras"]["time"][:, 0], time)
    with rc.open_dataset(folder) as dataset:
        assert (dataset.format, dataset.num_rows, dataset.num_episodes) == ("minari", 24, 12)
        assert "infos" not in dataset.fields
        assert_same(rows_of(dataset)["next_observations"]["x"], flat(episodes)["next_observations"])


def test_parquet_structs_tensors_dictionaries_and_dotted_names(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
    table = {
        "obs": pa.array([{"x": [i, i], "more": {"y": i / 2}} for i in range(3)]),
        "obs.image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "task": pa.array(["a", "b", "a"]).dictionary_encode(),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    obs = {"x": np.arange(3).repeat(2).reshape(3, 2), "more": {"y": np.arange(3) / 2}}
    assert_same(rows_of(tmp_path / "a.parquet"), {"obs": obs, "obs.image": images, "task": np.array([*"aba"], object)})


def test_a_wide_parquet_file_is_read_a_column_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 10)
    data = {f"x{index}": np.arange(30 * index).reshape(30, index) for index in range(1, 20)}
    data.update(flag=np.arange(30) % 3 == 0, text=np.arange(30).astype(str).astype(object))
    assert_same(rows_of(save(tmp_path / "a.parquet", data)), data)


def test_a_folder_of_parquet_files_from_pandas_loads_in_the_order_of_their_numbers(tmp_path):
    for index in (10, 2, 1):
        frame = pd.DataFrame({"x": [index] * 3, "v": list(np.ones((3, 2)))}, index=[5, 3, 9])
        frame.to_parquet(tmp_path / f"part-{index}.parquet")
    assert_same(rows_of(tmp_path), {"x": np.repeat([1, 2, 10], 3), "v": np.ones((9, 2))})
    assert_same(rows_of(frame[["x"]]), {"x": np.array([1, 1, 1])})


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([1.0, None], "missing values"),
        ([[[1]], [[1], [1, 2]]], "uneven"),
        ([[1], None], "missing values"),
        (np.zeros(2, "datetime64[s]"), "has type timestamp"),
    ],
)
def test_a_parquet_column_that_is_no_array_is_refused_unless_left_out(tmp_path, column, cause):
    pq.write_table(pa.table({"bad": column, "x": [1, 2]}), tmp_path / "a.parquet")
    with pytest.raises(rc.InvalidInputError, match=f"a.parquet: column bad.*{cause}"):
        rows_of(tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet", fields={"x": "x"})["x"].tolist() == [1, 2]


def test_npy_files_and_a_wrong_suffix(tmp_path):
    np.save(tmp_path / "a.npy", array := np.asfortranarray(np.arange(12).reshape(4, 3)))
    assert_same(rows_of((tmp_path / "a.npy").rename(tmp_path / "a.dat")), array)


@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".parquet", ".npy"])
@pytest.mark.parametrize("kept", [0.1, 0.6, 0.99])
def test_a_truncated_file_is_named(tmp_path, suffix, kept):
    path, array = tmp_path / f"cut{suffix}", np.random.default_rng(0).random((200, 4))
    np.save(path, array) if suffix == ".npy" else save(path, {"x": array})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(rc.InvalidInputError, match=f"cut{suffix}: .*truncated"):
        rc.open_dataset(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps({"obs": [1]}), "pickle"),
        (b"\0\1\2", "format is unknown"),
        (b"\x1f\x8b\x08", "unpack it first"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_other_files_are_refused_with_what_they_are(tmp_path, content, cause):
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(rc.InvalidInputError, match=f"a.npz: .*{cause}"):
        rc.open_dataset(tmp_path / "a.npz")


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        rc.open_dataset(tmp_path / "absent.npz")


@pytest.mark.parametrize("pickled", [{"x": np.ones(3)}, np.array([{}, {}, {}])], ids=["dict", "objects"])
def test_pickled_arrays_are_refused_unless_left_out(tmp_path, pickled):
    np.savez(tmp_path / "a.npz", infos=pickled, x=np.arange(3), seed=7)
    with pytest.raises(rc.InvalidInputError, match=r"a\.npz: array infos holds pickled objects"):
        rc.open_dataset(tmp_path / "a.npz")
    assert rows_of(tmp_path / "a.npz", fields="x").tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_uneven_columns_and_mixed_layouts_are_refused_before_any_write(tmp_path, suffix):
    good, client = without(flat(make_episodes()), "timeouts"), local()
    uneven = {**good, "rewards": good["rewards"][1:]}
    for data, cause in [
        (uneven, "uneven: rewards has 10 rows, but actions has 11"),
        ({"episode_0": good, "episode_1": uneven}, "episode_1: the columns are uneven"),
        ({"episode_0": good, **good}, "ambiguous: beside episodes"),
    ]:
        with pytest.raises(rc.InvalidInputError, match=f"a{suffix}: .*{cause}"):
            rc.load(client, "t", save(tmp_path / f"a{suffix}", data))
    assert client.info("t").num_inserted == 0


def test_file_libraries_are_imported_only_when_needed_and_name_the_extra(tmp_path):
    save(tmp_path / "a.hdf5", {"x": np.arange(3)})
    script = """
import sys, pytest, replay_core as rc
sys.modules.update(h5py=None, pyarrow=None, minari=None)
client = rc.local([rc.Table("t", 9)])
assert rc.load(client, "t", [1, 2]) == rc.export(client, "t", "a.npz") == rc.load(client, "t", "a.npz") == 2
for call, path in [(rc.load, "a.hdf5"), (rc.export, "b.parquet")]:
    with pytest.raises(ImportError, match=r"replay-core\\[datasets\\]"):
        call(client, "t", path)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("chunk_bytes", [2**12, 2**24], ids=["in_pieces", "at_once"])
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_before_any_row_goes_in(tmp_path, monkeypatch, write, chunk_bytes, order):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)
    path = tmp_path / "a.npz"
    write(path, x=np.asarray(np.random.default_rng(0).random((3000, 8)), order=order))
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 4
    path.write_bytes(content)
    with local() as client:
        with pytest.raises(rc.InvalidInputError, match=r"array x.*damaged"):
            rc.load(client, "t", path)
        assert client.info("t").size == 0


def test_the_arrays_of_an_npz_can_be_read_in_turn_and_in_any_order(tmp_path):
    arrays = {"a": np.arange(20_000), "b": -np.arange(20_000)}
    np.savez(tmp_path / "a.npz", **arrays)
    with zipfile.ZipFile(tmp_path / "a.npz") as file, contextlib.ExitStack() as stack:
        opened = {
            name: NpyColumn(functools.partial(file.open, member), member.file_size, name, stack)
            for name, member in zip(arrays, file.infolist())
        }
        for start in (0, 5000, 12_000, 11_999, 3, 19_990, 7000):
            for name, column in opened.items():
                assert column[start : start + 10].tolist() == arrays[name][start : start + 10].tolist()


def items_of(source, **table):
    with local(**table) as client:
        rc.load(client, "t", source)
        return client.get_items("t", client.keys("t")).data


@pytest.mark.parametrize(
    "cells",
    [
        [[1, 2], [3], [4, 5, 6]],  # as many values as if all rows were like the first
        [[], [1], []],
        [[], [[1.5, 2, 3]], [[4, 5, 6], [7, 8, 9]]],
        [[[1], [2]], [[3, 4], [5, 6]], [[7], [8]]],
        [["a", "007"], [], ["é"]],
        [[1, 2]] * 2000 + [[3]],
    ],
    ids=["tokens", "empty", "points", "second axis", "text", "late"],
)
@pytest.mark.parametrize("form", ["parquet", "folder", "table"])
def test_lists_of_different_lengths_are_items_of_those_lengths(tmp_path, cells, form):
    table = pa.table({"x": cells, "even": [[0.5, 1]] * len(cells)})
    pq.write_table(table, tmp_path / "whole.parquet", row_group_size=500)
    (tmp_path / "folder").mkdir()
    pq.write_table(table.slice(0, 1), tmp_path / "folder/0.parquet")
    pq.write_table(table.slice(1), tmp_path / "folder/1.parquet")
    source = {"parquet": tmp_path / "whole.parquet", "folder": tmp_path / "folder", "table": table}[form]
    assert [item["x"].tolist() for item in items_of(source)] == cells
    with rc.open_dataset(source) as dataset:
        assert None in dataset.fields["x"].shape and dataset.fields["even"].shape == (2,)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "x,y\n1,a\n2,b\n"),
        ("a.csv", "\ufeffx;y\r\n1;a\r\n2;b\r\n"),
        ("a.txt", "x\ty\n1\ta\n2\tb\n"),
        ("a.jsonl", '{"x": 1, "y": "a", "z": [1]}\n{"x": 2, "y": "b", "z": [2, 3]}\n'),
    ],
)
def test_a_text_file_is_refused_with_two_lines_that_load_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    with local() as client:
        with pytest.raises(rc.InvalidInputError) as refusal:
            rc.load(client, "t", tmp_path / name)
        _, *lines = str(refusal.value).splitlines()
        assert len(lines) == 2
        exec("\n".join(map(str.strip, lines)), {"rc": rc, "client": client, "table": "t"})
        rows = client.get("t", client.keys("t")).data
    assert (rows["x"].tolist(), rows["y"].tolist()) == ([1, 2], ["a", "b"])


def test_a_tfds_folder_is_refused_with_the_lines_that_load_it(tmp_path):
    version = tmp_path / "bridge" / "0.1.0"
    version.mkdir(parents=True)
    shard = version / "bridge-train.tfrecord-00000-of-00001"
    shard.write_bytes(b"\x80\0\0\0\0\0\0\0")
    (version / "dataset_info.json").write_text("{}")
    for source in (tmp_path / "bridge", version, shard):
        with pytest.raises(rc.InvalidInputError, match=r"tfds\.builder_from_directory\(.*0\.1\.0'\)"):
            rc.open_dataset(source)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_a_series_of_shards_must_be_whole_unless_its_files_are_listed(tmp_path, suffix):
    write = pq.write_table if suffix == ".parquet" else feather.write_feather
    paths = [tmp_path / f"train-{index:05}-of-00003{suffix}" for index in range(3)]
    for index, path in enumerate(paths):
        write(pa.table({"x": [index], "nest": [{"a": [index, 1], "b": "text"}]}), path)
    assert rows_of(tmp_path)["nest"]["a"].tolist() == [[0, 1], [1, 1], [2, 1]]
    paths.pop(1).unlink()
    with pytest.raises(rc.InvalidInputError, match=r"only 2 of the files train-\*-of-00003"):
        rows_of(tmp_path)
    assert rows_of(paths)["x"].tolist() == [0, 2]


def test_demonstrations_are_held_to_the_counts_in_their_attributes(tmp_path):
    path = tmp_path / "a.hdf5"
    with h5py.File(path, "w") as file:
        for index in (0, 2):
            file[f"data/demo_{index}/actions"] = file[f"data/demo_{index}/obs"] = np.ones((3, 2))
            file[f"data/demo_{index}"].attrs["num_samples"] = 3
        file["data"].attrs["total"] = 9
    with pytest.raises(rc.InvalidInputError, match=r"total counts 9 steps.*episodes=range\(2\)"):
        rows_of(path)
    assert len(rows_of(path, episodes=range(2))["obs"]) == 6
    with h5py.File(path, "a") as file:
        file["data/demo_2"].attrs["num_samples"] = 6
    with pytest.raises(rc.InvalidInputError, match=r"demo_2: .*6"):
        rc.load(local(), "t", path, item=rc.Steps(), fields={"reward": None})


@pytest.mark.parametrize("first", [0, 1, 2])
def test_groups_of_lists_keep_the_length_of_each_list(tmp_path, first):
    groups = [[[1], [2]], [[3, 4, 5], []], [[6], [7, 8]]]
    groups = groups[first:] + groups[:first]
    pq.write_table(pa.table({"x": groups}), tmp_path / "a.parquet")
    with local() as client, local() as copy:
        rc.load(client, "t", tmp_path / "a.parquet")
        rc.load(copy, "t", client.scan("t", packed=True))
        for each in (client, copy):
            assert each.info("t").signature == {"x": rc.Field((2, None), "int64")}
            assert [
                [part.tolist() for part in group] for group in next(each.scan("t", packed=True)).data["x"]
            ] == groups
        assert client.stats("t")["x"].mean == 4.5


def test_record_batches_stream_in():
    batches = pa.table({"x": [[1, 2], [3, 4], [5, 6]]}).to_batches(2)
    for source in (batches, iter(batches)):
        assert_same(rows_of(source), {"x": np.array([[1, 2], [3, 4], [5, 6]])})
