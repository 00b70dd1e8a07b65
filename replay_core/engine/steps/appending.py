"""A step's way through a table.

It joins its stream or starts one, and gets a slot and a key. It is *revealed*, and so becomes drawable, once its
horizon or its episode's end has arrived. The oldest steps are evicted to make room, and their rows leave their streams.
"""

from replay_core.engine.index.keys import count_steps, slot_after
from replay_core.engine.index.mutation import largest_priority
from replay_core.engine.index.selectors import weigh
from replay_core.engine.index.slots import show, withdraw
from replay_core.engine.index.state import FREE, GREW, RETIRED, TRIMMED, WAITING, TableState, log_change, note_change
from replay_core.engine.steps.streams import (
    MOST_CHUNK_BITS,
    MOST_CHUNK_BYTES,
    NO_STREAM,
    POSITION_MASK,
    StepsState,
    Stream,
    append_row,
    chunk_at,
    count_older,
    drop_oldest_row,
    find_stream,
    free_stream,
    has_refs,
    has_room_for_row,
    index_in_chunk,
    name_stream,
    note_serial,
    prefetch_chunk,
    reserve_chunks,
    reserve_serial,
    row_in,
    take_refs,
    take_stream,
    unname_stream,
    writable_chunk,
)
from replay_core.jit import Bytes, Int32, ReadOnly, helper, inlined, kernel
from replay_core.jit.bits import highest_one, shift_left
from replay_core.jit.memory import fill_zeros
from replay_core.storage.pool.blobs import NO_BLOB, Blob, data_of, has_room_for
from replay_core.storage.steps.rows import DEFAULT_HORIZON, EpisodeEnd, RowHeader, StepStamp

_LEAST_CHUNK_BITS = 3
_CHUNKS_A_STREAM = 8  # in a full table, so that those at its two ends waste little
_LAST_POSITION = 2**62 - 1
_STEPS_A_PASS = 32
_CACHE_LINE = 64
_MOST_PREFETCHED_BYTES = 512  # of a row; the CPU follows a longer copy by itself
NO_PRIORITY = -1.0  # of a waiting step that will get the largest live priority when it can be drawn


@inlined
def set_new_priority(steps: StepsState, largest: float) -> None:
    """Set what the next revealed steps get: the `largest` of all shards or, if that is negative, of this table."""
    table = steps.table
    priority = largest if largest >= 0.0 else largest_priority(table)
    if priority != steps.new_priority:
        steps.new_priority = priority
        steps.new_weight = weigh(table.sampler, priority)


@inlined
def _reveal(steps: StepsState, table: TableState, slot: int) -> None:
    item = table.steps[slot]
    weight = steps.new_weight
    if item.priority == NO_PRIORITY:
        item.priority = steps.new_priority
    elif item.priority != steps.new_priority:
        weight = weigh(table.sampler, item.priority)
    note_change(table, slot)
    show(table, slot, weight, 0.0)


@helper
def _reveal_due(steps: StepsState, stream: Stream) -> None:
    """Make the steps drawable whose horizon, or whose episode's end, has arrived."""
    table = steps.table
    end = stream.newest
    if stream.is_running:
        end -= stream.horizon - 1
    while stream.revealed < end:
        slot = slot_after(table, count_older(table, stream, stream.revealed))
        stream.revealed += 1
        if table.steps[slot].stage == WAITING:  # unless it was deleted
            table.waiting -= 1
            _reveal(steps, table, slot)


@helper
def _truncate(steps: StepsState, number: int) -> bool:
    """End the stream's running episode at its last step. Returns False if there is no room."""
    stream = steps.streams[number]
    table = steps.table
    blob_id = writable_chunk(steps, stream, stream.newest)
    if blob_id == NO_BLOB:
        return False
    row_in(steps, blob_id, index_in_chunk(stream, stream.newest)).cast(RowHeader)[0].truncated = True
    table.version += 1
    stream.grown_at = table.version
    stream.is_running = False
    log_change(table, GREW, number, stream.newest)
    _reveal_due(steps, stream)
    return True


@kernel
def end_episodes(steps: StepsState, ends: ReadOnly[EpisodeEnd]) -> int:
    """Truncate episodes, unless their streams have passed these ends. Returns how many there was room for."""
    set_new_priority(steps, -1.0)
    for index in range(len(ends)):
        number = find_stream(steps, ends[index].stream)
        stream = steps.streams[number]
        is_due = stream.is_running and stream.origin + stream.newest <= ends[index].position
        if is_due and not _truncate(steps, number):
            return index
    return len(ends)


@inlined
def _evict_oldest(steps: StepsState, table: TableState) -> None:
    slot = table.oldest_slot
    item = table.steps[slot]
    if item.stage == RETIRED:
        table.retired -= 1
        item.stage = FREE
    else:
        withdraw(table, slot, FREE)
    table.oldest_slot = slot_after(table, 1)
    table.oldest_serial += 1
    stream = steps.streams[item.stream]
    if stream.oldest & POSITION_MASK != item.position:  # the final observation of the episode before
        drop_oldest_row(steps, table, stream)
    drop_oldest_row(steps, table, stream)
    stream.revealed = max(stream.revealed, stream.oldest)
    stream.trimmed_at = table.version
    log_change(table, TRIMMED, item.stream, stream.oldest)
    if stream.oldest == stream.newest:
        free_stream(steps, item.stream)


@inlined
def _evict_excess(steps: StepsState, table: TableState) -> None:
    while count_steps(table) > table.max_size or table.nbytes > table.max_bytes:
        _evict_oldest(steps, table)


@kernel
def evict_steps(steps: StepsState, is_emptied: bool) -> None:
    """Bring the table within its bounds, or empty it."""
    table = steps.table
    table.version += 1
    while is_emptied and count_steps(table):
        _evict_oldest(steps, table)
    _evict_excess(steps, table)


@inlined
def _add_item(table: TableState, number: int, position: int, priority: float) -> int:
    """Give the step at this position of a stream the next slot and the next key. Returns the slot."""
    slot = slot_after(table, count_steps(table))
    if slot == table.high:
        table.high += 1
    item = table.steps[slot]
    item.priority = priority
    item.times = 0
    item.stream = number
    item.position = position & POSITION_MASK
    table.next_serial += 1
    return slot


@inlined
def _open_stream(steps: StepsState, stamp: StepStamp) -> int:
    number = take_stream(steps)
    if number == NO_STREAM:
        return NO_STREAM
    stream = steps.streams[number]
    by_envs = highest_one(steps.table.max_size // (_CHUNKS_A_STREAM * max(stamp.envs, 1)) | 1)
    by_bytes = highest_one(MOST_CHUNK_BYTES // steps.row_bytes | 1)
    stream.chunk_bits = min(max(by_envs, _LEAST_CHUNK_BITS), by_bytes, MOST_CHUNK_BITS)
    stream.name = stamp.stream
    # Envs that step together fill their chunks in turn, so that each new chunk takes the place of one just freed.
    stream.oldest = index_in_chunk(stream, stamp.stream) if stamp.envs > 1 else 0
    stream.newest = stream.oldest - 1
    stream.origin = (stamp.position & _LAST_POSITION) - stream.oldest
    stream.revealed = stream.oldest
    stream.episode_start = stream.oldest
    stream.last_blob = NO_BLOB
    stream.is_saved = False
    name_stream(steps, number)
    return number


@inlined
def _horizon_of(steps: StepsState, stamp: StepStamp) -> int:
    return stamp.horizon if stamp.horizon > DEFAULT_HORIZON else steps.default_horizon


@helper
def _start_episode(steps: StepsState, number: int, stamp: StepStamp, source: Blob, ids: ReadOnly[Int32]) -> int:
    """Give the step's observation a row, as it goes on with no running episode. Returns its stream, or NO_STREAM.

    `number` is the stream of its name, if any. A running episode there ends as truncated.
    """
    if number:
        stream = steps.streams[number]
        if stream.is_running and not _truncate(steps, number):
            return NO_STREAM
        if not stamp.first or stamp.position != stream.origin + stream.newest + 1:
            unname_stream(steps, number)  # steps were lost, as in a restart, and no view may join the two sides
            number = NO_STREAM
    if number == NO_STREAM:
        number = _open_stream(steps, stamp)
        if number == NO_STREAM:
            return NO_STREAM
    stream = steps.streams[number]
    # No stream ends with an episode's first row, so the step's own row must be sure of its room too.
    if not (
        has_room_for(steps.store, 2, 2 * (steps.row_bytes << stream.chunk_bits))
        and reserve_chunks(stream, stream.newest + 2)
        and (
            (_horizon_of(steps, stamp) == 1 and not steps.keeps_serials)
            or reserve_serial(steps, stream, stream.newest + 1)
        )
        and has_room_for_row(steps, stream)
    ):
        if stream.newest < stream.oldest:
            free_stream(steps, number)
        return NO_STREAM
    row = append_row(steps, stream, source)
    fill_zeros(row.part(0, steps.obs_start))
    fill_zeros(row.part(steps.refs_start, steps.obs_refs_start - steps.refs_start))
    take_refs(steps, row, ids)
    stream.revealed = stream.newest
    if stamp.first:
        chunk_at(stream, stream.newest).firsts |= shift_left(1, index_in_chunk(stream, stream.newest))
        stream.episode_start = stream.newest
    return number


@inlined
def _append_step(
    steps: StepsState,
    table: TableState,
    stamp: StepStamp,
    rows: ReadOnly[Blob],
    ids: ReadOnly[Int32],
    priority: float,
) -> bool:
    """Append one step. Returns False if there is no room."""
    number = find_stream(steps, stamp.stream)
    stream = steps.streams[number]
    goes_on = stream.is_running and not stamp.first and stamp.position == stream.origin + stream.newest
    if not goes_on:
        number = _start_episode(steps, number, stamp, rows[stamp.before], ids)
        if number == NO_STREAM:
            return False
        stream = steps.streams[number]
    position = stream.newest
    horizon = _horizon_of(steps, stamp)
    waits = horizon > 1 or stream.revealed < position
    notes_serial = waits or steps.keeps_serials
    if (notes_serial and not reserve_serial(steps, stream, position)) or not has_room_for_row(steps, stream):
        return False
    source = rows[stamp.row]
    row = append_row(steps, stream, source)
    if has_refs(steps):
        take_refs(steps, row, ids)
    header = data_of(source).cast(RowHeader)[0]
    stream.is_running = not (header.terminated | header.truncated)
    stream.horizon = horizon
    table.version += 2  # so versions bound how many rows a stream has gained
    stream.grown_at = table.version
    if notes_serial:
        note_serial(stream, position, table.next_serial)
    slot = _add_item(table, number, position, priority)
    log_change(table, GREW, number, stream.newest)
    table.num_inserted += 1
    if waits:
        table.steps[slot].stage = WAITING
        table.waiting += 1
        _reveal_due(steps, stream)
    else:
        stream.revealed = stream.newest
        _reveal(steps, table, slot)
    return True


@inlined
def _likely_stream(steps: StepsState, stamp: StepStamp) -> Stream:
    return steps.streams[steps.buckets[stamp.stream & (len(steps.buckets) - 1)]]


@helper
def _prefetch_for(steps: StepsState, stamps: ReadOnly[StepStamp]) -> None:
    """Prefetch what these steps will touch. Each loop starts one kind of cache miss, so that those overlap."""
    table = steps.table
    blobs = steps.store.blobs
    for stamp in stamps:
        blobs.prefetch(_likely_stream(steps, stamp).last_blob)
    for older in range(min(count_steps(table) + len(stamps) - table.max_size, len(stamps), count_steps(table))):
        stream = steps.streams[table.steps[slot_after(table, older)].stream]
        if index_in_chunk(stream, stream.oldest + 1) == 0:
            prefetch_chunk(stream, stream.oldest)
    for stamp in stamps:
        stream = _likely_stream(steps, stamp)
        index = index_in_chunk(stream, stream.newest + 1)
        if index == 0:
            prefetch_chunk(stream, stream.newest + 1)
        else:
            data = data_of(blobs[stream.last_blob])
            start = index * steps.row_bytes
            end = start + min(steps.row_bytes, _MOST_PREFETCHED_BYTES)
            for offset in range(start, end, _CACHE_LINE):
                data.prefetch(offset)
            data.prefetch(end - 1)


@inlined
def has_slots_and_keys(steps: StepsState, count: int) -> bool:
    table = steps.table
    return (
        min(count_steps(table) + count, table.max_size + 1) < len(table.steps)
        and table.next_serial + count <= table.serial_limit
        and (len(table.uses) >= len(steps.store.blobs) or not has_refs(steps))
    )


@helper
def append_steps(
    steps: StepsState,
    stamps: ReadOnly[StepStamp],
    rows: ReadOnly[Blob],
    ids: ReadOnly[Int32],
    priorities: ReadOnly[float],
) -> int:
    """Append steps, evicting after each, until the store has no room. Returns how many went in.

    The table `has_slots_and_keys` for all.
    """
    table = steps.table
    for index in range(len(stamps)):
        if index % _STEPS_A_PASS == 0 and len(stamps) - index > 1:
            _prefetch_for(steps, stamps.part(index, min(_STEPS_A_PASS, len(stamps) - index)))
        priority = priorities[index] if len(priorities) else NO_PRIORITY
        if not _append_step(steps, table, stamps[index], rows, ids, priority):
            return index
        _evict_excess(steps, table)
    return len(stamps)


@kernel
def has_room_for_steps(steps: StepsState, count: int, envs: int, blobs: int, nbytes: int) -> bool:
    return (
        has_slots_and_keys(steps, count)
        and has_room_for(steps.store, blobs, nbytes)
        and steps.stream_high + envs <= len(steps.streams)
    )


@kernel
def insert_steps(
    steps: StepsState,
    stamps: ReadOnly[StepStamp],
    rows: ReadOnly[Blob],
    ids: ReadOnly[Int32],
    priorities: ReadOnly[float],
    largest: float,
) -> tuple[int, int]:
    """Append steps as `append_steps` does. Returns the first key, and how many went in."""
    table = steps.table
    run = table.key_runs[len(table.key_runs) - 1]
    first_key = run.key + table.next_serial - run.serial
    set_new_priority(steps, largest)
    return first_key, append_steps(steps, stamps, rows, ids, priorities)


@inlined
def free_rows(steps: StepsState, number: int) -> Bytes:
    """The rest of a stream's newest chunk, as far as steps may go there that neither wait nor evict.

    A step has just been appended to the stream, and its rows have no references.
    """
    stream = steps.streams[number]
    chunk = data_of(steps.store.blobs[stream.last_blob])
    is_followed = steps.keeps_serials or len(steps.table.log) > 0  # by draws that must hear of each step
    if not stream.is_running or stream.horizon > 1 or is_followed:
        return chunk.part(0, 0)
    rest = chunk.after((index_in_chunk(stream, stream.newest) + 1) * steps.row_bytes)
    return rest.part(0, min(len(rest), (steps.table.max_size - count_steps(steps.table)) * steps.row_bytes))


@inlined
def extend_stream(steps: StepsState, number: int, count: int) -> None:
    """Make steps of the first `count` of the `free_rows`, which have been filled in. None ends its episode."""
    table = steps.table
    stream = steps.streams[number]
    priority = steps.new_priority
    weight = steps.new_weight
    table.version += 2 * count
    for index in range(count):
        slot = _add_item(table, number, stream.newest + index, priority)
        note_change(table, slot)
        show(table, slot, weight, 0.0)
    table.num_inserted += count
    table.nbytes += count * steps.row_bytes
    stream.newest += count
    stream.revealed = stream.newest
    stream.grown_at = table.version
