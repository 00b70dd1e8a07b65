"""Lossless coding of image frames.

A frame is two rows, a key and a delta, either of which may be absent. A key is a raw frame. A delta is a bitmap with
one bit for each 8-byte word of the frame, then the flagged words, then the frame's last `size % 8` bytes. A word that
is not flagged is the key's word or, without a key, the word before it (0 at the start). No rows at all is a frame of
zeros.
"""

from replay_core.kernels.jit import helper, inlined
from replay_core.kernels.memory import copy, count_ones, load64, lowest_one, memcpy, shift_right, store64, zero


@inlined
def _bitmap_bytes(size: int) -> int:
    return 8 * (((size >> 3) + 63) >> 6)


@inlined
def delta_bytes(size: int, flagged: int) -> int:
    return _bitmap_bytes(size) + 8 * flagged + (size & 7)


@helper
def count_differences(frame: int, other: int, words: int) -> int:
    count = 0
    for word in range(words):
        count += load64(frame + 8 * word) != load64(other + 8 * word)
    return count


@helper
def count_flagged(frame: int, key: int, size: int) -> int:
    """How many words the delta of `frame` would hold. `key` is an address, or 0; `size` is at least 8."""
    if key:
        return count_differences(frame, key, size >> 3)
    return (load64(frame) != 0) + count_differences(frame + 8, frame, (size >> 3) - 1)


@helper
def encode(delta: int, frame: int, key: int, size: int) -> None:
    words, target = size >> 3, delta + _bitmap_bytes(size)
    for first in range(0, words, 64):
        block, bits, count = frame + 8 * first, 0, min(64, words - first)
        other, start = (key + 8 * first if key else block - 8), 0
        if key == 0 and first == 0:
            bits, start = int(load64(frame) != 0), 1
        for word in range(start, count):
            bits |= (load64(block + 8 * word) != load64(other + 8 * word)) << word
        store64(delta + (first >> 3), bits)
        while bits:
            store64(target, load64(block + 8 * lowest_one(bits)))
            target += 8
            bits &= bits - 1
    copy(target, frame + 8 * words, size & 7)


@helper
def is_delta(delta: int, length: int, size: int) -> bool:
    """Whether `decode` can read these bytes, and would write inside the frame."""
    words, bitmap = size >> 3, _bitmap_bytes(size)
    if length < bitmap:
        return False
    flagged = 0
    for offset in range(0, bitmap, 8):
        flagged += count_ones(load64(delta + offset))
    if words & 63 and shift_right(load64(delta + bitmap - 8), words & 63):
        return False
    return length == delta_bytes(size, flagged)


@helper
def decode(target: int, key: int, delta: int, size: int) -> None:
    """Write the frame to `target`. `key` and `delta` are addresses, or 0."""
    if key:
        memcpy(target, key, size)
    elif delta == 0:
        zero(target, size)
    if delta == 0:
        return
    words, source, previous = size >> 3, delta + _bitmap_bytes(size), 0
    for first in range(0, words, 64):
        block, bits = target + 8 * first, load64(delta + (first >> 3))
        if key:
            while bits:
                store64(block + 8 * lowest_one(bits), load64(source))
                source += 8
                bits &= bits - 1
        else:
            for word in range(min(64, words - first)):
                if (bits >> word) & 1:
                    previous = load64(source)
                    source += 8
                store64(block + 8 * word, previous)
    copy(target + 8 * words, source, size & 7)
