"""Changing a table: insert, update, delete, and rebuilding its indexes."""

import numpy as np

from replay_core.kernels.extremes import extreme, note_priority
from replay_core.kernels.items import refs_start
from replay_core.kernels.jit import FLOAT, INT, kernel, reads, writes
from replay_core.kernels.memory import data_of, i32_at, i64_at, load32, prefetch, store32
from replay_core.kernels.records import LEASED, PRIORITIZED, item_at, selector_at, table_at
from replay_core.kernels.rows import add_row, row_at, store_at
from replay_core.kernels.selectors import change, weigh
from replay_core.kernels.slots import (
    bury,
    charge,
    discharge,
    evict_excess,
    find,
    find_all,
    hash_key,
    link,
    take_slot,
    unlink,
)
from replay_core.kernels.sumtree import leaf_address


@kernel(INT, INT, INT, INT, reads(np.int32), reads(np.int32), reads(np.int32), reads(np.float64), FLOAT, INT)
def insert(
    table_address: int,
    rows: int,
    first_head: int,
    count: int,
    layouts: np.ndarray,
    layout_ids: np.ndarray,
    row_ids: np.ndarray,
    priorities: np.ndarray,
    default: float,
    first_key: int,
) -> int:
    """Insert a parcel's first `count` items, evicting after each. Returns how many went in; `~that` if memory ran out.

    `layout_ids` and `row_ids` translate the parcel's numbers into the store's. A table that `keeps_all` stops at the
    first item that would pass `max_bytes`.
    """
    table = table_at(table_address, 0)
    store, sampler, remover = store_at(table.store, 0), selector_at(table.sampler, 0), selector_at(table.remover, 0)
    table.version += 1
    priority, sampler_weight, remover_weight = -1.0, 0.0, 0.0
    for index in range(count):
        layout, source = np.int64(layout_ids[layouts[index] if len(layouts) else 0]), row_at(rows, first_head + index)
        head_id = add_row(store, source.address, np.int64(source.length))
        if head_id == 0:
            return ~index
        head = row_at(store.rows, head_id)
        for offset in range(refs_start(i64_at(table.plans)[layout]), head.length, 4):
            store32(head.address + offset, row_ids[load32(source.address + offset)])
        charge(table, head_id, layout)
        if table.keeps_all and table.nbytes > table.max_bytes:
            deleted = table.num_deleted_episodes
            discharge(table, head_id, layout)
            table.num_deleted_episodes = deleted  # the item never came in
            return index
        given = priorities[index] if len(priorities) else default
        if given != priority:
            priority, sampler_weight, remover_weight = given, weigh(sampler, given), weigh(remover, given)
        slot = take_slot(table)
        item = item_at(table.items, slot)
        item.key, item.priority, item.version = first_key + index, priority, table.version
        item.times, item.head, item.layout = 0, head_id, layout
        link(table, slot, sampler_weight, remover_weight)
        table.num_inserted += 1
        evict_excess(table)
    return count


@kernel(INT, reads(np.int64), reads(np.float64), writes(np.int32))
def update(table_address: int, keys: np.ndarray, priorities: np.ndarray, scratch: np.ndarray) -> int:
    """Set priorities in order, and return how many entries named a live item. `scratch` has 256 entries."""
    table = table_at(table_address, 0)
    sampler, remover, live = selector_at(table.sampler, 0), selector_at(table.remover, 0), 0
    table.version += 1
    slots = i32_at(data_of(scratch))
    for start in range(0, len(keys), 256):
        count = min(256, len(keys) - start)
        find_all(table, data_of(keys) + 8 * start, data_of(scratch), count)
        for index in range(count):
            prefetch(i64_at(table.bounds)[0] + 16 * (slots[index] >> 4))
            if sampler.kind == PRIORITIZED:
                prefetch(leaf_address(sampler, slots[index]))
        for index in range(count):
            slot, priority = np.int64(slots[index]), priorities[start + index]
            if slot:
                live += 1
                item = item_at(table.items, slot)
                if item.priority != priority:
                    item.priority, item.version = priority, table.version
                    note_priority(table, slot, priority)
                    if item.older != LEASED:
                        change(table, sampler, slot, priority)
                        change(table, remover, slot, priority)
    return live


@kernel(INT, reads(np.int64))
def delete(table_address: int, keys: np.ndarray) -> int:
    table, deleted = table_at(table_address, 0), 0
    for index in range(len(keys)):
        slot = np.int64(find(table, keys[index]))
        if slot:
            unlink(table, slot)
            bury(table)
            deleted += 1
    return deleted


@kernel(INT)
def delete_all(table_address: int) -> None:
    table = table_at(table_address, 0)
    while table.size:
        unlink(table, np.int64(item_at(table.items, 0).newer))
        bury(table)
    for slot in range(1, table.high if table.leased else 0):
        if item_at(table.items, slot).key:
            unlink(table, slot)
            bury(table)
    table.high, table.free_slot = 1, 0


@kernel(INT)
def evict(table_address: int) -> None:
    evict_excess(table_at(table_address, 0))


@kernel(INT)
def largest_priority(table_address: int) -> float:
    table = table_at(table_address, 0)
    return extreme(table, np.int64(0)) if table.size + table.leased else 1.0


@kernel(INT, writes(np.int32))
def list_slots(table_address: int, out: np.ndarray) -> None:
    """The first `len(out)` slots, oldest first."""
    table, slot = table_at(table_address, 0), 0
    for index in range(len(out)):
        slot = out[index] = item_at(table.items, slot).newer


@kernel(INT, reads(np.int32), INT)
def relink(table_address: int, slots: np.ndarray, indexes_number: int) -> None:
    """Fill empty indexes with the leased items and those in `slots`, oldest first. It does so once for each number."""
    table = table_at(table_address, 0)
    if table.indexes_number == indexes_number:
        return
    table.indexes_number = indexes_number
    for slot in range(1, table.high if table.leased else 0):
        item = item_at(table.items, slot)
        if item.key and item.older == LEASED:
            hash_key(table, slot)
    sampler, remover, ring = selector_at(table.sampler, 0), selector_at(table.remover, 0), item_at(table.items, 0)
    table.size = table.draws_used = ring.older = ring.newer = 0
    for index in range(len(slots)):
        priority = item_at(table.items, slots[index]).priority
        link(table, np.int64(slots[index]), weigh(sampler, priority), weigh(remover, priority))
