"""Streams: the steps of one env, in order, and their items.

A stream is a list of positions, as `storage/cutting.py` describes them. Each has one blob, its *node*, which holds the
observation and the step that led to it. So an episode's first node holds no step, and nor does a stream's oldest.

Every step has an item, whose `layout` is the number of its stream and whose `head` is its position. A step stays until
it is the table's oldest and must make room, also if its item was deleted or has yet to be drawable.
"""

import numpy as np

from replay_core.engine.index.extremes import note_priority
from replay_core.engine.index.selectors import weigh
from replay_core.engine.index.slots import discharge, free_item, retire, show
from replay_core.engine.index.state import NO_SLOT, RETIRED, RING, WAITING, TableState
from replay_core.engine.remains import release_item
from replay_core.jit import Array, Int32, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy_long, free, malloc
from replay_core.storage.blobs import NO_BLOB, data_of, make_writable
from replay_core.storage.cutting import StepHeader
from replay_core.storage.packed import EpisodeEnd

NO_STREAM = 0
NO_VERSION = -1
POSITION_MASK = 2**31 - 1  # an item keeps this much of its position
_FIRST_STRIDE = 64


class Position(Record):
    node: Int32
    age: Int32


_POSITION_BYTES = Position.dtype.itemsize


class Stream(Record):
    name: int
    address: int  # of `capacity` positions from malloc, of which `count` from `start` on are in use
    capacity: int
    start: int
    count: int  # 0 in a free stream
    oldest: int  # the writer's number for the first position
    horizon: int
    # The table's version when the stream last grew or ended, lost its oldest step, and was written to.
    grown_at: int
    trimmed_at: int
    written_at: int
    chain: Int32  # the next stream in its hash bucket, or among the free ones
    first_waiting: Int32  # a list of the slots whose horizon has yet to arrive, linked by their `newer`
    last_waiting: Int32
    is_named: bool  # it can be found by its name; after a gap, a new stream takes that over
    is_running: bool  # its last episode has not ended


class StepsState(Record):
    table: TableState
    streams: Array[Stream]
    stream_high: int  # no stream from here on has been used
    free_stream: int  # the first of a list
    buckets: Array[Int32]
    later: Array[Int32]  # by slot: that of the step that arrived next
    oldest_slot: int
    newest_slot: int
    node_layout: int
    version_offset: int  # in a node, of the table's version at its last `update`; NO_VERSION if nothing is mutable
    frozen_at: int  # the table's version when the store was last frozen
    random: int


@inlined
def _buffer(stream: Stream) -> Array[Position]:
    return bytes_at(stream.address, stream.capacity * _POSITION_BYTES).cast(Position)


@inlined
def positions_of(stream: Stream) -> Array[Position]:
    return _buffer(stream).part(stream.start, stream.count)


@inlined
def index_of(stream: Stream, item_head: int) -> int:
    """Where a step's observation stands in `positions_of`."""
    return (item_head - stream.oldest) & POSITION_MASK


@inlined
def episode_end(positions: ReadOnly[Position], index: int, limit: int) -> int:
    """The last position, up to `limit`, of the episode that holds position `index`."""
    limit = min(limit, len(positions) - 1)
    stride = _FIRST_STRIDE
    end = min(index + stride, limit)
    while end < limit and positions[end].age >= end - index:
        stride *= 2
        end = min(index + stride, limit)
    while positions[end].age < end - index:  # a later episode, so go to the position before its first
        end -= positions[end].age + 1
    return end


@helper
def reserve_positions(stream: Stream, more: int) -> bool:
    """Returns False if memory ran out. A buffer is never more than a quarter larger than it had to be."""
    if stream.start + stream.count + more <= stream.capacity:
        return True
    capacity = stream.count + more + (stream.count >> 2) + 16
    address = malloc(capacity * _POSITION_BYTES)
    if address == 0:
        return False
    used = bytes_at(stream.address + stream.start * _POSITION_BYTES, stream.count * _POSITION_BYTES)
    copy_long(bytes_at(address, capacity * _POSITION_BYTES), used)
    free(stream.address)
    stream.address = address
    stream.capacity = capacity
    stream.start = 0
    return True


@inlined
def append_position(stream: Stream, node: int, age: int) -> None:
    position = _buffer(stream)[stream.start + stream.count]
    position.node = node
    position.age = age
    stream.count += 1


@inlined
def _bucket(steps: StepsState, name: int) -> int:
    return name & (len(steps.buckets) - 1)  # names are random, and those of one writer consecutive


@inlined
def find_stream(steps: StepsState, name: int) -> int:
    number = steps.buckets[_bucket(steps, name)]
    while number and steps.streams[number].name != name:
        number = steps.streams[number].chain
    return number


@inlined
def name_stream(steps: StepsState, number: int, name: int) -> None:
    stream = steps.streams[number]
    stream.name = name
    stream.is_named = True
    stream.chain = steps.buckets[_bucket(steps, name)]
    steps.buckets[_bucket(steps, name)] = number


@helper
def unname_stream(steps: StepsState, number: int) -> None:
    stream = steps.streams[number]
    if not stream.is_named:
        return
    stream.is_named = False
    before = steps.buckets[_bucket(steps, stream.name)]
    if before == number:
        steps.buckets[_bucket(steps, stream.name)] = stream.chain
        return
    while steps.streams[before].chain != number:
        before = steps.streams[before].chain
    steps.streams[before].chain = stream.chain


@inlined
def take_stream(steps: StepsState) -> int:
    number = steps.free_stream
    if number:
        steps.free_stream = steps.streams[number].chain
        return number
    steps.stream_high += 1
    return steps.stream_high - 1


@helper
def free_stream(steps: StepsState, number: int) -> None:
    """Give up a stream that has no positions."""
    stream = steps.streams[number]
    unname_stream(steps, number)
    free(stream.address)
    stream.address = 0
    stream.capacity = 0
    stream.start = 0
    stream.is_running = False
    stream.chain = steps.free_stream
    steps.free_stream = number


@inlined
def note_arrival(steps: StepsState, slot: int) -> None:
    steps.later[slot] = NO_SLOT
    if steps.oldest_slot:
        steps.later[steps.newest_slot] = slot
    else:
        steps.oldest_slot = slot
    steps.newest_slot = slot


@inlined
def make_wait(table: TableState, stream: Stream, slot: int) -> None:
    """Keep an item that is outside the selectors there, until `reveal`."""
    item = table.items[slot]
    item.older = WAITING
    item.newer = NO_SLOT
    table.waiting += 1
    if stream.first_waiting:
        table.items[stream.last_waiting].newer = slot
    else:
        stream.first_waiting = slot
    stream.last_waiting = slot


@helper
def reveal(table: TableState, stream: Stream) -> None:
    """Make the steps drawable whose horizon, or whose episode's end, has arrived."""
    while stream.first_waiting:
        slot = stream.first_waiting
        item = table.items[slot]
        if stream.is_running and stream.count - 1 - index_of(stream, item.head) < stream.horizon:
            return
        stream.first_waiting = item.newer
        if item.older == WAITING:  # unless it was deleted
            table.waiting -= 1
            item.version = table.version
            note_priority(table, slot, item.priority)  # while it waited, it did not count as the smallest
            newest = table.items[RING].older
            show(table, slot, newest, weigh(table.sampler, item.priority), weigh(table.remover, item.priority))


@inlined
def node_version(steps: StepsState, node: int) -> Array[Int32]:
    return data_of(steps.table.store.blobs[node]).part(steps.version_offset, 4).cast(np.int32)


@inlined
def is_written_since(steps: StepsState, node: int, version: int) -> bool:
    """As for items, a node may pass for written when it is 2**32 versions old."""
    now = steps.table.version
    return (now - node_version(steps, node)[0]) & 0xFFFFFFFF < now - version


@helper
def truncate(steps: StepsState, stream: Stream) -> bool:
    """End the stream's running episode at its last step. Returns False if memory ran out."""
    table = steps.table
    last = positions_of(stream)[stream.count - 1]
    node = make_writable(table.store, last.node)
    if node == NO_BLOB:
        return False
    last.node = node
    data_of(table.store.blobs[node]).cast(StepHeader)[0].truncated = True
    table.version += 1
    stream.grown_at = table.version
    stream.is_running = False
    reveal(table, stream)
    return True


@kernel
def end_episodes(steps: StepsState, ends: ReadOnly[EpisodeEnd]) -> bool:
    """An end that its stream has passed does nothing. Returns False if memory ran out."""
    for end in ends:
        stream = steps.streams[find_stream(steps, end.stream)]
        if stream.is_running and stream.oldest + stream.count - 1 <= end.position and not truncate(steps, stream):
            return False
    return True


@inlined
def _drop_position(steps: StepsState, stream: Stream) -> None:
    discharge(steps.table, positions_of(stream)[0].node, steps.node_layout)
    stream.start += 1
    stream.count -= 1
    stream.oldest += 1


@helper
def _evict_oldest(steps: StepsState) -> None:
    table = steps.table
    slot = steps.oldest_slot
    steps.oldest_slot = steps.later[slot]
    item = table.items[slot]
    stream = steps.streams[item.layout]
    if stream.first_waiting == slot:
        stream.first_waiting = item.newer
    if item.older != RETIRED:
        retire(table, slot)
    table.retired -= 1
    _drop_position(steps, stream)
    if stream.count == 1 or positions_of(stream)[1].age == 0:  # no step is taken from the next observation
        _drop_position(steps, stream)
    stream.trimmed_at = table.version
    if stream.count == 0:
        free_stream(steps, item.layout)
    free_item(table, slot)


@inlined
def evict_steps(steps: StepsState) -> None:
    """Evict the oldest steps until the table is within its bounds."""
    table = steps.table
    while steps.oldest_slot and (
        table.size + table.leased + table.waiting + table.retired > table.max_size or table.nbytes > table.max_bytes
    ):
        _evict_oldest(steps)


@kernel
def evict_all(steps: StepsState) -> None:
    table = steps.table
    table.version += 1
    while steps.oldest_slot:
        _evict_oldest(steps)
    table.high = 1
    table.free_slot = NO_SLOT
    table.keeps_census = False
    table.uses_census = False


@kernel
def link_steps(steps: StepsState, order: ReadOnly[Int32]) -> None:
    """Note the order in which the steps of these slots arrived, and which of them wait."""
    table = steps.table
    steps.oldest_slot = NO_SLOT
    table.waiting = 0
    for stream in steps.streams.part(0, steps.stream_high):
        stream.first_waiting = NO_SLOT
    for slot in order:
        note_arrival(steps, slot)
        if table.items[slot].older == WAITING:
            make_wait(table, steps.streams[table.items[slot].layout], slot)


@kernel
def release_nodes(steps: StepsState, remains: TableState, most_blobs: int) -> bool:
    """Take apart the streams of a table that was cleared. Returns whether any are left."""
    while steps.stream_high > 1 and most_blobs > 0:
        stream = steps.streams[steps.stream_high - 1]
        most_blobs -= 1
        if stream.count:
            most_blobs -= release_item(remains, positions_of(stream)[stream.count - 1].node, steps.node_layout)
            stream.count -= 1
        else:
            free(stream.address)
            stream.address = 0
            steps.stream_high -= 1
    return steps.stream_high > 1


@kernel
def free_buffers(steps: StepsState) -> None:
    for stream in steps.streams.part(0, steps.stream_high):
        free(stream.address)
        stream.address = 0
