"""Inserting items whose first axis varies, such as exported episodes, so that the table knows that it varies."""

import functools
from collections.abc import Sequence

import numpy as np

from replay_core.datasets.columns import size_of
from replay_core.errors import SignatureError
from replay_core.spec import arrays
from replay_core.spec.signature import Field, Signature, element_count, shape_fits
from replay_core.spec.tree import Node, describe
from replay_core.storage.layout import INLINE, RAW, TEXT, VARYING, Layout, Place
from replay_core.storage.packed import NO_INT32, PackedItems

_MESSAGE_BYTES = 2**21


def is_ragged(column: object) -> bool:
    """Whether a column holds an array for each item."""
    is_objects = isinstance(column, np.ndarray) and column.dtype == object and column.shape[0] > 0
    return is_objects and isinstance(column.flat[0], np.ndarray)  # type: ignore[attr-defined]


def varies_in_length_only(signature: Signature) -> bool:
    return not any(None in field.shape[1:] for field in signature.fields)


@functools.lru_cache(maxsize=64)
def _layout(node: Node, fields: tuple[Field, ...], sharing: tuple[int, ...], names: str) -> Layout:
    """Fields of numbers whose entries in `sharing` are equal have equal lengths, and share a row for each step."""
    places, tracks, inline = list[Place](), list[int](), 0
    shared: dict[int, tuple[int, int]] = {}  # the track, and the bytes of its rows so far
    for field, group in zip(fields, sharing):
        varies, size = None in field.shape, element_count(field.shape) * field.dtype.itemsize
        if arrays.is_text(field.dtype):
            places.append(Place(len(tracks), TEXT, 0, 0))
            tracks.append(VARYING if varies else element_count(field.shape))
        elif varies:
            if group not in shared:
                shared[group] = len(tracks), 0
                tracks.append(VARYING)
            track, offset = shared[group]
            places.append(Place(track, RAW, offset, size))
            shared[group] = track, offset + size
        else:
            places.append(Place(INLINE, RAW, inline, size))
            inline += size
    return Layout(Signature(node, fields), places, tracks, inline)


class PendingRagged:
    def __init__(self, layout: Layout, items: Sequence[Sequence[np.ndarray]]) -> None:
        self._layout, self._items = layout, items

    @classmethod
    def of(cls, signature: Signature, columns: Sequence[np.ndarray]) -> "PendingRagged":
        """Checks and casts. Only a first axis of `signature` may vary."""
        checked, lengths = [], []
        for column, field, name in zip(columns, signature.fields, signature.names):
            cells = column if is_ragged(column) else [column[row, ...] for row in range(len(column))]
            for cell in cells:
                if not shape_fits(cell.shape, field.shape):
                    raise SignatureError(f"{describe(name)} has shape {cell.shape}, expected {field.shape}")
            checked.append([arrays.cast(cell, field.dtype, name) for cell in cells])
            lengths.append([cell.shape[:1] for cell in cells])
        sharing = tuple(map(lengths.index, lengths))
        return cls(_layout(signature.node, signature.fields, sharing, repr(signature.node)), list(zip(*checked)))

    def __len__(self) -> int:
        return len(self._items)

    def select(self, chosen: slice | np.ndarray) -> "PendingRagged":
        if isinstance(chosen, slice):
            return PendingRagged(self._layout, self._items[chosen])
        return PendingRagged(self._layout, [self._items[index] for index in np.arange(len(self))[chosen]])

    def chunk(self) -> int:
        size = 0
        for count, item in enumerate(self._items, 1):
            size += sum(map(size_of, item))
            if size >= _MESSAGE_BYTES:
                return count
        return len(self)

    def pack(self, sent: np.ndarray | None) -> PackedItems:
        layout, lengths, rows, heads, next_row = self._layout, [], [], [], 1
        for item in self._items:
            head = [arrays.as_bytes(cell) for cell, place in zip(item, layout.places) if place.track == INLINE]
            start, counts = next_row, []
            for track, refs in enumerate(layout.tracks):
                sizes, data = _rows_of([(cell, at) for cell, at in zip(item, layout.places) if at.track == track])
                lengths.append(sizes)
                rows.append(data)
                next_row += len(sizes)
                counts += [len(sizes)] * (refs == VARYING)
            words = np.concatenate([np.array(counts, np.int32), np.arange(start, next_row, dtype=np.int32)])
            heads.append(np.concatenate([*head, words.view(np.uint8)]))
        all_lengths = np.concatenate([*lengths, [len(head) for head in heads]]).astype(np.int32)
        return PackedItems((layout,), NO_INT32, len(self), all_lengths, np.concatenate([*rows, *heads]))


def _rows_of(track: Sequence[tuple[np.ndarray, Place]]) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and the joined bytes of one item's rows on a track."""
    if track[0][1].codec == TEXT:
        return arrays.encode_text(track[0][0])
    steps = np.hstack([arrays.as_bytes(cell).reshape(len(cell), place.size) for cell, place in track])
    return np.full(len(steps), steps.shape[1]), steps.reshape(-1)
