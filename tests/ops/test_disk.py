"""Tables whose data lies in `disk_dir`."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.cli.command import main
from tests.core.support import run_python
from tests.steps.support import Counting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="disk_dir needs Linux")
FULL_DISK = """
import resource, sys, warnings, numpy as np, replay_core as rc
server = rc.Server([rc.Table("t", 1000)], disk_dir=sys.argv[1])
client = rc.connect(server.address, same_host=False)
rows = lambda number: np.full((1, 2**18), number, np.int32)
soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, hard))
try:
    for count in range(1000):
        client.insert("t", rows(count))
except rc.OutOfMemoryError as error:
    print(error)
keys = client.keys("t")
assert len(keys) == count > 10 and (client.get("t", keys).data == np.arange(count)[:, None]).all()
client.delete("t", keys[:-1])
client.insert("t", rows(count))
resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
client.insert("t", rows(7).repeat(30, 0))
assert client.get("t", client.keys("t")).data[:, -1].tolist() == [count - 1, count, *[7] * 30]
client.close()
"""
ANONYMOUS = """
import sys, numpy as np, replay_core as rc
anonymous = lambda: next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon"))
tables = [rc.Table("t", 1024)]
client = rc.local(tables, disk_dir=sys.argv[1])
before = anonymous()
for number in range(128):
    keys = client.insert("t", np.full((8, 2**17), number, np.uint8))
client.checkpoint(sys.argv[2])
restored = rc.local(tables, disk_dir=sys.argv[1], restore=sys.argv[2])
assert (restored.get("t", keys).data == 127).all()
print((anonymous() - before) // 1024)
"""


def bytes_on_disk(folder):
    """Of this process's unnamed files there."""
    blocks = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # some other descriptor has been closed
            if os.readlink(link).startswith(str(folder)):
                blocks[link.stat().st_ino] = link.stat().st_blocks
    return 512 * sum(blocks.values())


def test_the_disk_holds_what_the_table_holds_and_has_no_files_to_leave(tmp_path):
    folder = tmp_path / "new" / "data"
    with rc.local([rc.Table("t", 64), rc.Table("other", 1)], disk_dir=folder) as client:
        for number in range(8):
            keys = client.insert("t", np.full((32, 2**18), number, np.uint8))
        client.insert("other", np.arange(1))
        assert (client.get("t", keys).data == 7).all()
        assert 2**24 <= bytes_on_disk(folder) <= 2**25
        assert list(folder.iterdir()) == []
        client.clear("t")
        assert bytes_on_disk(folder) <= 2**22
    assert bytes_on_disk(folder) == 0


def test_steps_are_viewed_written_saved_and_exported_from_a_cold_disk(tmp_path):
    tables = [rc.Table("t", 40, seed=0)]
    results = []
    for name, disk_dir in (("memory", None), ("disk", tmp_path / "data")):
        with rc.local(tables, disk_dir=disk_dir) as client:
            Counting(client, rc.Steps(mutable=["extras/state"]), num_envs=2, length=9).step(30).writer.close()
            if disk := client._backend._engine.store.disk:
                disk._wary_reads = 99  # as after a read that has waited for the disk
            client.update("t", client.keys("t"), {"extras/state": np.arange(40, dtype=np.float32)})
            with client.loader("t", 8, view=rc.Sequences(4), prefetch=True) as loader:
                windows = [next(loader).data for _ in range(3)]
            client.checkpoint(tmp_path / name)
        with rc.open_checkpoint(tmp_path / name, disk_dir=disk_dir) as restored:
            rc.export(restored, "t", tmp_path / f"{name}.npz")
        with rc.local(tables, disk_dir=disk_dir) as loaded:
            rc.load(loaded, "t", tmp_path / f"{name}.npz")
            results.append([*windows, loaded.get("t", loaded.keys("t")).data])
    np.testing.assert_equal(*results)
    assert sorted(results[1][-1]["extras"]["state"]) == list(range(40))


def test_a_full_disk_refuses_the_insert_and_loses_nothing(tmp_path):
    assert f"the disk of disk_dir={str(tmp_path)!r} takes no more data" in run_python(FULL_DISK, str(tmp_path))


def test_filling_saving_and_restoring_take_no_memory_for_the_data(tmp_path):
    assert int(run_python(ANONYMOUS, str(tmp_path / "data"), str(tmp_path / "saved"))) < 32


def test_a_disk_dir_that_cannot_be_used_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rc.InvalidInputError, match=r"cannot keep data in disk_dir=.*file"):
        rc.local([rc.Table("t", 1)], disk_dir=tmp_path / "file")


def test_a_table_that_will_not_fit_its_disk_is_warned_of(tmp_path):
    with pytest.warns(rc.ReplayWarning, match="will not fit on the disk"):
        rc.local([rc.Table("t", 10**7, signature=rc.Field((2**30,), np.uint8))], disk_dir=tmp_path).close()


def test_serve_takes_the_folder_as_a_flag_and_from_its_file(tmp_path, capsys):
    config = tmp_path / "replay.toml"
    config.write_text('[server]\ndisk_dir = "data"\n[tables.t]\nmax_size = 9\n')
    main(["serve", str(config), "--check"])
    assert f"disk_dir = {tmp_path / 'data'}" in capsys.readouterr().out
    main(["serve", str(config), "--check", "--disk-dir", "/elsewhere"])
    assert "disk_dir = /elsewhere" in capsys.readouterr().out
