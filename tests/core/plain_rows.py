"""The formats of frames and items in plain Python, written from their descriptions."""

import struct
from dataclasses import astuple

import numpy as np

from replay_core.storage.items.layout import FRAME, INLINE, TEXT, VARYING


def _words(frame):
    return [frame[start : start + 8] for start in range(0, len(frame) - 7, 8)]


def _bitmap_bytes(size):
    return -(-(size // 8) // 64) * 8


def encode(frame, key):
    words = _words(frame)
    others = _words(key) if key else [bytes(8), *words]
    flagged = [index for index, word in enumerate(words) if word != others[index]]
    bitmap = sum(1 << index for index in flagged).to_bytes(_bitmap_bytes(len(frame)), "little")
    return bitmap + b"".join(words[index] for index in flagged) + frame[8 * len(words) :]


def decode(key, delta, size):
    if not delta:
        return key or bytes(size)
    bitmap, rest = int.from_bytes(delta[: _bitmap_bytes(size)], "little"), delta[_bitmap_bytes(size) :]
    frame = b""
    for index in range(size // 8):
        if bitmap >> index & 1:
            frame, rest = frame + rest[:8], rest[8:]
        else:
            frame += key[8 * index : 8 * index + 8] if key else frame[-8:] or bytes(8)
    return frame + rest


def make_head(layout, inline, tracks):
    counts = [len(refs) for refs, length in zip(tracks, layout.tracks) if length == VARYING]
    numbers = counts + [ref for refs in tracks for ref in refs]
    return inline + struct.pack(f"<{len(numbers)}i", *numbers)


def read_item(layout, inline, tracks, rows):
    """An array for each field. `rows[0]` is empty."""
    arrays = []
    for (track, codec, offset, size), field in zip(map(astuple, layout.places), layout.signature.fields):
        shape = [-1 if n is None else n for n in field.shape]
        cells = [inline] if track == INLINE else [rows[ref] for ref in tracks[track]]
        if codec == TEXT:
            arrays.append(np.array(cells, object).reshape(shape))
            continue
        if codec == FRAME:
            cells = [decode(key, delta, size) for key, delta in zip(cells[::2], cells[1::2])]
        else:
            cells = [cell[offset : offset + size] or bytes(size) for cell in cells]
        arrays.append(np.frombuffer(b"".join(cells), field.dtype).reshape(shape))
    return arrays
