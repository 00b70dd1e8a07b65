"""Cutting each env's steps into items.

An env's history is a ring of *positions*, counted across episodes. A position holds the references of one observation,
those of the step taken from it (none, for an episode's final observation), and last its age within the episode.
"""

import numpy as np

from replay_core.jit import Array, Bytes, Float32, Int8, Int32, Matrix, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.memory import fill_zeros
from replay_core.storage.blobs import NO_BLOB, StoreState, add_blob, allocate, data_of, release, retain
from replay_core.storage.step_blobs import END, STEP

TRANSITIONS, SEQUENCES, EPISODES = range(3)
AT_FIRST, AT_LAST, THROUGHOUT = range(3)  # which positions of an item a track covers
ALL_TAKEN, OUTPUT_FULL, RING_FULL, OUT_OF_MEMORY = range(4)  # why `build` returns
_MOST_AGE = 2**30


class StepHeader(Record):
    """The start of a step's first blob."""

    reward: Float32
    terminated: bool
    truncated: bool
    mask: bool
    first: bool


class TransitionHeader(Record):
    """The inline bytes of a transition."""

    reward: Float32
    terminated: bool
    truncated: bool
    discount: Float32


_TRANSITION_BYTES = TransitionHeader.dtype.itemsize


class Track(Record):
    """For each position that it spans, a track takes `width` references from `column` of the last `depth` positions."""

    column: int
    width: int
    is_obs: bool
    depth: int
    pads_with_zeros: bool  # a stack at an episode's start; otherwise it repeats the first frame
    span: int


class Kind(Record):
    """How one table's items are cut."""

    type: int
    length: int
    stride: int
    burn_in: int
    pad: bool
    across_episodes: bool
    gamma: float
    first_track: int
    track_count: int
    fixed_refs: int  # an item has this many references,
    step_refs: int  # and this many more for each step


class History(Record):
    """One env's positions."""

    oldest: int  # the first that is still held
    last: int
    episode_start: int
    is_running: bool


class Cursor(Record):
    """How far one kind has come in one env."""

    next: int  # where its next item starts
    covered: int  # where its last item ended


class MadeItem(Record):
    head: Int32
    kind: Int32
    env: Int32


class BuilderState(Record):
    store: StoreState
    ring: Array[Int32]  # env after env, `ring_size` positions each
    ring_size: int  # a power of two
    width: int  # the references of a position,
    obs_width: int  # of which these come first and are the observation's
    deepest: int  # of all stacks
    kinds: ReadOnly[Kind]
    tracks: ReadOnly[Track]
    histories: Array[History]  # by env
    cursors: Array[Cursor]  # env after env, one for each kind
    made: Array[MadeItem]
    made_count: int
    made_limit: int  # `made` has room beyond this for the items of one more entry
    is_out_of_memory: bool


@inlined
def _record(state: BuilderState, env: int, position: int) -> Array[Int32]:
    """A position's references, and then its age."""
    length = state.width + 1
    return state.ring.part(length * (env * state.ring_size + (position & (state.ring_size - 1))), length)


@inlined
def _step_header(state: BuilderState, env: int, position: int) -> StepHeader:
    blob_id = _record(state, env, position)[state.obs_width]
    return data_of(state.store.blobs[blob_id]).cast(StepHeader)[0]


@inlined
def _write_track(
    state: BuilderState, track: Track, env: int, first: int, count: int, low: int, out: Array[Int32]
) -> None:
    """Write the references of `count` positions. Those before `low`, or that have not come yet, are padding."""
    store = state.store
    high = state.histories[env].last
    if not track.is_obs:  # no step has been taken from the last observation
        high -= 1
    written = 0
    for position in range(first, first + count):
        is_real = low <= position <= high
        age = 0
        if is_real:
            age = _record(state, env, position)[state.width]
        for back in range(track.depth - 1, -1, -1):
            refs = _record(state, env, position - min(back, age)).part(track.column, track.width)
            is_present = is_real and (back <= age or not track.pads_with_zeros)
            for blob_id in refs:
                if is_present:
                    retain(store, blob_id)
                    out[written] = blob_id
                else:
                    out[written] = NO_BLOB
                written += 1


@inlined
def _write_transition(state: BuilderState, env: int, first: int, steps: int, gamma: float, out: Bytes) -> None:
    reward = 0.0
    discount = 1.0
    for position in range(first, first + steps):
        reward += discount * _step_header(state, env, position).reward
        discount *= gamma
    last_step = _step_header(state, env, first + steps - 1)
    fill_zeros(out)  # the padding between the fields is stored too
    header = out.cast(TransitionHeader)[0]
    header.reward = reward
    header.terminated = last_step.terminated
    header.truncated = last_step.truncated
    if not last_step.terminated:
        header.discount = discount


@helper
def _make_item(state: BuilderState, kind_index: int, env: int, first: int, steps: int, low: int) -> None:
    """Make an item of `steps` steps from position `first`. Positions before `low` are padding."""
    kind = state.kinds[kind_index]
    refs_start = 0
    if kind.type == TRANSITIONS:
        refs_start = _TRANSITION_BYTES
    elif kind.type == EPISODES:  # each track varies in length, so the head starts with their counts
        refs_start = 4 * kind.track_count
    head_id = allocate(state.store, refs_start + 4 * (kind.fixed_refs + steps * kind.step_refs))
    if head_id == NO_BLOB:
        state.is_out_of_memory = True
        return
    head = data_of(state.store.blobs[head_id])
    refs = head.after(refs_start).cast(np.int32)
    for number in range(kind.track_count):
        track = state.tracks[kind.first_track + number]
        start = first
        count = 1
        if track.span == AT_FIRST:
            start = max(first, low)
        elif track.span == AT_LAST:
            start = first + steps
        elif track.is_obs:
            count = steps + 1
        else:
            count = steps
        _write_track(state, track, env, start, count, low, refs)
        written = count * track.depth * track.width
        refs = refs.after(written)
        if kind.type == EPISODES:
            head.cast(np.int32)[number] = written
    if kind.type == TRANSITIONS:
        _write_transition(state, env, first, steps, kind.gamma, head.part(0, _TRANSITION_BYTES))
    made = state.made[state.made_count]
    made.head = head_id
    made.kind = kind_index
    made.env = env
    state.made_count += 1


@inlined
def _make_last_items(state: BuilderState, kind_index: int, env: int, cursor: Cursor, low: int) -> None:
    """Make the items that the end of an episode, or of the stream, cuts short."""
    kind = state.kinds[kind_index]
    last = state.histories[env].last
    if cursor.next >= last:
        return
    if kind.type == TRANSITIONS:
        for first in range(cursor.next, last):
            _make_item(state, kind_index, env, first, last - first, low)
    elif kind.type == EPISODES:
        _make_item(state, kind_index, env, low, last - low, low)
    elif kind.pad and cursor.covered < last:
        _make_item(state, kind_index, env, cursor.next - kind.burn_in, kind.length + kind.burn_in, low)


@inlined
def _release_positions(state: BuilderState, env: int, before: int) -> None:
    history = state.histories[env]
    for position in range(history.oldest, before):
        for blob_id in _record(state, env, position).part(0, state.width):
            release(state.store, blob_id)
    history.oldest = max(history.oldest, before)


@helper
def _make_due_items(state: BuilderState, env: int, episode_is_over: bool, stream_is_over: bool) -> None:
    """Make every item that is complete, and let go of the positions that no later item needs."""
    history = state.histories[env]
    last = history.last
    needed = last
    for index in range(len(state.kinds)):
        kind = state.kinds[index]
        cursor = state.cursors[env * len(state.kinds) + index]
        low = history.episode_start
        is_over = episode_is_over
        if kind.across_episodes:
            low = 0
            is_over = stream_is_over
        cursor.next = max(cursor.next, low)
        while kind.type != EPISODES and cursor.next + kind.length <= last:
            _make_item(state, index, env, cursor.next - kind.burn_in, kind.length + kind.burn_in, low)
            cursor.covered = cursor.next + kind.length
            cursor.next += kind.stride
        if is_over:
            _make_last_items(state, index, env, cursor, low)
            cursor.next = last + 1
        else:
            needed = min(needed, max(cursor.next - kind.burn_in, low))
    first_kept = needed - state.deepest + 1
    if stream_is_over:
        first_kept = last + 1
    _release_positions(state, env, first_kept)


@helper
def _truncate_episode(state: BuilderState, env: int) -> None:
    """End a running episode. Its last step gets a new blob, since items already made share the old one."""
    store = state.store
    history = state.histories[env]
    history.is_running = False
    if history.last == history.episode_start:  # no step was taken, so the observation goes
        for blob_id in _record(state, env, history.last).part(0, state.obs_width):
            release(store, blob_id)
        history.last -= 1
    elif history.last > history.oldest:
        record = _record(state, env, history.last - 1)
        old = record[state.obs_width]
        new = add_blob(store, data_of(store.blobs[old]))
        if new == NO_BLOB:
            state.is_out_of_memory = True
            return
        release(store, old)
        record[state.obs_width] = new
        _step_header(state, env, history.last - 1).truncated = True


@inlined
def _append_observation(state: BuilderState, env: int, refs: ReadOnly[Int32]) -> None:
    history = state.histories[env]
    history.last += 1
    record = _record(state, env, history.last)
    for column in range(state.width):
        if column < state.obs_width:
            record[column] = refs[column]
        else:
            record[column] = NO_BLOB
    record[state.width] = min(history.last - history.episode_start, _MOST_AGE)


@helper
def _start_episode(state: BuilderState, env: int, refs: ReadOnly[Int32]) -> None:
    """It makes no item: a second reset may yet replace this observation."""
    history = state.histories[env]
    history.episode_start = history.last + 1
    history.is_running = True
    _append_observation(state, env, refs)


@inlined
def _take_step(state: BuilderState, env: int, refs: ReadOnly[Int32]) -> None:
    history = state.histories[env]
    if not history.is_running:  # no reset came, so the last episode's final observation starts this one
        final = _record(state, env, history.last).part(0, state.obs_width)
        for blob_id in final:
            retain(state.store, blob_id)
        _start_episode(state, env, final)
    record = _record(state, env, history.last)
    for column in range(state.obs_width, state.width):
        record[column] = refs[column]
    header = _step_header(state, env, history.last)
    header.mask = True
    header.first = history.last == history.episode_start
    has_ended = header.terminated or header.truncated
    history.is_running = not has_ended
    _append_observation(state, env, refs)
    _make_due_items(state, env, has_ended, False)


@kernel
def build(
    state: BuilderState, envs: ReadOnly[Int32], kinds: ReadOnly[Int8], refs: Matrix[ReadOnly[Int32]], start: int
) -> tuple[int, int]:
    """Take over the entries' blobs from `start` on, and make items. Returns the first entry not taken, and why."""
    for entry in range(start, len(kinds)):
        env = envs[entry]
        history = state.histories[env]
        if state.made_count >= state.made_limit:
            return entry, OUTPUT_FULL
        if history.last - history.oldest + 3 > state.ring_size:  # an entry adds up to two positions
            return entry, RING_FULL
        if kinds[entry] == STEP:
            _take_step(state, env, refs[entry])
        else:
            is_end = kinds[entry] == END
            was_running = history.is_running
            if was_running:
                _truncate_episode(state, env)
            if was_running or is_end:
                _make_due_items(state, env, was_running, is_end)
            if not is_end:
                _start_episode(state, env, refs[entry])
        if state.is_out_of_memory:
            return entry + 1, OUT_OF_MEMORY
    return len(kinds), ALL_TAKEN
