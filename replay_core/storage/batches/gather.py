"""Copying items' fields out of their blobs, into the arrays of a batch."""

import numpy as np

from replay_core.jit import Bytes, Int32, ReadOnly, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, fill_zeros
from replay_core.storage.batches.arrangement import ColumnPlace, aligned, array_of
from replay_core.storage.codecs.frames import decode
from replay_core.storage.items.plans import FRAME, INLINE, RAW, FieldPlace, LayoutPlan, refs_of, refs_of_track
from replay_core.storage.pool.blobs import NO_BLOB, Blob, data_of, prefetch_blob

# Reading an item is a chain of cache misses. These say how many items ahead each link of the chain is fetched.
_HEAD_RECORD_AHEAD = 24
_HEAD_AHEAD = 12
_SHARED_RECORDS_AHEAD = 6
_SHARED_AHEAD = 2
_MOST_REFS_PREFETCHED = 24


@inlined
def _row_of(common: Bytes, column: ColumnPlace, row: int) -> Bytes:
    array = array_of(common, column)
    if column.offsets_address:
        offsets = bytes_at(column.offsets_address + 8 * row, 16).cast(np.int64)
        return array.part(offsets[0] * column.row_bytes, (offsets[1] - offsets[0]) * column.row_bytes)
    return array.part(row * column.row_bytes, column.row_bytes)


@inlined
def _read_raw(blobs: ReadOnly[Blob], refs: ReadOnly[Int32], offset: int, size: int, out: Bytes) -> None:
    for index in range(len(refs)):
        if refs[index] == NO_BLOB:
            fill_zeros(out.part(index * size, size))
        else:
            copy(out.after(index * size), data_of(blobs[refs[index]]).part(offset, size))


@inlined
def _read_cells(blobs: ReadOnly[Blob], field: FieldPlace, refs: ReadOnly[Int32], out: Bytes) -> None:
    """Write one item's cells of one field, and pad with zeros. A cell that is a whole blob is written as its id."""
    size = field.size
    if field.codec == RAW:
        # A size that the compiler knows makes a copy one move.
        if size == 1:
            _read_raw(blobs, refs, field.offset, 1, out)
        elif size == 4:
            _read_raw(blobs, refs, field.offset, 4, out)
        else:
            _read_raw(blobs, refs, field.offset, size, out)
        out = out.after(len(refs) * size)
    else:
        out = _read_frames_or_ids(blobs, field, refs, out)
    if len(out):
        fill_zeros(out)


@helper
def _read_frames_or_ids(blobs: ReadOnly[Blob], field: FieldPlace, refs: ReadOnly[Int32], out: Bytes) -> Bytes:
    """Returns the rest of `out`."""
    if field.codec == FRAME:
        for index in range(0, len(refs), 2):
            decode(out.part(0, field.size), data_of(blobs[refs[index]]), data_of(blobs[refs[index + 1]]))
            out = out.after(field.size)
        return out
    ids = refs.cast(np.uint8)
    copy(out, ids)
    return out.after(len(ids))


@kernel
def read_column(blobs: ReadOnly[Blob], plan: LayoutPlan, number: int, refs: ReadOnly[Int32], out: Bytes) -> None:
    """Write the cells of one field, RAW or FRAME, end to end."""
    field = plan.fields[number]
    width = 2 if field.codec == FRAME else 1
    for index in range(-_HEAD_AHEAD * width, len(refs), width):
        for ahead in range(index + _HEAD_AHEAD * width, min(index + (_HEAD_AHEAD + 1) * width, len(refs))):
            blobs.prefetch(refs[ahead])
        for ahead in range(max(index + _SHARED_AHEAD * width, 0), min(index + (_SHARED_AHEAD + 1) * width, len(refs))):
            prefetch_blob(blobs[refs[ahead]], 512)
        if index >= 0:
            _read_cells(blobs, field, refs.part(index, width), out.part(index // width * field.size, field.size))


@inlined
def _first_refs(plan: LayoutPlan, head: Blob) -> ReadOnly[Int32]:
    refs = refs_of(plan, head)
    return refs.part(0, min(len(refs), _MOST_REFS_PREFETCHED))


@inlined
def _prefetch(blobs: ReadOnly[Blob], heads: ReadOnly[Int32], plan: LayoutPlan, index: int) -> None:
    count = len(heads)
    if index + _HEAD_RECORD_AHEAD < count:
        blobs.prefetch(heads[index + _HEAD_RECORD_AHEAD])
    if 0 <= index + _HEAD_AHEAD < count:
        prefetch_blob(blobs[heads[index + _HEAD_AHEAD]], 320)
    if len(plan.tracks) == 0:
        return
    if 0 <= index + _SHARED_RECORDS_AHEAD < count:
        for blob_id in _first_refs(plan, blobs[heads[index + _SHARED_RECORDS_AHEAD]]):
            blobs.prefetch(blob_id)
    if 0 <= index + _SHARED_AHEAD < count:
        for blob_id in _first_refs(plan, blobs[heads[index + _SHARED_AHEAD]]):
            prefetch_blob(blobs[blob_id], 512)


@kernel
def gather(
    blobs: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    plan: LayoutPlan,
    buffer: Bytes,
    columns: ReadOnly[ColumnPlace],
    rows: ReadOnly[int],
    first_row: int,
) -> None:
    """Write items of one layout into a batch. `rows` gives each item's row, or is empty if they follow `first_row`."""
    fields = plan.fields
    common = aligned(buffer)
    for index in range(-_HEAD_RECORD_AHEAD, len(heads)):
        _prefetch(blobs, heads, plan, index)
        if index < 0:
            continue
        head = blobs[heads[index]]
        inline = data_of(head)
        row = rows[index] if len(rows) else first_row + index
        for number in range(len(fields)):
            field = fields[number]
            out = _row_of(common, columns[number], row)
            if field.track == INLINE:
                copy(out, inline.part(field.offset, field.size))
            else:
                _read_cells(blobs, field, refs_of_track(plan, plan.tracks[field.track], head), out)
