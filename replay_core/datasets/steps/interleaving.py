"""Logs of a vector env in time order, whose envs take turns row by row or in blocks."""

import math
import tempfile
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.spec.arrays import to_numpy

_JUDGED_ROWS = range(128, 1025)
_MOST_JUDGED_VALUES = 512  # in a column's row; larger ones are images
_PROBES = 16
_SMOOTH = 0.25  # of its deviation: a value that moves less from row to row is that of one env


def id_by_id(nest: Any, ids: Any, end_flags: list[Any], names_envs: bool) -> Any:
    """The columns in such an order that the rows of each id follow one another, if ids take turns.

    An id that comes back may also be that of a new episode, as in joined recordings. It goes on only if the ids are
    those of envs, take strict turns, or have their `end_flags` in their very last rows alone.
    """
    if not columns.has_one_value_a_row(ids) or not _any_comes_back(ids):
        return nest
    _, firsts, numbers = np.unique(to_numpy(ids[:]).reshape(-1), return_index=True, return_inverse=True)
    order = np.argsort(firsts[numbers], kind="stable")
    goes_on = np.diff(numbers[order]) == 0
    gaps = np.diff(order)[goes_on]
    ends = np.zeros(len(order), bool)
    for flag in filter(columns.has_one_value_a_row, end_flags):
        ends |= to_numpy(flag[:]).reshape(-1) != 0
    is_split = np.isin(numbers, numbers[order[1:][goes_on][gaps > 1]])
    ends_last = ends[is_split].any() and not ends[order[:-1][goes_on]].any()
    if not (names_envs or ends_last or 1 < gaps.min() == gaps.max()):
        return nest
    places = np.argsort(order)
    return columns.map_leaves(lambda column: _rearranged(column, places), nest)


def _any_comes_back(ids: Any) -> bool:
    """Whether an id appears again after another. It remembers only one value for each run of rows."""
    values = _without_repeats(np.concatenate([_without_repeats(each.ravel()) for each in columns.read_chunks(ids)]))
    return len(np.unique(values)) < len(values)


def _without_repeats(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _rearranged(column: Any, places: np.ndarray) -> np.ndarray:
    """A copy of the column with its rows at `places`. Numbers lie in a temporary file."""
    first = columns.first_row(column)
    shape = (len(places), *first.shape[1:])
    if first.dtype.hasobject or not first.size:
        copy = np.empty(shape, first.dtype)
    else:
        with tempfile.TemporaryFile() as file:
            copy = np.memmap(file, first.dtype, "w+", shape=shape)
    start = 0
    for chunk in columns.read_chunks(column):
        copy[places[start : start + len(chunk)]] = chunk
        columns.drop_pages(copy)
        start += len(chunk)
    return copy


def find_period(obs: Any) -> int | None:
    """After how many rows the first observations are continued, if the next row clearly does not continue them."""
    small = [each for each in columns.leaves_of(obs).values() if 0 < math.prod(each.shape[1:]) <= _MOST_JUDGED_VALUES]
    arrays = [to_numpy(column[: _JUDGED_ROWS[-1]]) for column in small if "float" in str(column.dtype)]
    if not arrays or len(arrays[0]) not in _JUDGED_ROWS:
        return None
    rows = np.column_stack([array.reshape(len(array), -1)[:, :32] for array in arrays]).astype(np.float64)
    rows = rows[:, np.isfinite(rows).all(0) & (rows != rows[0]).any(0)]
    rows /= rows.std(0)
    moves = np.abs(rows[1:] - rows[:-1])
    usual_moves = np.median(moves[::7], 0)
    if ((usual_moves > 0) & (usual_moves < _SMOOTH)).any():
        return None
    half = len(rows) // 2
    by_lag = sum(np.abs(rows[at + 1 : at + half] - rows[at]).sum(1) for at in range(0, half, half // _PROBES))
    lag = int(np.argmin(by_lag)) + 1
    distances = np.abs(rows[lag:] - rows[:-lag]).sum(1)
    is_repeat = not np.median(distances)  # as when a deterministic env plays one episode again
    return lag if 2 * distances.mean() < moves.sum(1).mean() and not is_repeat else None
