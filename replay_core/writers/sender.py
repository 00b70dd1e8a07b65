"""The thread behind a writer, with the bounded buffer that feeds it."""

import atexit
import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_core.client.cargo import RowCargo
from replay_core.client.core import Core
from replay_core.engine.calls import Admission
from replay_core.errors import ClosedError, ReplayError, UnavailableError, WaitTimeoutError, log
from replay_core.limits import check_int, check_timeout
from replay_core.storage.parcel import ItemView
from replay_core.storage.store import RowStore
from replay_core.waiting import Patience

FLUSH_SECONDS = 0.05
_LAST_FLUSH_SECONDS = 0.5  # for a writer that is left through an exception, or at exit
_open: "weakref.WeakSet[Sender]" = weakref.WeakSet()


class Sender:
    """Runs a writer's jobs in order. Only jobs touch `store`, in which they build the items that they `put`.

    The thread never gives up on a limiter or a server. It is the writer's calls that time out, and nothing is lost
    when they do. An error in a job is final, and every later call raises it.

    Args:
        collect: Hands over what the writer has staged, through `submit`. It is called on a timer and before a flush,
            with `lock` held.
        unsent: The items that the writer has staged and not yet submitted.
    """

    def __init__(
        self,
        core: Core,
        collect: Callable[[], None],
        unsent: Callable[[], int],
        *,
        max_buffer_bytes: int,
        timeout: float | None,
        admission: Admission = Admission.ASK,
    ) -> None:
        core.check_usable()
        self.core, self.timeout, self._collect, self._unsent = core, check_timeout(timeout), collect, unsent
        self.max_buffer_bytes, self._admission = check_int("max_buffer_bytes", max_buffer_bytes), admission
        self.lock = threading.Lock()  # guards the queue, and whatever the writer stages
        self.store = RowStore()
        self.patience = Patience("the writer")  # of the running job
        self.on_keys: Callable[[str, np.ndarray], None] | None = None  # told of confirmed items, on the thread
        self.closed = False
        self._changed = threading.Condition(self.lock)
        self._jobs: collections.deque[tuple[Callable[[], None], int, int]] = collections.deque()
        self._buffered = self._submitted = self._finished = 0
        self._error: BaseException | None = None
        self._stopping = self._idle = self._tidy_wanted = False
        self._outlet = core.backend.outlet(self.store)
        self._thread = threading.Thread(target=self._run, name="replay-core writer", daemon=True)
        self._thread.start()
        _open.add(self)

    def admit(self) -> None:
        """Call with `lock` held, before staging anything. Raises past errors, and blocks while the buffer is full."""
        if self._error or self.closed or self.patience.unreachable_since or self.core.inherited:
            self._check(self.timeout)
        if self._buffered >= self.max_buffer_bytes:
            self._await(lambda: self._buffered < self.max_buffer_bytes, Patience("the writer's step", self.timeout))
        if self._idle:
            self._idle = False
            self._changed.notify_all()  # starts the timer

    def submit(self, job: Callable[[], None], nbytes: int, items: int) -> None:
        """Call with `lock` held. `nbytes` count against the buffer, and `items` as unconfirmed, until the job ends."""
        self._jobs.append((job, nbytes, items))
        self._buffered += nbytes
        self._submitted += 1
        self._changed.notify_all()

    def put(self, table: str, view: ItemView, priorities: np.ndarray, streams: np.ndarray | None = None) -> np.ndarray:
        """For jobs: insert items of `store`, and return their keys. Empty `priorities` mean the largest live one."""
        keys = np.zeros(len(view.heads), np.int64)
        self.patience.what = f"insert({len(keys)}) into {table!r}"
        try:
            self._outlet.put(table, RowCargo(view), priorities, keys, self.patience, self._admission, streams)
        finally:
            if self.on_keys:
                self.on_keys(table, keys[keys != 0])
        return keys

    def flush(self, timeout: float | None = None, *, allow_pending: int = 0) -> None:
        """Block until all but `allow_pending` of the items staged so far are in their tables."""
        timeout = self.timeout if timeout is None else timeout
        self.core.check_usable()
        with self.lock:
            self._check(None)
            self._collect()
            if allow_pending:
                self._await(lambda: self.unconfirmed() <= allow_pending, Patience("the writer's flush", timeout))
                return
            self.submit(lambda: self._outlet.tidy(self.patience), 0, 0)
            goal = self._submitted
            self._await(lambda: self._finished >= goal, Patience("the writer's flush", timeout))

    def catch_up(self, patience: Patience) -> None:
        """Send what is staged, for a read by the same client. That read may be what a limiter is waiting for."""
        if threading.current_thread() is self._thread:
            return
        with self.lock:
            if self.closed or self._error:
                return
            self._collect()
            goal = self._submitted
            while self._finished < goal and not self._error and not self._stopping:
                if self.patience.reason or patience.cancelled() or time.monotonic() > patience.deadline + 1:
                    return
                self._changed.wait(0.002)

    def unconfirmed(self) -> int:
        return self._unsent() + sum(items for _, _, items in self._jobs)

    def _check(self, timeout: float | None) -> None:
        self.core.check_usable()
        if self._error is not None:
            raise self._error
        if self.closed:
            raise ClosedError("the writer is closed")
        since = self.patience.unreachable_since
        limit = next((each for each in (timeout, self.core.backend.connect_timeout) if each is not None), np.inf)
        if since is not None and time.monotonic() - since >= limit:
            raise UnavailableError(f"the writer gave up after {limit:g} s: {self._explain()}")

    def _explain(self) -> str:
        reason = self.patience.reason and f"{self.patience.what}: {self.patience.reason}"
        return f"{reason or 'the writer is still sending'}; {self.unconfirmed()} items are unconfirmed"

    def _await(self, done: Callable[[], bool], patience: Patience) -> None:
        while not done():
            self._check(None if patience.deadline == np.inf else np.inf)
            try:
                self._changed.wait(min(patience.next_slice(self._explain()), 0.1))
            except WaitTimeoutError as error:
                if self.patience.unreachable_since is None:
                    raise
                raise UnavailableError(str(error)) from None
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            while (job := self._next_job()) is not None:
                self.patience = Patience("the writer", None, lambda: self._stopping, persistent=True)
                job()
                del job
                self.patience = Patience("the writer")
                with self.lock:
                    self._buffered -= self._jobs.popleft()[1]
                    self._finished += 1
                    self._changed.notify_all()
        except BaseException as error:
            with self.lock:
                self._error = None if self._stopping else error
                self._changed.notify_all()
        finally:
            self._outlet.close()

    def _next_job(self) -> Callable[[], None] | None:
        with self.lock:
            while not self._jobs and not self._stopping:
                if self._idle:
                    self._changed.wait()
                elif not self._changed.wait_for(lambda: self._jobs or self._stopping, FLUSH_SECONDS):
                    self._collect()
                    self._idle = not self._jobs
            return None if self._stopping else self._jobs[0][0]

    def close(self, finish: Callable[[], None] = lambda: None, *, failing: bool = False) -> None:
        """Call `finish` with `lock` held, flush, and end the thread.

        If the flush times out the writer stays open, so that nothing is lost. When `failing`, because an exception is
        already on its way, the flush is brief, and its failure is logged.
        """
        if self.closed or self.core.inherited:
            return
        try:
            with self.lock:
                if self._error is None:
                    finish()
            self.flush(_LAST_FLUSH_SECONDS if failing else None)
        except Exception as error:
            if not failing and self._error is None and isinstance(error, TimeoutError):
                raise
            self.stop()
            if not failing:
                raise
            if isinstance(error, ReplayError) and error is not self._error:
                log.warning("the writer was closed with items unsent: %s", error)
        except BaseException:
            self.stop()
            raise
        self.stop()

    def stop(self) -> None:
        """End the thread without flushing."""
        with self.lock:
            self.closed = self._stopping = True
            self._changed.notify_all()
        _open.discard(self)
        if self._thread is not threading.current_thread():
            self._thread.join(0.3 if self._jobs else 5.0)


@atexit.register
def _close_at_exit(*_: Any) -> None:
    for sender in list(_open):
        if not sender.core.closed:
            sender.close(failing=True)
