"""A writer's thread: it runs the jobs in order, and inserts the items that they build."""

import collections
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_core.client.inserter import PendingItems
from replay_core.client.state import ClientState
from replay_core.errors import ClosedError, WaitTimeoutError
from replay_core.gate import gated
from replay_core.protocol.calls import NO_KEYS, Admission
from replay_core.storage.pool.store import BlobStore
from replay_core.waiting import SLICE, Deadline, TimedLock

ABSENT_SECONDS = 5.0  # until a silent server is no longer taken for a slow one
_MEMORY_PAUSE_SECONDS = 0.2
_JOB_BYTES = 1024  # what a job's Python objects cost, roughly


class WriterJob(NamedTuple):
    """Work that a writer has handed to its thread."""

    run: Callable[[], None]
    nbytes: int  # they count against the writer's buffer until it ends
    place: int  # of its writes, in the client's queue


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
    """

    def __init__(self, client: ClientState, admission: Admission, flush_interval: float) -> None:
        self.lock = threading.RLock()  # guards the jobs, the counts, and whatever the writer stages
        self.changed = threading.Condition(self.lock)  # the thread waits here for work, and others for the thread
        self.turn = TimedLock()  # held during each job, and by a reader that does a job's work itself
        self.store = BlobStore()  # touched only in that turn
        self.inserter = client.backend.inserter(self.store)
        self.is_bulk = admission == Admission.BULK
        self.jobs: collections.deque[WriterJob] = collections.deque()  # the unfinished ones, oldest first
        self.nbytes = 0  # of those
        self.is_idle = False  # nothing is staged, so the timer is off

        # Set by the writer.
        self.place = 0  # in the client's queue, of what the writer has staged
        self.closed = False
        self.settles = False  # after the close, a write in flight is still awaited
        self.may_ignore_ratio = False
        self.on_keys: Callable[[np.ndarray], object] | None = None  # told of confirmed items, on the thread

        # Set by the thread.
        self.error: BaseException | None = None
        self.deadline = Deadline("the writer")  # of the running job
        self.table = ""  # of the insert under way
        self.keys = NO_KEYS  # of that insert; 0 for an item that is yet to go in
        self.confirmed = 0  # the items of earlier inserts
        self.is_blocked = False  # by a limiter
        self.short_of_memory_since: float | None = None
        self.finished = 0  # jobs
        self.turns = 0  # how often a job has ended, or has had to wait

        self._client = client
        self._backlog = client.backlog
        self._admission = admission
        self._flush_interval = min(flush_interval, threading.TIMEOUT_MAX)

    def submit(self, run: Callable[[], None], nbytes: int = 0) -> None:
        """Add a job. Call with `lock` held, inside the gate."""
        self.jobs.append(WriterJob(run, nbytes + _JOB_BYTES, self.place))
        self.nbytes += nbytes + _JOB_BYTES
        self.changed.notify_all()

    def oldest_place(self) -> float:
        """The place of the oldest job, or infinity if there is none. Call with `lock` held."""
        return self.jobs[0].place if self.jobs else math.inf

    def is_busy(self) -> bool:
        """Whether it has jobs, or has ended. If not, a reader may do its work."""
        return bool(self.jobs) or self.closed or self.error is not None

    def run(self, collect: Callable[[], None]) -> None:
        """Run jobs until the close. `collect` is called with `lock` held, after `flush_interval` without a job.

        It is not kept, since that cycle would leave a closed writer's memory to the garbage collector.
        """
        self._backlog.writer_threads.add(threading.get_ident())
        try:
            while self._await_job(collect):
                self._run_job(self.jobs[0])
        except BaseException as error:
            self.error = None if self.closed else error
        finally:
            self._backlog.writer_threads.discard(threading.get_ident())
            self._note_turn()
            with self.turn.taken(lambda: SLICE):
                self.inserter.close()

    def _await_job(self, collect: Callable[[], None]) -> bool:
        """Block until there is a job. Returns False once the thread is to end."""
        with self.lock:
            while not self.is_busy():
                if self.is_idle:
                    self.changed.wait()
                elif not self.changed.wait_for(self.is_busy, self._flush_interval):
                    collect()
                    self.is_idle = not self.jobs
                    if self.is_idle:
                        self._backlog.entries.pop(self.place, None)
            return not self.closed and self.error is None

    def _run_job(self, job: WriterJob) -> None:
        deadline = self.deadline = _JobDeadline(self._is_cancelled, self._on_blocked)
        self.retry(self._backlog.deliver_before, job.place, deadline)
        deadline.reason = ""
        deadline.unreachable_since = None
        with self.turn.taken(lambda: SLICE):
            job.run()
        self.deadline = Deadline("the writer")
        with self.lock:
            self.jobs.popleft()
            self.nbytes -= job.nbytes
            self.finished += 1
            if job.place < min(self.place, self.oldest_place()):
                self._backlog.entries.pop(job.place, None)
            self._note_turn()

    def _note_turn(self) -> None:
        with self.lock:
            self.turns += 1
            self.changed.notify_all()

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
            self.changed.notify_all()

    # What jobs call.

    def retry(self, send: Callable[..., Any], *arguments: Any) -> Any:
        """Make a write. One that is refused for lack of memory, or of a thread, has put nothing in, and is repeated."""
        while True:
            self._check_open()
            try:
                result = send(*arguments)
            except MemoryError as error:
                self.short_of_memory_since = self.short_of_memory_since or time.monotonic()
                self.deadline.reason = str(error) or "out of memory"
                self._note_turn()
            else:
                self.short_of_memory_since = None
                return result
            with self.lock:
                self.changed.wait_for(lambda: self.closed, _MEMORY_PAUSE_SECONDS)

    def tidy(self) -> None:
        """A job: tell the service which blobs the writer is done with."""
        self.retry(self.inserter.tidy, self.deadline)

    def put(self, table: str, pending: PendingItems, priorities: np.ndarray, streams: np.ndarray | None = None) -> None:
        """Insert items of `store`. Empty `priorities` mean the largest live one."""
        self.deadline.what = f"insert({len(pending)}) into {table!r}"
        self.table = table
        keys = self.keys = np.zeros(len(pending), np.int64)
        try:
            self.retry(self._put_rest, pending, priorities, streams)
        except WaitTimeoutError:  # from `_on_blocked`
            self.retry(self._put_rest, pending, priorities, streams)
        finally:
            with self.lock:
                self.confirmed += int(np.count_nonzero(keys))
                self.keys = NO_KEYS
                self.is_blocked = False
                self.deadline.reason = ""
            if self.on_keys:
                self.on_keys(keys[keys != 0])

    def _put_rest(self, pending: PendingItems, priorities: np.ndarray, streams: np.ndarray | None) -> None:
        """Insert those items that have no key yet."""
        keys = self.keys
        if not keys.any():
            self.inserter.put(self.table, pending, priorities, keys, self.deadline, self._admission, streams)
            return
        left = np.flatnonzero(keys == 0)
        rest = keys[left]
        if len(priorities):
            priorities = priorities[left]
        if streams is not None:
            streams = streams[left]
        try:
            self.inserter.put(
                self.table, pending.select(left), priorities, rest, self.deadline, self._admission, streams
            )
        finally:
            keys[left] = rest

    def _on_blocked(self) -> None:
        self._check_open()
        if not len(self.keys):  # no insert is under way, so it is no limiter that is waited for
            return
        if self.may_ignore_ratio and self._admission == Admission.ASK:
            self._admission = Admission.CONTINUE
            raise WaitTimeoutError("the wait for the ratio limiter is over, and the items are offered again as a debt")
        self.short_of_memory_since = None
        self.is_blocked = True
        self._note_turn()
