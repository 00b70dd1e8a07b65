"""The two forms in which items wait to be inserted: users' arrays, and blobs in a writer's store."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import encode_text
from replay_core.spec.kinds import Transitions
from replay_core.spec.ragged import Ragged, offsets_of
from replay_core.storage.batches.columns import take_rows
from replay_core.storage.items.flat import pack_columns
from replay_core.storage.items.layout import ARRAY, INLINE, TEXT, Layout
from replay_core.storage.items.packed import PackedItems

_CHUNK_BYTES = 2**20  # bounds the extra memory of an insert, and how long it holds the service's lock
_CHUNK_ITEMS = 2**15
_ITEMS_MEASURED = 4096
_TEXTS_CHECKED = 1024


class PendingColumns:
    """Items as checked columns, which are packed a chunk at a time."""

    def __init__(self, layout: Layout, columns: Sequence[Any]) -> None:
        """As `pack_columns` takes them."""
        self._layout = layout
        self.columns = columns
        self._count = len(columns[0])
        self._chunk = 0  # once it has been measured

    def __len__(self) -> int:
        return self._count

    def select(self, chosen: slice | np.ndarray) -> "PendingColumns":
        return PendingColumns(self._layout, [take_rows(column, chosen) for column in self.columns])

    def as_transitions(self, returns: Transitions) -> "PendingColumns":
        """The same items, which tell their table the n and gamma that they were cut with."""
        own = self._layout
        layout = Layout(own.signature, own.places, own.tracks, own.inline, own.episodic, returns=returns)
        return PendingColumns(layout, self.columns)

    def chunk(self) -> int:
        count = max(min(_CHUNK_BYTES // max(self._layout.inline, 1), _CHUNK_ITEMS, self._count), 1)
        if not self._layout.tracks or count == 1:
            return count
        self._chunk = self._chunk or self._measure_chunk(count)
        return self._chunk

    def _measure_chunk(self, count: int) -> int:
        is_all_numbers = not any(column.dtype.hasobject for column in self.columns)
        if is_all_numbers and sum(column.nbytes for column in self.columns) <= _CHUNK_BYTES:
            return count
        sizes = self.select(slice(min(count, _ITEMS_MEASURED)))._sizes()
        return max(int(np.searchsorted(np.cumsum(sizes), _CHUNK_BYTES)), 1)

    def check(self, most_bytes: int) -> None:
        """Refuse now what packing a chunk, or the service, would."""
        layout = self._layout
        for column, place, name in zip(self.columns, layout.places, layout.signature.names):
            if place.codec == TEXT:
                texts = column.values if isinstance(column, Ragged) else column
                for start in range(0, len(texts), _TEXTS_CHECKED):
                    encode_text(texts[start : start + _TEXTS_CHECKED], name)
        largest = self._sizes().max(initial=0) if layout.tracks else layout.inline
        if largest > most_bytes:
            raise InvalidInputError(f"an item takes {largest} bytes, but the limit is {most_bytes}")

    def _sizes(self) -> np.ndarray:
        """Each item's stored bytes."""
        sizes = np.full(self._count, self._layout.refs_start)
        for column, place in zip(self.columns, self._layout.places):
            if place.track == INLINE:
                continue
            if not isinstance(column, Ragged):
                sizes += _blob_sizes(column)
            elif column.dtype.hasobject:
                sizes += np.diff(offsets_of(_blob_sizes(column.values))[column.offsets])
            elif place.codec == ARRAY:
                sizes += (column.lengths * place.size + 4).sum(tuple(range(1, column.offsets.ndim)))
            else:
                sizes += column.lengths * (place.size + 4)
        return sizes

    def pack(self) -> PackedItems:
        return pack_columns(self._layout, self.columns)


def _blob_sizes(column: np.ndarray) -> np.ndarray:
    """For each row of texts or bytes, with their references."""
    lengths = (len(text.encode(errors="replace") if isinstance(text, str) else text) + 4 for text in column.flat)
    return np.fromiter(lengths, np.int64, column.size).reshape(column.shape).sum(tuple(range(1, column.ndim)))
