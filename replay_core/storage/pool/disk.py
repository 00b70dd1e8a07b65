"""Regions in files, for `disk_dir`, and reading blobs from them without waiting for the disk one page at a time.

The files have no names, so the system frees them when the process ends, however it ends.
"""

import math
import mmap
import os
import resource
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.jit import Int32, ReadOnly, Ref, helper, kernel
from replay_core.jit.system import advise
from replay_core.storage.batches.delivery import Found
from replay_core.storage.items.packed import plans_of
from replay_core.storage.items.plans import LayoutPlan, layout_index, refs_of
from replay_core.storage.pool.blobs import Blob
from replay_core.storage.pool.space import Region
from replay_core.storage.steps.spots import ReadPlan, row_at
from replay_core.storage.steps.step_columns import LocatedSteps

Result = TypeVar("Result")

_WILL_NEED = mmap.MADV_WILLNEED
_REMOVE = mmap.MADV_REMOVE
_SYSTEM_PAGE = mmap.PAGESIZE
_ADVISED_AT_ONCE = 2**17  # the system reads no more for one call than the device's read-ahead, which may be this
_PROBED_ITEMS = 4
_READS_AFTER_A_MISS = 16


@kernel
def _punch_hole(address: int, nbytes: int) -> None:
    """Free a file's blocks. A file system that cannot do this keeps them, and they are used again."""
    advise(address, nbytes, _REMOVE)


@helper
def _request_bytes(address: int, nbytes: int) -> None:
    """Have the system start reading them, if they are not in the page cache."""
    end = address + nbytes
    for start in range(address & -_SYSTEM_PAGE, end, _ADVISED_AT_ONCE):
        advise(start, min(end - start, _ADVISED_AT_ONCE), _WILL_NEED)


@helper
def _request_blob(blob: Blob) -> None:
    _request_bytes(blob.address, blob.length)


@kernel
def _request_rows(blobs: ReadOnly[Blob], plan: ReadPlan, lines: ReadOnly[int]) -> None:
    """The rows at the lines' spots, and then their blobs."""
    for are_blobs in range(1 + int(plan.refs_start < plan.row_bytes)):
        last_page = 0
        for start in range(0, len(lines), plan.width):
            for spot in lines.part(start, plan.spot_count):
                row = row_at(plan, spot)
                if are_blobs:
                    for blob_id in row.after(plan.refs_start).cast(np.int32):
                        _request_blob(blobs[blob_id])
                elif (row.address + len(row) - 1) & -_SYSTEM_PAGE != last_page:
                    last_page = (row.address + len(row) - 1) & -_SYSTEM_PAGE
                    _request_bytes(row.address, len(row))


@kernel
def _request_items(
    blobs: ReadOnly[Blob], heads: ReadOnly[Int32], plans: ReadOnly[Ref[LayoutPlan]], layout_of: ReadOnly[Int32]
) -> None:
    for head in heads:
        _request_blob(blobs[head])
    for index in range(len(heads)):
        last = 0
        for blob_id in refs_of(plans[layout_index(layout_of, index)], blobs[heads[index]]):
            if blob_id != last:
                _request_blob(blobs[blob_id])
            last = blob_id


class _FileRegion(Region):
    """A region in an unnamed file."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self._folder = folder
        with tempfile.TemporaryFile(dir=folder, prefix="replay-core-") as file:
            file.truncate(nbytes)
            self._pages = mmap.mmap(file.fileno(), nbytes)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.address = np.frombuffer(self._pages, np.uint8).ctypes.data

    def back(self, start: int, nbytes: int) -> None:
        """Allocate blocks, since a write to a page without any ends the process with SIGBUS if the disk is full."""
        try:
            os.posix_fallocate(self._descriptor, start, nbytes)
        except OSError as error:
            raise _no_room(self._folder, error) from None

    def release(self, start: int, nbytes: int) -> None:
        _punch_hole(self.address + start, nbytes)


def _no_room(folder: Path, error: OSError) -> OutOfMemoryError:
    return OutOfMemoryError(f"the disk of disk_dir={str(folder)!r} takes no more data: {error.strerror}")


class Disk:
    """The folder of a service with `disk_dir`: it gives regions, and asks for data before that is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._wary_reads = 0  # after a miss, so many ask for all their blobs first; threads may race for it harmlessly
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _FileRegion(folder, _SYSTEM_PAGE)
        except OSError as error:
            raise InvalidInputError(f"cannot keep data in disk_dir={str(folder)!r}: {error.strerror}") from None

    def new_region(self, nbytes: int, is_first: bool) -> Region:
        try:
            return _FileRegion(self.folder, nbytes)
        except OSError as error:
            raise _no_room(self.folder, error) from None

    def free_bytes(self) -> float:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:  # the folder is gone, which the next region will report
            return math.inf

    def read(self, found: Found, deliver: Callable[[Found], Result]) -> Result:
        """`deliver`, once the disk has been asked for all that it reads.

        That is a call for each blob, so it is left out while none miss.
        """
        started = _count_disk_reads()
        if not self._wary_reads:
            _request(found, _PROBED_ITEMS)
        if self._wary_reads or _count_disk_reads() != started:
            _request(found, None)
        result = deliver(found)
        self._wary_reads = _READS_AFTER_A_MISS if _count_disk_reads() != started else max(self._wary_reads - 1, 0)
        return result

    def request_steps(self, steps: LocatedSteps) -> None:
        if self._wary_reads:
            _request(steps, None)


def _count_disk_reads() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def _request(found: Found, most: int | None) -> None:
    """Ask for the data of the first `most` items or steps, or of all."""
    if isinstance(found, LocatedSteps):
        plan = found.plan.record
        _request_rows(found.blobs, plan, found.lines[: most and most * plan.width])
    else:
        view = found.select(slice(most))
        _request_items(view.blobs, view.heads, plans_of(view.layouts), view.layout_of)
