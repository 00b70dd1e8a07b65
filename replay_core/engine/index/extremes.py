"""The largest and the smallest positive priority among the items that are drawable or leased.

A 16-way tree keeps two upper bounds for each block of slots, side by side: of the priority, and of its opposite.
Raising a bound is cheap and done at once. A bound that has become too high is mended only when it reaches the top.

A priority counts as the integer that its bits spell, which has the same order. Its opposite is what that lacks to the
bits of infinity. So 0 is the lowest bound of both, and the bounds of unused slots take no memory.
"""

import numpy as np

from replay_core.engine.index.state import DRAWABLE, LEASED, NO_SLOT, Item, TableState, item_at
from replay_core.engine.index.sum_tree import new_levels
from replay_core.jit import helper, inlined

_PRIORITY, _OPPOSITE = range(2)  # the two sides
_INFINITY = 0x7FF << 52


def new_bounds(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The `bounds` and the `bound_levels` of so many empty slots."""
    nodes = [-(-capacity // 16)]  # on each level
    while nodes[-1] > 1:
        nodes.append(-(-nodes[-1] // 16))
    bounds, starts = new_levels([2 * 16 * -(-count // 16) for count in nodes], np.int64)
    return bounds, starts[:-1]


@inlined
def _bits_of(priority: float) -> int:
    return int(np.float64(priority).view(np.int64))


@inlined
def _float_of(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


@inlined
def _index(table: TableState, level: int, node: int, side: int) -> int:
    """Where a bound lies in `table.bounds`. Level 0 has a node for each block of slots."""
    return table.bound_levels[level] + 2 * node + side


@inlined
def _raise(table: TableState, slot: int, side: int, value: int) -> None:
    node = slot
    for level in range(len(table.bound_levels)):
        node >>= 4
        index = _index(table, level, node, side)
        if table.bounds[index] >= value:
            break
        table.bounds[index] = value


@inlined
def note_priority(table: TableState, slot: int, priority: float) -> None:
    if priority > 0.0:
        _raise(table, slot, _PRIORITY, _bits_of(priority))
        _raise(table, slot, _OPPOSITE, _INFINITY - _bits_of(priority))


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
def _value_of(item: Item, side: int) -> int:
    if (item.stage != DRAWABLE and item.stage != LEASED) or item.priority == 0.0:
        return 0
    return _bits_of(item.priority) if side == _PRIORITY else _INFINITY - _bits_of(item.priority)


@inlined
def _largest_in_block(table: TableState, block: int, side: int) -> tuple[int, int]:
    """The value, and the last slot that has it."""
    largest = 0
    best = NO_SLOT
    for slot in range(16 * block, min(16 * block + 16, table.high)):
        value = _value_of(item_at(table, slot), side)
        if value >= largest:
            largest = value
            best = slot
    return largest, best


@helper
def _largest(table: TableState, side: int) -> int:
    """The largest value of a side."""
    bounds = table.bounds
    top = len(table.bound_levels) - 1
    root = _index(table, top, 0, side)
    while bounds[root]:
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
    return 0


@inlined
def highest_priority(table: TableState) -> float:
    """The largest priority. It is asked for at every insert, and mostly lies where it last did."""
    bound = table.bounds[_index(table, len(table.bound_levels) - 1, 0, _PRIORITY)]
    if table.highest_slot < table.high and _value_of(item_at(table, table.highest_slot), _PRIORITY) == bound:
        return _float_of(bound)
    return _float_of(_largest(table, _PRIORITY))


@inlined
def lowest_positive_priority(table: TableState) -> float:
    return _float_of(_INFINITY - _largest(table, _OPPOSITE))
