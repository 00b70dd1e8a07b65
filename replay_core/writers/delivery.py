"""A writer's places in its client's queue, and how others deliver the writes that those stand for."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from replay_core.client.inserter import Rider
from replay_core.client.state import ClientState
from replay_core.errors import (
    ClosedError,
    ReentrantCallError,
    ReplayError,
    UnavailableError,
)
from replay_core.gate import gated, handle_signals, run_locked
from replay_core.protocol.calls import Update
from replay_core.waiting import Deadline
from replay_core.writers.worker import ABSENT_SECONDS, TICK_SECONDS, Worker

Result = TypeVar("Result")


class Delivery:
    """The `QueuedWriter` of one writer. `collect` and `finish` are as for `Sender`.

    `send_here` lets a reader do the thread's work, which saves the switches between them. It is called in the worker's
    turn and without its lock, and returns whether everything staged is in its table. `collect` must pick up the rest.

    `stage`, `hand_over_rest` and `deliver_at_once` serve the quickest calls, so they may run outside the gate.
    """

    def __init__(
        self,
        client: ClientState,
        worker: Worker,
        collect: Callable[[], None],
        finish: Callable[[], None],
        send_here: Callable[[Deadline, Rider | None], bool] | None,
    ) -> None:
        self._backend = client.backend
        self._backlog = client.backlog
        self._worker = worker
        self._lock = worker.lock
        self._collect = collect
        self._finish = finish
        self._send_here = send_here
        # An embedded env writer sets these two.
        self.is_plain = False  # it needs no Python code for its steps
        self.append_step: Callable[[], bool] | None = None  # as `DirectSteps.append_weighed`
        self._is_error_known = False  # a call has raised it, or the client's next one will
        self._last_place = 0  # of a dropped writer's close

    def stage(self, change: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        """With the worker's lock held: call `change`, whose writes then have a place at the end of the queue."""
        worker = self._worker
        backlog = self._backlog
        if backlog.open.get(threading.get_ident()) != worker.place or worker.place not in backlog.entries:
            self._take_place()
        if worker.is_idle:
            worker.start_timer()
        return change(*arguments)

    def hand_over_rest(self) -> None:
        """Give a place in the client's queue to what a writer has made without staging it, and could not deliver."""
        run_locked(self._lock, self.stage, int, ())

    def _take_place(self) -> None:
        """Move to the end of the client's queue. What is staged so far keeps its place."""
        worker = self._worker
        if self._last_place and worker.place == self._last_place:
            return
        if worker.place in self._backlog.entries:
            self._leave_place()
        worker.place = self._last_place or self._backlog.join(self)

    @gated
    def _leave_place(self) -> None:
        self._collect()
        if self._worker.jobs.newest_place() != self._worker.place:
            self._worker.submit(lambda: None, 0)  # a place is given up with its last job

    def take_last_place(self) -> None:
        """For the close of a writer that was dropped. It takes no lock."""
        self._last_place = self._backlog.join(self)

    def note_error_raised(self) -> None:
        """A call of the writer raises its error, so none of the client's has to."""
        self._is_error_known = True
        self._backlog.failures.pop(self, None)

    def was_error_raised(self) -> bool:
        return self._is_error_known and self not in self._backlog.failures

    @property
    def is_quick(self) -> bool:
        return self.is_plain and not self._worker.jobs

    def deliver_at_once(self, place: int) -> bool:
        append = self.append_step
        return append is not None and run_locked(self._lock, self._holds_only, place) and append()

    def _holds_only(self, place: int) -> bool:
        return place == self._worker.place and not (self._worker.jobs or self._worker.closed or self._worker.error)

    def deliver(self, place: int, deadline: Deadline) -> bool:
        """Block until the writes up to this place are in their tables, and return whether they are.

        It does not wait for a limiter, which may be waiting for the caller, nor for memory, which the caller may free.
        """
        worker = self._worker
        if not deadline.persistent and (self.deliver_at_once(place) or self._try_here(place, deadline, (), None)):
            return True
        if not worker.closed and worker.error is None:
            self._submit_through(place)

        def has_moved() -> bool:
            return worker.turns != turns or worker.closed or worker.error is not None

        while True:
            handle_signals()
            turns = worker.turns
            if worker.closed:
                return True
            if worker.error is not None:
                return self._pass_error_on(worker.error)
            with self._lock:
                if worker.jobs.oldest_place() > place:
                    return True
            if self._is_held(deadline):
                return False
            with self._lock:
                if worker.progress.wait_for(has_moved, TICK_SECONDS):
                    continue
            deadline.follow(worker.deadline, "a writer's earlier items", self._backend.connect_timeout)

    def _submit_through(self, place: int) -> None:
        with self._lock:
            if place == self._last_place:
                self.stage(self._finish, ())
            if place == self._worker.place:
                self._collect()

    def _pass_error_on(self, error: BaseException) -> bool:
        """Have the client's next call raise the error. Returns whether one has."""
        if not self._is_error_known:
            self._backlog.failures[self] = error
            self._is_error_known = True
        return self not in self._backlog.failures

    def _is_held(self, deadline: Deadline) -> bool:
        worker = self._worker
        if worker.short_of_memory_since:
            return True
        absent = worker.deadline.unreachable_since
        if absent is not None:  # the other shards serve meanwhile
            return self._backend.is_sharded and time.monotonic() >= min(deadline.end, absent + ABSENT_SECONDS)
        # The last read may have made room, which the thread is about to notice.
        return worker.is_blocked and not worker.inserter.has_room(worker.table, deadline)

    def offer(self, place: int, deadline: Deadline, first: Sequence[Update], rider: Rider) -> bool:
        """Try to send `first`, the place's writes and the rider in one message. Returns whether the writes are in."""
        return self._try_here(place, deadline, first, rider)

    def _try_here(self, place: int, deadline: Deadline, first: Sequence[Update], rider: Rider | None) -> bool:
        worker = self._worker
        send = self._send_here
        if send is None or worker.jobs or worker.closed or worker.error is not None:
            return False

        def send_if_staged() -> bool:
            if place != worker.place:
                return False
            worker.inserter.send_first(first)
            return send(deadline, rider)

        if worker.turn.is_mine():
            raise ReentrantCallError()
        try:
            return bool(worker.turn.try_run(send_if_staged))
        except (UnavailableError, ClosedError, ReentrantCallError):  # the caller would meet these too
            raise
        except (ReplayError, MemoryError):  # the thread waits these out, or keeps them for the writer
            return False
