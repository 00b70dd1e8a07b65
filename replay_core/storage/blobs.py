"""Blobs: immutable, reference-counted byte strings, named by int32 ids.

Small blobs are cut from slabs, with a free list for each multiple of 8 bytes. Larger ones come from malloc.
The one way to change a blob is `make_writable`.
"""

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, free, malloc

NO_BLOB = 0
LARGEST_SMALL_BLOB = 1024
_CACHE_LINE = 64


class Blob(Record):
    address: int
    length: Int32
    uses: Int32  # positive while it is live; afterwards, see `link_to`


class StoreState(Record):
    blobs: Array[Blob]  # by id
    high: int  # no id from here on has been used
    free_id: int  # the first of a list of unused ids
    generations: Array[Int32]  # by id: how often it was handed out while `counts_reuse` was set
    counts_reuse: bool
    slab: Bytes
    slab_used: int
    free_cells: Array[int]  # by size in words: the address of a free cell, which holds that of the next, or 0
    live: int
    nbytes: int
    frozen: bool  # a checkpoint is reading the blobs, so none may be freed
    deferred_frees: int  # the first of a list of the blobs whose last use ended while the store was frozen


@inlined
def data_of(blob: Blob) -> Bytes:
    return bytes_at(blob.address, blob.length)


@inlined
def is_live(blob: Blob) -> bool:
    return blob.uses > 0


@inlined
def link_to(blob: Blob, next_id: int) -> None:
    """Put a dead blob in a list. The link takes the place of `uses`, which keeps the record at 16 bytes."""
    blob.uses = -next_id


@inlined
def _next_in_list(blob: Blob) -> int:
    return -blob.uses


@inlined
def _words(length: int) -> int:
    return max((length + 7) >> 3, 1)


@inlined
def _first_word(address: int) -> Array[int]:
    return bytes_at(address, 8).cast(np.int64)


@inlined
def _take_cell(store: StoreState, length: int) -> int:
    words = _words(length)
    address = store.free_cells[words]
    if address:
        store.free_cells[words] = _first_word(address)[0]
        return address
    cell = store.slab.part(store.slab_used, 8 * words)
    store.slab_used += len(cell)
    return cell.address


@inlined
def allocate(store: StoreState, length: int) -> int:
    """A new blob with one use, or NO_BLOB if memory ran out. The caller has reserved an id and slab space."""
    if length > LARGEST_SMALL_BLOB:
        address = malloc(length)
        if address == 0:
            return NO_BLOB
    else:
        address = _take_cell(store, length)
    blob_id = store.free_id
    if blob_id:
        store.free_id = _next_in_list(store.blobs[blob_id])
    else:
        blob_id = store.high
        store.high += 1
    blob = store.blobs[blob_id]
    blob.address = address
    blob.length = length
    blob.uses = 1
    if store.counts_reuse:
        store.generations[blob_id] += 1
    store.live += 1
    store.nbytes += length
    return blob_id


@inlined
def add_blob(store: StoreState, data: ReadOnlyBytes) -> int:
    """`allocate`, and fill the blob with `data`."""
    blob_id = allocate(store, len(data))
    if blob_id:
        copy(data_of(store.blobs[blob_id]), data)
    return blob_id


@inlined
def retain(store: StoreState, blob_id: int) -> None:
    if blob_id:
        store.blobs[blob_id].uses += 1


@inlined
def release(store: StoreState, blob_id: int) -> None:
    if blob_id == NO_BLOB:
        return
    blob = store.blobs[blob_id]
    blob.uses -= 1
    if blob.uses == 0:
        store.live -= 1
        store.nbytes -= blob.length
        if store.frozen:
            link_to(blob, store.deferred_frees)
            store.deferred_frees = blob_id
        else:
            _free(store, blob_id)


@helper
def _free(store: StoreState, blob_id: int) -> None:
    blob = store.blobs[blob_id]
    if blob.length > LARGEST_SMALL_BLOB:
        free(blob.address)
    else:
        words = _words(blob.length)
        _first_word(blob.address)[0] = store.free_cells[words]
        store.free_cells[words] = blob.address
    blob.address = 0
    link_to(blob, store.free_id)
    store.free_id = blob_id


@helper
def make_writable(store: StoreState, blob_id: int) -> int:
    """A blob with the same bytes that the caller, its one user, may change. NO_BLOB if memory ran out.

    It is the same blob, which the next checkpoint then takes for a new one, unless a checkpoint is reading it.
    """
    if not store.frozen:
        if store.counts_reuse:
            store.generations[blob_id] += 1
        return blob_id
    copy_id = add_blob(store, data_of(store.blobs[blob_id]))
    if copy_id:
        release(store, blob_id)
    return copy_id


@kernel
def free_deferred(store: StoreState, most: int) -> None:
    """Free up to `most` of the blobs whose last use ended while the store was frozen."""
    while store.deferred_frees and most > 0:
        blob_id = store.deferred_frees
        store.deferred_frees = _next_in_list(store.blobs[blob_id])
        _free(store, blob_id)
        most -= 1


@kernel
def sort_free_ids(store: StoreState) -> None:
    """Hand free ids out in ascending order again. Not for a store with deferred frees."""
    first = NO_BLOB
    for blob_id in range(store.high - 1, 0, -1):
        blob = store.blobs[blob_id]
        if not is_live(blob):
            link_to(blob, first)
            first = blob_id
    store.free_id = first


@helper
def retain_all(store: StoreState, ids: ReadOnly[Int32]) -> None:
    for blob_id in ids:
        retain(store, blob_id)


@helper
def release_all(store: StoreState, ids: ReadOnly[Int32]) -> None:
    for blob_id in ids:
        release(store, blob_id)


@kernel
def retain_blobs(store: StoreState, ids: ReadOnly[Int32]) -> None:
    retain_all(store, ids)


@kernel
def release_blobs(store: StoreState, ids: ReadOnly[Int32]) -> None:
    release_all(store, ids)


@kernel
def add_blobs(store: StoreState, data: ReadOnlyBytes, lengths: ReadOnly[int], ids: Array[Int32]) -> bool:
    """Cut `data` into new blobs. If memory runs out, add none and return False."""
    start = 0
    for index in range(len(lengths)):
        ids[index] = add_blob(store, data.part(start, lengths[index]))
        if ids[index] == NO_BLOB:
            release_all(store, ids.part(0, index))
            return False
        start += lengths[index]
    return True


@kernel
def free_large_blobs(store: StoreState) -> None:
    for blob in store.blobs.part(1, store.high - 1):
        if blob.address and blob.length > LARGEST_SMALL_BLOB:
            free(blob.address)
            blob.address = 0


@kernel
def measure_blobs(blobs: ReadOnly[Blob], ids: ReadOnly[Int32], lengths: Array[int]) -> int:
    """Fill in the blobs' lengths, and return their sum."""
    total = 0
    for index in range(len(ids)):
        length = blobs[ids[index]].length
        lengths[index] = length
        total += length
    return total


@inlined
def prefetch_blob(blob: Blob, most_bytes: int) -> None:
    data = data_of(blob)
    length = min(len(data), most_bytes)
    for offset in range(0, length, _CACHE_LINE):
        data.prefetch(offset)
    data.prefetch(length - 1)


@kernel
def join_blobs(blobs: ReadOnly[Blob], ids: ReadOnly[Int32], out: Bytes) -> None:
    for index in range(len(ids)):
        if index + 8 < len(ids):
            prefetch_blob(blobs[ids[index + 8]], 768)
        data = data_of(blobs[ids[index]])
        copy(out, data)
        out = out.after(len(data))
