"""The memory file through which a same-host connection gets its large replies. Linux only.

The client makes the file, and sends it with a byte of its own before the greeting. It has no name, so it goes with the
last process that has it open. The server only ever writes to it, and requests never pass through it: a client could
change those after they were checked.

A Python built against an old C library, as conda-forge's are, lacks `os.memfd_create` and the names of the seals. So
this calls the C library that is there at run time, with the kernel's own numbers.
"""

import contextlib
import ctypes
import mmap
import os
import socket
import struct
import sys
from typing import BinaryIO

import numpy as np

HAS_SAME_HOST = sys.platform == "linux"
SHARED_BYTES = 2**26
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2


def offer(connection: socket.socket) -> np.ndarray | None:
    """Send a new file that can never shrink, and return a view of it. None where the system has or allows none."""
    import fcntl

    with contextlib.suppress(OSError, AttributeError, ValueError):  # the last is for a descriptor of -1
        descriptor = ctypes.CDLL(None).memfd_create(b"replay-core", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        with os.fdopen(descriptor, "r+b", 0) as file:
            file.truncate(SHARED_BYTES)
            fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK)
            view = np.frombuffer(mmap.mmap(descriptor, SHARED_BYTES, prot=mmap.PROT_READ), np.uint8)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            connection.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)
            return view
    connection.send(b"\0", socket.MSG_NOSIGNAL)
    return None


def accept(connection: socket.socket) -> BinaryIO | None:
    """The file that the client has offered, if it is safe to map."""
    _, ancillary, _, _ = connection.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    for level, kind, data in ancillary:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS) and data:
            (descriptor,) = struct.unpack("i", data)
            if _is_safe_to_map(descriptor):
                return os.fdopen(descriptor, "wb", 0)
            os.close(descriptor)
    return None


def _is_safe_to_map(descriptor: int) -> bool:
    """Whether a file is memory, of ordinary pages, that cannot shrink. Writing to any other could be a SIGBUS."""
    import fcntl

    try:
        cannot_shrink = fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
        return bool(cannot_shrink) and os.fstatvfs(descriptor).f_bsize == mmap.PAGESIZE
    except OSError:
        return False


def map_for_writing(file: BinaryIO, size: int) -> np.ndarray:
    os.posix_fallocate(file.fileno(), 0, size)  # a lack of memory is then an error, not a SIGBUS
    return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
