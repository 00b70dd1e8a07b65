"""How long a call may wait, and what it says meanwhile. Every wait in the package goes through `Deadline`."""

import math
import time
from collections.abc import Callable

from replay_core.errors import ClosedError, UnavailableError, WaitTimeoutError, log
from replay_core.limits import check_timeout
from replay_core.sync import raise_if_interrupted

SLICE = 0.5  # seconds; a close is noticed at least this often
_FIRST_NOTICE = 10.0
_TICK = 0.1
_OWN_WORK_GRACE = 2.0  # even `timeout=0` allows a client's earlier work this long to arrive
_REPLY_GRACE = 0.75  # even `timeout=0` allows a server this long to answer


class Deadline:
    """The time budget of one call.

    `cancelled` is polled while waiting. A `persistent` call never gives a server up: it serves a background thread,
    whose owner reads `reason` and `unreachable_since` and applies its own timeout.
    """

    __slots__ = ("_notice", "cancelled", "end", "persistent", "reason", "started", "unreachable_since", "what")

    def __init__(
        self, what: str, timeout: float | None = None, cancelled: Callable[[], object] = bool, persistent: bool = False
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
        return min(SLICE, self.end - now)

    def follow(self, other: "Deadline", work: str, limit: float | None) -> float:
        """Seconds to wait now for `work` that another thread does under `other`. Raises as `check_server` does too."""
        since = other.unreachable_since
        if since is not None:
            self.check_server(other.reason, max(since, self.started), limit)
            return _TICK
        self.unreachable_since = None
        now = self._note(f"{work} are still on their way")
        if now >= self.end + _OWN_WORK_GRACE:
            raise WaitTimeoutError(f"{self.what} timed out after {now - self.started:.1f} s: {self.reason}")
        return _TICK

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
        raise_if_interrupted()
        if self.cancelled():
            raise ClosedError(f"{self.what} was cancelled by a close while it waited: {reason}")
        if now - self.started >= self._notice:
            log.warning("%s has waited %.0f s: %s", self.what, now - self.started, reason)
            self._notice += min(2 * self._notice, 600.0)
        return now
