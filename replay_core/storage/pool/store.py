"""A store of immutable, reference-counted blobs: a writer's own, or the one that all tables of a service share."""

import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.storage.pool import blobs as kernels
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB, Blob, Pin, StoreState
from replay_core.storage.pool.pages import give_back_if_zeros, grown
from replay_core.storage.pool.space import Space
from replay_core.storage.pool.space_kernels import PAGE_BYTES

if TYPE_CHECKING:
    from replay_core.storage.pool.disk import Disk

MAX_BLOBS = 2**31 - 1
_NO_PIN = Pin()  # no blob was born before it began
_NO_PAGES = np.empty(0, np.int64)
_FIRST_CAPACITY = 1024
_GAPS_ALLOWED = 3 * PAGE_BYTES
_MOST_VAIN_SWEEPS = 3  # one may only seem so, because a run was given up meanwhile
_SWEPT_AT_ONCE = 2**15  # ids
_FREED_AT_ONCE = 2**15
_LISTED_AT_ONCE = 2**15  # ids; their records are whole pages of the system's
_LEAST_IDS_RETURNED = 2**17
_VACATED_A_PIECE = 2**15  # bytes


@dataclass
class _Sweep:
    """A pass through a store's ids that moves blobs out of the sparsest pages."""

    gaps_before: int
    freed_before: int
    moved: int = 0
    next_id: int = 1
    moved_at: int = 0  # on the store's clock, after the last move


class BlobStore:
    """Blobs, and the memory under them. It has no lock: its owner serialises all calls but `unpin` and `pieces_owed`.

    `blobs` has each id's address and length, and `reserve` may replace it. While `state.counts_reuse` is set, `births`
    has another time for each blob that an id has named, and for each change of one.

    Only `tidy` moves blobs. A writer's store calls it in `reserve`, and a service between its calls.
    """

    def __init__(
        self, *, of_service: bool = False, expected: int = 0, in_order: bool = False, disk_dir: Path | None = None
    ) -> None:
        """Once it is in use, `blobs` grows straight to the `expected` number. Ids cost nothing until they are used.

        `in_order` says that blobs leave about as they came.
        """
        self._of_service = of_service
        self._expected = min(expected, 2**25)
        self._in_order = in_order
        self.disk = None if disk_dir is None else _open_disk(disk_dir)
        self.space = Space() if self.disk is None else Space(self.disk.new_region)
        self.state = StoreState(
            high=1,
            counts_reuse=not of_service,
            refills=self.disk is None,
            space=self.space.state,
            largest_in_pages=2**31 if of_service else LARGEST_SMALL_BLOB,
            newest_pin=_NO_PIN,
        )
        self.state.blobs = self.blobs = np.zeros(_FIRST_CAPACITY, Blob.dtype)
        self.state.births = self.births = np.zeros(_FIRST_CAPACITY, np.int64)
        self._readers: set[object] = set()
        self._pins: list[tuple[object, Pin]] = []  # with their readers, oldest first, until `free_deferred` is done
        self._saver: object = None  # the reader that is a save
        self._most_live = 0  # since the free ids were last listed
        self._tidy_at = PAGE_BYTES  # the count of vacated bytes from which `tidy` may have work
        self._sweep: _Sweep | None = None
        self._pages_in_save = _NO_PAGES  # a save that is under way pins blobs there, so a sweep cannot empty them
        self._vain_sweeps = 0  # since the gaps became many
        self._stubborn_gaps = 0  # bytes that sweeps could not close
        weakref.finalize(self, kernels.free_large_blobs, self.state).atexit = False

    def reserve(self, count: int, nbytes: int) -> None:
        """Make sure that kernels can allocate `count` blobs of `nbytes` in all. Unused room is never touched."""
        if not self._of_service:
            nbytes = min(nbytes, LARGEST_SMALL_BLOB * count)
            while self.pieces_owed() and self.tidy():
                pass
        self.reserve_ids(count)
        self.space.reserve(nbytes)
        self._most_live = max(self._most_live, self.state.live + count)

    def reserve_ids(self, count: int) -> None:
        high = self.state.high
        if high + count <= len(self.blobs):
            return
        if high + count > MAX_BLOBS:
            raise OutOfMemoryError(f"one service holds at most {MAX_BLOBS} blobs")
        capacity = min(max(4 * (high + count), self._expected), MAX_BLOBS)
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

    def expect_mixed_blobs(self) -> None:
        """Note that blobs will differ in length.

        If they leave in order, whole pages empty by themselves, and refilling some holes would stop that.
        """
        if self._in_order:
            self.state.refills = False

    def pin(self, reader: object) -> None:
        """Keep the blobs that are now live, and their records in today's `blobs`, fit to read until `unpin`.

        A reader that comes back for newer blobs pins again.
        """
        state = self.state
        state.clock += 1
        pin = Pin(began=state.clock)
        self._readers.add(reader)
        self._pins.append((reader, pin))
        state.newest_pin = pin
        state.is_pinned = True

    def pin_for_save(self, reader: object) -> None:
        """`pin`, for a checkpoint. It may last long, so tidying goes on around the pages that it reads."""
        self.pin(reader)
        self.state.counts_reuse = True
        self._saver = reader
        self._spare(self.space.pages_in_use())

    def _spare(self, pages: np.ndarray) -> None:
        """Begin compaction anew, without these pages."""
        self._pages_in_save = pages
        self._stubborn_gaps = 0
        self._vain_sweeps = 0
        self.space.unmark()
        self._sweep = None

    def unpin(self, reader: object) -> None:
        """End all the reader's pins. It takes effect at the next `free_deferred`."""
        self._readers.discard(reader)

    def free_deferred(self) -> bool:
        """Free some of the dead blobs that no reader can have any more. Returns whether more are left."""
        if not self._pins:
            return False
        state = self.state
        readers = self._readers.copy()
        if self._saver is not None and self._saver not in readers:
            self._spare(_NO_PAGES)
            self._saver = None
        newest = _NO_PIN
        allowed = _FREED_AT_ONCE
        for reader, pin in self._pins:
            if reader in readers:
                newest = pin
            elif pin.first_deferred:
                allowed -= kernels.free_deferred(state, pin, newest, allowed)
        state.newest_pin = newest
        state.is_pinned = newest is not _NO_PIN
        self._pins = [(reader, pin) for reader, pin in self._pins if reader in readers or pin.first_deferred]
        return allowed == 0

    def pieces_owed(self) -> int:
        """How often to call `tidy`, so that it keeps pace with the bytes that are freed. Any thread may ask."""
        overdue = self.space.state.vacated - self._tidy_at
        if overdue < 0:
            return 0
        return 1 + overdue // _VACATED_A_PIECE

    def tidy(self) -> bool:
        """Do a short piece of the work that gives unused memory back. Returns whether more is left."""
        has_more = any([self.free_deferred(), self._return_ids(), self._compact(), self.space.release_idle()])
        self._tidy_at = self.space.state.vacated
        if not has_more and self._sweep is None:
            self._tidy_at += self.space.turnover_bytes
        if not has_more and not self.state.is_pinned:
            self.space.unmap_if_unused()
        return has_more

    def _return_ids(self) -> bool:
        """Once most ids are free, give back the memory of those in a row. Returns whether more are to be looked at."""
        state = self.state
        self._most_live = max(self._most_live, state.live)
        if not state.unlisted_below:
            if self._most_live < 4 * state.live + _LEAST_IDS_RETURNED or state.deferred:
                return False
            self._most_live = state.live
            kernels.list_free_ids(state, state.high % _LISTED_AT_ONCE, True)
        else:
            kernels.list_free_ids(state, _LISTED_AT_ONCE, False)
            give_back_if_zeros(self.blobs, state.unlisted_below, _LISTED_AT_ONCE)
        return state.unlisted_below > 0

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
        if any(pin.began <= sweep.moved_at for reader, pin in self._pins if reader is not self._saver):
            return False  # that reader may still have the old bytes of blobs that have moved
        freed_by_others = self.space.freed_bytes - sweep.freed_before - sweep.moved  # all of which may be new gaps
        if self.space.gap_bytes - freed_by_others >= sweep.gaps_before - PAGE_BYTES // 8:
            self._vain_sweeps += 1
        self._stubborn_gaps = self.space.gap_bytes if self._vain_sweeps >= _MOST_VAIN_SWEEPS else 0
        self.space.unmark()
        self._sweep = None
        return self._has_many_gaps()

    def _sweep_on(self, sweep: _Sweep) -> None:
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

    def _has_many_gaps(self) -> bool:
        gaps = self.space.gap_bytes
        nbytes = self.space.nbytes
        self._stubborn_gaps = min(self._stubborn_gaps, gaps)
        if gaps > _GAPS_ALLOWED + max(nbytes // 4, self._stubborn_gaps + nbytes // 16):
            return True
        self._vain_sweeps = 0
        return False


def _open_disk(folder: Path) -> "Disk":
    if sys.platform != "linux":
        raise InvalidInputError("disk_dir= works only on Linux")
    from replay_core.storage.pool.disk import Disk  # only programs with a disk compile its kernels

    return Disk(folder)
