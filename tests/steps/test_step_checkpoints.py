"""What saving rows in chunks, and slots in a ring, must get right."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.checkpoint import files, segments, snapshot
from tests.steps.support import Counting, actions
from tests.steps.test_step_services import FORMAT_2, KIND, WINDOWS, everything, fill, table


def split(path):
    """A checkpoint's manifest and body."""
    whole = Path(path).read_bytes()
    end = 24 + struct.unpack_from("<Q", whole, 16)[0]
    return json.loads(whole[24:end]), whole[end:]


def rewrite(path, manifest, body):
    parts = files.checkpoint_parts(manifest, [np.frombuffer(body, np.uint8)])
    Path(path).write_bytes(b"".join(parts))


def test_each_checkpoint_has_the_rows_that_joined_a_saved_chunk(tmp_path):
    with rc.local([table(500)], checkpoint_dir=tmp_path) as client:
        envs = Counting(client, KIND, num_envs=2, length=7).step(150)
        for steps in (1, 1, 2, 0, 9, 200, 1):
            envs.step(steps)
            with rc.open_checkpoint(client.checkpoint()) as restored:
                np.testing.assert_equal(everything(restored), everything(client))


def test_rows_that_arrive_during_a_save_are_in_the_next_one_alone(tmp_path, monkeypatch):
    save = segments.SegmentIndex.save

    def step_and_save(*arguments):
        envs.step(2).writer.flush()
        save(*arguments)

    with rc.Server([table(500)], checkpoint_dir=tmp_path) as server, rc.connect(server.address) as client:
        envs = Counting(client, KIND).step(99)
        before = everything(client)
        with monkeypatch.context() as patch:
            patch.setattr(segments.SegmentIndex, "save", step_and_save)
            first = server.checkpoint()
        for path, expected in ((first, before), (server.checkpoint(), everything(client))):
            with rc.open_checkpoint(path) as restored:
                np.testing.assert_equal(everything(restored), expected)
        assert len(client.keys("t")) == len(before[0]) + 2
        envs.writer.close()


def test_a_table_may_get_its_first_steps_as_a_save_begins(tmp_path, monkeypatch):
    prepare, saved_class = snapshot._prepare_room, snapshot.saved_class

    def prepare_and_step(live, saved):
        room = prepare(live, saved)
        if live.contents.kind is None:
            Counting(client).step(3).writer.close()
        return room

    def slow_saved_class(holds_steps):
        """It may compile kernels, and the service must answer meanwhile."""
        client.info("t", timeout=10)
        return saved_class(holds_steps)

    monkeypatch.setattr(snapshot, "_prepare_room", prepare_and_step)
    monkeypatch.setattr(snapshot, "saved_class", slow_saved_class)
    with rc.Server([table()]) as server, rc.connect(server.address) as client:
        server.checkpoint(tmp_path)
    with rc.open_checkpoint(tmp_path) as restored:
        assert actions(restored) == [0, 1, 2]


def test_a_table_may_outgrow_its_slots_as_a_save_begins(tmp_path, monkeypatch):
    prepare = snapshot._prepare_room

    def prepare_and_insert(live, saved):
        room = prepare(live, saved)
        if not live.size:
            client.insert("t", np.arange(len(room) + 5))
        return room

    monkeypatch.setattr(snapshot, "_prepare_room", prepare_and_insert)
    with rc.Server([rc.Table("t", 10**6)]) as server, rc.connect(server.address) as client:
        server.checkpoint(tmp_path)
        keys = client.keys("t").tolist()
    with rc.open_checkpoint(tmp_path) as restored:
        assert restored.keys("t").tolist() == keys != []


def test_the_unused_part_of_a_chunk_has_nothing_of_evicted_steps(tmp_path):
    with rc.local([rc.Table("t", 128)]) as client:
        Counting(client).step(1001)
        client.checkpoint(tmp_path)
    data = (tmp_path / "rows-00000001.seg").read_bytes()
    kept = range(864, 1002)  # from the start of the oldest chunk
    assert [step for step in range(600, 1002) if np.float32(step).tobytes() in data] == list(kept)


@pytest.mark.parametrize("sampler", [rc.Uniform(), rc.Prioritized(), rc.Fifo(), rc.MaxHeap()])
@pytest.mark.parametrize("steps", [5, 333, 900])
def test_a_restored_table_grows_and_draws_as_the_saved_one(tmp_path, sampler, steps):
    def go_on(client):
        Counting(client, KIND, num_envs=2, length=9).step(200)
        return actions(client, WINDOWS), client.sample("t", 50).data["action"].tolist(), client.info("t").bytes

    with rc.local([rc.Table("t", 1500, sampler=sampler, seed=1)]) as client:
        Counting(client, KIND, num_envs=2, length=7).step(steps)
        if sampler.uses_priorities:
            client.update_priorities("t", client.keys("t"), np.arange(client.info("t").size) % 5)
        with rc.open_checkpoint(client.checkpoint(tmp_path)) as restored:
            assert go_on(restored) == go_on(client)


def test_waiting_steps_become_drawable_when_their_writer_goes_on(tmp_path):
    server = rc.Server([rc.Table("t", 8)], checkpoint_dir=tmp_path)
    with rc.connect(server.address) as client:
        envs = Counting(client, rc.Steps(horizon=4)).step(13)
        assert actions(client) == [5, 6, 7, 8, 9]
        server.stop()
        with rc.Server([rc.Table("t", 8)], port=server.port, checkpoint_dir=tmp_path), pytest.warns(rc.ReplayWarning):
            envs.step(2)
            assert actions(client, rc.Window({"action": [0, 3]})) == [[step, step + 3] for step in range(7, 12)]
            envs.writer.close()


def test_leased_steps_are_saved_as_drawable(tmp_path):
    with rc.local([rc.Table("t", 9, sampler=rc.Fifo(), max_times_sampled=1)]) as client:
        Counting(client).step(6)
        client.sample("t", 1)
        client.sample("t", 2, lease=600)
        with rc.open_checkpoint(client.checkpoint(tmp_path)) as restored:
            assert restored.sample("t", 5, timeout=0).data["action"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("is_old", [False, True])
def test_steps_are_restored_under_other_settings(tmp_path, is_old):
    with rc.local([table()]) as client:
        fill(client)
        source = FORMAT_2 if is_old else client.checkpoint(tmp_path / "saved")
        saved, nbytes = actions(client), client.info("t").bytes
    with rc.local([rc.Table("t", 900, sampler=rc.Lifo())], restore=source, disk_dir=tmp_path) as client:
        assert client.sample("t", 1).data["action"].tolist() == saved[-1:]
        Counting(client, KIND).step(601)
        assert actions(client) == saved + list(range(600))
    with pytest.warns(rc.ReplayWarning, match="keep"):
        client = rc.local([rc.Table("t", 20, max_bytes=nbytes // 2)], restore=source)
    with client:
        kept = actions(client)
        assert 0 < len(kept) < 10 and kept == saved[-len(kept) :] and client.info("t").bytes <= nbytes // 2


def test_a_lower_max_times_sampled_removes_the_steps_that_were_drawn_that_often(tmp_path):
    with rc.local([rc.Table("t", 4, sampler=rc.Lifo())]) as client:
        envs = Counting(client).step(7)
        client.sample("t", 1)
        envs.step(1)
        client.checkpoint(tmp_path)
    with pytest.warns(rc.ReplayWarning, match="keep 3 of its 4"):
        client = rc.local([rc.Table("t", 4, max_times_sampled=1)], restore=tmp_path)
    with client:
        assert actions(client) == [4, 5, 7]


def test_a_chunk_that_two_streams_name_is_refused(tmp_path):
    with rc.local([table()]) as client:
        for _ in range(2):
            Counting(client).step(3)
        path = client.checkpoint(tmp_path)
    manifest, body = split(path)
    end = len(body) - manifest["row_ids"]
    assert manifest["tables"][0]["steps"]["chunks"] == 2
    rewrite(path, manifest, body[: end - 12] + body[end - 24 : end - 12] + body[end:])
    with pytest.raises(rc.CheckpointError, match="shares a chunk"):
        rc.open_checkpoint(path)
