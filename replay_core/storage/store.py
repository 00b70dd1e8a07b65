"""A pool of immutable, reference-counted blobs."""

import weakref

import numpy as np

from replay_core.errors import OutOfMemoryError
from replay_core.storage import blobs as kernels
from replay_core.storage.blobs import LARGEST_SMALL_BLOB, Blob, StoreState
from replay_core.storage.pages import grown, lazy_zeros
from replay_core.sync import complete

MAX_BLOBS = 2**31 - 1
_SLAB_BYTES = (2**16, 2**22, 2**26)  # the last repeats
_FIRST_CAPACITY = 1024
_NO_SLAB = np.empty(0, np.uint8)


class BlobStore:
    """Blobs never move. The store has no lock: its owner serialises all calls.

    `blobs` has each id's address and length; `reserve` may replace it. While `state.counts_reuse` is set,
    `generations` counts each id's reuses, for those who must tell an id's blobs apart.
    """

    def __init__(self, counts_reuse: bool = True, expected: int = 0) -> None:
        """Once it is in use, `blobs` grows straight to the `expected` number. Ids cost nothing until they are used."""
        self._expected = min(expected, 2**25)
        self._free_cells = np.zeros(LARGEST_SMALL_BLOB // 8 + 1, np.int64)
        self._slabs: list[np.ndarray] = []
        self.state = StoreState(high=1, counts_reuse=counts_reuse, free_cells=self._free_cells)
        self._switch_arrays(np.zeros(_FIRST_CAPACITY, Blob.dtype), np.zeros(_FIRST_CAPACITY, np.int32))
        self._switch_slab(_NO_SLAB)
        weakref.finalize(self, kernels.free_large_blobs, self.state).atexit = False

    def reserve(self, count: int, nbytes: int, is_scratch: bool = False) -> None:
        """Make sure that kernels can allocate `count` blobs of `nbytes` in all. Unused room is never touched.

        Scratch blobs lie elsewhere, and need only their ids.
        """
        state = self.state
        if state.high + count > len(self.blobs):
            self._grow(state.high + count)
        if is_scratch:
            return
        needed = min(nbytes + 8 * count, LARGEST_SMALL_BLOB * count)
        if state.slab_used + needed > len(self._slab):
            self._add_slab(needed)

    def _grow(self, needed: int) -> None:
        if needed > MAX_BLOBS:
            raise OutOfMemoryError(f"one service holds at most {MAX_BLOBS} blobs")
        high = self.state.high
        capacity = min(max(4 * needed, self._expected), MAX_BLOBS)
        if self.state.counts_reuse:
            generations = grown(self.generations[:high], capacity)
        else:
            generations = lazy_zeros(capacity, np.int32)
        complete(self._switch_arrays, grown(self.blobs[:high], capacity), generations)

    def _switch_arrays(self, blobs: np.ndarray, generations: np.ndarray) -> None:
        self.state.blobs = blobs
        self.state.generations = generations
        self.blobs = blobs
        self.generations = generations

    def _add_slab(self, needed: int) -> None:
        nbytes = max(2 * needed, _SLAB_BYTES[min(len(self._slabs), 2)])
        slab = lazy_zeros(nbytes, np.uint8, all_huge=len(self._slabs) > 1)
        self._slabs.append(slab)
        complete(self._switch_slab, slab)

    def _switch_slab(self, slab: np.ndarray) -> None:
        self.state.slab = slab
        self.state.slab_used = 0
        self._slab = slab

    def add(self, data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Cut flat uint8 `data` into blobs of the int64 `lengths`. Returns their ids, each with one use."""
        self.reserve(len(lengths), len(data))
        ids = np.empty(len(lengths), np.int32)
        if not kernels.add_blobs(self.state, data, lengths, ids):
            raise OutOfMemoryError(f"no memory for {len(data)} more bytes of data")
        return ids

    def retain(self, ids: np.ndarray) -> None:
        kernels.retain_blobs(self.state, ids)

    def release(self, ids: np.ndarray) -> None:
        kernels.release_blobs(self.state, ids)

    def shrink_if_empty(self) -> None:
        """Give the slabs back once no blob is left in them."""
        state = self.state
        if state.live == 0 and not state.frozen and not state.deferred_frees:
            self._free_cells[:] = 0
            complete(self._switch_slab, _NO_SLAB)
            self._slabs.clear()


def join(blobs: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int64 lengths and the joined bytes of some of the blobs."""
    lengths = np.empty(len(ids), np.int64)
    data = np.empty(kernels.measure_blobs(blobs, ids, lengths), np.uint8)
    kernels.join_blobs(blobs, ids, data)
    return lengths, data
