"""Moving items between stores. `storage/parcel.py` describes the format."""

import numpy as np

from replay_core.kernels.items import refs_start
from replay_core.kernels.jit import INT, kernel, reads, writes
from replay_core.kernels.memory import copy, data_of, i32_at, load32, prefetch, store32
from replay_core.kernels.rows import ROW_BYTES, add_row, release, retain, row_at, store_at


@kernel(reads(np.int32), reads(np.uint8), INT, writes(np.uint8))
def index_rows(lengths: np.ndarray, data: np.ndarray, may_omit: int, table: np.ndarray) -> bool:
    """Fill a row table, from id 1, with the rows in `data`. False if the lengths don't add up.

    The first `may_omit` rows may have length -1, and are left without an address.
    """
    rows, offset = data_of(table), 0
    row_at(rows, 0).address, row_at(rows, 0).length = 0, 0
    for index in range(len(lengths)):
        row, length = row_at(rows, index + 1), lengths[index]
        if length >= 0:
            row.address, row.length = data_of(data) + offset, length
            offset += length
        elif length == -1 and index < may_omit:
            row.address, row.length = 0, 0
        else:
            return False
    return offset == len(data)


@kernel(INT, reads(np.int32), reads(np.int64), reads(np.int32), writes(np.int64))
def count_all_refs(rows: int, heads: np.ndarray, plans: np.ndarray, layouts: np.ndarray, totals: np.ndarray) -> None:
    """Set `totals` to the heads' references and bytes."""
    refs = size = 0
    for index in range(len(heads)):
        length = row_at(rows, heads[index]).length
        refs += (length - refs_start(plans[layouts[index] if len(layouts) else 0])) >> 2
        size += length
    totals[0], totals[1] = refs, size


@kernel(INT, *[reads(np.int32), reads(np.int64), reads(np.int32)], writes(np.int32), writes(np.int32), writes(np.uint8))
def pack_heads(
    rows: int,
    heads: np.ndarray,
    plans: np.ndarray,
    layouts: np.ndarray,
    lookup: np.ndarray,
    shared: np.ndarray,
    out: np.ndarray,
) -> int:
    """Join the heads in `out`, numbering the rows they refer to from 1. Lists those in `shared`; returns their count.

    `lookup` is a zeroed hash table, a power of two in size and larger than the number of distinct rows.
    """
    target, count, mask = data_of(out), 0, len(lookup) - 1
    for index in range(len(heads)):
        if index + 8 < len(heads):
            ahead = row_at(rows, heads[index + 8]).address
            prefetch(ahead)
            prefetch(ahead + 64)
            prefetch(ahead + 128)
        head = row_at(rows, heads[index])
        copy(target, head.address, np.int64(head.length))
        for offset in range(refs_start(plans[layouts[index] if len(layouts) else 0]), head.length, 4):
            row_id = load32(target + offset)
            if row_id:
                bucket = ((row_id * 0x9E3779B1) >> 20) & mask
                while lookup[bucket] and shared[lookup[bucket] - 1] != row_id:
                    bucket = (bucket + 1) & mask
                if lookup[bucket] == 0:
                    prefetch(rows + ROW_BYTES * row_id)
                    shared[count] = row_id
                    count += 1
                    lookup[bucket] = count
                store32(target + offset, lookup[bucket])
        target += head.length
    return count


@kernel(INT, writes(np.int32, 2), writes(np.bool_), writes(np.int32))
def sift_sent(store_address: int, held: np.ndarray, sent: np.ndarray, dead: np.ndarray) -> int:
    """Move the rows that have died from `held` (ids, then generations) to `dead`, and return their number."""
    store, count = store_at(store_address, 0), 0
    for index in range(held.shape[1]):
        row_id, generation = held[0, index], held[1, index]
        if row_at(store.rows, row_id).uses > 0 and i32_at(store.generations)[row_id] == generation:
            held[0, index - count], held[1, index - count] = row_id, generation
        else:
            sent[row_id], dead[count] = False, row_id
            count += 1
    return count


@kernel(INT, INT, reads(np.int32), reads(np.int32), reads(np.int32))
def resolve_held(store_address: int, rows: int, lengths: np.ndarray, names: np.ndarray, held: np.ndarray) -> bool:
    """Point a parcel's omitted rows at the store's rows of those names. False if one is not held."""
    store = store_at(store_address, 0)
    for index in range(len(names)):
        if lengths[index] == -1:
            if held[names[index]] == 0:
                return False
            row, stored = row_at(rows, index + 1), row_at(store.rows, held[names[index]])
            row.address, row.length = stored.address, stored.length
    return True


@kernel(INT, INT, reads(np.int32), reads(np.int32), writes(np.int32), writes(np.int32))
def adopt_shared(
    store_address: int, rows: int, lengths: np.ndarray, names: np.ndarray, held: np.ndarray, ids: np.ndarray
) -> bool:
    """Bring a parcel's shared rows into the store, and hold those that have names. False if memory ran out.

    `ids`, zeroed, gets each row's id at its number in the parcel, with one use that the caller must release.
    """
    store = store_at(store_address, 0)
    for index in range(len(ids) - 1):
        if lengths[index] == -1:
            ids[index + 1] = held[names[index]]
            retain(store, ids[index + 1])
        else:
            ids[index + 1] = add_row(store, row_at(rows, index + 1).address, np.int64(lengths[index]))
            if ids[index + 1] == 0:
                return False
    # Only now may a name change hands, or an omitted row could become another than the one that was validated.
    for index in range(len(names)):
        if lengths[index] != -1:
            release(store, held[names[index]])
            held[names[index]] = ids[index + 1]
            retain(store, ids[index + 1])
    return True


@kernel(INT, reads(np.int32), writes(np.int32))
def drop_held(store_address: int, names: np.ndarray, held: np.ndarray) -> None:
    store = store_at(store_address, 0)
    for index in range(len(names)):
        if 0 <= names[index] < len(held):
            release(store, held[names[index]])
            held[names[index]] = 0


@kernel(INT, reads(np.int32), reads(np.int64), reads(np.int32), writes(np.int32), writes(np.int64))
def weigh_items(
    rows: int, heads: np.ndarray, plans: np.ndarray, layouts: np.ndarray, seen: np.ndarray, sizes: np.ndarray
) -> None:
    """The bytes that each item would take alone. `seen` is zeroed, with an entry for each row."""
    for index in range(len(heads)):
        head = row_at(rows, heads[index])
        size = np.int64(head.length)
        for offset in range(refs_start(plans[layouts[index] if len(layouts) else 0]), head.length, 4):
            row_id = load32(head.address + offset)
            if seen[row_id] != index + 1:
                seen[row_id] = index + 1
                size += row_at(rows, row_id).length
        sizes[index] = size


@kernel(INT, reads(np.int32), reads(np.int64), reads(np.int32))
def release_items(store_address: int, heads: np.ndarray, plans: np.ndarray, layouts: np.ndarray) -> None:
    """Release heads that hold one use for each of their references, as a writer's do."""
    store = store_at(store_address, 0)
    for index in range(len(heads)):
        head = row_at(store.rows, heads[index])
        for offset in range(refs_start(plans[layouts[index] if len(layouts) else 0]), head.length, 4):
            release(store, load32(head.address + offset))
        release(store, heads[index])


@kernel(reads(np.uint8), INT, INT, INT, writes(np.uint8))
def interleave(column: np.ndarray, count: int, offset: int, stride: int, out: np.ndarray) -> None:
    """Copy the `count` equal cells of `column` into packed rows of `stride` bytes."""
    size, source, target = len(column) // max(count, 1), data_of(column), data_of(out) + offset
    for index in range(count):
        copy(target + index * stride, source + index * size, size)
