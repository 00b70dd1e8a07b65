"""Bringing the shared blobs of packed items into an engine's store.

A writer gives its blobs `names`. `held` has, for each name, the id of the blob that the store holds for that writer.
"""

from replay_core.jit import Array, Int32, ReadOnly, Ref, kernel
from replay_core.storage.blobs import NO_BLOB, Blob, StoreState, add_blob, data_of, release, retain
from replay_core.storage.packed_kernels import OMITTED
from replay_core.storage.plans import Plan, layout_index, refs_of


@kernel
def resolve_held(
    store: StoreState, packed: Array[Blob], lengths: ReadOnly[Int32], names: ReadOnly[Int32], held: ReadOnly[Int32]
) -> bool:
    """Point the omitted blobs at the store's blobs of those names. Returns False if one is not held."""
    for index in range(len(names)):
        if lengths[index] == OMITTED:
            if held[names[index]] == NO_BLOB:
                return False
            stored = store.blobs[held[names[index]]]
            packed[index + 1].address = stored.address
            packed[index + 1].length = stored.length
    return True


@kernel
def adopt_shared(
    store: StoreState,
    packed: ReadOnly[Blob],
    lengths: ReadOnly[Int32],
    names: ReadOnly[Int32],
    held: Array[Int32],
    ids: Array[Int32],
) -> bool:
    """Copy the shared blobs into the store, and hold those that have names. Returns False if memory ran out.

    `ids`, zeroed, gets each blob's id at its packed number, with one use that the caller must release.
    """
    for index in range(len(ids) - 1):
        if lengths[index] == OMITTED:
            ids[index + 1] = held[names[index]]
            retain(store, ids[index + 1])
        else:
            ids[index + 1] = add_blob(store, data_of(packed[index + 1]))
            if ids[index + 1] == NO_BLOB:
                return False
    # Only now may a name pass to a new blob, or an omitted blob could become another than the one that was validated.
    for index in range(len(names)):
        if lengths[index] != OMITTED:
            release(store, held[names[index]])
            held[names[index]] = ids[index + 1]
            retain(store, ids[index + 1])
    return True


@kernel
def drop_held(store: StoreState, names: ReadOnly[Int32], held: Array[Int32]) -> None:
    for name in names:
        if 0 <= name < len(held):
            release(store, held[name])
            held[name] = NO_BLOB


@kernel
def release_once(store: StoreState, ids: Array[Int32]) -> None:
    """Release the blobs and zero their ids, so that a second call does nothing."""
    for index in range(len(ids)):
        release(store, ids[index])
        ids[index] = NO_BLOB


@kernel
def largest_item_bytes(
    blobs: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    plans: ReadOnly[Ref[Plan]],
    layout_of: ReadOnly[Int32],
    last_user: Array[Int32],
) -> int:
    """The most bytes that one of the items would take alone. `last_user` is zeroed, with an entry for each blob."""
    largest = 0
    for index in range(len(heads)):
        head = blobs[heads[index]]
        nbytes = head.length
        for blob_id in refs_of(plans[layout_index(layout_of, index)], head):
            if last_user[blob_id] != index + 1:
                last_user[blob_id] = index + 1
                nbytes += blobs[blob_id].length
        largest = max(largest, nbytes)
    return largest
