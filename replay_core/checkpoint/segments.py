"""Blobs on disk. Each checkpoint adds one segment, with the blobs that the segments it keeps do not hold.

`homes` has a byte for each blob id: the number of the segment that holds the blob, or 0.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replay_core.checkpoint.files import SEGMENT_NAME, CheckedReader, DamagedError, write_file
from replay_core.errors import OutOfMemoryError
from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, inlined, kernel
from replay_core.limits import check_int
from replay_core.storage.pool.blobs import NO_BLOB, Blob, StoreState, add_blob, join_blobs, link_to, release
from replay_core.storage.pool.store import MAX_BLOBS, BlobStore

MAX_SEGMENTS = 64
PLACED, MALFORMED, OUT_OF_MEMORY = range(3)  # how a kernel that restores something ends
_BLOCK_BYTES = 2**20
_BLOCK_BLOBS = 2**15
_ENTRY_BYTES = 8  # a segment stores each blob's id and length


@kernel
def revise_homes(
    blobs: ReadOnly[Blob], births: ReadOnly[int], saved_at: int, marks: ReadOnly[bool], homes: Bytes, used: Array[int]
) -> None:
    """Take the home from ids that are unused or name another blob by now, and add up each segment's bytes in use."""
    for blob_id in range(len(marks)):
        if not marks[blob_id] or births[blob_id] > saved_at:
            homes[blob_id] = 0
        if marks[blob_id]:
            used[homes[blob_id]] += blobs[blob_id].length + _ENTRY_BYTES


@kernel
def next_block(
    blobs: ReadOnly[Blob],
    marks: ReadOnly[bool],
    homes: Bytes,
    is_kept: ReadOnly[bool],
    home: int,
    first_id: int,
    ids: Array[Int32],
    lengths: Array[Int32],
) -> int:
    """List a block of the marked blobs, from `first_id` on, whose home is not kept, and give them this one.

    Returns how many.
    """
    count = 0
    room = _BLOCK_BYTES
    for blob_id in range(first_id, len(marks)):
        if marks[blob_id] and not is_kept[homes[blob_id]]:
            homes[blob_id] = home
            ids[count] = blob_id
            lengths[count] = blobs[blob_id].length
            room -= lengths[count]
            count += 1
            if room <= 0 or count == len(ids):
                break
    return count


@kernel
def place_blobs(
    store: StoreState,
    homes: ReadOnlyBytes,
    home: int,
    ids: ReadOnly[Int32],
    lengths: ReadOnly[Int32],
    data: ReadOnlyBytes,
) -> int:
    """Put those of a block's blobs that have this home at their ids, with one use each. Returns how it ended."""
    for index in range(len(ids)):
        blob_id = ids[index]
        length = lengths[index]
        if blob_id <= 0 or not 0 <= length <= len(data):
            return MALFORMED
        if blob_id < len(homes) and homes[blob_id] == home:
            if store.blobs[blob_id].address:
                return MALFORMED
            store.free_id = blob_id
            if add_blob(store, data.part(0, length)) == NO_BLOB:
                return OUT_OF_MEMORY
        data = data.after(length)
    return PLACED


@inlined
def are_present(store: StoreState, refs: ReadOnly[Int32]) -> bool:
    """Whether each of these references, which are in range, names a blob or is NO_BLOB."""
    for blob_id in refs:
        if blob_id and store.blobs[blob_id].address == 0:
            return False
    return True


@kernel
def finish_store(store: StoreState) -> None:
    """Give up the use that `place_blobs` took, and make the other ids free."""
    store.free_id = NO_BLOB
    for blob_id in range(store.high - 1, 0, -1):
        blob = store.blobs[blob_id]
        if blob.address:
            release(store, blob_id)
        else:
            link_to(store, blob_id, store.free_id)
            store.free_id = blob_id


def check_status(status: int, what: str) -> None:
    if status == OUT_OF_MEMORY:
        raise OutOfMemoryError(f"no memory for {what}")
    if status == MALFORMED:
        raise DamagedError(f"{what} are malformed")


class Segment(NamedTuple):
    """One file of blobs, as a manifest lists it."""

    home: int  # its number in `homes`, from 1 to 255
    file: str
    size: int
    crc32: int


class SegmentIndex:
    """Which segment holds each of a store's blobs. One that was born since the last save is in none."""

    def __init__(self) -> None:
        self.segments: dict[Segment, object] = {}  # each with its file's size and time, by which a change shows
        self.homes = np.zeros(0, np.uint8)
        self._clock = 0  # the store's, at the last save

    def save(
        self,
        blobs: np.ndarray,
        births: np.ndarray,
        clock: int,
        marks: np.ndarray,
        path: Path,
        proceed: Callable[[], object],
    ) -> None:
        """Give each marked blob a home, writing the segment `path` if need be. `proceed` may raise between blocks.

        If this fails, or the file goes, the next call finds its blobs without a segment and writes them again.
        """
        homes = np.zeros(len(marks), np.uint8)
        homes[: len(self.homes)] = self.homes[: len(marks)]
        self.homes = homes
        used = np.zeros(256, np.int64)  # bytes, by home
        revise_homes(blobs, births, self._clock, marks, homes, used)
        self._clock = clock
        self.segments = {each: self.segments[each] for each in self._worth_keeping(path.parent, used)}
        is_kept = np.zeros(256, np.bool_)
        is_kept[[segment.home for segment in self.segments]] = True
        if used[~is_kept].any():
            home = 1 + int(is_kept[1:].argmin())
            size, checksum = write_file(path, _blocks(blobs, marks, homes, is_kept, home, proceed))
            self.segments[Segment(home, path.name, size, checksum)] = _stamp(path)

    def _worth_keeping(self, folder: Path, used: np.ndarray) -> list[Segment]:
        """Segments that nobody has touched and that are at least half in use, which bounds the bytes on disk."""
        kept = [
            segment
            for segment, stamp in self.segments.items()
            if 2 * used[segment.home] >= segment.size and _stamp(folder / segment.file) == stamp
        ]
        if len(kept) >= MAX_SEGMENTS:
            kept = sorted(kept, key=lambda segment: -used[segment.home])[: MAX_SEGMENTS // 2]
        return kept

    def load(self, folder: Path, entries: list[dict[str, Any]], homes: np.ndarray, store: BlobStore) -> None:
        """Fill an empty store. Each blob gets one use, which `finish_store` gives up."""
        self.homes = homes
        store.reserve_ids(min(2 * len(homes) + _BLOCK_BLOBS, MAX_BLOBS - 1))
        store.state.high = len(homes)
        with contextlib.ExitStack() as stack:  # all at once, because a running server may prune the folder
            readers = {each: stack.enter_context(CheckedReader(folder / each.file)) for each in segments_of(entries)}
            for segment, reader in readers.items():
                if reader.left != segment.size:
                    raise DamagedError(f"{segment.file} has {reader.left} bytes instead of {segment.size}")
                self.segments[segment] = _stamp(folder / segment.file)
            for segment, reader in readers.items():
                _load_segment(reader, segment, homes, store)
        if store.state.live != np.count_nonzero(homes):
            raise DamagedError("its segments lack some of its data")
        store.state.free_id = NO_BLOB  # until `finish_store`, new blobs get new ids
        store.state.counts_reuse = True


def segments_of(entries: list[dict[str, Any]]) -> list[Segment]:
    segments = [Segment(**entry) for entry in entries]
    if len({check_int("home", segment.home, 1, 255) for segment in segments}) != len(segments):
        raise ValueError("two segments have one number")
    if not all(SEGMENT_NAME.fullmatch(segment.file) and type(segment.home) is int for segment in segments):
        raise ValueError("a segment has a name or a number that no checkpoint gives")
    return segments


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _blocks(
    blobs: np.ndarray,
    marks: np.ndarray,
    homes: np.ndarray,
    is_kept: np.ndarray,
    home: int,
    proceed: Callable[[], object],
) -> Iterator[np.ndarray]:
    """The bytes of a new segment, which becomes the `home` of each marked blob whose own is not kept."""
    ids, lengths = np.empty((2, _BLOCK_BLOBS), np.int32)
    buffer = np.empty(2 * _BLOCK_BYTES, np.uint8)
    first_id = 1
    while count := next_block(blobs, marks, homes, is_kept, home, first_id, ids, lengths):
        proceed()
        first_id = int(ids[count - 1]) + 1
        nbytes = int(lengths[:count].sum(dtype=np.int64))
        if nbytes > len(buffer):
            buffer = np.empty(nbytes, np.uint8)
        join_blobs(blobs, ids[:count], buffer)
        yield np.concatenate([[count], ids[:count], lengths[:count]], dtype=np.int32)
        yield buffer[:nbytes]


def _load_segment(reader: CheckedReader, segment: Segment, homes: np.ndarray, store: BlobStore) -> None:
    buffer = np.empty(2 * _BLOCK_BYTES, np.uint8)
    while reader.left:
        count = int(reader.read(1, np.int32)[0])
        ids, lengths = reader.read(2 * count, np.int32).reshape(2, count)
        data = reader.read(int(lengths.sum(dtype=np.int64)), np.uint8, buffer)
        store.reserve(count, len(data))
        status = place_blobs(store.state, homes, segment.home, ids, lengths, data) if count else MALFORMED
        check_status(status, f"the blobs of {segment.file}")
    reader.finish(segment.crc32)
