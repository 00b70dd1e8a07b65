"""The pages of a store: finding free ones, getting more, and giving idle ones back to the system."""

import contextlib
import mmap
from collections.abc import Callable

import numpy as np

from replay_core.errors import OutOfMemoryError
from replay_core.storage.pool.pages import give_back, grown, private_pages
from replay_core.storage.pool.space_kernels import (
    HOLE_BYTES,
    HOLE_LISTS,
    PAGE_BITS,
    PAGE_BYTES,
    Holes,
    RegionBounds,
    SpaceState,
    move_run,
    vacate_holes,
)

_FIRST_REGION_PAGES = 8
_LEAST_REGION_PAGES = 32
_LONG_RUN_PAGES = 4
_MOST_IDLE_PAGES = 16
_SMALL_PAGES_BYTES = 2 * PAGE_BYTES
_RELEASED_AT_ONCE = 4
_SPARSE_BYTES = PAGE_BYTES * 5 // 6


class Region:
    """Pages that are side by side in anonymous memory. They cost nothing until they are used."""

    def __init__(self, nbytes: int, is_first: bool) -> None:
        try:
            self._pages = private_pages(nbytes + PAGE_BYTES)
        except MemoryError as error:
            raise OutOfMemoryError(f"no memory for more data: {error}") from None
        start = np.frombuffer(self._pages, np.uint8).ctypes.data
        self._offset = -start % PAGE_BYTES  # so that a page of ours is one huge page of the system's
        self.address = start + self._offset
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._pages.madvise(mmap.MADV_HUGEPAGE, self._offset + (_SMALL_PAGES_BYTES if is_first else 0))

    def back(self, start: int, nbytes: int) -> None:
        """Make sure that these bytes can be written."""

    def release(self, start: int, nbytes: int) -> None:
        """Give what holds these bytes back to the system."""
        give_back(self._pages, self._offset + start, nbytes)


class Space:
    """The pages of one store.

    A page is *free* if nothing lies in it, and *idle* if it is free but still takes memory or disk.

    Pages are numbered through all regions. One that is always full ends each region, so that no run spans two.
    """

    def __init__(self, new_region: Callable[[int, bool], Region] = Region) -> None:
        self._new_region = new_region
        # A file's idle pages would be written out for nothing, and read in before each write. In memory, a new page
        # must be faulted in, which costs more than filling it.
        self._keeps_idle_pages = new_region is Region
        self.state = SpaceState(holes=np.zeros(HOLE_LISTS, Holes.dtype), hole_room=HOLE_BYTES)
        self._idle_allowed = 0
        self._unmap_all()

    def _unmap_all(self) -> None:
        self.state.cursor = 0
        self.state.limit = 0
        self.state.last_start = -2 * PAGE_BYTES
        self.state.filled = self._filled = np.zeros(0, np.int32)
        self.state.leaving = self._leaving = np.zeros(0, bool)
        self.state.regions = np.zeros(0, RegionBounds.dtype)
        self._backed = np.zeros(0, bool)
        self._regions: dict[tuple[int, int, int], Region] = {}  # by their `RegionBounds`, newest first

    @property
    def nbytes(self) -> int:
        """The bytes of blobs, holes and the run."""
        return self.state.occupied - self.state.vacated

    @property
    def freed_bytes(self) -> int:
        """The bytes of all blobs that have left the pages."""
        return self.state.vacated - self.state.unneeded

    @property
    def gap_bytes(self) -> int:
        """The unused bytes of the pages that are in use."""
        return self.state.used_pages * PAGE_BYTES - self.nbytes

    def reserve(self, nbytes: int) -> None:
        """Make the run longer than `nbytes`."""
        state = self.state
        if state.cursor + nbytes < state.limit:
            return
        move_run(state, state.cursor, state.cursor)
        # Moving on wastes the end of a page, so a new run starts only where it can grow to hold several such requests.
        pages = _pages_for(nbytes + 1)
        wanted = max(pages, min(_pages_for(8 * nbytes), _LONG_RUN_PAGES))
        if self._keeps_idle_pages:
            self._idle_allowed = min(wanted + pages + 1, _MOST_IDLE_PAGES)
        place = self._find_place(nbytes + 1, wanted)
        first = place >> PAGE_BITS
        end = _pages_for(place + nbytes + 1)
        if self._keeps_idle_pages:  # a longer run saves calls like this one
            while end < first + wanted and self._filled[end] == 0 and self._backed[end] == self._backed[end - 1]:
                end += 1
        region, offset = self._locate(first)
        try:
            if not self._backed[first:end].all():
                region.back(offset, (end - first) * PAGE_BYTES)
        except OutOfMemoryError:
            for page in np.flatnonzero(~self._backed[first:end]).tolist():  # it may have got some of them
                region.release(offset + page * PAGE_BYTES, PAGE_BYTES)
            raise
        self._backed[first:end] = True
        start = region.address + offset
        move_run(state, start + place % PAGE_BYTES, start + (end - first) * PAGE_BYTES)

    def _find_place(self, nbytes: int, wanted: int) -> int:
        """Where a new run can start. It prefers idle pages to other free ones, and then where the last run ended."""
        free = self._filled == 0
        last = self._place_of(self.state.cursor)
        for usable in (free & self._backed, free):
            if last is not None and usable[_pages_for(last) : _pages_for(last + nbytes)].all():
                return last
            if (page := usable.tobytes().find(b"\1" * wanted)) >= 0:
                return page << PAGE_BITS
        self._add_region(wanted)
        return len(free) << PAGE_BITS

    def _place_of(self, address: int) -> int | None:
        for start, end, place in self._regions:
            if start <= address < end:
                return place + address - start
        return None

    def _locate(self, page: int) -> tuple[Region, int]:
        """A page's region, and its offset there."""
        place = page << PAGE_BITS
        return next((region, place - first) for (_, _, first), region in self._regions.items() if first <= place)

    def _add_region(self, least_pages: int) -> None:
        known = len(self._filled)
        pages = max(least_pages, known // 2, _LEAST_REGION_PAGES if known else _FIRST_REGION_PAGES)
        region = self._new_region(pages * PAGE_BYTES, not known)
        arrays = [grown(each, known + pages + 1) for each in (self._filled, self._leaving, self._backed)]
        self._filled, self._leaving, self._backed = arrays
        self._filled[-1] = PAGE_BYTES
        bounds = region.address, region.address + pages * PAGE_BYTES, known * PAGE_BYTES
        self._regions = {bounds: region, **self._regions}
        self.state.filled = self._filled
        self.state.leaving = self._leaving
        self.state.regions = np.array(list(self._regions), RegionBounds.dtype)

    @property
    def turnover_bytes(self) -> int:
        """The bytes that may be freed without a look for idle pages, since the next run is likely to take them."""
        return max(self._idle_allowed // 2, 1) * PAGE_BYTES

    def release_idle(self) -> bool:
        """Give back some idle pages, but for those that the next runs may want. Returns whether more are left."""
        excess = int(np.count_nonzero(self._backed)) - self.state.used_pages - self._idle_allowed
        if excess <= 0:
            return False
        idle = np.flatnonzero((self._filled == 0) & self._backed)
        for page in idle[-min(excess, _RELEASED_AT_ONCE) :].tolist():
            region, offset = self._locate(page)
            self._backed[page] = False
            region.release(offset, PAGE_BYTES)
        return excess > _RELEASED_AT_ONCE

    def expect_nothing(self) -> None:
        """Keep no room for blobs to come."""
        move_run(self.state, self.state.cursor, self.state.cursor)
        vacate_holes(self.state, HOLE_BYTES)
        self._idle_allowed = 0

    def unmap_if_unused(self) -> None:
        if self.nbytes == 0 and not self._backed.any():
            self._unmap_all()

    def pages_in_use(self) -> np.ndarray:
        return np.flatnonzero(self._filled)

    def mark_sparsest(self, most_bytes: int, spared_pages: np.ndarray) -> None:
        """Mark as leaving the pages with the fewest bytes in use, as many as hold `most_bytes` together."""
        vacate_holes(self.state, 0)  # or new blobs would come into those pages
        is_sparse = (self._filled > 0) & (self._filled < _SPARSE_BYTES)
        is_sparse[spared_pages] = False
        if (cursor := self._place_of(self.state.cursor)) is not None:  # the run may go on from there
            is_sparse[cursor >> PAGE_BITS] = False
        pages = np.flatnonzero(is_sparse)
        pages = pages[np.argsort(self._filled[pages], kind="stable")]
        self._leaving[pages[np.cumsum(self._filled[pages], dtype=np.int64) <= most_bytes]] = True

    def has_leaving(self) -> bool:
        return bool(self._leaving.any())

    def unmark(self) -> None:
        self._leaving[:] = False
        vacate_holes(self.state, HOLE_BYTES)


def _pages_for(nbytes: int) -> int:
    return -(-nbytes // PAGE_BYTES)
