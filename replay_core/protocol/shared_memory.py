"""Anonymous memory files that two processes can map. Linux only.

A Python built against an old C library, as conda-forge's are, lacks `os.memfd_create` and the names of the seals. So
this calls the C library that is there at run time, with the kernel's own numbers.
"""

import ctypes
import errno
import mmap
import os
from typing import BinaryIO

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2


def create_memory_file(size: int) -> BinaryIO:
    """A file of this size that can never shrink. Raises `OSError` where the system has or allows none."""
    import fcntl

    file = os.fdopen(_memfd_create(b"replay-core", _MFD_CLOEXEC | _MFD_ALLOW_SEALING), "r+b", 0)
    try:
        file.truncate(size)
        fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK)
    except BaseException:
        file.close()
        raise
    return file


def _memfd_create(name: bytes, flags: int) -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, "the C library has no memfd_create")
    descriptor: int = create(name, flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def is_safe_to_map(descriptor: int) -> bool:
    """Only memory has seals. Writing to a file that has shrunk, or has run out of huge pages, would be a SIGBUS."""
    import fcntl

    try:
        cannot_shrink = fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
        return bool(cannot_shrink) and os.fstatvfs(descriptor).f_bsize == mmap.PAGESIZE
    except OSError:
        return False
