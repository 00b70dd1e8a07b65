"""Long-lived arrays that take memory only as they are written, and give it back to the system when dropped."""

import contextlib
import mmap
from typing import Any

import numpy as np

_LEAST_MAPPED_BYTES = 2**17
_SMALL_PAGES_BYTES = 2**22


def private_pages(nbytes: int) -> mmap.mmap:
    try:
        if hasattr(mmap, "MAP_PRIVATE"):
            return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        return mmap.mmap(-1, nbytes)
    except OSError as error:
        raise MemoryError(f"cannot reserve {nbytes} bytes: {error}") from None


def give_back(pages: mmap.mmap, start: int, nbytes: int) -> None:
    """Let the system have whole pages of `private_pages`. Each then holds what it held, or zeros."""
    if hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):  # the process may have locked its memory
            pages.madvise(mmap.MADV_DONTNEED, start, nbytes)


def lazy_zeros(count: int, dtype: Any, tail: int = 0) -> np.ndarray:
    """An array of zeros that takes memory only as it is written.

    Huge pages speed up random reads but count 2 MiB at a time, so they begin where an array has proved large.
    The last `tail` entries are written from the start, however few of the others are, and count as an array apart.
    """
    nbytes = count * np.dtype(dtype).itemsize
    if nbytes < _LEAST_MAPPED_BYTES or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(count, dtype)
    pages = private_pages(nbytes)
    tail_bytes = tail * np.dtype(dtype).itemsize
    huge_bytes = nbytes - _SMALL_PAGES_BYTES - (tail_bytes if tail_bytes <= _SMALL_PAGES_BYTES else 0)
    if huge_bytes > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, _SMALL_PAGES_BYTES, huge_bytes)
    return np.ndarray(count, dtype, pages)


def give_back_if_zeros(array: np.ndarray, start: int, count: int) -> None:
    """Give back a part of `lazy_zeros`, if it is all zeros. It must be whole pages of the system's."""
    if isinstance(array.base, mmap.mmap) and not array[start : start + count].view(np.int64).any():
        give_back(array.base, start * array.itemsize, count * array.itemsize)


def grown(array: np.ndarray, count: int) -> np.ndarray:
    """`array`, followed by zeros up to `count` entries."""
    larger = lazy_zeros(count, array.dtype)
    larger.view(np.uint8)[: array.nbytes] = array.view(np.uint8)
    return larger
