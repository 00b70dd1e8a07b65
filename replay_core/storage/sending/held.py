"""The blobs that a service holds for one writer, so that each is sent once. A blob's *name* is its id at the writer."""

import numpy as np

from replay_core.errors import InvalidInputError, RowsLostError
from replay_core.jit import Array, Int32, ReadOnly, keeping_gil, kernel
from replay_core.storage.items.packed import PackedItems
from replay_core.storage.items.packed_kernels import OMITTED
from replay_core.storage.pool.blobs import (
    NO_BLOB,
    Blob,
    StoreState,
    add_blob,
    data_of,
    has_room_for,
    release_passing,
    retain,
)
from replay_core.storage.pool.pages import grown
from replay_core.storage.pool.store import BlobStore

ALL_NAMES = np.array([-1], np.int32)  # to drop
_MAX_NAME = 2**28
NO_REFS = np.zeros(1, np.int32)  # what `look_up` gives for items without shared blobs


@kernel
def _look_up(
    lengths: ReadOnly[Int32], names: ReadOnly[Int32], held: ReadOnly[Int32], ids: Array[Int32]
) -> tuple[int, int, bool]:
    """Put the omitted blobs in `ids`. Returns the lowest and the highest name, and whether all are held."""
    lowest = 0
    highest = 0
    has_all = True
    for index in range(len(names)):
        name = names[index]
        lowest = min(lowest, name)
        highest = max(highest, name)
        if lengths[index] == OMITTED:
            ids[index + 1] = held[name] if 0 <= name < len(held) else NO_BLOB
            has_all &= ids[index + 1] != NO_BLOB
    return lowest, highest, has_all


@kernel
def _adopt(
    store: StoreState,
    packed: ReadOnly[Blob],
    nbytes: int,
    names: ReadOnly[Int32],
    held: Array[Int32],
    ids: Array[Int32],
) -> bool:
    """Do the work of `HeldBlobs.adopt`. Returns False, with no change, unless the store has room for `nbytes`."""
    if not has_room_for(store, len(ids), nbytes):
        return False
    for number in range(1, len(ids)):
        if ids[number]:
            retain(store, ids[number])
        else:
            ids[number] = add_blob(store, data_of(packed[number]))
    # Only now may a name pass to a new blob, since the old one might else be freed before it was retained.
    for index in range(len(names)):
        if held[names[index]] != ids[index + 1]:
            release_passing(store, held[names[index]])
            held[names[index]] = ids[index + 1]
            retain(store, ids[index + 1])
    return True


@kernel
def _release_adopted(store: StoreState, ids: ReadOnly[Int32]) -> None:
    for blob_id in ids:
        release_passing(store, blob_id)


@kernel
def drop_names(store: StoreState, names: ReadOnly[Int32], held: Array[Int32]) -> None:
    for name in names:
        if 0 <= name < len(held):
            release_passing(store, held[name])
            held[name] = NO_BLOB


_look_up_briefly = keeping_gil(_look_up)
release_adopted = keeping_gil(_release_adopted)


class HeldBlobs:
    """The shared blobs that one writer has sent and may refer to again. Call it with the engine's lock held."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self.ids = np.zeros(0, np.int32)  # by name; each holds a use

    def look_up(self, packed: PackedItems) -> np.ndarray:
        """For each number that a reference may have: the id of its blob if that is omitted, or else NO_BLOB."""
        names = packed.names
        shared = len(packed.lengths) - packed.count
        if shared <= 0 or packed.count < 0:  # `open` refuses a count that is wrong
            return NO_REFS
        ids = np.zeros(shared + 1, np.int32)
        if not len(names):
            return ids
        lowest, highest, has_all = _look_up_briefly(packed.lengths, names[:shared], self.ids, ids)
        if len(names) != shared or lowest < 0 or highest >= _MAX_NAME:
            raise InvalidInputError(f"malformed items: each shared blob needs a name from 0 to {_MAX_NAME - 1}")
        if not has_all:
            raise RowsLostError("the write refers to blobs that this connection does not hold")
        if highest >= len(self.ids):
            self.ids = grown(self.ids, min(2 * highest + 2, _MAX_NAME))
        return ids

    def adopt(self, packed: PackedItems, blobs: np.ndarray, ids: np.ndarray) -> None:
        """Complete `ids` with copies of the opened `blobs`, and hold those that have names.

        Each of `ids` gets a use, which `release_adopted` gives up.
        """
        nbytes = len(packed.data)
        while not _adopt(self._store.state, blobs, nbytes, packed.names, self.ids, ids):
            self._store.reserve(len(ids), nbytes)

    def drop(self, names: np.ndarray) -> None:
        """Let go of the blobs of these names, or of ALL_NAMES."""
        if names[0] >= 0:
            drop_names(self._store.state, names, self.ids)
        else:
            self._store.release(self.ids)
            self.ids[:] = NO_BLOB
