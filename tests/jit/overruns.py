"""Prints what each way of leaving an array's bounds raises. It needs bounds checks, or the interpreter."""

import json

import numpy as np

from replay_core.jit import Array, Bytes, Matrix, ReadOnly, Record, helper, kernel
from replay_core.jit.memory import copy


class Holder(Record):
    values: Array[int]


@helper
def fetch(values: ReadOnly[int], index: int) -> int:
    return values[index]


@kernel
def reach(way: int, index: int, holder: Holder, matrix: Matrix[Array[int]], data: Bytes) -> int:
    """Index 3 is the last that each way allows."""
    values = holder.values
    if way == 0:
        return fetch(values, index)
    if way == 1:
        values[index] = 7
    elif way == 2:
        return len(values.part(index, 1))
    elif way == 3:
        return len(values.part(1, index))
    elif way == 4:
        return len(values.after(1).after(index))
    elif way == 5:
        return matrix[index][0]
    elif way == 6:
        return matrix[0][index]
    elif way == 7:
        return data.part(0, 19).cast(np.int32)[index]
    else:
        copy(data.part(0, 3), data.part(8, index))
    return 0


WAYS = ["read in a helper", "write", "start of a part", "length of a part", "after", "line", "column", "cast", "copy"]
memory = np.zeros(6, np.int64)


def outcome(way, index):
    try:
        reach(way, index, Holder(values=memory[1:5]), np.zeros((4, 4), np.int64), np.zeros(32, np.uint8))
    except IndexError as error:
        return str(error)
    return None


outcomes = {name: [outcome(way, index) for index in (3, 4, -1)] for way, name in enumerate(WAYS)}
print(json.dumps([outcomes, memory.tolist()]))
