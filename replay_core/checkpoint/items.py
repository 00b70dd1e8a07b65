"""The slots of a table of ordinary items, saved and restored. docs/reference/formats.md has the format."""

import math

import numpy as np

from replay_core.checkpoint.files import CheckedReader, DamagedError
from replay_core.checkpoint.segments import are_present
from replay_core.checkpoint.tables import Entry, FinishCopy, SavedTable
from replay_core.engine.index import mutation
from replay_core.engine.index.slots import charge, evict_excess
from replay_core.engine.index.state import NO_SLOT, SPARE_SLOTS, LinkedItem, TableState
from replay_core.engine.items.contents import ItemContents
from replay_core.engine.table import LiveTable
from replay_core.jit import Array, Int32, ReadOnly, Record, Ref, kernel
from replay_core.limits import MIN_KEY, check_int
from replay_core.storage.items.layout import Layout
from replay_core.storage.items.packed import plans_of
from replay_core.storage.items.plans import LayoutPlan, is_well_formed, refs_of
from replay_core.storage.pool.blobs import Blob, retain

_AT_ONCE = 2**16  # slots; this bounds the extra memory


class SavedSlot(Record, packed=True):
    """An item's slot, as a checkpoint has it."""

    key: int  # 0 in a free slot. Keys grow with time, so they give the order
    priority: float
    times: Int32
    head: Int32  # in a free slot, the next free slot
    layout: Int32


@kernel
def copy_slots(items: ReadOnly[LinkedItem], out: Array[SavedSlot]) -> None:
    for index in range(len(out)):
        item = items[index]
        saved = out[index]
        saved.key = item.key
        saved.priority = item.priority
        saved.times = item.times
        saved.layout = item.layout
        saved.head = item.head if item.key else item.chain


@kernel
def mark_blobs(
    slots: ReadOnly[SavedSlot], blobs: ReadOnly[Blob], plans: ReadOnly[Ref[LayoutPlan]], marks: Array[bool]
) -> None:
    """Mark the blobs that the items use."""
    for saved in slots:
        if saved.key:
            marks[saved.head] = True
            for blob_id in refs_of(plans[saved.layout], blobs[saved.head]):
                marks[blob_id] = True


@kernel
def fill_slots(items: Array[LinkedItem], slots: ReadOnly[SavedSlot], layouts_used: Array[bool]) -> bool:
    """Copy saved slots in, and note the layouts in use. Returns False if an item's numbers are out of range."""
    for index in range(len(slots)):
        item = items[index]
        saved = slots[index]
        item.key = saved.key
        item.priority = saved.priority
        item.times = saved.times
        item.layout = saved.layout
        item.head = saved.head
        item.chain = saved.head
        if saved.key:
            if not (0.0 <= saved.priority < math.inf and saved.times >= 0 and 0 <= saved.layout < len(layouts_used)):
                return False
            layouts_used[saved.layout] = True
    return True


@kernel
def is_free_list(items: ReadOnly[LinkedItem], slot: int, count: int) -> bool:
    """Whether just so many free slots follow each other from `slot` on."""
    for _ in range(count):
        if not 0 < slot < len(items) or items[slot].key:
            return False
        slot = items[slot].chain
    return slot == NO_SLOT


@kernel
def hold_blobs(table: TableState, slots: ReadOnly[Int32]) -> bool:
    """Give the items the use of their blobs. Returns False if one lacks a blob, or does not follow its layout."""
    store = table.store
    for slot in slots:
        item = table.items[slot]
        if not 0 < item.head < store.high or store.blobs[item.head].address == 0:
            return False
        plan = table.plans[item.layout]
        head = store.blobs[item.head]
        if not (is_well_formed(store.blobs, store.high - 1, plan, head) and are_present(store, refs_of(plan, head))):
            return False
        retain(store, item.head)
        charge(table, item.head, item.layout)
    return True


@kernel
def evict(table: TableState) -> None:
    """Bring a restored table within bounds that may be tighter than the saved ones."""
    evict_excess(table)


class SavedItems(SavedTable):
    """A saved table of items."""

    slot_dtype = SavedSlot.dtype

    @staticmethod
    def _copy_slots(table: LiveTable, slots: np.ndarray, entry: Entry) -> FinishCopy:
        assert isinstance(table.contents, ItemContents)
        copy_slots(table.slots.items[1:], slots)
        entry.update(free_slot=table.state.free_slot, holds_items=table.contents.was_written)

        def finish(layouts: dict[int, Layout], blobs: np.ndarray, marks: np.ndarray) -> list[np.ndarray]:
            if max(layouts, default=-1) >= len(layouts):  # the engine's numbers have gaps, and a manifest's have none
                slots["layout"] = np.searchsorted(list(layouts), slots["layout"])
            mark_blobs(slots, blobs, plans_of(list(layouts.values())), marks)
            return [slots]

        return finish

    def _read_slots(self, entry: Entry, reader: CheckedReader, next_key: int, layouts: list[Layout]) -> None:
        high = self._high
        self._holds_items = entry.get("holds_items") is True
        self._free_slot = check_int("free_slot", entry["free_slot"], 0, high - 1)
        reader.expect((high - 1) * SavedSlot.dtype.itemsize)
        roomy = min(max(2 * high, 1024), self.config.max_size + SPARE_SLOTS)
        items = self._items = np.zeros(max(roomy, high + 1), LinkedItem.dtype)
        used = np.zeros(len(layouts), np.bool_)
        for first in range(1, high, _AT_ONCE):
            if not fill_slots(items[first:], reader.read(min(_AT_ONCE, high - first), SavedSlot.dtype), used):
                raise ValueError("a table has malformed slots")
        self._layout_ids: list[int] = np.flatnonzero(used).tolist()
        self.layouts = [layouts[index] for index in self._layout_ids]

        keys = items["key"][:high]
        self._oldest_first = np.argsort(keys, kind="stable")[high - self.size :].astype(np.int32)
        ordered = keys[self._oldest_first]
        in_range = not self.size or (ordered[0] >= MIN_KEY and ordered[-1] < next_key)
        if np.count_nonzero(keys) != self.size or not in_range or (ordered[1:] == ordered[:-1]).any():
            raise ValueError("a table has malformed keys")
        if not is_free_list(items[:high], self._free_slot, high - 1 - self.size):
            raise ValueError("a table has malformed slots")

    def _largest_priority(self) -> float:
        items = self._items[: self._high]
        return items["priority"].max(where=items["key"] != 0, initial=0.0)

    def _attach_slots(self, table: LiveTable) -> None:
        assert isinstance(table.contents, ItemContents)
        table.state.high = self._high
        table.state.free_slot = self._free_slot
        table.contents.was_written = self._holds_items
        table.slots.adopt(self._items, self._oldest_first)
        for index, layout in zip(self._layout_ids, self.layouts):
            table.accept_layout(index, layout)
        if any(layout.tracks for layout in self.layouts):
            table.slots.reserve_uses(table.store)
        if not hold_blobs(table.state, self._oldest_first):
            raise DamagedError(f"an item of table {table.name!r} does not follow its layout")

    def _remove_excess(self, table: LiveTable) -> None:
        state = table.state
        if state.max_times:
            items = self._items[: self._high]
            mutation.delete(state, items["key"][items["times"] >= state.max_times])
        evict(state)
        if state.high > max(state.max_size, state.size) + SPARE_SLOTS:
            table.slots.condense()
