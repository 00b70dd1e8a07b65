"""An 8-way float64 sum tree. Parents are recomputed from their children, so it cannot drift.

`levels` holds each level's address, leaves first; the last level has 8 nodes. Batches move one level at a time,
so that their cache misses overlap.
"""

from typing import Any

from replay_core.kernels.jit import helper, inlined
from replay_core.kernels.memory import f64_at, i32_at, i64_at, prefetch
from replay_core.kernels.records import TOUCHED


@inlined
def weight_of(tree: Any, priority: float) -> float:
    if priority == 0.0 or tree.exponent == 1.0:
        return priority
    return max(priority**tree.exponent, 2.3e-308)  # a positive priority must not underflow to "never"


@inlined
def leaf_address(tree: Any, slot: int) -> int:
    return i64_at(tree.levels)[0] + 8 * slot


@inlined
def _sum(level: int, block: int) -> float:
    w = f64_at(level + 64 * block)
    return ((w[0] + w[1]) + (w[2] + w[3])) + ((w[4] + w[5]) + (w[6] + w[7]))


@helper
def settle(tree: Any) -> None:
    """Recompute the ancestors of the leaves that were set."""
    touched, count = i32_at(tree.touched), tree.pending
    for level in range(tree.depth - 1):
        children, parents = i64_at(tree.levels)[level], f64_at(i64_at(tree.levels)[level + 1])
        blocks = 1 << (3 * (tree.depth - 1 - level))
        if level and blocks <= min(count, 64):  # near the root, all nodes are fewer than the touched ones
            count = 0
            for index in range(_extent(tree, level)):
                touched[index] = index
                count += 1
        kept, previous = 0, -1
        for index in range(count):
            block = touched[index]
            parents[block] = _sum(children, block)
            touched[kept] = block >> 3
            kept += block >> 3 != previous
            previous = block >> 3
        count = kept
    tree.pending = 0


@inlined
def _extent(tree: Any, level: int) -> int:
    """The blocks of 8 nodes in a level below the last. Levels lie one after another."""
    return (i64_at(tree.levels)[level + 1] - i64_at(tree.levels)[level]) >> 6


@inlined
def set_weight(tree: Any, slot: int, weight: float) -> None:
    f64_at(leaf_address(tree, slot))[0] = weight
    touched = i32_at(tree.touched)
    if tree.pending == 0 or touched[tree.pending - 1] != slot >> 3:
        touched[tree.pending] = slot >> 3
        tree.pending += 1
        if tree.pending == TOUCHED:
            settle(tree)


@inlined
def total(tree: Any) -> float:
    if tree.pending:
        settle(tree)
    return _sum(i64_at(tree.levels)[tree.depth - 1], 0)


@inlined
def _choose(level: int, block: int, target: float) -> tuple[int, float]:
    """The child of a positive block that holds `target`, and the offset within that child."""
    w = f64_at(level + 64 * block)
    child, before, running = 0, 0.0, 0.0
    for index in range(7):
        running += w[index]
        passed = running <= target
        child += passed
        before = max(before, running * passed)
    while w[child] == 0.0 and child > 0:  # rounding ran past the last child that can be drawn
        child -= 1
    return 8 * block + child, target - before


@helper
def descend_one(tree: Any, target: float) -> int:
    node = 0
    for level in range(tree.depth - 1, -1, -1):
        node, target = _choose(i64_at(tree.levels)[level], node, target)
    return node


@helper
def descend(tree: Any, targets_address: int, slots_address: int, count: int) -> None:
    """Turn offsets in [0, total) into slots. Uses up the offsets."""
    targets, nodes = f64_at(targets_address), i32_at(slots_address)
    for start in range(0, count, 256):
        end = min(start + 256, count)
        for index in range(start, end):
            nodes[index] = 0
        for level in range(tree.depth - 1, -1, -1):
            here, below = i64_at(tree.levels)[level], i64_at(tree.levels)[max(level - 1, 0)]
            for index in range(start, end):
                node, targets[index] = _choose(here, nodes[index], targets[index])
                nodes[index] = node
                if level:
                    prefetch(below + 64 * node)
