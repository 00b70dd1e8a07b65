"""A pool of immutable, reference-counted rows."""

import ctypes
import weakref
from typing import Any

import numpy as np

from replay_core.errors import OutOfMemoryError
from replay_core.kernels import rows as kernels
from replay_core.kernels.rows import ROW, SMALL, StoreState
from replay_core.storage.pages import grown, lazy_zeros
from replay_core.sync import complete

_SLAB_BYTES = (2**16, 2**22, 2**26)  # the last repeats
_MAX_ROWS = 2**31 - 1


class RowStore:
    """Rows never move. The store has no lock: its owner serialises all calls.

    `state.rows` is the address of the row table, which kernels take; `reserve` may change it. While
    `state.counts_reuse` is set, `generations` counts each id's reuses, for those who must tell an id's rows apart.
    """

    def __init__(self, counts_reuse: bool = True, expected: int = 0) -> None:
        """Once it is in use, the row table grows straight to the `expected` rows, which cost nothing until filled."""
        self._expected = min(expected, 2**25)
        self.state = StoreState(high=1, counts_reuse=counts_reuse)
        self.address = ctypes.addressof(self.state)
        self.table, self.generations = np.zeros(1024, ROW), np.zeros(1024, np.int32)
        self.state.generations = self.generations.ctypes.data
        self._free_cells = np.zeros(SMALL // 8 + 1, np.int64)
        self._slabs: list[np.ndarray] = []
        self.state.rows, self.state.free_cells = self.table.ctypes.data, self._free_cells.ctypes.data
        self._current_table = [self.table]
        weakref.finalize(self, _free_large_rows, self.state, self._current_table).atexit = False

    def reserve(self, count: int, nbytes: int) -> None:
        """Make sure that kernels can allocate `count` rows of `nbytes` in all. Unused room is never touched."""
        state = self.state
        if state.high + count > len(self.table):
            if state.high + count > _MAX_ROWS:
                raise OutOfMemoryError(f"one service holds at most {_MAX_ROWS} rows")
            size = min(max(4 * (state.high + count), self._expected), _MAX_ROWS)
            table = grown(self.table[: state.high], size)
            generations = grown(self.generations[: state.high * state.counts_reuse], size)
            complete(self._switch_table, table, generations)
        needed = min(nbytes + 8 * count, SMALL * count)
        if state.slab + needed > state.slab_end:
            size = max(2 * needed, _SLAB_BYTES[min(len(self._slabs), 2)])
            slab = lazy_zeros(size, np.uint8, all_huge=len(self._slabs) > 1)
            self._slabs.append(slab)
            complete(self._switch_slab, slab.ctypes.data, slab.ctypes.data + len(slab) // 8 * 8)

    def _switch_table(self, table: np.ndarray, generations: np.ndarray) -> None:
        self.state.rows = table.ctypes.data
        self.state.generations = generations.ctypes.data
        self.table = self._current_table[0] = table
        self.generations = generations

    def _switch_slab(self, start: int, end: int) -> None:
        self.state.slab = start
        self.state.slab_end = end

    def add(self, data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Cut flat uint8 `data` into rows of the int64 `lengths`. Returns their ids, each with one use."""
        self.reserve(len(lengths), len(data))
        ids = np.empty(len(lengths), np.int32)
        if not kernels.add_rows(self.address, data, lengths, ids):
            raise OutOfMemoryError(f"no memory for {len(data)} more bytes of rows")
        return ids

    def retain(self, ids: np.ndarray) -> None:
        kernels.retain_rows(self.address, ids)

    def release(self, ids: np.ndarray) -> None:
        kernels.release_rows(self.address, ids)

    def shrink_if_empty(self) -> None:
        """Give the slabs back once no row is left in them."""
        state = self.state
        if state.live == 0 and not state.frozen and not state.limbo:
            self._free_cells[:] = 0
            complete(self._switch_slab, 0, 0)
            self._slabs.clear()


def _free_large_rows(state: Any, table: list[np.ndarray]) -> None:
    kernels.free_large_rows(ctypes.addressof(state))


def join(rows: int, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int64 lengths and the joined bytes of some rows of the row table at `rows`."""
    lengths = np.empty(len(ids), np.int64)
    data = np.empty(kernels.measure_rows(rows, ids, lengths), np.uint8)
    kernels.join_rows(rows, ids, data)
    return lengths, data
