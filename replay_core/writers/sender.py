"""A writer's calls on its thread: staging into the bounded buffer, the flush and the close."""

import _thread
import contextlib
import math
import threading
import time
from collections.abc import Callable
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
from replay_core.gate import gated, refuse_reentry, run_locked
from replay_core.limits import check_float, check_int, check_timeout
from replay_core.protocol.calls import Admission
from replay_core.threads import start_thread
from replay_core.waiting import Deadline
from replay_core.writers.delivery import Delivery
from replay_core.writers.patience import ExitPatience
from replay_core.writers.worker import ABSENT_SECONDS, FLUSH_SECONDS, TICK_SECONDS, Worker

Result = TypeVar("Result")
_SHORT_OF_MEMORY_SECONDS = 5.0  # after which a call without a timeout says so
# While an exception is on its way: how long items may be held up, and how long they may take while they move.
_HELD_SECONDS = 0.3
_MOVING_SECONDS = 10.0


class Sender:
    """A writer's bounded buffer, from which its thread sends.

    The thread never gives up. It is the writer's calls that time out, and nothing is lost when they do.

    An error in a job is final, and every later call raises it.

    `stage` serves the quickest calls, so it may run outside the gate.

    Args (the functions are called with `lock` held):
        collect: Hands over what the writer has staged, through `Worker.submit`: on a timer, and before a flush.
        unsent: The items that the writer has staged and not yet submitted.
        finish: Stages the writer's last items, at a close.
        tally: Words the number of unconfirmed items, for a writer that cannot count them as it submits them.
        send_here: As for `Delivery`.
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
        may_send_here = admission == Admission.ASK and not client.backend.is_sharded
        self.delivery = Delivery(client, self.worker, collect, finish, send_here if may_send_here else None)
        self._backlog = client.backlog
        self._patience = ExitPatience(client, self.worker, self.timeout)

    def start(self) -> None:
        """Call once the functions that the sender was given are ready to be called."""
        try:
            self.client.add_writer(self)
            start_thread("writer", self.worker.run)
        except BaseException:
            self._mark_closed(False)
            raise

    def stage(self, change: Callable[..., Result], *arguments: Any) -> Result:
        """Call `change` with `lock` held. Raises past errors first, and blocks while the buffer is full."""
        worker = self.worker
        if worker.error or worker.closed or worker.deadline.unreachable_since or self.client.inherited:
            self.check(self.timeout)
        if worker.jobs.nbytes >= self.max_buffer_bytes:
            self._await(lambda: worker.jobs.nbytes < self.max_buffer_bytes, Deadline("the writer's step", self.timeout))
        return run_locked(self.lock, self.delivery.stage, change, arguments)

    def check(self, timeout: float | None = None) -> None:
        """Raise past errors, and give up on a server that has been away for `timeout`."""
        worker = self.worker
        self.client.check_usable()
        refuse_reentry()
        if worker.error is not None:
            self.delivery.note_error_raised()
            raise worker.error
        if worker.closed:
            raise ClosedError("the writer is closed")
        since = worker.deadline.unreachable_since
        limit = self.client.backend.connect_timeout if timeout is None else timeout
        if since is not None and limit is not None and time.monotonic() - since >= limit:
            raise UnavailableError(f"the writer gave up after {limit:g} s: {self._explain()}")

    @gated
    def describe(self) -> str:
        """For a writer's `repr`."""
        if self.worker.error is not None:
            return f"failed with {self.worker.error!r}"
        if self.worker.closed or self.client.inherited:
            return "closed"
        return f"{self._count_unconfirmed()} items unconfirmed"

    def _count_unconfirmed(self) -> int | str:
        with self.lock:
            return self._tally() if self._tally else self.unconfirmed()

    def unconfirmed(self) -> int:
        with self.lock:
            return self._unsent() + self.worker.unconfirmed()

    @gated
    def flush(self, timeout: float | None = None, *, allow_pending: int = 0) -> None:
        """Block until all but `allow_pending` of the items staged so far are in their tables."""
        deadline = Deadline("the writer's flush", self.timeout if timeout is None else timeout)
        self.check(math.inf)
        goal = self._submit_all(not allow_pending)
        if allow_pending:
            self._await(lambda: self.unconfirmed() <= allow_pending, deadline)
        else:
            self._await(lambda: self.worker.jobs.finished >= goal, deadline)

    def settle(self, what: str, timeout: float | None) -> Deadline:
        """Start a call that comes after the client's earlier work, and block until this writer has sent all its own."""
        self.check(math.inf)
        deadline = self.client.begin_in_order(what, self.timeout if timeout is None else timeout, ends_lag=False)
        if self.worker.is_blocked and self._backlog.sampling_thread == threading.get_ident():
            raise ReplayError(
                f"{what} needs all items in their tables, and these wait for this thread's own draws: "
                f"{self._explain()}. Draw while client.can_sample, and then call it again"
            )
        goal = self._submit_all(False)
        self._await(lambda: self.worker.jobs.finished >= goal, deadline)
        return deadline

    def run_in_turn(self, deadline: Deadline, work: Callable[..., Result], *arguments: Any) -> Result:
        """Do work on the writer's store, on the calling thread."""
        with self.worker.turn.taken(lambda: deadline.next_slice("the writer is still sending")):
            return work(*arguments)

    def _submit_all(self, tidy: bool) -> int:
        """Returns the number of the last job."""
        worker = self.worker
        with self.lock:
            self._collect()
            if tidy and worker.jobs.newest() != worker.tidy:
                worker.submit(worker.tidy, 0)
            return worker.jobs.submitted

    def _explain(self) -> str:
        deadline = self.worker.deadline
        reason = f"{deadline.what}: {deadline.reason}" if deadline.reason else "the writer is still sending"
        return f"{reason}; {self._count_unconfirmed()} items are unconfirmed"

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
                seconds = min(deadline.next_slice(self._explain()), TICK_SECONDS)
            except WaitTimeoutError as error:
                if worker.deadline.unreachable_since is None:
                    raise
                raise UnavailableError(str(error)) from None
            with self.lock:
                worker.progress.wait_for(lambda: is_done() or worker.error or worker.closed, seconds)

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
        try:
            self._begin_close()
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

    def _begin_close(self) -> None:
        # The thread that samples cannot wait for a ratio limiter, which waits for its samples.
        if self._backlog.sampling_thread == threading.get_ident():
            self.worker.may_ignore_ratio = True
        if self.worker.error is None:
            with self.lock:
                self.delivery.stage(self._finish, ())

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
            self.delivery.take_last_place()
            with contextlib.suppress(RuntimeError, MemoryError):  # then it is closed with its client, or at exit
                _thread.start_new_thread(self._close_quietly, ())

    def _close_quietly(self) -> None:
        """It waits for a limiter for as long as the process lives."""
        while not self._try_to_close(None, lambda error: not isinstance(error, UnavailableError)):
            time.sleep(FLUSH_SECONDS)

    def wind_down(self) -> bool:
        """One short turn of the close at exit. Returns whether the writer is closed, with or without a loss."""
        return self._try_to_close(
            _HELD_SECONDS, lambda error: self._patience.lasts(self._count_unconfirmed(), self._has_items())
        )

    def _try_to_close(self, timeout: float | None, is_worth_waiting: Callable[[Exception], bool]) -> bool:
        """A close that has no caller to raise to. Returns False if it is to be tried again."""
        worker = self.worker
        was_error_known = self.delivery.was_error_raised()
        try:
            if not worker.closed:
                self._begin_close()
                self.flush(timeout)
        except Exception as error:
            if worker.error is None and isinstance(error, (TimeoutError, MemoryError)) and is_worth_waiting(error):
                return False
            if not worker.closed and not was_error_known and (worker.error or self._has_items()):
                exiting.note_loss(f"a writer that was never closed has lost items: {error}")
        self.stop()
        return True

    def _has_items(self) -> bool:
        """Without any, a close only tidies up, and a server that has gone is no loss."""
        return str(self._count_unconfirmed()).removeprefix("up to ") != "0"

    @gated
    def stop(self, *, settle: bool = False) -> None:
        """End the thread without flushing. With `settle`, a write in flight is awaited, and `on_keys` hears of it."""
        worker = self.worker
        self._mark_closed(settle)
        if worker.ident == threading.get_ident():
            return
        if settle:
            deadline = Deadline("the writer's abort")
            while not worker.ended.wait(deadline.next_slice("a write is in flight")):
                pass
        else:
            worker.ended.wait(2 * TICK_SECONDS if worker.jobs else ABSENT_SECONDS)

    def _mark_closed(self, settle: bool) -> None:
        with self.lock:
            self.worker.settles = settle
            self.worker.closed = True
            self.worker.wake()
            self.worker.progress.notify_all()
        self._backlog.remove(self.delivery)
        self.client.remove_writer(self)

    @gated
    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None and issubclass(kind, SystemExit) and not self.client.inherited:  # it may stand for success
            while not self.wind_down():
                pass
        self.close(failing=kind is not None)
