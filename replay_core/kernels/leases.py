"""Draws that use items up, and the two ways back: the end of a lease, and a batch that was never handed over.

Each kernel here may be run twice with the same arguments, as it is after Ctrl-C, and then acts once.
"""

from typing import Any

import numpy as np

from replay_core.kernels.items import refs_start
from replay_core.kernels.jit import INT, helper, inlined, kernel, reads, writes
from replay_core.kernels.memory import i64_at, load32, record_at
from replay_core.kernels.records import LEASED, PRIORITIZED, item_at, selector_at, table_at
from replay_core.kernels.rows import release, retain, row_at, store_at
from replay_core.kernels.sampling import KEY, TIMES, count_sample, list_item, report
from replay_core.kernels.selectors import select, weigh
from replay_core.kernels.slots import bury, charge, evict_excess, find, hash_key, hide, show, take_slot, unlink

# One row of a draw. `head` is 0 unless the draw used the item up; the record then holds a use of each of its blobs.
TAKEN = np.dtype([("key", np.int64), ("priority", np.float64), ("head", np.int32), ("layout", np.int32)])
_taken_at = record_at(TAKEN)
NACKED, EXPIRED, NOT_HANDED_OVER = range(3)  # why a lease ends without an acknowledgement
ANY_LEASE = 0


@helper
def _keep_blobs(table: Any, head_id: int, layout: int) -> None:
    store = store_at(table.store, 0)
    head = row_at(store.rows, head_id)
    for offset in range(refs_start(i64_at(table.plans)[layout]), head.length, 4):
        retain(store, load32(head.address + offset))
    retain(store, head_id)


@helper
def _forget(table: Any, taken: Any) -> None:
    if taken.head:
        store = store_at(table.store, 0)
        head = row_at(store.rows, taken.head)
        for offset in range(refs_start(i64_at(table.plans)[taken.layout]), head.length, 4):
            release(store, load32(head.address + offset))
        release(store, taken.head)
    taken.key = 0
    taken.head = 0


@kernel(INT, reads(np.int64), INT, writes(np.int64, 2), writes(np.int32, 2), INT)
def take(table_address: int, held: np.ndarray, lease: int, info: np.ndarray, found: np.ndarray, records: int) -> int:
    """`sampling.draw` for a table with `max_times_sampled`. It fills in a TAKEN record for each row.

    With a `lease` number the items are hidden instead, and counted as sampled only when they are acknowledged.
    """
    table = table_at(table_address, 0)
    sampler = selector_at(table.sampler, 0)
    size_before = table.size
    missing = 0
    table.num_sampled += info.shape[1]
    for row in range(info.shape[1]):
        slot, probability = select(table, sampler)
        item = item_at(table.items, slot)
        report(table, slot, info, row, size_before if sampler.kind > PRIORITIZED else table.size, probability)
        info[TIMES, row] += 1
        if row >= len(held) or held[row] != info[KEY, row]:
            list_item(table, slot, found, missing, row)
            missing += 1
        taken = _taken_at(records, row)
        taken.key = item.key
        if lease:
            hide(table, slot)
            item.older = LEASED
            item.newer = lease
            table.leased += 1
            continue
        count_sample(table, slot)
        if item.times >= table.max_times:
            taken.priority = item.priority
            taken.head = item.head
            taken.layout = item.layout
            _keep_blobs(table, np.int64(item.head), np.int64(item.layout))
            unlink(table, slot)
            bury(table)
    return missing


@kernel(INT, INT, INT)
def forget_taken(table_address: int, records: int, count: int) -> None:
    """Make a draw final."""
    for row in range(count):
        _forget(table_at(table_address, 0), _taken_at(records, row))


@inlined
def _slot_before(table: Any, key: int, start: int) -> int:
    """The newest visible item that is older than `key`, or 0. `start` is such an item, if one is known."""
    ring = item_at(table.items, 0)
    slot = np.int64(start)
    if slot == 0 and item_at(table.items, ring.older).key - key < key - item_at(table.items, ring.newer).key:
        slot = np.int64(ring.older)
        while slot and item_at(table.items, slot).key > key:
            slot = np.int64(item_at(table.items, slot).older)
        return slot  # type: ignore[return-value]
    while True:
        newer = np.int64(item_at(table.items, slot).newer)
        if newer == 0 or item_at(table.items, newer).key > key:
            return slot  # type: ignore[return-value]
        slot = newer


@helper
def _show_in_place(table: Any, slot: int, start: int) -> None:
    item = item_at(table.items, slot)
    sampler_weight = weigh(selector_at(table.sampler, 0), item.priority)
    remover_weight = weigh(selector_at(table.remover, 0), item.priority)
    show(table, slot, _slot_before(table, item.key, start), sampler_weight, remover_weight)


@inlined
def _revive(table: Any, taken: Any) -> int:
    """Give a used-up item a slot again, as it was after the draw, but not yet visible."""
    slot = take_slot(table)
    item = item_at(table.items, slot)
    item.key = taken.key
    item.priority = taken.priority
    item.head = taken.head
    item.layout = taken.layout
    item.times = table.max_times
    item.version = table.version
    hash_key(table, slot)
    episodes = table.num_episodes
    retain(store_at(table.store, 0), taken.head)
    charge(table, taken.head, taken.layout)
    table.num_deleted_episodes -= table.num_episodes - episodes
    table.num_removed -= 1
    return slot


@kernel(INT, INT, reads(np.int64))
def take_back(table_address: int, records: int, order: np.ndarray) -> None:
    """Undo `take` without a lease. `order` sorts the records by key, and puts the one that used an item up first.

    The table must have a free slot for each. A queue that has been filled meanwhile passes its size for a while.
    """
    table = table_at(table_address, 0)
    previous = np.int64(0)
    for index in range(len(order)):
        taken = _taken_at(records, order[index])
        if taken.key == 0:
            continue
        table.num_sampled -= 1
        if taken.head:
            slot = np.int64(_revive(table, taken))
            _show_in_place(table, slot, previous)
            previous = slot
        else:
            slot = np.int64(find(table, taken.key))
        if slot:
            item = item_at(table.items, slot)
            item.times -= 1
            table.draws_used -= 1
            if item.times == 0:
                table.num_unique_sampled -= 1
        _forget(table, taken)
    evict_excess(table)


@inlined
def _find_leased(table: Any, key: int, lease: int) -> int:
    slot = np.int64(find(table, key))
    item = item_at(table.items, slot)
    if slot and item.older == LEASED and (lease == ANY_LEASE or item.newer == lease):
        return slot  # type: ignore[return-value]
    return 0


@kernel(INT, reads(np.int64))
def acknowledge(table_address: int, keys: np.ndarray) -> int:
    """Remove the leased items among `keys`, and return their number."""
    table = table_at(table_address, 0)
    count = 0
    for index in range(len(keys)):
        slot = _find_leased(table, keys[index], ANY_LEASE)
        if slot:
            table.num_unique_sampled += 1
            unlink(table, slot)
            bury(table)
            count += 1
    return count


@kernel(INT, reads(np.int64), INT, INT)
def end_lease(table_address: int, keys: np.ndarray, lease: int, cause: int) -> int:
    """Put the items of that lease among the ascending `keys` back in their places, and return their number."""
    table = table_at(table_address, 0)
    previous = np.int64(0)
    count = 0
    for index in range(len(keys)):
        slot = np.int64(_find_leased(table, keys[index], lease))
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


@kernel(INT, reads(np.int64), INT)
def holds_any(table_address: int, keys: np.ndarray, lease: int) -> bool:
    table = table_at(table_address, 0)
    for index in range(len(keys)):  # noqa: SIM110
        if _find_leased(table, keys[index], lease):
            return True
    return False
