"""Items that were drawn under a lease, and may yet come back. The engine holds its lock around every call here.

A *lease* is the user's: its items stay in the table, hidden, until they are acknowledged or the time is up.
Only the client that took it can renew it or give it back.
"""

import heapq
import math
import time
from typing import NamedTuple

import numpy as np

from replay_core.engine.index.state import TableState
from replay_core.engine.taking import kernels
from replay_core.engine.taking.kernels import ANY_LEASE, EXPIRED, NACKED, TakenItem

_MAX_LEASE_NUMBER = 2**31 - 1
_LEAST_ROWS_BETWEEN_PRUNINGS = 1024


class _Lease(NamedTuple):
    """One lease, ordered by when it runs out."""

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
        is_own = {number: self._holders.get(number) == client for number in set(numbers.tolist())}
        if all(is_own.values()):
            return keys
        own = [number for number in is_own if is_own[number]]
        return keys[np.isin(numbers, own)]
