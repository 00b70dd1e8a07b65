"""Inserting into a table: every check first, then room, then one kernel call. The engine holds its lock."""

from collections.abc import Sequence

import numpy as np

from replay_core.engine.items.layouts import Layouts
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.jit import Int32, ReadOnly, Ref, kernel
from replay_core.protocol.calls import Admission, Items, Write, Written
from replay_core.spec.keys import check_priorities
from replay_core.storage.items.layout import Layout
from replay_core.storage.items.packed import NO_INT32, ItemView, PackedItems, plans_of
from replay_core.storage.items.plans import LayoutPlan, layout_index, refs_of
from replay_core.storage.pool.blobs import Blob, join
from replay_core.storage.sending.held import NO_REFS, HeldBlobs, release_adopted
from replay_core.storage.steps.rows import RowFormat
from replay_core.storage.steps.stamped import StampedRows, opened

Opened = ItemView | StampedRows
NOTHING_WRITTEN = Written(0, 0)


def insert(table: LiveTable, write: Write, given: Items, held: HeldBlobs, layouts: Layouts) -> Written:
    """Insert as many of the items as the table admits. Only packed ones can be malformed."""
    if len(given.layouts) != 1 or given.layouts[0].text not in table.routes:
        table.check_layouts(given.layouts)
    if not isinstance(given, PackedItems):
        return _insert(table, write, _admitted(table, write, given), held.ids, layouts)
    ids = held.look_up(given)
    items = opened(given, table.store.blobs, ids)
    admitted = _admitted(table, write, items)
    # A writer counts on the blobs that it has named, even if no item goes in.
    if ids is NO_REFS or (admitted is None and not len(given.names)):
        return _insert(table, write, admitted, ids, layouts)
    held.adopt(given, items.blobs, ids)
    try:
        return _insert(table, write, admitted, ids, layouts)
    finally:
        release_adopted(table.store.state, ids)


def _insert(table: LiveTable, write: Write, items: Opened | None, blob_ids: np.ndarray, layouts: Layouts) -> Written:
    """Insert the items that were admitted. `blob_ids` has the store's id for each of their references."""
    if items is None:
        return NOTHING_WRITTEN
    layout_ids = table.routes.get(items.layouts[0].text) if len(items.layouts) == 1 else None
    if layout_ids is None:
        layout_ids = _accept(table, items.layouts, layouts)
    admission = table.admission
    counted = admission.counts().inserts if write.admission == Admission.BULK else None
    written = table.contents.insert(items, write, layout_ids, blob_ids)
    if counted is not None:
        admission.note_bulk(written.inserted, counted)
    is_full = table.state.keeps_all and written.inserted < len(items)
    admission.full_at_bytes = table.state.nbytes if is_full else None
    if not written.inserted and not is_full:  # after some, the caller meets this with the rest
        raise OutOfMemoryError("no memory for more items")
    return written


def _accept(table: LiveTable, given: Sequence[Layout], layouts: Layouts) -> np.ndarray:
    """Prepare the table for the `given` layouts, and return their numbers. The layout of steps gets none."""
    layout_ids = NO_INT32
    if given[0].stream:
        table.accept_rows(RowFormat(given[0]))
    else:
        layout_ids = layouts.accept(table, given)
    if len(given) == 1:
        table.routes[given[0].text] = layout_ids
    return layout_ids


def _admitted(table: LiveTable, write: Write, items: Opened) -> Opened | None:
    """Refuse bad priorities and items that are too large. Returns those that the limiter takes now, if any."""
    count = len(items)
    if len(write.priorities):
        if len(write.priorities) != count:
            raise InvalidInputError(f"got {len(write.priorities)} priorities for {count} items")
        check_priorities(write.priorities, table.priority_limit)
    if not count:
        return None
    if table.config.max_bytes is not None:
        _check_sizes(items.as_heads()[0], table.config.max_bytes)
    room = table.admission.room(write.admission, by_bytes=False) if table.admission.may_block_inserts else count
    if room >= count:
        return items
    return items.select(slice(room)) if room > 0 else None


@kernel
def _next_perhaps_larger(
    blobs: ReadOnly[Blob],
    shared: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    plans: ReadOnly[Ref[LayoutPlan]],
    layout_of: ReadOnly[Int32],
    most: int,
    start: int,
) -> int:
    """The first item from `start` on that takes more than `most` bytes, if a blob counts at each reference."""
    for index in range(start, len(heads)):
        head = blobs[heads[index]]
        nbytes = head.length
        for blob_id in refs_of(plans[layout_index(layout_of, index)], head):
            nbytes += shared[blob_id].length
        if nbytes > most:
            return index
    return len(heads)


def _check_sizes(view: ItemView, max_bytes: int) -> None:
    """Refuse an item that alone would pass `max_bytes`. A step needs two rows."""
    heads_an_item = 2 if view.layouts[0].stream else 1
    shared = view.blobs if view.shared is None else view.shared
    arguments = (view.blobs, shared, view.heads, plans_of(view.layouts), view.layout_of, max_bytes // heads_an_item)
    index = -1
    while (index := _next_perhaps_larger(*arguments, index + 1)) < len(view.heads):
        layout = view.layouts[view.layout_of[index] if len(view.layout_of) else 0]
        _, head = join(view.blobs, view.heads[index : index + 1])
        refs = np.unique(head[layout.refs_start :].view(np.int32))
        nbytes = heads_an_item * (len(head) + int(shared["length"][refs].sum()))
        if nbytes > max_bytes:
            raise InvalidInputError(f"an item takes {nbytes} bytes, but max_bytes is {max_bytes}")
