"""The cutter: it makes an item's head out of a run of one env's steps, for the kinds that are cut when written.

An env's history is a list of *positions*, counted across episodes. A position stands for one observation and for the
step taken from it; an episode's final observation has no step. Its record holds some blob references, and last its
*age*: how many steps of its episode came before it. `storage/items/cutters.py` plans what to cut.
"""

from dataclasses import dataclass

import numpy as np

from replay_core.jit import Array, Bytes, Float32, Int32, ReadOnly, Record, helper, inlined
from replay_core.jit.memory import fill_zeros
from replay_core.storage.pool.blobs import NO_BLOB, Blob, data_of
from replay_core.storage.steps.returns import write_return

AT_FIRST, AT_LAST, THROUGHOUT = range(3)  # which positions of an item a track covers
MOST_AGE = 2**30


class StepHeader(Record):
    """The start of a step's blob, and of a transition's own bytes. The reward's float32s follow it."""

    terminated: bool
    truncated: bool
    mask: bool  # false only in padding
    first: bool
    discount: Float32


REWARD_START = StepHeader.dtype.itemsize
_DISCOUNT_START = StepHeader.offset_of("discount")


@dataclass(init=False, unsafe_hash=True)
class TrackSource(Record):
    """Where the references of one track come from.

    For each position that it covers, it takes `width` references from each of the last `depth` positions.
    """

    column: int  # in a position's record
    width: int
    is_obs: bool
    depth: int
    stacks_zeros: bool  # a stack at an episode's start is padded with zeros, and not with the first frame
    span: int  # AT_FIRST, AT_LAST or THROUGHOUT


class Cutter(Record):
    """How the head of one kind of item is made, as kernels see it."""

    header_column: int  # names the blob that starts with a `StepHeader`
    tracks: ReadOnly[TrackSource]
    has_track_lengths: bool  # each track varies in length, so the head starts with their counts
    is_transition: bool
    return_floats: int  # the discount and the reward
    gamma: float
    steps: Array[int]  # room for the addresses that `write_return` takes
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
    record_width: int
    ring_mask: int  # a position's record is the one at `position & ring_mask`


@inlined
def last_shown(high: int, is_obs: bool) -> int:
    """The last position that is no padding, in an item or a view whose last observation is at `high`."""
    return high if is_obs else high - 1


@inlined
def head_bytes(cutter: Cutter, steps: int) -> int:
    return cutter.refs_start + 4 * (cutter.fixed_refs + steps * cutter.step_refs)


@inlined
def _record(records: ReadOnly[Int32], cut: Cut, position: int) -> ReadOnly[Int32]:
    return records.part((position & cut.ring_mask) * cut.record_width, cut.record_width)


@helper
def write_position(records: ReadOnly[Int32], cut: Cut, track: TrackSource, position: int, out: Array[Int32]) -> None:
    """Write a track's references for one position that is no padding."""
    age = _record(records, cut, position)[cut.record_width - 1]
    for back in range(track.depth - 1, -1, -1):
        refs = _record(records, cut, position - min(back, age)).after(track.column)
        is_padding = back > age and track.stacks_zeros
        for index in range(track.width):
            if is_padding:
                out[index] = NO_BLOB
            else:
                out[index] = refs[index]
        out = out.after(track.width)


@inlined
def _write_run(
    records: ReadOnly[Int32], cut: Cut, track: TrackSource, first: int, count: int, out: Array[Int32]
) -> None:
    """Write a track's references for `count` positions in a row."""
    width = track.depth * track.width
    start = max(first, cut.low)
    stop = min(first + count, last_shown(cut.high, track.is_obs) + 1)
    if stop - start < count:
        fill_zeros(out.part(0, count * width).cast(np.uint8))
    if width == 1:  # the common case, without a call for each position
        for position in range(start, stop):
            out[position - first] = _record(records, cut, position)[track.column]
        return
    for position in range(start, stop):
        write_position(records, cut, track, position, out.after((position - first) * width))


@inlined
def _write_transition(cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, out: Bytes) -> None:
    last = out
    for index in range(cut.steps):
        last = data_of(blobs[_record(records, cut, cut.first + index)[cutter.header_column]])
        cutter.steps[index] = last.part(_DISCOUNT_START, 4 * cutter.return_floats).address
    header = out.cast(StepHeader)[0]
    header.terminated = last.cast(StepHeader)[0].terminated
    header.truncated = last.cast(StepHeader)[0].truncated
    header.mask = True
    header.first = False
    floats = out.part(_DISCOUNT_START, 4 * cutter.return_floats).cast(np.float32)
    if not write_return(cutter.steps.part(0, cut.steps), cutter.gamma, header.terminated, floats):
        cutter.has_overflowed = True


@helper
def cut_item(cutter: Cutter, blobs: ReadOnly[Blob], records: ReadOnly[Int32], cut: Cut, head: Bytes) -> None:
    """Fill a head of `head_bytes`. It takes no use of any blob."""
    refs = head.after(cutter.refs_start).cast(np.int32)
    for number in range(len(cutter.tracks)):
        track = cutter.tracks[number]
        first = cut.first
        count = 1
        if track.span == AT_FIRST:
            first = max(cut.first, cut.low)
        elif track.span == AT_LAST:
            first = cut.first + cut.steps
        elif track.is_obs:
            count = cut.steps + 1
        else:
            count = cut.steps
        _write_run(records, cut, track, first, count, refs)
        written = count * track.depth * track.width
        refs = refs.after(written)
        if cutter.has_track_lengths:
            head.cast(np.int32)[number] = written
    if cutter.is_transition:
        _write_transition(cutter, blobs, records, cut, head)
