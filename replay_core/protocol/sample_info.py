"""What a draw says about its rows: an int64 matrix with a column for each row, and the lines named here."""

import math

import numpy as np

from replay_core.jit import Array, Float32, Matrix, ReadOnly, kernel

KEY, TIMES, SIZE, PROBABILITY, PRIORITY = range(5)  # the last two hold the bits of float64s
INFO_LINES = 5


@kernel
def importance(
    info: Matrix[ReadOnly[int]], beta: float, group: int, floors: ReadOnly[float], out: Array[Float32]
) -> None:
    """`(size * probability) ** -beta`, over the largest such value in each `group` rows.

    `floors`, unless empty, gives each row the smallest `size * probability` to normalise by instead.
    """
    sizes = info[SIZE]
    probabilities = info[PROBABILITY].cast(np.float64)
    for start in range(0, len(out), group):
        floor = math.inf
        for row in range(start, start + group):
            floor = min(floor, sizes[row] * probabilities[row])
        for row in range(start, start + group):
            if len(floors):
                floor = floors[row]
            share = sizes[row] * probabilities[row]
            if not floor < share:
                out[row] = 1.0
                continue
            ratio = floor / share
            if ratio > 1e-30:  # within float32's range, where powers are quicker
                out[row] = float(np.float32(ratio) ** np.float32(beta))
            else:
                out[row] = ratio**beta
