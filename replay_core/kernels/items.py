"""Reading items out of rows, and checking that they can be read. `storage/layout.py` describes the format.

A plan is a layout as int64s: [inline bytes, where the references start, tracks, fields, episodic], then a TRACK
record for each track and a PLACE record for each field.
"""

from typing import Any

import numpy as np

from replay_core.kernels.frames import decode, is_delta
from replay_core.kernels.jit import INT, helper, inlined, kernel, reads, writes
from replay_core.kernels.memory import copy, data_of, i64_at, load32, prefetch, record_at, store32, zero
from replay_core.kernels.rows import ROW_BYTES, prefetch_row, row_at

RAW, FRAME, TEXT = 0, 1, 2
INLINE = -1
# `refs` is -1 where items differ: the count is then entry `counted` of the head's counts, and a multiple of `step`.
TRACK = np.dtype([(name, np.int64) for name in ("refs", "counted", "step", "refs_before", "counts_before")])
PLACE = np.dtype([(name, np.int64) for name in ("track", "codec", "offset", "size")])
_track_at, _place_at = record_at(TRACK), record_at(PLACE)
_TRACK_BYTES = TRACK.itemsize


@inlined
def refs_start(plan: int) -> int:
    return i64_at(plan)[1]


@inlined
def episode_row(plan: int, head: int) -> int:
    """The row that stands for the episode of the item at `head`, or 0."""
    return load32(head + refs_start(plan)) if i64_at(plan)[4] else 0


@inlined
def _track(plan: int, index: int) -> Any:
    return _track_at(plan + 40, index)


@inlined
def _place(plan: int, index: int) -> Any:
    return _place_at(plan + 40 + _TRACK_BYTES * i64_at(plan)[2], index)


@inlined
def _span(plan: int, track: Any, head: int) -> tuple[int, Any]:
    """The address and the number of a track's references in one head."""
    counts, before = head + i64_at(plan)[0], track.refs_before
    for index in range(track.counts_before):
        before += load32(counts + 4 * index)
    count = track.refs if track.refs >= 0 else np.int64(load32(counts + 4 * track.counted))
    return head + refs_start(plan) + 4 * before, count


@helper
def _is_item(rows: int, shared: int, plan: int, head: int, length: int) -> bool:
    if length < refs_start(plan):
        return False
    refs: Any = 0
    for index in range(i64_at(plan)[2]):
        track = _track(plan, index)
        count = track.refs if track.refs >= 0 else np.int64(load32(head + i64_at(plan)[0] + 4 * track.counted))
        if count < 0 or (track.refs < 0 and count % track.step):
            return False
        refs += count
    if length != refs_start(plan) + 4 * refs:
        return False
    for index in range(refs):
        if not 0 <= load32(head + refs_start(plan) + 4 * index) <= shared:
            return False
    for index in range(i64_at(plan)[3]):
        place = _place(plan, index)
        if place.track == INLINE or place.codec == TEXT:
            continue
        first, count = _span(plan, _track(plan, place.track), head)
        for cell in range(count):
            row_id = load32(first + 4 * cell)
            if row_id == 0:
                continue
            row = row_at(rows, row_id)
            if row.address == 0:
                return False
            if place.codec == RAW:
                if row.length < place.offset + place.size:
                    return False
            elif not (
                is_delta(row.address, np.int64(row.length), place.size) if cell & 1 else row.length == place.size
            ):
                return False
    return True


@kernel(INT, INT, reads(np.int32), reads(np.int64), reads(np.int32))
def first_malformed(rows: int, shared: int, heads: np.ndarray, plans: np.ndarray, layouts: np.ndarray) -> int:
    """The index of the first item that does not follow its layout or names a row above `shared`; -1 if none does.

    `layouts` gives each item's index into `plans`, or is empty if all have the first.
    """
    for index in range(len(heads)):
        layout = layouts[index] if len(layouts) else 0
        if not 0 <= layout < len(plans):
            return index
        head, plan = row_at(rows, heads[index]), plans[layout]
        if i64_at(plan)[2] == 0:
            if head.length != refs_start(plan):
                return index
        elif not _is_item(rows, shared, plan, head.address, np.int64(head.length)):
            return index
    return -1


@kernel(INT, reads(np.int32), INT, INT, writes(np.int64))
def count_refs(rows: int, heads: np.ndarray, plan: int, track: int, out: np.ndarray) -> None:
    for index in range(len(heads)):
        out[index] = _span(plan, _track(plan, track), row_at(rows, heads[index]).address)[1]


@helper
def _read_cells(rows: int, place: Any, first: int, count: int, target: int) -> int:
    """Write one item's cells of one field, and return where they end. A text cell is written as its row's id."""
    size = place.size
    if place.codec == RAW:
        for cell in range(count):
            row_id = load32(first + 4 * cell)
            if row_id:
                copy(target, row_at(rows, row_id).address + place.offset, size)
            else:
                zero(target, size)
            target += size
    elif place.codec == FRAME:
        for cell in range(0, count, 2):
            key, delta = row_at(rows, load32(first + 4 * cell)), row_at(rows, load32(first + 4 * cell + 4))
            decode(target, key.address, delta.address, size)
            target += size
    else:
        for cell in range(count):
            store32(target, load32(first + 4 * cell))
            target += 4
    return target


@helper
def _prefetch_refs(rows: int, plan: int, head: Any, contents: bool) -> None:
    for offset in range(refs_start(plan), min(np.int64(head.length), refs_start(plan) + 96), 4):
        row_id = load32(head.address + offset)
        if contents:
            prefetch_row(row_at(rows, row_id), 512)
        else:
            prefetch(rows + ROW_BYTES * row_id)


@kernel(INT, reads(np.int32), INT, writes(np.uint8), reads(np.int64, 2), reads(np.int64))
def gather(rows: int, heads: np.ndarray, plan: int, base: np.ndarray, targets: np.ndarray, places: np.ndarray) -> None:
    """Write items of one layout into a batch, padding with zeros.

    `targets` gives for each field its array's offset from `base` and its bytes an item. `places` gives each item's
    row in the batch, or is empty if they come in order.
    """
    count, fields, has_refs, origin = len(heads), i64_at(plan)[3], i64_at(plan)[2] > 0, data_of(base)
    # Each item is a chain of cache misses, so later items' links are fetched while this one is copied.
    for index in range(-24, count):
        if index + 24 < count:
            prefetch(rows + ROW_BYTES * heads[index + 24])
        if 0 <= index + 12 < count:
            prefetch_row(row_at(rows, heads[index + 12]), 320)
        if has_refs:
            if 0 <= index + 6 < count:
                _prefetch_refs(rows, plan, row_at(rows, heads[index + 6]), False)
            if 0 <= index + 2 < count:
                _prefetch_refs(rows, plan, row_at(rows, heads[index + 2]), True)
        if index < 0:
            continue
        head, position = row_at(rows, heads[index]).address, places[index] if len(places) else index
        for field in range(fields):
            place, stride = _place(plan, field), targets[field, 1]
            target = origin + targets[field, 0] + position * stride
            if place.track == INLINE:
                copy(target, head + place.offset, place.size)
            else:
                first, cells = _span(plan, _track(plan, place.track), head)
                end = _read_cells(rows, place, first, cells, target)
                if end < target + stride:
                    zero(end, target + stride - end)
