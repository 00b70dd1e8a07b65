"""The arrays behind a table's kernels, sized for a capacity and filled by `relink`."""

import ctypes
import itertools

import numpy as np

from replay_core.engine.selectors import SELECTORS, Selector
from replay_core.kernels.records import MIN_HEAP, PRIORITIZED, TOUCHED, SelectorState
from replay_core.storage.pages import lazy_zeros


def _level_addresses(array: np.ndarray, sizes: list[int], stride: int) -> np.ndarray:
    start = array.ctypes.data + -array.ctypes.data % 64  # a block of children is then one cache line
    return np.array([start + stride * offset for offset in itertools.accumulate(sizes[:-1], initial=0)], np.int64)


class SelectorIndex:
    def __init__(self, selector: Selector, capacity: int) -> None:
        self.state = SelectorState(kind=SELECTORS.index(type(selector)), exponent=getattr(selector, "exponent", 0.0))
        self.address = ctypes.addressof(self.state)
        if self.state.kind == PRIORITIZED:
            sizes = [-(-capacity // 8) * 8]
            while sizes[-1] > 8:
                sizes.append(-(-sizes[-1] // 64) * 8)
            self._nodes, self._touched = lazy_zeros(sum(sizes) + 8, np.float64), np.empty(TOUCHED, np.int32)
            self._levels = _level_addresses(self._nodes, sizes, 8)
            self.state.levels, self.state.depth = self._levels.ctypes.data, len(sizes)
            self.state.touched = self._touched.ctypes.data
        elif self.state.kind >= MIN_HEAP:
            self._heap = np.zeros((2, capacity), np.int32)
            self.state.heap, self.state.places = self._heap[0].ctypes.data, self._heap[1].ctypes.data


class Indexes:
    def __init__(self, sampler: Selector, remover: Selector, capacity: int) -> None:
        self.sampler, self.remover = SelectorIndex(sampler, capacity), SelectorIndex(remover, capacity)
        self.bucket_bits = max(capacity - 3, 1).bit_length()
        self.buckets = lazy_zeros(1 << self.bucket_bits, np.int32)
        counts = [-(-capacity // 16)]
        while counts[-1] > 1:
            counts.append(-(-counts[-1] // 16))
        sizes = [-(-count // 16) * 16 for count in counts]
        self._bounds = np.full(2 * sum(sizes) + 8, -np.inf)
        self.bound_levels = _level_addresses(self._bounds, sizes, 16)
