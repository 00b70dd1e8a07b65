"""The largest and the smallest positive priority among the items that are drawable or leased.

A 16-way tree keeps two upper bounds for each block of slots, side by side: of the priority, and of its negative.
Raising a bound is cheap and done at once. A bound that has become too high is mended only when it reaches the top.
"""

import math

from replay_core.engine.index.state import DRAWABLE, LEASED, NO_SLOT, Item, TableState, item_at
from replay_core.jit import helper, inlined

_PRIORITY, _NEGATED = range(2)  # the two sides
SLOTS_OPENED_AT_ONCE = 256  # their bounds have one parent


@inlined
def _index(table: TableState, level: int, node: int, side: int) -> int:
    """Where a bound lies in `table.bounds`. Level 0 has a node for each block of slots."""
    return table.bound_levels[level] + 2 * node + side


@helper
def open_bounds(table: TableState, first_slot: int) -> None:
    """Set the lowest bounds of empty slots, before the first of them is used. Until then they take no memory."""
    bounds = table.bounds.part(_index(table, 0, first_slot >> 4, _PRIORITY), 2 * 16)
    for index in range(len(bounds)):
        bounds[index] = -math.inf


@inlined
def _raise(table: TableState, slot: int, side: int, value: float) -> None:
    node = slot
    for level in range(len(table.bound_levels)):
        node >>= 4
        index = _index(table, level, node, side)
        if table.bounds[index] >= value:
            break
        table.bounds[index] = value


@inlined
def note_priority(table: TableState, slot: int, priority: float) -> None:
    _raise(table, slot, _PRIORITY, priority)
    if priority > 0.0:
        _raise(table, slot, _NEGATED, -priority)


@inlined
def prefetch_bounds(table: TableState, slot: int) -> None:
    table.bounds.prefetch(_index(table, 0, slot >> 4, _PRIORITY))


@helper
def _best_child(table: TableState, level: int, parent: int, side: int) -> int:
    best = 16 * parent
    for node in range(16 * parent + 1, 16 * parent + 16):
        if table.bounds[_index(table, level, node, side)] > table.bounds[_index(table, level, best, side)]:
            best = node
    return best


@inlined
def _value_of(item: Item, side: int) -> float:
    if item.stage != DRAWABLE and item.stage != LEASED:
        return -math.inf
    if side == _PRIORITY:
        return item.priority
    if item.priority > 0.0:
        return -item.priority
    return -math.inf


@inlined
def _largest_in_block(table: TableState, block: int, side: int) -> tuple[float, int]:
    """The value, and the last slot that has it."""
    largest = -math.inf
    best = NO_SLOT
    for slot in range(16 * block, min(16 * block + 16, table.high)):
        value = _value_of(item_at(table, slot), side)
        if value >= largest:
            largest = value
            best = slot
    return largest, best


@helper
def _largest(table: TableState, side: int) -> float:
    """The largest value of a side, or -inf."""
    bounds = table.bounds
    top = len(table.bound_levels) - 1
    root = _index(table, top, 0, side)
    while bounds[root] > -math.inf:
        node = 0
        for level in range(top - 1, -1, -1):
            node = _best_child(table, level, node, side)
        value, slot = _largest_in_block(table, node, side)
        if value == bounds[root]:
            if side == _PRIORITY:
                table.highest_slot = slot
            return value
        bounds[_index(table, 0, node, side)] = value
        for level in range(top):
            node >>= 4
            best = _best_child(table, level, node, side)
            bounds[_index(table, level + 1, node, side)] = bounds[_index(table, level, best, side)]
    return -math.inf


@inlined
def highest_priority(table: TableState) -> float:
    """New items get it, so it is asked for at every insert, and mostly lies where it last did."""
    bound = table.bounds[_index(table, len(table.bound_levels) - 1, 0, _PRIORITY)]
    if table.highest_slot < table.high and _value_of(item_at(table, table.highest_slot), _PRIORITY) == bound:
        return bound
    return _largest(table, _PRIORITY)


@inlined
def lowest_positive_priority(table: TableState) -> float:
    return -_largest(table, _NEGATED)
