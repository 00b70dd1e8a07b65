"""Copying items' fields out of their blobs, into the arrays of a batch."""

import numpy as np

from replay_core.jit import Bytes, Int32, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, fill_zeros
from replay_core.storage.blobs import NO_BLOB, Blob, data_of, prefetch_blob
from replay_core.storage.frames import decode
from replay_core.storage.plans import FRAME, INLINE, RAW, FieldPlan, Plan, refs_of, refs_of_track

# Reading an item is a chain of cache misses. These say how many items ahead each link of the chain is fetched.
_HEAD_RECORD_AHEAD = 24
_HEAD_AHEAD = 12
_SHARED_RECORDS_AHEAD = 6
_SHARED_AHEAD = 2
_MOST_REFS_PREFETCHED = 24


class Column(Record):
    """The array of one field in a batch."""

    offset: int  # in the batch's common buffer
    own_address: int  # or else, unless this is 0, of a buffer of its own
    nbytes: int
    row_bytes: int  # or, with offsets, the bytes of one entry of a row
    offsets_address: int  # if it is packed: of each row's first entry as an int64, and the end; otherwise 0


@inlined
def _row_of(common: Bytes, column: Column, row: int) -> Bytes:
    if column.own_address:
        array = bytes_at(column.own_address, column.nbytes)
    else:
        array = common.part(column.offset, column.nbytes)
    if column.offsets_address:
        offsets = bytes_at(column.offsets_address + 8 * row, 16).cast(np.int64)
        return array.part(offsets[0] * column.row_bytes, (offsets[1] - offsets[0]) * column.row_bytes)
    return array.part(row * column.row_bytes, column.row_bytes)


@inlined
def _read_cells(blobs: ReadOnly[Blob], field: FieldPlan, refs: ReadOnly[Int32], out: Bytes) -> None:
    """Write one item's cells of one field, and pad with zeros. A cell that is a whole blob is written as its id."""
    size = field.size
    if field.codec == RAW:
        offset = field.offset
        for blob_id in refs:
            if blob_id == NO_BLOB:
                fill_zeros(out.part(0, size))
            else:
                copy(out, data_of(blobs[blob_id]).part(offset, size))
            out = out.after(size)
    else:
        out = _read_frames_or_ids(blobs, field, refs, out)
    if len(out):
        fill_zeros(out)


@helper
def _read_frames_or_ids(blobs: ReadOnly[Blob], field: FieldPlan, refs: ReadOnly[Int32], out: Bytes) -> Bytes:
    """Returns the rest of `out`."""
    if field.codec == FRAME:
        for index in range(0, len(refs), 2):
            decode(out.part(0, field.size), data_of(blobs[refs[index]]), data_of(blobs[refs[index + 1]]))
            out = out.after(field.size)
        return out
    ids = refs.cast(np.uint8)
    copy(out, ids)
    return out.after(len(ids))


@inlined
def _first_refs(plan: Plan, head: Blob) -> ReadOnly[Int32]:
    refs = refs_of(plan, head)
    return refs.part(0, min(len(refs), _MOST_REFS_PREFETCHED))


@inlined
def _prefetch(blobs: ReadOnly[Blob], heads: ReadOnly[Int32], plan: Plan, index: int) -> None:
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
    plan: Plan,
    common: Bytes,
    columns: ReadOnly[Column],
    rows: ReadOnly[int],
) -> None:
    """Write items of one layout into a batch. `rows` gives each item's row, or is empty if they come in order."""
    fields = plan.fields
    for index in range(-_HEAD_RECORD_AHEAD, len(heads)):
        _prefetch(blobs, heads, plan, index)
        if index < 0:
            continue
        head = blobs[heads[index]]
        inline = data_of(head)
        row = index
        if len(rows):
            row = rows[index]
        for number in range(len(fields)):
            field = fields[number]
            out = _row_of(common, columns[number], row)
            if field.track == INLINE:
                copy(out, inline.part(field.offset, field.size))
            else:
                _read_cells(blobs, field, refs_of_track(plan, plan.tracks[field.track], head), out)
