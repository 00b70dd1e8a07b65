"""The store that all tables of a service share. Its blobs can be read without the engine's lock, while pinned."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.storage.pool import blobs as kernels
from replay_core.storage.pool.blobs import Pin
from replay_core.storage.pool.pages import give_back_if_zeros
from replay_core.storage.pool.space import Space
from replay_core.storage.pool.store import NO_PAGES, NO_PIN, BlobStore

if TYPE_CHECKING:
    from replay_core.storage.pool.disk import Disk

_FREED_AT_ONCE = 2**15
_LISTED_AT_ONCE = 2**15  # ids; their records are whole pages of the system's
_LEAST_IDS_RETURNED = 2**17
_VACATED_A_PIECE = 2**15  # bytes


class ServiceStore(BlobStore):
    """The store of a service, which readers can pin.

    All its blobs lie in pages, and only `tidy` moves them. Every call but `unpin` needs the engine's lock.
    """

    def __init__(self, expected: int, in_order: bool, disk_dir: Path | None) -> None:
        """`in_order` says that blobs leave about as they came."""
        self.disk = None if disk_dir is None else _disk(disk_dir)
        super().__init__(None if self.disk is None else Space(self.disk.new_region), expected)
        self.state.refills = self.disk is None
        self._in_order = in_order
        self.state.counts_reuse = False
        self.state.largest_in_pages = 2**31
        self._readers: set[object] = set()
        # With their readers, oldest first; `free_deferred` drops those that have ended.
        self._pins: list[tuple[object, Pin]] = []
        self._saver: object = None  # the reader that is a save
        self._most_live = 0  # since the free ids were last listed
        self._space_state = self.space.state

    def reserve(self, count: int, nbytes: int) -> None:
        self.reserve_ids(count)
        self.space.reserve(nbytes)
        self._most_live = max(self._most_live, self.state.live + count)

    def expect_mixed_blobs(self) -> None:
        """If those leave in order, whole pages empty by themselves, and refilling some holes would stop that."""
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
            self._spare(NO_PAGES)
            self._saver = None
        newest = NO_PIN
        allowed = _FREED_AT_ONCE
        for reader, pin in self._pins:
            if reader in readers:
                newest = pin
            elif pin.first_deferred:
                allowed -= kernels.free_deferred(state, pin, newest, allowed)
        state.newest_pin = newest
        state.is_pinned = newest is not NO_PIN
        self._pins = [(reader, pin) for reader, pin in self._pins if reader in readers or pin.first_deferred]
        return allowed == 0

    def _is_read_since(self, time: int) -> bool:
        return any(pin.began <= time for reader, pin in self._pins if reader is not self._saver)

    def pieces_owed(self) -> int:
        """How often to call `tidy`, so that it keeps pace with the bytes that are freed. Any thread may ask."""
        overdue = self._space_state.vacated - self.tidy_at
        if overdue < 0:
            return 0
        return 1 + overdue // _VACATED_A_PIECE

    def tidy(self) -> bool:
        has_more = any([self.free_deferred(), self._return_ids(), super().tidy()])
        if has_more:
            self.tidy_at = self._space_state.vacated
        elif not self.state.is_pinned:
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


def _disk(folder: Path) -> "Disk":
    if sys.platform != "linux":
        raise InvalidInputError("disk_dir= works only on Linux")
    from replay_core.storage.pool.disk import Disk  # only programs with a disk compile its kernels

    return Disk(folder)
