"""`checkpoint(path)`, and a checkpoint's timeout."""

import shutil
import threading

import pytest

import replay_core as rc
from replay_core.checkpoint import segments
from tests.core.support import LONG, contents, numbers

TABLES = [rc.Table("t", 100)]


def restored(path):
    with rc.local(TABLES, restore=path) as client:
        return contents(client)


def test_the_folder_holds_all_that_a_restore_needs(tmp_path):
    with rc.local(TABLES, checkpoint_dir=tmp_path / "home") as client:
        client.insert("t", numbers(3))
        client.checkpoint()
        client.insert("t", numbers(3, 5))
        client.checkpoint(tmp_path / "a" / "copy")
        client.insert("t", numbers(5, 6))
        client.checkpoint()
    assert restored(tmp_path / "home") == list(range(6))
    shutil.rmtree(tmp_path / "home")
    assert restored(shutil.move(tmp_path / "a" / "copy", tmp_path / "moved")) == list(range(5))


def test_a_second_save_replaces_the_first_and_spares_other_files(tmp_path):
    (tmp_path / "weights.pt").write_text("mine")
    with rc.local(TABLES) as client:
        client.insert("t", numbers(2))
        client.checkpoint(tmp_path)
        client.insert("t", numbers(2, 3))
        path = client.checkpoint(str(tmp_path))
    assert (len(list(tmp_path.glob("*.ckpt"))), len(list(tmp_path.glob("*.seg")))) == (1, 1)
    assert restored(tmp_path) == restored(path) == [0, 1, 2]
    assert (tmp_path / "weights.pt").read_text() == "mine"


def test_a_services_folder_keeps_its_checkpoints_and_is_refused_while_in_use(tmp_path):
    with rc.local(TABLES) as client:
        with rc.local(TABLES, checkpoint_dir=tmp_path) as owner:
            owner.checkpoint()
            owner.checkpoint(tmp_path)
            with pytest.raises(rc.CheckpointError, match=r"use|holds"):
                client.checkpoint(tmp_path)
        client.checkpoint(tmp_path)
    assert len(list(tmp_path.glob("*.ckpt"))) == 3


def test_a_server_saves_to_a_path_but_its_clients_cannot_name_one(tmp_path):
    with rc.Server(TABLES) as server, rc.connect(server.address) as client:
        client.insert("t", numbers(3))
        with pytest.raises(rc.InvalidInputError, match="cannot name a path"):
            client.checkpoint(tmp_path)
        assert not list(tmp_path.iterdir())
        server.checkpoint(tmp_path)
    assert restored(tmp_path) == [0, 1, 2]


def test_a_file_or_no_path_at_all_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with rc.local(TABLES) as client:
        with pytest.raises(rc.CheckpointError, match="it is a file"):
            client.checkpoint(tmp_path / "file")
        with pytest.raises(rc.InvalidInputError, match="must be a path"):
            client.checkpoint(5.0)
    assert (tmp_path / "file").read_text() == "mine"


def test_an_embedded_checkpoint_times_out_on_a_slow_disk(tmp_path, monkeypatch):
    disk_is_back = threading.Event()
    write_file = segments.write_file
    with rc.local(TABLES, checkpoint_dir=tmp_path) as client:
        client.insert("t", numbers(1))
        client.checkpoint()
        client.insert("t", numbers(1, 2))
        monkeypatch.setattr(segments, "write_file", lambda *given: disk_is_back.wait(LONG) and write_file(*given))
        for _ in range(2):  # the second waits behind the first
            with pytest.raises(rc.WaitTimeoutError, match="checkpoint timed out"):
                client.checkpoint(timeout=0.1)
        assert restored(tmp_path) == [0]
        disk_is_back.set()
        client.checkpoint(timeout=LONG)
    assert restored(tmp_path) == [0, 1]
    assert len(list(tmp_path.glob("*.ckpt"))) == 2
