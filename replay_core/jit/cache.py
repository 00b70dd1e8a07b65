"""Machine code on disk: a file for each kernel, holding a SHA-256 digest and then an object file.

There is no index, and a file appears whole or not at all, so any number of processes can share a folder. A file that
is missing, damaged or unreadable is a miss.
"""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

from replay_core.errors import log
from replay_core.jit import settings

_DIGEST_BYTES = 32


class Cache:
    """The cache's folders. It writes to the first that allows it, and also reads the read-only ones before that."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self.used_folders: set[Path] = set()  # those that hold this process's kernels
        self.write_error: OSError | None = None
        for folder in _candidate_folders():
            self.folders.append(folder)
            self.is_writable = _can_write(folder)
            if self.is_writable:
                break
        self.write_folder = self.folders[-1]

    def read(self, name: str) -> bytes | None:
        for folder in self.folders:
            with contextlib.suppress(OSError):
                content = (folder / f"{name}.nbc").read_bytes()
                code = content[_DIGEST_BYTES:]
                if content[:_DIGEST_BYTES] == _digest(name, code):
                    self.used_folders.add(folder)
                    return code
        return None

    def write(self, name: str, code: bytes) -> None:
        """Store a kernel's code. A failure is only logged, and only the first time."""
        draft = self.write_folder / f"{name}.{secrets.token_hex(8)}.tmp"
        try:
            draft.write_bytes(_digest(name, code) + code)
            draft.replace(draft.with_name(f"{name}.nbc"))
            self.used_folders.add(self.write_folder)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if self.write_error is None:
                self.write_error = error
                log.warning(
                    "kernels cannot be cached, so the next process will compile them again. "
                    "Set NUMBA_CACHE_DIR to a folder that can be written. The cause: %s",
                    error,
                )


def _candidate_folders() -> list[Path]:
    folders = []
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folders.append(Path(chosen, "replay-core"))
    folders.append(Path(__file__).parent / "__pycache__")
    users_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if users_cache.is_absolute():  # a user may have no home
        folders.append(users_cache / "replay-core")
    if settings.CHECK_BOUNDS:
        return [folder / "checked-kernels" for folder in folders]
    return [folder / "kernels" for folder in folders]


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
