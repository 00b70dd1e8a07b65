"""The changes that tables of items and of steps have in common: setting priorities, and deleting."""

from replay_core.engine.index.extremes import highest_priority, note_priority, prefetch_bounds
from replay_core.engine.index.keys import find, find_all
from replay_core.engine.index.selectors import change
from replay_core.engine.index.slots import remove_item
from replay_core.engine.index.state import (
    DRAWABLE,
    NO_SLOT,
    PRIORITIZED,
    RETIRED,
    WAITING,
    TableState,
    item_at,
    log_change,
    note_change,
)
from replay_core.jit import Array, Int32, ReadOnly, inlined, kernel
from replay_core.limits import MIN_KEY

REFUSED = -1
NO_ROOM = -1


@kernel
def largest_priority(table: TableState) -> float:
    """The priority that an insert gets by default."""
    if table.size + table.leased == 0:
        return 1.0
    return highest_priority(table)


@inlined
def _set_priority(table: TableState, slot: int, priority: float) -> None:
    item = item_at(table, slot)
    if item.priority == priority:
        return
    item.priority = priority
    note_change(table, slot)
    if item.stage != WAITING:
        note_priority(table, slot, priority)
    if item.stage == DRAWABLE:
        change(table, table.sampler, slot, priority)
        change(table, table.remover, slot, priority)
        log_change(table, PRIORITIZED, slot, 0)


@kernel
def update(
    table: TableState, keys: ReadOnly[int], priorities: ReadOnly[float], limit: float, scratch: Array[Int32]
) -> int:
    """Set priorities in order, and return how many entries named a live item. It looks up `len(scratch)` at a time.

    It returns REFUSED, with no change, unless all keys are valid and all priorities below `limit`. Key 0 is skipped,
    whatever its priority.
    """
    faults = int(len(keys) != len(priorities))
    for index in range(min(len(keys), len(priorities))):
        is_faulty = int(keys[index] < MIN_KEY) | int(priorities[index] < 0.0) | int(not priorities[index] < limit)
        faults += is_faulty & int(keys[index] != 0)
    if faults:
        return REFUSED
    table.version += 1
    live = 0
    for start in range(0, len(keys), len(scratch)):
        count = min(len(scratch), len(keys) - start)
        slots = scratch.part(0, count)
        find_all(table, keys.part(start, count), slots)
        for slot in slots:
            prefetch_bounds(table, slot)
            if table.sampler.is_weighted:
                table.sampler.tree.nodes.prefetch(slot)
        for index in range(count):
            if slots[index] != NO_SLOT and item_at(table, slots[index]).stage != RETIRED:
                _set_priority(table, slots[index], priorities[start + index])
                live += 1
    return live


@kernel
def delete(table: TableState, keys: ReadOnly[int]) -> int:
    deleted = 0
    for key in keys:
        slot = find(table, key)
        if slot and item_at(table, slot).stage != RETIRED:
            remove_item(table, slot)
            deleted += 1
    return deleted
