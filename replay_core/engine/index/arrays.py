"""The arrays behind a table's kernels: its slots, and the indexes that find and choose among them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_core.engine import mutation
from replay_core.engine.index.state import NO_SLOT, SPARE_SLOTS, Item, SelectorState, TableState
from replay_core.engine.index.sum_tree import SumTree
from replay_core.spec.selectors import Selector
from replay_core.spec.table import Table
from replay_core.storage.pages import grown, lazy_zeros
from replay_core.storage.store import BlobStore
from replay_core.sync import complete

_FIRST_CAPACITY = 512
_SECOND_CAPACITY = 2**23  # slots cost nothing until they are filled, and growing means rebuilding the indexes
# Up to so many slots a rebuild takes no time, and the second capacity's indexes would outweigh the items.
_LEAP_FROM = 2**15
_LEAP_FROM_IF_HELD_BACK = 2**21  # for a table that may never come near its `max_size`
_SPARSE_FROM = 2**10  # slots; fewer are quick to guess among
_SPARSE_FROM_IF_ORDERED = 2**17  # fewer take little memory
_MOST_TOUCHED = 1024  # blocks of leaves that a sum tree notes before it recomputes their ancestors
_NO_USES = np.zeros(0, np.int32)


class Condensing(NamedTuple):
    """A table's items in the fewest slots, ready to take the place of its own."""

    items: np.ndarray
    high: int
    carry_out: Callable[[], None]  # it cannot fail, and may run twice


class Slots:
    """Gives a table's state its arrays, and replaces them as the table grows."""

    def __init__(self, config: Table, state: TableState, store: BlobStore) -> None:
        self._config = config
        self._state = state
        self._store = store
        self.sparse_from = _SPARSE_FROM
        if config.sampler.is_ordered and config.remover.is_ordered:
            self.sparse_from = _SPARSE_FROM_IF_ORDERED
        self.items = np.zeros(1, Item.dtype)
        self._switch_uses(_NO_USES)
        self.reserve(1)

    def oldest_first(self) -> np.ndarray:
        """The slots of the items that can be drawn."""
        slots = np.empty(self._state.size, np.int32)
        mutation.list_slots(self._state, slots)
        return slots

    def reserve(self, count: int, past_max_size: bool = False) -> None:
        """Make room for `count` more items."""
        state = self._state
        needed = state.size + state.leased + state.waiting + state.retired + count + SPARE_SLOTS
        full = self._config.max_size + SPARE_SLOTS
        if past_max_size:
            full = max(full, needed)
        needed = min(needed, full)
        if needed <= len(self.items):
            return
        self.adopt(grown(self.items[: state.high], self._capacity_for(needed, full)), self.oldest_first())

    def _capacity_for(self, needed: int, full: int) -> int:
        config = self._config
        capacity = max(4 * needed, _FIRST_CAPACITY)
        if (config.max_bytes or config.max_times_sampled) and needed < _LEAP_FROM_IF_HELD_BACK:
            capacity = max(2 * needed, _FIRST_CAPACITY)
        elif capacity >= _LEAP_FROM:
            capacity = max(capacity, _SECOND_CAPACITY)
        if 2 * capacity >= full:
            return full
        return capacity

    def plan_condensing(self) -> Condensing:
        state = self._state
        drawable = self.oldest_first()
        kept = drawable
        if state.leased or state.waiting or state.retired:
            used = self.items[: state.high]
            kept = np.concatenate([drawable, np.flatnonzero((used["key"] != 0) & (used["older"] < 0))])
        return self._plan_keeping(kept, len(drawable))

    def plan_emptying(self) -> Callable[[], None]:
        """Returns what gives the table new, empty arrays. That cannot fail, and may run twice."""
        keep_none = self._plan_keeping(np.zeros(0, np.int32), 0)

        def empty() -> None:
            mutation.forget_all(self._state)
            keep_none.carry_out()
            self._switch_uses(_NO_USES)

        return empty

    def _plan_keeping(self, kept: np.ndarray, drawable: int) -> Condensing:
        needed = len(kept) + SPARE_SLOTS
        capacity = max(min(2 * needed + _FIRST_CAPACITY, self._config.max_size + SPARE_SLOTS), needed)
        items = lazy_zeros(capacity, Item.dtype)
        whole = f"V{Item.dtype.itemsize}"  # NumPy would copy field by field
        items.view(whole)[1 : len(kept) + 1] = self.items.view(whole)[kept]
        order = np.arange(1, drawable + 1, dtype=np.int32)
        switch = functools.partial(
            self._switch_items, items, _Indexes(self._config, capacity), order, self._state.indexes_number + 1
        )

        def keep() -> None:
            self._state.high = len(kept) + 1
            self._state.free_slot = NO_SLOT
            switch()

        return Condensing(items, len(kept) + 1, keep)

    def start_census(self) -> None:
        self._state.census = _sum_tree(len(self.items), 1.0)
        mutation.take_census(self._state)

    def adopt(self, items: np.ndarray, oldest_first: np.ndarray) -> None:
        """Take `items` as the slots, and index the live ones."""
        indexes = _Indexes(self._config, len(items))
        complete(self._switch_items, items, indexes, oldest_first, self._state.indexes_number + 1)

    def _switch_items(self, items: np.ndarray, indexes: "_Indexes", oldest_first: np.ndarray, number: int) -> None:
        state = self._state
        self.items = items
        state.items = items
        state.buckets = indexes.buckets
        state.bucket_bits = indexes.bucket_bits
        state.bounds = indexes.bounds
        state.bound_levels = indexes.bound_levels
        state.sampler = indexes.sampler
        state.remover = indexes.remover
        mutation.relink(state, oldest_first, number)

    def reserve_uses(self) -> None:
        """Make room to count this table's references to every blob id."""
        store = self._store
        if len(self.uses) < len(store.blobs):
            complete(self._switch_uses, grown(self.uses[: store.state.high], len(store.blobs)))

    def _switch_uses(self, uses: np.ndarray) -> None:
        self._state.uses = uses
        self.uses = uses


class _Indexes:
    """Empty indexes for `capacity` slots, which `relink` fills."""

    def __init__(self, config: Table, capacity: int) -> None:
        self.sampler = _selector_state(config.sampler, capacity)
        self.remover = _selector_state(config.remover, capacity)
        self.bucket_bits = max(capacity - SPARE_SLOTS - 1, 1).bit_length()
        self.buckets = lazy_zeros(1 << self.bucket_bits, np.int32)
        nodes = [_blocks(capacity, 16)]  # on each level
        while nodes[-1] > 1:
            nodes.append(_blocks(nodes[-1], 16))
        starts = _starts([2 * 16 * _blocks(count, 16) for count in nodes])  # a node has two bounds
        self.bounds = _aligned_zeros(starts[-1], tail=starts[-1] - starts[1])
        self.bounds[starts[1] :] = -np.inf  # `open_bounds` does the lowest level
        self.bound_levels = starts[:-1]


def _selector_state(selector: Selector, capacity: int) -> SelectorState:
    state = SelectorState(
        is_weighted=selector.is_weighted,
        is_ordered=selector.is_ordered,
        is_heap=selector.is_heap,
        is_reversed=selector.is_reversed,
    )
    if selector.is_weighted:
        state.tree = _sum_tree(capacity, selector.weight_exponent)
    if selector.is_heap:
        state.heap = np.zeros(capacity, np.int32)
        state.heap_places = np.zeros(capacity, np.int32)
    return state


def _sum_tree(capacity: int, exponent: float) -> SumTree:
    sizes = [8 * _blocks(capacity, 8)]
    while sizes[-1] > 8:
        sizes.append(8 * _blocks(sizes[-1], 64))
    starts = _starts(sizes)
    return SumTree(
        nodes=_aligned_zeros(starts[-1], tail=sum(sizes[1:])),
        level_starts=starts,
        depth=len(sizes),
        touched=np.empty(_MOST_TOUCHED, np.int32),
        exponent=exponent,
    )


def _blocks(count: int, block_size: int) -> int:
    return -(-count // block_size)


def _starts(sizes: list[int]) -> np.ndarray:
    """Where each level starts, and then where the last one ends."""
    return np.array([*itertools.accumulate(sizes, initial=0)], np.int64)


def _aligned_zeros(count: int, tail: int = 0) -> np.ndarray:
    """float64s that start a cache line, so that a block of children takes no more lines than it must."""
    array = lazy_zeros(int(count) + 8, np.float64, tail)
    start = -array.ctypes.data % 64 // 8
    return array[start : start + count]
