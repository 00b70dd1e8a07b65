"""Rows: immutable, reference-counted byte strings, named by int32 ids. Id 0 is no row.

Small rows come from slabs, with a free list for each multiple of 8 bytes; larger ones from malloc.
"""

from typing import Any

import numpy as np

from replay_core.kernels.jit import INT, helper, inlined, kernel, reads, writes
from replay_core.kernels.memory import copy, data_of, free, i32_at, i64_at, malloc, prefetch, record_at, state_type

SMALL = 1024
# A row that is not live has `uses` <= 0, and -uses is the next row of its list.
ROW = np.dtype([("address", np.int64), ("length", np.int32), ("uses", np.int32)])
ROW_BYTES = ROW.itemsize
row_at = record_at(ROW)
StoreState, store_at = state_type(
    "StoreState", "rows generations counts_reuse high free_id slab slab_end free_cells live nbytes frozen limbo"
)


@inlined
def allocate(store: Any, length: int) -> int:
    """A new row with one use, or 0 if memory ran out. The caller has reserved an id and slab space."""
    if length > SMALL:
        address = malloc(length)
        if address == 0:
            return 0
    else:
        words = max((length + 7) >> 3, 1)
        address = i64_at(store.free_cells)[words]
        if address:
            i64_at(store.free_cells)[words] = i64_at(address)[0]
        else:
            address = store.slab
            store.slab += 8 * words
    row_id = store.free_id
    if row_id:
        store.free_id = -row_at(store.rows, row_id).uses
    else:
        row_id = store.high
        store.high += 1
    row = row_at(store.rows, row_id)
    row.address, row.length, row.uses = address, length, 1
    if store.counts_reuse:
        i32_at(store.generations)[row_id] += 1
    store.live += 1
    store.nbytes += length
    return row_id


@inlined
def add_row(store: Any, source: int, length: int) -> int:
    row_id = allocate(store, length)
    if row_id:
        copy(row_at(store.rows, row_id).address, source, length)
    return row_id


@inlined
def retain(store: Any, row_id: int) -> None:
    if row_id:
        row_at(store.rows, row_id).uses += 1


@inlined
def release(store: Any, row_id: int) -> None:
    if row_id:
        row = row_at(store.rows, row_id)
        row.uses -= 1
        if row.uses == 0:
            store.live -= 1
            store.nbytes -= row.length
            if store.frozen:  # a checkpoint may still be reading it
                row.uses = -store.limbo
                store.limbo = row_id
            else:
                _recycle(store, row_id)


@helper
def _recycle(store: Any, row_id: int) -> None:
    row = row_at(store.rows, row_id)
    if row.length > SMALL:
        free(row.address)
    else:
        words = max((row.length + 7) >> 3, 1)
        i64_at(row.address)[0] = i64_at(store.free_cells)[words]
        i64_at(store.free_cells)[words] = row.address
    row.address, row.uses = 0, -store.free_id
    store.free_id = row_id


@kernel(INT, INT)
def thaw(store_address: int, most: int) -> None:
    """Recycle up to `most` of the rows that died while the store was frozen."""
    store = store_at(store_address, 0)
    while store.limbo and most > 0:
        row_id = store.limbo
        store.limbo = -row_at(store.rows, row_id).uses
        _recycle(store, row_id)
        most -= 1


@kernel(INT)
def sort_free_ids(store_address: int) -> None:
    """Hand free ids out in ascending order again. Not for a store with rows in limbo."""
    store, first = store_at(store_address, 0), 0
    for row_id in range(store.high - 1, 0, -1):
        row = row_at(store.rows, row_id)
        if row.uses <= 0:
            row.uses, first = -first, row_id
    store.free_id = first


@kernel(INT, reads(np.uint8), reads(np.int64), writes(np.int32))
def add_rows(store_address: int, data: np.ndarray, lengths: np.ndarray, ids: np.ndarray) -> bool:
    """Cut `data` into new rows. If memory runs out, add none and return False."""
    store, source = store_at(store_address, 0), data_of(data)
    for index in range(len(lengths)):
        ids[index] = add_row(store, source, lengths[index])
        source += lengths[index]
        if ids[index] == 0:
            for added in range(index):
                release(store, ids[added])
            return False
    return True


@kernel(INT, reads(np.int32))
def retain_rows(store_address: int, ids: np.ndarray) -> None:
    store = store_at(store_address, 0)
    for index in range(len(ids)):
        retain(store, ids[index])


@kernel(INT, reads(np.int32))
def release_rows(store_address: int, ids: np.ndarray) -> None:
    store = store_at(store_address, 0)
    for index in range(len(ids)):
        release(store, ids[index])


@kernel(INT)
def free_large_rows(store_address: int) -> None:
    store = store_at(store_address, 0)
    for row_id in range(1, store.high):
        row = row_at(store.rows, row_id)
        if row.address and row.length > SMALL:
            free(row.address)
            row.address = 0


@kernel(INT, reads(np.int32), writes(np.int64))
def measure_rows(rows: int, ids: np.ndarray, lengths: np.ndarray) -> int:
    """Fill in the rows' lengths, and return their sum."""
    total = 0
    for index in range(len(ids)):
        length = row_at(rows, ids[index]).length
        lengths[index] = length
        total += length
    return total


@inlined
def prefetch_row(row: Any, most: int) -> None:
    length = min(row.length, most)
    for offset in range(0, length, 64):
        prefetch(row.address + offset)
    prefetch(row.address + length - 1)


@kernel(INT, reads(np.int32), writes(np.uint8))
def join_rows(rows: int, ids: np.ndarray, out: np.ndarray) -> None:
    target = data_of(out)
    for index in range(len(ids)):
        if index + 8 < len(ids):
            prefetch_row(row_at(rows, ids[index + 8]), 768)
        row = row_at(rows, ids[index])
        copy(target, row.address, np.int64(row.length))
        target += row.length
