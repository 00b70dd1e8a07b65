"""Starting an engine from its checkpoints, and saving it on request and on an interval."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from replay_core.engine.checkpoint import files
from replay_core.engine.checkpoint.folder import Folder, key_bound
from replay_core.engine.checkpoint.restore import restore as restore_from
from replay_core.engine.checkpoint.segments import Ledger
from replay_core.engine.checkpoint.snapshot import snapshot_of
from replay_core.engine.config import Table
from replay_core.engine.engine import Engine, key_by_clock
from replay_core.errors import CheckpointError, ClosedError, InvalidInputError, log
from replay_core.limits import check_float, check_int

PathLike = str | os.PathLike[str]
_KEY_LEASE = 2**36  # keys put on record ahead of use: hours of inserts at the highest rate
_LEASE_CHECK_SECONDS = 60.0


class Keeper:
    """Owns an engine and, if there is one, its checkpoint folder."""

    def __init__(
        self,
        tables: Iterable[Table],
        checkpoint_dir: PathLike | None,
        interval: float | None,
        keep: int,
        restore: PathLike | None,
    ) -> None:
        self._interval = math.inf if interval is None else check_float("checkpoint_interval", interval, 1e-3)
        self._keep = check_int("keep_checkpoints", keep)
        if interval is not None and checkpoint_dir is None:
            raise InvalidInputError("checkpoint_interval= needs checkpoint_dir=")
        self.engine, self.restored = Engine(tables), False
        self.saved_at: float | None = None  # by the wall clock, when the last checkpoint's state was taken
        self.started_at, self.save_seconds, self.failures = time.time(), 0.0, 0
        self._ledger, self._key_bound, self._pid = Ledger(), 0, os.getpid()
        self._saving, self._closing = threading.Lock(), threading.Event()
        self._folder: Folder | None = None
        try:
            if checkpoint_dir is not None:
                self._folder = Folder(as_path("checkpoint_dir", checkpoint_dir))
            self._start(restore)
            for table in self.engine.tables.values():
                self.engine.memory.check_signature(table)
        except BaseException as error:
            if self._folder is not None:
                self._folder.close()
            if isinstance(error, OSError) and not isinstance(error, CheckpointError):
                raise CheckpointError(f"cannot use the checkpoint folder: {error}") from None
            raise
        if self._folder is not None:
            self.engine.save = self.save
            threading.Thread(target=self._run, name="replay-core checkpoints", daemon=True).start()

    def _start(self, restore: PathLike | None) -> None:
        folder = self._folder
        source = None if restore is None else as_path("restore", restore)
        if folder is not None:
            if restore is not None and (folder.path / restore).is_file():
                source = folder.path / restore
            elif source is None and folder.checkpoints():
                source = folder.path
        if source is not None:
            found = restore_from(source, [table.config for table in self.engine.tables.values()])
            self.engine, self.restored = found.engine, True
            self.engine.next_key = max(
                self.engine.next_key + _KEY_LEASE, key_by_clock(), key_bound(found.path.parent) or 0
            )
            if folder is not None and found.path.parent.samefile(folder.path):
                self._ledger, self.saved_at = found.ledger, found.time
                folder.damaged = {folder.path / path.name for path in found.damaged}
        if folder is not None:
            folder.sweep()
            if source is None and files.numbered(folder.path, files.SEGMENT_NAME):
                raise CheckpointError(
                    f"{folder.path} holds the rows of checkpoints whose .ckpt files are missing: "
                    "bring those back, or empty the folder to start afresh"
                )
            if (bound := key_bound(folder.path)) is not None:
                self.engine.next_key = max(self.engine.next_key, bound, key_by_clock())
            self._renew_lease(folder)

    def _renew_lease(self, folder: Folder) -> None:
        if self.engine.next_key + _KEY_LEASE // 2 > self._key_bound:
            bound = self.engine.next_key + _KEY_LEASE
            folder.set_key_bound(bound)
            self._key_bound = bound

    def _run(self) -> None:
        due = time.monotonic() + self._interval
        while not self._closing.wait(min(due - time.monotonic(), _LEASE_CHECK_SECONDS)):
            try:
                with self._saving:
                    if self._folder is not None:
                        self._renew_lease(self._folder)
            except OSError as error:
                log.error("cannot record the keys in use in the checkpoint folder: %s", error)
            if time.monotonic() >= due:
                with contextlib.suppress(CheckpointError, ClosedError):  # `save` has logged it
                    self.save()
                due = time.monotonic() + self._interval
        self._let_go(blocking=True)

    def save(self) -> str:
        """Write a checkpoint, and return its path. The engine may be closed."""
        with self._saving:
            self._proceed()
            if self._folder is None:
                raise CheckpointError("this service has no checkpoint folder: start it with checkpoint_dir=")
            folder, started = self._folder, time.monotonic()
            try:
                path = self._write(folder)
            except ClosedError:
                raise
            except Exception as error:
                self.failures += 1
                log.error(
                    "the checkpoint in %s failed: %s", folder.path, error, exc_info=not isinstance(error, OSError)
                )
                raise CheckpointError(f"the checkpoint in {folder.path} failed; earlier ones stand: {error}") from None
            self.save_seconds = time.monotonic() - started
            log.info("saved %s in %.2f s", path, self.save_seconds)
            try:
                folder.prune(self._keep)
            except OSError as error:
                log.warning("cannot remove old checkpoints from %s: %s", folder.path, error)
            return str(path)

    def _write(self, folder: Folder) -> Path:
        path, segment_path = folder.next_paths()
        unfinished = path.with_name(path.name + files.UNFINISHED)
        try:
            unfinished.touch()
            files.sync_folder(folder.path)
            with snapshot_of(self.engine) as snapshot:
                self._ledger.save(snapshot, segment_path, self._proceed)
            manifest = {**snapshot.manifest, "segments": [segment._asdict() for segment in self._ledger.segments]}
            body = [*(slots.view(np.uint8) for slots in snapshot.slots), self._ledger.homes]
            files.write_file(unfinished, files.checkpoint_parts(manifest, body))
            files.sync_folder(folder.path)
            unfinished.replace(path)
            files.sync_folder(folder.path)
        except BaseException:
            with contextlib.suppress(OSError):
                folder.sweep()
            raise
        self.saved_at = snapshot.manifest["time"]
        return path

    def _proceed(self) -> None:
        if self._closing.is_set():
            raise ClosedError("the replay service is closed")

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    def close(self) -> None:
        """Close the engine, abandon a save that is under way, and let go of the folder."""
        if self._pid == os.getpid():
            self._closing.set()
            self.engine.close()
            self._let_go(blocking=True)

    def abandon(self) -> None:
        """`close` for a finalizer, which may run while its own thread holds any lock."""
        if self._pid == os.getpid():
            self._closing.set()
            self._let_go(blocking=False)

    def _let_go(self, blocking: bool) -> None:
        if self._saving.acquire(blocking):
            try:
                folder, self._folder, self.engine.save = self._folder, None, None
                if folder is not None:
                    folder.close()
            finally:
                self._saving.release()


def as_path(name: str, value: PathLike) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value) or "\0" in str(value):
        raise InvalidInputError(f"{name} must be a path, got {value!r}")
    return Path(value).expanduser().absolute()
