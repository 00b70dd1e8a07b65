"""Draws that use items up, and may yet be undone. The engine holds its lock around every call here.

Such a draw is a *hand-over*. It takes its items out of the table at once, but keeps their data until the client reports
whether the batch reached its caller. If it did not, the draw is undone.
"""

import collections
import time

import numpy as np

from replay_core.engine.table import LiveTable
from replay_core.engine.taking import kernels
from replay_core.engine.taking.kernels import NOT_HANDED_OVER, TakenItem

# A client that has died never reports. Its batch counts as delivered after an hour, or sooner if there are many.
_KEEP_SECONDS = 3600.0
_KEEP_COUNT = 4096
_KEEP_BYTES = 2**28
_SECONDS_DESPITE_BYTES = 60.0


class Taken:
    """What one draw took from one table."""

    def __init__(self, table: LiveTable, rows: int, lease_seconds: float, client: int) -> None:
        self.table = table
        self.time = time.monotonic()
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


class Handovers:
    """The draws whose clients have yet to report, by the numbers that those gave them."""

    def __init__(self) -> None:
        self.open: dict[int, list[Taken]] = {}  # oldest first
        # A report of failure can overtake its draw, which comes over another connection.
        self._failed: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._next_trim = 0.0

    def has_failed(self, number: int) -> bool:
        return number in self._failed

    def add(self, number: int, taken: Taken) -> None:
        if taken.time >= self._next_trim or len(self.open) > _KEEP_COUNT:
            self._trim(taken.time)
        self.open.setdefault(number, []).append(taken)

    def _trim(self, now: float) -> None:
        self._next_trim = now + 1.0
        nbytes = 0
        for count, (number, parts) in enumerate(reversed(list(self.open.items()))):
            age = now - parts[0].time
            nbytes += sum(taken.nbytes for taken in parts)
            is_too_many = len(self.open) > _KEEP_COUNT and count >= _KEEP_COUNT * 3 // 4
            if is_too_many or age > _KEEP_SECONDS or (nbytes > _KEEP_BYTES and age > _SECONDS_DESPITE_BYTES):
                self.make_final(number)

    def make_final(self, number: int) -> None:
        for taken in self.open.pop(number, ()):
            taken.make_final()

    def undo(self, number: int) -> None:
        for taken in self.open.get(number, ()):
            taken.undo()
        self.open.pop(number, None)  # only now, so that a report can be repeated if memory ran out

    def fail(self, number: int) -> None:
        """Undo a draw, or refuse it if it is yet to come."""
        self._failed[number] = None
        if len(self._failed) > _KEEP_COUNT:
            self._failed.popitem(last=False)
        self.undo(number)

    def taken_from(self, table: LiveTable) -> list[Taken]:
        return [taken for parts in self.open.values() for taken in parts if taken.table is table]
