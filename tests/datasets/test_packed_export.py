"""An export, and the table that loads it, are about as small as the table that it came from."""

import io
import json
import zipfile

import numpy as np
import pytest

import replay_core as rc
from replay_core.datasets.exports import fetching, packed_archive, stored_steps
from tests.datasets.support import assert_same, assert_same_tables, contents, local, of_every_type
from tests.datasets.test_export import FIXTURES, formats

STACKS = rc.Transitions(3, frame_stack=4)


def record(client, kind=STACKS, steps=40, envs=3, side=84):
    """A dot moves over a background. The fixtures hold what this writes, so it must not change."""
    background = (np.arange(side * side) * 7 % 251).astype(np.uint8).reshape(side, side)

    def frames(time):
        images = np.tile(background, (envs, 1, 1))
        images[np.arange(envs), np.arange(envs), time % side] = 255
        return {"pixels": images, "time": np.full(envs, time)}

    with client.env_writer({"t": kind}, num_envs=envs, autoreset="next_step") as writer:
        writer.reset(frames(0))
        for time in range(1, steps + 1):
            rewards = np.full(envs, float(time % 17 != 1))
            writer.step(np.arange(envs), frames(time), rewards, np.full(envs, time % 17 == 0), np.zeros(envs, bool))
    return client


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(fetching, "PACKED_CHUNK_BYTES", 20_000)


@formats
@pytest.mark.parametrize("kind", [STACKS, rc.Sequences(8, stride=1), rc.Episodes(frame_stack=2)], ids=type)
def test_shared_and_coded_frames_stay_so(tmp_path, suffix, kind, small_chunks):
    client = record(local(), kind)
    stored = client.info("t")
    rc.export(client, "t", path := tmp_path / f"a{suffix}")
    assert path.stat().st_size < 2 * stored.bytes + 70_000
    copy = local(max_bytes=2 * stored.bytes)
    assert rc.load(copy, "t", path) == stored.size
    assert copy.info("t").bytes <= stored.bytes
    assert_same_tables(copy, client)


@formats
def test_the_export_of_a_table_of_steps_is_compressed(tmp_path, suffix):
    client = record(local(), rc.Steps(frame_stack=4))
    rc.export(client, "t", path := tmp_path / f"a{suffix}")
    assert path.stat().st_size < 4 * client.info("t").bytes  # its plain rows take 140 times that
    rc.load(copy := local(), "t", path)
    assert copy.info("t").bytes < 1.5 * client.info("t").bytes
    assert_same(contents(copy).data, contents(client).data)


def test_the_export_of_several_envs_steps_is_described_by_its_own_counts(tmp_path):
    count = rc.export(record(local(), rc.Steps(), side=4), "t", tmp_path / "a.npz")
    with rc.open_dataset(tmp_path / "a.npz") as dataset:
        text = dataset.describe()
    assert f"{count} steps in 9 episodes" in text and "obs/pixels" in text and "no steps" not in text


def test_through_a_service_in_both_directions(serve, tmp_path, small_chunks):
    client = record(serve(rc.Table("t", 1000, sampler=rc.Prioritized())))
    client.update_priorities("t", client.keys("t"), np.arange(client.info("t").size) + 0.5)
    rc.export(client, "t", tmp_path / "a.npz")
    rc.load(copy := serve(rc.Table("t", 1000)), "t", tmp_path / "a.npz")
    assert_same_tables(copy, client)
    assert copy.info("t").bytes <= client.info("t").bytes
    copy.clear("t")
    assert copy.info("t").service_rows == 0


def test_over_shards(tmp_path):
    source = record(local())
    rc.export(source, "t", tmp_path / "a.npz")
    table = rc.Table("t", 100)
    with rc.Server([table]) as a, rc.Server([table]) as b, rc.connect([a.address, b.address]) as client:
        count = rc.load(client, "t", tmp_path / "a.npz")
        assert rc.export(client, "t", tmp_path / "b.npz") == count == source.info("t").size
        rc.load(copy := local(), "t", tmp_path / "b.npz")
        assert_same(contents(copy).data, contents(client).data)


def test_blobs_that_the_writer_has_forgotten_are_written_again(tmp_path, small_chunks, monkeypatch):
    client = record(local())
    rc.export(client, "t", tmp_path / "a.npz")
    monkeypatch.setattr(fetching, "PACKED_CHUNK_BYTES", 1)
    monkeypatch.setattr(packed_archive, "_REMEMBERED_BYTES", 20_000)
    rc.export(client, "t", tmp_path / "b.npz")
    assert (tmp_path / "b.npz").stat().st_size > 2 * (tmp_path / "a.npz").stat().st_size
    rc.load(copy := local(), "t", tmp_path / "b.npz")
    assert_same_tables(copy, client)


def test_coded_frames_of_steps_that_were_forgotten_are_written_again(tmp_path, monkeypatch):
    client = local()
    frames = np.random.default_rng(0).integers(0, 256, (6, 40, 40), np.uint8)[np.arange(31) % 6]
    episode = {"obs": frames, "action": np.arange(30), "reward": np.ones(30)}
    rc.load(client, "t", episode, item=rc.Steps(), compress={"obs": rc.Zstd()})
    rc.export(client, "t", tmp_path / "a.npz")
    monkeypatch.setattr(stored_steps, "_RECENT_BYTES", 5000)
    rc.export(client, "t", tmp_path / "b.npz")
    assert (tmp_path / "b.npz").stat().st_size > (tmp_path / "a.npz").stat().st_size
    rc.load(copy := local(), "t", tmp_path / "b.npz")
    assert_same(contents(copy).data, contents(client).data)


def test_a_packed_export_takes_the_options_of_any_dataset(tmp_path):
    client = record(local())
    items = contents(client).data
    rc.export(client, "t", path := tmp_path / "a.npz")
    rc.load(copy := local(), "t", path, fields={"x": "obs/pixels"}, priorities=lambda rows: rows["x"][:, 0, 0, 1])
    assert_same(contents(copy).data, {"x": items["obs"]["pixels"]})
    rc.load(copy := local(), "t", path, priorities=np.arange(len(items["reward"])))
    assert contents(copy).info.priority.tolist() == list(range(len(items["reward"])))
    rc.load(copy := local(signature={**client.info("t").signature, "action": rc.Field((), "int8")}), "t", path)
    assert_same(contents(copy).data["action"], items["action"].astype(np.int8))
    with pytest.raises(rc.InvalidInputError, match="do not fit"):
        rc.load(local(10), "t", path)


@formats
def test_either_form_can_be_asked_for(tmp_path, suffix):
    (client := local()).insert("t", of_every_type())
    rc.export(client, "t", tmp_path / f"a{suffix}", packed=True)
    rc.load(copy := local(), "t", tmp_path / f"a{suffix}")
    assert_same_tables(copy, client)
    rc.export(client := record(local(), steps=5), "t", tmp_path / "b.npz", packed=False)
    with np.load(tmp_path / "b.npz") as file:
        assert_same(file["obs/pixels"], contents(client).data["obs"]["pixels"])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("has_signature", [False, True])
def test_ragged_items_come_back_as_small(tmp_path, packed, has_signature):
    signature = {"tokens": rc.Field((None,), "int32")}
    client = local(signature=signature)
    for length in range(100, 140):
        client.insert("t", {"tokens": np.arange(length, dtype=np.int32)[None]})
    rc.export(client, "t", tmp_path / "a.npz", packed=packed)
    rc.load(copy := local(signature=signature if has_signature else None), "t", tmp_path / "a.npz")
    assert_same_tables(copy, client)
    assert copy.info("t").bytes < 1.05 * client.info("t").bytes


@formats
def test_version_2_stays_readable(suffix):
    rc.load(client := local(), "t", FIXTURES / f"stacks-v2{suffix}")
    assert_same_tables(client, record(local(), steps=20, envs=2, side=32))


@pytest.mark.parametrize("member", ["chunk.counts", "blob.source", "blob.bytes", "item.layout", "replay_core"])
def test_chunks_that_do_not_add_up_are_refused(tmp_path, member):
    with zipfile.ZipFile(FIXTURES / "stacks-v2.npz") as old, zipfile.ZipFile(tmp_path / "a.npz", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name == f"{member}.json":
                data = json.dumps({**json.loads(data), "chunks": 1})
            elif name == f"{member}.npy":
                np.save(changed := io.BytesIO(), np.load(io.BytesIO(data)) + 1000)
                data = changed.getvalue()
            new.writestr(name, data)
    with pytest.raises(rc.InvalidInputError, match=r"a\.npz: .*(damaged|too few)"):
        rc.load(client := local(), "t", tmp_path / "a.npz")
    assert client.info("t").size == 0
