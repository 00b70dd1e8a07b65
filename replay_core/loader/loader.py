"""The loader."""

import atexit
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from replay_core.batch import Batch
from replay_core.client import batches
from replay_core.client.core import Core
from replay_core.engine.calls import Update
from replay_core.errors import ClosedError, InvalidInputError, NotFoundError, ReplayError, WaitTimeoutError, log
from replay_core.limits import check_float, check_int, check_timeout
from replay_core.loader.draws import Draws
from replay_core.loader.epochs import Epochs
from replay_core.loader.shares import Shares
from replay_core.loader.updates import PendingUpdates
from replay_core.waiting import SLICE, Patience

_MAX_PENDING_UPDATES = 1024
_LAST_FLUSH_SECONDS = 2.0
_alive: "weakref.WeakSet[Loader]" = weakref.WeakSet()
_hooked: "weakref.WeakSet[Core]" = weakref.WeakSet()


class Loader:
    """An iterator of batches, each distributed as a direct `sample` made at the moment it is handed over.

    Made by `Client.loader`, which documents the options. An error or a timeout leaves it usable.
    """

    def __init__(
        self,
        core: Core,
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None,
        *,
        beta: float | Callable[[int], float],
        normalize: str,
        prefetch: bool | int | None,
        max_lag: int,
        num_batches: int | None,
        start_step: int,
        timeout: float | None,
        epochs: float | None,
        drop_last: bool,
        seed: int | None,
    ) -> None:
        shares = Shares(table, batch_size)
        self.tables: tuple[str, ...] = shares.tables
        self.batch_shape: tuple[int, ...] = shares.shape
        self.step = check_int("start_step", start_step, 0)  # what `beta` is called with for the next batch
        self._end = math.inf if num_batches is None else self.step + check_int("num_batches", num_batches, 0)
        self._core, self._timeout, self._max_lag = core, check_timeout(timeout), check_int("max_lag", max_lag, 0)
        self._beta = beta if callable(beta) else check_float("beta", beta)
        by_table = batches.wants_floor(normalize)
        if prefetch is not None and not isinstance(prefetch, bool):
            prefetch = check_int("prefetch", prefetch, 0) > 0
        self._source: Draws | Epochs
        if epochs is not None:
            count = epochs if epochs == math.inf else check_int("epochs", epochs)
            self._source = Epochs(core, shares, count, drop_last, seed if seed is None else check_int("seed", seed, 0))
        elif drop_last or seed is not None:
            raise InvalidInputError("drop_last and seed go with epochs=; sampling is seeded by the table")
        else:
            self._source = Draws(core, shares, prefetch, by_table)
        self._what = f"sample({shares.total}) from {', '.join(map(repr, shares.tables))}"
        self._pending, self._rows = PendingUpdates(shares.tables), 0
        self._turn = threading.Lock()  # updates must reach the table in the order given
        closed = self._closed = threading.Event()
        self._cancelled = lambda: closed.is_set() or core.closed
        self._last_flush = weakref.finalize(self, _flush_dropped, core, self._pending)
        core.loaders.add(self)
        _flush_at_exit_too(self)

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        """Blocks until the limiter admits the batch."""
        patience = self._begin(self._what, self._timeout)
        if self._core.writers:
            self._core.catch_up(patience)
        self._take_turn(patience)
        try:
            if self.step >= self._end:
                self._send(self._pending.take(0), patience)
                raise StopIteration
            beta = check_float("beta", self._beta(self.step)) if callable(self._beta) else self._beta
            updates = self._pending.take(self._max_lag)
            try:
                info, block = self._source.next(updates, lambda: self._take_next(updates), beta, patience)
            except StopIteration:
                self._send(self._pending.take(0), patience)
                raise
            except BaseException as error:
                self._save(updates, error, patience)
                raise
            self.step += 1
        finally:
            self._turn.release()
        self._rows += len(info.key)
        batch = Batch(info, block.signature.nest(block.arrays))
        return batch if len(self.batch_shape) == 1 else batches.reshape(batch, block, self.batch_shape)

    def _take_next(self, updates: list[Update]) -> list[Update]:
        """Put the updates that other threads gave during a wait in the place of those that have arrived."""
        updates[:] = self._pending.take(self._max_lag)
        return updates

    def _begin(self, what: str, timeout: float | None) -> Patience:
        if self._closed.is_set():
            raise ClosedError("the loader is closed")
        return self._core.begin(what, timeout, self._cancelled)

    def _take_turn(self, patience: Patience) -> None:
        if not self._turn.acquire(False):
            while not self._turn.acquire(timeout=patience.next_slice("another thread is using the loader")):
                pass

    def _save(self, updates: list[Update], error: BaseException, patience: Patience) -> None:
        """Lose no update to a failed call, but those that are refused themselves and so would be for ever."""
        if isinstance(error, InvalidInputError):
            for update in updates:
                with contextlib.suppress(InvalidInputError):
                    self._core.backend.update([update], patience)
        elif not isinstance(error, (WaitTimeoutError, NotFoundError)):  # a call that waited has delivered its updates
            self._pending.put_back(updates)

    def _send(self, updates: list[Update], patience: Patience) -> None:
        try:
            if updates:
                self._core.backend.update(updates, patience)
        except BaseException as error:
            self._save(updates, error, patience)
            raise

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Take a snapshot of an update, and return without waiting for the service or a device.

        It arrives with the next batch, or at `flush` or `close`.
        """
        if self._closed.is_set():
            raise ClosedError("the loader is closed")
        self._core.check_usable()
        self._pending.add(keys, priorities)
        if len(self._pending) > _MAX_PENDING_UPDATES + self._max_lag:
            self.flush()

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table."""
        patience = self._begin("the loader's flush", self._timeout if timeout is None else timeout)
        self._take_turn(patience)
        try:
            self._send(self._pending.take(0), patience)
        finally:
            self._turn.release()

    @property
    def hit_rate(self) -> float:
        """The share of rows so far that read-ahead had ready."""
        return self._source.rows_kept / max(self._rows, 1)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A `next` that waits in another thread raises `ClosedError`."""
        self._close(self._timeout)

    def _close(self, timeout: float | None) -> None:
        if self._closed.is_set() or self._core.inherited:
            return
        self._closed.set()
        self._last_flush.detach()
        self._source.close()
        if not self._core.closed and (self._pending or self._turn.locked()):
            # A `next` in another thread needs a moment to notice the close, and then gives its updates back.
            self._take_turn(self._core.begin("the loader's close", None if timeout is None else timeout + 2 * SLICE))
            try:
                self._send(self._pending.take(0), self._core.begin("the loader's last flush", timeout))
            finally:
                self._turn.release()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self._close(self._timeout if kind is None else 0.0)
        except ReplayError as error:
            if kind is None:
                raise
            log.warning("the loader's last priority updates were not delivered: %s", error)


def _flush_at_exit_too(loader: Loader) -> None:
    """Exit hooks run newest first, so a new client's hook runs before that of a server started in this process."""
    _alive.add(loader)
    if loader._core not in _hooked:
        _hooked.add(loader._core)
        atexit.unregister(_flush_at_exit)
        atexit.register(_flush_at_exit)


def _flush_at_exit() -> None:
    for loader in list(_alive):
        loader._last_flush()


def _flush_dropped(core: Core, pending: PendingUpdates) -> None:
    """A loader that was never closed still delivers its updates, though not from inside the garbage collector."""

    def flush() -> None:
        try:
            core.backend.update(pending.take(0), core.begin("a dropped loader's flush", _LAST_FLUSH_SECONDS))
        except ReplayError as error:
            log.warning("the loader's last priority updates were not delivered: %s", error)

    if len(pending) and not core.closed and not core.inherited:
        if threading.main_thread().is_alive():
            threading.Thread(target=flush, name="replay-core last flush").start()
        else:  # the interpreter is exiting
            flush()
