"""Inserting packed items into a table: every check first, then the shared blobs, then the items."""

import numpy as np

from replay_core.engine import intake_kernels as kernels
from replay_core.engine import mutation
from replay_core.engine.mutation import OUT_OF_MEMORY, QUEUE_FULL
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError, OutOfMemoryError, RowsLostError
from replay_core.jit import record_address
from replay_core.limits import MAX_LAYOUTS
from replay_core.protocol.calls import Admission, Write
from replay_core.spec.keys import check_priorities
from replay_core.storage.layout import Layout
from replay_core.storage.packed import ItemView, PackedItems
from replay_core.storage.store import BlobStore
from replay_core.sync import complete, ensure

_MAX_NAME = 2**28


class HeldBlobs:
    """The shared blobs that one writer has sent and may refer to again, by the names that it gave them."""

    def __init__(self) -> None:
        self.ids = np.zeros(0, np.int32)

    def reserve(self, names: np.ndarray) -> None:
        if not len(names):
            return
        highest = int(names.max())
        if names.min() < 0 or highest >= _MAX_NAME:
            raise InvalidInputError(f"malformed items: a row's name must be from 0 to {_MAX_NAME - 1}")
        if highest >= len(self.ids):
            ids = np.zeros(min(2 * highest + 2, _MAX_NAME), np.int32)
            ids[: len(self.ids)] = self.ids
            self.ids = ids

    def drop(self, store: BlobStore, names: np.ndarray) -> None:
        if len(names):
            kernels.drop_held(store.state, names, self.ids)

    def release(self, store: BlobStore) -> None:
        kernels.release_once(store.state, self.ids)
        self.ids = np.zeros(0, np.int32)


class Layouts:
    """The layouts of all items in an engine, numbered."""

    def __init__(self) -> None:
        self.all: list[Layout] = []
        self.ids: dict[str, int] = {}
        self.plans = np.zeros(MAX_LAYOUTS, np.int64)

    def number(self, layout: Layout) -> int:
        if layout.text not in self.ids:
            if len(self.all) == MAX_LAYOUTS:
                raise InvalidInputError(f"one service holds items of at most {MAX_LAYOUTS} different shapes")
            complete(self._add, layout, len(self.all))
        return self.ids[layout.text]

    def _add(self, layout: Layout, number: int) -> None:
        self.plans[number] = record_address(layout.plan)
        self.all[number:] = [layout]
        self.ids[layout.text] = number


def insert_packed(
    table: LiveTable, write: Write, packed: PackedItems, held_blobs: HeldBlobs, layouts: Layouts, first_key: int
) -> int:
    """Insert as many of the parcel's items as the table admits, and return that number."""
    store = table.store
    state = table.state
    view = _validate(table, write, packed, held_blobs, layouts)
    count = min(packed.count, table.admission.room(write.admission, by_bytes=False))
    layout_ids = [layouts.number(layout) for layout in packed.layouts] if count else []
    store.reserve(packed.shared + count, len(packed.data))
    table.slots.reserve(count)
    if any(layout.tracks for layout in packed.layouts):
        table.slots.reserve_uses()
    blob_ids = np.zeros(packed.shared + 1, np.int32)
    inserted_before = state.num_inserted
    is_bulk = write.admission == Admission.BULK
    counted_before = table.admission.counts().inserts if is_bulk else 0

    def insert() -> tuple[int, int]:
        if not kernels.adopt_shared(store.state, view.blobs, packed.lengths, packed.names, held_blobs.ids, blob_ids):
            raise OutOfMemoryError(f"no memory for {len(packed.data)} more bytes of rows")
        for layout_id in layout_ids:
            table.accept_layout(layout_id, layouts.all[layout_id])
        default_priority = 0.0
        if not len(write.priorities):
            default_priority = mutation.largest_priority(state)
        return mutation.insert(
            state, view.blobs, view.heads[:count], packed.layout_of, np.array(layout_ids, np.int32), blob_ids,
            write.priorities, default_priority, first_key,
        )  # fmt: skip

    def finish() -> None:
        kernels.release_once(store.state, blob_ids)
        if is_bulk:
            table.admission.note_bulk(state.num_inserted - inserted_before, counted_before)

    inserted, status = ensure(insert, finish)
    if status == OUT_OF_MEMORY and not inserted:  # after some items, the caller meets this when it sends the rest
        raise OutOfMemoryError(f"no memory for an item of {packed.lengths[packed.shared]} bytes")
    if status == QUEUE_FULL:
        table.admission.full_at_bytes = state.nbytes
    elif count:
        table.admission.full_at_bytes = None
    return inserted


def _validate(table: LiveTable, write: Write, packed: PackedItems, held_blobs: HeldBlobs, layouts: Layouts) -> ItemView:
    if len(write.priorities) not in (0, packed.count):
        raise InvalidInputError(f"got {len(write.priorities)} priorities for {packed.count} items")
    check_priorities(write.priorities, table.priority_limit)
    table.check_layouts([each for each in packed.layouts if layouts.ids.get(each.text) not in table.layouts])
    view = packed.index()
    held_blobs.reserve(packed.names)
    if not kernels.resolve_held(table.store.state, view.blobs, packed.lengths, packed.names, held_blobs.ids):
        raise RowsLostError("the write refers to rows that this connection does not hold")
    packed.check(view)
    max_bytes = table.config.max_bytes
    if max_bytes is not None:
        scratch = np.zeros(packed.shared + 1, np.int32)
        largest = kernels.largest_item_bytes(view.blobs, view.heads, view.plans(), view.layout_of, scratch)
        if largest > max_bytes:
            raise InvalidInputError(f"an item takes {largest} bytes, but max_bytes is {max_bytes}")
    return view
