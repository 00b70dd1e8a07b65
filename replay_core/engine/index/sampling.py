"""Reading a table: draws, guesses of the next draw, and look-ups by key.

Results come in two matrices. `info` is described in `sample_info.py`. `found` has a column for each item whose data
must be read, and the lines named here.
"""

import numpy as np

from replay_core.engine.index.extremes import lowest_positive_priority
from replay_core.engine.index.keys import find_all, key_at, prefetch_item
from replay_core.engine.index.selectors import (
    count_slots_guessed,
    first_in_order,
    guess_slot,
    mass_of,
    probability_of,
    select_uniform,
)
from replay_core.engine.index.state import (
    DRAWABLE,
    LEASED,
    NO_SLOT,
    RING,
    Item,
    SelectorState,
    TableState,
    item_at,
    random_unit,
)
from replay_core.engine.index.sum_tree import SumTree, descend, weight_of
from replay_core.jit import Array, Float32, Int32, Matrix, ReadOnly, helper, inlined, kernel
from replay_core.protocol.sample_info import KEY, PRIORITY, PROBABILITY, SIZE, TIMES, importance

# A linked item that is used up gives up its slot, so its head and layout are listed too.
ROW, SLOT, HEAD, LAYOUT = range(4)
DRAWN = 4  # the slot of every row of an independent draw, listed or not
FOUND_LINES = 5
BRIEF_ROWS = 2**11  # a kernel that takes no more keeps the GIL
_MOST_TIMES = 2**31 - 1
_ITEMS_AHEAD = 24


@inlined
def report(table: TableState, slot: int, info: Matrix[Array[int]], row: int, size: int, probability: float) -> None:
    item = item_at(table, slot)
    info[KEY][row] = key_at(table, slot)
    info[TIMES][row] = item.times
    info[SIZE][row] = size
    info[PROBABILITY].cast(np.float64)[row] = probability
    info[PRIORITY].cast(np.float64)[row] = item.priority


@inlined
def list_item(table: TableState, slot: int, found: Matrix[Array[Int32]], column: int, row: int) -> None:
    found[ROW][column] = row
    found[SLOT][column] = slot
    if not table.holds_steps:
        found[HEAD][column] = table.items[slot].head
        found[LAYOUT][column] = table.items[slot].layout


@inlined
def count_sample(table: TableState, item: Item) -> None:
    table.num_unique_sampled += int(item.times == 0)  # a branch would often be mispredicted
    if item.times < _MOST_TIMES:
        item.times += 1
        table.draws_used += 1


@helper
def draw_by_weight(table: TableState, tree: SumTree, mass: float, slots: Array[Int32], scratch: Array[float]) -> None:
    for index in range(len(slots)):
        scratch[index] = random_unit(table) * mass
    descend(tree, scratch, slots)


@helper
def _draw_independently(table: TableState, slots: Array[Int32], scratch: Array[float]) -> None:
    mass = mass_of(table.sampler)
    if mass > 0.0:
        draw_by_weight(table, table.sampler.tree, mass, slots, scratch)
    elif table.size == count_slots_guessed(table):  # every guess is right, so none waits for its slot's memory
        for index in range(len(slots)):
            slots[index] = guess_slot(table)
    else:
        for index in range(len(slots)):
            slots[index] = select_uniform(table)


@inlined
def changed_since(table: TableState, slot: int, version: int) -> bool:
    """Whether an item may have changed since that version.

    That is exact for the last 2**32. An older item may pass for changed, which costs a read but biases nothing.
    """
    return (table.version - table.versions[slot]) & 0xFFFFFFFF < table.version - version


@helper
def count_chosen(
    table: TableState,
    sampler: SelectorState,
    held: ReadOnly[int],
    version: int,
    info: Matrix[Array[int]],
    found: Matrix[Array[Int32]],
) -> int:
    """Count the independent draws in `found[DRAWN]`. Unless `sampler` has weights, `info` has their probabilities.

    Returns how many rows must be read; the others are the caller's `held` candidates, which were drawn at `version`.
    A row keeps its candidate only if the candidate and the fresh draw are both unchanged since: among unchanged items
    the old and the new distribution agree, so the swap alters nothing.
    """
    count = info.width
    table.num_sampled += count
    mass = mass_of(sampler)
    slots = found[DRAWN]
    chances = info[PROBABILITY].cast(np.float64)
    candidates = found[ROW].part(0, min(len(held), count))  # `list_item` overwrites only those already used
    find_all(table, held.part(0, len(candidates)), candidates)
    for row in range(min(count, _ITEMS_AHEAD)):
        prefetch_item(table, slots[row])
    missing = 0
    for row in range(count):
        if row + _ITEMS_AHEAD < count:
            prefetch_item(table, slots[row + _ITEMS_AHEAD])
        slot = slots[row]
        candidate = NO_SLOT
        if row < len(candidates) and item_at(table, candidates[row]).stage == DRAWABLE:
            candidate = candidates[row]
        if candidate and not changed_since(table, candidate, version) and not changed_since(table, slot, version):
            slot = candidate
            slots[row] = slot
        else:
            list_item(table, slot, found, missing, row)
            missing += 1
        count_sample(table, item_at(table, slot))
        report(table, slot, info, row, table.size, sampler.tree.nodes[slot] / mass if mass > 0.0 else chances[row])
    return missing


@kernel
def draw(
    table: TableState, held: ReadOnly[int], version: int, info: Matrix[Array[int]], found: Matrix[Array[Int32]]
) -> int:
    """Draw a batch by the table's own sampler, and count it as `count_chosen` does. It uses no item up."""
    slots = found[DRAWN]
    chances = info[PROBABILITY].cast(np.float64)
    if table.sampler.is_ordered:  # it gives the same item in every row, and no candidate can stand in for that
        for row in range(len(slots)):
            slots[row] = first_in_order(table, table.sampler)
            chances[row] = 1.0
        held = held.part(0, 0)
    else:
        _draw_independently(table, slots, chances)
        for row in range(len(chances)):
            chances[row] = 1.0 / table.size
    return count_chosen(table, table.sampler, held, version, info, found)


@kernel
def draw_ahead(table: TableState, keys: Array[int], scratch: Array[Int32]) -> bool:
    """Guess the next batch without counting it. Returns False where no good guess can be made."""
    table.notes_versions = True
    sampler = table.sampler
    if table.size and table.max_times == 0 and not sampler.is_ordered:
        _draw_independently(table, scratch, keys.cast(np.float64))
        for index in range(len(keys)):
            keys[index] = key_at(table, scratch[index])
        return True
    if table.max_times == 1 and sampler.is_ordered and not sampler.is_heap and table.size >= len(keys):
        item = table.items[RING]
        for index in range(len(keys)):
            if sampler.is_reversed:
                item = table.items[item.older]
            else:
                item = table.items[item.newer]
            keys[index] = item.key
        return True
    return False


@kernel
def look_up(
    table: TableState, keys: ReadOnly[int], all_steps: bool, info: Matrix[Array[int]], found: Matrix[Array[Int32]]
) -> int:
    """Describe the live items among `keys`, counting nothing. Returns their number; they come first in both results.

    With `all_steps`, those that wait or were deleted count too.
    """
    sampler = table.sampler
    mass = mass_of(sampler)
    live = 0
    find_all(table, keys, found[SLOT])  # `list_item` overwrites only those already used
    for row in range(len(keys)):
        slot = found[SLOT][row]
        stage = item_at(table, slot).stage
        if slot == NO_SLOT or (stage != DRAWABLE and stage != LEASED and not all_steps):
            continue
        probability = probability_of(table, sampler, slot, mass) if stage == DRAWABLE else 0.0
        report(table, slot, info, live, table.size, probability)
        list_item(table, slot, found, live, row)
        live += 1
    return live


@inlined
def least_weight(table: TableState) -> float:
    """The sampler's smallest positive weight, or 0 if there is none."""
    if mass_of(table.sampler) > 0.0:
        return weight_of(table.sampler.tree, lowest_positive_priority(table))
    return 0.0


@kernel
def measure(table: TableState, with_least: bool) -> tuple[float, float]:
    """The sampler's total weight and, if asked for, its `least_weight`."""
    return mass_of(table.sampler), least_weight(table) if with_least else 0.0


@inlined
def weigh_drawn(
    table: TableState, info: Matrix[Array[int]], beta: float, group: int, by_table: bool, weights: Array[Float32]
) -> None:
    """The importance weights of rows, normalised within each `group`, or `by_table` for the table's own sampler."""
    mass = mass_of(table.sampler)
    floor = table.size * least_weight(table) / mass if by_table and mass else 0.0
    importance(info[SIZE], info[PROBABILITY].cast(np.float64), beta, group, floor, weights)
