"""Inserting rows that differ in shape. The column of such a field is an array of the rows' arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.client.backend import PendingItems
from replay_core.client.inserting import TableRules
from replay_core.datasets.columns import count_rows, is_ragged, map_leaves, size_of
from replay_core.errors import SignatureError
from replay_core.spec import arrays, tree
from replay_core.spec.signature import Field, Signature, element_count, shape_fits
from replay_core.storage.layout import INLINE, RAW, TEXT, VARYING, Layout, Place
from replay_core.storage.packed import NO_INT32, PackedItems

_MESSAGE_BYTES = 2**21
# On a track, each step is a blob with some 20 bytes of bookkeeping. Smaller steps than this stay together in the head.
_SMALLEST_STEP_BYTES = 128

Piece = tuple[PendingItems, np.ndarray]  # items and their priorities


def prepare(rules: TableRules, data: Any, priorities: Any, declared: Signature | None) -> list[Piece]:
    """Check the rows against the table or, if that has no signature yet, against the one that the dataset declares."""
    count = count_rows(data)
    checked = rules.check_priorities(priorities, count)
    signature = rules.signature or declared
    if signature is None or not _varies_in_length_only(signature):
        if not rules.is_final:
            raise SignatureError(
                "these items differ in shape, so the table needs flexible=True, or a signature with None for such axes"
            )
        return _by_shape(rules, data, checked, range(count))
    pending = PendingRagged.of(signature, tree.flatten_as(signature.node, data))
    if _step_bytes(signature) >= _SMALLEST_STEP_BYTES:
        return [(pending, checked)]
    if rules.is_final:
        return _by_shape(rules, data, checked, range(count))
    first = (pending.select(slice(1)), checked[:1])  # it tells the table which axes vary
    rules = TableRules(dataclasses.replace(rules.info, signature=signature.spec()))
    return [first, *_by_shape(rules, data, checked, range(1, count))]


def _varies_in_length_only(signature: Signature) -> bool:
    return not any(None in field.shape[1:] for field in signature.fields)


def _step_bytes(signature: Signature) -> int:
    """Of the widest field that varies."""
    varying = [field for field in signature.fields if None in field.shape]
    return max((element_count(field.shape) * field.dtype.itemsize for field in varying), default=0)


def _by_shape(rules: TableRules, data: Any, priorities: np.ndarray, rows: range) -> list[Piece]:
    """A piece for each run of rows of one shape, laid out as `insert` would."""
    varying = [column for column in tree.flatten(data)[1] if is_ragged(column)]
    pieces: list[Piece] = []
    for _, members in itertools.groupby(rows, lambda row: [column[row].shape for column in varying]):
        run = list(members)
        chosen = slice(run[0], run[-1] + 1)
        pending, _ = rules.prepare(map_leaves(functools.partial(_stacked, chosen), data), None)
        pieces.append((pending, priorities[chosen]))
    return pieces


def _stacked(rows: slice, column: np.ndarray) -> np.ndarray:
    if is_ragged(column):
        return np.stack(list(column[rows]))
    return column[rows]


@functools.lru_cache(maxsize=64)
def _layout(node: tree.Node, fields: tuple[Field, ...], groups: tuple[int, ...], names: str) -> Layout:
    """Fields of numbers in one group have equal lengths, and share a blob for each step.

    `names` is only for the cache: nodes compare without their order and names.
    """
    places = []
    tracks: list[int] = []
    inline = 0
    track_of: dict[int, int] = {}
    bytes_of: dict[int, int] = {}
    for field, group in zip(fields, groups):
        varies = None in field.shape
        size = element_count(field.shape) * field.dtype.itemsize
        if arrays.is_text(field.dtype):
            places.append(Place(len(tracks), TEXT, 0, 0))
            tracks.append(VARYING if varies else element_count(field.shape))
        elif varies:
            if group not in track_of:
                track_of[group] = len(tracks)
                bytes_of[group] = 0
                tracks.append(VARYING)
            places.append(Place(track_of[group], RAW, bytes_of[group], size))
            bytes_of[group] += size
        else:
            places.append(Place(INLINE, RAW, inline, size))
            inline += size
    return Layout(Signature(node, fields), places, tracks, inline)


class PendingRagged:
    """Items whose first axes lie on tracks of varying length, so that one layout serves all lengths."""

    def __init__(self, layout: Layout, items: Sequence[Sequence[np.ndarray]]) -> None:
        self._layout = layout
        self._items = items

    @classmethod
    def of(cls, signature: Signature, columns: Sequence[np.ndarray]) -> "PendingRagged":
        """Checks and casts. Only a first axis of `signature` may vary."""
        checked = []
        lengths = []
        for column, field, name in zip(columns, signature.fields, signature.names):
            cells = column if is_ragged(column) else [column[row, ...] for row in range(len(column))]
            for cell in cells:
                if not shape_fits(cell.shape, field.shape):
                    raise SignatureError(f"{tree.describe(name)} has shape {cell.shape}, expected {field.shape}")
            checked.append([arrays.cast(cell, field.dtype, name) for cell in cells])
            lengths.append([cell.shape[:1] for cell in cells])
        groups = tuple(map(lengths.index, lengths))
        return cls(_layout(signature.node, signature.fields, groups, repr(signature.node)), list(zip(*checked)))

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

    def pack(self) -> PackedItems:
        layout = self._layout
        lengths = []
        blobs = []
        heads = []
        next_id = 1
        for item in self._items:
            cells = list(zip(item, layout.places))
            first_id = next_id
            counts = []
            for track, refs in enumerate(layout.tracks):
                sizes, data = _blobs_of([(cell, place) for cell, place in cells if place.track == track])
                lengths.append(sizes)
                blobs.append(data)
                next_id += len(sizes)
                if refs == VARYING:
                    counts.append(len(sizes))
            inline = [arrays.as_bytes(cell) for cell, place in cells if place.track == INLINE]
            words = np.concatenate([np.array(counts, np.int32), np.arange(first_id, next_id, dtype=np.int32)])
            heads.append(np.concatenate([*inline, words.view(np.uint8)]))
        all_lengths = np.concatenate([*lengths, [len(head) for head in heads]]).astype(np.int32)
        return PackedItems((layout,), NO_INT32, len(self), all_lengths, np.concatenate([*blobs, *heads]))


def _blobs_of(track: Sequence[tuple[np.ndarray, Place]]) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and the joined bytes of one item's blobs on a track."""
    first_cell, first_place = track[0]
    if first_place.codec == TEXT:
        return arrays.encode_text(first_cell)
    steps = np.hstack([arrays.as_bytes(cell).reshape(len(cell), place.size) for cell, place in track])
    return np.full(len(steps), steps.shape[1]), steps.reshape(-1)
