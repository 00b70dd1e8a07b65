"""Streams: the rows of one env, in order. `storage/steps/rows.py` describes a row.

A row's *position* counts the rows before it in its stream, across episodes. A step is known by the position of the
observation that it was taken from, and lies in the next row. An episode's first row therefore holds no step.

A *chunk* is a run of a stream's rows, a power of two in number, stored as one blob.
"""

import numpy as np

from replay_core.engine.index.keys import count_steps, slot_after
from replay_core.engine.index.slots import charge_refs, discharge_refs
from replay_core.engine.index.state import StepItem, TableState
from replay_core.jit import Array, Bytes, Int8, Int32, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.bits import highest_one, shift_left, shift_right
from replay_core.jit.memory import bytes_at, copy, copy_long, fill_zeros, free, malloc
from replay_core.storage.pool.blobs import NO_BLOB, Blob, StoreState, allocate, data_of, make_writable, release
from replay_core.storage.steps.rows import DISCOUNT_START

NO_STREAM = 0
POSITION_MASK = 2**31 - 1  # an item keeps this much of its position
MOST_CHUNK_BITS = 6  # a chunk has a bit for each row in one word
MOST_CHUNK_BYTES = 2**13  # unless one row is larger
_FIRST_STRIDE = 64
_NOT_OBSERVED = -(2**31)  # the bits of a discount of -0.0, by which a load marks a step whose result it lacks


class Chunk(Record):
    """A run of a stream's rows, which is one blob."""

    firsts: int  # a bit for each row that starts an episode
    episode_start: int  # the position at which the episode of its first row starts
    blob: Int32
    written_at: Int32  # the table's version at its last `update`, modulo 2**32


CHUNK_BYTES = Chunk.dtype.itemsize


class Stream(Record):
    """The rows of one env, as a ring of chunks."""

    name: int
    origin: int  # the writer's number for position 0
    oldest: int  # the positions of its rows; `newest` is below `oldest` if it has none
    newest: int
    revealed: int  # the steps from here on wait for their horizon
    episode_start: int  # of the newest row
    # Two rings from malloc, each a power of two in size: a `Chunk` by position, and the serial of each step.
    # The second has only the waiting steps, until the table `keeps_serials`.
    chunks_address: int
    serials_address: int
    chunks_size: Int32
    serials_size: Int32
    # The table's version when the stream last grew or ended, lost a row, and was written to.
    grown_at: int
    trimmed_at: int
    written_at: int
    horizon: Int32
    chain: Int32  # the next stream in its hash bucket, or among the free ones
    last_blob: Int32  # of the newest row's chunk
    chunk_bits: Int8
    is_named: bool  # it can be found by its name; after a gap, a new stream takes that over
    is_running: bool  # its last episode has not ended
    is_saved: bool  # a checkpoint has its newest chunk as it is now


class StepsState(Record):
    """The streams of a table of `Steps`, as kernels see them."""

    table: TableState
    store: StoreState
    streams: Array[Stream]
    stream_high: int  # no stream from here on has been used
    free_stream: int  # the first of a list
    buckets: Array[Int32]
    # As in `RowFormat`.
    row_bytes: int
    obs_start: int
    refs_start: int
    obs_refs_start: int
    default_horizon: int
    random: int  # for hindsight goals
    new_priority: float  # what a step gets as it becomes drawable, if it came without a priority
    new_weight: float  # the sampler's, of that priority
    keeps_serials: bool  # from the first view that has to find a row's item


@inlined
def chunk_at(stream: Stream, position: int) -> Chunk:
    chunks = bytes_at(stream.chunks_address, stream.chunks_size * CHUNK_BYTES).cast(Chunk)
    return chunks[(position >> stream.chunk_bits) & (stream.chunks_size - 1)]


@inlined
def prefetch_chunk(stream: Stream, position: int) -> None:
    number = (position >> stream.chunk_bits) & (stream.chunks_size - 1)
    bytes_at(stream.chunks_address, 0).prefetch((number + 1) * CHUNK_BYTES - 1)


@inlined
def index_in_chunk(stream: Stream, position: int) -> int:
    return position & ((1 << stream.chunk_bits) - 1)


@inlined
def row_in(steps: StepsState, blob_id: int, index: int) -> Bytes:
    return data_of(steps.store.blobs[blob_id]).part(index * steps.row_bytes, steps.row_bytes)


@inlined
def row_at(steps: StepsState, stream: Stream, position: int) -> Bytes:
    return row_in(steps, chunk_at(stream, position).blob, index_in_chunk(stream, position))


@inlined
def refs_in(steps: StepsState, row: Bytes) -> Array[Int32]:
    return row.after(steps.refs_start).cast(np.int32)


@inlined
def has_refs(steps: StepsState) -> bool:
    return steps.refs_start < steps.row_bytes


@inlined
def position_of(stream: Stream, item: StepItem) -> int:
    return stream.oldest + ((item.position - stream.oldest) & POSITION_MASK)


@inlined
def starts_episode(stream: Stream, position: int) -> bool:
    return shift_right(chunk_at(stream, position).firsts, index_in_chunk(stream, position)) & 1 != 0


@inlined
def episode_start(stream: Stream, position: int) -> int:
    """Where the episode of this position starts, which may be before the stream's oldest row."""
    chunk = chunk_at(stream, position)
    up_to_here = shift_left(chunk.firsts, 63 - index_in_chunk(stream, position))
    if up_to_here == 0:
        return chunk.episode_start
    return position - 63 + highest_one(up_to_here)


@inlined
def episode_end(stream: Stream, position: int, limit: int) -> int:
    """The last position, up to `limit`, of the episode that holds `position`."""
    limit = min(limit, stream.newest)
    stride = _FIRST_STRIDE
    end = min(position + stride, limit)
    start = episode_start(stream, end)
    while end < limit and start <= position:
        stride *= 2
        end = min(position + stride, limit)
        start = episode_start(stream, end)
    while start > position:  # a later episode, so go to the position before its first
        end = start - 1
        start = episode_start(stream, end)
    return end


@inlined
def oldest_step(stream: Stream) -> int:
    """An episode's final observation stays until the next step is evicted, but no view shows it meanwhile."""
    return stream.oldest + int(starts_episode(stream, stream.oldest + 1))


@helper
def last_observed(steps: StepsState, stream: Stream, position: int) -> int:
    """The position, or the one before it if its observation only stands in for one that was not recorded."""
    if position < stream.newest and not starts_episode(stream, position + 1):
        return position
    return position - int(row_at(steps, stream, position).after(DISCOUNT_START).cast(np.int32)[0] == _NOT_OBSERVED)


@helper
def writable_chunk(steps: StepsState, stream: Stream, position: int) -> int:
    """The blob of a position's chunk, for a change to rows that it has. NO_BLOB if there is no room for a copy."""
    store = steps.store
    chunk = chunk_at(stream, position)
    if store.is_pinned and store.high >= len(store.blobs):
        return NO_BLOB
    blob_id = make_writable(store, chunk.blob)
    if blob_id:
        if stream.last_blob == chunk.blob:
            stream.last_blob = blob_id
        chunk.blob = blob_id
    return blob_id


@helper
def grown_ring(address: int, size: int, entry_bytes: int, first: int, last: int) -> tuple[int, int]:
    """The address and size of a ring with room for the entries from `first` up to and including `last`.

    It takes the place of the given one. If memory ran out, the address is 0 and that one stays.
    """
    new_size = max(size, 2)
    while new_size <= last - first:
        new_size *= 2
    new_address = malloc(new_size * entry_bytes)
    if new_address:
        old = bytes_at(address, size * entry_bytes)
        new = bytes_at(new_address, new_size * entry_bytes)
        for number in range(first, first + size):
            entry = old.part((number & (size - 1)) * entry_bytes, entry_bytes)
            copy(new.after((number & (new_size - 1)) * entry_bytes), entry)
        free(address)
    return new_address, new_size


@inlined
def _new_blob(steps: StepsState, rows: int) -> int:
    if steps.store.high >= len(steps.store.blobs):
        return NO_BLOB
    return allocate(steps.store, rows * steps.row_bytes)


@helper
def reserve_chunks(stream: Stream, position: int) -> bool:
    """Make room in the ring of chunks for the rows up to `position`. Returns False if memory ran out."""
    first = stream.oldest >> stream.chunk_bits
    last = position >> stream.chunk_bits
    if last - first < stream.chunks_size:
        return True
    address, size = grown_ring(stream.chunks_address, stream.chunks_size, CHUNK_BYTES, first, last)
    if address:
        stream.chunks_address = address
        stream.chunks_size = size
    return address != 0


@inlined
def _add_chunk(steps: StepsState, stream: Stream, position: int) -> bool:
    """Add a chunk for the row at `position`, which is the stream's next."""
    if not reserve_chunks(stream, position):
        return False
    is_first = stream.newest < stream.oldest
    rows = 1 << stream.chunk_bits
    if is_first:  # it grows, so that a stream of a few steps takes little
        rows = min(index_in_chunk(stream, position) + 2, rows)
    blob_id = _new_blob(steps, rows)
    if blob_id == NO_BLOB:
        return False
    if is_first:
        fill_zeros(data_of(steps.store.blobs[blob_id]))
    chunk = chunk_at(stream, position)
    chunk.firsts = 0
    chunk.episode_start = stream.episode_start
    chunk.blob = blob_id
    chunk.written_at = 0
    stream.last_blob = blob_id
    return True


@helper
def _prepare_chunk(steps: StepsState, stream: Stream) -> bool:
    """Make room in the stream's chunks for one more row. Returns False if there is none."""
    store = steps.store
    position = stream.newest + 1
    index = index_in_chunk(stream, position)
    if index == 0 or stream.newest < stream.oldest:
        if not _add_chunk(steps, stream, position):
            return False
    elif store.blobs[stream.last_blob].length < (index + 1) * steps.row_bytes:
        blob_id = _new_blob(steps, min(4 * index, 1 << stream.chunk_bits))
        if blob_id == NO_BLOB:
            return False
        copy_long(data_of(store.blobs[blob_id]), data_of(store.blobs[stream.last_blob]))
        release(store, stream.last_blob)
        chunk_at(stream, position).blob = blob_id
        stream.last_blob = blob_id
    elif stream.is_saved and writable_chunk(steps, stream, position) == NO_BLOB:
        return False
    stream.is_saved = False
    return True


@inlined
def has_room_for_row(steps: StepsState, stream: Stream) -> bool:
    """Make room to append a row. That is done in place, since readers without the lock keep to their own rows."""
    index = index_in_chunk(stream, stream.newest + 1)
    if index and not stream.is_saved and steps.store.blobs[stream.last_blob].length > index * steps.row_bytes:
        return True
    return _prepare_chunk(steps, stream)


@inlined
def append_row(steps: StepsState, stream: Stream, source: Blob) -> Bytes:
    stream.newest += 1
    row = row_in(steps, stream.last_blob, index_in_chunk(stream, stream.newest))
    copy(row, data_of(source))
    steps.table.nbytes += steps.row_bytes
    return row


@helper
def take_refs(steps: StepsState, row: Bytes, ids: ReadOnly[Int32]) -> None:
    """Make a new row's references the table's own. `ids` has the store's id for each number that one may be."""
    refs = refs_in(steps, row)
    for index in range(len(refs)):
        refs[index] = ids[refs[index]]
    charge_refs(steps.table, refs)


@inlined
def _serials(stream: Stream) -> Array[Int32]:
    """The low bits of the serials of a stream's steps, in a ring by position."""
    return bytes_at(stream.serials_address, 4 * stream.serials_size).cast(np.int32)


@inlined
def note_serial(stream: Stream, position: int, serial: int) -> None:
    _serials(stream)[position & (stream.serials_size - 1)] = serial


@inlined
def count_older(table: TableState, stream: Stream, position: int) -> int:
    """How many of the table's steps arrived before the one at `position`."""
    return (_serials(stream)[position & (stream.serials_size - 1)] - table.oldest_serial) & 0xFFFFFFFF


@helper
def _grow_serials(stream: Stream, first: int, last: int) -> bool:
    address, size = grown_ring(stream.serials_address, stream.serials_size, 4, first, last)
    if address:
        stream.serials_address = address
        stream.serials_size = size
    return address != 0


@inlined
def reserve_serial(steps: StepsState, stream: Stream, position: int) -> bool:
    """Make room to note the serial of the step at `position`. Returns False if memory ran out."""
    first = stream.oldest if steps.keeps_serials else stream.revealed
    return position - first < stream.serials_size or _grow_serials(stream, first, position)


@kernel
def keep_serials(steps: StepsState) -> bool:
    """Note the serial of every step, from now on too. Returns False if memory ran out."""
    for stream in steps.streams.part(1, steps.stream_high - 1):
        rows = stream.newest - stream.oldest
        if rows >= stream.serials_size and not _grow_serials(stream, stream.revealed, stream.revealed + rows):
            return False
    table = steps.table
    for older in range(count_steps(table)):
        item = table.steps[slot_after(table, older)]
        note_serial(steps.streams[item.stream], item.position, table.oldest_serial + older)
    steps.keeps_serials = True
    return True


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
def name_stream(steps: StepsState, number: int) -> None:
    stream = steps.streams[number]
    stream.is_named = True
    stream.chain = steps.buckets[_bucket(steps, stream.name)]
    steps.buckets[_bucket(steps, stream.name)] = number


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
    """The number of an unused stream, or NO_STREAM if there is no room for one."""
    number = steps.free_stream
    if number:
        steps.free_stream = steps.streams[number].chain
        return number
    if steps.stream_high == len(steps.streams):
        return NO_STREAM
    steps.stream_high += 1
    return steps.stream_high - 1


@inlined
def _free_rings(stream: Stream) -> None:
    free(stream.chunks_address)
    free(stream.serials_address)
    stream.chunks_address = 0
    stream.serials_address = 0
    stream.chunks_size = 0
    stream.serials_size = 0


@inlined
def drop_oldest_row(steps: StepsState, table: TableState, stream: Stream) -> None:
    """Drop a stream's oldest row. `table` is the one whose bytes and uses count it."""
    position = stream.oldest
    if has_refs(steps):
        discharge_refs(table, refs_in(steps, row_at(steps, stream, position)))
    table.nbytes -= steps.row_bytes
    stream.oldest += 1
    if index_in_chunk(stream, stream.oldest) == 0 or position == stream.newest:
        release(steps.store, chunk_at(stream, position).blob)


@helper
def free_stream(steps: StepsState, number: int) -> None:
    """Give up a stream, with the rows that it has left."""
    stream = steps.streams[number]
    while stream.oldest <= stream.newest:
        drop_oldest_row(steps, steps.table, stream)
    unname_stream(steps, number)
    _free_rings(stream)
    stream.is_running = False
    stream.chain = steps.free_stream
    steps.free_stream = number


@kernel
def release_rows(steps: StepsState, remains: TableState, most_rows: int) -> bool:
    """Take apart the streams of a table that was cleared. Returns whether any are left."""
    while steps.stream_high > 1 and most_rows > 0:
        stream = steps.streams[steps.stream_high - 1]
        most_rows -= 1 + (steps.row_bytes - steps.refs_start) // 4
        if stream.oldest <= stream.newest:
            drop_oldest_row(steps, remains, stream)
        else:
            _free_rings(stream)
            steps.stream_high -= 1
    return steps.stream_high > 1


@kernel
def free_all_rings(steps: StepsState) -> None:
    for stream in steps.streams.part(0, steps.stream_high):
        _free_rings(stream)
