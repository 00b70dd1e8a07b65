"""The `priorities` argument of a load."""

import collections
from typing import Any

import numpy as np

from replay_core.datasets.columns import count_rows
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import to_numpy
from replay_core.spec.keys import check_priorities


class LoadPriorities:
    """A load's priorities: a number, an array, a function or a column's name. A call gives the next batch's.

    Attributes:
        given: The number, array or function.
        waiting: Arrays of priorities for the next items. A writer's thread may take them while more are added.
    """

    def __init__(self, given: Any) -> None:
        self.column = given if isinstance(given, str) else None
        self.given = given if self.column is None else None
        self.waiting: collections.deque[np.ndarray] = collections.deque()
        self._count: int | None = None  # of the array that was given
        if self.given is not None and not callable(given):
            array = to_numpy(given, "priorities")
            is_one_each = array.ndim == 0 or array.size == len(array)
            if array.dtype.kind not in "fiubV" or not is_one_each:
                raise InvalidInputError(f"priorities must be a number for each item, got {array.dtype}{array.shape}")
            check_priorities(array.reshape(-1))
            if array.ndim:
                self.waiting.append(array.reshape(-1))
                self._count = len(array)

    def check_count(self, items: int) -> None:
        if self._count not in (None, items):
            raise InvalidInputError(f"got {self._count:,} priorities for {items:,} items")

    def __call__(self, items: Any) -> Any:
        return self.given(items) if callable(self.given) else self.take(count_rows(items))

    def take(self, count: int) -> np.ndarray:
        """The next of those that wait, or the number that many times."""
        if self.given is not None and self._count is None:
            return np.full(count, float(self.given))
        taken = []
        while count and self.waiting:
            piece = self.waiting.popleft()
            if len(piece) > count:
                self.waiting.appendleft(piece[count:])
            taken.append(piece[:count])
            count -= len(taken[-1])
        if count:
            raise InvalidInputError(f"got {self._count:,} priorities, but there are more items")
        return np.concatenate(taken or [np.empty(0)])
