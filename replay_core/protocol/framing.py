"""Carrying a message and its payload, of any size, in gRPC's frames.

A message of `replay.proto` is one `Frame`, which ends of every protocol can read. Any other starts with `MARK`, and so
does its first frame. Then come its two sizes, itself and its payload, in as many frames as they need.
"""

from collections.abc import Iterator

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.protocol.channel import NO_PAYLOAD, SIZES, LinkDown, Payload, check_sizes
from replay_core.protocol.forms import MARK
from replay_core.protocol.greeting import parse
from replay_core.protocol.schema import Frame
from replay_core.storage.pool.buffers import allocate

PIECE_BYTES = 2**20 + 2**18  # a chunk of an insert fits, with its description
_HEAD_BYTES = len(MARK) + SIZES.size


def to_frames(message: bytes, payload: Payload) -> Iterator[bytes]:
    if not message.startswith(MARK):
        yield Frame(message_size=len(message), piece=message).SerializeToString()
        return
    payload_size = sum(map(len, payload))
    head = MARK + SIZES.pack(len(message), payload_size)
    if len(message) + payload_size <= PIECE_BYTES:
        yield b"".join([head, message, *payload])  # type: ignore[list-item]
        return
    for part in [memoryview(message), *(array.data for array in payload)]:
        for start in range(0, len(part), PIECE_BYTES):
            yield b"".join([head, part[start : start + PIECE_BYTES]])
            head = b""


def from_frames(frames: Iterator[bytes], limit: int) -> tuple[bytes, np.ndarray]:
    """The next message and its payload."""
    frame = _next_frame(frames)
    if len(frame) < _HEAD_BYTES or not frame.startswith(MARK):
        message = parse(Frame, frame).piece
        check_sizes(len(message), 0, limit)
        return message, NO_PAYLOAD
    size, payload_size = SIZES.unpack_from(frame, len(MARK))
    check_sizes(size, payload_size, limit)
    piece = np.frombuffer(frame, np.uint8, offset=_HEAD_BYTES)
    if len(piece) == size + payload_size:
        return piece[:size].tobytes(), piece[size:]
    buffer = allocate(size + payload_size)
    filled = 0
    while 0 < len(piece) <= len(buffer) - filled:
        buffer[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == len(buffer):
            return buffer[:size].tobytes(), buffer[size:]
        piece = np.frombuffer(_next_frame(frames), np.uint8)
    raise InvalidInputError("malformed frame: the pieces do not add up to the message")


def _next_frame(frames: Iterator[bytes]) -> bytes:
    frame = next(frames, None)
    if frame is None:
        raise LinkDown("the peer closed the connection")
    return frame
