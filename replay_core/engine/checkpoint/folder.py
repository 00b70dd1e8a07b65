"""A checkpoint folder that one service has to itself."""

import os
import weakref
import zlib
from pathlib import Path

from replay_core.engine.checkpoint import files
from replay_core.engine.checkpoint.files import CHECKPOINT_NAME, SEGMENT_NAME, UNFINISHED, Damaged
from replay_core.engine.checkpoint.segments import segments_of
from replay_core.errors import CheckpointError

_held: "weakref.WeakSet[Folder]" = weakref.WeakSet()


class Folder:
    """The file `keys.lock` carries the lock, and a bound on all keys that the folder's services have given."""

    def __init__(self, path: Path) -> None:
        if os.name != "posix":
            raise CheckpointError("checkpoint_dir= needs a POSIX system, such as Linux or macOS")
        import fcntl

        self.path = path
        self.damaged: set[Path] = set()
        path.mkdir(parents=True, exist_ok=True)
        self._file = os.fdopen(os.open(path / "keys.lock", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise CheckpointError(f"the checkpoint folder {path} is in use by another service") from None
            raise
        _held.add(self)

    def set_key_bound(self, bound: int) -> None:
        os.pwrite(self._file.fileno(), _key_record(bound), 0)  # in place, so that it works on a full disk
        os.fsync(self._file.fileno())
        files.sync_folder(self.path)

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        return list(files.numbered(self.path, CHECKPOINT_NAME).values())

    def next_paths(self) -> tuple[Path, Path]:
        """For a checkpoint and its segment."""
        number = max([0, *files.numbered(self.path, CHECKPOINT_NAME), *files.numbered(self.path, SEGMENT_NAME)]) + 1
        return self.path / f"checkpoint-{number:08}.ckpt", self.path / f"rows-{number:08}.seg"

    def prune(self, keep: int) -> None:
        """Remove what is older than the last `keep` good checkpoints, and the segments that none of the rest needs."""
        needed: set[str] = set()
        for path in self.checkpoints():
            if not keep:
                path.unlink()
                continue
            try:
                with files.reading(path) as reader, files.decoding(path.name):
                    needed.update(segment.file for segment in segments_of(reader.manifest()["segments"]))
            except Damaged:
                continue
            keep -= path not in self.damaged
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


def key_bound(folder: Path) -> int | None:
    """Above every key that the folder's services gave. None if it has had none, and 0 if the record is unreadable."""
    try:
        record = (folder / "keys.lock").read_bytes()
    except OSError as error:
        return None if isinstance(error, FileNotFoundError) else 0
    bound = int.from_bytes(record[:8], "little")
    return None if not record else bound if record == _key_record(bound) else 0


def _key_record(bound: int) -> bytes:
    value = bound.to_bytes(8, "little")
    return value + zlib.crc32(value).to_bytes(4, "little")


def _let_go_in_child() -> None:
    """A forked child shares its parent's locks, and would hold them after the parent's death."""
    for folder in list(_held):
        folder.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
