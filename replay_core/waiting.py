"""How long a call may wait, and what it says meanwhile. Every wait in the package goes through `Deadline`."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from replay_core import gate
from replay_core.errors import ClosedError, ReentrantCallError, UnavailableError, WaitTimeoutError, log
from replay_core.limits import check_timeout

Result = TypeVar("Result")
SLICE = 0.5  # seconds; a close is noticed at least this often
_FIRST_NOTICE = 10.0
TICK = 0.1  # and a held signal this often
ANSWER_GRACE = 0.25  # a signal waits so long for a request in flight, since a load must learn its keys
_OWN_WORK_GRACE = 2.0  # even `timeout=0` allows a client's earlier work this long to arrive
_REPLY_GRACE = 0.75  # even `timeout=0` allows a server this long to answer


def never() -> bool:
    return False


class Deadline:
    """The time budget of one call.

    `cancelled` is polled while waiting. A `persistent` call never gives a server up: it serves a background thread,
    whose owner reads `reason` and `unreachable_since` and applies its own timeout.
    """

    __slots__ = ("_notice", "cancelled", "end", "persistent", "reason", "started", "unreachable_since", "what")

    def __init__(
        self, what: str, timeout: float | None = None, cancelled: Callable[[], object] = never, persistent: bool = False
    ) -> None:
        self.what = what
        self.cancelled = cancelled
        self.persistent = persistent
        self.started = time.monotonic()
        seconds = None if timeout is None else check_timeout(timeout)
        self.end = math.inf if seconds is None else self.started + seconds
        self.reason = ""
        self.unreachable_since: float | None = None
        self._notice = _FIRST_NOTICE

    def next_slice(self, reason: str) -> float:
        """Seconds to wait now for `reason`. Raises if the time is up."""
        now = self._note(reason)
        if now >= self.end:
            raise WaitTimeoutError(f"{self.what} timed out after {now - self.started:.1f} s: {reason}")
        return min(TICK if gate.is_closed() else SLICE, self.end - now)

    def follow(self, other: "Deadline", work: str, limit: float | None) -> float:
        """Seconds to wait now for `work` that another thread does under `other`. Raises as `check_server` does too."""
        since = other.unreachable_since
        if since is not None:
            self.check_server(other.reason, max(since, self.started), limit)
            return TICK
        self.unreachable_since = None
        now = self._note(f"{work} are still on their way")
        if now >= self.end + _OWN_WORK_GRACE:
            raise WaitTimeoutError(f"{self.what} timed out after {now - self.started:.1f} s: {self.reason}")
        return TICK

    def is_spent(self) -> bool:
        return time.monotonic() >= self.end

    def check_server(self, reason: str, since: float, limit: float | None, *, silent: bool = False) -> None:
        """Raise if a server that has been unreachable, or `silent`, since that moment is to be given up.

        A call without a timeout of its own gives up after `limit` seconds.
        """
        self.unreachable_since = since
        now = self._note(reason)
        end = self.end if self.end < math.inf or limit is None else since + limit
        if now >= max(end, since + _REPLY_GRACE * silent) and not self.persistent:
            raise UnavailableError(f"{self.what} gave up after {now - self.started:.1f} s: {reason}")

    def _note(self, reason: str) -> float:
        self.reason = reason
        now = time.monotonic()
        gate.handle_signals()
        if self.cancelled():
            raise ClosedError(f"{self.what} was cancelled by a close while it waited: {reason}")
        if now - self.started >= self._notice:
            log.warning("%s has waited %.0f s: %s", self.what, now - self.started, reason)
            self._notice += min(2 * self._notice, 600.0)
        return now


class TimedLock:
    """A lock for work that may wait. Those who queue for it can therefore time out."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()  # never taken twice; unlike a plain lock, it knows its owner

    def is_mine(self) -> bool:
        return bool(self._lock._is_owned())

    def taken(self, next_slice: Callable[[], float]) -> "TimedLock":
        """Take the lock, for `with`. While another thread has it, `next_slice` gives the seconds to wait, or raises."""
        if self._lock._is_owned():
            raise ReentrantCallError()
        if not self._lock.acquire(False):
            while not self._lock.acquire(timeout=next_slice()):
                pass
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def try_run(self, work: Callable[[], Result]) -> Result | None:
        """Do the work under the lock, or return None if it is taken. Unlike `taken`, it works outside the gate."""
        lock = self._lock
        if lock._is_owned():
            return None
        try:
            if not lock.acquire(False):
                return None
            result = work()
            lock.release()
            return result
        except BaseException:
            if lock._is_owned():
                lock.release()
            raise
