"""The largest and the smallest positive live priority.

A 16-way tree keeps an upper bound for each block of slots, of the priority (side 0) and of its negative (side 1).
Raising a bound is cheap and done at once. A bound that has become too high is mended only when it reaches the top.
"""

import math
from typing import Any

from replay_core.kernels.jit import helper, inlined
from replay_core.kernels.memory import f64_at, i64_at
from replay_core.kernels.records import item_at


@inlined
def _bounds(table: Any, level: int) -> Any:
    return f64_at(i64_at(table.bounds)[level])


@inlined
def _raise(table: Any, slot: int, side: int, value: float) -> None:
    node = slot
    for level in range(table.bounds_depth):
        node >>= 4
        if _bounds(table, level)[2 * node + side] >= value:
            break
        _bounds(table, level)[2 * node + side] = value


@inlined
def note_priority(table: Any, slot: int, priority: float) -> None:
    _raise(table, slot, 0, priority)
    if priority > 0.0:
        _raise(table, slot, 1, -priority)


@inlined
def _best_child(table: Any, level: int, parent: int, side: int) -> int:
    bounds, best = _bounds(table, level), 16 * parent
    for node in range(16 * parent + 1, 16 * parent + 16):
        if bounds[2 * node + side] > bounds[2 * best + side]:
            best = node
    return best


@helper
def extreme(table: Any, side: int) -> float:
    """The largest value of a side, or -inf."""
    top = table.bounds_depth - 1
    while _bounds(table, top)[side] > -math.inf:
        node = 0
        for level in range(top - 1, -1, -1):
            node = _best_child(table, level, node, side)
        value = -math.inf
        for slot in range(16 * node, min(16 * node + 16, table.high)):
            item = item_at(table.items, slot)
            if item.key and (side == 0 or item.priority > 0.0):
                value = max(value, -item.priority if side else item.priority)
        if value == _bounds(table, top)[side]:
            return value
        _bounds(table, 0)[2 * node + side] = value
        for level in range(top):
            node >>= 4
            best = _best_child(table, level, node, side)
            _bounds(table, level + 1)[2 * node + side] = _bounds(table, level)[2 * best + side]
    return -math.inf
