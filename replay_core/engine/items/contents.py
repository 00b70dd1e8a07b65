"""The contents of a table whose items each have a head blob. The engine holds its lock around every call here."""

from collections.abc import Callable, Sequence

import numpy as np

from replay_core.engine.bound.joining import InsertJoined, Joining, plan_joining
from replay_core.engine.contents import RELEASED_AT_ONCE, Contents, Rewrite, sizes_vary_in
from replay_core.engine.field_writes import NO_MEMORY_FOR_FIELDS, FieldWrite, as_stored, model_of, values_for_items
from replay_core.engine.index import mutation
from replay_core.engine.index.arrays import Slots
from replay_core.engine.index.mutation import NO_ROOM, REFUSED
from replay_core.engine.index.sampling import FOUND_LINES, HEAD, LAYOUT, ROW, look_up
from replay_core.engine.index.state import TableState
from replay_core.engine.items import writing
from replay_core.engine.items.reader import ItemReader
from replay_core.errors import InvalidInputError, OutOfMemoryError, SignatureError
from replay_core.jit import keeping_gil, record_address
from replay_core.protocol.calls import FieldValues, Update, Write, Written
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.signature import Signature
from replay_core.spec.tree import LEAF, describe
from replay_core.spec.views import parse_view
from replay_core.storage.batches.columns import LENGTH_BYTES
from replay_core.storage.batches.reading import read
from replay_core.storage.items.layout import ARRAY, INLINE, RAW, TEXT, Layout, entry_bytes_of
from replay_core.storage.items.packed import NO_INT32, ItemView
from replay_core.storage.pool.blobs import measure_blobs
from replay_core.storage.pool.store import BlobStore

_KEYS_A_PASS = 64
_overwrite_briefly = keeping_gil(writing.overwrite_fields)
_insert_briefly = keeping_gil(writing.insert)


class ItemContents(Contents):
    """Items that were cut when they were written, of any number of layouts.

    Attributes:
        was_written: Whether the table has ever had an item. If not, it may yet come to hold steps.
    """

    overhead = 80

    def __init__(self, table: TableState, slots: Slots, store: BlobStore, was_written: bool = False) -> None:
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
        kept = {layout_id: self.layouts[layout_id] for layout_id in layout_ids}
        self._reader = ItemReader(self._table, self._store, kept)
        self._has_refs = any(layout.tracks for layout in kept.values())
        self.layouts = kept

    def insert(self, items: ItemView, write: Write, layout_ids: np.ndarray, blob_ids: np.ndarray) -> Written:
        arguments = self._table, items.blobs, items.heads, items.layout_of, layout_ids, blob_ids, write.priorities
        first_key, inserted = writing.insert(*arguments)
        if inserted == NO_ROOM:
            self.slots.reserve(len(items))
            self._store.reserve(len(items), measure_blobs(items.blobs, items.heads, np.empty(len(items), np.int64)))
            if self._has_refs:
                self.slots.reserve_uses(self._store)
            first_key, inserted = writing.insert(*arguments)
        return Written(first_key, max(inserted, 0))

    def bind_insert(self, layout: Layout) -> tuple[Joining, InsertJoined] | None:
        layout_ids = np.array([number for number, each in self.layouts.items() if each.text == layout.text], np.int32)
        if not len(layout_ids):
            return None
        offsets = [place.offset for place in layout.places]
        joining, blobs = plan_joining(layout.signature, offsets, layout.inline, blobs_a_row=1)
        heads = np.arange(len(blobs), dtype=np.int32)
        table = self._table

        def insert(count: int, priorities: np.ndarray) -> tuple[int, int]:
            return _insert_briefly(table, blobs, heads[:count], NO_INT32, layout_ids, NO_INT32, priorities)

        return joining, insert

    def reader(self, view: str) -> ItemReader:
        if view:  # a table that was never written may yet give any
            parse_view(view)
            if self.was_written:
                raise InvalidInputError("view= needs a table of rc.Steps, and this one's items were cut when written")
        return self._reader

    def bound_reader(self, view: str) -> ItemReader | None:
        if view or len(self.layouts) != 1:  # in a mix, the client gives such items the view's form
            return None
        layout = self._reader.layout
        return None if layout.in_own_blobs or layout.on_varying_tracks else self._reader

    def plan_rewrite(self, update: Update) -> Callable[[], int]:
        self.reader(update.view)
        keys = update.keys
        for field in update.fields:
            if field.values.shape[:1] != keys.shape:
                raise SignatureError(f"{describe(field.name)} has shape {field.values.shape}, for {len(keys)} keys")
        found = np.empty((FOUND_LINES, len(keys)), np.int32)
        live = look_up(self._table, keys, False, np.empty((INFO_LINES, len(keys)), np.int64), found)
        found = found[:, :live]
        writes = []
        for layout_id in np.unique(found[LAYOUT]).tolist() if len(self.layouts) > 1 else self.layouts:
            own = found[:, found[LAYOUT] == layout_id]
            part = update if own.shape[1] == len(keys) else update.select(own[ROW])
            writes += [self._plan_field(layout_id, field, part.keys, own[HEAD].copy()) for field in part.fields]

        def rewrite() -> int:
            for write in writes:
                write()
            return live

        return rewrite

    def _plan_field(
        self, layout_id: int, field: FieldValues, keys: np.ndarray, heads: np.ndarray
    ) -> Callable[[], None]:
        """Check the values for live items of one layout, and return what writes them."""
        layout = self.layouts[layout_id]
        index = _find_writable(layout, field.name)
        place = layout.places[index]
        spec = layout.signature.fields[index]
        store = self._store
        if place.track == INLINE:
            write = FieldWrite(place.offset, place.size)
            values = as_stored(field, len(keys), spec.shape, spec.dtype)
        else:
            write = FieldWrite(place.track)
            if place.codec == RAW:
                write.blob_bytes = place.size
            elif not entry_bytes_of(layout.cells[index]):
                write.kept_bytes = LENGTH_BYTES * spec.shape.count(None)
            alone = Layout(Signature(LEAF, [spec]), [place], layout.tracks, layout.inline)
            (stored,) = read(ItemView(store.blobs, heads, (alone,)))
            values, write.starts = values_for_items(field, spec, keys, stored.arrays[0])
        needs_room = store.state.is_pinned or place.track != INLINE  # for copies of the heads, and for new blobs
        head_bytes = measure_blobs(store.blobs, heads, np.empty(len(heads), np.int64)) if needs_room else 0

        def rewrite() -> None:
            if needs_room:
                refs = (head_bytes - len(keys) * layout.refs_start) // 4
                store.reserve(len(keys) + refs, head_bytes + len(values) + len(keys) * write.kept_bytes)
                if layout.tracks:
                    self.slots.reserve_uses(store)
            if place.track == INLINE:
                had_memory = (
                    writing.overwrite(self._table, layout_id, write, keys, values, self._slots_found) != REFUSED
                )
            else:
                had_memory = writing.replace_track(self._table, write, keys, values)
            if not had_memory:
                raise OutOfMemoryError(NO_MEMORY_FOR_FIELDS)

        return rewrite

    def bind_rewrite(self, view: str, count: int, names: Sequence[str]) -> Rewrite | None:
        if len(self.layouts) != 1:
            return None
        ((layout_id, layout),) = self.layouts.items()
        signature = layout.signature
        writes = {
            name: FieldWrite(place.offset, place.size, id(model_of(field.shape, field.dtype)))
            for name, field, place in zip(signature.names, signature.fields, layout.places)
            if place.track == INLINE and name in names
        }
        if len(writes) < len(names):
            return None
        addresses = np.array([record_address(writes[name]) for name in names], np.int64)

        def rewrite(keys: np.ndarray, values: tuple[object, ...]) -> int:
            if len(values) != len(writes):  # this also keeps those records alive
                return REFUSED
            return _overwrite_briefly(self._table, layout_id, addresses, self._slots_found, keys, values)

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
        return writing.release_slots(self._cleared, RELEASED_AT_ONCE)


def _find_writable(layout: Layout, name: str) -> int:
    """The index of a field that lies in the head, or that varies and has blobs that hold nothing else."""
    signature = layout.signature
    if name not in signature.names:
        raise SignatureError(f"there is no field {name!r}; the fields are {list(signature.names)}")
    index = signature.names.index(name)
    place = layout.places[index]
    if place.track == INLINE:
        return index
    is_alone = [each.track for each in layout.places].count(place.track) == 1
    has_own_blobs = is_alone and (place.codec == ARRAY or (place.codec == RAW and place.offset == 0))
    if has_own_blobs and None in signature.fields[index].shape:
        return index
    cause = "a writer's items share it. Write the steps as rc.Steps(mutable=...) instead"
    if place.codec == TEXT:
        cause = "it holds text"
    elif place.codec > ARRAY:
        cause = "it is compressed"
    raise InvalidInputError(f"{describe(name)} cannot be written, since {cause}")
