"""Copies of a writer's blobs in the store of a service in the same process. Each blob is copied once."""

import numpy as np

from replay_core.jit import Array, Int32, ReadOnly, Record, Ref, inlined, keeping_gil, kernel
from replay_core.storage.items.packed import NO_INT32, ItemView, plans_of
from replay_core.storage.items.plans import LayoutPlan, layout_index, refs_of
from replay_core.storage.pool.blobs import Blob, StoreState, add_blob, data_of, has_room_for
from replay_core.storage.pool.pages import grown
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import HeldBlobs, drop_names
from replay_core.storage.sending.sent_blobs import SentIndex, note_sent, unlist_dead

_BYTES_AT_ONCE = 2**21
_BRIEF_BYTES = 2**19
_BLOBS_AT_ONCE = 2**12


class MirrorState(Record):
    """A `Mirror`, as kernels see it."""

    sent: SentIndex
    target: StoreState
    copies: Array[Int32]  # by the source's id; each holds a use
    lacking: int  # the room that the next copy needs, if there was none


@kernel
def drop_dead(mirror: MirrorState) -> None:
    """Release the copies of blobs that the writer is done with."""
    drop_names(mirror.target, unlist_dead(mirror.sent), mirror.copies)


@inlined
def copy_blobs(mirror: MirrorState, refs: ReadOnly[Int32]) -> bool:
    """Give each of these blobs its copy. Call `drop_dead` first. Returns False if there is no room."""
    for blob_id in refs:
        if blob_id and not mirror.copies[blob_id]:
            data = data_of(mirror.sent.source.blobs[blob_id])
            if not has_room_for(mirror.target, 1, len(data)):
                mirror.lacking = len(data) + 1
                return False
            mirror.copies[blob_id] = add_blob(mirror.target, data)
            note_sent(mirror.sent, blob_id)
    return True


@kernel
def _copy_some(
    mirror: MirrorState,
    blobs: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    plans: ReadOnly[Ref[LayoutPlan]],
    layout_of: ReadOnly[Int32],
    start: int,
) -> int:
    if start == 0:
        drop_dead(mirror)
    mirror.lacking = 0
    byte_limit = mirror.target.nbytes + _BYTES_AT_ONCE
    for index in range(start, len(heads)):
        refs = refs_of(plans[layout_index(layout_of, index)], blobs[heads[index]])
        if mirror.target.nbytes > byte_limit or not copy_blobs(mirror, refs):
            return index
    return len(heads)


_copy_briefly = keeping_gil(_copy_some)


class Mirror(HeldBlobs):
    """The blobs that are held for an embedded writer, which it copies in itself. Call it in the writer's turn."""

    def __init__(self, source: BlobStore, target: BlobStore) -> None:
        super().__init__(target)
        self._source = source
        sent = SentIndex(source=source.state, births=np.zeros(0, np.int64), listed=NO_INT32)
        self.state = MirrorState(sent=sent, target=target.state, copies=self.ids)

    def reserve(self) -> None:
        """Make room for some more copies."""
        capacity = len(self._source.blobs)
        if len(self.ids) < capacity:
            self.state.sent.grow(capacity)
            self.ids = self.state.copies = grown(self.ids, capacity)
        self._store.reserve(_BLOBS_AT_ONCE, max(self.state.lacking, _BRIEF_BYTES))

    def copy_some(self, view: ItemView, start: int) -> int:
        """Copy blobs of the view's heads from `start` on. Returns the first head that may still lack some."""
        if self.state.lacking or len(self.ids) < len(self._source.blobs):
            self.reserve()
        copy = _copy_briefly if self._source.state.nbytes <= _BRIEF_BYTES else _copy_some
        return copy(self.state, view.blobs, view.heads, plans_of(view.layouts), view.layout_of, start)

    def drop(self, names: np.ndarray) -> None:
        """Let go of all copies. `names` is always ALL_NAMES, since `drop_dead` lets go of single ones."""
        self.state.sent.listed_count = 0
        super().drop(names)
