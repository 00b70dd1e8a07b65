"""What a writer has made for one table, and has yet to send: the heads of items, or the stamps and rows of steps."""

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, Record, inlined, kernel
from replay_core.jit.memory import copy
from replay_core.storage.items.cutting import Cutter, TrackSource
from replay_core.storage.pool.blobs import Blob, StoreState, data_of, release, release_all
from replay_core.storage.steps.rows import EpisodeEnd, StepStamp
from replay_core.writers.env.entries import StagedField

WHOLE_EPISODE = 0
NO_ROW = 0
_STAMP_BYTES = StepStamp.dtype.itemsize


class Outbox(Record):
    """What a writer has made for one table, and has yet to send."""

    count: int
    homes: Array[Int32]  # items with the same number go to the same shard
    priorities: Array[float]
    weighed: int  # the first so many have their priorities
    confirmed: int  # items in all
    ticket: int  # changes with each confirmation
    end_count: int  # of the `EpisodeEnd`s that are to follow a table's steps


class ItemOutbox(Outbox):
    """An outbox of heads. It also says when the table's items are cut."""

    cutter: Cutter
    length: int  # or WHOLE_EPISODE
    stride: int
    burn_in: int
    pad: bool
    across_episodes: bool
    starts: Array[int]  # for each env, the position at which its next item starts
    covered: Array[int]  # and that at which its last one ended
    heads: Array[Int32]  # each holds a use of its references


class StepOutbox(Outbox):
    """An outbox of stamps, whose rows lie in a pool.

    A row is used by the stamps that name it, and by its env while it is the last.
    """

    # As in `RowFormat`.
    row_bytes: int
    obs_start: int
    refs_start: int
    horizon: int
    obs_fields: ReadOnly[StagedField]  # those that lie in the row itself
    step_fields: ReadOnly[StagedField]
    tracks: ReadOnly[TrackSource]
    pool: Bytes
    rows: Array[Blob]  # each holds a use of its references
    rows_high: int  # no row from here on has been used
    free_rows: Array[Int32]
    free_count: int
    last_rows: Array[Int32]  # by env
    stamps: Array[StepStamp]
    ends: Array[EpisodeEnd]


@inlined
def take_row(outbox: StepOutbox) -> int:
    """A row with one use, and with any content."""
    if outbox.free_count:
        outbox.free_count -= 1
        row = outbox.free_rows[outbox.free_count]
    else:
        row = outbox.rows_high
        outbox.rows_high += 1
        outbox.rows[row].address = outbox.pool.part(row * outbox.row_bytes, outbox.row_bytes).address
        outbox.rows[row].length = outbox.row_bytes
    outbox.rows[row].uses = 1
    return row


@inlined
def refs_of_row(outbox: StepOutbox, row: int) -> Array[Int32]:
    return data_of(outbox.rows[row]).after(outbox.refs_start).cast(np.int32)


@inlined
def release_row(store: StoreState, outbox: StepOutbox, row: int) -> None:
    if row == NO_ROW:
        return
    outbox.rows[row].uses -= 1
    if outbox.rows[row].uses == 0:
        if len(outbox.tracks):
            release_all(store, refs_of_row(outbox, row))
        outbox.free_rows[outbox.free_count] = row
        outbox.free_count += 1


@inlined
def _move_up(outbox: Outbox, count: int) -> None:
    outbox.count -= count
    outbox.weighed = max(outbox.weighed - count, 0)
    for index in range(outbox.count):
        outbox.homes[index] = outbox.homes[count + index]
    for index in range(outbox.weighed):
        outbox.priorities[index] = outbox.priorities[count + index]
    outbox.confirmed += count
    outbox.ticket += 1


@kernel
def drop_items(store: StoreState, outbox: ItemOutbox, count: int) -> None:
    """Take the first `count` items out, since they are in their table."""
    for head_id in outbox.heads.part(0, count):
        release_all(store, data_of(store.blobs[head_id]).after(outbox.cutter.refs_start).cast(np.int32))
        release(store, head_id)
    _move_up(outbox, count)
    for index in range(outbox.count):
        outbox.heads[index] = outbox.heads[count + index]


@kernel
def drop_steps(store: StoreState, outbox: StepOutbox, count: int) -> None:
    """Take the first `count` steps out, since they are in their table."""
    for stamp in outbox.stamps.part(0, count):
        release_row(store, outbox, stamp.before)
        release_row(store, outbox, stamp.row)
    _move_up(outbox, count)
    stamps = outbox.stamps.cast(np.uint8)
    for index in range(outbox.count if count else 0):
        copy(stamps.after(index * _STAMP_BYTES), stamps.part((count + index) * _STAMP_BYTES, _STAMP_BYTES))
