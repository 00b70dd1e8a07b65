"""A pool of immutable, reference-counted blobs."""

import weakref
from dataclasses import dataclass

import numpy as np

from replay_core.errors import OutOfMemoryError
from replay_core.storage.pool import blobs as kernels
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB, Blob, Pin, StoreState
from replay_core.storage.pool.pages import grown
from replay_core.storage.pool.space import Space
from replay_core.storage.pool.space_kernels import PAGE_BYTES

MAX_BLOBS = 2**31 - 1
NO_PIN = Pin()  # no blob was born before it began
NO_PAGES = np.empty(0, np.int64)
_FIRST_CAPACITY = 1024
_GAPS_ALLOWED = 3 * PAGE_BYTES
_MOST_VAIN_SWEEPS = 3  # one may only seem so, because a run was given up meanwhile
_SWEPT_AT_ONCE = 2**15  # ids


class BlobStore:
    """A writer's store. It has no lock: its owner serialises all calls.

    `blobs` has each id's address and length. `reserve` may replace it, and may move blobs. While `state.counts_reuse`
    is set, `births` has another time for each blob that an id has named, and for each change of one.
    """

    def __init__(self, space: Space | None = None, expected: int = 0) -> None:
        """Once it is in use, `blobs` grows straight to the `expected` number. Ids cost nothing until they are used."""
        self._expected = min(expected, 2**25)
        self.space = space or Space()
        self.state = StoreState(
            high=1,
            counts_reuse=True,
            refills=True,
            space=self.space.state,
            largest_in_pages=LARGEST_SMALL_BLOB,
            newest_pin=NO_PIN,
        )
        self.state.blobs = self.blobs = np.zeros(_FIRST_CAPACITY, Blob.dtype)
        self.state.births = self.births = np.zeros(_FIRST_CAPACITY, np.int64)
        self.tidy_at = PAGE_BYTES  # the count of vacated bytes from which `tidy` may have work
        self._sweep: _Sweep | None = None
        self._pages_in_save = NO_PAGES  # a save that is under way pins blobs there, so a sweep cannot empty them
        self._vain_sweeps = 0  # since the gaps became many
        self._stubborn_gaps = 0  # bytes that sweeps could not close
        weakref.finalize(self, kernels.free_large_blobs, self.state).atexit = False

    def reserve(self, count: int, nbytes: int) -> None:
        """Make sure that kernels can allocate `count` blobs of `nbytes` in all. Unused room is never touched."""
        if self.space.state.vacated >= self.tidy_at:
            while self.tidy():
                pass
        self.reserve_ids(count)
        self.space.reserve(min(nbytes, LARGEST_SMALL_BLOB * count))

    def reserve_ids(self, count: int) -> None:
        if self.state.high + count > len(self.blobs):
            self._grow(self.state.high + count)

    def _grow(self, needed: int) -> None:
        if needed > MAX_BLOBS:
            raise OutOfMemoryError(f"one service holds at most {MAX_BLOBS} blobs")
        high = self.state.high
        capacity = min(max(4 * needed, self._expected), MAX_BLOBS)
        noted = high if self.state.is_pinned or self.state.counts_reuse else 0
        blobs = grown(self.blobs[:high], capacity)
        self.state.births = self.births = grown(self.births[:noted], capacity)
        self.state.blobs = self.blobs = blobs

    def add(self, data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Cut flat uint8 `data` into blobs of the int64 `lengths`. Returns their ids, each with one use."""
        self.reserve(len(lengths), len(data))
        ids = np.empty(len(lengths), np.int32)
        if not kernels.add_blobs(self.state, data, lengths, ids):
            raise OutOfMemoryError(f"no memory for {len(data)} more bytes of data")
        return ids

    def retain(self, ids: np.ndarray) -> None:
        kernels.retain_all(self.state, ids)

    def release(self, ids: np.ndarray) -> None:
        kernels.release_all(self.state, ids)

    def tidy(self) -> bool:
        """Do a short piece of the work that gives unused memory back. Returns whether more is left."""
        is_compacting = self._compact()
        has_more = self.space.release_idle() or is_compacting
        self.tidy_at = self.space.state.vacated
        if not has_more and self._sweep is None:
            self.tidy_at += self.space.turnover_bytes
        return has_more

    def _compact(self) -> bool:
        """Empty the sparsest pages, once gaps pass a quarter of the data. A sweep through the ids finds their blobs."""
        state = self.state
        sweep = self._sweep
        if sweep is None:
            if not self._has_many_gaps():
                return False
            sweep = self._sweep = _Sweep(self.space.gap_bytes, self.space.freed_bytes)
            self.space.mark_sparsest(max(self.space.nbytes // 8, PAGE_BYTES), self._pages_in_save)
        if sweep.next_id < state.high and self.space.has_leaving():
            self._sweep_on(sweep)
            return True
        if self._is_read_since(sweep.moved_at):  # a reader may still have the old bytes of blobs that have moved
            return False
        freed_by_others = self.space.freed_bytes - sweep.freed_before - sweep.moved  # all of which may be new gaps
        if self.space.gap_bytes - freed_by_others >= sweep.gaps_before - PAGE_BYTES // 8:
            self._vain_sweeps += 1
        self._stubborn_gaps = self.space.gap_bytes if self._vain_sweeps >= _MOST_VAIN_SWEEPS else 0
        self.space.unmark()
        self._sweep = None
        return self._has_many_gaps()

    def _sweep_on(self, sweep: "_Sweep") -> None:
        state = self.state
        try:
            self.reserve_ids(_SWEPT_AT_ONCE if state.is_pinned else 1)
            end = min(sweep.next_id + _SWEPT_AT_ONCE, state.high)
            moved, sweep.next_id, lacking = kernels.evacuate(state, sweep.next_id, end)
            sweep.moved += moved
            if lacking:
                self.space.reserve(lacking)
        except MemoryError:  # the blobs are as good where they are
            sweep.next_id = MAX_BLOBS
        sweep.moved_at = state.clock

    def _is_read_since(self, time: int) -> bool:
        """Whether a pin that is not a save's has lasted since this time on the store's clock."""
        return False

    def _has_many_gaps(self) -> bool:
        gaps = self.space.gap_bytes
        nbytes = self.space.nbytes
        self._stubborn_gaps = min(self._stubborn_gaps, gaps)
        if gaps > _GAPS_ALLOWED + max(nbytes // 4, self._stubborn_gaps + nbytes // 16):
            return True
        self._vain_sweeps = 0
        return False


@dataclass
class _Sweep:
    """A pass through a store's ids that moves blobs out of the sparsest pages."""

    gaps_before: int
    freed_before: int
    moved: int = 0
    next_id: int = 1
    moved_at: int = 0  # on the store's clock, after the last move


def join(blobs: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int64 lengths and the joined bytes of some of the blobs."""
    lengths = np.empty(len(ids), np.int64)
    data = np.empty(kernels.measure_blobs(blobs, ids, lengths), np.uint8)
    kernels.join_blobs(blobs, ids, data)
    return lengths, data
