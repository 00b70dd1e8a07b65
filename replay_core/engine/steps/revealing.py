"""When a step becomes drawable: once its horizon, or its episode's end, has arrived."""

from replay_core.engine.index.keys import slot_after
from replay_core.engine.index.selectors import weigh
from replay_core.engine.index.slots import show
from replay_core.engine.index.state import GREW, WAITING, TableState, log_change, note_change
from replay_core.engine.mutation import largest_priority
from replay_core.engine.steps.streams import (
    StepsState,
    Stream,
    count_older,
    find_stream,
    index_in_chunk,
    row_in,
    writable_chunk,
)
from replay_core.jit import ReadOnly, helper, inlined, kernel
from replay_core.storage.pool.blobs import NO_BLOB
from replay_core.storage.steps.rows import EpisodeEnd, RowHeader

NO_PRIORITY = -1.0  # of a waiting step that will get the largest live priority when it can be drawn


@inlined
def set_new_priority(steps: StepsState, largest: float) -> None:
    """Before steps may become drawable. `largest` is the priority of all shards, or negative for this table's own."""
    table = steps.table
    priority = largest if largest >= 0.0 else largest_priority(table)
    if priority != steps.new_priority:
        steps.new_priority = priority
        steps.new_weight = weigh(table.sampler, priority)


@inlined
def reveal(steps: StepsState, table: TableState, slot: int) -> None:
    item = table.steps[slot]
    weight = steps.new_weight
    if item.priority == NO_PRIORITY:
        item.priority = steps.new_priority
    elif item.priority != steps.new_priority:
        weight = weigh(table.sampler, item.priority)
    note_change(table, slot)
    show(table, slot, weight, 0.0)


@helper
def reveal_due(steps: StepsState, stream: Stream) -> None:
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
            reveal(steps, table, slot)


@helper
def truncate(steps: StepsState, number: int) -> bool:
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
    reveal_due(steps, stream)
    return True


@kernel
def end_episodes(steps: StepsState, ends: ReadOnly[EpisodeEnd]) -> int:
    """An end that its stream has passed does nothing. Returns how many there was room for."""
    set_new_priority(steps, -1.0)
    for index in range(len(ends)):
        number = find_stream(steps, ends[index].stream)
        stream = steps.streams[number]
        is_due = stream.is_running and stream.origin + stream.newest <= ends[index].position
        if is_due and not truncate(steps, number):
            return index
    return len(ends)
