"""A plan is a layout as kernels see it. `storage/items/layout.py` describes the format of items, and makes the plans.

Where a kernel takes items of several layouts, `layout_of` gives each item's index into `plans`. It is empty if all
items have the first.
"""

from dataclasses import dataclass

import numpy as np

from replay_core.jit import Array, Int32, Matrix, ReadOnly, Record, Ref, helper, inlined, kernel
from replay_core.storage.codecs.frames import is_delta
from replay_core.storage.pool.blobs import NO_BLOB, Blob, data_of

RAW, FRAME, TEXT, ARRAY, JPEG, ZSTD = range(6)  # codecs; from TEXT on, a cell is a whole blob
INLINE = -1  # the track of a field that lies in the head
VARYING = -1  # the references of a track if each head says how many it has


class TrackPlan(Record):
    """Where one track's references lie in a head."""

    refs: int  # or VARYING
    step: int  # a varying number of references is a multiple of this
    refs_before: int  # of the earlier tracks that do not vary
    varying_before: int  # the number of earlier tracks that do


@dataclass(init=False)
class FieldPlace(Record):
    """Where one field's bytes lie, and how they are coded."""

    track: int  # or INLINE
    codec: int
    offset: int
    size: int


class LayoutPlan(Record):
    """A layout, as kernels see it."""

    inline_bytes: int
    refs_start: int
    has_episode: bool
    tracks: ReadOnly[TrackPlan]
    fields: ReadOnly[FieldPlace]


@inlined
def layout_index(layout_of: ReadOnly[Int32], item: int) -> int:
    if len(layout_of):
        return layout_of[item]
    return 0


@inlined
def refs_of(plan: LayoutPlan, head: Blob) -> Array[Int32]:
    """All of an item's references to shared blobs."""
    return data_of(head).after(plan.refs_start).cast(np.int32)


@inlined
def episode_blob(plan: LayoutPlan, head: Blob) -> int:
    """The blob that stands for the item's episode."""
    if not plan.has_episode:
        return NO_BLOB
    return refs_of(plan, head)[0]


@inlined
def _varying_counts(plan: LayoutPlan, head: Blob) -> ReadOnly[Int32]:
    return data_of(head).part(plan.inline_bytes, plan.refs_start - plan.inline_bytes).cast(np.int32)


@inlined
def _count_refs(plan: LayoutPlan, track: TrackPlan, head: Blob) -> int:
    if track.refs == VARYING:
        return _varying_counts(plan, head)[track.varying_before]
    return track.refs


@inlined
def refs_of_track(plan: LayoutPlan, track: TrackPlan, head: Blob) -> Array[Int32]:
    start = track.refs_before
    index = track.varying_before
    while index:  # as a `for` it would be vectorised, which costs more than these few additions
        index -= 1
        start += _varying_counts(plan, head)[index]
    return refs_of(plan, head).part(start, _count_refs(plan, track, head))


@helper
def _has_its_length(plan: LayoutPlan, head: Blob) -> bool:
    if head.length < plan.refs_start:
        return False
    refs = 0
    for track in plan.tracks:
        count = _count_refs(plan, track, head)
        if track.refs == VARYING and (count < 0 or count % track.step):
            return False
        refs += count
    return head.length == plan.refs_start + 4 * refs


@inlined
def _holds_cell(blob: Blob, field: FieldPlace, position: int) -> bool:
    if field.codec == ARRAY:
        return blob.length % field.size == 0
    if blob.address == 0:
        return False
    if field.codec == RAW:
        return blob.length >= field.offset + field.size
    if position & 1:  # a frame's references are its key and then its delta
        return is_delta(data_of(blob), field.size)
    return blob.length == field.size


@inlined
def _are_in_range(last_id: int, refs: ReadOnly[Int32]) -> bool:
    for blob_id in refs:
        if not 0 <= blob_id <= last_id:
            return False
    return True


@helper
def _hold_cells(blobs: ReadOnly[Blob], field: FieldPlace, refs: ReadOnly[Int32]) -> bool:
    if field.codec == TEXT or field.codec > ARRAY:  # readers check what libraries decode
        return True
    for position in range(len(refs)):
        if refs[position] != NO_BLOB and not _holds_cell(blobs[refs[position]], field, position):
            return False
    return True


@kernel
def are_cells_sound(blobs: ReadOnly[Blob], plan: LayoutPlan, number: int, refs: ReadOnly[Int32]) -> bool:
    """Whether the references are safe to read as cells of that field."""
    return _are_in_range(len(blobs) - 1, refs) and _hold_cells(blobs, plan.fields[number], refs)


@helper
def is_well_formed(blobs: ReadOnly[Blob], last_id: int, plan: LayoutPlan, head: Blob) -> bool:
    if not _has_its_length(plan, head) or not _are_in_range(last_id, refs_of(plan, head)):
        return False
    for field in plan.fields:
        if field.track != INLINE and not _hold_cells(blobs, field, refs_of_track(plan, plan.tracks[field.track], head)):
            return False
    return True


@kernel
def count_well_formed(
    blobs: ReadOnly[Blob],
    last_id: int,
    heads: ReadOnly[Int32],
    plans: ReadOnly[Ref[LayoutPlan]],
    layout_of: ReadOnly[Int32],
) -> int:
    """How many items come before the first that does not follow its layout, or refers to a blob above `last_id`."""
    for index in range(len(heads)):
        layout = layout_index(layout_of, index)
        if not 0 <= layout < len(plans):
            return index
        plan = plans[layout]
        head = blobs[heads[index]]
        if len(plan.tracks) == 0:
            if head.length != plan.refs_start:
                return index
        elif not is_well_formed(blobs, last_id, plan, head):
            return index
    return len(heads)


@kernel
def measure_tracks(
    blobs: ReadOnly[Blob],
    heads: ReadOnly[Int32],
    plan: LayoutPlan,
    fields: Matrix[ReadOnly[int]],
    rows: ReadOnly[int],
    lengths: Matrix[Array[int]],
) -> None:
    """Note the items' lengths, in a line for each of `fields`. Those give a track, and the references to an entry.

    `rows` gives each item's column, or is empty if they come in order.
    """
    for index in range(len(heads)):
        row = rows[index] if len(rows) else index
        for line in range(len(fields)):
            refs = _count_refs(plan, plan.tracks[fields[line][0]], blobs[heads[index]])
            lengths[line][row] = refs // fields[line][1]
