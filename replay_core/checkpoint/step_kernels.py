"""Flat copies of a table's streams, and streams made from them."""

from replay_core.checkpoint.kernels import MALFORMED, OUT_OF_MEMORY, PLACED
from replay_core.engine.index.slots import charge
from replay_core.engine.index.state import RETIRED, WAITING
from replay_core.engine.steps.streams import (
    NO_VERSION,
    Position,
    StepsState,
    append_position,
    evict_steps,
    free_stream,
    name_stream,
    node_version,
    positions_of,
    reserve_positions,
)
from replay_core.jit import Array, Int8, ReadOnly, Record, kernel
from replay_core.storage.blobs import NO_BLOB, Blob, retain
from replay_core.storage.plans import Plan, refs_of

DRAWABLE, PENDING, DELETED = range(3)  # a saved step's stage


class SavedStream(Record, packed=True):
    name: int
    oldest: int
    count: int  # 0 for an unused number
    horizon: int
    is_named: bool
    is_running: bool


@kernel
def copy_steps(steps: StepsState, stages: Array[Int8], streams: Array[SavedStream], positions: Array[Position]) -> None:
    for index in range(len(stages)):
        item = steps.table.items[index + 1]
        stages[index] = DRAWABLE
        if item.key and item.older == WAITING:
            stages[index] = PENDING
        elif item.key and item.older == RETIRED:
            stages[index] = DELETED
    for number in range(len(streams)):
        stream = steps.streams[number]
        saved = streams[number]
        saved.name = stream.name
        saved.oldest = stream.oldest
        saved.count = stream.count
        saved.horizon = stream.horizon
        saved.is_named = stream.is_named
        saved.is_running = stream.is_running
        for index in range(stream.count):
            positions[index].node = positions_of(stream)[index].node
            positions[index].age = positions_of(stream)[index].age
        positions = positions.after(stream.count)


@kernel
def mark_nodes(positions: ReadOnly[Position], blobs: ReadOnly[Blob], plan: Plan, marks: Array[bool]) -> None:
    for position in positions:
        marks[position.node] = True
        for blob_id in refs_of(plan, blobs[position.node]):
            marks[blob_id] = True
    marks[NO_BLOB] = False


@kernel
def fill_streams(steps: StepsState, streams: ReadOnly[SavedStream], positions: ReadOnly[Position]) -> int:
    """Make sound streams, and give their well-formed nodes the use of their blobs. Returns how it ended."""
    table = steps.table
    store = table.store
    steps.stream_high = len(streams)
    for number in range(1, len(streams)):
        saved = streams[number]
        stream = steps.streams[number]
        if saved.count == 0:
            free_stream(steps, number)
            continue
        if not reserve_positions(stream, saved.count):
            return OUT_OF_MEMORY
        stream.oldest = saved.oldest
        stream.horizon = saved.horizon
        stream.is_running = saved.is_running
        if saved.is_named:
            name_stream(steps, number, saved.name)
        for position in positions.part(0, saved.count):
            for blob_id in refs_of(table.plans[steps.node_layout], store.blobs[position.node]):
                if blob_id and store.blobs[blob_id].address == 0:
                    return MALFORMED
            if steps.version_offset != NO_VERSION:  # the saved one is of another run
                node_version(steps, position.node)[0] = 0
            retain(store, position.node)
            charge(table, position.node, steps.node_layout)
            append_position(stream, position.node, position.age)
        positions = positions.after(saved.count)
    return PLACED


@kernel
def evict(steps: StepsState) -> None:
    evict_steps(steps)
