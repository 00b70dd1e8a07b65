"""What all writers share: a bounded buffer, a place in the client's queue, the flush and the close."""

import _thread
import abc
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from replay_core import exiting
from replay_core.client.inserter import Rider
from replay_core.client.state import ClientState
from replay_core.errors import (
    ClosedError,
    OutOfMemoryError,
    ReentrantCallError,
    ReplayError,
    UnavailableError,
    WaitTimeoutError,
    log,
)
from replay_core.gate import gated, handle_signals, refuse_reentry, run_locked
from replay_core.limits import check_float, check_int, check_timeout
from replay_core.protocol import calls
from replay_core.protocol.calls import Admission, Update
from replay_core.threads import start_thread
from replay_core.waiting import TICK, Deadline, TimedLock
from replay_core.writers.worker import ABSENT_SECONDS, Worker

Result = TypeVar("Result")
FLUSH_SECONDS = 0.05  # the default `flush_interval`
_SHORT_OF_MEMORY_SECONDS = 5.0  # after which a call without a timeout says so
# While an exception is on its way: how long items may be held up, and how long they may take while they move.
_HELD_SECONDS = 0.3
_MOVING_SECONDS = 10.0
# At exit, counted from the last sign of a consumer.
_BRIEF_SECONDS = 1.5  # until a ratio limiter is passed, and a close that has no items is given up
_EMBEDDED_SECONDS = 3.0  # only a daemon thread could still read
_BUSY_SECONDS = 120.0  # for a job that waits for nothing


class Sender(abc.ABC):
    """The half of a writer that its client and its thread refer to, so that the other half can be collected.

    A subclass stages writes through `stage`, and hands them to the thread in `collect`. The thread never gives up. It
    is the writer's calls that time out, and nothing is lost when they do. An error in a job is final, and every later
    call raises it.

    It is the writer's `QueuedWriter`.
    """

    is_count_exact = True  # or `count_unconfirmed` is an upper bound

    def __init__(
        self,
        client: ClientState,
        writer: object,
        admission: Admission,
        max_buffer_bytes: int,
        flush_interval: float,
        timeout: float | None,
    ) -> None:
        """Start the thread. The sender closes itself once `writer` is dropped."""
        client.check_usable()
        self.client = client
        self.timeout = check_timeout(timeout)
        self.max_buffer_bytes = check_int("max_buffer_bytes", max_buffer_bytes)
        if flush_interval != math.inf:
            flush_interval = check_float("flush_interval", flush_interval)
        self.worker = Worker(client, admission, flush_interval)
        self.lock = self.worker.lock
        self._backlog = client.backlog
        self._is_error_known = False  # a call has raised it, or the client's next one will
        self._last_place = 0  # of a dropped writer's close
        self._last_motion: tuple[object, float] = (None, 0.0)  # at exit: what had been done, and since when
        self._thread = start_thread("writer", self.worker.run, self.collect)
        client.add_writer(self)
        weakref.finalize(writer, self._close_in_background).atexit = False

    @abc.abstractmethod
    def collect(self) -> None:
        """With `lock` held: submit what is staged to the worker. It is called on a timer, and before a flush."""

    @abc.abstractmethod
    def count_unconfirmed(self) -> int:
        """The items that were staged, and are not known to be in their tables."""

    def finish(self) -> None:  # noqa: B027
        """With `lock` held: stage the last items, at a close."""

    def stage(self, change: Callable[..., Result], *arguments: Any) -> Result:
        """Call `change` with `lock` held. Raises past errors first, and blocks while the buffer is full.

        It serves the quickest calls, so it may run outside the gate.
        """
        worker = self.worker
        if worker.error or worker.closed or worker.deadline.unreachable_since or self.client.inherited:
            self.check(self.timeout)
        if worker.nbytes >= self.max_buffer_bytes:
            self._await(lambda: worker.nbytes < self.max_buffer_bytes, Deadline("the writer's step", self.timeout))
        return run_locked(self.lock, self._stage, change, arguments)

    def _stage(self, change: Callable[..., Result], arguments: tuple[Any, ...] = ()) -> Result:
        """With `lock` held: call `change`, whose writes then have a place at the end of the client's queue."""
        worker = self.worker
        backlog = self._backlog
        if backlog.open.get(threading.get_ident()) != worker.place or worker.place not in backlog.entries:
            self._take_place()
        if worker.is_idle:  # start its timer
            worker.changed.notify_all()
            worker.is_idle = False
        return change(*arguments)

    def _take_place(self) -> None:
        """Move to the end of the client's queue. What is staged so far keeps its place."""
        worker = self.worker
        if self._last_place and worker.place == self._last_place:
            return
        if worker.place in self._backlog.entries:
            self._leave_place()
        worker.place = self._last_place or self._backlog.join(self)

    @gated
    def _leave_place(self) -> None:
        worker = self.worker
        self.collect()
        if not worker.jobs or worker.jobs[-1].place != worker.place:
            worker.submit(lambda: None)  # a place is given up with its last job

    def check(self, timeout: float | None = math.inf) -> None:
        """Raise past errors, and give up on a server that has been away for `timeout`."""
        worker = self.worker
        self.client.check_usable()
        refuse_reentry()
        if worker.error is not None:
            self._is_error_known = True
            self._backlog.failures.pop(self, None)  # so none of the client's calls has to raise it
            raise worker.error
        if worker.closed:
            raise ClosedError("the writer is closed")
        since = worker.deadline.unreachable_since
        limit = self.client.backend.connect_timeout if timeout is None else timeout
        if since is not None and limit is not None and time.monotonic() - since >= limit:
            raise UnavailableError(f"the writer gave up after {limit:g} s: {self._explain()}")

    @gated
    def describe(self) -> str:
        """How the writer stands, for its `repr`."""
        if self.worker.error is not None:
            return f"failed with {self.worker.error!r}"
        if self.worker.closed or self.client.inherited:
            return "closed"
        return f"{self._word_count()} items unconfirmed"

    def _explain(self) -> str:
        deadline = self.worker.deadline
        reason = f"{deadline.what}: {deadline.reason}" if deadline.reason else "the writer is still sending"
        return f"{reason}; {self._word_count()} items are unconfirmed"

    def _word_count(self) -> str:
        return f"{'' if self.is_count_exact else 'up to '}{self.count_unconfirmed()}"

    @gated
    def flush(self, timeout: float | None = None, max_pending: int = 0) -> None:
        """Block until all but `max_pending` of the items staged so far are in their tables."""
        worker = self.worker
        deadline = Deadline("the writer's flush", self.timeout if timeout is None else timeout)
        self.check()
        with self.lock:
            self.collect()
            if not max_pending and not (worker.jobs and worker.jobs[-1].run == worker.tidy):
                worker.submit(worker.tidy)
            goal = worker.finished + len(worker.jobs)
        if max_pending:
            self._await(lambda: self.count_unconfirmed() <= max_pending, deadline)
        else:
            self._await(lambda: worker.finished >= goal, deadline)

    def settle(self, what: str, timeout: float | None) -> Deadline:
        """Start a call that comes after the client's earlier work, and block until this writer has sent all its own."""
        self.check()
        deadline = self.client.begin_in_order(what, self.timeout if timeout is None else timeout, ends_lag=False)
        if self.worker.is_blocked and self._backlog.sampling_thread == threading.get_ident():
            raise ReplayError(
                f"{what} needs all items in their tables, and these wait for this thread's own draws: "
                f"{self._explain()}. Draw while client.can_sample, and then call it again"
            )
        with self.lock:
            self.collect()
        self._await(lambda: not self.worker.jobs, deadline)
        return deadline

    def turn(self, what: str, timeout: float | None) -> TimedLock:
        """Take the worker's turn, for `with`, so that the calling thread may work on the writer's store."""
        deadline = Deadline(what, self.timeout if timeout is None else timeout)
        return self.worker.turn.taken(lambda: deadline.next_slice("the writer is still sending"))

    @gated
    def _await(self, is_done: Callable[[], bool], deadline: Deadline) -> None:
        worker = self.worker
        has_deadline = deadline.end < math.inf
        while not is_done():
            if self._backlog.turn.is_mine():
                raise ReentrantCallError()
            self.check(math.inf if has_deadline else None)
            since = None if has_deadline else worker.short_of_memory_since
            if since and time.monotonic() - max(since, deadline.started) > _SHORT_OF_MEMORY_SECONDS:
                raise OutOfMemoryError(f"{self._explain()}, and the writer goes on trying")
            try:
                seconds = min(deadline.next_slice(self._explain()), TICK)
            except WaitTimeoutError as error:
                if worker.deadline.unreachable_since is None:
                    raise
                raise UnavailableError(str(error)) from None
            with self.lock:
                worker.changed.wait_for(lambda: is_done() or worker.error or worker.closed, seconds)

    # What the client's queue calls. `QueuedWriter` describes it. Only an env writer has the first three.

    @property
    def is_quick(self) -> bool:
        return False

    def deliver_at_once(self, place: int) -> bool:
        return False

    def offer(self, place: int, deadline: Deadline, first: Sequence[Update] = (), rider: Rider | None = None) -> bool:
        return False

    def deliver(self, place: int, deadline: Deadline) -> bool:
        """Block until the writes up to this place are in their tables, and return whether they are.

        It does not wait for a limiter, which may be waiting for the caller, nor for memory, which the caller may free.
        """
        worker = self.worker
        if not deadline.persistent and (self.deliver_at_once(place) or self.offer(place, deadline)):
            return True
        with self.lock:
            if not worker.closed and worker.error is None:
                if place == self._last_place:
                    self._stage(self.finish)
                if place == worker.place:
                    self.collect()

        def has_moved() -> bool:
            return worker.turns != turns or worker.closed or worker.error is not None

        while True:
            handle_signals()
            turns = worker.turns
            if worker.closed:
                return True
            if worker.error is not None:
                return self._pass_error_on(worker.error)
            with self.lock:
                if worker.oldest_place() > place:
                    return True
            if self._is_held(deadline):
                return False
            with self.lock:
                if worker.changed.wait_for(has_moved, TICK):
                    continue
            deadline.follow(worker.deadline, "a writer's earlier items", self.client.backend.connect_timeout)

    def _pass_error_on(self, error: BaseException) -> bool:
        """Have the client's next call raise the error. Returns whether one has."""
        if not self._is_error_known:
            self._backlog.failures[self] = error
            self._is_error_known = True
        return self not in self._backlog.failures

    def _is_held(self, deadline: Deadline) -> bool:
        worker = self.worker
        if worker.short_of_memory_since:
            return True
        absent = worker.deadline.unreachable_since
        if absent is not None:  # the other shards serve meanwhile
            return self.client.backend.is_sharded and time.monotonic() >= min(deadline.end, absent + ABSENT_SECONDS)
        # The last read may have made room, which the thread is about to notice.
        return worker.is_blocked and not worker.inserter.has_room(worker.table, deadline)

    # The ways to end.

    @gated
    def close(self, *, failing: bool = False) -> None:
        """Stage the last items, flush, and end the thread.

        If the flush times out or is interrupted the sender stays open, so that nothing is lost. When `failing`, because
        an exception is already on its way, items that are held up are dropped, and that is logged.
        """
        worker = self.worker
        if worker.closed or self.client.inherited:
            return
        refuse_reentry()
        end = time.monotonic() + _MOVING_SECONDS
        while not worker.closed:
            try:
                self._flush_and_stop(_HELD_SECONDS if failing else None)
            except Exception as error:
                if isinstance(error, ClosedError) and worker.closed:  # by another thread
                    return
                is_held = worker.deadline.reason and not worker.short_of_memory_since
                if not failing:
                    if not self._may_pass(error):
                        self.stop()
                    raise
                if not self._may_pass(error) or is_held or time.monotonic() > end:
                    self.stop()
                    log.warning("the writer was closed with items unsent: %s", error)

    def _flush_and_stop(self, timeout: float | None) -> None:
        # The thread that samples cannot wait for a ratio limiter, which waits for its samples.
        if self._backlog.sampling_thread == threading.get_ident():
            self.worker.may_ignore_ratio = True
        if self.worker.error is None:
            with self.lock:
                self._stage(self.finish)
        self.flush(timeout)
        self.stop()

    def _may_pass(self, error: Exception) -> bool:
        """Whether a flush that raised this may yet succeed."""
        return self.worker.error is None and isinstance(error, (TimeoutError, MemoryError))

    def _close_in_background(self) -> None:
        """Close a writer that was dropped. The garbage collector may call this while its thread holds any lock."""
        if not self.worker.closed and not self.client.inherited:
            self._last_place = self._backlog.join(self)
            with contextlib.suppress(RuntimeError, MemoryError):  # then it is closed with its client, or at exit
                _thread.start_new_thread(self._close_quietly, ())

    def _close_quietly(self) -> None:
        """Close, waiting for a limiter for as long as the process lives."""
        while not self._try_to_close(None, lambda error: not isinstance(error, UnavailableError)):
            time.sleep(FLUSH_SECONDS)

    def wind_down(self) -> bool:
        """One short turn of the close at exit. Returns whether the writer is closed, with or without a loss."""
        return self._try_to_close(_HELD_SECONDS, lambda error: self._may_exit_wait())

    def _try_to_close(self, timeout: float | None, is_worth_waiting: Callable[[Exception], bool]) -> bool:
        """A close that has no caller to raise to. Returns False if it is to be tried again."""
        worker = self.worker
        was_error_raised = self._is_error_known and self not in self._backlog.failures
        try:
            if not worker.closed:
                self._flush_and_stop(timeout)
        except Exception as error:
            if self._may_pass(error) and is_worth_waiting(error):
                return False
            # Without items, a close only tidies up, and a server that has gone is no loss.
            if not worker.closed and not was_error_raised and (worker.error or self.count_unconfirmed()):
                exiting.note_loss(f"a writer that was never closed has lost items: {error}")
            self.stop()
        return True

    def _may_exit_wait(self) -> bool:
        """Whether items have gone in lately, or a consumer has read the table that holds them back."""
        worker = self.worker
        unconfirmed = self.count_unconfirmed()
        reads = None
        if worker.is_blocked:
            with contextlib.suppress(ReplayError):
                deadline = Deadline("the writer's look at its table", 0.0)
                reads = self.client.backend.run(calls.describe([worker.table]), deadline)[0].num_sampled
        motion = (worker.finished, unconfirmed, reads)
        if motion != self._last_motion[0]:
            self._last_motion = motion, time.monotonic()
        still = time.monotonic() - self._last_motion[1]
        if still >= _BRIEF_SECONDS:
            worker.may_ignore_ratio = True
        if not (worker.is_blocked or worker.deadline.unreachable_since or worker.short_of_memory_since):
            return still < _BUSY_SECONDS
        if not unconfirmed:
            return still < _BRIEF_SECONDS
        if self.timeout is not None:
            return still < max(self.timeout, _EMBEDDED_SECONDS)
        return still < (_EMBEDDED_SECONDS if self.client.embedded else exiting.PATIENCE_SECONDS)

    @gated
    def stop(self, *, settle: bool = False) -> None:
        """End the thread without flushing. With `settle`, a write in flight is awaited, and `on_keys` hears of it."""
        worker = self.worker
        with self.lock:
            worker.settles = settle
            worker.closed = True
            worker.changed.notify_all()
        self._backlog.remove(self)
        self.client.remove_writer(self)
        if self._thread.ident == threading.get_ident():
            return
        if not settle:
            self._thread.join(2 * TICK if worker.jobs else ABSENT_SECONDS)
        deadline = Deadline("the writer's abort")
        while settle and self._thread.is_alive():
            self._thread.join(deadline.next_slice("a write is in flight"))

    @gated
    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None and issubclass(kind, SystemExit) and not self.client.inherited:  # it may stand for success
            while not self.wind_down():
                pass
        self.close(failing=kind is not None)
