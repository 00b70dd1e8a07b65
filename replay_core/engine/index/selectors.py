"""All selectors, behind four operations: add, change, remove and select. A heap is an indexed binary one."""

from replay_core.engine.index.keys import count_steps, key_at, slot_after
from replay_core.engine.index.state import DRAWABLE, RING, SelectorState, TableState, item_at, random_unit
from replay_core.engine.index.sum_tree import descend_one, set_weight, total_weight, weight_of
from replay_core.jit import helper, inlined


@helper
def _comes_first(table: TableState, selector: SelectorState, slot: int, other_slot: int) -> bool:
    """The order of a heap: by priority, and among equal priorities the oldest item first."""
    item = item_at(table, slot)
    other = item_at(table, other_slot)
    if selector.is_by_age or item.priority == other.priority:
        is_older = key_at(table, slot) < key_at(table, other_slot)
        return is_older != (selector.is_by_age and selector.is_reversed)
    return (item.priority > other.priority) == selector.is_reversed


@inlined
def _put(selector: SelectorState, slot: int, place: int) -> None:
    selector.heap[place] = slot
    selector.heap_places[slot] = place


@helper
def _sift(table: TableState, selector: SelectorState, slot: int, place: int) -> None:
    """Put `slot` into the hole at `place` of a heap of `table.size` entries, and restore the order."""
    heap = selector.heap
    while place > 0:
        parent = (place - 1) >> 1
        if not _comes_first(table, selector, slot, heap[parent]):
            break
        _put(selector, heap[parent], place)
        place = parent
    while 2 * place + 1 < table.size:
        child = 2 * place + 1
        if child + 1 < table.size and _comes_first(table, selector, heap[child + 1], heap[child]):
            child += 1
        if not _comes_first(table, selector, heap[child], slot):
            break
        _put(selector, heap[child], place)
        place = child
    _put(selector, slot, place)


@inlined
def weigh(selector: SelectorState, priority: float) -> float:
    """The weight that `add` takes. It is apart because items of one priority can share the cost of a power."""
    if selector.is_weighted:
        return weight_of(selector.tree, priority)
    return 0.0


@inlined
def add(table: TableState, selector: SelectorState, slot: int, weight: float) -> None:
    """Let the selector choose an item, which `table.size` already counts."""
    if selector.is_weighted:
        set_weight(selector.tree, slot, weight)
    elif selector.is_heap:
        _sift(table, selector, slot, table.size - 1)


@inlined
def change(table: TableState, selector: SelectorState, slot: int, priority: float) -> None:
    if selector.is_weighted:
        set_weight(selector.tree, slot, weight_of(selector.tree, priority))
    elif selector.is_heap:
        _sift(table, selector, slot, selector.heap_places[slot])


@inlined
def remove(table: TableState, selector: SelectorState, slot: int) -> None:
    """Keep the selector from choosing an item, which `table.size` no longer counts."""
    if selector.is_weighted:
        set_weight(selector.tree, slot, 0.0)
    elif selector.is_heap:
        last = selector.heap[table.size]
        if last != slot:
            _sift(table, selector, last, selector.heap_places[slot])


@inlined
def mass_of(selector: SelectorState) -> float:
    """The sum of all weights; 0 for a selector that has none."""
    if selector.is_weighted:
        return total_weight(selector.tree)
    return 0.0


@inlined
def first_in_order(table: TableState, selector: SelectorState) -> int:
    """The choice of an ordered selector, in a table that is not empty."""
    if selector.is_heap:
        return selector.heap[0]
    if selector.is_reversed:
        return table.items[RING].older
    return table.items[RING].newer


@inlined
def probability_of(table: TableState, selector: SelectorState, slot: int, mass: float) -> float:
    """The chance that one draw gives a drawable item. `mass` is the selector's."""
    if selector.is_ordered:
        return 1.0 if slot == first_in_order(table, selector) else 0.0
    if mass > 0.0:
        return selector.tree.nodes[slot] / mass
    return 1.0 / table.size


@inlined
def count_slots_guessed(table: TableState) -> int:
    """The slots among which a uniform choice guesses."""
    if table.holds_steps:
        return count_steps(table)
    return table.high - 1


@inlined
def guess_slot(table: TableState) -> int:
    place = int(random_unit(table) * count_slots_guessed(table))
    if table.holds_steps:
        return slot_after(table, place)
    return 1 + place


@helper
def select_uniform(table: TableState) -> int:
    if table.size * table.size < table.high and not table.holds_steps:  # walking so few beats guessing slots
        slot = RING
        for _ in range(int(random_unit(table) * table.size) + 1):
            slot = table.items[slot].newer
        return slot
    while True:
        slot = guess_slot(table)
        if item_at(table, slot).stage == DRAWABLE:
            return slot


@helper
def _select_at_random(table: TableState, selector: SelectorState) -> tuple[int, float]:
    mass = mass_of(selector)
    if mass > 0.0:
        slot, _ = descend_one(selector.tree, random_unit(table) * mass)
    else:
        slot = select_uniform(table)
    return slot, probability_of(table, selector, slot, mass)


@inlined
def select(table: TableState, selector: SelectorState) -> tuple[int, float]:
    """One slot of a table that is not empty, and the probability that it had."""
    if selector.is_ordered:
        return first_in_order(table, selector), 1.0
    return _select_at_random(table, selector)
