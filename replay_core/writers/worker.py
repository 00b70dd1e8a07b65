"""A writer's thread: it runs the jobs in order, and inserts the items that they build."""

import functools
import threading
import time
from collections.abc import Callable

import numpy as np

from replay_core.client.inserter import PendingItems
from replay_core.client.state import ClientState
from replay_core.errors import ClosedError
from replay_core.gate import gated
from replay_core.protocol.calls import NO_KEYS, Admission
from replay_core.storage.pool.store import BlobStore
from replay_core.waiting import SLICE, Deadline, TimedLock
from replay_core.writers.jobs import Job, JobQueue

FLUSH_SECONDS = 0.05  # the default `flush_interval`
ABSENT_SECONDS = 5.0  # until a silent server is no longer taken for a slow one
TICK_SECONDS = 0.1  # how often a call that waits for the thread looks at its deadline
_MEMORY_PAUSE_SECONDS = 0.2


class _IgnoreRatio(Exception):
    """Ends a wait for a ratio limiter, so that the items can be offered again as a debt."""


class _JobDeadline(Deadline):
    """Waits for ever, and calls `on_blocked` before each wait for a limiter, when no write is in flight."""

    def __init__(self, cancelled: Callable[[], object], on_blocked: Callable[[], None]) -> None:
        super().__init__("the writer", None, cancelled, persistent=True)
        self._on_blocked = on_blocked

    def next_slice(self, reason: str) -> float:
        seconds = super().next_slice(reason)
        self._on_blocked()
        return seconds


class Worker:
    """A writer's thread, with its jobs and its store.

    It never gives up on a limiter, a server or a lack of memory there. Any other error in a job is final.
    Before each job it delivers what is ahead of that job in the client's queue.
    `collect` is called with `lock` held, once nothing has been submitted for `flush_interval` seconds.
    """

    def __init__(
        self, client: ClientState, collect: Callable[[], None], admission: Admission, flush_interval: float
    ) -> None:
        self.lock = threading.RLock()  # guards `jobs`, the counts of items, and whatever the writer stages
        self.jobs = JobQueue()
        self.turn = TimedLock()  # held during each job, and by a reader that does a job's work itself
        self.store = BlobStore()  # touched only in that turn
        self.inserter = client.backend.inserter(self.store)
        self.is_bulk = admission == Admission.BULK
        self.progress = threading.Condition(self.lock)  # rung when `turns` grows, and when the thread ends
        self.ended = threading.Event()

        # Set by the writer.
        self.place = 0  # in the client's queue, of what the writer has staged
        self.closed = False
        self.settles = False  # after the close, a write in flight is still awaited
        self.may_ignore_ratio = False
        self.on_keys: Callable[[str, np.ndarray], None] | None = None  # told of confirmed items, on the thread

        # Set by the thread.
        self.ident: int | None = None
        self.error: BaseException | None = None
        self.deadline = Deadline("the writer")  # of the running job
        self.table = ""  # of the insert under way
        self.is_blocked = False  # by a limiter
        self.short_of_memory_since: float | None = None
        self.turns = 0  # how often a job has ended, or has had to wait

        self._client = client
        self._backlog = client.backlog
        self._collect = collect
        self._admission = admission
        self._flush_interval = min(flush_interval, threading.TIMEOUT_MAX)
        self._work = threading.Condition(self.lock)
        self.is_idle = False  # nothing is staged, so the timer is off
        self._ignores_ratio = False
        self._keys = NO_KEYS  # of the insert under way; 0 for an item that is yet to go in
        self._confirmed_in_job = 0

    def submit(self, job: Job, nbytes: int, items: int = 0) -> None:
        """Call with `lock` held. `nbytes` count against the buffer until the job ends, and `items` as unconfirmed."""
        self.jobs.add(job, nbytes, items, self.place)
        self.wake()

    def wake(self) -> None:
        """Call with `lock` held. Has the thread look at `jobs`, `closed` and `error`."""
        self._work.notify_all()

    def start_timer(self) -> None:
        """Call with `lock` held, before staging anything while the worker `is_idle`."""
        self._work.notify_all()
        self.is_idle = False

    def confirmed_so_far(self, table: str) -> int:
        """Call with `lock` held. How many items an insert that is under way has put into the table."""
        return int(np.count_nonzero(self._keys)) if table == self.table else 0

    def unconfirmed(self) -> int:
        """Call with `lock` held. Of the items that were submitted."""
        return self.jobs.items - self._confirmed_in_job - int(np.count_nonzero(self._keys))

    def run(self) -> None:
        self.ident = threading.get_ident()
        self._backlog.writer_threads.add(self.ident)
        at_rest = self.deadline
        try:
            while (job := self._next_job()) is not None:
                self.deadline = _JobDeadline(self._is_cancelled, self._on_blocked)
                self._await_place()
                with self.turn.taken(lambda: SLICE):
                    job()
                del job
                self.deadline = at_rest
                with self.lock:
                    self._finish_job()
                    self._note_turn()
        except BaseException as error:
            self.error = None if self.closed else error
        finally:
            self._backlog.writer_threads.discard(self.ident)
            self._note_turn()
            try:
                with self.turn.taken(lambda: SLICE):
                    self.inserter.close()
            finally:
                self.ended.set()

    def _await_place(self) -> None:
        with self.lock:
            place = self.jobs.oldest_place()
        self._outlast_memory_errors(functools.partial(self._backlog.deliver_before, place, self.deadline))
        self.deadline.reason = ""
        self.deadline.unreachable_since = None

    def _next_job(self) -> Job | None:
        with self.lock:
            while not self._has_work():
                if self.is_idle:
                    self._work.wait()
                elif not self._work.wait_for(self._has_work, self._flush_interval):
                    self._collect_or_rest()
            return None if self.closed or self.error else self.jobs.oldest()

    def _has_work(self) -> bool:
        return bool(self.jobs) or self.closed or self.error is not None

    def _collect_or_rest(self) -> None:
        self._collect()
        self.is_idle = not self.jobs
        if self.is_idle:
            self._backlog.entries.pop(self.place, None)

    def _finish_job(self) -> None:
        place = self.jobs.oldest_place()
        self.jobs.finish_oldest()
        if place < min(self.place, self.jobs.oldest_place()):
            self._backlog.entries.pop(int(place), None)
        self._confirmed_in_job = 0

    def _note_turn(self) -> None:
        with self.lock:
            self.turns += 1
            self.progress.notify_all()

    def _is_cancelled(self) -> bool:
        if self.settles:
            absent = self.deadline.unreachable_since
            return absent is not None and time.monotonic() - absent > ABSENT_SECONDS
        return self.closed or self._client.closed

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("the writer is closed")

    def run_here(self, function: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Call a user's function for a reader that does a job's work. If it raises, the writer has failed."""
        threads = self._backlog.writer_threads
        ident = threading.get_ident()
        if ident in threads:  # another writer's thread, which must outlast this failure
            return None

        try:
            threads.add(ident)
            result = function()
            threads.discard(ident)
            return result
        except BaseException as error:
            threads.discard(ident)
            if not isinstance(error, Exception):
                raise
            self._fail(error)
            return None

    @gated
    def _fail(self, error: Exception) -> None:
        with self.lock:
            self.error = error
            self.wake()

    # What jobs call.

    def tidy(self) -> None:
        """A job: tell the service which blobs the writer is done with."""
        self._outlast_memory_errors(lambda: self.inserter.tidy(self.deadline))

    def recall(self, ticket: object) -> int:
        """How many items went in by a reader's `offer_once` with this ticket, if it made one."""
        self._check_open()
        return self.inserter.recall(ticket, self.deadline)

    def end_episodes(self, table: str, ends: np.ndarray) -> None:
        self._check_open()
        self._outlast_memory_errors(lambda: self.inserter.end_episodes(table, ends, self.deadline))

    def put(
        self, table: str, pending: PendingItems, priorities: np.ndarray, streams: np.ndarray | None = None
    ) -> np.ndarray:
        """Insert items of `store`, and return their keys. Empty `priorities` mean the largest live one."""
        self._check_open()
        keys = np.zeros(len(pending), np.int64)
        self.deadline.what = f"insert({len(keys)}) into {table!r}"
        self.table = table
        self._keys = keys

        def put_rest() -> None:
            try:
                self._put_rest(pending, priorities, streams)
            except _IgnoreRatio:
                self._put_rest(pending, priorities, streams)

        try:
            self._outlast_memory_errors(put_rest)
        finally:
            with self.lock:
                self._count_confirmed()
            if self.on_keys:
                self.on_keys(table, keys[keys != 0])
        return keys

    def _put_rest(self, pending: PendingItems, priorities: np.ndarray, streams: np.ndarray | None) -> None:
        """Insert those items that have no key yet."""
        keys = self._keys
        admission = Admission.CONTINUE if self._ignores_ratio else self._admission
        if not keys.any():
            self.inserter.put(self.table, pending, priorities, keys, self.deadline, admission, streams)
            return
        left = np.flatnonzero(keys == 0)
        rest = keys[left]
        if len(priorities):
            priorities = priorities[left]
        if streams is not None:
            streams = streams[left]
        try:
            self.inserter.put(self.table, pending.select(left), priorities, rest, self.deadline, admission, streams)
        finally:
            keys[left] = rest

    def _outlast_memory_errors(self, send: Callable[[], None]) -> None:
        """A write that is refused for lack of memory, or of a thread, has put nothing in. So it is tried again."""
        while True:
            try:
                send()
            except MemoryError as error:
                self.short_of_memory_since = self.short_of_memory_since or time.monotonic()
                self.deadline.reason = str(error) or "out of memory"
                self._note_turn()
            else:
                self.short_of_memory_since = None
                return
            with self.lock:
                self._work.wait_for(lambda: self.closed, _MEMORY_PAUSE_SECONDS)
            self._check_open()

    def _count_confirmed(self) -> None:
        count = int(np.count_nonzero(self._keys))
        self._keys = NO_KEYS
        self._confirmed_in_job += count
        self.is_blocked = False
        self.deadline.reason = ""

    def _on_blocked(self) -> None:
        self._check_open()
        if not len(self._keys):  # no insert is under way, so it is no limiter that is waited for
            return
        if self.may_ignore_ratio and not self._ignores_ratio and self._admission == Admission.ASK:
            self._ignores_ratio = True
            raise _IgnoreRatio
        self.short_of_memory_since = None
        self.is_blocked = True
        self._note_turn()
