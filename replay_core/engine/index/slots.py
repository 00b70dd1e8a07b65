"""An item's place in a table: its slot, its stage, its turn in insertion order, and the blobs that it uses."""

from replay_core.engine.index import selectors
from replay_core.engine.index.extremes import note_priority
from replay_core.engine.index.keys import hash_key, unhash_key
from replay_core.engine.index.state import (
    ARRIVED,
    DRAWABLE,
    FREE,
    LEASED,
    RETIRED,
    RING,
    STAGED,
    WAITING,
    TableState,
    item_at,
    log_change,
    outdate_subsets,
)
from replay_core.jit import Array, Int32, ReadOnly, helper, inlined, kernel
from replay_core.storage.items.plans import episode_blob, refs_of
from replay_core.storage.pool.blobs import NO_BLOB, release, retain


@inlined
def take_slot(table: TableState) -> int:
    """For a linked item: a free slot, or else the lowest that has never been used."""
    slot = table.free_slot
    if slot:
        table.free_slot = table.items[slot].chain
        return slot
    table.high += 1
    return table.high - 1


@inlined
def show(table: TableState, slot: int, sampler_weight: float, remover_weight: float) -> None:
    """Let the selectors choose the item. A linked item also needs `link_after`."""
    item = item_at(table, slot)
    item.stage = DRAWABLE
    table.size += 1
    table.draws_used += item.times
    note_priority(table, slot, item.priority)
    selectors.add(table, table.sampler, slot, sampler_weight)
    if not table.holds_steps:
        selectors.add(table, table.remover, slot, remover_weight)
    log_change(table, STAGED, slot, 0)


@inlined
def link_after(table: TableState, slot: int, older: int) -> None:
    items = table.items
    item = items[slot]
    item.older = older
    item.newer = items[older].newer
    items[item.newer].older = slot
    items[older].newer = slot


@inlined
def hide(table: TableState, slot: int, stage: int) -> None:
    """Undo `show` and `link_after`."""
    item = item_at(table, slot)
    item.stage = stage
    table.size -= 1
    table.draws_used -= item.times
    selectors.remove(table, table.sampler, slot)
    if not table.holds_steps:
        linked = table.items[slot]
        table.items[linked.older].newer = linked.newer
        table.items[linked.newer].older = linked.older
        selectors.remove(table, table.remover, slot)
    log_change(table, STAGED, slot, 0)


@inlined
def link(table: TableState, slot: int, sampler_weight: float, remover_weight: float) -> None:
    """Make the filled slot the table's newest linked item."""
    hash_key(table, slot)
    log_change(table, ARRIVED, slot, 0)
    link_after(table, slot, table.items[RING].older)
    show(table, slot, sampler_weight, remover_weight)


@inlined
def charge_refs(table: TableState, refs: ReadOnly[Int32]) -> None:
    """Count shared blobs toward the table's bytes. The table holds one use of each that it refers to."""
    for blob_id in refs:
        if blob_id == NO_BLOB:
            continue
        table.uses[blob_id] += 1
        if table.uses[blob_id] == 1:
            retain(table.store, blob_id)
            table.nbytes += table.store.blobs[blob_id].length


@helper
def discharge_refs(table: TableState, refs: ReadOnly[Int32]) -> None:
    for blob_id in refs:
        if blob_id == NO_BLOB:
            continue
        table.uses[blob_id] -= 1
        if table.uses[blob_id] == 0:
            table.nbytes -= table.store.blobs[blob_id].length
            release(table.store, blob_id)


@inlined
def charge(table: TableState, head_id: int, layout: int) -> None:
    """Count a linked item's blobs toward the table's bytes."""
    plan = table.plans[layout]
    head = table.store.blobs[head_id]
    table.nbytes += head.length
    episode = episode_blob(plan, head)
    if episode and table.uses[episode] == 0:
        table.num_episodes += 1
    charge_refs(table, refs_of(plan, head))


@helper
def discharge(table: TableState, head_id: int, layout: int) -> None:
    """Undo `charge`, and release the head."""
    plan = table.plans[layout]
    head = table.store.blobs[head_id]
    table.nbytes -= head.length
    if len(plan.tracks):
        discharge_refs(table, refs_of(plan, head))
    episode = episode_blob(plan, head)
    if episode and table.uses[episode] == 0:
        table.num_episodes -= 1
        table.num_deleted_episodes += 1
    release(table.store, head_id)


@inlined
def withdraw(table: TableState, slot: int, stage: int) -> None:
    """Count a live item as removed, wherever it stood."""
    item = item_at(table, slot)
    if item.stage == DRAWABLE:
        hide(table, slot, stage)
    elif item.stage == LEASED:
        table.leased -= 1
    elif item.stage == WAITING:
        table.waiting -= 1
    item.stage = stage
    table.num_removed += 1


@helper
def remove_item(table: TableState, slot: int) -> None:
    """Take the item out of the table. A step keeps its slot, its key and its row until it is evicted."""
    if table.holds_steps:
        withdraw(table, slot, RETIRED)
        table.retired += 1
        return
    item = table.items[slot]
    withdraw(table, slot, FREE)
    discharge(table, item.head, item.layout)
    unhash_key(table, slot)
    item.key = 0
    item.chain = table.free_slot
    table.free_slot = slot


@inlined
def evict_excess(table: TableState) -> None:
    """Let the remover choose items until the table is within its bounds. It cannot choose leased ones."""
    if table.keeps_all or table.holds_steps:
        return
    while table.size and (table.size + table.leased > table.max_size or table.nbytes > table.max_bytes):
        slot, _ = selectors.select(table, table.remover)
        remove_item(table, slot)


@kernel
def list_slots(table: TableState, out: Array[Int32]) -> None:
    """The first `len(out)` slots, oldest first."""
    slot = RING
    for index in range(len(out)):
        slot = table.items[slot].newer
        out[index] = slot


@kernel
def reindex(table: TableState, linked: ReadOnly[Int32]) -> None:
    """Fill empty indexes with the items. `linked` lists the drawable linked ones, oldest first."""
    table.size = 0
    table.draws_used = 0
    outdate_subsets(table)
    weighed_priority = -1.0
    weight = 0.0
    for slot in range(1, table.high):
        item = item_at(table, slot)
        if item.stage == LEASED:
            note_priority(table, slot, item.priority)
            if not table.holds_steps:
                hash_key(table, slot)
        elif item.stage == DRAWABLE and table.holds_steps:
            if item.priority != weighed_priority:
                weighed_priority = item.priority
                weight = selectors.weigh(table.sampler, item.priority)
            show(table, slot, weight, 0.0)
    if table.holds_steps:
        return
    table.items[RING].older = RING
    table.items[RING].newer = RING
    for slot in linked:
        priority = table.items[slot].priority
        link(table, slot, selectors.weigh(table.sampler, priority), selectors.weigh(table.remover, priority))
