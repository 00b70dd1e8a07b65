"""Packed items: items on their way between processes or stores, with each shared blob once and frames still coded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.jit import Record, record_address
from replay_core.storage import packed_kernels as kernels
from replay_core.storage.blobs import NO_BLOB, Blob, join_blobs, measure_blobs
from replay_core.storage.buffers import allocate
from replay_core.storage.layout import Layout
from replay_core.storage.plans import count_well_formed

NO_INT32 = np.empty(0, np.int32)


class EpisodeEnd(Record):
    """An episode of a table of `Steps` that was cut off after its last step had been sent."""

    stream: int
    position: int  # of its final observation


class ItemView(NamedTuple):
    """Items among some blobs. It is valid while `owner` lives or, for a store's blobs, until the store next changes."""

    blobs: np.ndarray  # a `Blob` for each id
    heads: np.ndarray  # int32 blob ids
    layouts: Sequence[Layout]
    layout_of: np.ndarray = NO_INT32  # each item's index into `layouts`; empty if there is one layout
    owner: object = None

    def select(self, chosen: slice | np.ndarray) -> "ItemView":
        layout_of = self.layout_of[chosen] if len(self.layout_of) else NO_INT32
        return ItemView(self.blobs, self.heads[chosen], self.layouts, layout_of, self.owner)


@dataclass(slots=True)
class PackedItems:
    """`data` joins the shared blobs and then `count` heads, whose references number the shared blobs from 1.

    A writer gives its shared blobs `names`, under which the receiver holds them. A blob that it sent before has the
    length OMITTED and no bytes.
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

    def check_counts(self) -> None:
        count = self.count
        if not 0 <= count <= len(self.lengths) or len(self.names) not in (0, len(self.lengths) - count):
            raise InvalidInputError("malformed items: its counts of items, blobs and names disagree")
        if len(self.layout_of) not in (0, count) or (count and not self.layouts):
            raise InvalidInputError("malformed items: not every item has a layout")

    def open(self) -> ItemView:
        """The items, checked so that they are safe to read. No blob may be omitted."""
        return self.check(self.index())

    def index(self) -> ItemView:
        """Find the blobs. The items are safe to read only after `check`."""
        if len(self.names):
            raise InvalidInputError("malformed items: it names blobs that only a service can hold")
        self.check_counts()
        blobs = np.empty(len(self.lengths) + 1, Blob.dtype)
        if not kernels.index_blobs(self.lengths, self.data, blobs):
            raise InvalidInputError(f"malformed items: its blobs' lengths do not add up to {len(self.data)} bytes")
        heads = np.arange(self.shared + 1, len(self.lengths) + 1, dtype=np.int32)
        return ItemView(blobs, heads, self.layouts, self.layout_of, self.data)

    def check(self, view: ItemView) -> ItemView:
        good = count_well_formed(view.blobs, self.shared, view.heads, plans_of(self.layouts), view.layout_of)
        if good < len(view.heads):
            raise InvalidInputError(f"malformed items: item {good} does not follow its layout")
        return view


def plans_of(layouts: Sequence[Layout]) -> np.ndarray:
    """For kernels that take several."""
    if len(layouts) == 1:
        return layouts[0].plans
    return np.array([record_address(layout.plan) for layout in layouts], np.int64)


def pack(view: ItemView) -> PackedItems:
    """Copy items, with all their blobs."""
    count = len(view.heads)
    if len(view.layouts) == 1 and not view.layouts[0].tracks:  # the heads are all there is, and of one size
        size = view.layouts[0].inline
        data = allocate(count * size)
        join_blobs(view.blobs, view.heads, data)
        lengths = np.frombuffer(size.to_bytes(4, "little") * count, np.int32)
        return PackedItems(view.layouts, view.layout_of, count, lengths, data, NO_INT32)
    heads, shared = _pack_heads(view)
    if not len(shared):
        return PackedItems(view.layouts, view.layout_of, count, _lengths(view, view.heads), heads, NO_INT32)
    lengths = _lengths(view, np.concatenate([shared, view.heads]))
    shared_bytes = int(lengths[: len(shared)].sum(dtype=np.int64))
    data = allocate(shared_bytes + len(heads))
    join_blobs(view.blobs, shared, data)
    data[shared_bytes:] = heads
    return PackedItems(view.layouts, view.layout_of, count, lengths, data, NO_INT32)


def with_heads(view: ItemView, heads: np.ndarray) -> ItemView:
    """The items with a table of blobs of their own. `heads` has each head's `Blob`, which the view's table may lack."""
    numbered = view._replace(blobs=heads, heads=np.arange(len(heads), dtype=np.int32))
    if not any(layout.tracks for layout in view.layouts):
        return numbered
    data, shared = _pack_heads(numbered)
    blobs = np.empty(1 + len(shared) + len(heads), Blob.dtype)
    kernels.index_blobs(np.ascontiguousarray(heads["length"]), data, blobs[len(shared) :])
    blobs[: 1 + len(shared)] = view.blobs.take(np.append(NO_BLOB, shared))
    return view._replace(blobs=blobs, heads=numbered.heads + np.int32(1 + len(shared)), owner=(view.owner, data))


def _pack_heads(view: ItemView) -> tuple[np.ndarray, np.ndarray]:
    """The joined heads, and the ids of the blobs that their references now number from 1."""
    plans = plans_of(view.layouts)
    refs, nbytes = kernels.measure_heads(view.blobs, view.heads, plans, view.layout_of)
    heads = allocate(nbytes)
    shared = np.empty(refs, np.int32)
    hash_table = np.zeros(1 << (refs + refs // 2).bit_length(), np.int32)
    count = kernels.pack_heads(view.blobs, view.heads, plans, view.layout_of, hash_table, shared, heads)
    return heads, shared[:count]


def _lengths(view: ItemView, ids: np.ndarray) -> np.ndarray:
    lengths = np.empty(len(ids), np.int64)
    measure_blobs(view.blobs, ids, lengths)
    return lengths.astype(np.int32)
