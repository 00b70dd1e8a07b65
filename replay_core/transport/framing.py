"""Carrying a message and its payload, of any size, over gRPC frames or a socket."""

import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_core.errors import InvalidInputError
from replay_core.storage.buffers import allocate
from replay_core.transport.schema import Frame

Payload = Sequence[np.ndarray]  # flat uint8 arrays, sent back to back
PIECE_BYTES = 2**19
MAX_FRAME_BYTES = 2**23
_MAX_HEAD_BYTES = 2**31 - 1  # protobuf's own limit
_SIZES = struct.Struct("<QQ")
_FIRST_READ = 2**16


def _new_buffer(message_size: int, payload_size: int, limit: int) -> np.ndarray:
    if message_size > _MAX_HEAD_BYTES or message_size + payload_size > limit:
        raise InvalidInputError(f"a message may take {limit} bytes, but this one takes {message_size + payload_size}")
    return allocate(message_size + payload_size)


def to_frames(message: bytes, payload: Payload) -> Iterator[bytes]:
    sizes = {"message_size": len(message), "payload_size": sum(map(len, payload))}
    if sum(sizes.values()) <= PIECE_BYTES:
        yield Frame(piece=b"".join([message, *payload]), **sizes).SerializeToString()  # type: ignore[list-item]
        return
    for part in [memoryview(message), *(array.data for array in payload)]:
        for start in range(0, len(part), PIECE_BYTES):
            yield Frame(piece=part[start : start + PIECE_BYTES].tobytes(), **sizes).SerializeToString()
            sizes = {}


def from_frames(next_frame: Callable[[], bytes], limit: int) -> tuple[bytes, np.ndarray]:
    try:
        frame = Frame.FromString(next_frame())
        piece, size, total = frame.piece, frame.message_size, frame.message_size + frame.payload_size
        if len(piece) == total <= limit:
            return piece[:size], np.frombuffer(piece, np.uint8)[size:]
        buffer, filled = _new_buffer(size, frame.payload_size, limit), 0
        while True:
            if filled + len(piece) > total or not piece:
                raise InvalidInputError("malformed frame: the pieces do not add up to the message")
            buffer[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
            if filled == total:
                return buffer[:size].tobytes(), buffer[size:]
            piece = Frame.FromString(next_frame()).piece
    except DecodeError as error:
        raise InvalidInputError(f"malformed frame: {error}") from None


def send_on(connection: socket.socket, message: bytes, payload: Payload, idle: Callable[[bool], None]) -> None:
    """`idle(progressed)` is called whenever the socket's send timeout passes, and may raise."""
    size = sum(map(len, payload))
    parts: list[Any] = [_SIZES.pack(len(message), size), message, *payload]
    left = _SIZES.size + len(message) + size
    while True:
        try:
            sent = connection.sendmsg(parts, (), getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            sent = 0
        left -= sent
        if not left:
            return
        idle(sent > 0)
        while sent >= len(parts[0]):
            sent -= len(parts.pop(0))
        parts[0] = memoryview(parts[0])[sent:]


def receive_on(connection: socket.socket, limit: int, idle: Callable[[bool], None]) -> tuple[bytes, np.ndarray]:
    """Peers take turns, so a read never runs into the next message."""
    start = b""
    while len(start) < _SIZES.size:
        try:
            part = connection.recv(_FIRST_READ)
        except BlockingIOError:
            idle(False)
            continue
        if not part:
            raise ConnectionResetError("the peer closed the connection")
        start += part
    size, payload_size = _SIZES.unpack_from(start)
    filled = len(start) - _SIZES.size
    if filled == size + payload_size <= limit:
        return start[_SIZES.size : _SIZES.size + size], np.frombuffer(start, np.uint8)[_SIZES.size + size :]
    buffer = _new_buffer(size, payload_size, limit)
    if filled > len(buffer):
        raise InvalidInputError("malformed message: more bytes came than it announced")
    view = buffer.data
    view[:filled] = start[_SIZES.size :]
    while filled < len(buffer):
        try:
            count = connection.recv_into(view[filled:], 0, socket.MSG_WAITALL)
        except BlockingIOError:
            idle(False)
            continue
        if not count:
            raise ConnectionResetError("the peer closed the connection")
        filled += count
        if filled < len(buffer):
            idle(True)
    return buffer[:size].tobytes(), buffer[size:]
