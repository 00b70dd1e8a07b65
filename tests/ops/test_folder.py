"""The checkpoint folder's lock, and syncing on file systems and platforms that differ from Linux's own."""

import errno
import fcntl
import os
import stat
import types

import numpy as np
import pytest

import replay_core as rc
from replay_core.checkpoint import files
from tests.ops.tools import python

TABLE = rc.Table("t", 10)
FLOCK = """
import fcntl, sys
file = open(sys.argv[1], "ab")
try:
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print("locked", flush=True)
except BlockingIOError:
    print("refused", flush=True)
sys.stdin.read()
"""


def save_and_restore(folder):
    with rc.local([TABLE], checkpoint_dir=folder) as client:
        client.insert("t", np.arange(3))
        client.checkpoint()
    with rc.local([TABLE], checkpoint_dir=folder) as client:
        return client.info("t").size


def fail_with(code):
    raise OSError(code, os.strerror(code))


def test_the_first_releases_flock_and_ours_keep_each_other_out(tmp_path):
    with python(FLOCK, tmp_path / "keys.lock") as other:
        assert other.stdout.readline() == "locked\n"
        with pytest.raises(rc.CheckpointError, match="in another process"):
            rc.local([TABLE], checkpoint_dir=tmp_path)
    with rc.local([TABLE], checkpoint_dir=tmp_path), python(FLOCK, tmp_path / "keys.lock") as other:
        assert other.stdout.readline() == "refused\n"


def test_a_folder_that_this_process_holds_says_so_under_any_name(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "folder")
    with rc.local([TABLE], checkpoint_dir=tmp_path / "folder") as first:
        for name in ("folder", "link"):
            with pytest.raises(rc.CheckpointError, match=r"in this process: close\(\) the earlier"):
                rc.local([TABLE], checkpoint_dir=tmp_path / name)
        first.checkpoint()
        with python(FLOCK, tmp_path / "folder/keys.lock") as other:
            assert other.stdout.readline() == "refused\n"
    assert save_and_restore(tmp_path / "link") == 3


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_that_cannot_be_synced_works_but_a_failing_disk_does_not(tmp_path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            fail_with(code)

    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EIO:
        with pytest.raises(rc.CheckpointError, match=os.strerror(code)):
            save_and_restore(tmp_path)
    else:
        assert save_and_restore(tmp_path) == 3


@pytest.mark.parametrize(("code", "expected"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"])])
def test_macos_flushes_the_drives_cache_where_it_can(tmp_path, monkeypatch, code, expected):
    syncs = []

    def control(descriptor, command):
        syncs.append(command)
        if code is not None:
            fail_with(code)

    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append("plain"))
    files.write_file(tmp_path / "file", [b"data"])
    assert syncs == expected


def test_a_folder_needs_none_of_what_windows_lacks(tmp_path, monkeypatch):
    real_open = os.open

    def open_files_only(path, *arguments):
        if os.path.isdir(path):
            fail_with(errno.EACCES)
        return real_open(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(files, "sys", types.SimpleNamespace(platform="win32"))
        patch.setattr(os, "open", open_files_only)
        patch.delattr(os, "pwrite")
        assert save_and_restore(tmp_path) == 3
