"""A writer's record of the blobs that a service holds for it, and packing items without those."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_core.jit import Array, Int32, ReadOnly, Record, inlined, keeping_gil, kernel
from replay_core.storage.items.packed import NO_INT32, ItemView, PackedItems
from replay_core.storage.pool.blobs import NO_BLOB, StoreState, is_live
from replay_core.storage.pool.pages import grown, lazy_zeros
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import ALL_NAMES


class SentIndex(Record):
    """Which of a writer's blobs a service holds. Ids are used again, so it notes each blob's birth."""

    source: StoreState  # the writer's
    births: Array[int]  # by id: of the blob that was sent, or 0
    listed: Array[Int32]  # the ids that have such a birth
    listed_count: int

    def grow(self, capacity: int) -> None:
        self.listed = grown(self.listed.owner, capacity)
        self.births = grown(self.births.owner, capacity)


@inlined
def note_sent(index: SentIndex, blob_id: int) -> None:
    index.births[blob_id] = index.source.births[blob_id]
    index.listed[index.listed_count] = blob_id
    index.listed_count += 1


@inlined
def unlist_dead(index: SentIndex) -> ReadOnly[Int32]:
    """Forget the blobs that the writer is done with. Returns their ids, which now follow those in `listed`."""
    listed = index.listed.part(0, index.listed_count)
    kept = 0
    for position in range(len(listed)):
        blob_id = listed[position]
        if is_live(index.source.blobs[blob_id]) and index.source.births[blob_id] == index.births[blob_id]:
            listed[position] = listed[kept]
            listed[kept] = blob_id
            kept += 1
        else:
            index.births[blob_id] = 0
    index.listed_count = kept
    return listed.after(kept)


@kernel
def _count_dead(index: SentIndex) -> int:
    return len(unlist_dead(index))


@kernel
def _omit_held(index: SentIndex, ids: Array[Int32]) -> None:
    """Put NO_BLOB in place of each blob that the service holds, and note the others as sent."""
    for position in range(len(ids)):
        if index.births[ids[position]]:
            ids[position] = NO_BLOB
        else:
            note_sent(index, ids[position])


_count_briefly = keeping_gil(_count_dead)
_omit_briefly = keeping_gil(_omit_held)


class SentBlobs:
    """Packs a writer's items for a server, and leaves out the blobs that it holds.

    After a message that got no answer, it is unknown what those are. So the next has it drop all, and sends them anew.
    """

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._listed = NO_INT32
        self._scratch = NO_INT32
        self._index = SentIndex(source=store.state, births=np.zeros(0, np.int64), listed=self._listed)
        self._changes = 0  # of the index
        self._answered = 0  # how many of those the server has confirmed

    @property
    def may_be_held(self) -> bool:
        """Whether the server may hold any."""
        return self._index.listed_count > 0 or self._answered != self._changes

    def take_dead(self) -> np.ndarray:
        """Begin a message. Returns the names that it must have the server drop."""
        index = self._index
        if self._answered != self._changes:
            index.births.owner[self._listed[: index.listed_count]] = 0
            index.listed_count = 0
            return ALL_NAMES
        dead = _count_briefly(index)
        if dead:
            self._changes += 1
        return self._listed[index.listed_count : index.listed_count + dead].copy()

    def pack(self, view: ItemView, stamps: np.ndarray) -> PackedItems:
        """The items of the message that `take_dead` has begun."""
        self._changes += 1
        if len(self._listed) < len(self._store.blobs):
            self._scratch = lazy_zeros(len(self._store.blobs), np.int32)
            self._index.grow(len(self._store.blobs))
            self._listed = self._index.listed.owner
        heads, names = view.number_refs(self._scratch)
        ids = names.copy()
        _omit_briefly(self._index, ids)
        packed = view.pack_with(heads, ids)
        packed.names = names
        packed.stamps = stamps
        return packed

    def expect_answer(self) -> Callable[[Any], Any]:
        """What takes the answer to the last message, and passes it on."""
        return functools.partial(self._note_answer, self._changes)

    def _note_answer(self, changes: int, answer: Any) -> Any:
        self._answered = changes
        return answer
