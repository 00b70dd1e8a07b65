"""One end of a same-host connection: a Unix socket, with shared memory for large replies. Linux only.

The client sends an anonymous memory file along with its first message. It has no name, so it goes with the last
process that has it open. The server only ever writes to it, and requests never pass through it: a client could
change those after they were checked.
"""

import array
import contextlib
import mmap
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.protocol.framing import Payload, new_buffer
from replay_core.protocol.shared_memory import create_memory_file, is_safe_to_map

Idle = Callable[[bool], None]  # called, with whether bytes moved, whenever the socket's timeout passes; may raise
HAS_SAME_HOST = sys.platform == "linux"
SHARED_FROM = 2**17
SHARED_BYTES = 2**26
_SIZES = struct.Struct("<QQ")
_IS_SHARED = 1 << 63  # in the payload's size
_FIRST_READ = 2**16
_BUFFER_BYTES = 2**22
_UNMAPPED = np.empty(0, np.uint8)
# Waking a sleeping process costs more than most requests do. So an end whose peer has been quick polls instead.
_POLL_NS = 1_000_000


class Channel:
    """Peers take turns, so a read never runs into the next message."""

    _polling_until = 0  # one thread of a process polls at a time; unlike a lock, a time runs out after an interrupt

    def __init__(self, connection: socket.socket) -> None:
        from replay_core.protocol.polling import poll_until

        self.socket = connection
        self._poll_until = poll_until
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._file: Any = None  # the memory file: the client's until it is sent, and then the server's
        self._is_offering = False
        self._shared: np.ndarray | None = None  # the client's view of it
        self._outbox = _UNMAPPED  # the server's, as large as its replies have needed
        self._was_quick = False

    def offer_memory(self) -> None:
        """For the client, before its first message. Where that is not allowed, everything goes over the socket."""
        with contextlib.suppress(OSError):
            file = create_memory_file(SHARED_BYTES)
            self._shared = np.frombuffer(mmap.mmap(file.fileno(), SHARED_BYTES, prot=mmap.PROT_READ), np.uint8)
            self._file = file
            self._is_offering = True

    def accept_memory(self) -> None:
        """For the server, before it reads the first message."""
        _, ancillary, _, _ = self.socket.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC)
        for level, kind, data in ancillary:
            for descriptor in array.array("i", data) if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS) else ():
                if is_safe_to_map(descriptor):
                    self._file = os.fdopen(descriptor, "wb", 0)
                else:
                    os.close(descriptor)

    def _share(self, payload: Payload, size: int) -> None:
        if size > len(self._outbox):
            room = min(size + size // 4, SHARED_BYTES)
            os.posix_fallocate(self._file.fileno(), 0, room)  # a lack of memory is then an error, not a SIGBUS
            self._outbox = np.frombuffer(mmap.mmap(self._file.fileno(), room), np.uint8)
        np.concatenate(payload, out=self._outbox[:size])

    def send(self, message: bytes, payload: Payload, idle: Idle) -> None:
        size = sum(map(len, payload))
        ancillary = []
        if self._is_offering:
            ancillary.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._file.fileno())))
        elif self._file is not None and SHARED_FROM <= size <= SHARED_BYTES:
            with contextlib.suppress(OSError):
                self._share(payload, size)
                size |= _IS_SHARED
                payload = ()
        parts: list[Any] = [_SIZES.pack(len(message), size), message, *payload]
        left = sum(map(len, parts))
        while True:
            try:
                sent = self.socket.sendmsg(parts, ancillary, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            if sent and ancillary:
                self.close_file()
                ancillary = []
            left -= sent
            if not left:
                return
            idle(sent > 0)
            while sent >= len(parts[0]):
                sent -= len(parts.pop(0))
            parts[0] = memoryview(parts[0])[sent:]

    def receive(self, limit: int, idle: Idle) -> tuple[bytes, np.ndarray]:
        """A message and its payload. On the client, the payload lasts only until the next message is sent."""
        now = time.monotonic_ns()
        deadline = now + _POLL_NS
        if self._was_quick and now >= Channel._polling_until:
            Channel._polling_until = deadline
            self._poll_until(self.socket.fileno(), deadline)
            Channel._polling_until = 0
        start = b""
        while len(start) < _SIZES.size:
            start += self._read(idle, self.socket.recv, _FIRST_READ)
        self._was_quick = time.monotonic_ns() < deadline
        size, payload_size = _SIZES.unpack_from(start)
        shared = None
        if self._shared is not None and _IS_SHARED <= payload_size <= _IS_SHARED + SHARED_BYTES:
            shared = self._shared[: payload_size - _IS_SHARED]
            payload_size = 0
        filled = len(start) - _SIZES.size
        if filled == size + payload_size <= limit:
            end = _SIZES.size + size
            return start[_SIZES.size : end], np.frombuffer(start, np.uint8)[end:] if shared is None else shared
        buffer = new_buffer(size, payload_size, limit)
        if filled > len(buffer):
            raise InvalidInputError("malformed message: more bytes came than it announced")
        view = buffer.data
        view[:filled] = start[_SIZES.size :]
        while filled < len(buffer):
            filled += self._read(idle, self.socket.recv_into, view[filled:], 0, socket.MSG_WAITALL)
            if filled < len(buffer):
                idle(True)
        return buffer[:size].tobytes(), buffer[size:] if shared is None else shared

    @staticmethod
    def _read(idle: Idle, read: Callable[..., Any], *arguments: Any) -> Any:
        while True:
            try:
                result = read(*arguments)
            except BlockingIOError:
                idle(False)
                continue
            if not result:
                raise ConnectionResetError("the peer closed the connection")
            return result

    def close_file(self) -> None:
        file = self._file
        self._is_offering = False
        self._file = None
        self._outbox = _UNMAPPED
        if file is not None:
            file.close()


def shut(connection: socket.socket) -> None:
    """End a connection even if a forked child has a copy of it, and wake whoever reads from it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
