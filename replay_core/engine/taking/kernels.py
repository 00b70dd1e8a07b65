"""Draws that use items up, and the two ways back: the end of a lease, and a batch that was never handed over.

Each kernel here that ends a draw acts once, even if a report is repeated.
"""

from replay_core.engine.index.keys import find, hash_key, key_at
from replay_core.engine.index.sampling import changed_since, count_sample, list_item, report
from replay_core.engine.index.selectors import select, weigh
from replay_core.engine.index.slots import charge, evict_excess, hide, link_after, remove_item, show, take_slot
from replay_core.engine.index.state import (
    LEASED,
    NO_SLOT,
    RETIRED,
    RING,
    TableState,
    item_at,
    note_change,
    outdate_subsets,
)
from replay_core.jit import Array, Int32, Matrix, ReadOnly, Record, helper, inlined, kernel
from replay_core.protocol.sample_info import TIMES
from replay_core.storage.items.plans import refs_of
from replay_core.storage.pool.blobs import NO_BLOB, release, release_all, retain, retain_all

NACKED, EXPIRED, NOT_HANDED_OVER = range(3)  # why a lease ends without an acknowledgement
ANY_LEASE = 0


class TakenItem(Record):
    """One row of a draw."""

    key: int
    priority: float
    head: Int32  # NO_BLOB unless the draw used the item up; this record then holds a use of each of its blobs
    layout: Int32


@helper
def take_row(
    table: TableState,
    slot: int,
    lease: int,
    info: Matrix[Array[int]],
    row: int,
    size: int,
    probability: float,
    taken: TakenItem,
) -> None:
    """Report a chosen item, and lease it, count it, or use it up."""
    report(table, slot, info, row, size, probability)
    info[TIMES][row] += 1
    taken.key = key_at(table, slot)
    if lease:
        hide(table, slot, LEASED)
        table.leases[slot] = lease
        table.leased += 1
        return
    item = item_at(table, slot)
    count_sample(table, item)
    if item.times < table.max_times:
        return
    if not table.holds_steps:  # a step stays, so nothing need be held for it
        linked = table.items[slot]
        taken.priority = linked.priority
        taken.head = linked.head
        taken.layout = linked.layout
        retain_all(table.store, refs_of(table.plans[linked.layout], table.store.blobs[linked.head]))
        retain(table.store, linked.head)
    remove_item(table, slot)


@kernel
def take(
    table: TableState,
    held: ReadOnly[int],
    version: int,
    lease: int,
    info: Matrix[Array[int]],
    found: Matrix[Array[Int32]],
    records: Array[TakenItem],
) -> int:
    """Draw a batch from a table with `max_times_sampled`. It fills in a record for each row.

    A row need not be read if the caller has `held` its very item since `version`, and that is unchanged.
    With a `lease` number the items are hidden instead, and counted as sampled only when they are acknowledged.
    """
    reported_size = table.size
    missing = 0
    table.num_sampled += info.width
    for row in range(info.width):
        slot, probability = select(table, table.sampler)
        if not table.sampler.is_ordered:  # the size that the probability belongs to
            reported_size = table.size
        if row >= len(held) or held[row] != key_at(table, slot) or changed_since(table, slot, version):
            list_item(table, slot, found, missing, row)
            missing += 1
        take_row(table, slot, lease, info, row, reported_size, probability, records[row])
    return missing


@kernel
def forget_taken(table: TableState, records: Array[TakenItem]) -> None:
    """Make a draw final."""
    for taken in records:
        if taken.head:
            release_all(table.store, refs_of(table.plans[taken.layout], table.store.blobs[taken.head]))
            release(table.store, taken.head)
        taken.key = 0
        taken.head = NO_BLOB


@inlined
def _slot_before(table: TableState, key: int, start: int) -> int:
    """The newest visible item that is older than `key`, or RING. `start` is such an item, if one is known."""
    items = table.items
    newest = items[RING].older
    oldest = items[RING].newer
    if start == NO_SLOT and items[newest].key - key < key - items[oldest].key:
        slot = newest
        while slot != RING and items[slot].key > key:
            slot = items[slot].older
        return slot
    slot = start
    while True:
        newer = items[slot].newer
        if newer == RING or items[newer].key > key:
            return slot
        slot = newer


@helper
def _show_in_place(table: TableState, slot: int, start: int) -> None:
    if not table.holds_steps:
        link_after(table, slot, _slot_before(table, table.items[slot].key, start))
    priority = item_at(table, slot).priority
    show(table, slot, weigh(table.sampler, priority), weigh(table.remover, priority))


@inlined
def _revive(table: TableState, taken: TakenItem) -> int:
    """Give a used-up item a slot again, as it was after the draw, but not yet visible."""
    slot = take_slot(table)
    item = table.items[slot]
    item.key = taken.key
    item.priority = taken.priority
    item.head = taken.head
    item.layout = taken.layout
    item.times = table.max_times
    note_change(table, slot)
    outdate_subsets(table)  # its place among the others is gone
    hash_key(table, slot)
    episodes = table.num_episodes
    retain(table.store, taken.head)
    charge(table, taken.head, taken.layout)
    table.num_deleted_episodes -= table.num_episodes - episodes
    table.num_removed -= 1
    return slot


@inlined
def _find_again(table: TableState, key: int) -> int:
    """The slot of an item that kept it through a draw. A step that was used up becomes drawable again."""
    slot = find(table, key)
    item = item_at(table, slot)
    if slot == NO_SLOT or item.stage != RETIRED:
        return slot
    if item.times < table.max_times:  # it was deleted
        return NO_SLOT
    table.retired -= 1
    table.num_removed -= 1
    note_change(table, slot)
    _show_in_place(table, slot, NO_SLOT)
    return slot


@kernel
def take_back(table: TableState, records: Array[TakenItem], order: ReadOnly[int]) -> None:
    """Undo `take` without a lease. `order` sorts the records by key, and puts the one that used an item up first.

    The table must have a free slot for each. A queue that has been filled meanwhile passes its size for a while.
    """
    previous = NO_SLOT
    for index in order:
        taken = records[index]
        if taken.key == 0:
            continue
        table.num_sampled -= 1
        if taken.head:
            slot = _revive(table, taken)
            _show_in_place(table, slot, previous)
            previous = slot
        else:
            slot = _find_again(table, taken.key)
        if slot:
            item = item_at(table, slot)
            item.times -= 1
            table.draws_used -= 1
            if item.times == 0:
                table.num_unique_sampled -= 1
    forget_taken(table, records)
    evict_excess(table)


@inlined
def _find_leased(table: TableState, key: int, lease: int) -> int:
    slot = find(table, key)
    if slot and item_at(table, slot).stage == LEASED and (lease == ANY_LEASE or table.leases[slot] == lease):
        return slot
    return NO_SLOT


@kernel
def acknowledge(table: TableState, keys: ReadOnly[int]) -> int:
    """Remove the leased items among `keys`, and return their number."""
    count = 0
    for key in keys:
        slot = _find_leased(table, key, ANY_LEASE)
        if slot:
            table.num_unique_sampled += 1
            remove_item(table, slot)
            count += 1
    return count


@kernel
def end_lease(table: TableState, keys: ReadOnly[int], lease: int, cause: int) -> int:
    """Put the items of that lease among the ascending `keys` back in their places, and return their number."""
    previous = NO_SLOT
    count = 0
    for key in keys:
        slot = _find_leased(table, key, lease)
        if slot:
            table.leased -= 1
            _show_in_place(table, slot, previous)
            previous = slot
            count += 1
    if cause == NOT_HANDED_OVER:
        table.num_sampled -= count
    else:
        table.num_returned += count
    if cause == EXPIRED:
        table.num_expired += count
    return count


@kernel
def find_leases(table: TableState, keys: ReadOnly[int], leases: Array[int]) -> None:
    """Give the number of the lease that each item is under. The entries of other keys stay as they are."""
    for index in range(len(keys)):
        slot = _find_leased(table, keys[index], ANY_LEASE)
        if slot:
            leases[index] = table.leases[slot]


@kernel
def move_to_lease(table: TableState, keys: ReadOnly[int], lease: int) -> None:
    for key in keys:
        slot = _find_leased(table, key, ANY_LEASE)
        if slot:
            table.leases[slot] = lease


@kernel
def holds_any(table: TableState, records: ReadOnly[TakenItem], lease: int) -> bool:
    for taken in records:
        if _find_leased(table, taken.key, lease):
            return True
    return False
