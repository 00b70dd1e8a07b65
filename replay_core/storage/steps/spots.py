"""Reading steps: from the rows that a view shows, straight into the arrays of a batch.

Each row of a batch has a *line* of int64s. It lists *spots*, the addresses of the stored rows that it shows, and a
transition's line also has room for its return. `engine/steps/locating.py` fills in the spots, which takes the engine's
lock and reads no stored row. What is here needs no lock, as long as the store is pinned.
"""

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy
from replay_core.storage.batches.arrangement import ColumnPlace, aligned, array_of
from replay_core.storage.pool.blobs import Blob
from replay_core.storage.steps.returns import write_return
from replay_core.storage.steps.rows import DISCOUNT_START, RowHeader, StepStamp

# A spot is an address, followed by these bits.
IS_REAL = 1  # it is no padding
IS_FIRST = 2  # its step starts an episode
SPOT_BITS = 2

# The words of a transition's line. The last four are only there if its view shows them.
AT_OBS, AT_STEP, AT_LAST, AT_GOAL, MARK, STREAM, POSITION = range(7)
GAMMA = MARK + 1  # with a goal, as a float32

FROM_ROWS, FROM_LINE, FROM_BIT = range(3)  # where a column's values lie

_TILE_WORDS = 192  # of the lines whose rows are brought into the cache together
_MOST_PREFETCHED = 384  # bytes of a row
_CACHE_LINE = 64


class WindowSpot(Record):
    """Which row one spot of a window stands for."""

    offset: Int32  # from the drawn step
    is_obs: bool  # it shows the observation there, and not the step taken from it
    takes_nearest: bool  # beyond the edges it shows the nearest row, and not zeros


class ColumnSource(Record):
    """Where the values of one column of a batch come from."""

    form: int
    first_spot: int
    spot_count: int
    offset: int  # in a row or in the line; or the bit
    size: int


class ReadPlan(Record):
    """A view, as kernels see it."""

    row_bytes: int
    refs_start: int
    obs_start: int
    zeros: ReadOnlyBytes  # the row that padding shows
    width: int  # of a line
    spot_count: int
    reaches: ReadOnly[WindowSpot]  # of a window, for each spot; empty for a transition
    key_count: int  # a window's line may end with so many keys,
    key_spot: int  # of the steps from this spot on
    return_start: int  # in a transition's line
    return_floats: int  # the discount and the reward; 0 for a window
    sources: ReadOnly[ColumnSource]


@inlined
def spot_of(address: int, bits: int) -> int:
    return address << SPOT_BITS | bits


@inlined
def row_at(plan: ReadPlan, spot: int) -> ReadOnlyBytes:
    return bytes_at(spot >> SPOT_BITS, plan.row_bytes)


@inlined
def rows_in_tile(plan: ReadPlan) -> int:
    return max(_TILE_WORDS // plan.width, 1)


@helper
def prefetch_rows(plan: ReadPlan, lines: ReadOnly[int], start: int, end: int) -> None:
    last = 0
    for row in range(start, end):
        spots = lines.part(row * plan.width, plan.spot_count)
        for index in range(len(spots) - 1, -1, -1):
            data = row_at(plan, spots[index])
            if data.address != last:
                last = data.address
                nbytes = plan.obs_start if plan.return_floats and index == AT_STEP else plan.row_bytes
                for offset in range(-(last & (_CACHE_LINE - 1)), min(nbytes, _MOST_PREFETCHED), _CACHE_LINE):
                    data.prefetch(offset)


@helper
def _sum_returns(
    plan: ReadPlan, lines: Array[int], steps: ReadOnly[int], n_step: int, gamma: float, start: int, end: int
) -> bool:
    """Write the returns into these lines. Returns False if one has overflowed.

    `steps` has `n_step` entries for each line, as `write_return` takes them. Zeros follow those of a shorter return.
    """
    fits = True
    if n_step > 2:  # for the next lines; the other steps lie in rows that the lines list
        for index in range(end * n_step if start else 0, min((2 * end - start) * n_step, len(steps))):
            bytes_at(steps[index], 0).prefetch(0)
    for row in range(start, end):
        line = lines.part(row * plan.width, plan.width)
        count = n_step
        while steps[row * n_step + count - 1] == 0:
            count -= 1
        terminated = row_at(plan, line[AT_LAST]).cast(RowHeader)[0].terminated
        out = line.after(plan.return_start).cast(np.float32).part(0, plan.return_floats)
        fits &= write_return(steps.part(row * n_step, count), gamma, terminated, out)
    return fits


@inlined
def _copy_cells(
    plan: ReadPlan, source: ColumnSource, size: int, lines: ReadOnly[int], start: int, end: int, out: Bytes
) -> None:
    width = plan.width
    row_bytes = plan.row_bytes
    offset = source.offset
    count = source.spot_count
    spots = lines.after(source.first_spot)
    if count == 1:
        for row in range(start, end):
            copy(out.after(row * size), bytes_at(spots[row * width] >> SPOT_BITS, row_bytes).part(offset, size))
        return
    for row in range(start, end):
        for index in range(count):
            cell = bytes_at(spots[row * width + index] >> SPOT_BITS, row_bytes).part(offset, size)
            copy(out.after((row * count + index) * size), cell)


@helper
def _copy_rows(
    plan: ReadPlan,
    lines: ReadOnly[int],
    start: int,
    end: int,
    common: Bytes,
    columns: ReadOnly[ColumnPlace],
    first_row: int,
) -> None:
    """Copy these lines' rows into every column, where line 0 goes to `first_row`."""
    width = plan.width
    for number in range(len(columns)):
        source = plan.sources[number]
        out = array_of(common, columns[number]).after(first_row * columns[number].row_bytes)
        size = source.size
        offset = source.offset
        if source.form == FROM_LINE:
            for row in range(start, end):
                copy(out.after(row * size), lines.part(row * width, width).cast(np.uint8).part(offset, size))
        elif source.form == FROM_BIT:
            count = source.spot_count
            for row in range(start, end):
                for index in range(count):
                    out[row * count + index] = int(lines[row * width + source.first_spot + index] & offset != 0)
        elif size == 1:  # flags; a size that the compiler knows needs no test in each copy
            _copy_cells(plan, source, 1, lines, start, end, out)
        else:
            _copy_cells(plan, source, size, lines, start, end, out)


@kernel
def fill_columns(
    plan: ReadPlan,
    lines: Array[int],
    steps: ReadOnly[int],
    gamma: float,
    buffer: Bytes,
    columns: ReadOnly[ColumnPlace],
    first_row: int,
    is_prefetched: bool,
) -> bool:
    """Sum the returns, unless `steps` is empty, and copy all rows. Returns False if a return has overflowed.

    Without `columns` it only sums. The first tile `is_prefetched` if the caller has had other work for the meantime.
    """
    count = len(lines) // plan.width
    tile = rows_in_tile(plan)
    fits = True
    for start in range(0, count, tile):
        end = min(start + tile, count)
        if len(columns):
            prefetch_rows(plan, lines, end if start or is_prefetched else 0, min(end + tile, count))
        if len(steps):
            fits &= _sum_returns(plan, lines, steps, len(steps) // count, gamma, start, end)
        _copy_rows(plan, lines, start, end, aligned(buffer), columns, first_row)
    return fits


@kernel
def locate_stamped(
    plan: ReadPlan, rows: ReadOnly[Blob], stamps: ReadOnly[StepStamp], start: int, gamma: float, lines: Array[int]
) -> None:
    """Fill in the lines of one-step transitions, for the steps from `start` on, which are in no table yet."""
    stamps = stamps.after(start)
    for index in range(len(lines) // plan.width):
        line = lines.part(index * plan.width, plan.width)
        step = rows[stamps[index].row].address
        line[AT_STEP] = step + DISCOUNT_START
        terminated = bytes_at(step, plan.row_bytes).cast(RowHeader)[0].terminated
        out = line.after(plan.return_start).cast(np.float32).part(0, plan.return_floats)
        write_return(line.part(AT_STEP, 1), gamma, terminated, out)
        line[AT_OBS] = spot_of(rows[stamps[index].before].address, IS_REAL)
        line[AT_STEP] = spot_of(step, IS_REAL)
        line[AT_LAST] = line[AT_STEP]
