"""Items that were drawn and may yet come back. The engine holds its lock around every call here.

A *lease* is the user's: its items stay in the table, hidden, until they are acknowledged or the time is up.
Only the client that took it can renew it or give it back.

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
_LEAST_ROWS_BETWEEN_PRUNINGS = 1024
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
    """Who holds the leases of one table, and until when. Which lease an item is under is written in its slot."""

    def __init__(self, state: TableState) -> None:
        self._state = state
        self._heap: list[_Lease] = []
        self._holders: dict[int, int] = {}  # a client's name by the number of its lease
        self._last_number = 0
        self._rows_until_pruning = _LEAST_ROWS_BETWEEN_PRUNINGS

    @property
    def next_expiry(self) -> float:
        if not self._heap:
            return math.inf
        return self._heap[0].expiry

    def start(self, records: np.ndarray, seconds: float, client: int) -> int:
        """Number a lease. Call it before any item is put under it, so that no item is ever hidden without one."""
        if self._rows_until_pruning < 0:
            self._prune()
        self._rows_until_pruning -= len(records)
        number = self._last_number = self._last_number % _MAX_LEASE_NUMBER + 1
        self._holders[number] = client
        heapq.heappush(self._heap, _Lease(time.monotonic() + seconds, number, records))
        return number

    def _prune(self) -> None:
        """Forget the leases that have no item left."""
        self._heap = sorted(each for each in self._heap if kernels.holds_any(self._state, each.records, each.number))
        self._holders = {each.number: self._holders[each.number] for each in self._heap}
        self._rows_until_pruning = _LEAST_ROWS_BETWEEN_PRUNINGS + sum(len(each.records) for each in self._heap)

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

    def nack(self, keys: np.ndarray, client: int) -> int:
        return kernels.end_lease(self._state, self._held_by(client, keys), ANY_LEASE, NACKED)

    def renew(self, keys: np.ndarray, seconds: float, client: int) -> int:
        """Move the client's items among `keys` to a new lease, and return their number."""
        held = self._held_by(client, keys)
        if len(held):
            records = np.zeros(len(held), TakenItem.dtype)
            records["key"] = held
            kernels.move_to_lease(self._state, held, self.start(records, seconds, client))
        return len(held)

    def _held_by(self, client: int, keys: np.ndarray) -> np.ndarray:
        """The keys that are under a lease of this client, ascending and each once."""
        keys = np.unique(keys)
        numbers = np.zeros(len(keys), np.int64)
        kernels.find_leases(self._state, keys, numbers)
        own = [number for number in set(numbers.tolist()) if self._holders.get(number) == client]
        return keys[np.isin(numbers, own)]


class Taken:
    """What one draw took from one table."""

    def __init__(self, table: "LiveTable", rows: int, lease_seconds: float, client: int) -> None:
        self.table = table
        self.records = np.zeros(rows, TakenItem.dtype)
        self.lease = 0
        self.nbytes = 0  # an estimate of the data that only this draw keeps
        if lease_seconds:
            self.lease = table.leases.start(self.records, lease_seconds, client)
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
