"""The six selectors, behind four operations: add, change, remove and select."""

from typing import Any

import numpy as np

from replay_core.kernels.jit import helper, inlined
from replay_core.kernels.memory import f64_at, i32_at
from replay_core.kernels.records import FIFO, LEASED, LIFO, MIN_HEAP, PRIORITIZED, item_at, random_unit
from replay_core.kernels.sumtree import descend_one, leaf_address, set_weight, total, weight_of


@inlined
def _comes_first(table: Any, selector: Any, slot: int, other: int) -> bool:
    a, b = item_at(table.items, slot), item_at(table.items, other)
    if a.priority == b.priority:
        return a.key < b.key
    return (a.priority < b.priority) == (selector.kind == MIN_HEAP)


@helper
def _sift(table: Any, selector: Any, slot: int, place: int) -> None:
    """Put `slot` into the hole at `place` of a heap of `table.size` entries, and restore the order."""
    heap, places = i32_at(selector.heap), i32_at(selector.places)
    while place > 0 and _comes_first(table, selector, slot, heap[(place - 1) >> 1]):
        heap[place] = heap[(place - 1) >> 1]
        places[heap[place]] = place
        place = (place - 1) >> 1
    while 2 * place + 1 < table.size:
        child = 2 * place + 1
        if child + 1 < table.size and _comes_first(table, selector, heap[child + 1], heap[child]):
            child += 1
        if not _comes_first(table, selector, heap[child], slot):
            break
        heap[place] = heap[child]
        places[heap[place]] = place
        place = child
    heap[place], places[slot] = slot, place


@inlined
def add(table: Any, selector: Any, slot: int, weight: float) -> None:
    """`table.size` already counts the item. `weight` is what `weigh` gave."""
    if selector.kind == PRIORITIZED:
        set_weight(selector, slot, weight)
    elif selector.kind >= MIN_HEAP:
        _sift(table, selector, slot, table.size - 1)


@inlined
def weigh(selector: Any, priority: float) -> float:
    return weight_of(selector, priority) if selector.kind == PRIORITIZED else 0.0


@inlined
def change(table: Any, selector: Any, slot: int, priority: float) -> None:
    if selector.kind == PRIORITIZED:
        set_weight(selector, slot, weight_of(selector, priority))
    elif selector.kind >= MIN_HEAP:
        _sift(table, selector, slot, np.int64(i32_at(selector.places)[slot]))


@inlined
def remove(table: Any, selector: Any, slot: int) -> None:
    """`table.size` no longer counts the item."""
    if selector.kind == PRIORITIZED:
        set_weight(selector, slot, 0.0)
    elif selector.kind >= MIN_HEAP:
        last = np.int64(i32_at(selector.heap)[table.size])
        if last != slot:
            _sift(table, selector, last, np.int64(i32_at(selector.places)[slot]))


@helper
def select_uniform(table: Any) -> int:
    if table.size * table.size < table.high:  # so few items are left that walking them beats guessing slots
        slot = np.int64(0)
        for _ in range(int(random_unit(table) * table.size) + 1):
            slot = np.int64(item_at(table.items, slot).newer)
        return slot  # type: ignore[return-value]
    while True:
        guess = 1 + int(random_unit(table) * (table.high - 1))
        item = item_at(table.items, guess)
        if table.size == table.high - 1 or (item.key and item.older != LEASED):
            return guess


@helper
def select(table: Any, selector: Any) -> tuple[Any, float]:
    """One slot of a table that is not empty, and the probability that it had."""
    if selector.kind == FIFO:
        return np.int64(item_at(table.items, 0).newer), 1.0
    if selector.kind == LIFO:
        return np.int64(item_at(table.items, 0).older), 1.0
    if selector.kind >= MIN_HEAP:
        return np.int64(i32_at(selector.heap)[0]), 1.0
    if selector.kind == PRIORITIZED:
        mass = total(selector)
        if mass > 0.0:
            slot = descend_one(selector, random_unit(table) * mass)
            return slot, f64_at(leaf_address(selector, slot))[0] / mass
    return select_uniform(table), 1.0 / table.size
