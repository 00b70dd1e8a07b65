"""Reading a table: draws, claims of rows that were read ahead, look-ups and importance weights.

Results come in two matrices with a column for each row of the batch. `info` is int64, with the lines KEY to PRIORITY,
the last two being float64 bits. `found` is int32, with the lines HEAD to SLOT, and lists the items to be read.
"""

from typing import Any

import numpy as np

from replay_core.kernels.extremes import extreme
from replay_core.kernels.jit import BOOL, FLOAT, INT, helper, inlined, kernel, reads, writes
from replay_core.kernels.memory import data_of, f64_at, i32_at
from replay_core.kernels.records import (
    FIFO,
    LEASED,
    LIFO,
    PRIORITIZED,
    UNIFORM,
    item_at,
    random_unit,
    selector_at,
    table_at,
)
from replay_core.kernels.selectors import select, select_uniform
from replay_core.kernels.slots import find, find_all, prefetch_item
from replay_core.kernels.sumtree import descend, leaf_address, total, weight_of

KEY, TIMES, SIZE, PROBABILITY, PRIORITY = range(5)
HEAD, LAYOUT, PLACE, SLOT = range(4)


@inlined
def _line(matrix: Any, line: int) -> int:
    return data_of(matrix) + line * matrix.strides[0]


@inlined
def _mass(table: Any) -> float:
    sampler = selector_at(table.sampler, 0)
    return total(sampler) if sampler.kind == PRIORITIZED else 0.0


@helper
def _draw_independently(table: Any, slots_address: int, scratch_address: int, count: int) -> None:
    mass, slots = _mass(table), i32_at(slots_address)
    if mass > 0.0:
        for index in range(count):
            f64_at(scratch_address)[index] = random_unit(table) * mass
        descend(selector_at(table.sampler, 0), scratch_address, slots_address, count)
    else:
        for index in range(count):
            slots[index] = select_uniform(table)


@inlined
def _changed_since(table: Any, slot: int, version: int) -> bool:
    """Exact for the last 2**32 versions. An older item may pass for changed, which costs a read but biases nothing."""
    return (table.version - item_at(table.items, slot).version) & 0xFFFFFFFF < table.version - version


@inlined
def report(table: Any, slot: int, info: Any, row: int, size: int, probability: float) -> None:
    item = item_at(table.items, slot)
    info[KEY, row], info[TIMES, row], info[SIZE, row] = item.key, item.times, size
    f64_at(_line(info, PROBABILITY))[row] = probability
    f64_at(_line(info, PRIORITY))[row] = item.priority


@inlined
def count_sample(table: Any, slot: int) -> None:
    item = item_at(table.items, slot)
    table.num_unique_sampled += item.times == 0
    if item.times < 0x7FFFFFFF:
        item.times += 1
        table.draws_used += 1


@inlined
def list_item(table: Any, slot: int, found: Any, at: int, row: int) -> None:
    item = item_at(table.items, slot)
    found[HEAD, at], found[LAYOUT, at], found[PLACE, at] = item.head, item.layout, row


@inlined
def _probability(table: Any, slot: int, mass: float) -> float:
    return f64_at(leaf_address(selector_at(table.sampler, 0), slot))[0] / mass if mass > 0.0 else 1.0 / table.size


@kernel(INT, reads(np.int64), INT, writes(np.int64, 2), writes(np.int32, 2))
def draw(table_address: int, held: np.ndarray, version: int, info: np.ndarray, found: np.ndarray) -> int:
    """Draw and count a batch. Returns how many rows must be read; the others are the caller's `held` candidates.

    `held` was drawn at `version`. A row keeps its candidate only if the candidate and the fresh draw are both
    unchanged since: among unchanged items the old and the new distribution agree, so the swap alters nothing.
    A table with `max_times_sampled` is drawn from by `leases.take` instead.
    """
    table, count, missing = table_at(table_address, 0), info.shape[1], 0
    sampler, size = selector_at(table.sampler, 0), table.size
    table.num_sampled += count
    if sampler.kind > PRIORITIZED:
        for row in range(count):
            slot, probability = select(table, sampler)
            count_sample(table, slot)
            report(table, slot, info, row, size, probability)
            if row >= len(held) or held[row] != info[KEY, row]:
                list_item(table, slot, found, missing, row)
                missing += 1
        return missing
    slots, candidates, mass = i32_at(_line(found, SLOT)), i32_at(_line(found, PLACE)), _mass(table)
    _draw_independently(table, _line(found, SLOT), _line(info, PROBABILITY), count)
    usable = min(len(held), count)
    find_all(table, data_of(held), _line(found, PLACE), usable)
    for row in range(min(count, 16)):
        prefetch_item(table, slots[row])
    for row in range(count):
        if row + 16 < count:
            prefetch_item(table, slots[row + 16])
        slot, candidate = np.int64(slots[row]), np.int64(candidates[row] if row < usable else 0)
        if candidate and not _changed_since(table, candidate, version) and not _changed_since(table, slot, version):
            slot = candidate
        else:
            list_item(table, slot, found, missing, row)  # overwrites only candidates that were already used
            missing += 1
        count_sample(table, slot)
        report(table, slot, info, row, size, _probability(table, slot, mass))
    return missing


@kernel(INT, writes(np.int64), writes(np.int32))
def draw_ahead(table_address: int, keys: np.ndarray, scratch: np.ndarray) -> int:
    """Guess the next batch without counting it. Returns how many keys were filled in."""
    table, count = table_at(table_address, 0), len(keys)
    kind = selector_at(table.sampler, 0).kind
    if table.size and table.max_times == 0 and (kind == UNIFORM or kind == PRIORITIZED):  # noqa: SIM109
        _draw_independently(table, data_of(scratch), data_of(keys), count)
        for index in range(count):
            keys[index] = item_at(table.items, scratch[index]).key
        return count
    if table.max_times == 1 and (kind == FIFO or kind == LIFO) and table.size >= count:  # noqa: SIM109
        item = item_at(table.items, 0)
        for index in range(count):
            item = item_at(table.items, item.newer if kind == FIFO else item.older)
            keys[index] = item.key
        return count
    return 0


@kernel(INT, reads(np.int64), writes(np.int64, 2), writes(np.int32, 2))
def look_up(table_address: int, keys: np.ndarray, info: np.ndarray, found: np.ndarray) -> int:
    """Describe the live items among `keys`, counting nothing. Returns their number; they come first in both results."""
    table, live = table_at(table_address, 0), 0
    mass, sampler = _mass(table), selector_at(table.sampler, 0)
    ordered = table.size > 0 and sampler.kind > PRIORITIZED
    first = select(table, sampler)[0] if ordered else 0
    for row in range(len(keys)):
        slot = np.int64(find(table, keys[row]))
        if slot:
            probability = 1.0 * (slot == first) if ordered else _probability(table, slot, mass)
            if item_at(table.items, slot).older == LEASED:
                probability = 0.0
            report(table, slot, info, live, table.size, probability)
            list_item(table, slot, found, live, row)
            live += 1
    return live


@kernel(INT, BOOL)
def measure(table_address: int, with_least: bool) -> None:
    """Set `mass` to the sampler's total weight and, if asked, `least` to the smallest positive weight."""
    table = table_at(table_address, 0)
    table.mass, table.least = _mass(table), 0.0
    if with_least and table.mass > 0.0:
        table.least = weight_of(selector_at(table.sampler, 0), -extreme(table, np.int64(1)))


@kernel(reads(np.int64, 2), FLOAT, INT, reads(np.float64), writes(np.float32))
def importance(info: np.ndarray, beta: float, group: int, floors: np.ndarray, out: np.ndarray) -> None:
    """`(size * probability) ** -beta`, over the largest such value in each `group` rows.

    `floors`, unless empty, gives each row the smallest `size * probability` to normalise by instead.
    """
    probability = f64_at(_line(info, PROBABILITY))
    for start in range(0, len(out), group):
        least = np.inf
        for row in range(start, start + group):
            least = min(least, info[SIZE, row] * probability[row])
        for row in range(start, start + group):
            ratio = (floors[row] if len(floors) else least) / (info[SIZE, row] * probability[row])
            if not ratio < 1.0:
                out[row] = 1.0
            elif ratio > 1e-30:
                out[row] = np.float32(ratio) ** np.float32(beta)
            else:
                out[row] = ratio**beta
