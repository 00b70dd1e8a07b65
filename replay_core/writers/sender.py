"""The thread behind a writer, with the bounded buffer that feeds it."""

import atexit
import collections
import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from replay_core.client.cargo import RowCargo
from replay_core.client.core import Core
from replay_core.engine.calls import Admission
from replay_core.errors import ClosedError, UnavailableError, WaitTimeoutError, log
from replay_core.limits import check_int, check_timeout
from replay_core.storage.parcel import ItemView
from replay_core.storage.store import BlobStore
from replay_core.waiting import Patience

FLUSH_SECONDS = 0.05
_JOB_BYTES = 1024  # what a job's Python objects cost, roughly
# When no caller is left to report to: how long items may be held up, and how long they may take while they move.
_HELD_SECONDS, _MOVING_SECONDS = 0.3, 10.0
_ABSENT_SECONDS = 5.0  # until a silent server is no longer taken for a slow one
_NO_KEYS = np.empty(0, np.int64)
_open: "weakref.WeakSet[Sender]" = weakref.WeakSet()


class _Overdraw(Exception):
    """Ends a wait for a limiter, so that the items can be offered again on credit."""


class _JobPatience(Patience):
    """Waits for ever, and calls `on_hold` before each wait for a limiter, when no write is in flight."""

    def __init__(self, cancelled: Callable[[], object], on_hold: Callable[[], None]) -> None:
        super().__init__("the writer", None, cancelled, persistent=True)
        self._on_hold = on_hold

    def next_slice(self, reason: str) -> float:
        seconds = super().next_slice(reason)
        self._on_hold()
        return seconds


class Sender:
    """Runs a writer's jobs in order. Only jobs touch `store`, in which they build the items that they `put`.

    The thread never gives up on a limiter or a server. It is the writer's calls that time out, and nothing is lost
    when they do. An error in a job is final, and every later call raises it.

    Args (the functions are called with `lock` held):
        collect: Hands over what the writer has staged, through `submit`. It is called on a timer and before a flush.
        unsent: The items that the writer has staged and not yet submitted.
        finish: Stages the writer's last items, at a close.
        tally: Words the number of unconfirmed items, for a writer that cannot count them as it submits them.
    """

    def __init__(
        self,
        core: Core,
        collect: Callable[[], None],
        unsent: Callable[[], int] = int,
        *,
        max_buffer_bytes: int,
        timeout: float | None,
        admission: Admission = Admission.ASK,
        finish: Callable[[], None] = lambda: None,
        tally: Callable[[], str] | None = None,
    ) -> None:
        core.check_usable()
        self.core, self.timeout = core, check_timeout(timeout)
        self._collect, self._unsent, self._finish, self._tally = collect, unsent, finish, tally
        self.max_buffer_bytes, self._admission = check_int("max_buffer_bytes", max_buffer_bytes), admission
        self.lock = threading.Lock()  # guards the queue, and whatever the writer stages
        self.store = BlobStore()
        self.patience = self._at_rest = Patience("the writer")  # of the running job
        self.on_keys: Callable[[str, np.ndarray], None] | None = None  # told of confirmed items, on the thread
        self.closed = False
        self._changed, self._work = threading.Condition(self.lock), threading.Condition(self.lock)
        self._jobs: collections.deque[tuple[Callable[[], None], int, int]] = collections.deque()
        self._buffered = self._submitted = self._finished = self._items = self._items_done = self._turns = 0
        self._confirmed: collections.Counter[str] = collections.Counter()
        self._table, self._keys = "", _NO_KEYS  # of the insert under way
        self._error: BaseException | None = None
        self._reader: int | None = None  # the thread that last read through the writer's client
        self._idle = self._held = self._settling = self._overdraw = self._on_credit = False
        self._outlet = core.backend.outlet(self.store)
        self._thread = threading.Thread(target=self._run, name="replay-core writer", daemon=True)
        self._thread.start()
        _open.add(self)

    def admit(self) -> None:
        """Call with `lock` held, before staging anything. Raises past errors, and blocks while the buffer is full."""
        if self._error or self.closed or self.patience.unreachable_since or self.core.inherited:
            self.check(self.timeout)
        if self._buffered >= self.max_buffer_bytes:
            self._await(lambda: self._buffered < self.max_buffer_bytes, Patience("the writer's step", self.timeout))
        if self._idle:
            self._idle = False
            self._work.notify()  # starts the timer

    def submit(self, job: Callable[[], None], nbytes: int, items: int = 0) -> None:
        """Call with `lock` held. `nbytes` count against the buffer until the job ends, and `items` as unconfirmed."""
        self._jobs.append((job, nbytes + _JOB_BYTES, items))
        self._buffered += nbytes + _JOB_BYTES
        self._items += items
        self._submitted += 1
        self._work.notify()

    def check(self, timeout: float | None = None) -> None:
        """Call with `lock` held. Raises past errors, and gives up on a server that has been away for `timeout`."""
        self.core.check_usable()
        if self._error is not None:
            raise self._error
        if self.closed:
            raise ClosedError("the writer is closed")
        since, limit = (
            self.patience.unreachable_since,
            self.core.backend.connect_timeout if timeout is None else timeout,
        )
        if since is not None and limit is not None and time.monotonic() - since >= limit:
            raise UnavailableError(f"the writer gave up after {limit:g} s: {self._explain()}")

    def confirmed(self, table: str) -> int:
        """Call with `lock` held. How many items have gone into the table."""
        return self._confirmed[table] + (int(np.count_nonzero(self._keys)) if table == self._table else 0)

    def unconfirmed(self) -> int:
        """Call with `lock` held."""
        return self._unsent() + self._items - self._items_done - int(np.count_nonzero(self._keys))

    def flush(self, timeout: float | None = None, *, allow_pending: int = 0) -> None:
        """Block until all but `allow_pending` of the items staged so far are in their tables."""
        patience = Patience("the writer's flush", self.timeout if timeout is None else timeout)
        with self.lock:
            self.check(math.inf)
            self._collect()
            if allow_pending:
                self._await(lambda: self.unconfirmed() <= allow_pending, patience)
                return
            if not self._jobs or self._jobs[-1][0] != self._tidy:
                self.submit(self._tidy, 0)
            goal = self._submitted
            self._await(lambda: self._finished >= goal, patience)

    def catch_up(self, patience: Patience) -> None:
        """Send what is staged, for a read by the same client, unless a limiter holds it: it may want that very read."""
        reader = threading.get_ident()
        if reader == self._thread.ident:
            return
        with self.lock:
            self._reader = reader
            if self.closed or self._error:
                return
            self._collect()
            goal = self._submitted
        while self._finished < goal:
            turns = self._turns
            # The last read may have made room, which the thread is about to notice.
            if self._held and not self.core.backend.survey([self._table], (), patience)[0].room:
                return
            with self.lock:
                if self._error or self.closed or self._is_not_worth_waiting(patience):
                    return
                if turns == self._turns:
                    self._changed.wait(0.1)

    def _is_not_worth_waiting(self, read: Patience) -> bool:
        now, absent = time.monotonic(), self.patience.unreachable_since
        if absent is not None and now >= min(read.deadline, absent + _ABSENT_SECONDS):
            return True
        return bool(read.cancelled()) or now > read.deadline + 1

    def _explain(self) -> str:
        reason = self.patience.reason and f"{self.patience.what}: {self.patience.reason}"
        count = self._tally() if self._tally else self.unconfirmed()
        return f"{reason or 'the writer is still sending'}; {count} items are unconfirmed"

    def _await(self, done: Callable[[], bool], patience: Patience) -> None:
        while not done():
            self.check(None if patience.deadline == math.inf else math.inf)
            try:
                self._changed.wait(min(patience.next_slice(self._explain()), 0.1))
            except WaitTimeoutError as error:
                if self.patience.unreachable_since is None:
                    raise
                raise UnavailableError(str(error)) from None

    # The thread's side.

    def put(self, table: str, view: ItemView, priorities: np.ndarray, streams: np.ndarray | None = None) -> np.ndarray:
        """For jobs: insert items of `store`, and return their keys. Empty `priorities` mean the largest live one."""
        if self.closed:
            raise ClosedError("the writer is closed")
        keys, patience = np.zeros(len(view.heads), np.int64), self.patience
        patience.what = f"insert({len(keys)}) into {table!r}"
        self._table, self._keys = table, keys
        try:
            admission = max(self._admission, Admission.CONTINUE) if self._on_credit else self._admission
            try:
                self._outlet.put(table, RowCargo(view), priorities, keys, patience, admission, streams)
            except _Overdraw:
                left = np.flatnonzero(keys == 0)
                rest, given = keys[left], priorities[left] if len(priorities) else priorities
                try:
                    self._outlet.put(table, RowCargo(view.select(left)), given, rest, patience, Admission.CONTINUE)
                finally:
                    keys[left] = rest
        finally:
            with self.lock:
                count, self._keys, self._held, patience.reason = int(np.count_nonzero(keys)), _NO_KEYS, False, ""
                self._confirmed[table] += count
                self._items_done += count
            if self.on_keys:
                self.on_keys(table, keys[keys != 0])
        return keys

    def _tidy(self) -> None:
        self._outlet.tidy(self.patience)

    def _on_hold(self) -> None:
        with self.lock:
            if self.closed:
                raise ClosedError("the writer is closed")
            if self._overdraw and not self._on_credit and self._admission == Admission.ASK:
                self._on_credit = True
                raise _Overdraw
            self._held = True
            self._turns += 1
            self._changed.notify_all()

    def _is_cancelled(self) -> bool:
        if self._settling:
            absent = self.patience.unreachable_since
            return absent is not None and time.monotonic() - absent > _ABSENT_SECONDS
        return self.closed or self.core.closed

    def _run(self) -> None:
        try:
            while (job := self._next_job()) is not None:
                self.patience = _JobPatience(self._is_cancelled, self._on_hold)
                job()
                del job
                with self.lock:
                    nbytes, items = self._jobs.popleft()[1:]
                    self.patience, self._buffered = self._at_rest, self._buffered - nbytes
                    self._items, self._items_done = self._items - items, 0
                    self._finished += 1
                    self._turns += 1
                    self._changed.notify_all()
        except BaseException as error:
            with self.lock:
                self._error = None if self.closed else error
                self._changed.notify_all()
        finally:
            self._outlet.close()

    def _next_job(self) -> Callable[[], None] | None:
        with self.lock:
            while not self._jobs and not self.closed:
                if self._idle:
                    self._work.wait()
                elif not self._work.wait_for(lambda: self._jobs or self.closed, FLUSH_SECONDS):
                    self._collect()
                    self._idle = not self._jobs
            return None if self.closed else self._jobs[0][0]

    # Ending.

    def close(self, *, failing: bool = False) -> None:
        """Stage the last items, flush, and end the thread.

        If the flush times out the sender stays open, so that nothing is lost. When `failing`, because an exception is
        already on its way, items that are held up are dropped, and that is logged.
        """
        if self.closed or self.core.inherited:
            return
        try:
            with self.lock:
                # The thread that samples cannot wait for a ratio limiter, which waits for its samples.
                self._overdraw |= self._reader == threading.get_ident()
                if self._error is None and not self.closed:
                    self._finish()
            if failing:
                self._flush_while_moving()
            else:
                self.flush()
        except BaseException as error:
            if isinstance(error, ClosedError) and self.closed:  # by another thread
                return
            if not failing and self._error is None and isinstance(error, TimeoutError):
                raise
            self.stop()
            if not failing or not isinstance(error, Exception):
                raise
            log.warning("the writer was closed with items unsent: %s", error)
        self.stop()

    def _flush_while_moving(self) -> None:
        end = time.monotonic() + _MOVING_SECONDS
        while True:
            try:
                return self.flush(_HELD_SECONDS)
            except TimeoutError:
                if self._error or self.patience.reason or time.monotonic() > end:
                    raise

    def close_in_background(self) -> None:
        """For a writer that was dropped. The garbage collector may call this while its thread holds any lock."""
        if not self.closed and not self.core.inherited:
            with contextlib.suppress(RuntimeError):  # the interpreter is ending, and closes the sender itself
                threading.Thread(target=self._close_quietly, name="replay-core closer", daemon=True).start()

    def _close_quietly(self) -> None:
        while not self.closed:
            try:
                self.close()
            except Exception as error:
                if self._error or not isinstance(error, WaitTimeoutError):
                    log.warning("a writer was dropped with items unsent: %s", error)
                    self.stop()
                else:
                    time.sleep(FLUSH_SECONDS)

    def stop(self, *, settle: bool = False) -> None:
        """End the thread without flushing. With `settle`, a write in flight is awaited, and `on_keys` hears of it."""
        with self.lock:
            self._settling, self.closed = settle, True
            self._work.notify()
            self._changed.notify_all()
        _open.discard(self)
        self.core.remove_writer(self)
        if self._thread is not threading.current_thread():
            self._thread.join(None if settle else 0.2 if self._jobs else _ABSENT_SECONDS)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.close(failing=kind is not None)


@atexit.register
def _close_at_exit() -> None:
    for sender in list(_open):
        if not sender.core.closed:
            sender.close(failing=True)


def _unlock_in_child() -> None:
    """A fork may copy a lock while it is held, and the child must get as far as the error that tells it to spawn."""
    for sender in list(_open):
        sender.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
