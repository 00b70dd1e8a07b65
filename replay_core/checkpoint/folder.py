"""A checkpoint folder that one service has to itself."""

import contextlib
import os
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path

from replay_core.checkpoint import files
from replay_core.checkpoint.files import CHECKPOINT_NAME, SEGMENT_NAME, UNFINISHED, DamagedError
from replay_core.checkpoint.segments import SegmentIndex, segments_of
from replay_core.checkpoint.snapshot import save_moment
from replay_core.engine.tables import Tables
from replay_core.engine.variables import Variables
from replay_core.errors import CheckpointError

_LOCK_NAME = "keys.lock"
SPARED = ".keep"  # after a checkpoint's name, that of an empty file which keeps it from being pruned
_held: "weakref.WeakValueDictionary[int, CheckpointFolder]" = weakref.WeakValueDictionary()


class CheckpointFolder:
    """A folder of checkpoints, which one service at a time may use.

    The file `keys.lock` carries the lock, and a bound on all keys that the folder's services have given.
    """

    def __init__(self, path: Path, keep: int) -> None:
        """Lock the folder, which is made if need be. `keep` is the number of good checkpoints that `prune` leaves."""
        self.path = path
        self.segment_index = SegmentIndex()  # what earlier checkpoints here hold, and later ones need not write again
        self.key_bound = 0  # the last that this service has recorded
        self._keep = keep
        self.damaged: set[Path] = set()
        path.mkdir(parents=True, exist_ok=True)
        self._file = os.fdopen(os.open(path / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        try:
            self._lock()
            self._record = self._file.read()
            self._identity = os.fstat(self._file.fileno())
            _held[id(self)] = self
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        import filelock

        if filelock.lock_descriptor(self._file.fileno(), blocking=False):
            return
        if _holder_of(self.path) is None:
            raise CheckpointError(f"the checkpoint folder {self.path} is in use by another service, in another process")
        raise CheckpointError(
            f"the checkpoint folder {self.path} is in use by another service in this process: close() the earlier "
            "rc.local client, or stop() the earlier rc.Server, first. To only read it, use rc.open_checkpoint"
        )

    def set_key_bound(self, bound: int) -> None:
        record = _key_record(bound)
        self._file.seek(0)
        self._file.write(record)  # in place, so that it works on a full disk
        self._record = record
        files.sync_file(self._file.fileno())
        files.sync_folder(self.path)
        self.key_bound = bound

    def write(self, tables: Tables, variables: Variables, proceed: Callable[[], object]) -> tuple[Path, float]:
        """Write a checkpoint. Returns its path, and when its state was taken. `proceed` may raise between blocks."""
        number = max([0, *files.numbered(self.path, CHECKPOINT_NAME), *files.numbered(self.path, SEGMENT_NAME)]) + 1
        path = self.path / f"checkpoint-{number:08}.ckpt"
        segment_path = self.path / f"rows-{number:08}.seg"
        unfinished = path.with_name(path.name + UNFINISHED)
        try:
            files.create_like(unfinished, files.newest_checkpoint(self.path))
            files.sync_folder(self.path)
            manifest, body = save_moment(tables, variables, self.segment_index, segment_path, proceed)
            files.write_file(unfinished, files.checkpoint_parts(manifest, body))
            files.sync_folder(self.path)
            unfinished.replace(path)
            files.sync_folder(self.path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.sweep()
            raise
        return path, manifest["time"]

    def spare(self, checkpoint: Path) -> bool:
        """Keep a checkpoint from being pruned, by this service or a later one. Returns whether it is in this folder."""
        if not checkpoint.exists() or not checkpoint.parent.samefile(self.path):
            return False
        (self.path / (checkpoint.name + SPARED)).touch()
        return True

    def prune(self) -> None:
        """Remove all but the spared and the last `keep` good checkpoints, and the segments that none of those needs."""
        needed: set[str] = set()
        keep = self._keep
        for path in files.numbered(self.path, CHECKPOINT_NAME).values():
            is_spared = path.with_name(path.name + SPARED).exists()
            if not keep and not is_spared:
                path.unlink()
                continue
            try:
                with files.CheckedReader(path) as reader:
                    needed.update(segment.file for segment in segments_of(reader.manifest()["segments"]))
            except DamagedError:
                continue
            keep -= not is_spared and path not in self.damaged
        files.sync_folder(self.path)  # no checkpoint may outlive its segments
        for path in files.numbered(self.path, SEGMENT_NAME).values():
            if path.name not in needed:
                path.unlink()

    def sweep(self) -> None:
        """Remove the files of a save that did not finish. Its checkpoint file is made first and renamed last."""
        for name in os.listdir(self.path):
            if name.endswith(UNFINISHED) and (match := CHECKPOINT_NAME.fullmatch(name.removesuffix(UNFINISHED))):
                (self.path / f"rows-{match[1]}.seg").unlink(missing_ok=True)
                (self.path / name).unlink()

    def close(self) -> None:
        self._file.close()


def _open_folders() -> list[CheckpointFolder]:
    folders = (reference() for reference in _held.valuerefs())
    return [folder for folder in folders if folder is not None and not folder._file.closed]


def _holder_of(path: Path) -> CheckpointFolder | None:
    """What holds that folder in this process, under whichever name."""
    identity = (path / _LOCK_NAME).stat()
    return next((folder for folder in _open_folders() if os.path.samestat(folder._identity, identity)), None)


def key_bound(folder: Path) -> int | None:
    """A number above every key that the folder's services gave.

    It is None if the folder has had no service, and 0 if the record is unreadable.
    """
    try:
        holder = _holder_of(folder)  # Windows lets nobody else read a locked file
        record = (folder / _LOCK_NAME).read_bytes() if holder is None else holder._record
    except FileNotFoundError:
        return None
    except OSError:
        return 0
    if not record:
        return None
    bound = int.from_bytes(record[:8], "little")
    return bound if record == _key_record(bound) else 0


def _key_record(bound: int) -> bytes:
    value = bound.to_bytes(8, "little")
    return value + zlib.crc32(value).to_bytes(4, "little")


def _let_go_in_child() -> None:
    """Close a forked child's copies of the locks, which it would otherwise hold after its parent's death."""
    for folder in _open_folders():
        folder.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
