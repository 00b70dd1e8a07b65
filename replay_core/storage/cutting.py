"""The cutter: it makes an item's head out of a run of one env's steps. Writers and views both use it.

An env's history is a list of *positions*, counted across episodes. A position stands for one observation and for the
step taken from it; an episode's final observation has no step. Its record holds some blob references, and last its
*age*: how many steps of its episode came before it. `storage/cutters.py` plans what to cut.
"""

import math

import numpy as np

from replay_core.jit import Array, Bytes, Float32, Int32, ReadOnly, Record, helper, inlined
from replay_core.jit.memory import fill_zeros
from replay_core.spec.arrays import LARGEST_FLOAT32
from replay_core.storage.blobs import NO_BLOB, Blob, data_of

AT_FIRST, AT_LAST, THROUGHOUT, AT_OFFSETS, AT_GOAL = range(5)  # which positions of an item a track covers
IN_RECORD = -1
MOST_AGE = 2**30


class StepHeader(Record):
    """The start of a step's blob, and of a transition's own bytes. The reward's float32s follow it."""

    terminated: bool
    truncated: bool
    mask: bool  # false only in padding
    first: bool
    discount: Float32


REWARD_START = StepHeader.dtype.itemsize


class StepStamp(Record):
    """What starts the head of a step on its way into a table of `Steps`."""

    stream: int  # a random name for the env's history
    position: int
    discount: Float32  # the env's own
    first: bool


class Track(Record):
    """For each position that it covers, a track takes `width` references from each of the last `depth` positions."""

    column: int  # in a position's record
    inner: int  # IN_RECORD, or where the references start in the blob that the column names
    width: int
    is_obs: bool
    depth: int
    stacks_zeros: bool  # a stack at an episode's start is padded with zeros, and not with the first frame
    span: int
    first_offset: int  # AT_OFFSETS: its part of the cutter's `offsets`
    offset_count: int


class MaskPlan(Record):
    """A window's flags for some offsets, which lie in its head."""

    is_obs: bool
    first_offset: int
    offset_count: int
    start: int


class Cutter(Record):
    record_width: int
    header_column: int  # names the blob that starts with a `StepHeader`
    step_shift: int  # 1 if a step is kept in the record of the observation that it led to
    tracks: ReadOnly[Track]
    offsets: ReadOnly[int]
    masks: ReadOnly[MaskPlan]
    repeats_edges: bool  # AT_OFFSETS pads with the nearest position, and not with zeros
    has_track_lengths: bool  # each track varies in length, so the head starts with their counts
    is_transition: bool
    header_start: int  # of a transition's header in its head
    reward_count: int
    gamma: float
    refs_start: int
    fixed_refs: int  # an item has this many references,
    step_refs: int  # and this many more for each step
    has_overflowed: bool  # a sum of finite rewards, or a product of discounts, has become infinite


class Cut(Record):
    """Which positions one item is made of. Those outside `low` to `high` are padding."""

    first: int
    steps: int
    low: int
    high: int  # an observation from which no step counts
    goal: int
    ring_mask: int  # a position's record is the one at `position & ring_mask`


@inlined
def head_bytes(cutter: Cutter, steps: int) -> int:
    return cutter.refs_start + 4 * (cutter.fixed_refs + steps * cutter.step_refs)


@inlined
def _record(cutter: Cutter, records: ReadOnly[Int32], cut: Cut, position: int) -> ReadOnly[Int32]:
    return records.part((position & cut.ring_mask) * cutter.record_width, cutter.record_width)


@inlined
def _highest(cut: Cut, is_obs: bool) -> int:
    if is_obs:
        return cut.high
    return cut.high - 1


@inlined
def _fill_padding(out: Array[Int32]) -> None:
    fill_zeros(out.cast(np.uint8))


@helper
def _write_position(
    cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, track: Track, at: int, out: Array[Int32]
) -> None:
    """Write a track's references for one position that is no padding."""
    if not track.is_obs:
        at += cutter.step_shift
    age = _record(cutter, records, cut, at)[cutter.record_width - 1]
    for back in range(track.depth - 1, -1, -1):
        refs = _record(cutter, records, cut, at - min(back, age)).after(track.column)
        if track.inner != IN_RECORD:
            refs = data_of(blobs[refs[0]]).after(track.inner).cast(np.int32)
        is_padding = back > age and track.stacks_zeros
        for index in range(track.width):
            if is_padding:
                out[index] = NO_BLOB
            else:
                out[index] = refs[index]
        out = out.after(track.width)


@inlined
def _write_run(
    cutter: Cutter,
    blobs: ReadOnly[Blob],
    records: ReadOnly[Int32],
    cut: Cut,
    track: Track,
    first: int,
    count: int,
    out: Array[Int32],
) -> None:
    """Write a track's references for `count` positions in a row."""
    width = track.depth * track.width
    start = max(first, cut.low)
    stop = min(first + count, _highest(cut, track.is_obs) + 1)
    if stop - start < count:
        _fill_padding(out.part(0, count * width))
    if width == 1 and track.inner == IN_RECORD:  # the common case, without a call for each position
        shift = 0
        if not track.is_obs:
            shift = cutter.step_shift
        for position in range(start, stop):
            out[position - first] = _record(cutter, records, cut, position + shift)[track.column]
        return
    for position in range(start, stop):
        _write_position(cutter, blobs, records, cut, track, position, out.after((position - first) * width))


@helper
def _write_at_offsets(
    cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, track: Track, out: Array[Int32]
) -> None:
    width = track.depth * track.width
    for offset in cutter.offsets.part(track.first_offset, track.offset_count):
        position = cut.first + offset
        nearest = min(max(position, cut.low), _highest(cut, track.is_obs))
        if nearest == position or cutter.repeats_edges:
            _write_position(cutter, blobs, records, cut, track, nearest, out)
        else:
            _fill_padding(out.part(0, width))
        out = out.after(width)


@inlined
def _write_masks(cutter: Cutter, cut: Cut, head: Bytes) -> None:
    for mask in cutter.masks:
        for index in range(mask.offset_count):
            position = cut.first + cutter.offsets[mask.first_offset + index]
            head[mask.start + index] = int(cut.low <= position <= _highest(cut, mask.is_obs))


@inlined
def _step_bytes(cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, position: int) -> Bytes:
    return data_of(blobs[_record(cutter, records, cut, position + cutter.step_shift)[cutter.header_column]])


@inlined
def _write_transition(cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, out: Bytes) -> None:
    rewards = out.after(REWARD_START).cast(np.float32)
    discount = 1.0
    for index in range(max(cutter.reward_count, 1)):
        total = 0.0
        discount = 1.0
        for position in range(cut.first, cut.first + cut.steps):
            step = _step_bytes(cutter, blobs, records, cut, position)
            if cutter.reward_count:
                total += discount * step.after(REWARD_START).cast(np.float32)[index]
            discount *= cutter.gamma * step.cast(StepHeader)[0].discount
        if cutter.reward_count:
            rewards[index] = total
        if LARGEST_FLOAT32 < abs(total) < math.inf or discount > LARGEST_FLOAT32:
            cutter.has_overflowed = True
    last = _step_bytes(cutter, blobs, records, cut, cut.first + cut.steps - 1).cast(StepHeader)[0]
    header = out.cast(StepHeader)[0]
    header.terminated = last.terminated
    header.truncated = last.truncated
    header.mask = True
    header.first = False
    header.discount = discount
    if last.terminated:
        header.discount = 0.0


@helper
def cut_item(cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, head: Bytes) -> None:
    """Fill a head of `head_bytes`, except for what lies before a transition's header. It takes no use of any blob."""
    refs = head.after(cutter.refs_start).cast(np.int32)
    for number in range(len(cutter.tracks)):
        track = cutter.tracks[number]
        first = cut.first
        count = 1
        if track.span == AT_FIRST:
            first = max(cut.first, cut.low)
        elif track.span == AT_LAST:
            first = cut.first + cut.steps
        elif track.span == AT_GOAL:
            first = cut.goal
        elif track.span == AT_OFFSETS:
            count = track.offset_count
        elif track.is_obs:
            count = cut.steps + 1
        else:
            count = cut.steps
        if track.span == AT_OFFSETS:
            _write_at_offsets(cutter, blobs, records, cut, track, refs)
        else:
            _write_run(cutter, blobs, records, cut, track, first, count, refs)
        written = count * track.depth * track.width
        refs = refs.after(written)
        if cutter.has_track_lengths:
            head.cast(np.int32)[number] = written
    _write_masks(cutter, cut, head)
    if cutter.is_transition:
        _write_transition(cutter, blobs, records, cut, head.after(cutter.header_start))
