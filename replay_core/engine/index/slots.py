"""An item's place in a table: its slot, its key's bucket, its turn in insertion order, and the blobs that it uses."""

import numpy as np

from replay_core.engine.index import selectors
from replay_core.engine.index.extremes import SLOTS_OPENED_AT_ONCE, note_priority, open_bounds
from replay_core.engine.index.state import LEASED, RETIRED, RING, WAITING, Item, TableState
from replay_core.engine.index.sum_tree import set_weight
from replay_core.jit import Array, Int32, ReadOnly, helper, inlined
from replay_core.storage.blobs import NO_BLOB, release, retain
from replay_core.storage.plans import episode_blob, refs_of

_LAST_BYTE_SAMPLED = Item.offset_of("older") - 1


@inlined
def _bucket(table: TableState, key: int) -> int:
    """Consecutive keys get consecutive buckets; the upper bits shift each lap, so that strides don't collide."""
    return (key + (key >> table.bucket_bits) * 0x9E3779B1) & (len(table.buckets) - 1)


@inlined
def _follow_chain(table: TableState, slot: int, key: int) -> int:
    while slot and table.items[slot].key != key:
        slot = table.items[slot].chain
    return slot


@inlined
def find(table: TableState, key: int) -> int:
    """The key's slot, or NO_SLOT."""
    return _follow_chain(table, table.buckets[_bucket(table, key)], key)


@inlined
def prefetch_item(table: TableState, slot: int) -> None:
    """The fields that a draw reads may span two cache lines."""
    item = table.items.part(slot, 1).cast(np.uint8)
    item.prefetch(0)
    item.prefetch(_LAST_BYTE_SAMPLED)


@helper
def find_all(table: TableState, keys: ReadOnly[int], slots: Array[Int32]) -> None:
    for index in range(len(keys)):
        slot = table.buckets[_bucket(table, keys[index])]
        slots[index] = slot
        prefetch_item(table, slot)
    for index in range(len(keys)):
        slots[index] = _follow_chain(table, slots[index], keys[index])


@inlined
def take_slot(table: TableState) -> int:
    slot = table.free_slot
    if slot:
        table.free_slot = table.items[slot].chain
        return slot
    if table.high % SLOTS_OPENED_AT_ONCE == 0:
        open_bounds(table, table.high)
    table.high += 1
    return table.high - 1


@inlined
def hash_key(table: TableState, slot: int) -> None:
    """Let the filled slot be found by its key."""
    item = table.items[slot]
    bucket = _bucket(table, item.key)
    item.chain = table.buckets[bucket]
    table.buckets[bucket] = slot
    note_priority(table, slot, item.priority)


@inlined
def _unhash_key(table: TableState, slot: int) -> None:
    item = table.items[slot]
    bucket = _bucket(table, item.key)
    if table.buckets[bucket] == slot:
        table.buckets[bucket] = item.chain
        return
    before = table.items[table.buckets[bucket]]
    while before.chain != slot:
        before = table.items[before.chain]
    before.chain = item.chain


@helper
def note_in_census(table: TableState, slot: int, weight: float) -> None:
    set_weight(table.census, slot, weight)
    if 2 * table.size > table.high:
        table.keeps_census = False
        table.uses_census = False


@inlined
def show(table: TableState, slot: int, older: int, sampler_weight: float, remover_weight: float) -> None:
    """Let the selectors choose the item, which comes right after the slot `older` in insertion order."""
    items = table.items
    item = items[slot]
    item.older = older
    item.newer = items[older].newer
    items[item.newer].older = slot
    items[older].newer = slot
    table.size += 1
    table.draws_used += item.times
    selectors.add(table, table.sampler, slot, sampler_weight)
    selectors.add(table, table.remover, slot, remover_weight)
    if table.keeps_census:
        note_in_census(table, slot, 1.0)


@inlined
def hide(table: TableState, slot: int) -> None:
    """Undo `show`."""
    items = table.items
    item = items[slot]
    items[item.older].newer = item.newer
    items[item.newer].older = item.older
    table.size -= 1
    table.draws_used -= item.times
    selectors.remove(table, table.sampler, slot)
    selectors.remove(table, table.remover, slot)
    if table.keeps_census:
        note_in_census(table, slot, 0.0)


@inlined
def link(table: TableState, slot: int, sampler_weight: float, remover_weight: float) -> None:
    """Make the filled slot the table's newest item."""
    hash_key(table, slot)
    show(table, slot, table.items[RING].older, sampler_weight, remover_weight)


@inlined
def charge(table: TableState, head_id: int, layout: int) -> None:
    """Count an item's blobs toward the table's bytes. The table holds one use of each shared blob that it refers to."""
    store = table.store
    uses = table.uses
    plan = table.plans[layout]
    head = store.blobs[head_id]
    table.nbytes += head.length
    episode = episode_blob(plan, head)
    if episode and uses[episode] == 0:
        table.num_episodes += 1
    for blob_id in refs_of(plan, head):
        if blob_id == NO_BLOB:
            continue
        uses[blob_id] += 1
        if uses[blob_id] == 1:
            retain(store, blob_id)
            table.nbytes += store.blobs[blob_id].length


@helper
def discharge(table: TableState, head_id: int, layout: int) -> None:
    """Undo `charge`, and release the head."""
    store = table.store
    uses = table.uses
    plan = table.plans[layout]
    head = store.blobs[head_id]
    table.nbytes -= head.length
    for blob_id in refs_of(plan, head):
        if blob_id == NO_BLOB:
            continue
        uses[blob_id] -= 1
        if uses[blob_id] == 0:
            table.nbytes -= store.blobs[blob_id].length
            release(store, blob_id)
    episode = episode_blob(plan, head)
    if episode and uses[episode] == 0:
        table.num_episodes -= 1
        table.num_deleted_episodes += 1
    release(store, head_id)


@inlined
def _withdraw(table: TableState, slot: int) -> None:
    """Count the item as removed, wherever it stood."""
    older = table.items[slot].older
    if older == LEASED:
        table.leased -= 1
    elif older == WAITING:
        table.waiting -= 1
    else:
        hide(table, slot)
    table.num_removed += 1


@helper
def retire(table: TableState, slot: int) -> None:
    """Remove a step's item. It keeps its slot and its key until the step is evicted."""
    _withdraw(table, slot)
    table.items[slot].older = RETIRED
    table.retired += 1


@inlined
def free_item(table: TableState, slot: int) -> None:
    _unhash_key(table, slot)
    item = table.items[slot]
    item.key = 0
    item.chain = table.free_slot
    table.free_slot = slot


@helper
def remove_item(table: TableState, slot: int) -> None:
    """Take the item out of the table, and free its slot and the blobs that nothing else uses."""
    if table.holds_steps:
        retire(table, slot)
        return
    item = table.items[slot]
    _withdraw(table, slot)
    discharge(table, item.head, item.layout)
    free_item(table, slot)


@inlined
def evict_excess(table: TableState) -> None:
    """Let the remover choose items until the table is within its bounds. It cannot choose leased ones."""
    if table.keeps_all or table.holds_steps:
        return
    while table.size and (table.size + table.leased > table.max_size or table.nbytes > table.max_bytes):
        slot, _ = selectors.select(table, table.remover)
        remove_item(table, slot)
