"""An item's place in a table: its slot, its key's bucket, its turn in insertion order, and the rows that it uses."""

from typing import Any

import numpy as np

from replay_core.kernels.extremes import note_priority
from replay_core.kernels.items import episode_row, refs_start
from replay_core.kernels.jit import helper, inlined
from replay_core.kernels.memory import i32_at, i64_at, load32, prefetch
from replay_core.kernels.records import ITEM_BYTES, LEASED, item_at, selector_at
from replay_core.kernels.rows import release, retain, row_at, store_at
from replay_core.kernels.selectors import add, remove, select


@inlined
def _bucket(table: Any, key: int) -> int:
    """Consecutive keys get consecutive buckets; the upper bits shift each lap, so that strides don't collide."""
    return table.buckets + 4 * ((key + (key >> table.bucket_bits) * 0x9E3779B1) & ((1 << table.bucket_bits) - 1))


@inlined
def _follow(table: Any, slot: Any, key: int) -> int:
    while slot and item_at(table.items, slot).key != key:
        slot = item_at(table.items, slot).chain
    return slot


@inlined
def find(table: Any, key: int) -> int:
    """The key's slot, or 0."""
    return _follow(table, i32_at(_bucket(table, key))[0], key)


@inlined
def prefetch_item(table: Any, slot: int) -> None:
    prefetch(table.items + ITEM_BYTES * slot)
    prefetch(table.items + ITEM_BYTES * slot + 35)


@helper
def find_all(table: Any, keys_address: int, slots_address: int, count: int) -> None:
    keys, slots = i64_at(keys_address), i32_at(slots_address)
    for index in range(count):
        slots[index] = i32_at(_bucket(table, keys[index]))[0]
        prefetch_item(table, slots[index])
    for index in range(count):
        slots[index] = _follow(table, slots[index], keys[index])


@inlined
def hash_key(table: Any, slot: int) -> None:
    """Let the filled slot be found by its key."""
    item = item_at(table.items, slot)
    bucket = i32_at(_bucket(table, item.key))
    item.chain = bucket[0]
    bucket[0] = slot
    note_priority(table, slot, item.priority)


@inlined
def show(table: Any, slot: int, older: int, sampler_weight: float, remover_weight: float) -> None:
    """Let the selectors choose the item, which comes right after the slot `older` in insertion order."""
    item = item_at(table.items, slot)
    item.older = older
    item.newer = item_at(table.items, older).newer
    item_at(table.items, item.newer).older = slot
    item_at(table.items, older).newer = slot
    table.size += 1
    table.draws_used += item.times
    add(table, selector_at(table.sampler, 0), slot, sampler_weight)
    add(table, selector_at(table.remover, 0), slot, remover_weight)


@inlined
def hide(table: Any, slot: int) -> None:
    """Undo `show`."""
    item = item_at(table.items, slot)
    item_at(table.items, item.older).newer = item.newer
    item_at(table.items, item.newer).older = item.older
    table.size -= 1
    table.draws_used -= item.times
    remove(table, selector_at(table.sampler, 0), slot)
    remove(table, selector_at(table.remover, 0), slot)


@inlined
def link(table: Any, slot: int, sampler_weight: float, remover_weight: float) -> None:
    """Make the filled slot the table's newest item."""
    hash_key(table, slot)
    show(table, slot, item_at(table.items, 0).older, sampler_weight, remover_weight)


@helper
def unlink(table: Any, slot: int) -> None:
    """Take the item out of the table. `bury` then frees it."""
    item = item_at(table.items, slot)
    bucket = i32_at(_bucket(table, item.key))
    if bucket[0] == slot:
        bucket[0] = item.chain
    else:
        before = item_at(table.items, bucket[0])
        while before.chain != slot:
            before = item_at(table.items, before.chain)
        before.chain = item.chain
    if item.older == LEASED:
        table.leased -= 1
    else:
        hide(table, slot)
    table.num_removed += 1
    item.key, item.chain = 0, table.dying
    table.dying = slot


@inlined
def charge(table: Any, head_id: int, layout: int) -> None:
    """Count an item's rows toward the table's bytes. The table holds one use of each shared row that it refers to."""
    store, uses = store_at(table.store, 0), i32_at(table.uses)
    head = row_at(store.rows, head_id)
    table.nbytes += head.length
    episode = episode_row(i64_at(table.plans)[layout], head.address)
    if episode and uses[episode] == 0:
        table.num_episodes += 1
    for offset in range(refs_start(i64_at(table.plans)[layout]), head.length, 4):
        row_id = load32(head.address + offset)
        if row_id:
            uses[row_id] += 1
            if uses[row_id] == 1:
                retain(store, row_id)
                table.nbytes += row_at(store.rows, row_id).length


@helper
def discharge(table: Any, head_id: int, layout: int) -> None:
    """Undo `charge`, and release the head."""
    store, uses = store_at(table.store, 0), i32_at(table.uses)
    head = row_at(store.rows, head_id)
    table.nbytes -= head.length
    for offset in range(refs_start(i64_at(table.plans)[layout]), head.length, 4):
        row_id = load32(head.address + offset)
        if row_id:
            uses[row_id] -= 1
            if uses[row_id] == 0:
                table.nbytes -= row_at(store.rows, row_id).length
                release(store, row_id)
    episode = episode_row(i64_at(table.plans)[layout], head.address)
    if episode and uses[episode] == 0:
        table.num_episodes -= 1
        table.num_deleted_episodes += 1
    release(store, head_id)


@helper
def bury(table: Any) -> None:
    """Free the slots and rows of the unlinked items."""
    while table.dying:
        slot = table.dying
        item = item_at(table.items, slot)
        discharge(table, np.int64(item.head), np.int64(item.layout))
        table.dying, item.chain = item.chain, table.free_slot
        table.free_slot = slot


@inlined
def evict_excess(table: Any) -> None:
    """Let the remover choose items until the table is within its bounds. It cannot choose leased ones."""
    if table.keeps_all:
        return
    while table.size and (table.size + table.leased > table.max_size or table.nbytes > table.max_bytes):
        unlink(table, select(table, selector_at(table.remover, 0))[0])
        bury(table)


@inlined
def take_slot(table: Any) -> int:
    slot = table.free_slot
    if slot:
        table.free_slot = item_at(table.items, slot).chain
        return slot
    table.high += 1
    return table.high - 1
