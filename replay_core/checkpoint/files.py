"""The two kinds of file in a checkpoint folder: their names, their headers, and checked reading and writing."""

import contextlib
import errno
import json
import os
import re
import struct
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.errors import CheckpointError

FORMAT = 6  # the one that is written; all from the first on are read
_FIRST_FORMAT = 1
CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]{8,18})\.ckpt")
SEGMENT_NAME = re.compile(r"rows-([0-9]{8,18})\.seg")
UNFINISHED = ".unfinished"
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY, errno.EBADF)
_ACCESS_LIST = "system.posix_acl_access"
_MAGIC = b"RPLYCKPT"
_HEADER = struct.Struct("<8sIIQ")  # magic, checksum of the rest and the manifest, format, the manifest's length


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


def numbered(folder: Path, pattern: re.Pattern[str]) -> dict[int, Path]:
    """The files of one kind by number, newest first."""
    matches = filter(None, map(pattern.fullmatch, os.listdir(folder)))
    return dict(sorted(((int(match[1]), folder / match[0]) for match in matches), reverse=True))


def newest_checkpoint(folder: Path) -> Path | None:
    return next(iter(numbered(folder, CHECKPOINT_NAME).values()), None)


def create_like(path: Path, model: Path | None) -> None:
    """Make an empty file that will get the access rights of `model`, if that exists. Until then it is private."""
    path.touch(0o600 if model is not None and model.exists() else 0o666)


def copy_access(model: Path | None, path: Path) -> None:
    """Give a file the owner, group, access list and mode of `model`, if that exists, and never more than it allows."""
    if model is None or sys.platform == "win32" or not model.exists():
        return
    wanted = model.stat()
    for owner, group in (-1, wanted.st_gid), (wanted.st_uid, -1):
        with contextlib.suppress(OSError):  # only a member may set a group, and only root an owner
            os.chown(path, owner, group)
    mode = wanted.st_mode & 0o777
    if path.stat().st_gid != wanted.st_gid:
        mode &= 0o700 | (mode & mode >> 3 & 0o7) * 0o11  # all but the owner get what both group and others had
    elif sys.platform == "linux":
        with contextlib.suppress(OSError):  # most files have no list
            os.removexattr(path, _ACCESS_LIST)
        with contextlib.suppress(OSError):
            os.setxattr(path, _ACCESS_LIST, os.getxattr(model, _ACCESS_LIST))
    with contextlib.suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def write_file(path: Path, parts: Iterable[Any]) -> tuple[int, int]:
    """Write and sync a file, with the access rights of its folder's newest checkpoint. Returns size and checksum."""
    model = newest_checkpoint(path.parent)
    create_like(path, model)
    size = checksum = 0
    with path.open("wb") as file:
        for part in parts:
            size += file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.flush()
        copy_access(model, path)
        sync_file(file.fileno())
    return size, checksum


def sync_file(descriptor: int) -> None:
    """Return once the file would survive a loss of power."""
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the folder's names durable, where that can be asked for: not on Windows, nor on some network mounts."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def checkpoint_parts(manifest: dict[str, Any], body: list[np.ndarray]) -> list[Any]:
    """The bytes of a checkpoint file."""
    checksum = 0
    for part in body:
        checksum = zlib.crc32(part.data, checksum)
    text = json.dumps({**manifest, "body_crc32": checksum}, separators=(",", ":")).encode()
    covered = _HEADER.pack(_MAGIC, 0, FORMAT, len(text))[12:] + text
    return [_HEADER.pack(_MAGIC, zlib.crc32(covered), FORMAT, len(text)), text, *body]


class CheckedReader:
    """Reads a file once, from start to end, keeping its checksum.

    Within `with`, whatever content of the wrong shape leads to is reported as damage.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("rb")
        except FileNotFoundError:
            raise DamagedError(f"{path.name} is missing") from None
        self.name = path.name
        self.left = os.fstat(self._file.fileno()).st_size
        self._checksum = 0

    def __enter__(self) -> "CheckedReader":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._file.close()
        if isinstance(error, (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)):
            raise DamagedError(f"{self.name} is malformed: {error!r:.300}") from None

    def expect(self, nbytes: int) -> None:
        if not 0 <= nbytes <= self.left:
            raise DamagedError(f"{self.name} is cut short")

    def read(self, count: int, dtype: Any = np.uint8, buffer: np.ndarray | None = None) -> np.ndarray:
        """The next `count` entries, in `buffer` if they fit."""
        nbytes = count * np.dtype(dtype).itemsize
        self.expect(nbytes)
        data = np.empty(nbytes, np.uint8) if buffer is None or len(buffer) < nbytes else buffer[:nbytes]
        if self._file.readinto(data.data) != nbytes:
            raise DamagedError(f"{self.name} is cut short")
        self.left -= nbytes
        self._checksum = zlib.crc32(data.data, self._checksum)
        return data.view(dtype)

    def finish(self, checksum: int) -> None:
        if self.left or self._checksum != checksum:
            raise DamagedError(f"{self.name} does not match its checksum")

    def manifest(self) -> Any:
        """Read the start of a checkpoint file. The checksum then starts anew, for the body."""
        header = self.read(_HEADER.size).tobytes()
        magic, checksum, version, length = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise DamagedError(f"{self.name} is not a replay-core checkpoint")
        text = self.read(length).tobytes()
        if zlib.crc32(header[12:] + text) != checksum:
            raise DamagedError(f"{self.name} does not match its checksum")
        if not _FIRST_FORMAT <= version <= FORMAT:
            raise CheckpointError(
                f"{self.name} has format {version}, and this replay-core reads up to {FORMAT}: upgrade it"
            )
        self._checksum = 0
        return json.loads(text)
