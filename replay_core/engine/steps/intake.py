"""Taking steps in. Each comes as a whole one-step transition, so that it can start a stream as well as extend one."""

import numpy as np

from replay_core.engine.index.slots import charge, hash_key, take_slot
from replay_core.engine.intake_kernels import Desk, Receipt, adopt_shared, finish_write, room_suffices
from replay_core.engine.mutation import ALL_INSERTED, OUT_OF_MEMORY, default_priority
from replay_core.engine.steps.streams import (
    NO_STREAM,
    POSITION_MASK,
    StepsState,
    append_position,
    evict_steps,
    find_stream,
    free_stream,
    make_wait,
    name_stream,
    note_arrival,
    positions_of,
    reserve_positions,
    reveal,
    take_stream,
    truncate,
    unname_stream,
)
from replay_core.jit import Array, Bytes, Int32, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.memory import copy, fill_zeros
from replay_core.storage.blobs import NO_BLOB, Blob, StoreState, allocate, data_of, release
from replay_core.storage.cutting import MOST_AGE, StepHeader, StepStamp
from replay_core.storage.plans import INLINE, Plan, refs_of_track

_LAST_POSITION = 2**62 - 1


class Move(Record):
    """A part of a transition that goes into a node."""

    track: int  # of the transition, or INLINE
    takes_refs: bool  # the track's references, and not `size` bytes at `offset` of its one blob
    offset: int
    size: int
    target: int  # in the node


class IntakePlan(Record):
    transition: Plan
    node_bytes: int
    horizon: int
    opening: ReadOnly[Move]  # `obs`, for a node that starts an episode or a stream
    step: ReadOnly[Move]  # the step and `next_obs`


@helper
def _make_node(
    store: StoreState, plan: IntakePlan, moves: ReadOnly[Move], packed: ReadOnly[Blob], head: Blob, ids: ReadOnly[Int32]
) -> int:
    """Returns NO_BLOB if memory ran out."""
    node = allocate(store, plan.node_bytes)
    if node == NO_BLOB:
        return NO_BLOB
    data = data_of(store.blobs[node])
    fill_zeros(data)
    for move in moves:
        if move.track == INLINE:
            copy(data.after(move.target), data_of(head).part(move.offset, move.size))
        else:
            _move_track(plan.transition, move, packed, head, ids, data.after(move.target))
    return node


@inlined
def _move_track(plan: Plan, move: Move, packed: ReadOnly[Blob], head: Blob, ids: ReadOnly[Int32], out: Bytes) -> None:
    refs = refs_of_track(plan, plan.tracks[move.track], head)
    if move.takes_refs:
        for index in range(len(refs)):
            out.cast(np.int32)[index] = ids[refs[index]]
    elif refs[0] != NO_BLOB:
        copy(out, data_of(packed[refs[0]]).part(move.offset, move.size))


@inlined
def _stream_for(steps: StepsState, stamp: StepStamp) -> int:
    """The stream that the step extends, or a new one, with room for two positions. NO_STREAM if memory ran out.

    If the step does not go on with a running episode, that ends as truncated.
    """
    number = find_stream(steps, stamp.stream)
    if number:
        stream = steps.streams[number]
        last = stream.oldest + stream.count - 1
        goes_on = stream.is_running and not stamp.first and stamp.position == last
        if stream.is_running and not goes_on and not truncate(steps, stream):
            return NO_STREAM
        if goes_on or (stamp.first and stamp.position == last + 1):
            if reserve_positions(stream, 2):
                return number
            return NO_STREAM
        unname_stream(steps, number)  # steps were lost, as in a restart, and no view may join the two sides
    number = take_stream(steps)
    if not reserve_positions(steps.streams[number], 2):
        free_stream(steps, number)
        return NO_STREAM
    steps.streams[number].oldest = stamp.position & _LAST_POSITION
    name_stream(steps, number, stamp.stream)
    return number


@inlined
def _add_step(
    steps: StepsState,
    plan: IntakePlan,
    packed: ReadOnly[Blob],
    head: Blob,
    ids: ReadOnly[Int32],
    key: int,
    priority: float,
) -> bool:
    """Returns False if memory ran out."""
    table = steps.table
    store = table.store
    stamp = data_of(head).cast(StepStamp)[0]
    number = _stream_for(steps, stamp)
    if number == NO_STREAM:
        return False
    stream = steps.streams[number]
    node = _make_node(store, plan, plan.step, packed, head, ids)
    opening = NO_BLOB
    if not stream.is_running:
        opening = _make_node(store, plan, plan.opening, packed, head, ids)
    if node == NO_BLOB or (opening == NO_BLOB and not stream.is_running):
        release(store, node)
        release(store, opening)
        if stream.count == 0:
            free_stream(steps, number)
        return False

    header = data_of(store.blobs[node]).cast(StepHeader)[0]
    header.mask = True
    header.first = stamp.first
    header.discount = stamp.discount
    age = 1
    if opening:
        charge(table, opening, steps.node_layout)
        append_position(stream, opening, 0)
    else:
        age = min(positions_of(stream)[stream.count - 1].age + 1, MOST_AGE)
    charge(table, node, steps.node_layout)
    append_position(stream, node, age)
    table.version += 2  # so versions bound how many positions a stream has gained
    stream.grown_at = table.version
    stream.horizon = plan.horizon
    stream.is_running = not (header.terminated or header.truncated)

    slot = take_slot(table)
    item = table.items[slot]
    item.key = key
    item.priority = priority
    item.times = 0
    item.head = (stream.oldest + stream.count - 2) & POSITION_MASK
    item.layout = number
    hash_key(table, slot)
    note_arrival(steps, slot)
    make_wait(table, stream, slot)
    reveal(table, stream)
    table.num_inserted += 1
    return True


@kernel
def has_room_for_steps(steps: StepsState, count: int, blobs: int, nbytes: int, has_refs: bool) -> bool:
    return (
        room_suffices(steps.table, count, blobs, nbytes, has_refs)
        and steps.stream_high + count <= len(steps.streams)
        and len(steps.later) >= len(steps.table.items)
    )


@kernel
def insert_steps(
    steps: StepsState,
    plan: IntakePlan,
    desk: Desk,
    count: int,
    lengths: ReadOnly[Int32],
    names: ReadOnly[Int32],
    held: Array[Int32],
    layout_of: ReadOnly[Int32],
    priorities: ReadOnly[float],
    receipt: Receipt,
) -> int:
    """`insert_items` for a table of steps, which all have one layout."""
    store = steps.table.store
    if not adopt_shared(store, desk, lengths, names, held):
        return OUT_OF_MEMORY
    priority = default_priority(steps.table, priorities)
    for index in range(count):
        if len(priorities):
            priority = priorities[index]
        head = desk.blobs[desk.heads[index]]
        if not _add_step(steps, plan, desk.blobs, head, desk.ids, desk.keys.next + index, priority):
            finish_write(store, desk, receipt, index)
            return OUT_OF_MEMORY
        evict_steps(steps)
    finish_write(store, desk, receipt, count)
    return ALL_INSERTED
