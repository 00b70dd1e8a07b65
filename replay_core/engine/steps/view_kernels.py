"""Views at work: cutting drawn steps, telling whether a row that was read ahead is still right, and writing back."""

import numpy as np

from replay_core.engine.index.slots import find
from replay_core.engine.index.state import NO_SLOT, RANDOM_STEP, RETIRED, unit_of
from replay_core.engine.sampling import HEAD, LAYOUT, ROW, SLOT, list_item
from replay_core.engine.steps.streams import (
    StepsState,
    Stream,
    episode_end,
    index_of,
    is_written_since,
    node_version,
    positions_of,
)
from replay_core.jit import Array, Bytes, Int32, Matrix, ReadOnly, ReadOnlyBytes, Record, helper, inlined, kernel
from replay_core.jit.bits import wrapping_add
from replay_core.jit.memory import copy, fill_zeros
from replay_core.storage.blobs import NO_BLOB, data_of, make_writable, prefetch_blob
from replay_core.storage.cutting import Cut, Cutter, cut_item

# Cutting a step is a chain of cache misses. These say how many rows ahead each link of the chain is fetched.
_POSITIONS_AHEAD = 24
_NODE_RECORDS_AHEAD = 16
_NODES_AHEAD = 8


class ViewState(Record):
    cutter: Cutter
    cut: Cut
    head_bytes: int
    steps: int  # in an item; a transition may have fewer
    burn_in: int
    before: int  # how far back from the drawn step it reads,
    after: int  # and up to which later observation
    across_episodes: bool
    has_goal: bool
    goal_is_final: bool
    share: float  # of the rows whose goal is to be replaced


class FieldWrite(Record):
    """Where one field's values go."""

    offsets: ReadOnly[int]  # from the drawn step, of the places in a row
    starts_late: bool  # the one place is the first that is no padding, as for `first_only`
    target: int  # in a node
    size: int


@inlined
def _frame(view: ViewState, stream: Stream, index: int) -> None:
    """Fill in the view's `cut` for the step at `index`."""
    positions = positions_of(stream)
    cut = view.cut
    cut.first = index - view.burn_in
    cut.steps = view.steps
    if view.across_episodes:
        cut.low = 0
        cut.high = min(index + view.after, len(positions) - 1)
    else:
        cut.low = max(index - positions[index].age, 0)
        cut.high = episode_end(positions, index, index + view.after)
    if view.cutter.is_transition:
        cut.steps = min(view.steps, cut.high - index)


@inlined
def _random_unit(steps: StepsState) -> float:
    """From a stream of its own, so that reading leaves the table's draws as they would be."""
    steps.random = wrapping_add(steps.random, RANDOM_STEP)
    return unit_of(steps.random)


@inlined
def _choose_goal(steps: StepsState, view: ViewState, stream: Stream, head: Bytes) -> None:
    cut = view.cut
    cut.goal = cut.high
    if not view.goal_is_final:
        cut.goal = cut.first + 1 + int(_random_unit(steps) * (cut.high - cut.first))
    fill_zeros(head.part(0, view.cutter.header_start))
    head[0] = int(_random_unit(steps) < view.share)
    if view.goal_is_final and stream.is_running and cut.high == stream.count - 1:  # it has no final goal yet
        head[0] = 0


@inlined
def _prefetch(steps: StepsState, found: Matrix[Array[Int32]], count: int, row: int) -> None:
    blobs = steps.table.store.blobs
    ahead = row + _POSITIONS_AHEAD
    if ahead < count:
        stream = steps.streams[found[LAYOUT][ahead]]
        index = index_of(stream, found[HEAD][ahead])
        positions_of(stream).prefetch(index)
        positions_of(stream).prefetch(index + 1)
    ahead = row + _NODE_RECORDS_AHEAD
    if 0 <= ahead < count:
        stream = steps.streams[found[LAYOUT][ahead]]
        index = index_of(stream, found[HEAD][ahead])
        blobs.prefetch(positions_of(stream)[index].node)
        blobs.prefetch(positions_of(stream)[index + 1].node)
    ahead = row + _NODES_AHEAD
    if 0 <= ahead < count:
        stream = steps.streams[found[LAYOUT][ahead]]
        index = index_of(stream, found[HEAD][ahead])
        prefetch_blob(blobs[positions_of(stream)[index].node], 192)
        prefetch_blob(blobs[positions_of(stream)[index + 1].node], 192)


@kernel
def cut_found(steps: StepsState, view: ViewState, found: Matrix[Array[Int32]], count: int, scratch: Bytes) -> None:
    """Cut a head into `scratch` for each of the first `count` steps in `found`, and put its id in their place.

    Those ids lie beyond the store's own, for which the caller has reserved room. They last until the store changes.
    """
    store = steps.table.store
    for row in range(-_POSITIONS_AHEAD, count):
        _prefetch(steps, found, count, row)
        if row < 0:
            continue
        stream = steps.streams[found[LAYOUT][row]]
        head = scratch.part(row * view.head_bytes, view.head_bytes)
        _frame(view, stream, index_of(stream, found[HEAD][row]))
        if view.has_goal:
            _choose_goal(steps, view, stream, head)
        cut_item(view.cutter, store.blobs, positions_of(stream).cast(np.int32), view.cut, head)
        blob = store.blobs[store.high + row]
        blob.address = head.address
        blob.length = len(head)
        found[HEAD][row] = store.high + row


@kernel
def list_nodes(steps: StepsState, view: ViewState, found: Matrix[Array[Int32]], count: int, out: Array[Int32]) -> int:
    """List the nodes around the steps in `found` that cutting reads, as far as `out` has room. Returns how many."""
    listed = 0
    for row in range(count):
        stream = steps.streams[found[LAYOUT][row]]
        index = index_of(stream, found[HEAD][row])
        last = index + view.after
        if view.has_goal:
            last = index + 1
        for position in range(max(index - view.before, 0), min(last + 1, stream.count)):
            if listed == len(out):
                return listed
            out[listed] = positions_of(stream)[position].node
            listed += 1
    return listed


@helper
def _may_have_changed(steps: StepsState, view: ViewState, stream: Stream, index: int, version: int) -> bool:
    """Whether the view of a step may differ from what it was at `version`."""
    _frame(view, stream, index)
    cut = view.cut
    most_gained = steps.table.version - version
    if stream.grown_at > version and cut.high + most_gained >= stream.count - 1:
        return True
    if stream.trimmed_at > version and index < view.before:
        return True
    if stream.written_at > version:
        for position in range(max(index - view.before, cut.low), cut.high):
            if is_written_since(steps, positions_of(stream)[position + 1].node, version):
                return True
    return False


@kernel
def list_changed(steps: StepsState, view: ViewState, version: int, found: Matrix[Array[Int32]], listed: int) -> int:
    """After a draw that has `listed` the rows to read, add the kept ones whose view has changed. Returns their number.

    Such a row keeps its step, and is only sent again, so the draw stays exact.
    """
    is_listed = found[LAYOUT]  # `list_item` overwrites only the rows already looked at
    fill_zeros(is_listed.cast(np.uint8))
    for row in found[ROW].part(0, listed):
        is_listed[row] = 1
    count = 0
    for row in range(found.width):
        item = steps.table.items[found[SLOT][row]]
        stream = steps.streams[item.layout]
        if is_listed[row] or _may_have_changed(steps, view, stream, index_of(stream, item.head), version):
            list_item(item, found, count, row)
            count += 1
    return count


@inlined
def _write_node(steps: StepsState, stream: Stream, index: int, target: int, value: ReadOnlyBytes) -> bool:
    store = steps.table.store
    position = positions_of(stream)[index]
    node = make_writable(store, position.node)
    if node == NO_BLOB:
        return False
    position.node = node
    copy(data_of(store.blobs[node]).after(target), value)
    node_version(steps, node)[0] = steps.table.version
    stream.written_at = steps.table.version
    return True


@kernel
def write_field(
    steps: StepsState,
    view: ViewState,
    write: FieldWrite,
    keys: ReadOnly[int],
    values: ReadOnlyBytes,
    mask: ReadOnly[bool],
) -> tuple[int, bool]:
    """Write each key's row of values, but for padding and where a `mask` that is not empty is false.

    Returns how many keys were live, and False if memory ran out.
    """
    table = steps.table
    table.version += 1
    cut = view.cut
    live = 0
    for row in range(len(keys)):
        slot = find(table, keys[row])
        item = table.items[slot]
        if slot == NO_SLOT or item.older == RETIRED:
            continue
        live += 1
        stream = steps.streams[item.layout]
        index = index_of(stream, item.head)
        _frame(view, stream, index)
        for number in range(len(write.offsets)):
            place = row * len(write.offsets) + number
            position = index + write.offsets[number]
            if write.starts_late:
                position = max(position, cut.low)
            if not cut.low <= position < cut.high or (len(mask) and not mask[place]):
                continue
            if positions_of(stream)[position + 1].age == 0:  # an episode's final observation
                continue
            if not _write_node(steps, stream, position + 1, write.target, values.part(place * write.size, write.size)):
                return live, False
    return live, True
