"""Taking a parcel into a table: every check first, then the rows, then the items."""

import numpy as np

from replay_core.engine.calls import Admission, Write
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError, OutOfMemoryError, RowsLostError
from replay_core.kernels import mutation, parcels
from replay_core.limits import MAX_LAYOUTS
from replay_core.storage.layout import Layout
from replay_core.storage.parcel import ItemView, Parcel
from replay_core.storage.store import RowStore
from replay_core.structure.keys import check_priorities
from replay_core.sync import complete, ensure

_MAX_NAME = 2**28


class Holds:
    """The shared rows that one writer has sent and may refer to again, by the names that it gave them."""

    def __init__(self) -> None:
        self.ids = np.zeros(0, np.int32)

    def reserve(self, names: np.ndarray) -> None:
        if len(names):
            low, high = int(names.min()), int(names.max())
            if low < 0 or high >= _MAX_NAME:
                raise InvalidInputError(f"malformed parcel: a row's name must be from 0 to {_MAX_NAME - 1}")
            if high >= len(self.ids):
                ids = np.zeros(min(2 * high + 2, _MAX_NAME), np.int32)
                ids[: len(self.ids)] = self.ids
                self.ids = ids

    def release(self, store: RowStore) -> None:
        ids, self.ids = self.ids, np.zeros(0, np.int32)
        store.release(ids)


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
        self.plans[number] = layout.plan_address
        self.all[number:] = [layout]
        self.ids[layout.text] = number


def take_in(table: LiveTable, write: Write, parcel: Parcel, holds: Holds, layouts: Layouts, first_key: int) -> int:
    """Insert as many of the parcel's items as the table admits, and return that number."""
    store, view = table.store, _validate(table, write, parcel, holds, layouts)
    count = min(parcel.count, table.room(write.admission, by_bytes=False))
    layout_ids = np.array([layouts.number(layout) for layout in parcel.layouts] if count else [], np.int32)
    store.reserve(parcel.shared + count, len(parcel.data))
    table.reserve(count)
    if any(layout.tracks for layout in parcel.layouts):
        table.reserve_uses()
    row_ids = np.zeros(parcel.shared + 1, np.int32)
    inserted_before = table.state.num_inserted
    limiter_inserts_before = table.state.num_inserted - table.uncounted_inserts

    def insert() -> int:
        if not parcels.adopt_shared(store.address, view.rows, parcel.lengths, parcel.names, holds.ids, row_ids):
            raise OutOfMemoryError(f"no memory for {len(parcel.data)} more bytes of rows")
        for layout_id in layout_ids.tolist():
            table.accept_layout(layout_id, layouts.all[layout_id])
        default = 0.0 if len(write.priorities) else mutation.largest_priority(table.address)
        return mutation.insert(  # type: ignore[no-any-return]
            table.address, view.rows, parcel.shared + 1, count, parcel.layout_of,
            layout_ids, row_ids, write.priorities, default, first_key,
        )  # fmt: skip

    def finish() -> None:
        if parcel.shared:  # this zeroes the ids as it releases them, so it may run twice
            parcels.drop_held(store.address, np.arange(len(row_ids), dtype=np.int32), row_ids)
        if write.admission == Admission.BULK:
            table.note_bulk(table.state.num_inserted - inserted_before, limiter_inserts_before)

    done = ensure(insert, finish)
    if done == -1:
        raise OutOfMemoryError(f"no memory for an item of {parcel.lengths[parcel.shared]} bytes")
    if count:
        table.full_at_bytes = table.state.nbytes if 0 <= done < count else None
    return ~done if done < 0 else done  # the caller sends the rest again, and then meets the error above


def _validate(table: LiveTable, write: Write, parcel: Parcel, holds: Holds, layouts: Layouts) -> ItemView:
    if len(write.priorities) not in (0, parcel.count):
        raise InvalidInputError(f"got {len(write.priorities)} priorities for {parcel.count} items")
    check_priorities(write.priorities, table.priority_limit)
    table.check_layouts([each for each in parcel.layouts if layouts.ids.get(each.text) not in table.layouts])
    view = parcel.index()
    holds.reserve(parcel.names)
    if not parcels.resolve_held(table.store.address, view.rows, parcel.lengths, parcel.names, holds.ids):
        raise RowsLostError("the write refers to rows that this connection does not hold")
    parcel.check(view)
    limit = table.config.max_bytes
    if limit is not None and parcel.count:
        seen, sizes = np.zeros(parcel.shared + 1, np.int32), np.empty(parcel.count, np.int64)
        parcels.weigh_items(view.rows, view.heads, view.plans(), view.layout_of, seen, sizes)
        if sizes.max() > limit:
            raise InvalidInputError(f"an item takes {sizes.max()} bytes, but max_bytes is {limit}")
    return view
