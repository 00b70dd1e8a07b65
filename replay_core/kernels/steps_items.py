"""Cutting each env's steps into items.

An env's history is a ring of positions, counted across episodes. A position holds the references of one observation,
those of the step taken from it (none, for an episode's final observation), and last its age within the episode.
"""

from typing import Any

import numpy as np

from replay_core.kernels.jit import INT, helper, inlined, kernel, reads
from replay_core.kernels.memory import f32_at, i32_at, i64_at, record_at, state_type, store32, u8_at
from replay_core.kernels.rows import add_row, allocate, release, retain, row_at, store_at
from replay_core.kernels.steps_rows import END, STEP

TRANSITIONS, SEQUENCES, EPISODES = range(3)
AT_FIRST, AT_LAST, THROUGHOUT = range(3)  # which positions of an item a track covers
# Offsets in a step's first row. A transition's head has its reward and flags in the same places, and a discount.
REWARD, TERMINATED, TRUNCATED, MASK, FIRST, STEP_HEADER = 0, 4, 5, 6, 7, 8
TRANSITION_HEADER, DISCOUNT = 12, 8


def _ints(names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names.split()]


# For each position that it spans, a track takes `width` references from `column` of the last `depth` positions.
TRACK = np.dtype(_ints("column width is_obs depth zeros span"))
KIND = np.dtype(
    [*_ints("type length stride burn_in pad across tracks first_track fixed_refs step_refs"), ("gamma", float)]
)
# `oldest` is the first position still held, `last` the newest, and `start` the first of the episode.
ENV = np.dtype(_ints("oldest last start running"))
CURSOR = np.dtype(_ints("next covered"))  # where a kind's next item starts, and where its last one ended
_track_at, _kind_at, _env_at, _cursor_at = map(record_at, (TRACK, KIND, ENV, CURSOR))
BuilderState, _builder_at = state_type(
    "BuilderState",
    "store ring ring_size width obs_width kinds kind_count tracks envs cursors deepest "
    "out out_count out_limit failed",  # `out` gets int32 triples: head, kind, env
)


@inlined
def _position(state: Any, env: int, position: int) -> Any:
    return i32_at(state.ring + 4 * (state.width + 1) * (env * state.ring_size + (position & (state.ring_size - 1))))


@inlined
def _step_header(state: Any, env: int, position: int) -> int:
    return row_at(store_at(state.store, 0).rows, _position(state, env, position)[state.obs_width]).address


@inlined
def _write_track(state: Any, track: Any, env: int, first: int, count: int, low: int, high: int, target: int) -> int:
    """Write the references of `count` positions, as padding outside `low` to `high`. Returns where they end."""
    store = store_at(state.store, 0)
    for position in range(first, first + count):
        real = low <= position <= high - 1 + track.is_obs
        age = _position(state, env, position)[state.width] if real else 0
        for back in range(track.depth - 1, -1, -1):
            record = _position(state, env, position - min(back, age))
            present = real and (back <= age or not track.zeros)
            for part in range(track.width):
                row_id = record[track.column + part] if present else 0
                retain(store, row_id)
                store32(target, row_id)
                target += 4
    return target


@helper
def _emit(state: Any, index: int, env: int, first: int, steps: int, low: int) -> None:
    """Make an item of `steps` steps from position `first`. Positions from `low` to the env's last are real."""
    store, kind, high = store_at(state.store, 0), _kind_at(state.kinds, index), _env_at(state.envs, env).last
    inline = TRANSITION_HEADER if kind.type == TRANSITIONS else 0
    counts = kind.tracks if kind.type == EPISODES else 0
    head_id = allocate(store, inline + 4 * (counts + kind.fixed_refs + steps * kind.step_refs))
    if head_id == 0:
        state.failed = 1
        return
    head = row_at(store.rows, head_id).address
    target = head + inline + 4 * counts
    for number in range(kind.tracks):
        track = _track_at(state.tracks, kind.first_track + number)
        start = first + steps if track.span == AT_LAST else max(first, low) if track.span == AT_FIRST else first
        count = steps + track.is_obs if track.span == THROUGHOUT else 1
        target = _write_track(state, track, env, start, count, low, high, target)
        if counts:
            store32(head + 4 * number, count * track.depth * track.width)
    if kind.type == TRANSITIONS:
        reward, discount, header = 0.0, 1.0, 0
        for position in range(first, first + steps):
            header = _step_header(state, env, position)
            reward += discount * f32_at(header)[0]
            discount *= kind.gamma
        i64_at(head)[0] = 0
        f32_at(head)[0], f32_at(head + DISCOUNT)[0] = reward, 0.0 if u8_at(header)[TERMINATED] else discount
        u8_at(head)[TERMINATED], u8_at(head)[TRUNCATED] = u8_at(header)[TERMINATED], u8_at(header)[TRUNCATED]
    out = i32_at(state.out + 12 * state.out_count)
    out[0], out[1], out[2] = head_id, index, env
    state.out_count += 1


@inlined
def _emit_due(state: Any, env: int, episode_over: bool, stream_over: bool) -> None:
    """Make every item that is complete, and let go of the positions that no later item needs."""
    history = _env_at(state.envs, env)
    last, needed = history.last, history.last
    for index in range(state.kind_count):
        kind, cursor = _kind_at(state.kinds, index), _cursor_at(state.cursors, env * state.kind_count + index)
        low = 0 if kind.across else history.start
        over = stream_over if kind.across else episode_over
        if cursor.next < low:
            cursor.next = low
        while kind.type != EPISODES and cursor.next + kind.length <= last:
            _emit(state, index, env, cursor.next - kind.burn_in, kind.length + kind.burn_in, low)
            cursor.covered = cursor.next + kind.length
            cursor.next += kind.stride
        if over:
            if kind.type == TRANSITIONS:
                for first in range(cursor.next, last):
                    _emit(state, index, env, first, last - first, low)
            elif cursor.next < last and kind.type == EPISODES:
                _emit(state, index, env, low, last - low, low)
            elif cursor.next < last and kind.pad and cursor.covered < last:
                _emit(state, index, env, cursor.next - kind.burn_in, kind.length + kind.burn_in, low)
            cursor.next = last + 1
        else:
            needed = min(needed, max(cursor.next - kind.burn_in, low))
    _forget(state, env, last + 1 if stream_over else needed - state.deepest + 1)


@inlined
def _forget(state: Any, env: int, before: int) -> None:
    store, history = store_at(state.store, 0), _env_at(state.envs, env)
    for position in range(history.oldest, before):
        record = _position(state, env, position)
        for column in range(state.width):
            release(store, record[column])
    history.oldest = max(history.oldest, before)


@helper
def _cut_short(state: Any, env: int) -> None:
    """End a running episode as truncated. Its last step gets a new row, since items already made share the old one."""
    store, history = store_at(state.store, 0), _env_at(state.envs, env)
    history.running = 0
    if history.last == history.start:  # no step was taken, so the observation goes
        record = _position(state, env, history.last)
        for column in range(state.obs_width):
            release(store, record[column])
        history.last -= 1
    elif history.last > history.oldest:
        record = _position(state, env, history.last - 1)
        old = row_at(store.rows, record[state.obs_width])
        new = add_row(store, old.address, np.int64(old.length))
        if new == 0:
            state.failed = 1
            return
        u8_at(row_at(store.rows, new).address)[TRUNCATED] = 1
        release(store, record[state.obs_width])
        record[state.obs_width] = new


@helper
def _resume(state: Any, env: int) -> None:
    """Start an episode from the final observation of the last, which was followed by no reset."""
    store, history = store_at(state.store, 0), _env_at(state.envs, env)
    final, record = _position(state, env, history.last), _position(state, env, history.last + 1)
    for column in range(state.width + 1):
        record[column] = final[column] if column < state.obs_width else 0
        retain(store, record[column])
    history.last += 1
    history.start = history.last


@kernel(INT, reads(np.int32), reads(np.int8), reads(np.int32, 2), INT)
def build(state_address: int, envs: np.ndarray, kinds: np.ndarray, refs: np.ndarray, start: int) -> int:
    """Take over the entries' rows from `start` on, and make items. Returns the first entry that was not taken.

    It stops early when `out_count` reaches `out_limit`, or when a ring is full.
    """
    state = _builder_at(state_address, 0)
    for entry in range(start, len(kinds)):
        env, kind = np.int64(envs[entry]), kinds[entry]
        history = _env_at(state.envs, env)
        if state.failed or state.out_count >= state.out_limit or history.last - history.oldest + 3 > state.ring_size:
            return entry
        ended = False
        if kind == STEP:
            if not history.running:
                _resume(state, env)
            record = _position(state, env, history.last)
            for column in range(state.obs_width, state.width):
                record[column] = refs[entry, column]
            header = u8_at(_step_header(state, env, history.last))
            header[MASK], header[FIRST] = 1, history.last == history.start
            ended = header[TERMINATED] != 0 or header[TRUNCATED] != 0
        else:
            was_running = history.running != 0
            if was_running:
                _cut_short(state, env)
            if was_running or kind == END:
                _emit_due(state, env, was_running, kind == END)
            if kind == END:
                continue
            history.start = history.last + 1
        history.last += 1
        history.running = not ended
        record = _position(state, env, history.last)
        for column in range(state.width):
            record[column] = refs[entry, column] if column < state.obs_width else 0
        record[state.width] = min(history.last - history.start, 2**30)
        if kind == STEP:  # no item may use a first observation before its step: a second reset would replace it
            _emit_due(state, env, ended, False)
    return len(kinds)
