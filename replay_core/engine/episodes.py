"""Counting the episodes that a table's items come from."""

import numpy as np

_SLACK = 4096


class EpisodeTags:
    """The keys and episode tags of the items that have one.

    Removals are noticed only at `settle`, so eviction and sampling pay nothing for tags.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self, pairs: np.ndarray | None = None, deleted: int = 0) -> None:
        """Start again, empty or from what `settle` gave: int64 `[2, n]`, keys and then tags."""
        self._pairs = np.empty((2, 0), np.int64) if pairs is None else np.array(pairs, np.int64)
        self._count, self.deleted = self._pairs.shape[1], deleted
        self.live = _count_distinct(self._pairs[1])

    def add(self, first_key: int, tags: np.ndarray, live_keys: np.ndarray) -> None:
        """Tag items with consecutive keys. Tag 0 is no episode."""
        (tagged,) = tags.nonzero()
        start, end = self._count, self._count + len(tagged)
        is_full = end > self._pairs.shape[1]
        if is_full:
            self._resize(end)
        self._pairs[0, start:end], self._pairs[1, start:end], self._count = first_key + tagged, tags[tagged], end
        if is_full:
            self.settle(live_keys)
            self._resize(self._count + len(live_keys) + _SLACK)

    def _resize(self, capacity: int) -> None:
        pairs = np.empty((2, capacity), np.int64)
        pairs[:, : self._count] = self._pairs[:, : self._count]
        self._pairs = pairs

    def settle(self, live_keys: np.ndarray) -> np.ndarray:
        """Forget dead items, bring `live` and `deleted` up to date, and return a copy of the pairs that remain."""
        pairs = self._pairs[:, : self._count]
        if not self._count:
            return pairs.copy()
        kept = pairs[:, np.isin(pairs[0], live_keys[live_keys != 0])]
        self.live = _count_distinct(kept[1])
        if kept.shape[1] < self._count:
            self.deleted += _count_distinct(pairs[1]) - self.live
            self._count = kept.shape[1]
            self._pairs[:, : self._count] = kept
        return kept


def _count_distinct(tags: np.ndarray) -> int:
    return len(np.unique(tags[np.diff(tags, prepend=0) != 0]))  # tags mostly come in runs
