"""Inserting packed items into a table: every check first, then room for them, then one kernel call."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.engine import intake_kernels as kernels
from replay_core.engine.intake_kernels import MAX_NAME, Desk, KeyCount, Receipt
from replay_core.engine.layouts import Layouts
from replay_core.engine.mutation import OUT_OF_MEMORY, QUEUE_FULL
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError, OutOfMemoryError, RowsLostError
from replay_core.protocol.calls import Admission, Write
from replay_core.spec.keys import check_priorities
from replay_core.storage.blobs import Blob
from replay_core.storage.layout import Layout
from replay_core.storage.packed import PackedItems, plans_of
from replay_core.storage.pages import grown, lazy_zeros
from replay_core.storage.store import BlobStore
from replay_core.sync import ensure

_DESK_BLOBS = 2**17  # a larger desk is given up after its write
_MOST_SPARE_DESKS = 8


class HeldBlobs:
    """The shared blobs that one writer has sent and may refer to again, by the names that it gave them."""

    def __init__(self) -> None:
        self.ids = np.zeros(0, np.int32)

    def release(self, store: BlobStore) -> None:
        kernels.release_once(store.state, self.ids)
        self.ids = np.zeros(0, np.int32)


class _Route:
    """How items of some layouts go into a table that has accepted those."""

    def __init__(self, table: LiveTable, given: Sequence[Layout], layouts: Layouts) -> None:
        self.has_refs = any(layout.tracks for layout in given)
        self.steps = None
        if given and given[0].stream:
            self.steps = table.steps_for(given[0], layouts.number)
            self.blobs_an_item, self.bytes_an_item = self.steps.room_for(1)
            self.has_room: Callable[..., bool] = self.steps.has_room
            self.insert: Callable[..., int] = self.steps.inserter_for(given[0])
            return
        ids = [layouts.number(layout) for layout in given]
        for layout_id in ids:
            table.accept_layout(layout_id, layouts.all[layout_id])
        self.blobs_an_item = 1
        self.bytes_an_item = 0  # beyond its packed ones
        self.has_room = functools.partial(kernels.has_room, table.state)
        self.insert = functools.partial(kernels.insert_items, table.state, np.array(ids, np.int32))


class Intake:
    """The engine holds its lock around every call here."""

    def __init__(self, store: BlobStore, layouts: Layouts, review_layouts: Callable[[], None], first_key: int) -> None:
        self._store = store
        self._layouts = layouts
        self._review_layouts = review_layouts
        self.keys = KeyCount(next=first_key)
        self._desk = self._new_desk(_DESK_BLOBS, is_in_place=False)
        self._spare_desks: list[Desk] = []

    def _new_desk(self, capacity: int, is_in_place: bool) -> Desk:
        return Desk(
            blobs=lazy_zeros(capacity, Blob.dtype),
            ids=lazy_zeros(capacity, np.int32),
            heads=lazy_zeros(capacity, np.int32),
            is_in_place=is_in_place,
            is_kept=capacity == _DESK_BLOBS,
            keys=self.keys,
        )

    def borrow_desk(self, blobs: int) -> Desk:
        """For a write whose bytes will lie in place."""
        if blobs < _DESK_BLOBS and self._spare_desks:
            return self._spare_desks.pop()
        return self._new_desk(max(blobs + 1, _DESK_BLOBS), is_in_place=True)

    def return_desk(self, desk: Desk) -> None:
        if desk.is_kept and len(self._spare_desks) < _MOST_SPARE_DESKS:
            self._spare_desks.append(desk)

    def insert(
        self, table: LiveTable, write: Write, packed: PackedItems, held: HeldBlobs, receipt: Receipt, desk: Desk | None
    ) -> None:
        """Insert as many of the items as the table admits. If they lie on a `desk`, they are checked and in place."""
        key = packed.layouts[0].text if len(packed.layouts) == 1 else None
        route = table.routes.get(key)
        if route is None:
            table.check_layouts(packed.layouts)
        nbytes = 0
        if desk is None:
            desk = self._desk
            if len(packed.lengths) >= _DESK_BLOBS:
                desk = self._new_desk(len(packed.lengths) + 1, is_in_place=False)
            check_write(table, write, packed, held, self._store.blobs, desk)
            nbytes = len(packed.data)
        count = packed.count
        if table.admission.may_block_inserts:
            count = min(count, table.admission.room(write.admission, by_bytes=False))
        if route is None:
            if self._layouts.are_due_for_review(len(packed.layouts)):
                self._review_layouts()
            route = _Route(table, packed.layouts if count else (), self._layouts)
            if key is not None and count:
                table.routes[key] = route
        blobs = len(packed.lengths) - packed.count + count * route.blobs_an_item
        nbytes += count * route.bytes_an_item
        if not route.has_room(count, blobs, nbytes, route.has_refs):
            self._reserve(table, route, count, blobs, nbytes)
        arguments = (
            desk,
            count,
            packed.lengths,
            packed.names,
            held.ids,
            packed.layout_of,
            write.priorities,
            receipt,
        )
        if write.admission == Admission.BULK:
            counted = table.admission.counts().inserts
            status = ensure(
                lambda: route.insert(*arguments), lambda: table.admission.note_bulk(receipt.inserted, counted)
            )
        else:
            status = route.insert(*arguments)
        if status == OUT_OF_MEMORY and not receipt.inserted:  # after some, the caller meets this with the rest
            raise OutOfMemoryError(f"no memory for {len(packed.data)} more bytes of items")
        if status == QUEUE_FULL:
            table.admission.full_at_bytes = table.state.nbytes
        elif count:
            table.admission.full_at_bytes = None

    def _reserve(self, table: LiveTable, route: _Route, count: int, blobs: int, nbytes: int) -> None:
        table.slots.reserve(count)
        self._store.reserve(blobs, nbytes)
        if route.has_refs:
            table.slots.reserve_uses()
        if route.steps is not None:
            route.steps.reserve(count)


def check_write(
    table: LiveTable, write: Write, packed: PackedItems, held: HeldBlobs, stored: np.ndarray, desk: Desk
) -> None:
    """Also lays the items out on the desk. It needs no lock, if the `stored` blobs are pinned."""
    if len(write.priorities):
        if len(write.priorities) != packed.count:
            raise InvalidInputError(f"got {len(write.priorities)} priorities for {packed.count} items")
        check_priorities(write.priorities, table.priority_limit)
    packed.check_counts()
    plans = plans_of(packed.layouts)
    while True:
        finding, number = kernels.open_items(
            stored, desk, packed.count, packed.lengths, packed.data, packed.names, held.ids, plans,
            packed.layout_of,
        )  # fmt: skip
        if finding == kernels.SOUND:
            break
        if finding != kernels.NEW_NAME:
            raise _error_of(finding, number, packed)
        held.ids = grown(held.ids, min(2 * number + 2, MAX_NAME))
    max_bytes = table.config.max_bytes
    if max_bytes is not None:
        largest = kernels.largest_item_bytes(desk, packed.count, plans, packed.layout_of)
        if largest > max_bytes:
            raise InvalidInputError(f"an item takes {largest} bytes, but max_bytes is {max_bytes}")


def _error_of(finding: int, number: int, packed: PackedItems) -> Exception:
    if finding == kernels.LOST_BLOB:
        return RowsLostError("the write refers to blobs that this connection does not hold")
    if finding == kernels.BAD_LENGTHS:
        return InvalidInputError(f"malformed items: its blobs' lengths do not add up to {len(packed.data)} bytes")
    if finding == kernels.BAD_NAME:
        return InvalidInputError(f"malformed items: a blob's name must be from 0 to {MAX_NAME - 1}, got {number}")
    return InvalidInputError(f"malformed items: item {number} does not follow its layout")
