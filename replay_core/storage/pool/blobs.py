"""Blobs: immutable, reference-counted byte strings, named by int32 ids.

They lie in pages (`space_kernels.py`), without alignment. A writer cannot reserve room for frames before it
has coded them, so in its store the large blobs come from malloc instead.
The one way to change a blob is `make_writable`.

A reader without the lock holds a `Pin`. It *pins* the blobs that were live when it began: those are neither changed nor
freed until it ends. No reader has a blob born after the newest pin began, so that is changed and freed at once.
"""

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, fence, free, malloc
from replay_core.storage.pool.space_kernels import (
    PAGE_BYTES,
    SpaceState,
    give_room_back,
    is_leaving,
    take_room,
)

NO_BLOB = 0
LARGEST_SMALL_BLOB = 1024
_CACHE_LINE = 64
_ID_MASK = 2**31 - 1
_LARGEST_MOVED = 16 * PAGE_BYTES  # a larger blob fills most of its pages alone


class Blob(Record):
    """Where one blob's bytes lie, and how many use it."""

    address: int
    length: Int32
    uses: Int32  # positive while it is live; afterwards, see `link_to`


class Pin(Record):
    """A reader's hold on the blobs that were born before `began`."""

    began: int  # on the store's clock
    first_deferred: int  # a list of dead blobs, for which this is the newest pin that holds them


class StoreState(Record):
    """A store of blobs, as kernels see it."""

    blobs: Array[Blob]  # by id
    high: int  # no id from here on has been used
    free_id: int  # the first of a list of unused ids
    counts_reuse: bool  # someone must tell an id's blobs apart, so every birth is noted
    clock: int  # it ticks at each pin, and at each birth that is noted
    births: Array[int]  # by id. Unless `is_pinned` or `counts_reuse` was set at the birth, it is some earlier time.
    space: SpaceState
    largest_in_pages: int  # bytes; a larger blob comes from malloc
    refills: bool  # each blob leaves a hole
    live: int
    nbytes: int
    is_pinned: bool  # there is a pin
    newest_pin: Pin
    deferred: int  # dead blobs that wait for a pin to end
    unlisted_below: int  # free ids below this one are in no list, until `list_free_ids` comes to them


@inlined
def data_of(blob: Blob) -> Bytes:
    return bytes_at(blob.address, blob.length)


@inlined
def is_live(blob: Blob) -> bool:
    return blob.uses > 0


@inlined
def link_to(store: StoreState, blob_id: int, next_id: int) -> None:
    """Put a dead blob in a list. The link takes the place of `uses`, which keeps the record at 16 bytes.

    It counts from the following id, so the records of free ids in a row are all zeros, and need no memory.
    """
    store.blobs[blob_id].uses = -((next_id - blob_id - 1) & _ID_MASK)


@inlined
def _next_in_list(store: StoreState, blob_id: int) -> int:
    return (blob_id + 1 - store.blobs[blob_id].uses) & _ID_MASK


@inlined
def has_room_for(store: StoreState, count: int, nbytes: int) -> bool:
    """Whether `reserve` has nothing to do."""
    in_pages = min(nbytes, count * store.largest_in_pages)
    return store.high + count <= len(store.blobs) and store.space.cursor + in_pages < store.space.limit


@inlined
def _note_birth(store: StoreState, blob_id: int) -> None:
    if store.is_pinned or store.counts_reuse:
        store.clock += 1
        store.births[blob_id] = store.clock


@inlined
def _is_pinned(store: StoreState, blob_id: int) -> bool:
    return store.is_pinned and store.births[blob_id] < store.newest_pin.began


@inlined
def _new_blob(store: StoreState, address: int, length: int) -> int:
    blob_id = store.free_id
    if blob_id:
        store.free_id = _next_in_list(store, blob_id)
    else:
        blob_id = store.high
        store.high += 1
    blob = store.blobs[blob_id]
    blob.address = address
    blob.length = length
    blob.uses = 1
    _note_birth(store, blob_id)
    store.live += 1
    store.nbytes += length
    return blob_id


@inlined
def allocate(store: StoreState, length: int) -> int:
    """A new blob with one use, or NO_BLOB if memory ran out. The caller has reserved room."""
    if length > store.largest_in_pages:
        address = malloc(length)
    else:
        address = take_room(store.space, length)
    if address == 0:
        return NO_BLOB
    return _new_blob(store, address, length)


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
        _end_life(store, blob_id, store.refills)


@inlined
def release_passing(store: StoreState, blob_id: int) -> None:
    """`release`, by one who held the blob for a write. If no item took it, the next write brings another like it."""
    if blob_id == NO_BLOB:
        return
    blob = store.blobs[blob_id]
    blob.uses -= 1
    if blob.uses == 0:
        _end_life(store, blob_id, blob.length <= LARGEST_SMALL_BLOB)


@inlined
def _free(store: StoreState, blob_id: int, as_hole: bool) -> None:
    blob = store.blobs[blob_id]
    if blob.length > store.largest_in_pages:
        free(blob.address)
    else:
        give_room_back(store.space, blob.address, blob.length, as_hole)
    blob.address = 0
    blob.length = 0
    if blob_id >= store.unlisted_below:
        link_to(store, blob_id, store.free_id)
        store.free_id = blob_id


@inlined
def _defer(store: StoreState, pin: Pin, blob_id: int) -> None:
    link_to(store, blob_id, pin.first_deferred)
    pin.first_deferred = blob_id
    store.deferred += 1


@helper
def _end_life(store: StoreState, blob_id: int, as_hole: bool) -> None:
    store.live -= 1
    store.nbytes -= store.blobs[blob_id].length
    if _is_pinned(store, blob_id):
        _defer(store, store.newest_pin, blob_id)
    else:
        _free(store, blob_id, as_hole)


@helper
def make_writable(store: StoreState, blob_id: int) -> int:
    """A blob with the same bytes that the caller, its one user, may change. NO_BLOB if memory ran out.

    It is the same blob, unless that is pinned. The copy is not, so one pin causes at most one copy.
    While the store is pinned, the caller has reserved room for the copy.
    """
    if not _is_pinned(store, blob_id):
        _note_birth(store, blob_id)  # so that the next checkpoint takes it for a new one
        return blob_id
    copy_id = add_blob(store, data_of(store.blobs[blob_id]))
    if copy_id:
        release(store, blob_id)
    return copy_id


@kernel
def free_deferred(store: StoreState, ended: Pin, older: Pin, most: int) -> int:
    """Free the dead blobs of a pin that has ended, but leave to the next `older` pin those that it holds too.

    Stops after `most` blobs, and returns how many it came to.
    """
    count = 0
    while ended.first_deferred and count < most:
        blob_id = ended.first_deferred
        ended.first_deferred = _next_in_list(store, blob_id)
        store.deferred -= 1
        count += 1
        if store.births[blob_id] < older.began:
            _defer(store, older, blob_id)
        else:
            _free(store, blob_id, store.refills)
    return count


@kernel
def evacuate(store: StoreState, first_id: int, end_id: int) -> tuple[int, int, int]:
    """Move the blobs among these ids out of the pages that are leaving, up to about a page of them.

    Returns the bytes moved, the id to go on from, and the bytes that the run must then have.
    """
    moved = 0
    for blob_id in range(first_id, end_id):
        blob = store.blobs[blob_id]
        if not is_live(blob) or blob.length > _LARGEST_MOVED or not is_leaving(store.space, blob.address, blob.length):
            continue
        if moved > PAGE_BYTES:
            return moved, blob_id, blob.length
        twin_id = add_blob(store, data_of(blob))
        if twin_id == NO_BLOB:
            return moved, blob_id, blob.length
        twin = store.blobs[twin_id]
        old_address = blob.address
        fence()  # a reader without the lock may take either address
        blob.address = twin.address
        twin.address = old_address
        if store.is_pinned:  # whoever pins the blob may be reading the old bytes
            store.births[twin_id] = store.births[blob_id]
        release(store, twin_id)
        moved += blob.length
    return moved, end_id, 0


@kernel
def list_free_ids(store: StoreState, count: int, starts_anew: bool) -> None:
    """Have free ids handed out in ascending order again: list those among the next `count`, from the top down."""
    if starts_anew:
        store.free_id = NO_BLOB
        store.unlisted_below = store.high
    end = max(store.unlisted_below - count, 0)
    for blob_id in range(store.unlisted_below - 1, max(end, 1) - 1, -1):
        if store.blobs[blob_id].address == 0:
            link_to(store, blob_id, store.free_id)
            store.free_id = blob_id
    store.unlisted_below = end


@kernel
def sort_free_ids(store: StoreState) -> None:
    """`list_free_ids` at one go."""
    list_free_ids(store, store.high, True)


@kernel
def retain_all(store: StoreState, ids: ReadOnly[Int32]) -> None:
    for blob_id in ids:
        retain(store, blob_id)


@kernel
def release_all(store: StoreState, ids: ReadOnly[Int32]) -> None:
    for blob_id in ids:
        release(store, blob_id)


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
        if blob.address and blob.length > store.largest_in_pages:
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


def join(blobs: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int64 lengths and the joined bytes of some of the blobs."""
    lengths = np.empty(len(ids), np.int64)
    data = np.empty(measure_blobs(blobs, ids, lengths), np.uint8)
    join_blobs(blobs, ids, data)
    return lengths, data
