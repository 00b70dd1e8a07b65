"""The contents of a table whose items each have a head blob. The engine holds its lock around every call here."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.engine import mutation, varying
from replay_core.engine.contents import (
    NO_MEMORY_FOR_FIELDS,
    RELEASED_AT_ONCE,
    Contents,
    Rewrite,
    ValueModels,
    as_stored,
    sizes_vary_in,
)
from replay_core.engine.index.arrays import Slots
from replay_core.engine.index.slots import discharge
from replay_core.engine.index.state import TableState
from replay_core.engine.item_reader import ItemReader
from replay_core.engine.mutation import NO_ROOM, REFUSED, KeyCount
from replay_core.engine.sampling import FOUND_LINES, HEAD, LAYOUT, ROW, look_up
from replay_core.errors import InvalidInputError, OutOfMemoryError, SignatureError
from replay_core.jit import helper, keeping_gil, kernel
from replay_core.protocol.calls import FieldValues, Update, Write, Written
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.tree import describe
from replay_core.spec.views import parse_view
from replay_core.storage.items.layout import ARRAY, INLINE, TEXT, Layout
from replay_core.storage.items.packed import ItemView
from replay_core.storage.items.plans import refs_of
from replay_core.storage.pool.blobs import measure_blobs
from replay_core.storage.pool.service_store import ServiceStore

_KEYS_A_PASS = 64
_overwrite_briefly = keeping_gil(mutation.overwrite_fields)


@helper
def _release_item(table: TableState, head_id: int, layout: int) -> int:
    """Returns how many blobs that concerned."""
    count = 1 + len(refs_of(table.plans[layout], table.store.blobs[head_id]))
    discharge(table, head_id, layout)
    return count


@kernel
def _release_slots(table: TableState, most_blobs: int) -> bool:
    """From the top down. Returns whether any are left."""
    while table.high > 1 and most_blobs > 0:
        table.high -= 1
        item = table.items[table.high]
        most_blobs -= 1
        if item.key:
            most_blobs -= _release_item(table, item.head, item.layout)
    return table.high > 1


class ItemContents(Contents):
    """Items that were cut when they were written, of any number of layouts.

    Attributes:
        was_written: Whether the table has ever had an item. If not, it may yet come to hold steps.
    """

    overhead = 80

    def __init__(self, table: TableState, slots: Slots, store: ServiceStore, was_written: bool = False) -> None:
        self.slots = slots
        self.layouts = {}
        self.sizes_vary = False
        self.was_written = was_written
        self._table = table
        self._store = store
        self._reader = ItemReader(table, store, self.layouts)
        self._has_refs = False
        self._slots_found = np.empty(_KEYS_A_PASS, np.int32)

    @property
    def shares_data(self) -> bool:
        return self._has_refs

    def check_kind(self, layouts: Sequence[Layout]) -> None:
        if self.was_written and any(layout.stream for layout in layouts):
            raise InvalidInputError("it cannot hold rc.Steps: its first write was of other items")

    def accept_layout(self, layout_id: int, layout: Layout) -> None:
        self._reader.item_bytes = max(self._reader.item_bytes, layout.signature.nbytes)
        self._has_refs |= bool(layout.tracks)
        self.sizes_vary |= sizes_vary_in(layout)
        self.layouts[layout_id] = layout
        self.was_written = True

    def keep_layouts(self, layout_ids: set[int]) -> None:
        """Forget the others, which no item has any more."""
        kept = {layout_id: self.layouts[layout_id] for layout_id in layout_ids}
        self._reader = ItemReader(self._table, self._store, kept)
        self._has_refs = any(layout.tracks for layout in kept.values())
        self.layouts = kept

    def insert(
        self, items: ItemView, write: Write, layout_ids: np.ndarray, blob_ids: np.ndarray, keys: KeyCount
    ) -> Written:
        arguments = self._table, items.blobs, items.heads, items.layout_of, layout_ids, blob_ids, write.priorities, keys
        first_key, inserted = mutation.insert(*arguments)
        if inserted == NO_ROOM:
            self.slots.reserve(len(items))
            self._store.reserve(len(items), measure_blobs(items.blobs, items.heads, np.empty(len(items), np.int64)))
            if self._has_refs:
                self.slots.reserve_uses(self._store)
            first_key, inserted = mutation.insert(*arguments)
        return Written(first_key, max(inserted, 0))

    def reader(self, view: str) -> ItemReader:
        if view:  # a table that was never written may yet give any
            parse_view(view)
            if self.was_written:
                raise InvalidInputError("view= needs a table of rc.Steps, and this one's items were cut when written")
        return self._reader

    def plan_rewrite(self, update: Update) -> Callable[[], int]:
        self.reader(update.view)
        keys = update.keys
        for field in update.fields:
            if field.values.shape[:1] != keys.shape:
                raise SignatureError(f"{describe(field.name)} has shape {field.values.shape}, for {len(keys)} keys")
        found = self._find(keys)
        layout_ids = list(self.layouts)
        if len(layout_ids) > 1:
            layout_ids = np.unique(found[LAYOUT]).tolist()
        writes = []
        for layout_id in layout_ids:
            own = found[:, found[LAYOUT] == layout_id]
            part = update if own.shape[1] == len(keys) else update.select(own[ROW])
            writes.append([self._plan_field(layout_id, field, part.keys, own[HEAD].copy()) for field in part.fields])

        def rewrite() -> int:
            live = 0
            for fields in writes:
                count = 0
                for write in fields:
                    if self._store.state.is_pinned:
                        self._reserve_copies(keys)
                    count, had_memory = write()
                    if not had_memory:
                        raise OutOfMemoryError(NO_MEMORY_FOR_FIELDS)
                live += count
            return live

        return rewrite

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """The `found` lines of the live items among `keys`."""
        found = np.empty((FOUND_LINES, len(keys)), np.int32)
        live = look_up(self._table, keys, False, np.empty((INFO_LINES, len(keys)), np.int64), found)
        return found[:, :live]

    def _reserve_copies(self, keys: np.ndarray) -> None:
        """Make room to change heads that a reader has pinned."""
        heads = self._find(keys)[HEAD]
        self._store.reserve(len(keys), measure_blobs(self._store.blobs, heads, np.empty(len(heads), np.int64)))

    def _plan_field(
        self, layout_id: int, field: FieldValues, keys: np.ndarray, heads: np.ndarray
    ) -> Callable[[], tuple[int, bool]]:
        """For live items of one layout. The result returns how many it wrote, and False if memory ran out."""
        layout = self.layouts[layout_id]
        signature = layout.signature
        if field.name not in signature.names:
            raise SignatureError(f"there is no field {field.name!r}; the fields are {list(signature.names)}")
        index = signature.names.index(field.name)
        place = layout.places[index]
        spec = signature.fields[index]
        if place.codec == TEXT:
            raise InvalidInputError(f"{describe(field.name)} cannot be written, since it holds text")
        if place.codec > ARRAY:
            raise InvalidInputError(f"{describe(field.name)} cannot be written, since it is compressed")
        if varying.can_write(layout, index):
            return varying.plan_write(
                self._table, self.slots, self._store, layout_id, layout, index, field.values, keys, heads
            )
        if place.track != INLINE:
            raise InvalidInputError(
                f"{describe(field.name)} cannot be written, since a writer's items share it. "
                "Write the steps as rc.Steps(mutable=...) instead"
            )
        values = as_stored(field, len(keys), spec.shape, spec.dtype)
        return functools.partial(
            mutation.overwrite, self._table, keys, layout_id, place.offset, values, self._slots_found
        )

    def bind_rewrite(self, view: str, count: int, names: Sequence[str]) -> Rewrite | None:
        if len(self.layouts) != 1:
            return None
        ((layout_id, layout),) = self.layouts.items()
        signature = layout.signature
        inline = {
            name: (field, place.offset)
            for name, field, place in zip(signature.names, signature.fields, layout.places)
            if place.track == INLINE
        }
        if not inline.keys() >= set(names):
            return None
        models = ValueModels(count, [inline[name][0] for name in names])
        offsets = np.array([inline[name][1] for name in names], np.int64)

        def rewrite(keys: np.ndarray, values: tuple[object, ...]) -> int:
            if len(self.layouts) != 1:
                return REFUSED
            return _overwrite_briefly(self._table, models.record, layout_id, offsets, self._slots_found, keys, values)

        return rewrite

    def delete(self, keys: np.ndarray) -> int:
        return mutation.delete(self._table, keys)

    def emptied(self) -> "ItemContents":
        plans = np.zeros(max(self.layouts, default=0) + 1, np.int64)  # the engine may give these numbers to others
        for layout_id, layout in self.layouts.items():
            plans[layout_id] = layout.plans[0]
        slots = self.slots
        self._cleared = TableState(store=self._store.state, plans=plans, uses=slots.uses, high=self._table.high)
        self._cleared.items = slots.items
        slots.empty()
        return ItemContents(self._table, slots, self._store, self.was_written)

    def release_some(self) -> bool:
        return _release_slots(self._cleared, RELEASED_AT_ONCE)
