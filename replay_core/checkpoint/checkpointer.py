"""An engine's life with its checkpoints: starting from one, and saving when asked, on an interval and at the end."""

import _thread
import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from replay_core import exiting
from replay_core.checkpoint import files
from replay_core.checkpoint.folder import CheckpointFolder, key_bound
from replay_core.checkpoint.restore import RestoreResult
from replay_core.checkpoint.restore import restore as restore_from
from replay_core.engine.engine import FIRST_CLOCK_KEY, Engine
from replay_core.engine.memory import check_signature
from replay_core.errors import (
    CheckpointError,
    ClosedError,
    InvalidInputError,
    ReentrantCallError,
    WaitTimeoutError,
    log,
)
from replay_core.gate import gated, handle_signals, is_closed, on_main_thread, refuse_reentry
from replay_core.limits import check_float, check_int, check_path
from replay_core.spec.table import Table
from replay_core.threads import NoThreadError, Task, start_thread
from replay_core.waiting import Deadline, TimedLock

PathLike = str | os.PathLike[str]
_KEYS_RESERVED = 2**36  # keys put on record ahead of use: hours of inserts at the highest rate
_KEY_CHECK_SECONDS = 60.0
_TURN_CHECK_SECONDS = 0.05
_dropped: "set[EmbeddedEnding]" = set()  # whose last save is not over


class Checkpointer:
    """Owns an engine and, if there is one, its *home*: the `checkpoint_dir`. It writes one checkpoint at a time.

    A save runs on a thread of its own, so that its caller can time out or be interrupted at any point.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.restored = False
        self.home: CheckpointFolder | None = None
        self.saved_at = time.time()  # when the state of the last checkpoint at home was taken, or else the start
        self.save_seconds = 0.0
        self.failures = 0
        self._spared: Path | None = None  # a checkpoint with items that the restore left out, which no save may remove
        self._saved_revision: object = None  # of what a restart from home would give
        self._closing = threading.Event()
        self._turn = TimedLock()
        self._process = os.getpid()

    @classmethod
    def start(
        cls,
        tables: Iterable[Table],
        checkpoint_dir: PathLike | None,
        interval: float | None,
        keep: int,
        restore: PathLike | None,
        disk_dir: PathLike | None,
    ) -> "Checkpointer":
        """Start a service's engine, from a checkpoint if there is one. `Server` documents the options."""
        seconds = math.inf if interval is None else check_float("checkpoint_interval", interval, 1e-3)
        keep = check_int("keep_checkpoints", keep)
        if interval is not None and checkpoint_dir is None:
            raise InvalidInputError("checkpoint_interval= needs checkpoint_dir=")
        on_disk = None if disk_dir is None else check_path("disk_dir", disk_dir)
        self = cls(Engine(tables, on_disk))
        await_dropped_services()
        try:
            if checkpoint_dir is not None:
                self.home = CheckpointFolder(check_path("checkpoint_dir", checkpoint_dir), keep)
            source = _source_of(restore, self.home)
            found = None if source is None else self._restore(source, on_disk)
            for table in self.engine.tables.values():
                check_signature(table)
            if self.home is not None:
                self._move_in(self.home, found)
                start_thread("checkpoints", self._run, seconds)
        except BaseException as error:
            if self.home is not None:
                self.home.close()
            if isinstance(error, OSError) and not isinstance(error, CheckpointError):
                raise CheckpointError(f"cannot use the checkpoint folder: {error}") from None
            raise
        return self

    def _restore(self, source: Path, disk_dir: Path | None) -> RestoreResult:
        found = restore_from(source, [table.config for table in self.engine.tables.values()], disk_dir)
        engine = self.engine = found.engine
        self.restored = True
        self._spared = found.path if found.notes else None
        recorded = key_bound(found.path.parent)
        # As in a seeded embedded run that starts afresh, keys repeat unless a folder's record forbids it.
        repeats_keys = recorded is None and engine.is_seeded and engine.next_key < FIRST_CLOCK_KEY
        if not repeats_keys:
            engine.skip_keys(max(engine.next_key + _KEYS_RESERVED, recorded or 0))
        return found

    def _move_in(self, home: CheckpointFolder, found: RestoreResult | None) -> None:
        """Check the folder, reserve keys in it, and note whether it has the engine as it is now."""
        home.sweep()
        if found is None and files.numbered(home.path, files.SEGMENT_NAME):
            raise CheckpointError(
                f"{home.path} holds the data of checkpoints whose .ckpt files are missing: "
                "bring those back, or empty the folder to start afresh"
            )
        if (bound := key_bound(home.path)) is not None:
            self.engine.skip_keys(bound)
        home.set_key_bound(self.engine.next_key + _KEYS_RESERVED)
        is_as_saved = found is None
        if found is not None and found.path.parent.samefile(home.path):
            home.damaged = {home.path / path.name for path in found.damaged}
            home.segment_index = found.segment_index
            self.saved_at = found.time
            is_as_saved = bool(found.damaged) or files.newest_checkpoint(home.path) == home.path / found.path.name
        if is_as_saved:
            self._saved_revision = self._revision()

    def _run(self, interval: float) -> None:
        """Save on the interval. Also keep the record of keys ahead, so that none is given again after a crash."""
        due = time.monotonic() + interval
        while not self._closing.wait(min(due - time.monotonic(), _KEY_CHECK_SECONDS)):
            try:
                with self._between_saves("the record of keys"):
                    if self.home is not None and self.engine.next_key + _KEYS_RESERVED // 2 > self.home.key_bound:
                        self.home.set_key_bound(self.engine.next_key + _KEYS_RESERVED)
            except OSError as error:
                log.error("cannot record the keys in use in the checkpoint folder: %s", error)
            if time.monotonic() >= due:
                with contextlib.suppress(CheckpointError, ClosedError):  # `save` has logged it
                    self.save()
                due = time.monotonic() + interval

    def save(self, path: Path | None = None, deadline: Deadline | None = None) -> str:
        """Write a checkpoint, at home or as a self-contained folder, and return its path. The engine may be closed.

        Only the caller's thread logs: a caller that is a signal handler may hold the lock of `logging`.
        """
        self._check_open()
        where = self.folder_for(path)
        started = time.monotonic()
        try:
            saved, prune_error = self._save_apart(where, deadline or Deadline("checkpoint"))
        except (ClosedError, ReentrantCallError, WaitTimeoutError):
            raise
        except Exception as error:
            self.failures += 1
            log.error("the checkpoint in %s failed: %s", where, error, exc_info=not isinstance(error, OSError))
            raise CheckpointError(f"the checkpoint in {where} failed; earlier ones stand: {error}") from None
        self.save_seconds = time.monotonic() - started
        log.info("saved %s in %.2f s", saved, self.save_seconds)
        if prune_error is not None:
            log.warning("cannot remove old checkpoints from %s: %s", where, prune_error)
        return str(saved)

    def folder_for(self, path: Path | None) -> Path:
        if path is not None:
            return path
        if (home := self.home) is None:
            raise CheckpointError(
                "this service has no checkpoint folder: start it with checkpoint_dir=, or, in its own process, "
                "name a folder with checkpoint(path)"
            )
        return home.path

    def _save_apart(self, path: Path, deadline: Deadline) -> tuple[Path, OSError | None]:
        """Run `_save_here` on a thread of its own, once no other save is under way."""
        abandoned = threading.Event()

        def proceed() -> None:
            """Raise if the save is to be abandoned."""
            handle_signals()
            self._check_open()
            if abandoned.is_set() or deadline.is_spent():
                raise WaitTimeoutError(f"{deadline.what} timed out while it was written; earlier checkpoints stand")

        def next_slice() -> float:
            proceed()
            return _TURN_CHECK_SECONDS

        def save_in_turn() -> tuple[Path, OSError | None]:
            with self._turn.taken(next_slice):
                proceed()
                return self._save_here(path, proceed)

        task = Task(save_in_turn)
        try:
            start_thread("checkpoint", task.run)
        except NoThreadError:
            task.run_here()
        try:
            while not task.done.is_set():
                task.done.wait(deadline.next_slice("the tables are being written to disk"))
        finally:
            abandoned.set()
        return task.result()

    def _save_here(self, path: Path, proceed: Callable[[], object]) -> tuple[Path, OSError | None]:
        """Write a checkpoint and remove old ones. Returns its path, and any error that kept those from going."""
        with contextlib.ExitStack() as stack:
            folder = self.home
            if folder is None or not (path == folder.path or (path.exists() and path.samefile(folder.path))):
                if path.is_file():
                    raise CheckpointError("it is a file, and a checkpoint is a folder")
                folder = stack.enter_context(contextlib.closing(CheckpointFolder(path, keep=1)))
                folder.sweep()
            if self._spared is not None and folder.spare(self._spared):
                self._spared = None
            revision = self._revision()  # first, so that a change during the save counts as unsaved
            saved, taken_at = folder.write(self.engine.tables, self.engine.variables, proceed)
            if folder is self.home:
                self.saved_at = taken_at
                self._saved_revision = revision
            elif key_bound(path) is not None:  # it is another service's, whose checkpoints are not ours to remove
                return saved, None
            try:
                folder.prune()
            except OSError as error:
                return saved, error
            return saved, None

    def save_changes(self) -> str | None:
        """Save at home, if there is one and it lacks items, priorities or variables."""
        if self.is_inherited or not self._has_changes():
            return None
        with self._between_saves("the last checkpoint"):  # one under way may have them
            has_changes = self._has_changes()
        return self.save() if has_changes else None

    def _has_changes(self) -> bool:
        return self.home is not None and self._revision() != self._saved_revision

    @gated
    def _revision(self) -> object:
        """A value that changes with items, priorities and variables. A draw changes it only if it uses items up."""
        tables = self.engine.tables
        with tables.lock:
            states = [table.state for table in tables.values()]
            counts = [(each.version, each.num_removed, each.num_sampled if each.max_times else 0) for each in states]
        return counts, {name: each.version for name, each in self.engine.variables.newest.copy().items()}

    def _between_saves(self, what: str) -> TimedLock:
        deadline = Deadline(what)
        return self._turn.taken(lambda: deadline.next_slice("a checkpoint is being written"))

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise ClosedError("the replay service is closed")

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked copy, which must leave the folder alone."""
        return self._process != os.getpid()

    def close(self) -> None:
        """Close the engine, abandon a save that is under way, wait for it to notice, and let go of the folder."""
        if self.is_inherited:
            return
        self.engine.close()
        self._closing.set()
        with self._between_saves("the close of the checkpoint folder"):
            if self.home is not None:
                self.home.close()
                self.home = None


class EmbeddedEnding:
    """Makes the last save of an embedded service, whether its client is closed, dropped, or still open at exit."""

    def __init__(self, checkpointer: Checkpointer, client: object, settle: Callable[[], object]) -> None:
        """`settle` tells the engine which batches have reached their caller. It must not refer to `client`."""
        self._checkpointer = checkpointer
        self._settle = settle
        self._finalizer = weakref.finalize(client, self._note_dropped)
        self._finalizer.atexit = False
        exiting.at_exit(self._save, exiting.Stage.SAVE)

    def _save(self) -> None:
        with contextlib.suppress(ClosedError):  # another thread has ended the service
            self._settle()
        with contextlib.suppress(ClosedError):
            self._checkpointer.save_changes()

    def close(self, save: bool) -> None:
        """End the service, after a last save if asked.

        The first save leaves the tables in use if it fails. A second has what other threads wrote meanwhile.
        """
        if save:
            self._save()
            self._checkpointer.engine.close()
            self._save()
        self._checkpointer.close()
        self._finalizer.detach()
        exiting.cancel(self._save)

    def _note_dropped(self) -> None:
        """End the service here if that is safe, or else on a new thread.

        A finalizer may run on the thread that saves, or within a lock that a save needs. It then can't wait.
        """
        if self._checkpointer.is_inherited:
            return
        _dropped.add(self)
        if on_main_thread() and not is_closed():
            with contextlib.suppress(ReentrantCallError):
                self.finish()
                return
        with contextlib.suppress(RuntimeError):  # with no thread, the save is made at exit
            _thread.start_new_thread(self.finish, ())

    @gated
    def finish(self) -> None:
        """End a service whose client was dropped. Several threads may call it."""
        refuse_reentry()
        try:
            self.close(save=True)
        except CheckpointError as error:
            exiting.note_loss(f"a client was dropped, and its tables could not be saved: {error}")
            self.close(save=False)
        _dropped.discard(self)


def await_dropped_services() -> None:
    """End the services of dropped clients, so that their folders are free and have their last checkpoints."""
    for ending in _dropped.copy():
        ending.finish()


def _source_of(restore: PathLike | None, folder: CheckpointFolder | None) -> Path | None:
    """The checkpoint, or the folder of checkpoints, to start from."""
    if restore is None:
        return folder.path if folder is not None and files.newest_checkpoint(folder.path) else None
    source = check_path("restore", restore)
    if folder is not None and (folder.path / restore).is_file():
        return folder.path / restore
    return source
