"""An indexed binary heap of a table's slots, by priority. Among equal priorities the oldest item comes first."""

from replay_core.engine.index.keys import key_at
from replay_core.engine.index.state import SelectorState, TableState, item_at
from replay_core.jit import helper, inlined


@helper
def _comes_first(table: TableState, selector: SelectorState, slot: int, other_slot: int) -> bool:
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
def sift(table: TableState, selector: SelectorState, slot: int, place: int) -> None:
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
