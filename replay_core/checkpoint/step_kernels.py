"""Flat copies of a table's streams, and streams made from them."""

import math

from replay_core.checkpoint.segments import MALFORMED, OUT_OF_MEMORY, PLACED, are_present
from replay_core.engine.index.keys import count_steps
from replay_core.engine.index.slots import charge_refs
from replay_core.engine.index.state import DRAWABLE, RETIRED, WAITING, StepItem
from replay_core.engine.steps.appending import NO_PRIORITY
from replay_core.engine.steps.streams import (
    CHUNK_BYTES,
    MOST_CHUNK_BITS,
    POSITION_MASK,
    StepsState,
    Stream,
    chunk_at,
    free_stream,
    grown_ring,
    index_in_chunk,
    name_stream,
    note_serial,
    refs_in,
    reserve_serial,
    row_at,
    starts_episode,
)
from replay_core.jit import Array, Int8, Int32, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.bits import highest_one, shift_right
from replay_core.jit.memory import fill_zeros
from replay_core.storage.items.plans import LayoutPlan, is_well_formed
from replay_core.storage.pool.blobs import Blob, data_of, retain

_MOST_POSITIONS = 2**62


class SavedStream(Record, packed=True):
    """A stream, as a checkpoint has it."""

    name: int
    origin: int
    oldest: int
    rows: int  # 0 for an unused number
    horizon: Int32
    chunk_bits: Int8
    is_named: Int8
    is_running: Int8


class SavedChunk(Record, packed=True):
    """A chunk of a stream, as a checkpoint has it."""

    firsts: int
    blob: Int32


@inlined
def _count_chunks(oldest: int, rows: int, chunk_bits: int) -> int:
    if rows == 0:
        return 0
    return ((oldest + rows - 1) >> chunk_bits) - (oldest >> chunk_bits) + 1


@kernel
def copy_streams(steps: StepsState, streams: Array[SavedStream]) -> int:
    """Fill in zeroed records, from stream 1 on. Returns the number of their chunks."""
    chunks = 0
    for index in range(len(streams)):
        stream = steps.streams[index + 1]
        if stream.newest < stream.oldest:
            continue
        saved = streams[index]
        saved.name = stream.name
        saved.origin = stream.origin
        saved.oldest = stream.oldest
        saved.rows = stream.newest + 1 - stream.oldest
        saved.horizon = stream.horizon
        saved.chunk_bits = stream.chunk_bits
        saved.is_named = int(stream.is_named)
        saved.is_running = int(stream.is_running)
        chunks += _count_chunks(saved.oldest, saved.rows, saved.chunk_bits)
    return chunks


@kernel
def copy_chunks(steps: StepsState, chunks: Array[SavedChunk]) -> None:
    """List the streams' chunks, and seal each stream's newest.

    The next row copies a sealed chunk while it is pinned, and makes it count as new.
    """
    for stream in steps.streams.part(1, steps.stream_high - 1):
        count = _count_chunks(stream.oldest, stream.newest + 1 - stream.oldest, stream.chunk_bits)
        for index in range(count):
            chunk = chunk_at(stream, stream.oldest + (index << stream.chunk_bits))
            chunks[index].firsts = chunk.firsts
            chunks[index].blob = chunk.blob
        chunks = chunks.after(count)
        if count and not stream.is_saved:
            used = (index_in_chunk(stream, stream.newest) + 1) * steps.row_bytes
            fill_zeros(data_of(steps.store.blobs[stream.last_blob]).after(used))  # it has bytes of earlier blobs
            stream.is_saved = True


@kernel
def mark_rows(
    steps: StepsState,
    streams: ReadOnly[SavedStream],
    chunks: ReadOnly[SavedChunk],
    blobs: ReadOnly[Blob],
    marks: Array[bool],
) -> None:
    """Mark the blobs that the saved rows refer to. It needs no lock, since of `steps` it reads only a row's sizes."""
    for saved in streams:
        for position in range(saved.oldest, saved.oldest + saved.rows):
            chunk = chunks[(position >> saved.chunk_bits) - (saved.oldest >> saved.chunk_bits)]
            start = (position & ((1 << saved.chunk_bits) - 1)) * steps.row_bytes
            for blob_id in refs_in(steps, data_of(blobs[chunk.blob]).part(start, steps.row_bytes)):
                marks[blob_id] = True
        chunks = chunks.after(_count_chunks(saved.oldest, saved.rows, saved.chunk_bits))


@inlined
def _is_in_range(saved: SavedStream) -> bool:
    return (
        -_MOST_POSITIONS < saved.origin < _MOST_POSITIONS
        and 0 <= saved.oldest < _MOST_POSITIONS
        and 2 <= saved.rows <= POSITION_MASK
        and saved.horizon > 0
        and 0 <= saved.chunk_bits <= MOST_CHUNK_BITS
    )


@helper
def _hold_chunks(steps: StepsState, stream: Stream, chunks: ReadOnly[SavedChunk]) -> bool:
    """Fill the stream's ring. Returns False unless each chunk is a blob of whole rows, with all that it should have."""
    store = steps.store
    most_rows = 1 << stream.chunk_bits
    start = stream.oldest - index_in_chunk(stream, stream.oldest)
    stream.episode_start = stream.oldest  # no view looks further back
    for saved in chunks:
        if not 0 < saved.blob < store.high:
            return False
        rows = min(stream.newest + 1 - start, most_rows)
        length = store.blobs[saved.blob].length
        if length % steps.row_bytes or not rows <= length // steps.row_bytes <= most_rows:
            return False
        if shift_right(shift_right(saved.firsts, rows - 1), 1):
            return False
        retain(store, saved.blob)
        chunk = chunk_at(stream, start)
        chunk.firsts = saved.firsts
        chunk.episode_start = stream.episode_start
        chunk.blob = saved.blob
        chunk.written_at = 0
        stream.last_blob = saved.blob
        if saved.firsts:
            stream.episode_start = start + highest_one(saved.firsts)
        start += most_rows
    return True


@kernel
def fill_streams(steps: StepsState, streams: ReadOnly[SavedStream], chunks: ReadOnly[SavedChunk]) -> int:
    """Make a new store's streams, from number 1 on, and give them the use of their chunks. Returns how it ended."""
    steps.stream_high = len(streams) + 1
    for number in range(1, steps.stream_high):
        saved = streams[number - 1]
        stream = steps.streams[number]
        if saved.rows == 0:
            stream.newest = stream.oldest - 1
            free_stream(steps, number)
            continue
        if not _is_in_range(saved):
            return MALFORMED
        count = _count_chunks(saved.oldest, saved.rows, saved.chunk_bits)
        if count > len(chunks):
            return MALFORMED
        address, size = grown_ring(0, 0, CHUNK_BYTES, 0, count - 1)
        if address == 0:
            return OUT_OF_MEMORY
        stream.chunks_address = address
        stream.chunks_size = size
        stream.name = saved.name
        stream.origin = saved.origin
        stream.oldest = saved.oldest
        stream.newest = saved.oldest + saved.rows - 1
        stream.revealed = stream.newest
        stream.horizon = saved.horizon
        stream.chunk_bits = saved.chunk_bits
        stream.is_running = saved.is_running != 0
        stream.is_saved = True
        if saved.is_named:
            name_stream(steps, number)
        if not _hold_chunks(steps, stream, chunks.part(0, count)):
            return MALFORMED
        chunks = chunks.after(count)
        steps.table.nbytes += saved.rows * steps.row_bytes
    return MALFORMED if len(chunks) else PLACED


@kernel
def hold_refs(steps: StepsState, plan: LayoutPlan, scratch: Blob) -> bool:
    """Give the rows the use of the blobs that they refer to. Returns False if one does not follow its layout."""
    store = steps.store
    scratch.length = steps.row_bytes
    for stream in steps.streams.part(1, steps.stream_high - 1):
        for position in range(stream.oldest, stream.newest + 1):
            row = row_at(steps, stream, position)
            scratch.address = row.address
            refs = refs_in(steps, row)
            if not (is_well_formed(store.blobs, store.high - 1, plan, scratch) and are_present(store, refs)):
                return False
            charge_refs(steps.table, refs)
    return True


@inlined
def _is_sound(item: StepItem) -> bool:
    has_priority = 0.0 <= item.priority < math.inf
    if item.stage == WAITING or item.stage == RETIRED:
        return item.times >= 0 and (has_priority or item.priority == NO_PRIORITY)
    return item.times >= 0 and has_priority and item.stage == DRAWABLE


@kernel
def link_steps(steps: StepsState, items: ReadOnly[StepItem], rows_passed: Array[int]) -> int:
    """Check that the items, oldest first, are just the streams' steps, and note which wait. Returns how it ended.

    `items` are to become the table's slots. `rows_passed` has a zero for each stream.
    """
    table = steps.table
    slot = table.oldest_slot
    for serial in range(count_steps(table)):
        item = items[slot]
        slot = slot + 1 if slot + 1 < len(items) else 1
        if not (_is_sound(item) and 0 < item.stream < steps.stream_high):
            return MALFORMED
        stream = steps.streams[item.stream]
        position = stream.oldest + rows_passed[item.stream]
        if position < stream.newest and starts_episode(stream, position + 1):  # a final observation
            position += 1
        if position >= stream.newest or starts_episode(stream, position + 1):
            return MALFORMED
        if item.position != position & POSITION_MASK:
            return MALFORMED
        rows_passed[item.stream] = position + 1 - stream.oldest
        table.retired += int(item.stage == RETIRED)
        if item.stage == WAITING:
            if not stream.is_running or position < stream.episode_start:
                return MALFORMED
            table.waiting += 1
            stream.revealed = min(stream.revealed, position)
        if position >= stream.revealed:
            if not reserve_serial(steps, stream, position):
                return OUT_OF_MEMORY
            note_serial(stream, position, serial)
    for number in range(1, steps.stream_high):
        stream = steps.streams[number]
        if stream.oldest + rows_passed[number] < stream.newest:
            return MALFORMED
    return PLACED
