"""Items that were drawn and may yet come back. The engine holds its lock around every call here.

A *lease* is the user's: its items stay in the table, hidden, until they are acknowledged or the time is up.

A *hand-over* is the client's own: a draw that uses items up takes them out of the table at once, but keeps their data
until the client reports whether the batch reached its caller. If it did not, the draw is undone.
"""

import collections
import heapq
import math
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replay_core.engine import lease_kernels as kernels
from replay_core.engine.index.state import TableState
from replay_core.engine.lease_kernels import ANY_LEASE, EXPIRED, NACKED, NOT_HANDED_OVER, TakenItem

if TYPE_CHECKING:
    from replay_core.engine.table import LiveTable

_MAX_LEASE_NUMBER = 2**31 - 1
# A client that has died never reports. Its batch counts as delivered after an hour, or sooner if there are many.
_KEEP_SECONDS = 3600.0
_KEEP_COUNT = 4096
_KEEP_BYTES = 2**28
_SECONDS_DESPITE_BYTES = 60.0


class _Lease(NamedTuple):
    expiry: float
    number: int
    records: np.ndarray


class Leases:
    """When the leases of one table expire. Which lease an item is under is written in its slot."""

    def __init__(self, state: TableState) -> None:
        self._state = state
        self._heap: list[_Lease] = []
        self._last_number = 0

    @property
    def next_expiry(self) -> float:
        if not self._heap:
            return math.inf
        return self._heap[0].expiry

    def start(self, records: np.ndarray, seconds: float, leased_items: int) -> int:
        """Number a lease. Call it before the draw fills in `records`, so that no item is ever hidden without one."""
        if len(self._heap) > 2 * leased_items + 64:
            self._heap = sorted(each for each in self._heap if self._holds_any(each))
        self._last_number = self._last_number % _MAX_LEASE_NUMBER + 1
        heapq.heappush(self._heap, _Lease(time.monotonic() + seconds, self._last_number, records))
        return self._last_number

    def _holds_any(self, lease: _Lease) -> bool:
        return kernels.holds_any(self._state, lease.records, lease.number)

    def expire(self) -> bool:
        """Put back the items whose time is up. Returns whether there were any."""
        count = 0
        while self._heap and self._heap[0].expiry <= time.monotonic():
            lease = self._heap[0]
            count += kernels.end_lease(self._state, np.sort(lease.records["key"]), lease.number, EXPIRED)
            heapq.heappop(self._heap)
        return count > 0

    def ack(self, keys: np.ndarray) -> int:
        return kernels.acknowledge(self._state, keys)

    def nack(self, keys: np.ndarray) -> int:
        return kernels.end_lease(self._state, np.sort(keys), ANY_LEASE, NACKED)


class Taken:
    """What one draw took from one table."""

    def __init__(self, table: "LiveTable", rows: int, lease_seconds: float) -> None:
        self.table = table
        self.records = np.zeros(rows, TakenItem.dtype)
        self.lease = 0
        self.nbytes = 0  # an estimate of the data that only this draw keeps
        if lease_seconds:
            self.lease = table.leases.start(self.records, lease_seconds, table.state.leased)
        else:
            self.nbytes = rows * table.state.nbytes // max(table.state.size, 1)

    def make_final(self) -> None:
        if not self.lease:
            kernels.forget_taken(self.table.state, self.records)

    def undo(self) -> None:
        keys = self.records["key"]
        if self.lease:
            kernels.end_lease(self.table.state, np.sort(keys), self.lease, NOT_HANDED_OVER)
            return
        is_used_up = self.records["head"] != 0
        self.table.slots.reserve(int(is_used_up.sum()), past_max_size=True)
        kernels.take_back(self.table.state, self.records, np.lexsort((~is_used_up, keys)))


class _Handover(NamedTuple):
    started: float
    parts: list[Taken]


class Handovers:
    """The draws whose clients have yet to report, by the numbers that those gave them."""

    def __init__(self) -> None:
        self.open: dict[int, _Handover] = {}  # oldest first
        # A report of failure can overtake its draw, which comes over another connection.
        self._failed: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._next_trim = 0.0

    def has_failed(self, number: int) -> bool:
        return number in self._failed

    def add(self, number: int, taken: Taken) -> None:
        now = time.monotonic()
        if now >= self._next_trim or len(self.open) > _KEEP_COUNT:
            self._trim(now)
        self.open.setdefault(number, _Handover(now, [])).parts.append(taken)

    def _trim(self, now: float) -> None:
        self._next_trim = now + 1.0
        nbytes = 0
        for count, (number, handover) in enumerate(reversed(list(self.open.items()))):
            age = now - handover.started
            nbytes += sum(taken.nbytes for taken in handover.parts)
            is_too_many = len(self.open) > _KEEP_COUNT and count >= _KEEP_COUNT * 3 // 4
            if is_too_many or age > _KEEP_SECONDS or (nbytes > _KEEP_BYTES and age > _SECONDS_DESPITE_BYTES):
                self.make_final(number)

    def make_final(self, number: int) -> None:
        if number in self.open:
            for taken in self.open[number].parts:
                taken.make_final()
            del self.open[number]

    def undo(self, number: int) -> None:
        if number in self.open:
            for taken in self.open[number].parts:
                taken.undo()
            del self.open[number]

    def fail(self, number: int) -> None:
        """Undo a draw, or refuse it if it is yet to come."""
        self._failed[number] = None
        if len(self._failed) > _KEEP_COUNT:
            self._failed.popitem(last=False)
        self.undo(number)

    def forget_table(self, table: "LiveTable") -> None:
        """For `clear`, after which nothing may come back."""
        for handover in self.open.values():
            for taken in handover.parts:
                if taken.table is table:
                    taken.make_final()
