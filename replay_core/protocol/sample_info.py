"""What a draw says about its rows: an int64 matrix with a column for each row, and the lines named here."""

import math
import operator
from typing import Any

import numpy as np

from replay_core.jit import Array, Float32, Matrix, ReadOnly, helper, kernel
from replay_core.spec.batch import SampleInfo

KEY, TIMES, SIZE, PROBABILITY, PRIORITY = range(5)  # the last two hold the bits of float64s
INFO_LINES = 5
_fields_of_record = operator.itemgetter(*SampleInfo._fields)


def info_dtype(rows: int) -> np.dtype:
    """A record that holds the `info` of a batch, and also shows it as the matrix."""
    lines = {"key": KEY, "probability": PROBABILITY, "priority": PRIORITY, "times_sampled": TIMES, "table_size": SIZE}
    fields: Any = {
        name: ((np.float64 if line >= PROBABILITY else np.int64, (rows,)), 8 * rows * line)
        for name, line in lines.items()
    }
    fields["weight"] = ((np.float32, (rows,)), 8 * rows * INFO_LINES)
    fields["matrix"] = ((np.int64, (INFO_LINES, rows)), 0)
    return np.dtype(fields, align=True)


def allocate_info(dtype: np.dtype) -> tuple[np.ndarray, SampleInfo]:
    """The matrix and the `info` of one new record of an `info_dtype`."""
    record = np.empty((), dtype)
    return record["matrix"], tuple.__new__(SampleInfo, _fields_of_record(record))


@helper
def weigh_rows(
    sizes: ReadOnly[int], probabilities: ReadOnly[float], beta: float, group: int, least: float, out: Array[Float32]
) -> None:
    """`(size * probability) ** -beta`, over the largest such value in each `group` rows.

    `least`, unless 0, is the smallest `size * probability` to normalise by instead.
    """
    for start in range(0, len(out), group):
        floor = least
        if floor == 0.0:
            floor = math.inf
            for row in range(start, start + group):
                floor = min(floor, sizes[row] * probabilities[row])
        for row in range(start, start + group):
            share = sizes[row] * probabilities[row]
            if not floor < share:
                out[row] = 1.0
                continue
            ratio = floor / share
            if ratio > 1e-30:  # within float32's range, where powers are quicker
                out[row] = float(np.float32(ratio) ** np.float32(beta))
            else:
                out[row] = ratio**beta


@kernel
def importance(
    sizes: ReadOnly[int], probabilities: ReadOnly[float], beta: float, group: int, least: float, out: Array[Float32]
) -> None:
    weigh_rows(sizes, probabilities, beta, group, least, out)


@kernel
def place_info(
    part: Matrix[ReadOnly[int]], population: int, start: int, info: Matrix[Array[int]], populations: Array[int]
) -> int:
    """Copy one table's rows into those of a mix from `start` on, and return where they end."""
    for row in range(part.width):
        for line in range(INFO_LINES):
            info[line][start + row] = part[line][row]
        populations[start + row] = population if population else part[SIZE][row]
    return start + part.width


def floor_of(population: int, mass: float, least: float) -> float:
    """The smallest positive `population * probability`, from a sampler's total and smallest weight."""
    return population * least / mass if mass else 1.0
