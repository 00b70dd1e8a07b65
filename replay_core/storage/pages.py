"""Long-lived arrays that take memory only as they are written, and give it back to the system when dropped."""

import contextlib
import mmap
from typing import Any

import numpy as np

_SMALL_PAGES_BYTES = 2**22


def lazy_zeros(count: int, dtype: Any, all_huge: bool = False) -> np.ndarray:
    """Huge pages speed up random reads but count 2 MiB at a time, so they begin where an array has proved large."""
    nbytes = count * np.dtype(dtype).itemsize
    if nbytes < 2**17 or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(count, dtype)
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot reserve {nbytes} bytes: {error}") from None
    if nbytes > _SMALL_PAGES_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, 0 if all_huge else _SMALL_PAGES_BYTES)
    return np.frombuffer(pages, dtype)


def grown(array: np.ndarray, count: int) -> np.ndarray:
    """`array`, followed by zeros up to `count` entries."""
    larger = lazy_zeros(count, array.dtype)
    larger.view(np.uint8)[: array.nbytes] = array.view(np.uint8)
    return larger
