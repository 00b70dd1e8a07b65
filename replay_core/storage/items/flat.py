"""Items that share nothing, as `insert` makes them: their layout, and packing them from columns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.spec import arrays, tree
from replay_core.spec.compression import Codec
from replay_core.spec.kinds import Transitions
from replay_core.spec.ragged import Ragged, offsets_of
from replay_core.spec.signature import Field, Signature
from replay_core.storage.batches.columns import take_rows
from replay_core.storage.codecs import coding
from replay_core.storage.items.layout import ARRAY, INLINE, TEXT, Layout, LayoutBuilder, entry_bytes_of, nbytes_of
from replay_core.storage.items.packed import MESSAGE_ITEMS, NO_INT32, PackedItems
from replay_core.storage.items.packed_kernels import interleave
from replay_core.storage.pool.buffers import allocate

_CHUNK_BYTES = 2**20  # bounds the extra memory of an insert, and how long it holds the service's lock
_ITEMS_MEASURED = 4096
_TEXTS_CHECKED = 1024


def is_group(field: Field) -> bool:
    """Whether the field is a fixed number of arrays of numbers, each of a length of its own."""
    return field.shape[1:2] == (None,) and field.shape.count(None) == 1 and nbytes_of(field) > 0


def flat_layout(signature: Signature, codecs: Sequence[Codec | None] = ()) -> Layout:
    """The layout of items that share nothing.

    Plain numbers lie inline. Each text, coded frame and varying array is a blob, as is each array of a group.
    """
    builder = LayoutBuilder()
    for field, name, codec in itertools.zip_longest(signature.fields, signature.names, codecs):
        axes = 0 if codec is None else coding.frame_axes(codec, field, name)
        if codec is not None and nbytes_of(field):
            frame = Field(field.shape[len(field.shape) - axes :], field.dtype)
            builder.add_track(field, coding.number_of(codec), axes, 1 if None in frame.shape else nbytes_of(frame))
        elif arrays.is_text(field.dtype):
            builder.add_track(field, TEXT, 0, 0)
        elif None not in field.shape:
            builder.add_inline(field)
        else:
            cell = Field(field.shape[1:], field.dtype) if is_group(field) else field
            builder.add_track(field, ARRAY, len(cell.shape), entry_bytes_of(cell) or 1)
    return builder.build(signature.node)


class PendingColumns:
    """Items of a `flat_layout` as checked columns, which are packed a chunk at a time.

    A field that is stored as whole blobs comes as an array of texts or of `bytes`. It comes as a `Ragged` if it lies
    on a varying track, or its blobs hold just the arrays' bytes.
    """

    def __init__(self, layout: Layout, columns: Sequence[Any]) -> None:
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
        return PendingColumns(Layout(own.signature, own.places, own.tracks, own.inline, returns=returns), self.columns)

    def chunk(self) -> int:
        """How many of the first items to send in one message."""
        count = max(min(_CHUNK_BYTES // max(self._layout.inline, 1), MESSAGE_ITEMS, self._count), 1)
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
                    arrays.encode_text(texts[start : start + _TEXTS_CHECKED], name)
        largest = self._sizes().max(initial=0) if layout.tracks else layout.inline
        if largest > most_bytes:
            raise InvalidInputError(f"an item takes {largest} bytes, but the limit is {most_bytes}")

    def _sizes(self) -> np.ndarray:
        """Each item's stored bytes."""
        layout = self._layout
        sizes = np.full(self._count, layout.refs_start)
        for index, refs in zip(layout.on_tracks, layout.tracks):
            column = self.columns[index]
            values = column.values if isinstance(column, Ragged) else column
            if values.dtype.hasobject:
                cells = (cell.encode(errors="replace") if isinstance(cell, str) else cell for cell in values.flat)
                lengths = np.fromiter(map(len, cells), np.int64, values.size)
            else:
                lengths = column.lengths.reshape(-1) * layout.places[index].size
            entry_refs = layout.entry_refs[index]
            firsts = column.offsets * entry_refs if entry_refs else refs * np.arange(self._count + 1)
            sizes += np.diff(offsets_of(lengths + 4)[firsts])
        return sizes

    def pack(self) -> PackedItems:
        return pack_columns(self._layout, self.columns)


def pack_columns(layout: Layout, columns: Sequence[Any]) -> PackedItems:
    """Pack items that are given as for `PendingColumns`."""
    count = len(columns[0])
    head_bytes = layout.refs_start + 4 * layout.fixed_refs
    heads = allocate(count * head_bytes)
    head_lengths = np.full(count, head_bytes, np.int32)
    blob_lengths = []
    blob_data = []
    refs_of_tracks = []
    first_ref = 1
    for column, place, spec, name in zip(columns, layout.places, layout.signature.fields, layout.signature.names):
        if place.track == INLINE:
            interleave(arrays.as_bytes(column.astype(spec.dtype, copy=False)), count, place.offset, head_bytes, heads)
            continue
        values = column.values if isinstance(column, Ragged) else column
        if values.dtype.hasobject:
            lengths, data = arrays.encode_text(values, name)
        else:
            lengths, data = column.lengths.reshape(-1) * place.size, arrays.as_bytes(values)
        if len(data) > MAX_ITEM_BYTES and lengths.max() > MAX_ITEM_BYTES:
            raise InvalidInputError(f"{tree.describe(name)} holds a value of more than {MAX_ITEM_BYTES} bytes")
        blob_lengths.append(lengths)
        blob_data.append(data)
        refs_of_tracks.append(np.arange(first_ref, first_ref + len(lengths), dtype=np.int32))
        first_ref += len(lengths)
    if not layout.tracks:
        return PackedItems((layout,), NO_INT32, count, head_lengths, heads, NO_INT32)
    if layout.on_varying_tracks:
        inline = heads.reshape(count, head_bytes)[:, : layout.inline]
        head_lengths, heads = _varying_heads(layout, columns, inline, refs_of_tracks)
    else:
        offset = layout.refs_start
        for refs, width in zip(refs_of_tracks, layout.tracks):
            interleave(refs.view(np.uint8), count, offset, head_bytes, heads)
            offset += 4 * width
    data = np.concatenate([*blob_data, heads], out=allocate(sum(map(len, blob_data)) + len(heads)))
    return PackedItems((layout,), NO_INT32, count, np.concatenate([*blob_lengths, head_lengths], dtype=np.int32), data)


def _varying_heads(
    layout: Layout, columns: Sequence[Any], inline: np.ndarray, refs_of_tracks: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and the joined bytes of the heads."""
    count = len(inline)
    counts = [np.full(count, refs) for refs in layout.tracks]
    varying = []
    for index in layout.on_varying_tracks:
        varying.append(columns[index].lengths * layout.entry_refs[index])
        counts[layout.places[index].track] = varying[-1]
    items = np.arange(count)
    owners = np.concatenate([*[items] * len(varying), *(np.repeat(items, each) for each in counts)])
    words = np.concatenate([*varying, *refs_of_tracks], dtype=np.int32)[np.argsort(owners, kind="stable")]
    parts = np.stack([np.full(count, layout.inline), 4 * np.bincount(owners, minlength=count)], axis=1)
    is_word = np.repeat(np.tile([False, True], count), parts.reshape(-1))
    heads = np.empty(len(is_word), np.uint8)
    heads[is_word] = words.view(np.uint8)
    heads[~is_word] = inline.reshape(-1)
    return parts.sum(1), heads
