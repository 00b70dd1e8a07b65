"""The two forms in which items wait to be inserted: users' arrays, and blobs in a writer's store."""

from collections.abc import Sequence

import numpy as np

from replay_core.storage.layout import TEXT, Layout
from replay_core.storage.packed import ItemView, PackedItems, pack, pack_columns

_CHUNK_BYTES = 2**20  # bounds the extra memory of an insert, and how long it holds the service's lock
_CHUNK_ITEMS = 2**15


class PendingColumns:
    def __init__(self, layout: Layout, columns: Sequence[np.ndarray]) -> None:
        self._layout = layout
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def select(self, chosen: slice | np.ndarray) -> "PendingColumns":
        return PendingColumns(self._layout, [column[chosen] for column in self._columns])

    def chunk(self) -> int:
        count = max(min(_CHUNK_BYTES // max(self._layout.inline, 1), _CHUNK_ITEMS, len(self)), 1)
        if not self._layout.tracks:
            return count
        return max(int(np.searchsorted(np.cumsum(self.select(slice(min(count, 4096))).sizes()), _CHUNK_BYTES)), 1)

    def sizes(self) -> np.ndarray:
        """Each item's stored bytes."""
        sizes = np.full(len(self), self._layout.inline + 4 * sum(self._layout.tracks))
        for column, place in zip(self._columns, self._layout.places):
            if place.codec == TEXT and column.size:
                lengths = (
                    len(text.encode(errors="replace") if isinstance(text, str) else text) for text in column.flat
                )
                sizes += np.fromiter(lengths, np.int64, column.size).reshape(len(self), -1).sum(1)
        return sizes

    def pack(self) -> PackedItems:
        return pack_columns(self._layout, self._columns)


class PendingBlobs:
    def __init__(self, view: ItemView) -> None:
        self.view = view

    def __len__(self) -> int:
        return len(self.view.heads)

    def select(self, chosen: slice | np.ndarray) -> "PendingBlobs":
        return PendingBlobs(self.view.select(chosen))

    def chunk(self) -> int:
        return _CHUNK_ITEMS

    def pack(self) -> PackedItems:
        return pack(self.view)
