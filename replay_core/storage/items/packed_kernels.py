"""Packing items for their way to another store, and finding them again. `packed.py` describes the format."""

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, Ref, inlined, kernel
from replay_core.jit.memory import copy
from replay_core.storage.items.plans import LayoutPlan, count_well_formed, layout_index, refs_of
from replay_core.storage.pool.blobs import NO_BLOB, Blob, data_of, join_blobs
from replay_core.storage.steps.rows import StepStamp

OMITTED = -1  # on the wire, the length of a blob that the receiver already holds
SOUND, BAD_LENGTHS = -1, -2


@kernel
def find_blobs(
    lengths: ReadOnly[Int32], data: ReadOnlyBytes, stored: ReadOnly[Blob], ids: ReadOnly[Int32], blobs: Array[Blob]
) -> bool:
    """Describe the blobs in `data`, from number 1. Returns False if the lengths don't add up.

    An omitted blob is `stored[ids[its number]]`.
    """
    blobs[NO_BLOB].address = 0
    blobs[NO_BLOB].length = 0
    for number in range(1, len(lengths) + 1):
        length = lengths[number - 1]
        if 0 <= length <= len(data):
            blobs[number].address = data.address
            blobs[number].length = length
            data = data.after(length)
        elif length == OMITTED and number < len(ids) and ids[number] != NO_BLOB:
            blobs[number].address = stored[ids[number]].address
            blobs[number].length = stored[ids[number]].length
        else:
            return False
    return len(data) == 0


@kernel
def open_items(
    lengths: ReadOnly[Int32],
    data: ReadOnlyBytes,
    stored: ReadOnly[Blob],
    ids: ReadOnly[Int32],
    stamps: ReadOnly[StepStamp],
    plans: ReadOnly[Ref[LayoutPlan]],
    layout_of: ReadOnly[Int32],
    blobs: Array[Blob],
    heads: Array[Int32],
) -> int:
    """Fill in `blobs` and `heads`, and check the items. Returns SOUND, BAD_LENGTHS, or the first item at fault."""
    if not find_blobs(lengths, data, stored, ids, blobs):
        return BAD_LENGTHS
    shared = len(lengths) - len(heads)
    for index in range(len(heads)):
        heads[index] = shared + 1 + index
    good = count_well_formed(blobs, shared, heads, plans, layout_of)
    if good < len(heads):
        return good
    for index in range(len(stamps)):
        if not (0 <= stamps[index].before < len(heads) and 0 <= stamps[index].row < len(heads)):
            return index
    return SOUND


@kernel
def measure_heads(
    blobs: ReadOnly[Blob], heads: ReadOnly[Int32], plans: ReadOnly[Ref[LayoutPlan]], layout_of: ReadOnly[Int32]
) -> tuple[int, int]:
    """The heads' references and bytes."""
    refs = 0
    nbytes = 0
    for index in range(len(heads)):
        head = blobs[heads[index]]
        refs += len(refs_of(plans[layout_index(layout_of, index)], head))
        nbytes += head.length
    return refs, nbytes


@inlined
def _find_bucket(numbers: ReadOnly[Int32], shared: ReadOnly[Int32], blob_id: int) -> int:
    """Where the blob's number is, or the empty bucket where it belongs."""
    mask = len(numbers) - 1
    bucket = ((blob_id * 0x9E3779B1) >> 20) & mask
    while numbers[bucket] and shared[numbers[bucket] - 1] != blob_id:
        bucket = (bucket + 1) & mask
    return bucket


def new_hash_table(refs: int) -> np.ndarray:
    """The `numbers` for packing so many references."""
    return np.zeros(1 << (refs + refs // 2).bit_length(), np.int32)


@inlined
def _number_refs(
    blobs: ReadOnly[Blob], refs: Array[Int32], numbers: Array[Int32], shared: Array[Int32], count: int
) -> int:
    """Put each blob's number in the place of its id. New ones join the `count` in `shared`; returns the new count.

    `numbers` is a hash table or, if it has an entry for each blob, goes by id and may start with any content.
    """
    goes_by_id = len(numbers) >= len(blobs)
    for position in range(len(refs)):
        blob_id = refs[position]
        if blob_id == NO_BLOB:
            continue
        bucket = blob_id if goes_by_id else _find_bucket(numbers, shared, blob_id)
        if not (0 < numbers[bucket] <= count and shared[numbers[bucket] - 1] == blob_id):
            blobs.prefetch(blob_id)
            shared[count] = blob_id
            count += 1
            numbers[bucket] = count
        refs[position] = numbers[bucket]
    return count


@kernel
def number_column(blobs: ReadOnly[Blob], refs: Bytes, numbers: Array[Int32], shared: Array[Int32], count: int) -> int:
    return _number_refs(blobs, refs.cast(np.int32), numbers, shared, count)


@kernel
def pack_heads(
    blobs: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    plans: ReadOnly[Ref[LayoutPlan]],
    layout_of: ReadOnly[Int32],
    shared_blobs: ReadOnly[Blob],
    numbers: Array[Int32],
    shared: Array[Int32],
    out: Bytes,
) -> int:
    """Join the heads in `out`, numbering their blobs from 1. Lists those in `shared`, and returns their count."""
    count = 0
    for index in range(len(heads)):
        if index + 8 < len(heads):
            ahead = data_of(blobs[heads[index + 8]])
            ahead.prefetch(0)
            ahead.prefetch(64)
            ahead.prefetch(128)
        head = data_of(blobs[heads[index]])
        copy(out, head)
        refs = out.part(0, len(head)).after(plans[layout_index(layout_of, index)].refs_start).cast(np.int32)
        count = _number_refs(shared_blobs, refs, numbers, shared, count)
        out = out.after(len(head))
    return count


@kernel
def list_lengths(
    shared: ReadOnly[Blob], ids: ReadOnly[Int32], blobs: ReadOnly[Blob], heads: ReadOnly[Int32], lengths: Array[Int32]
) -> int:
    """List the shared blobs' lengths, with OMITTED for NO_BLOB, and then the heads'. Returns the shared bytes."""
    nbytes = 0
    for index in range(len(ids)):
        lengths[index] = shared[ids[index]].length if ids[index] else OMITTED
        nbytes += shared[ids[index]].length
    for index in range(len(heads)):
        lengths[len(ids) + index] = blobs[heads[index]].length
    return nbytes


@kernel
def join_packed(shared: ReadOnly[Blob], ids: ReadOnly[Int32], heads: ReadOnlyBytes, out: Bytes) -> None:
    join_blobs(shared, ids, out)
    copy(out.after(len(out) - len(heads)), heads)


@kernel
def interleave(column: ReadOnlyBytes, count: int, offset: int, head_bytes: int, heads: Bytes) -> None:
    """Copy the `count` equal cells of `column` into as many heads, at `offset` in each."""
    size = len(column) // max(count, 1)
    for index in range(count):
        copy(heads.after(index * head_bytes + offset), column.part(index * size, size))
