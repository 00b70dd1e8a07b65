"""An 8-way float64 sum tree. Parents are recomputed from their children, so it cannot drift.

A *block* is the 8 children of one node, and fills one cache line. A batch descends one level at a time, so that its
cache misses overlap.
"""

import itertools

import numpy as np

from replay_core.jit import Array, Int32, ReadOnly, Record, helper, inlined
from replay_core.storage.pool.pages import lazy_zeros

_SMALLEST_WEIGHT = 2.3e-308  # a positive priority must not underflow to "never"
_DESCENTS_AT_ONCE = 256
_MOST_TOUCHED = 1024  # blocks of leaves that a tree notes before it recomputes their ancestors


class SumTree(Record):
    """The weights of all slots, and their sums level by level."""

    nodes: Array[float]  # level after level: first a leaf for each slot, and last a single block
    level_starts: ReadOnly[int]  # in `nodes`, and then the end of the last level
    depth: int
    touched: Array[Int32]  # blocks of leaves whose ancestors are out of date
    touched_count: int
    exponent: float


def new_levels(sizes: list[int], dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """A tree's nodes of 8 bytes, all zero; and where each level starts, and then where the last one ends."""
    starts = [*itertools.accumulate(sizes, initial=0)]
    nodes = lazy_zeros(starts[-1] + 8, dtype, sum(sizes[1:]))
    first = -nodes.ctypes.data % 64 // 8  # on a cache line, so that a block takes no more lines than it must
    return nodes[first : first + starts[-1]], np.array(starts, np.int64)


def new_sum_tree(capacity: int, exponent: float) -> SumTree:
    sizes = [8 * -(-capacity // 8)]
    while sizes[-1] > 8:
        sizes.append(8 * -(-sizes[-1] // 64))
    nodes, starts = new_levels(sizes, np.float64)
    touched = np.empty(_MOST_TOUCHED, np.int32)
    return SumTree(nodes=nodes, level_starts=starts, depth=len(sizes), touched=touched, exponent=exponent)


@inlined
def weight_of(tree: SumTree, priority: float) -> float:
    if priority == 0.0 or tree.exponent == 1.0:
        return priority
    return max(priority**tree.exponent, _SMALLEST_WEIGHT)


@inlined
def _level(tree: SumTree, level: int) -> Array[float]:
    start = tree.level_starts[level]
    return tree.nodes.part(start, tree.level_starts[level + 1] - start)


@inlined
def _sum_block(nodes: ReadOnly[float], block: int) -> float:
    w = nodes.part(8 * block, 8)
    return ((w[0] + w[1]) + (w[2] + w[3])) + ((w[4] + w[5]) + (w[6] + w[7]))


@helper
def _update_ancestors(tree: SumTree) -> None:
    touched = tree.touched
    count = tree.touched_count
    for level in range(tree.depth - 1):
        children = _level(tree, level)
        parents = _level(tree, level + 1)
        most_blocks = 1 << (3 * (tree.depth - 1 - level))
        if level and most_blocks <= min(count, 64):  # near the root, all blocks are fewer than the touched ones
            count = len(children) >> 3
            for index in range(count):
                touched[index] = index
        kept = 0
        previous = -1
        for index in range(count):
            block = touched[index]
            parents[block] = _sum_block(children, block)
            touched[kept] = block >> 3
            if block >> 3 != previous:
                kept += 1
            previous = block >> 3
        count = kept
    tree.touched_count = 0


@inlined
def set_weight(tree: SumTree, slot: int, weight: float) -> None:
    tree.nodes[slot] = weight
    count = tree.touched_count
    if count == 0 or tree.touched[count - 1] != slot >> 3:
        tree.touched[count] = slot >> 3
        tree.touched_count = count + 1
        if count + 1 == len(tree.touched):
            _update_ancestors(tree)


@inlined
def total_weight(tree: SumTree) -> float:
    if tree.touched_count:
        _update_ancestors(tree)
    return _sum_block(_level(tree, tree.depth - 1), 0)


@helper
def weight_before(tree: SumTree, slot: int) -> float:
    """The sum of the leaves before this one. `total_weight` has been called since the last change."""
    weight = 0.0
    for level in range(tree.depth):
        for node in _level(tree, level).part(slot & ~7, slot & 7):
            weight += node
        slot >>= 3
    return weight


@inlined
def _choose_child(nodes: ReadOnly[float], block: int, target: float) -> tuple[int, float]:
    """The node of a positive block that holds `target`, and the offset within that node."""
    weights = nodes.part(8 * block, 8)
    # A branch on a random number would be mispredicted half the time.
    left = (weights[0] + weights[1]) + (weights[2] + weights[3])
    is_right = int(left <= target)
    child = 4 * is_right
    target -= left * is_right
    left = weights[child] + weights[child + 1]
    is_right = int(left <= target)
    child += 2 * is_right
    target -= left * is_right
    is_right = int(weights[child] <= target)
    target -= weights[child] * is_right
    child += is_right
    while weights[child] == 0.0 and child > 0:  # rounding ran past the last child that can be drawn
        child -= 1
        target = weights[child]
    return 8 * block + child, target


@helper
def descend_one(tree: SumTree, target: float) -> tuple[int, float]:
    """The slot that holds an offset in [0, total weight), and the offset within that slot."""
    node = 0
    for level in range(tree.depth - 1, -1, -1):
        node, target = _choose_child(_level(tree, level), node, target)
    return node, target


@helper
def descend(tree: SumTree, targets: Array[float], slots: Array[Int32]) -> None:
    """`descend_one` for each of `targets`, which become the offsets within their slots."""
    for start in range(0, len(slots), _DESCENTS_AT_ONCE):
        end = min(start + _DESCENTS_AT_ONCE, len(slots))
        for index in range(start, end):
            slots[index] = 0
        for level in range(tree.depth - 1, -1, -1):
            nodes = _level(tree, level)
            below = _level(tree, max(level - 1, 0))
            for index in range(start, end):
                node, target = _choose_child(nodes, slots[index], targets[index])
                slots[index] = node
                targets[index] = target
                if level:
                    below.prefetch(8 * node)
