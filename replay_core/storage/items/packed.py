"""Items where they lie, and items packed to travel, with each shared blob once and frames still coded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.jit import keeping_gil, record_address
from replay_core.storage.items import packed_kernels as kernels
from replay_core.storage.items.layout import Layout
from replay_core.storage.pool.blobs import Blob, join_blobs
from replay_core.storage.pool.buffers import allocate
from replay_core.storage.steps.rows import StepStamp

NO_INT32 = np.empty(0, np.int32)
NO_STAMPS = np.empty(0, StepStamp.dtype)
MESSAGE_ITEMS = 2**15  # at most
NO_BLOBS = np.empty(0, Blob.dtype)
_measure_briefly = keeping_gil(kernels.measure_heads)
_list_briefly = keeping_gil(kernels.list_lengths)


@dataclass(slots=True)
class ItemView:
    """Items where they lie, named by the ids of their heads.

    It is valid while `owner` lives or, for a store's blobs, until the store next changes.
    """

    blobs: np.ndarray  # a `Blob` for each id
    heads: np.ndarray  # int32 blob ids
    layouts: Sequence[Layout]
    layout_of: np.ndarray = field(default_factory=lambda: NO_INT32)  # each item's index into `layouts`, unless one
    owner: object = None
    shared: np.ndarray | None = None  # the blobs that the references name, if those are not among `blobs`

    def __len__(self) -> int:
        return len(self.heads)

    def select(self, chosen: slice | np.ndarray) -> "ItemView":
        layout_of = self.layout_of[chosen] if len(self.layout_of) else NO_INT32
        return ItemView(self.blobs, self.heads[chosen], self.layouts, layout_of, self.owner, self.shared)

    def chunk(self) -> int:
        """How many of the first items to send in one message."""
        return MESSAGE_ITEMS

    def as_heads(self) -> tuple["ItemView", np.ndarray]:
        """These items and no stamps, so that a caller can treat them as it does `StampedRows`."""
        return self, NO_STAMPS

    def pack(self) -> "PackedItems":
        """Copy the items, with all their blobs."""
        if len(self.layouts) != 1 or self.layouts[0].tracks:
            return self.pack_with(*self.number_refs())
        count = len(self.heads)  # the heads are all there is, and of one size
        size = self.layouts[0].inline
        data = allocate(count * size)
        join_blobs(self.blobs, self.heads, data)
        lengths = np.frombuffer(size.to_bytes(4, "little") * count, np.int32)
        return PackedItems(self.layouts, self.layout_of, count, lengths, data, NO_INT32)

    def number_refs(self, scratch: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The joined heads, and the ids of the blobs that their references now number from 1.

        A `scratch` with an int32 for each id is quicker than the hash table that stands in for it.
        """
        items = self.blobs, self.heads, plans_of(self.layouts), self.layout_of
        refs, nbytes = (_measure_briefly if len(self.heads) <= MESSAGE_ITEMS else kernels.measure_heads)(*items)
        heads = allocate(nbytes)
        ids = np.empty(refs, np.int32)
        numbers = kernels.new_hash_table(refs) if scratch is None else scratch
        count = kernels.pack_heads(*items, self.blobs if self.shared is None else self.shared, numbers, ids, heads)
        return heads, ids[:count]

    def pack_with(self, heads: np.ndarray, ids: np.ndarray) -> "PackedItems":
        """Put those blobs before the heads. NO_BLOB in place of an id omits its blob."""
        shared = self.blobs if self.shared is None else self.shared
        lengths = np.empty(len(ids) + len(self.heads), np.int32)
        list_lengths = _list_briefly if len(self.heads) <= MESSAGE_ITEMS else kernels.list_lengths
        data = heads
        if shared_bytes := list_lengths(shared, ids, self.blobs, self.heads, lengths):
            data = allocate(shared_bytes + len(heads))
            kernels.join_packed(shared, ids, heads, data)
        return PackedItems(self.layouts, self.layout_of, len(self.heads), lengths, data, NO_INT32)


@dataclass(slots=True)
class PackedItems:
    """Items with their blobs, as bytes that can travel.

    `data` joins the shared blobs and then `count` heads, whose references number the shared blobs from 1.

    A writer gives its shared blobs `names`, under which the receiver holds them. A blob that it sent before has the
    length OMITTED and no bytes. For a table of `Steps` the heads are rows, and the items are the `stamps`.
    """

    layouts: Sequence[Layout]
    layout_of: np.ndarray
    count: int
    lengths: np.ndarray  # int32
    data: np.ndarray  # uint8
    names: np.ndarray = field(default_factory=lambda: NO_INT32)
    stamps: np.ndarray = field(default_factory=lambda: NO_STAMPS)

    def __len__(self) -> int:
        return len(self.stamps) or self.count

    @property
    def shared(self) -> int:
        return len(self.lengths) - self.count

    def open(self, stored: np.ndarray = NO_BLOBS, ids: np.ndarray = NO_INT32) -> ItemView:
        """The heads, checked so that they are safe to read. An omitted blob is `stored[ids[its number]]`."""
        count = self.count
        if not 0 <= count <= len(self.lengths):
            raise InvalidInputError("malformed items: its counts of items and blobs disagree")
        if len(self.layout_of) not in (0, count) or (count and not self.layouts):
            raise InvalidInputError("malformed items: not every item has a layout")
        if count and bool(len(self.stamps)) != bool(self.layouts[0].stream):
            raise InvalidInputError("malformed items: stamps go with the rows of steps, and only with those")
        blobs = np.empty(len(self.lengths) + 1, Blob.dtype)
        heads = np.empty(count, np.int32)
        plans = plans_of(self.layouts)
        fault = kernels.open_items(
            self.lengths, self.data, stored, ids, self.stamps, plans, self.layout_of, blobs, heads
        )
        if fault == kernels.BAD_LENGTHS:
            raise InvalidInputError(f"malformed items: its blobs' lengths do not add up to {len(self.data)} bytes")
        if fault != kernels.SOUND:
            raise InvalidInputError(f"malformed items: item {fault} does not follow its layout")
        return ItemView(blobs, heads, self.layouts, self.layout_of, self.data)


def plans_of(layouts: Sequence[Layout]) -> np.ndarray:
    """The layouts' plans, for kernels that take several."""
    if len(layouts) == 1:
        return layouts[0].plans
    return np.array([record_address(layout.plan) for layout in layouts], np.int64)
