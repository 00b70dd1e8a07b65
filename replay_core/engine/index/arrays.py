"""The arrays of a table's slots and indexes, which are replaced together as the table grows, shrinks or is cleared."""

import abc
import contextlib

import numpy as np

from replay_core.engine.index.extremes import new_bounds
from replay_core.engine.index.slots import list_slots, reindex
from replay_core.engine.index.state import (
    DRAWABLE,
    LEASED,
    NO_SLOT,
    SPARE_SLOTS,
    KeyRun,
    LinkedItem,
    SelectorState,
    StepItem,
    TableState,
)
from replay_core.engine.index.sum_tree import new_sum_tree
from replay_core.spec.selectors import Selector
from replay_core.spec.table import Table
from replay_core.storage.items.packed import NO_INT32
from replay_core.storage.pool.pages import grown, lazy_zeros
from replay_core.storage.pool.store import BlobStore

_FIRST_CAPACITY = 512
_SECOND_CAPACITY = 2**23  # slots cost nothing until they are filled, and growing means rebuilding the indexes
# Up to so many slots a rebuild takes no time, and the second capacity's indexes would outweigh the items.
_LEAP_FROM = 2**15
_LEAP_FROM_IF_HELD_BACK = 2**21  # for a table that may never come near its `max_size`
_SPARSE_FROM = 2**10  # slots; fewer are quick to guess among
_SPARSE_FROM_IF_ORDERED = 2**17  # fewer take little memory
_STEPS_SPARSE_FROM = 32


class Slots(abc.ABC):
    """Gives a table's state its arrays. The engine holds its lock around every call here."""

    def __init__(self, config: Table, state: TableState, dtype: np.dtype) -> None:
        self._config = config
        self._state = state
        self.items = np.zeros(1, dtype)
        self.leases = NO_INT32
        self.versions = NO_INT32  # they move with their items, so that no draw depends on when the slots grew
        self.uses = NO_INT32

    @property
    def stored(self) -> int:
        """The items of every stage."""
        state = self._state
        return state.size + state.leased + state.waiting + state.retired

    def reserve(self, count: int, past_max_size: bool = False) -> None:
        """Make room for `count` more items."""
        needed = self.stored + count + SPARE_SLOTS
        full = self._config.max_size + SPARE_SLOTS
        if past_max_size:
            full = max(full, needed)
        needed = min(needed, full)
        if needed > len(self.items):
            capacity = self._capacity_for(needed)
            self._grow(full if 2 * capacity >= full else capacity)

    def _capacity_for(self, needed: int) -> int:
        config = self._config
        if (config.max_bytes or config.max_times_sampled) and needed < _LEAP_FROM_IF_HELD_BACK:
            return max(2 * needed, _FIRST_CAPACITY)
        capacity = max(4 * needed, _FIRST_CAPACITY)
        return capacity if capacity < _LEAP_FROM else max(capacity, _SECOND_CAPACITY)

    def empty(self) -> None:
        """Count all items as removed. Their blobs are the caller's concern. If memory runs out, nothing changes."""
        state = self._state
        live = self.stored - state.retired
        self._move(NO_INT32, NO_INT32)
        state.num_removed += live
        state.version += 1
        state.leased = state.waiting = state.retired = state.nbytes = state.num_episodes = 0
        state.oldest_serial = state.next_serial
        state.uses = self.uses = NO_INT32

    def _move(self, kept: np.ndarray, linked: np.ndarray, capacity: int = 0) -> None:
        """Move the items of the slots `kept` into the first slots of new arrays. `linked` is as for `adopt`."""
        state = self._state
        needed = len(kept) + SPARE_SLOTS
        capacity = capacity or max(min(2 * needed + _FIRST_CAPACITY, self._config.max_size + SPARE_SLOTS), needed)
        self._install(_moved(self.items, kept, capacity), kept)
        state.high = len(kept) + 1
        state.free_slot = NO_SLOT
        state.oldest_slot = 1
        reindex(state, linked)

    def adopt(self, items: np.ndarray, linked: np.ndarray = NO_INT32) -> None:
        """Make `items` the slots, and index them. `linked` lists the drawable linked items, oldest first."""
        self._install(items, NO_INT32)
        reindex(self._state, linked)

    def _install(self, items: np.ndarray, kept: np.ndarray) -> None:
        """Give the table these slots, with empty indexes. The first slots have the items of the old slots `kept`."""
        config = self._config
        state = self._state
        capacity = len(items)
        holds_steps = items.dtype == StepItem.dtype
        sampler = _selector_state(config.sampler, capacity, holds_steps)
        remover = _selector_state(config.remover, capacity, False)
        bucket_bits = 0 if holds_steps else max(capacity - SPARE_SLOTS - 1, 1).bit_length()
        buckets = lazy_zeros(1 << bucket_bits, np.int32)
        leases = _moved(self.leases, kept if state.leased else NO_INT32, capacity if state.max_times else 0)
        versions = _moved(self.versions, kept if state.notes_versions else NO_INT32, capacity)
        state.bounds, state.bound_levels = new_bounds(capacity)  # the last that can run out of memory
        state.holds_steps = holds_steps
        state.slots = items.view(np.uint8)
        state.slot_bytes = items.itemsize
        if holds_steps:
            state.steps = self.items = items
        else:
            state.items = self.items = items
        state.buckets = buckets
        state.bucket_bits = bucket_bits
        state.leases = self.leases = leases
        state.versions = self.versions = versions
        state.sampler = sampler
        state.remover = remover

    def reserve_uses(self, store: BlobStore) -> None:
        """Make room to count this table's references to every blob id."""
        if len(self.uses) < len(store.blobs):
            self._state.uses = self.uses = grown(self.uses[: store.state.high], len(store.blobs))

    @abc.abstractmethod
    def _grow(self, capacity: int) -> None: ...

    @abc.abstractmethod
    def condense(self) -> None:
        """Move the items into the fewest slots."""

    def is_wasteful(self) -> bool:
        """Whether the slots that gone items have left cost much memory, or slow random choices."""
        return False

    def adapt(self) -> None:
        """Condense wasteful slots. That follows from the table's state alone, so a restored table draws the same."""
        if self.is_wasteful():
            with contextlib.suppress(MemoryError):  # the table works as it is
                self.condense()

    @abc.abstractmethod
    def is_sparse(self) -> bool:
        """Whether so few slots hold a drawable item that guessing one is slow."""

    @abc.abstractmethod
    def keys(self, all_stages: bool) -> np.ndarray:
        """The keys in no order, with zeros among them. Unless `all_stages`, only the drawable and leased ones."""


class LinkedSlots(Slots):
    """The slots of items with heads, which may leave in any order."""

    def __init__(self, config: Table, state: TableState) -> None:
        super().__init__(config, state, LinkedItem.dtype)
        self.sparse_from = _SPARSE_FROM
        if config.sampler.is_ordered and config.remover.is_ordered:
            self.sparse_from = _SPARSE_FROM_IF_ORDERED

    def _oldest_first(self) -> np.ndarray:
        """The slots of the items that can be drawn."""
        slots = np.empty(self._state.size, np.int32)
        list_slots(self._state, slots)
        return slots

    def _grow(self, capacity: int) -> None:
        state = self._state
        free_slot = state.free_slot  # each item keeps its slot, so the free ones stay as they are
        self._move(np.arange(1, state.high), self._oldest_first(), capacity)
        state.free_slot = free_slot

    def condense(self) -> None:
        drawable = self._oldest_first()
        leased = np.flatnonzero(self.items["stage"][: self._state.high] == LEASED)
        self._move(np.concatenate([drawable, leased]), np.arange(1, len(drawable) + 1, dtype=np.int32))

    def is_wasteful(self) -> bool:
        return self._state.high > self.sparse_from + 4 * self.stored

    def is_sparse(self) -> bool:
        return self._state.high > self.sparse_from + 4 * self._state.size

    def keys(self, all_stages: bool) -> np.ndarray:
        return self.items["key"][: self._state.high].copy()


class StepSlots(Slots):
    """A ring of slots, and the runs of their keys. `index/keys.py` has the arithmetic."""

    def __init__(self, config: Table, state: TableState) -> None:
        super().__init__(config, state, StepItem.dtype)
        self.key_runs = np.zeros(0, KeyRun.dtype)

    def oldest_first(self) -> np.ndarray:
        """The slots of all steps."""
        state = self._state
        slots = np.arange(state.oldest_slot, state.oldest_slot + self.stored, dtype=np.int64)
        slots[len(self.items) - state.oldest_slot :] -= len(self.items) - 1
        return slots

    def _capacity_for(self, needed: int) -> int:
        if self._config.max_bytes:  # the ring comes to every slot in time, however few steps it holds
            return max(needed + needed // 2, _FIRST_CAPACITY)
        return super()._capacity_for(needed)

    def _grow(self, capacity: int) -> None:
        self._move(self.oldest_first(), NO_INT32, capacity)

    def condense(self) -> None:
        self._move(self.oldest_first(), NO_INT32)

    def is_sparse(self) -> bool:
        return self.stored > _STEPS_SPARSE_FROM + 4 * self._state.size

    def add_keys(self, first_key: int, count: int) -> None:
        """Give the next `count` steps the keys from `first_key` on."""
        state = self._state
        runs = self.key_runs
        runs = runs[max(np.searchsorted(runs["serial"], state.oldest_serial, "right") - 1, 0) :]
        if not len(runs) or first_key - runs["key"][-1] != state.next_serial - runs["serial"][-1]:
            run = KeyRun(serial=state.next_serial, key=first_key)
            runs = np.append(runs[runs["serial"] < state.next_serial], KeyRun.array([run]))
        self.set_key_runs(runs, state.next_serial + count)

    def set_key_runs(self, runs: np.ndarray, serial_limit: int) -> None:
        self._state.key_runs = self.key_runs = runs
        self._state.serial_limit = serial_limit

    def key_of(self, serial: int) -> int:
        """The key of a serial in the last run."""
        first_serial, first_key = self.key_runs[-1].item()
        return int(first_key + serial - first_serial)

    def keys(self, all_stages: bool) -> np.ndarray:
        state = self._state
        runs = self.key_runs
        ends = np.maximum(np.append(runs["serial"], state.next_serial), state.oldest_serial)
        keys = np.arange(state.oldest_serial, state.next_serial) + np.repeat(
            runs["key"] - runs["serial"], np.diff(ends)
        )
        if all_stages or not state.waiting + state.retired:
            return keys
        stages = self.items["stage"][self.oldest_first()]
        return keys[(stages == DRAWABLE) | (stages == LEASED)]


def _moved(by_slot: np.ndarray, kept: np.ndarray, capacity: int) -> np.ndarray:
    """A new array that has the entries of the slots `kept` from slot 1 on."""
    new = lazy_zeros(capacity, by_slot.dtype)
    if len(kept):
        by_slot.take(kept, out=new[1 : len(kept) + 1], mode="clip")  # in any other mode it would copy twice
    return new


def _selector_state(selector: Selector, capacity: int, lacks_links: bool) -> SelectorState:
    is_by_age = lacks_links and selector.is_ordered and not selector.is_heap
    state = SelectorState(
        is_weighted=selector.is_weighted,
        is_ordered=selector.is_ordered,
        is_heap=selector.is_heap or is_by_age,
        is_by_age=is_by_age,
        is_reversed=selector.is_reversed,
    )
    if selector.is_weighted:
        state.tree = new_sum_tree(capacity, selector.weight_exponent)
    if state.is_heap:
        state.heap = np.zeros(capacity, np.int32)
        state.heap_places = np.zeros(capacity, np.int32)
    return state
