"""A writer's side of its thread: the bounded buffer, the waits, and the close."""

import _thread
import atexit
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from replay_core.client.backend import Rider
from replay_core.client.state import ClientState
from replay_core.errors import (
    ClosedError,
    OutOfMemoryError,
    ReentrantCallError,
    ReplayError,
    UnavailableError,
    WaitTimeoutError,
    log,
    warn,
)
from replay_core.limits import check_float, check_int, check_timeout
from replay_core.protocol.calls import Admission
from replay_core.sync import complete
from replay_core.threads import start_thread
from replay_core.waiting import Deadline
from replay_core.writers.jobs import Job
from replay_core.writers.worker import ABSENT_SECONDS, FLUSH_SECONDS, Worker

_TICK_SECONDS = 0.1
_SHORT_OF_MEMORY_SECONDS = 5.0  # after which a call without a timeout says so
# When no caller is left to report to: how long items may be held up, and how long they may take while they move.
_HELD_SECONDS = 0.3
_MOVING_SECONDS = 10.0
_open: dict["Sender", None] = {}


class _TurnTaken(Exception):
    """Another thread is sending."""


def _give_way() -> float:
    raise _TurnTaken


class Sender:
    """The thread never gives up. It is the writer's calls that time out, and nothing is lost when they do.

    An error in a job is final, and every later call raises it.

    Args (the functions are called with `lock` held, and make their change whole or not at all):
        collect: Hands over what the writer has staged, through `submit`. It is called on a timer and before a flush.
        unsent: The items that the writer has staged and not yet submitted.
        finish: Stages the writer's last items, at a close.
        tally: Words the number of unconfirmed items, for a writer that cannot count them as it submits them.

    `send_here` lets a reader do the thread's work, which saves the switches between them. It is called in the worker's
    turn and without `lock`, and returns whether everything staged is in its table. `collect` must pick up the rest.
    """

    def __init__(
        self,
        client: ClientState,
        collect: Callable[[], None],
        unsent: Callable[[], int] = int,
        *,
        max_buffer_bytes: int,
        flush_interval: float,
        timeout: float | None,
        admission: Admission = Admission.ASK,
        finish: Callable[[], None] = lambda: None,
        tally: Callable[[], str] | None = None,
        send_here: Callable[[Deadline, Rider | None], bool] | None = None,
    ) -> None:
        client.check_usable()
        self.client = client
        self.timeout = check_timeout(timeout)
        self.max_buffer_bytes = check_int("max_buffer_bytes", max_buffer_bytes)
        if flush_interval != math.inf:
            flush_interval = check_float("flush_interval", flush_interval)
        self.worker = Worker(client, collect, admission, flush_interval)
        self.lock = self.worker.lock
        self._collect = collect
        self._unsent = unsent
        self._finish = finish
        self._tally = tally
        self._send_here = send_here if admission == Admission.ASK and client.backend.can_offer_once else None
        self._has_warned = False
        self._reader: int | None = None  # the thread that last read through the writer's client

    def start(self) -> None:
        """Call once the functions that the sender was given are ready to be called."""
        try:
            _open[self] = None
            self.client.add_writer(self)
            start_thread("writer", self.worker.run)
        except BaseException:
            complete(self._mark_closed, False)
            raise

    def stage(self, change: Callable[..., object], *arguments: Any) -> None:
        """Call `change` with `lock` held. Raises past errors first, and blocks while the buffer is full."""
        worker = self.worker
        if worker.error or worker.closed or worker.deadline.unreachable_since or self.client.inherited:
            self.check(self.timeout)
        if worker.jobs.nbytes >= self.max_buffer_bytes:
            self._await(lambda: worker.jobs.nbytes < self.max_buffer_bytes, Deadline("the writer's step", self.timeout))
        self.lock.run(self._stage, change, arguments)

    def _stage(self, change: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        if self.worker.is_idle:
            self.worker.start_timer()
        change(*arguments)

    def submit(self, job: Job, nbytes: int, items: int = 0) -> None:
        """Call with `lock` held. `nbytes` count against the buffer until the job ends, and `items` as unconfirmed.

        Submitting the newest job again does nothing.
        """
        self.worker.jobs.add(job, nbytes, items)
        self.worker.wake()

    def check(self, timeout: float | None = None) -> None:
        """Raise past errors, and give up on a server that has been away for `timeout`."""
        worker = self.worker
        self.client.check_usable()
        if worker.error is not None:
            raise worker.error
        if worker.closed:
            raise ClosedError("the writer is closed")
        since = worker.deadline.unreachable_since
        limit = self.client.backend.connect_timeout if timeout is None else timeout
        if since is not None and limit is not None and time.monotonic() - since >= limit:
            raise UnavailableError(f"the writer gave up after {limit:g} s: {self._explain()}")

    def describe(self) -> str:
        """For a writer's `repr`."""
        if self.worker.error is not None:
            return f"failed with {self.worker.error!r}"
        if self.worker.closed:
            return "closed"
        return f"{self._count_unconfirmed()} items unconfirmed"

    def _count_unconfirmed(self) -> int | str:
        return self.lock.run(self._tally) if self._tally else self.unconfirmed()

    def unconfirmed(self) -> int:
        return self.lock.run(lambda: self._unsent() + self.worker.unconfirmed())

    def flush(self, timeout: float | None = None, *, allow_pending: int = 0) -> None:
        """Block until all but `allow_pending` of the items staged so far are in their tables."""
        deadline = Deadline("the writer's flush", self.timeout if timeout is None else timeout)
        self.check(math.inf)
        goal = self.lock.run(self._submit_all, not allow_pending)
        if allow_pending:
            self._await(lambda: self.unconfirmed() <= allow_pending, deadline)
        else:
            self._await(lambda: self.worker.jobs.finished >= goal, deadline)

    def _submit_all(self, tidy: bool) -> int:
        """Returns the number of the last job."""
        worker = self.worker
        self._collect()
        if tidy and worker.jobs.newest() != worker.tidy:
            self.submit(worker.tidy, 0)
        if worker.jobs:
            worker.wake()  # in case an interrupt cut an earlier wake-up short
        return worker.jobs.submitted

    def flush_before_read(self, deadline: Deadline, rider: Rider | None = None) -> None:
        """Send what is staged, so that this client's next read sees it.

        Returns early if a rate limiter blocks the insert: the limiter may be waiting for that read.
        """
        worker = self.worker
        reader = threading.get_ident()
        if reader == worker.ident or worker.closed or (worker.error and self._warn_of_error()):
            return
        self._reader = reader
        if self._send_here is not None and not worker.jobs and self._try_here(self._send_here, deadline, rider):
            return
        goal = self.lock.run(self._submit_all, False)

        def has_moved() -> bool:
            return worker.turns != turns or worker.closed or worker.error is not None

        while True:
            turns = worker.turns
            if worker.jobs.finished >= goal or self._warn_of_error() or not self._is_worth_waiting(deadline):
                return
            # The last read may have made room, which the thread is about to notice.
            if worker.is_blocked and not worker.inserter.has_room(worker.table, deadline):
                return
            worker.progress.wait(has_moved, _TICK_SECONDS)

    def _warn_of_error(self) -> bool:
        """Whether the writer has failed. A thread that waits for its own steps makes no call that says so."""
        error = self.worker.error
        if error is not None and not self._has_warned:
            self._has_warned = True
            warn(f"a writer of this client has failed, so this read may wait for items that never come: {error}")
        return error is not None

    def _try_here(self, send: Callable[..., bool], deadline: Deadline, rider: Rider | None) -> bool:
        try:
            return self.worker.turn.run(_give_way, send, deadline, rider)
        except (UnavailableError, ClosedError, ReentrantCallError):  # the read would meet these too
            raise
        except (_TurnTaken, ReplayError, MemoryError):  # the thread waits these out, or keeps them for the writer
            return False

    def _is_worth_waiting(self, read: Deadline) -> bool:
        worker = self.worker
        if worker.error or worker.closed or worker.short_of_memory_since:  # a read may be what frees memory
            return False
        now = time.monotonic()
        absent = worker.deadline.unreachable_since
        if absent is not None and now >= min(read.end, absent + ABSENT_SECONDS):
            return False
        return not read.cancelled() and now <= read.end + 1

    def _explain(self) -> str:
        deadline = self.worker.deadline
        reason = f"{deadline.what}: {deadline.reason}" if deadline.reason else "the writer is still sending"
        return f"{reason}; {self._count_unconfirmed()} items are unconfirmed"

    def _await(self, is_done: Callable[[], bool], deadline: Deadline) -> None:
        worker = self.worker
        has_deadline = deadline.end < math.inf
        while not is_done():
            self.check(math.inf if has_deadline else None)
            since = None if has_deadline else worker.short_of_memory_since
            if since and time.monotonic() - max(since, deadline.started) > _SHORT_OF_MEMORY_SECONDS:
                raise OutOfMemoryError(f"{self._explain()}, and the writer goes on trying")
            try:
                seconds = min(deadline.next_slice(self._explain()), _TICK_SECONDS)
            except WaitTimeoutError as error:
                if worker.deadline.unreachable_since is None:
                    raise
                raise UnavailableError(str(error)) from None
            worker.progress.wait(lambda: is_done() or worker.error or worker.closed, seconds)

    def close(self, *, failing: bool = False) -> None:
        """Stage the last items, flush, and end the thread.

        If the flush times out or is interrupted the sender stays open, so that nothing is lost. When `failing`, because
        an exception is already on its way, items that are held up are dropped, and that is logged.
        """
        worker = self.worker
        if worker.closed or self.client.inherited:
            return
        try:
            # The thread that samples cannot wait for a ratio limiter, which waits for its samples.
            if self._reader == threading.get_ident():
                worker.may_go_on_credit = True
            if worker.error is None:
                self.lock.run(self._finish)
            if failing:
                self._flush_while_moving()
            else:
                self.flush()
        except Exception as error:
            if isinstance(error, ClosedError) and worker.closed:  # by another thread
                return
            if not failing and worker.error is None and isinstance(error, (TimeoutError, MemoryError)):
                raise
            self.stop()
            if not failing:
                raise
            log.warning("the writer was closed with items unsent: %s", error)
        self.stop()

    def _flush_while_moving(self) -> None:
        end = time.monotonic() + _MOVING_SECONDS
        while True:
            try:
                return self.flush(_HELD_SECONDS)
            except TimeoutError:
                worker = self.worker
                is_held = worker.deadline.reason and not worker.short_of_memory_since
                if worker.error or is_held or time.monotonic() > end:
                    raise

    def close_in_background(self) -> None:
        """For a writer that was dropped. The garbage collector may call this while its thread holds any lock."""
        if not self.worker.closed and not self.client.inherited:
            with contextlib.suppress(RuntimeError, MemoryError):  # then it is closed with its client, or at exit
                _thread.start_new_thread(self._close_quietly, ())

    def _close_quietly(self) -> None:
        while not self.worker.closed:
            try:
                self.close()
            except Exception as error:
                if self.worker.error or not isinstance(error, (WaitTimeoutError, MemoryError)):
                    log.warning("a writer was dropped with items unsent: %s", error)
                    self.stop()
                else:
                    time.sleep(FLUSH_SECONDS)

    def stop(self, *, settle: bool = False) -> None:
        """End the thread without flushing. With `settle`, a write in flight is awaited, and `on_keys` hears of it."""
        worker = self.worker
        complete(self._mark_closed, settle)
        if worker.ident == threading.get_ident():
            return
        if settle:
            deadline = Deadline("the writer's abort")
            while not worker.ended.wait(deadline.next_slice("a write is in flight")):
                pass
        else:
            worker.ended.wait(2 * _TICK_SECONDS if worker.jobs else ABSENT_SECONDS)

    def _mark_closed(self, settle: bool) -> None:
        self.worker.settles = settle
        self.worker.closed = True
        self.worker.wake()
        self.worker.progress.notify()
        _open.pop(self, None)
        self.client.remove_writer(self)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.close(failing=kind is not None)


@atexit.register
def _close_at_exit() -> None:
    """Writers that have sent before go first. Python 3.12 starts no thread now, so the rest need their connections."""
    for sender in sorted(_open.copy(), key=lambda sender: not sender.worker.jobs.finished):
        if not sender.client.closed:
            sender.close(failing=True)
