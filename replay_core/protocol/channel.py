"""Messages over a Unix socket or direct TCP: two uint64 sizes, the message, and its payload.

If the top bit of a reply's second size is set, the payload is in the connection's shared memory instead.
"""

import contextlib
import select
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from replay_core.errors import InvalidInputError, ReplayError
from replay_core.protocol.shared_memory import SHARED_BYTES, map_for_writing
from replay_core.storage.pool.buffers import allocate
from replay_core.waiting import TICK

if sys.platform == "linux":
    from replay_core.protocol.polling import poll_until

Payload = Sequence[np.ndarray]  # flat uint8 arrays, sent back to back
Watch = Callable[[float], None]  # called each tick of a transfer or a silence, with when bytes last moved; may raise
SIZES = struct.Struct("<QQ")
NO_PAYLOAD = np.empty(0, np.uint8)
SHARED_FROM = 2**14  # bytes of payload
_IS_SHARED = 1 << 63
_MOST_MESSAGE_BYTES = 2**31 - 1
_FIRST_READ = 2**16
_JOIN_BELOW = 2**16
_UNIX_BUFFER_BYTES = 2**22
_WAIT_FOR_ALL = getattr(socket, "MSG_WAITALL", 0)
_MORE_FOLLOWS = getattr(socket, "MSG_MORE", 0)  # or the peer wakes for the head alone, and sleeps again
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# Waking a sleeping process costs more than most requests do. So on Linux, an end whose peer has been quick polls.
_POLL_SECONDS = 0.001 if sys.platform == "linux" else 0.0
# A peer that vanishes is given up after 30 s, as over gRPC. Each system has some of these names.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 30_000,
}


class LinkDown(Exception):
    """The connection failed; a new one may work."""


def link_error(error: OSError) -> Exception:
    """A `LinkDown` for a socket's error.

    What a `Watch` or a signal's handler has raised stays as it is. Only the system's errors have a number.
    """
    return error if isinstance(error, ReplayError) or error.errno is None else LinkDown(str(error))


def check_sizes(message_size: int, payload_size: int, limit: int) -> None:
    if message_size > _MOST_MESSAGE_BYTES or message_size + payload_size > limit:
        raise InvalidInputError(f"a message may take {limit} bytes, but this one takes {message_size + payload_size}")


def tune(connection: socket.socket) -> None:
    """Give a socket the options that both ends use."""
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def shut(connection: socket.socket) -> None:
    """End a connection even if a forked child has a copy of it, and wake whoever reads from it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # a TLS socket's own method would first turn TLS off


def _stay(since: float) -> None:
    """The `Watch` of an end that waits for as long as its peer stays connected."""


class Channel:
    """One end of a connection over a stream socket, which may speak TLS.

    Peers take turns, so a read never runs into the next message. `send` and `receive` raise `LinkDown` if the
    connection fails. If the socket blocks, `watch` is called only as often as the system's own timeout passes.

    Attributes:
        inbox: A client's view of the shared memory. A payload there lasts only until the next `send`.
        memory_file: That memory, as the server has it.
    """

    _polling_until = 0.0  # one thread of a process polls at a time

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.inbox: np.ndarray | None = None
        self.memory_file: BinaryIO | None = None
        self._outbox = NO_PAYLOAD  # the server's view of that file, as large as its replies have needed
        self._is_tls = isinstance(connection, ssl.SSLSocket)
        self._send_flags = 0 if self._is_tls else getattr(socket, "MSG_NOSIGNAL", 0)
        self._moved_at = time.monotonic()
        self._was_quick = False

    def send(self, message: bytes, payload: Payload, watch: Watch = _stay) -> None:
        size = sum(map(len, payload))
        if SHARED_FROM <= size <= SHARED_BYTES and self._share(payload, size):
            self._write(SIZES.pack(len(message), size | _IS_SHARED) + message, watch)
        elif size < _JOIN_BELOW:
            self._write(b"".join([SIZES.pack(len(message), size), message, *payload]), watch)  # type: ignore[list-item]
        else:
            self._write(SIZES.pack(len(message), size) + message, watch, 0 if self._is_tls else _MORE_FOLLOWS)
            for part in payload:
                self._write(part, watch)

    def _share(self, payload: Payload, size: int) -> bool:
        """Copy a payload into shared memory, if there is any."""
        if self.memory_file is None:
            return False
        if size > len(self._outbox):
            try:
                self._outbox = map_for_writing(self.memory_file, min(size + size // 4, SHARED_BYTES))
            except OSError:
                return False
        np.concatenate(payload, out=self._outbox[:size])
        return True

    def _write(self, data: Any, watch: Watch, flags: int = 0) -> None:
        self._moved_at = time.monotonic()
        while len(data):
            try:
                sent = self.socket.send(data, self._send_flags | flags)
            except _NOT_YET as error:
                self.await_socket(not isinstance(error, ssl.SSLWantReadError), watch)
                continue
            except OSError as error:
                raise link_error(error) from None
            self._moved_at = time.monotonic()
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            watch(self._moved_at)

    def receive(self, limit: int, may_poll: bool = False, watch: Watch = _stay) -> tuple[bytes, np.ndarray]:
        """A message and its payload, of up to `limit` bytes in all."""
        now = time.monotonic()
        end = now + _POLL_SECONDS
        if may_poll and self._was_quick and now >= Channel._polling_until:
            Channel._polling_until = end
            poll_until(self.socket.fileno(), int(end * 1e9))
            Channel._polling_until = 0.0
        start = self._read(watch, self.socket.recv, _FIRST_READ)
        while len(start) < SIZES.size:
            start += self._read(watch, self.socket.recv, _FIRST_READ)
        self._was_quick = self._moved_at < end
        size, payload_size = SIZES.unpack_from(start)
        payload = NO_PAYLOAD
        if _IS_SHARED <= payload_size <= _IS_SHARED + SHARED_BYTES and self.inbox is not None:
            payload = self.inbox[: payload_size - _IS_SHARED]
            payload_size = 0
        split = SIZES.size + size
        if len(start) - SIZES.size == size + payload_size <= limit:
            return start[SIZES.size : split], np.frombuffer(start, np.uint8, -1, split) if payload_size else payload
        check_sizes(size, payload_size, limit)
        buffer = allocate(size + payload_size)
        self._fill(buffer.data, memoryview(start)[SIZES.size :], watch)
        return buffer[:size].tobytes(), buffer[size:] if payload_size else payload

    def _fill(self, buffer: memoryview, start: memoryview, watch: Watch) -> None:
        """Read the rest of a message, whose `start` has come."""
        filled = len(start)
        if filled > len(buffer):
            raise InvalidInputError("malformed message: more bytes came than it announced")
        buffer[:filled] = start
        flags = _WAIT_FOR_ALL if self.socket.gettimeout() is None and not self._is_tls else 0
        watched_at = self._moved_at
        while filled < len(buffer):
            if self._moved_at - watched_at > TICK:
                watched_at = self._moved_at
                watch(watched_at)
            filled += self._read(watch, self.socket.recv_into, buffer[filled:], 0, flags)

    def _read(self, watch: Watch, read: Callable[..., Any], *arguments: Any) -> Any:
        while True:
            try:
                result = read(*arguments)
            except _NOT_YET as error:
                self.await_socket(isinstance(error, ssl.SSLWantWriteError), watch)
                continue
            except OSError as error:
                raise link_error(error) from None
            if not result:
                raise LinkDown("the peer closed the connection")
            self._moved_at = time.monotonic()
            return result

    def await_socket(self, for_writing: bool, watch: Watch) -> bool:
        """Wait up to a tick for the socket, unless it has just done so itself. Returns whether it is ready."""
        if self.socket.gettimeout() == 0 and _is_ready(self.socket, for_writing):
            return True
        watch(self._moved_at)
        return False

    def close(self) -> None:
        shut(self.socket)
        self.socket.close()
        self._outbox = NO_PAYLOAD
        if self.memory_file is not None:
            self.memory_file.close()


def _is_ready(connection: socket.socket, for_writing: bool) -> bool:
    if sys.platform == "win32":  # it has no `poll`, and elsewhere `select` takes only low descriptors
        own = [connection]
        return any(select.select([] if for_writing else own, own if for_writing else [], own, TICK))
    poller = select.poll()
    poller.register(connection, select.POLLOUT if for_writing else select.POLLIN)
    return bool(poller.poll(1000 * TICK))
