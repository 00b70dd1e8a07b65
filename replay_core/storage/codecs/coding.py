"""Frames that a library codes. Each is one blob: writers make it, readers decode it, and a service only keeps it.

A JPEG blob is a JPEG file. A ZSTD blob is an int32 and then a Zstandard frame. The number says how `predicting.py` has
changed the bytes in that frame: 0 not at all, -1 as a photo, and any other by that stride.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, ReplayError, SignatureError
from replay_core.gate import gated, handle_signals
from replay_core.spec import arrays
from replay_core.spec.compression import Codec, Jpeg, Zstd, library_of
from replay_core.spec.images import MOST_CHANNELS
from replay_core.spec.signature import Field
from replay_core.spec.tree import describe
from replay_core.storage.codecs import predicting
from replay_core.storage.items.plans import JPEG, ZSTD
from replay_core.threads import Workers

_MOST_THREADS = 8
_BYTES_A_THREAD = 2**18  # less is not worth waking one
_WAIT_SECONDS = 0.1
_LONGEST_JPEG_SIDE = 65_500
_FEWEST_COLUMNS = 5  # a shorter last axis is taken for channels
_TRIAL_BYTES = 2**13
_FEWEST_TRIAL_ROWS = 8
_WAY_BYTES = 4
_AS_PHOTO = -1
_workers = Workers("frames")
_own = threading.local()  # a Zstandard context serves one thread


def _replace_workers() -> None:
    global _workers
    _workers = Workers("frames")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_workers)


def count_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


@gated
def for_each(work: Callable[[int], object], count: int, bytes_each: int) -> None:
    """Call `work` with each number below `count`, on this thread and on others. The libraries release the GIL."""
    numbers = iter(range(count))

    def take_turns() -> None:
        for number in numbers:
            handle_signals()
            work(number)

    threads = min(count, count * bytes_each // _BYTES_A_THREAD)
    tasks = [_workers.submit(take_turns) for _ in range(min(threads, count_threads()) - 1)] if threads > 1 else []
    take_turns()
    for task in tasks:
        while not task.done.wait(_WAIT_SECONDS):
            handle_signals()
        task.result()


def number_of(codec: Codec) -> int:
    """The codec's number in a layout."""
    return JPEG if isinstance(codec, Jpeg) else ZSTD


def frame_axes(codec: Codec, field: Field, name: str, is_stack: bool = False) -> int:
    """How many of a field's last axes make one frame. Refuses a field that the codec cannot take.

    A stack has its frames along the first axis.
    """
    shape = [_FEWEST_COLUMNS if length is None else length for length in field.shape]
    if isinstance(codec, Zstd):
        if arrays.is_text(field.dtype):
            raise SignatureError(f"rc.Zstd takes numbers, but {describe(name)} is {field}")
        return len(shape) - 1 if is_stack else len(shape)
    axes = 3 if len(shape) >= 3 and shape[-1] in (1, 3) else 2
    has_other_channels = len(shape) >= 3 and axes == 2 and shape[-1] < _FEWEST_COLUMNS
    if field.dtype != np.uint8 or len(shape) < 2 or has_other_channels or max(shape[-axes:]) > _LONGEST_JPEG_SIDE:
        raise SignatureError(
            f"rc.Jpeg takes uint8 images, gray or with 1 or 3 channels last, but {describe(name)} is {field}. "
            "A JPEG file must come as `bytes`, and rc.Zstd takes any array"
        )
    if axes == 2 and _has_frames_last(field.shape):
        raise SignatureError(
            f"rc.Jpeg takes earlier axes for a stack, but {describe(name)} is {field}, which looks like frames joined "
            "on the last axis. Give them an axis of their own before the height. If they are narrow gray images, add "
            "a last axis of 1"
        )
    return axes


def _has_frames_last(shape: Sequence[int | None]) -> bool:
    if len(shape) < 3 or (channels := shape[-1]) is None:
        return False
    height, width = (length or _LONGEST_JPEG_SIDE for length in shape[-3:-1])
    return channels < min(height, width) and (channels <= MOST_CHANNELS or height == width)


def encode(codec: Codec, frames: Sequence[np.ndarray] | np.ndarray) -> list[bytes]:
    """Code each frame as a blob. An empty frame gives an empty blob."""
    library = library_of(type(codec))
    blobs = [b""] * len(frames)

    def encode_one(index: int) -> None:
        frame = np.ascontiguousarray(frames[index])
        if not frame.size:
            return
        if isinstance(codec, Zstd):
            blobs[index] = _encode_zstd(library, frame, codec.level)
        elif frame.shape[2:] == (3,):
            blobs[index] = library.encode_jpeg(frame, codec.quality, "RGB", "420")
        else:
            blobs[index] = library.encode_jpeg(frame.reshape(*frame.shape[:2], 1), codec.quality, "GRAY", "Gray")

    for_each(encode_one, len(frames), frames[0].nbytes if len(frames) else 0)
    return blobs


def _encode_zstd(library: Any, frame: np.ndarray, level: int) -> bytes:
    """Compress a frame in the way that suits it.

    Guesses help photos, and harm rendered scenes, so some rows from the frame's middle are tried each way.
    """
    if getattr(_own, "level", None) != level:
        _own.compressor = library.ZstdCompressor(level)
        _own.level = level

    def compress(data: np.ndarray, way: int) -> bytes:
        parts = [data]
        if way == _AS_PHOTO:
            planes = np.empty_like(data)
            predicting.split_photo(data, frame.shape[-2], planes)
            parts = list(planes.reshape(3, -1))
        elif way:
            parts = [predicting.differences(data, way)]
        stream = _own.compressor.compressobj(len(data))
        # A block of its own gives each plane its own code.
        blocks = [stream.compress(part) + stream.flush(library.COMPRESSOBJ_FLUSH_BLOCK) for part in parts]
        return b"".join([way.to_bytes(_WAY_BYTES, "little", signed=True), *blocks, stream.flush()])

    data = arrays.as_bytes(frame)
    strides = [frame.itemsize * math.prod(frame.shape[axis:]) for axis in range(1, frame.ndim + 1)][-3:]
    ways = [0, *dict.fromkeys(strides)]
    if _is_photo(frame.shape, frame.itemsize):
        ways[-1] = _AS_PHOTO  # in place of the stride from one color to the next
    rows = data.reshape(-1, max(strides, default=len(data)))
    count = max(_TRIAL_BYTES // rows.shape[1], _FEWEST_TRIAL_ROWS)
    part = rows[max(len(rows) - count, 0) // 2 :][:count].reshape(-1)
    way, coded = min(((way, compress(part, way)) for way in ways), key=lambda trial: len(trial[1]))
    return coded if len(part) == len(data) else compress(data, way)


def _is_photo(shape: tuple[int, ...], itemsize: int) -> bool:
    return len(shape) >= 3 and shape[-1] == 3 and itemsize == 1


def decoder(codec: int, shape: tuple[int, ...]) -> Callable[[Any, np.ndarray], None]:
    """A function that decodes a blob into the flat bytes of one frame. It raises ValueError if the blob is not one."""
    library = library_of(Jpeg if codec == JPEG else Zstd)
    colors = "RGB" if shape[2:] == (3,) else "GRAY"

    def decode_jpeg(blob: Any, out: np.ndarray) -> None:
        size = library.decode_jpeg(blob, colors, buffer=out).shape[:2]
        if size != shape[:2]:
            raise ValueError(f"it has {size} pixels, expected {shape[:2]}")

    def decode_zstd(blob: Any, out: np.ndarray) -> None:
        if not hasattr(_own, "decompress"):
            _own.decompress = library.ZstdDecompressor().decompress
        way = int.from_bytes(blob[:_WAY_BYTES], "little", signed=True)
        coded = blob[_WAY_BYTES:]
        try:
            if library.frame_content_size(coded) != len(out):
                raise ValueError(f"it does not hold {len(out)} bytes")
            data = np.frombuffer(_own.decompress(coded), np.uint8, len(out))
        except library.ZstdError as error:
            raise ValueError(str(error)) from None
        if way == 0:
            out[:] = data
        elif way > 0:
            predicting.add_up(data, way, out)
        elif way == _AS_PHOTO and _is_photo(shape, len(out) // math.prod(shape)):
            predicting.join_photo(data, shape[-2], out)
        else:
            raise ValueError(f"it starts with {way}")

    return decode_jpeg if codec == JPEG else decode_zstd


def decode_into(out: np.ndarray, codec: int, blobs: Sequence[Any], places: np.ndarray, name: str) -> None:
    """Fill `out`, an array of frames, with the blobs that `places` gives them. An empty blob is a frame of zeros."""
    decode = decoder(codec, out.shape[1:])
    frames = out.reshape(len(out), math.prod(out.shape[1:])).view(np.uint8)
    uses: list[list[int]] = [[] for _ in blobs]
    for row, place in enumerate(places.tolist()):
        uses[place].append(row)

    def decode_one(index: int) -> None:
        first, *others = uses[index]
        if len(blobs[index]):
            decode(blobs[index], frames[first])
        else:
            frames[first] = 0
        for row in others:
            frames[row] = frames[first]

    _decode_all(decode_one, len(blobs), frames.shape[1], name)


def decode_each(outs: Sequence[np.ndarray], codec: int, blobs: Sequence[Any], name: str) -> None:
    """Fill arrays of any shapes, each from its own blob."""

    def decode_one(index: int) -> None:
        if outs[index].size:
            decoder(codec, outs[index].shape)(blobs[index], arrays.as_bytes(outs[index]))

    _decode_all(decode_one, len(outs), sum(out.nbytes for out in outs) // max(len(outs), 1), name)


def _decode_all(decode_one: Callable[[int], None], count: int, bytes_each: int, name: str) -> None:
    try:
        for_each(decode_one, count, bytes_each)
    except InvalidInputError:  # the library is missing
        raise
    except ValueError as error:
        raise ReplayError(f"{describe(name)} holds a frame that cannot be decoded: {error}") from None


def shape_of_jpeg(blob: Any, like: Sequence[int | None] | None, name: str) -> tuple[int, ...]:
    """The shape of the image in a JPEG file. A signature's shape for it, `like`, says which channels to give it."""
    library = library_of(Jpeg)
    try:
        height, width, colors, _ = library.decode_jpeg_header(blob)
    except (ValueError, TypeError, LookupError) as error:
        raise SignatureError(f"{describe(name)} holds a value that is no JPEG file: {error}") from None
    if like is not None and len(like) == 3 and like[2] in (1, 3):
        return height, width, like[2]
    return (height, width) if colors == "Gray" else (height, width, 3)


def check_coded(codec: int, blobs: Sequence[bytes], shape: tuple[int, ...], nbytes: int, name: str) -> None:
    """Refuse frames that came coded unless they decode, since one that does not would spoil every batch it is in."""
    decode = decoder(codec, shape)
    try:
        for_each(lambda index: decode(blobs[index], np.empty(nbytes, np.uint8)), len(blobs), nbytes)
    except (ValueError, TypeError) as error:
        raise SignatureError(f"{describe(name)} holds a frame that does not decode to shape {shape}: {error}") from None
