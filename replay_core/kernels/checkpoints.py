"""Saving and restoring: flat copies of slots, and rows by their ids. docs/checkpoints.md describes the format.

`homes` has a byte for each row id: the number of the segment that holds the row, or 0.
"""

import numpy as np

from replay_core.kernels.items import refs_start
from replay_core.kernels.jit import INT, kernel, reads, writes
from replay_core.kernels.memory import data_of, i64_at, load32, record_at
from replay_core.kernels.records import item_at, table_at
from replay_core.kernels.rows import add_row, release, retain, row_at, store_at
from replay_core.kernels.slots import charge

# A free slot has key 0, and its `head` is the next free slot. Keys grow with time, so they give the order.
SLOT = np.dtype([("key", "<i8"), ("priority", "<f8"), ("times", "<i4"), ("head", "<i4"), ("layout", "<i4")])
_slot_at = record_at(SLOT)


@kernel(INT, INT, INT)
def copy_slots(items: int, count: int, out: int) -> None:
    """Copy slots 1 to `count`."""
    for index in range(count):
        item, slot = item_at(items, index + 1), _slot_at(out, index)
        slot.key, slot.priority, slot.times, slot.layout = item.key, item.priority, item.times, item.layout
        slot.head = item.head if item.key else item.chain


@kernel(INT, INT, INT, INT, writes(np.bool_))
def mark_rows(slots: int, count: int, rows: int, plans: int, marks: np.ndarray) -> None:
    """Mark the rows that the items use."""
    for index in range(count):
        slot = _slot_at(slots, index)
        if slot.key:
            marks[slot.head] = True
            head = row_at(rows, slot.head)
            for offset in range(refs_start(i64_at(plans)[slot.layout]), head.length, 4):
                marks[load32(head.address + offset)] = True
    marks[0] = False


@kernel(INT, reads(np.int32), reads(np.bool_), writes(np.uint8), writes(np.int32), writes(np.int64))
def revise_homes(
    rows: int, generations: np.ndarray, marks: np.ndarray, homes: np.ndarray, saved: np.ndarray, used: np.ndarray
) -> None:
    """Take the home from ids that are unused or name another row by now, and add up each segment's bytes in use."""
    for row_id in range(len(marks)):
        row = row_at(rows, row_id)
        if not marks[row_id]:
            homes[row_id] = 0
            continue
        if saved[row_id] != generations[row_id]:
            homes[row_id], saved[row_id] = 0, generations[row_id]
        used[homes[row_id]] += row.length + 8


@kernel(reads(np.bool_), writes(np.uint8), reads(np.uint8))
def move_homes(marks: np.ndarray, homes: np.ndarray, new_home: np.ndarray) -> None:
    for row_id in range(len(marks)):
        if marks[row_id]:
            homes[row_id] = new_home[homes[row_id]]


@kernel(INT, reads(np.uint8), INT, INT, INT, writes(np.int32), writes(np.int32))
def next_block(rows: int, homes: np.ndarray, home: int, start: int, room: int, ids: np.ndarray, out: np.ndarray) -> int:
    """List the rows of one home from id `start`, with their lengths, until they pass `room` bytes. Returns how many."""
    count = 0
    for row_id in range(start, len(homes)):
        if homes[row_id] == home:
            ids[count], out[count] = row_id, row_at(rows, row_id).length
            room -= out[count]
            count += 1
            if room <= 0 or count == len(ids):
                break
    return count


@kernel(INT, INT, INT, INT)
def fill_slots(items: int, first: int, slots: int, count: int) -> None:
    for index in range(count):
        item, slot = item_at(items, first + index), _slot_at(slots, index)
        item.key, item.priority, item.times, item.layout = slot.key, slot.priority, slot.times, slot.layout
        item.head = item.chain = slot.head


@kernel(INT, INT, INT, writes(np.bool_))
def are_slots_sound(items: int, high: int, free_slot: int, layouts_used: np.ndarray) -> bool:
    """Whether the items' numbers are in range and the free slots form one list. Notes the layouts in use."""
    free = 0
    for index in range(1, high):
        item = item_at(items, index)
        if item.key == 0:
            free += 1
        elif 0.0 <= item.priority < np.inf and item.times >= 0 and 0 <= item.layout < len(layouts_used):
            layouts_used[item.layout] = True
        else:
            return False
    for _ in range(free):
        if not 0 < free_slot < high or item_at(items, free_slot).key:
            return False
        free_slot = item_at(items, free_slot).chain
    return free_slot == 0


@kernel(INT, reads(np.uint8), INT, reads(np.int32), reads(np.int32), reads(np.uint8))
def place_rows(
    store_address: int, homes: np.ndarray, home: int, ids: np.ndarray, lengths: np.ndarray, data: np.ndarray
) -> int:
    """Put a block's rows of one home at their ids, with one use each. Returns 0; 1 if malformed; 2 if out of memory."""
    store, offset = store_at(store_address, 0), np.int64(0)
    for index in range(len(ids)):
        row_id, length = np.int64(ids[index]), np.int64(lengths[index])
        if row_id <= 0 or not 0 <= length <= len(data) - offset:
            return 1
        if row_id < len(homes) and homes[row_id] == home:
            if row_at(store.rows, row_id).address:
                return 1
            store.free_id = row_id
            if add_row(store, data_of(data) + offset, length) == 0:
                return 2
        offset += length
    return 0


@kernel(INT, reads(np.int32))
def are_rows(store_address: int, ids: np.ndarray) -> bool:
    store = store_at(store_address, 0)
    for index in range(len(ids)):
        if not 0 < ids[index] < store.high or row_at(store.rows, ids[index]).address == 0:
            return False
    return True


@kernel(INT, reads(np.int32))
def hold_rows(table_address: int, slots: np.ndarray) -> bool:
    """Give items that follow their layouts the use of their rows. False if one refers to a row that is not there."""
    table = table_at(table_address, 0)
    store = store_at(table.store, 0)
    for index in range(len(slots)):
        item = item_at(table.items, slots[index])
        head = row_at(store.rows, item.head)
        for offset in range(refs_start(i64_at(table.plans)[item.layout]), head.length, 4):
            row_id = load32(head.address + offset)
            if row_id and row_at(store.rows, row_id).address == 0:
                return False
        retain(store, item.head)
        charge(table, item.head, item.layout)
    return True


@kernel(INT)
def finish_store(store_address: int) -> None:
    """Give up the use that `place_rows` took, and make the other ids free."""
    store = store_at(store_address, 0)
    store.free_id = 0
    for row_id in range(store.high - 1, 0, -1):
        row = row_at(store.rows, row_id)
        if row.address:
            release(store, row_id)
        else:
            row.uses, store.free_id = -store.free_id, row_id
