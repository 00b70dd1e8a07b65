"""Which rows a view shows of a step.

It takes the engine's lock, and reads no row. `storage/steps/spots.py` does the rest.
"""

import numpy as np

from replay_core.engine.index.keys import count_steps, key_of_serial
from replay_core.engine.index.sampling import DRAWN, ROW, SLOT, draw, list_item, weigh_drawn
from replay_core.engine.index.state import RANDOM_STEP, RETIRED, TableState, unit_of
from replay_core.engine.steps.streams import (
    StepsState,
    Stream,
    chunk_at,
    count_older,
    episode_end,
    episode_start,
    last_observed,
    oldest_step,
    position_of,
    prefetch_chunk,
    row_at,
    starts_episode,
)
from replay_core.jit import Array, Bytes, Float32, Int32, Matrix, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.bits import wrapping_add
from replay_core.jit.memory import fill_zeros
from replay_core.storage.batches.arrangement import ColumnPlace
from replay_core.storage.steps.rows import DISCOUNT_START
from replay_core.storage.steps.spots import (
    AT_GOAL,
    AT_LAST,
    AT_OBS,
    AT_STEP,
    GAMMA,
    IS_FIRST,
    IS_REAL,
    MARK,
    POSITION,
    STREAM,
    ReadPlan,
    fill_columns,
    prefetch_rows,
    rows_in_tile,
    spot_of,
)

_ROWS_A_PASS = 256
_FEW_STREAMS = 64


class ViewState(Record):
    """A view of steps, as kernels see it."""

    steps: StepsState
    plan: ReadPlan
    n_step: int  # of a transition; 0 for a window
    gamma: float
    before: int  # how far back from the drawn step it reads,
    after: int  # and up to which later observation
    across_episodes: bool
    masks_observations: bool  # it is a `Window`
    has_goal: bool
    goal_is_final: bool
    share: float  # of the rows whose goal is to be replaced
    shows_all: bool  # it is `StoredSteps`
    lines: Array[int]  # these two are room for the largest of its bound draws
    summed: Array[int]


@inlined
def highest_shown(view: ViewState, stream: Stream, position: int) -> int:
    """The last observation that the view of the step at `position` reaches."""
    if view.across_episodes or view.after == 1:
        return min(position + view.after, stream.newest)
    return episode_end(stream, position, position + view.after)


@inlined
def lowest_shown(view: ViewState, stream: Stream, position: int) -> int:
    if view.before == 0:
        return position
    if view.across_episodes:
        return oldest_step(stream)
    return max(episode_start(stream, position), stream.oldest)


@inlined
def _random_unit(steps: StepsState) -> float:
    """A random float from a generator of its own, so that reading leaves the table's draws as they would be."""
    steps.random = wrapping_add(steps.random, RANDOM_STEP)
    return unit_of(steps.random)


@helper
def _choose_goal(steps: StepsState, view: ViewState, stream: Stream, position: int, line: Array[int]) -> None:
    high = highest_shown(view, stream, position)
    goal = high
    if not view.goal_is_final:
        low = lowest_shown(view, stream, position)
        goal = low + 1 + int(_random_unit(steps) * (high - low))
    line[AT_GOAL] = spot_of(row_at(steps, stream, goal).address, IS_REAL)
    line[GAMMA] = 0
    line.after(GAMMA).cast(np.float32)[0] = view.gamma
    line[MARK] = int(_random_unit(steps) < view.share)
    if view.goal_is_final and stream.is_running and high == stream.newest:  # it has no final goal yet
        line[MARK] = 0


@inlined
def _locate_transition(steps: StepsState, view: ViewState, slot: int, line: Array[int], summed: Array[int]) -> None:
    """Fill in a transition's line. `summed` gets the addresses that its return is summed from, and then zeros."""
    item = steps.table.steps[slot]
    stream = steps.streams[item.stream]
    position = position_of(stream, item)
    address = row_at(steps, stream, position + 1).address
    line[AT_OBS] = spot_of(row_at(steps, stream, position).address, IS_REAL)
    line[AT_STEP] = spot_of(address, IS_REAL)
    summed[0] = address + DISCOUNT_START
    if len(summed) > 1:
        count = episode_end(stream, position, position + len(summed)) - position
        for index in range(1, len(summed)):
            summed[index] = 0
            if index < count:
                address = row_at(steps, stream, position + 1 + index).address
                summed[index] = address + DISCOUNT_START
    line[AT_LAST] = spot_of(address, IS_REAL)
    if view.has_goal:
        _choose_goal(steps, view, stream, position, line)
    elif view.shows_all:
        line[AT_STEP] |= IS_FIRST * int(starts_episode(stream, position))
        line[MARK] = int(item.stage == RETIRED)
        line[STREAM] = stream.name
        line[POSITION] = stream.origin + position


@helper
def _locate_window(steps: StepsState, view: ViewState, slot: int, line: Array[int]) -> None:
    item = steps.table.steps[slot]
    stream = steps.streams[item.stream]
    position = position_of(stream, item)
    low = lowest_shown(view, stream, position)
    high = highest_shown(view, stream, position)
    observed = last_observed(steps, stream, high) if view.masks_observations else high
    reaches = view.plan.reaches
    padding = spot_of(view.plan.zeros.address, 0)
    for index in range(len(reaches)):
        reach = reaches[index]
        wanted = position + reach.offset
        nearest = min(max(wanted, low), observed if reach.is_obs else high - 1)
        bits = IS_REAL * int(nearest == wanted)
        if nearest != wanted and not reach.takes_nearest:
            line[index] = padding
        elif reach.is_obs:
            line[index] = spot_of(row_at(steps, stream, nearest).address, bits)
        elif view.across_episodes and starts_episode(stream, nearest + 1):  # an episode's final observation
            line[index] = padding
        else:
            bits |= IS_FIRST * int(starts_episode(stream, nearest))
            line[index] = spot_of(row_at(steps, stream, nearest + 1).address, bits)
    table = steps.table
    for index in range(view.plan.key_count):
        key = 0
        if line[view.plan.key_spot + index] & IS_REAL:
            key = key_of_serial(table, table.oldest_serial + count_older(table, stream, position - view.before + index))
        line[len(reaches) + index] = key


@kernel
def locate(steps: StepsState, view: ViewState, slots: ReadOnly[Int32], lines: Array[int], summed: Array[int]) -> None:
    """Fill in a line for each slot. `summed` has the same number of entries for each."""
    table = steps.table
    width = view.plan.width
    n_step = len(summed) // max(len(slots), 1)
    for start in range(0, len(slots), _ROWS_A_PASS):
        some = slots.part(start, min(_ROWS_A_PASS, len(slots) - start))
        # Each loop starts one kind of cache miss, so that those overlap.
        for slot in some.part(0, len(some) if steps.stream_high > _FEW_STREAMS else 0):
            item = table.steps[slot]
            stream = steps.streams[item.stream]
            prefetch_chunk(stream, position_of(stream, item))
        for slot in some:
            item = table.steps[slot]
            stream = steps.streams[item.stream]
            steps.store.blobs.prefetch(chunk_at(stream, position_of(stream, item)).blob)
        for row in range(start, start + len(some)):
            line = lines.part(row * width, width)
            if n_step:
                _locate_transition(steps, view, slots[row], line, summed.part(row * n_step, n_step))
            else:
                _locate_window(steps, view, slots[row], line)


@kernel
def keys_at(table: TableState, places: ReadOnly[int], keys: Array[int]) -> bool:
    """The keys at these places among the steps, oldest first. Returns False if some are hidden, or a place is amiss."""
    count = count_steps(table)
    if table.waiting or table.retired:
        return False
    for index in range(len(places)):
        if not -count <= places[index] < count:
            return False
        keys[index] = key_of_serial(table, table.oldest_serial + places[index] + count * int(places[index] < 0))
    return True


@kernel
def draw_steps(
    view: ViewState,
    is_drawn: bool,
    beta: float,
    group: int,
    by_table: bool,
    found: Matrix[Array[Int32]],
    info: Matrix[Array[int]],
    weights: Array[Float32],
    buffer: Bytes,
    columns: ReadOnly[ColumnPlace],
    first_row: int,
) -> bool:
    """A bound draw, as `items/reader.py` describes it. Returns False if a return has overflowed."""
    table = view.steps.table
    plan = view.plan
    lines = view.lines.part(0, info.width * plan.width)
    summed = view.summed.part(0, info.width * view.n_step)
    if not is_drawn:
        draw(table, summed.part(0, 0), 0, info, found)
    locate(view.steps, view, found[SLOT], lines, summed)
    prefetch_rows(plan, lines, 0, min(rows_in_tile(plan), info.width))  # they arrive while the rows are weighed
    weigh_drawn(table, info, beta, group, by_table, weights)
    return fill_columns(plan, lines, summed, view.gamma, buffer, columns, first_row, True)


@helper
def _may_have_changed(steps: StepsState, view: ViewState, slot: int, version: int) -> bool:
    """Whether the view of a step may differ from what it was at `version`."""
    item = steps.table.steps[slot]
    stream = steps.streams[item.stream]
    position = position_of(stream, item)
    high = highest_shown(view, stream, position)
    elapsed = steps.table.version - version  # the stream has gained no more rows than this
    if stream.grown_at > version and high + elapsed >= stream.newest:
        return True
    low = max(position - view.before, lowest_shown(view, stream, position))
    if stream.trimmed_at > version and position - low < view.before and low <= oldest_step(stream):
        return True
    if stream.written_at > version:
        for number in range((low + 1) >> stream.chunk_bits, (high >> stream.chunk_bits) + 1):
            # As for items, a chunk may pass for written when it is 2**32 versions old.
            if (steps.table.version - chunk_at(stream, number << stream.chunk_bits).written_at) & 0xFFFFFFFF < elapsed:
                return True
    return False


@kernel
def list_changed(steps: StepsState, view: ViewState, version: int, found: Matrix[Array[Int32]], listed: int) -> int:
    """After a draw that has `listed` the rows to read, add the kept ones whose view has changed. Returns their number.

    Such a row keeps its step, and is only sent again, so the draw stays exact.
    """
    is_listed = found[SLOT]  # `list_item` overwrites only the rows already looked at
    fill_zeros(is_listed.cast(np.uint8))
    for row in found[ROW].part(0, listed):
        is_listed[row] = 1
    count = 0
    for row in range(found.width):
        slot = found[DRAWN][row]
        if is_listed[row] or _may_have_changed(steps, view, slot, version):
            list_item(steps.table, slot, found, count, row)
            count += 1
    return count
