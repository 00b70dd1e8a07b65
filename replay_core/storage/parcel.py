"""Parcels: items on their way between processes or stores, with each shared row once and frames still coded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.kernels import items, parcels
from replay_core.kernels import rows as row_kernels
from replay_core.kernels.memory import address_of
from replay_core.kernels.rows import ROW
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.storage.buffers import allocate
from replay_core.storage.layout import TEXT, Layout
from replay_core.structure import arrays

NO_INT32 = np.empty(0, np.int32)


class ItemView(NamedTuple):
    """Items in a row table. It is valid while `owner` lives or, for a store's rows, until the store next changes."""

    rows: int  # the row table's address
    heads: np.ndarray  # int32 row ids
    layouts: Sequence[Layout]
    layout_of: np.ndarray = NO_INT32  # each item's index into `layouts`; empty if there is one layout
    owner: object = None

    def plans(self) -> np.ndarray:
        return np.array([layout.plan_address for layout in self.layouts], np.int64)

    def select(self, chosen: slice | np.ndarray) -> "ItemView":
        layout_of = self.layout_of[chosen] if len(self.layout_of) else NO_INT32
        return ItemView(self.rows, self.heads[chosen], self.layouts, layout_of, self.owner)


@dataclass(slots=True)
class Parcel:
    """`data` joins the shared rows and then `count` heads, whose references number the shared rows from 1.

    A writer gives its shared rows `names`, under which the receiver holds them. A row that it sent before has the
    length -1 and no bytes.
    """

    layouts: Sequence[Layout]
    layout_of: np.ndarray
    count: int
    lengths: np.ndarray  # int32
    data: np.ndarray  # uint8
    names: np.ndarray = field(default_factory=lambda: NO_INT32)

    @property
    def shared(self) -> int:
        return len(self.lengths) - self.count

    def index(self) -> ItemView:
        """Find the rows. The items are safe to read only after `check`."""
        if not 0 <= self.count <= len(self.lengths) or len(self.names) not in (0, self.shared):
            raise InvalidInputError("malformed parcel: its counts of items, rows and names disagree")
        if len(self.layout_of) not in (0, self.count) or (self.count and not self.layouts):
            raise InvalidInputError("malformed parcel: not every item has a layout")
        table = np.empty((len(self.lengths) + 1) * ROW.itemsize, np.uint8)
        if not parcels.index_rows(self.lengths, self.data, len(self.names), table):
            raise InvalidInputError(f"malformed parcel: its rows' lengths do not add up to {len(self.data)} bytes")
        heads = np.arange(self.shared + 1, len(self.lengths) + 1, dtype=np.int32)
        return ItemView(address_of(table), heads, self.layouts, self.layout_of, (table, self.data))

    def check(self, view: ItemView) -> ItemView:
        at = items.first_malformed(view.rows, self.shared, view.heads, view.plans(), view.layout_of)
        if at >= 0:
            raise InvalidInputError(f"malformed parcel: item {at} does not follow its layout")
        return view

    def open(self) -> ItemView:
        """The items of a parcel that omits no row."""
        if len(self.names):
            raise InvalidInputError("malformed parcel: it names rows that only a service can hold")
        return self.check(self.index())


def pack(view: ItemView, sent: np.ndarray | None = None) -> Parcel:
    """Copy items into a parcel.

    `sent` says, for each row id, whether the receiver holds the row. With it, rows are named by their ids, and those
    already held are omitted.
    """
    count, plans, totals = len(view.heads), view.plans(), np.empty(2, np.int64)
    parcels.count_all_refs(view.rows, view.heads, plans, view.layout_of, totals)
    refs, head_bytes = totals.tolist()
    heads, shared = allocate(head_bytes), np.empty(refs, np.int32)
    lookup = np.zeros(1 << (refs + refs // 2).bit_length(), np.int32)
    shared = shared[: parcels.pack_heads(view.rows, view.heads, plans, view.layout_of, lookup, shared, heads)]
    ids = np.concatenate([shared, view.heads]) if len(shared) else view.heads
    sizes = np.empty(len(ids), np.int64)
    row_kernels.measure_rows(view.rows, ids, sizes)
    lengths = sizes.astype(np.int32)
    if not len(shared):
        return Parcel(view.layouts, view.layout_of, count, lengths, heads, NO_INT32)
    carried, carried_sizes = shared, sizes[: len(shared)]
    if sent is not None:
        is_held = sent.take(shared)
        lengths[: len(shared)][is_held] = -1
        carried, carried_sizes = shared[~is_held], carried_sizes[~is_held]
    data = allocate(int(carried_sizes.sum()) + head_bytes)
    row_kernels.join_rows(view.rows, carried, data)
    data[len(data) - head_bytes :] = heads
    return Parcel(view.layouts, view.layout_of, count, lengths, data, NO_INT32 if sent is None else shared)


def pack_columns(layout: Layout, columns: Sequence[np.ndarray]) -> Parcel:
    """A parcel of items that share nothing. `layout` is a `flat_layout`; `columns` passed `Signature.columns`."""
    count, size = len(columns[0]), layout.inline + 4 * sum(layout.tracks)
    heads = allocate(count * size)
    lengths, texts, shared, ref_offset = [], [], 0, layout.inline
    for column, place, spec, name in zip(columns, layout.places, layout.signature.fields, layout.signature.names):
        if place.codec != TEXT:
            parcels.interleave(arrays.as_bytes(column.astype(spec.dtype, copy=False)), count, place.offset, size, heads)
            continue
        text_lengths, text = arrays.encode_text(column, name)
        if column.size and text_lengths.max() > MAX_ITEM_BYTES:
            raise InvalidInputError(f"field {name} holds a text of more than {MAX_ITEM_BYTES} bytes")
        refs = np.arange(shared + 1, shared + column.size + 1, dtype=np.int32)
        parcels.interleave(refs.view(np.uint8), count, ref_offset, size, heads)
        lengths.append(text_lengths.astype(np.int32))
        texts.append(text)
        shared += column.size
        ref_offset += 4 * layout.tracks[place.track]
    head_lengths = np.full(count, size, np.int32)
    if not texts:
        return Parcel((layout,), NO_INT32, count, head_lengths, heads, NO_INT32)
    return Parcel((layout,), NO_INT32, count, np.concatenate([*lengths, head_lengths]), np.concatenate([*texts, heads]))
