"""Loading `checkpoint/`, which real Reverb wrote from the program in `oracle/checkpoint.py`."""

import shutil

import pytest

import replay_core as rc
import replay_reverb as reverb
from replay_reverb import _load_checkpoint
from tests.reverb.oracle import checkpoint
from tests.reverb.oracle.support import plain, serving, table


def contents(client):
    with rc.connect(client.server_address) as native:
        batches = {name: native.get_items(name, native.keys(name)) for name in ("replay", "q")}
        return plain({name: [info.priority, data] for name, (info, data) in batches.items()})


@pytest.fixture(scope="module")
def written_here():
    with serving(reverb, *checkpoint.tables(reverb)) as client:
        checkpoint.fill(client)
        return contents(client)


@pytest.mark.parametrize("kept_steps", [1000, 1])
def test_the_items_are_those_that_the_same_program_writes_here(written_here, kept_steps, monkeypatch):
    monkeypatch.setattr(_load_checkpoint, "_KEPT_STEPS", kept_steps)
    with serving(reverb, *checkpoint.tables(reverb)) as client:
        assert reverb.load_checkpoint(client, checkpoint.FOLDER) == {"replay": 9, "q": 2}
        assert contents(client) == written_here


@pytest.mark.timeout(120)
def test_steps_stay_shared_and_a_tight_ratio_does_not_hold_the_load():
    tight = table(reverb, "replay", limiter=reverb.rate_limiters.SampleToInsertRatio(1, 1, 1))
    with serving(reverb, tight, table(reverb, "q")) as client, rc.connect(client.server_address) as native:
        reverb.load_checkpoint(client, checkpoint.FOLDER)
        assert native.info("replay").size == 9 and tight.can_insert(1)
        assert 12 * 2000 < native.info("replay").bytes < 14 * 2000


@pytest.mark.parametrize("name", ["items.tfrecord", "chunks.tfrecord"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:], lambda _: b""])
def test_a_damaged_file_is_refused_before_anything_goes_in(tmp_path, name, damage):
    shutil.copytree(checkpoint.FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with serving(reverb, *checkpoint.tables(reverb)) as client:
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            reverb.load_checkpoint(client, tmp_path)
        assert [info.current_size for info in client.server_info().values()] == [0, 0]


def test_a_wrong_folder_or_a_missing_table_is_named(tmp_path):
    with serving(reverb) as client:
        with pytest.raises(FileNotFoundError, match="no DONE"):
            reverb.load_checkpoint(client, tmp_path)
        with pytest.raises(ValueError, match=r"\['replay'\]"):
            reverb.load_checkpoint(client, checkpoint.FOLDER)
        assert client.server_info()["q"].current_size == 0


def test_a_server_does_not_start_empty_on_reverbs_folder(tmp_path):
    shutil.copytree(checkpoint.FOLDER, tmp_path / "2024-05-01")
    with pytest.raises(ValueError, match="load_checkpoint"):
        reverb.Server([table(reverb)], checkpointer=reverb.checkpointers.DefaultCheckpointer(str(tmp_path)))
