"""Turning items into arrays."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.errors import SignatureError
from replay_core.spec.ragged import Ragged
from replay_core.spec.signature import Field, Signature
from replay_core.storage.batches import columns
from replay_core.storage.batches.arrangement import Arrangement, ColumnPlace
from replay_core.storage.batches.columns import CodedColumn, PaddedColumn, RowList, Shape
from replay_core.storage.batches.gather import gather
from replay_core.storage.batches.texts import read_texts
from replay_core.storage.items.layout import ARRAY, TEXT, Layout, entry_bytes_of
from replay_core.storage.items.packed import ItemView
from replay_core.storage.items.plans import measure_tracks
from replay_core.storage.pool.buffers import address_of, allocate

IN_ORDER = np.empty(0, np.int64)
_NO_COMMON_BUFFER = np.empty(64, np.uint8)
# Items are read with their padding if that makes a small batch, or else a few times their size up to a limit.
_SMALL_PADDED_BYTES = 2**21
_MOST_PADDING = 4
_MOST_PADDED_BYTES = 2**30


@dataclass(slots=True)
class ColumnBlock:
    """Items of one signature, as a column for each field. `storage/batches/columns.py` has the kinds of column."""

    signature: Signature
    arrays: list[Any]
    is_plain: bool = True  # all columns are arrays. If not, `finish` makes them what users see.
    rows: np.ndarray | None = None  # the items' rows in the batch; None if they are all of it, in order

    def __len__(self) -> int:
        first = self.arrays[0]
        if isinstance(first, CodedColumn):
            return len(first.places) if first.offsets is None else len(first.offsets) - 1
        return len(first)

    def moved(self, rows: np.ndarray) -> "ColumnBlock":
        """The same items, where row `i` of their batch has become row `rows[i]`."""
        if self.rows is not None:
            rows = rows[self.rows]
        return ColumnBlock(self.signature, self.arrays, self.is_plain, rows)

    def decoded(self) -> "ColumnBlock":
        if CodedColumn not in map(type, self.arrays):
            return self
        arrays = [column.decode() if isinstance(column, CodedColumn) else column for column in self.arrays]
        return ColumnBlock(self.signature, arrays, set(map(type, arrays)) == {np.ndarray}, self.rows)


@functools.lru_cache(maxsize=512)
def arrangement_of(layout: Layout, count: int, longest: tuple[int, ...] = ()) -> Arrangement:
    """The arrays for `count` items. The fields on varying tracks are padded to their `longest`."""
    shapes = [(count, *field.shape) for field in layout.gathered]
    for index, length in zip(layout.on_varying_tracks, longest):
        shapes[index] = (count, length, *shapes[index][2:])
    return Arrangement([(shape, field.dtype) for shape, field in zip(shapes, layout.gathered)])


@functools.lru_cache(maxsize=512)
def _entries_of(layout: Layout) -> list[tuple[int | None, Shape, np.dtype, int]]:
    """For each field: its number among those on varying tracks, and the shape, dtype and bytes of one entry or row."""
    entries = []
    for index, field in enumerate(layout.gathered):
        line = layout.on_varying_tracks.index(index) if index in layout.on_varying_tracks else None
        shape: Any = field.shape if line is None else field.shape[1:]
        entries.append((line, shape, field.dtype, math.prod(shape) * field.dtype.itemsize))
    return entries


def _allocate_packed(layout: Layout, count: int, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """As `Arrangement.allocate`, with each field on a varying track packed at its line of `offsets`."""
    first_line = address_of(offsets[0].view(np.uint8))
    totals = offsets[:, -1].tolist()
    described: list[int] = []
    arrays = []
    batch_bytes = 0
    for line, shape, dtype, entry_bytes in _entries_of(layout):
        entries = count if line is None else totals[line]
        nbytes = entries * entry_bytes
        batch_bytes += nbytes
        columns.check_batch_bytes(batch_bytes)
        own = allocate(nbytes)
        arrays.append(np.ndarray((entries, *shape), dtype, own))  # type: ignore[arg-type]
        packed_at = 0 if line is None else first_line + 8 * line * (count + 1)
        described += 0, address_of(own), nbytes, entry_bytes, packed_at
    return _NO_COMMON_BUFFER, np.frombuffer(np.array(described, np.int64), ColumnPlace.dtype), arrays


# The items of a block that have one layout: that, their heads, and their rows, or IN_ORDER if they are all of it.
_Part = tuple[Layout, np.ndarray, np.ndarray]


def read(view: ItemView, packed: bool = False) -> list[ColumnBlock]:
    """One block for each form among the items. The blocks refer to nothing of the view's.

    If the batch is to be `packed`, no item is read with padding.
    """
    if len(view.layouts) == 1:
        return [_read_block(view.blobs, len(view.heads), [(view.layouts[0], view.heads, IN_ORDER)], packed)]
    layout_of = view.layout_of
    if not len(layout_of):
        layout_of = np.zeros(len(view.heads), np.int32)
    groups: dict[Any, list[tuple[Layout, np.ndarray]]] = {}
    for index, layout in enumerate(view.layouts):
        rows = np.flatnonzero(layout_of == index)
        if len(rows):
            groups.setdefault(layout.form, []).append((layout, rows))
    blocks = []
    for members in groups.values():
        all_rows = np.sort(np.concatenate([rows for _, rows in members]))
        parts = [(layout, view.heads[rows], np.searchsorted(all_rows, rows)) for layout, rows in members]
        block = _read_block(view.blobs, len(all_rows), parts, packed)
        if len(groups) > 1:
            block.rows = all_rows
        blocks.append(block)
    return blocks


def _read_block(blobs: np.ndarray, count: int, parts: Sequence[_Part], packed: bool) -> ColumnBlock:
    first = parts[0][0]
    varying = first.on_varying_tracks
    longest: tuple[int, ...] = ()
    if varying:
        lengths = _measure(blobs, count, parts)
        longest = () if packed else _longest_to_pad_to(first, lengths)
    if varying and not longest:
        offsets = np.zeros((len(varying), count + 1), np.int64)
        np.add.accumulate(lengths, 1, out=offsets[:, 1:])
        common, described, arrays = _allocate_packed(first, count, offsets)
    else:
        common, described, arrays = arrangement_of(first, count, longest).allocate()
    for layout, heads, rows in parts:
        gather(blobs, heads, layout.plan, common, described, rows, 0)
    if not (first.in_own_blobs or varying):
        return ColumnBlock(first.signature, arrays)
    for index in first.in_own_blobs:
        arrays[index] = read_own_blobs(blobs, arrays[index], first, index)
    for line, index in enumerate(varying):
        if longest:
            arrays[index] = PaddedColumn(arrays[index], lengths[line])
        elif isinstance(arrays[index], CodedColumn):
            arrays[index].offsets = offsets[line]
        else:
            arrays[index] = Ragged(arrays[index], offsets[line])
    return ColumnBlock(first.signature, arrays, set(map(type, arrays)) == {np.ndarray})


def _measure(blobs: np.ndarray, count: int, parts: Sequence[_Part]) -> np.ndarray:
    """A line of the items' lengths for each field on a varying track."""
    lengths = np.empty((len(parts[0][0].on_varying_tracks), count), np.int64)
    for layout, heads, rows in parts:
        measure_tracks(blobs, heads, layout.plan, layout.varying_fields, rows, lengths)
    return lengths


def _longest_to_pad_to(layout: Layout, lengths: np.ndarray) -> tuple[int, ...]:
    """The longest in each line of `lengths`, or nothing if the items are better read without padding."""
    count = lengths.shape[1]
    longest = lengths.max(1, initial=0).tolist()
    nbytes = count * max(longest) * layout.signature.nbytes
    is_cheap = nbytes <= _SMALL_PADDED_BYTES or (
        nbytes <= _MOST_PADDED_BYTES and count * sum(longest) <= _MOST_PADDING * lengths.sum()
    )
    return tuple(longest) if is_cheap and set(layout.in_own_blobs).isdisjoint(layout.on_varying_tracks) else ()


def read_own_blobs(blobs: np.ndarray, ids: np.ndarray, layout: Layout, index: int) -> Any:
    """The column of a field whose cells are whole blobs, from their `ids`."""
    place = layout.places[index]
    cell = layout.cells[index]
    name = layout.signature.names[index]
    if place.codec == TEXT:
        return read_texts(blobs, ids, cell.dtype)
    if place.codec != ARRAY:
        return columns.read_coded(blobs, ids, place.codec, cell, name)
    if entry_bytes_of(cell):
        return columns.read_arrays(blobs, ids, cell, place.size)
    return columns.read_shaped_arrays(blobs, ids, cell, name)


def assemble(blocks: Sequence[ColumnBlock], count: int) -> ColumnBlock:
    """One block of `count` rows, with nothing left to decode. A later block overwrites an earlier one's rows."""
    first = blocks[0]
    if len(blocks) == 1 and first.rows is None:
        return first if first.is_plain else first.decoded()
    signature = first.signature
    for block in blocks[1:]:
        if block.signature is not signature:
            signature = loosest(signature, block.signature)
    blocks = [block if block.is_plain else block.decoded() for block in blocks]
    places = [slice(None) if block.rows is None else block.rows for block in blocks]
    arrays = []
    is_plain = True
    for index, field in enumerate(signature.fields):
        parts = [block.arrays[index] for block in blocks]
        if None in field.shape:
            arrays.append(_as_rows(parts, places, count))
            is_plain = False
            continue
        out = parts[0]  # a batch that was read ahead is repaired where it is
        if first.rows is not None:
            out = columns.new_array((count, *field.shape), field.dtype)
        for part, at in zip(parts, places):
            if part is not out:
                out[at] = part
        arrays.append(out)
    return ColumnBlock(signature, arrays, is_plain)


def _as_rows(parts: Sequence[Any], places: Sequence[Any], count: int) -> RowList:
    rows = RowList([None] * count)
    for part, at in zip(parts, places):
        for row, value in zip(range(count) if isinstance(at, slice) else at.tolist(), part):
            rows[row] = value
    return rows


def loosest(one: Signature, two: Signature) -> Signature:
    """The signature that fits both: `one`, with None for each axis on which the two differ."""
    if one.paths == two.paths and one.fields == two.fields:
        return one
    pairs = list(zip(one.fields, two.fields))
    if one.paths != two.paths or any(a.dtype != b.dtype or len(a.shape) != len(b.shape) for a, b in pairs):
        raise SignatureError(f"items that differ cannot share a batch: {one.conflict(two)}")
    shapes = [tuple(n if n == m else None for n, m in zip(a.shape, b.shape)) for a, b in pairs]
    if all(shape == field.shape for shape, field in zip(shapes, one.fields)):
        return one
    return Signature(one.node, [Field(shape, field.dtype) for shape, field in zip(shapes, one.fields)])


def finish(block: ColumnBlock, packed: bool = False, declared: Sequence[Signature] = ()) -> ColumnBlock:
    """A whole batch as users see it: padded or, with `packed`, with a `Ragged` for each field that may vary.

    Items may be stored with fixed shapes in tables that have `declared` them to vary.
    """
    block = block.decoded()
    signature = block.signature
    if not packed:
        return ColumnBlock(signature, list(map(columns.padded, block.arrays, signature.fields, signature.paths)))
    for each in declared:
        signature = loosest(signature, each)
    pairs = zip(block.arrays, signature.fields)
    return ColumnBlock(signature, [columns.packed(column, field.shape, field.dtype) for column, field in pairs], False)


def empty_block(signature: Signature) -> ColumnBlock:
    return ColumnBlock(signature, [columns.packed([], field.shape, field.dtype) for field in signature.fields], False)


def split(blocks: Sequence[ColumnBlock], count: int) -> list[Any]:
    """Each item alone, nested and without padding."""
    items: list[Any] = [None] * count
    for block in blocks:
        rows = range(count) if block.rows is None else block.rows.tolist()
        for row, *leaves in zip(rows, *map(columns.rows_of, block.decoded().arrays)):
            items[row] = block.signature.nest(leaves)
    return items
