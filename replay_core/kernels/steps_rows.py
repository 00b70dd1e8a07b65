"""Turning a writer's staged columns into rows.

Each kernel fills some columns of `refs`, which has a line for each entry of the log, with rows of one use each.
Entries whose kind is above `last_kind` carry no such data. A kernel returns False if memory ran out.
"""

from typing import Any

import numpy as np

from replay_core.kernels.frames import count_flagged, delta_bytes, encode
from replay_core.kernels.jit import BOOL, INT, helper, inlined, kernel, reads, writes
from replay_core.kernels.memory import copy, data_of, memcmp, memcpy
from replay_core.kernels.rows import add_row, allocate, release, retain, row_at, store_at

STEP, RESET, END = 0, 1, 2  # an action and what followed; the first observation of an episode; the end of the stream
KEY_ROW, RUN_FRAMES, RUN_BYTES, HAS_STACK = range(4)  # what the frame coder remembers of each env


@kernel(INT, reads(np.int64, 2), INT, reads(np.int8), INT, writes(np.int32, 2), INT)
def add_packed(
    store_address: int, sources: np.ndarray, size: int, kinds: np.ndarray, last_kind: int, refs: np.ndarray, column: int
) -> bool:
    """One row of `size` bytes for each entry. `sources` gives each field's array address, cell size and offset."""
    store = store_at(store_address, 0)
    for entry in range(len(kinds)):
        if kinds[entry] <= last_kind:
            row_id = refs[entry, column] = allocate(store, size)
            if row_id == 0:
                return False
            target = row_at(store.rows, row_id).address
            for field in range(len(sources)):
                copy(target + sources[field, 2], sources[field, 0] + entry * sources[field, 1], sources[field, 1])
    return True


@helper
def _code_frame(store: Any, frame: int, size: int, run: Any) -> tuple[int, int]:
    """The key and the delta of a new frame; a negative id if memory ran out.

    A run of deltas ends, and the frame becomes a key, when its delta would raise the run's average cost.
    """
    key = run[KEY_ROW]
    alone = count_flagged(frame, 0, size)
    if alone == 0 and size & 7 == 0:
        return 0, 0
    cost = delta_bytes(size, alone)
    against_key = delta_bytes(size, count_flagged(frame, row_at(store.rows, key).address, size)) if key else size
    if key and against_key < min(cost, size) and against_key * run[RUN_FRAMES] < run[RUN_BYTES]:
        cost = against_key
        run[RUN_FRAMES] += 1
        run[RUN_BYTES] += cost
        retain(store, key)
    elif 8 * cost < size or (8 * cost < 7 * size and key and run[RUN_FRAMES] == 1):
        key = 0  # plain enough to stand alone, or keys have not been helping; try one again now and then
        run[RUN_BYTES] += 1
        if run[RUN_FRAMES] == 1 and run[RUN_BYTES] > size + 32:
            release(store, run[KEY_ROW])
            run[KEY_ROW] = 0
    else:
        release(store, key)
        key = run[KEY_ROW] = add_row(store, frame, size)
        run[RUN_FRAMES], run[RUN_BYTES] = 1, size
        retain(store, key)
        return (key if key else -1), 0
    delta = allocate(store, cost)
    if delta == 0:
        return -1, 0
    encode(row_at(store.rows, delta).address, frame, row_at(store.rows, key).address, size)
    return key, delta


@inlined
def _share(store: Any, refs: Any, at: int, source: Any, source_at: int, width: int) -> None:
    for part in range(width):
        refs[at + part] = source[source_at + part]
        retain(store, refs[at + part])


@kernel(
    *(INT, reads(np.uint8), INT, INT, BOOL, reads(np.int32), reads(np.int8), INT, writes(np.int32, 2), INT),
    *(writes(np.int64, 2), writes(np.uint8, 2), writes(np.int32, 2)),
)
def add_frames(
    store_address: int,
    stacks: np.ndarray,
    depth: int,
    size: int,
    coded: bool,
    envs: np.ndarray,
    kinds: np.ndarray,
    last_kind: int,
    refs: np.ndarray,
    column: int,
    runs: np.ndarray,
    last_stacks: np.ndarray,
    last_refs: np.ndarray,
) -> bool:
    """Store `depth` frames of `size` bytes for each entry.

    A frame that equals its neighbour, or one of the env's last stack, shares its rows. Bytes are compared, so the
    result is exact however the env stacks. `runs` and `last_refs` hold a use of the rows that they name.
    """
    store, width = store_at(store_address, 0), 2 if coded else 1
    for entry in range(len(kinds)):
        if kinds[entry] > last_kind:
            continue
        env, stack, out = envs[entry], data_of(stacks) + entry * depth * size, refs[entry]
        last, has_last = data_of(last_stacks) + env * depth * size, runs[env, HAS_STACK] > 0
        for cell in range(depth):
            frame, at = stack + cell * size, column + cell * width
            if has_last and cell + 1 < depth and memcmp(frame, last + (cell + 1) * size, size) == 0:
                _share(store, out, at, last_refs[env], (cell + 1) * width, width)
            elif cell and memcmp(frame, frame - size, size) == 0:
                _share(store, out, at, out, at - width, width)
            elif has_last and memcmp(frame, last + cell * size, size) == 0:
                _share(store, out, at, last_refs[env], cell * width, width)
            elif coded:
                key, delta = _code_frame(store, frame, size, runs[env])
                if key < 0:
                    return False
                out[at], out[at + 1] = key, delta
            else:
                out[at] = add_row(store, frame, size)
                if out[at] == 0:
                    return False
        for part in range(depth * width):
            release(store, last_refs[env, part])
        _share(store, last_refs[env], 0, out, column, depth * width)
        memcpy(last, stack, depth * size)
        runs[env, HAS_STACK] = 1
    return True
