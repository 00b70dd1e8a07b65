"""Following each env's episodes, and having items cut as they become complete.

An env's history is a ring of positions, as `storage/cutting.py` describes them. A position's record holds the
references of its observation, then those of the step taken from it, and last its age.
"""

import numpy as np

from replay_core.jit import Array, Int32, ReadOnly, Record, Ref, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, fill_zeros, free, malloc
from replay_core.storage.blobs import (
    LARGEST_SMALL_BLOB,
    NO_BLOB,
    StoreState,
    add_blob,
    allocate,
    data_of,
    has_room_for,
    release,
    release_all,
    retain_all,
)
from replay_core.storage.cutting import MOST_AGE, Cut, Cutter, StepHeader, StepStamp, cut_item, head_bytes
from replay_core.storage.packed import EpisodeEnd
from replay_core.writers.env.entries import END, ENVS, KINDS, STEP, GroupPlan, Staged, add_entry_blobs, cell_of

ALL_TAKEN, OUTBOX_FULL, STORE_FULL, OUT_OF_MEMORY = range(4)  # why `build` returns
WHOLE_EPISODE = 0
_BYTES_AT_ONCE = 2**22
_SPARE_POSITIONS = 3  # an entry adds up to two
_LARGEST_KEPT_RING = 128


class History(Record):
    """One env's positions."""

    ring: int  # the address of `ring_size` records, from malloc
    ring_size: int  # a power of two, or 0
    oldest: int  # the first that is still held
    last: int
    episode_start: int
    is_running: bool
    home: int  # items with the same number go to the same shard


class Cursor(Record):
    """How far one table's items have come in one env."""

    next: int  # where the next item starts
    covered: int  # where the last item ended


class Outbox(Record):
    """When one table's items are cut, and those that wait to be sent."""

    cutter: Cutter
    length: int  # or WHOLE_EPISODE
    stride: int
    burn_in: int
    pad: bool
    across_episodes: bool
    is_stream: bool  # the table holds `Steps`
    cursors: Array[Cursor]  # by env
    heads: Array[Int32]  # each holds a use of its references
    homes: Array[Int32]
    count: int
    ends: Array[EpisodeEnd]
    end_count: int
    confirmed: int  # items in all
    ticket: int  # changes with each `confirm`


class BuilderState(Record):
    store: StoreState
    groups: ReadOnly[Ref[GroupPlan]]
    outboxes: ReadOnly[Ref[Outbox]]
    width: int  # the references of a position,
    obs_width: int  # of which these come first and are the observation's
    deepest: int  # of all stacks
    histories: Array[History]  # by env
    first_stream: int  # the name of env 0's stream; those of the others follow
    spreads_episodes: bool  # each episode gets a home of its own
    entry_refs: Array[Int32]
    cut: Cut
    outbox_limit: int  # an outbox has room beyond this for the items of one more entry
    blobs_an_entry: int  # at most, its items included
    unsent: int  # the items and ends in all outboxes
    entries_taken: int
    steps_taken: int
    is_out_of_memory: bool


@inlined
def _records(state: BuilderState, env: int) -> Array[Int32]:
    history = state.histories[env]
    return bytes_at(history.ring, 4 * (state.width + 1) * history.ring_size).cast(np.int32)


@inlined
def _record(state: BuilderState, env: int, position: int) -> Array[Int32]:
    length = state.width + 1
    return _records(state, env).part(length * (position & (state.histories[env].ring_size - 1)), length)


@inlined
def _positions_needed(history: History) -> int:
    return history.last - history.oldest + _SPARE_POSITIONS


@helper
def _resize_ring(state: BuilderState, history: History) -> bool:
    """Give the env the smallest ring that does for one more entry. Returns False if memory ran out."""
    size = 4
    while size < _positions_needed(history):
        size *= 2
    nbytes = 4 * (state.width + 1)
    address = malloc(size * nbytes)
    if address == 0:
        return False
    old = bytes_at(history.ring, history.ring_size * nbytes)
    new = bytes_at(address, size * nbytes)
    fill_zeros(new)
    for position in range(history.oldest, history.last + 1):
        record = old.part((position & (history.ring_size - 1)) * nbytes, nbytes)
        copy(new.after((position & (size - 1)) * nbytes), record)
    free(history.ring)
    history.ring = address
    history.ring_size = size
    return True


@inlined
def _shrink_ring(state: BuilderState, history: History) -> None:
    if history.ring_size > _LARGEST_KEPT_RING and 8 * _positions_needed(history) < history.ring_size:
        _resize_ring(state, history)


@kernel
def free_rings(histories: Array[History]) -> None:
    for history in histories:
        free(history.ring)
        history.ring = 0
        history.ring_size = 0


@inlined
def _step_header(state: BuilderState, env: int, position: int) -> StepHeader:
    blob_id = _record(state, env, position)[state.obs_width]
    return data_of(state.store.blobs[blob_id]).cast(StepHeader)[0]


@helper
def _make_item(state: BuilderState, outbox: Outbox, env: int, first: int, steps: int, low: int) -> None:
    """Make an item of `steps` steps from position `first`. Positions before `low` are padding."""
    store = state.store
    cutter = outbox.cutter
    history = state.histories[env]
    head_id = allocate(store, head_bytes(cutter, steps))
    if head_id == NO_BLOB:
        state.is_out_of_memory = True
        return
    head = data_of(store.blobs[head_id])
    cut = state.cut
    cut.first = first
    cut.steps = steps
    cut.low = low
    cut.high = history.last
    cut.ring_mask = history.ring_size - 1
    cut_item(cutter, store.blobs, _records(state, env), cut, head)
    retain_all(store, head.after(cutter.refs_start).cast(np.int32))
    if outbox.is_stream:
        fill_zeros(head.part(0, cutter.header_start))  # the padding between the stamp's fields is sent too
        stamp = head.cast(StepStamp)[0]
        stamp.stream = state.first_stream + env
        stamp.position = first
        stamp.discount = _step_header(state, env, first).discount
        stamp.first = first == history.episode_start
    outbox.heads[outbox.count] = head_id
    outbox.homes[outbox.count] = history.home
    outbox.count += 1
    state.unsent += 1


@inlined
def _make_last_items(state: BuilderState, outbox: Outbox, env: int, low: int) -> None:
    """Make the items that the end of an episode, or of the stream, cuts short."""
    cursor = outbox.cursors[env]
    last = state.histories[env].last
    if cursor.next >= last:
        return
    if outbox.cutter.is_transition:
        for first in range(cursor.next, last):
            _make_item(state, outbox, env, first, last - first, low)
    elif outbox.length == WHOLE_EPISODE:
        _make_item(state, outbox, env, low, last - low, low)
    elif outbox.pad and cursor.covered < last:
        _make_item(state, outbox, env, cursor.next - outbox.burn_in, outbox.length + outbox.burn_in, low)


@inlined
def _release_positions(state: BuilderState, env: int, before: int) -> None:
    history = state.histories[env]
    for position in range(history.oldest, before):
        release_all(state.store, _record(state, env, position).part(0, state.width))
    history.oldest = max(history.oldest, before)


@helper
def _make_due_items(state: BuilderState, env: int, episode_is_over: bool, stream_is_over: bool) -> None:
    """Make every item that is complete, and let go of the positions that no later item needs."""
    history = state.histories[env]
    last = history.last
    needed = last
    for outbox in state.outboxes:
        cursor = outbox.cursors[env]
        low = history.episode_start
        is_over = episode_is_over
        if outbox.across_episodes:
            low = 0
            is_over = stream_is_over
        cursor.next = max(cursor.next, low)
        while outbox.length != WHOLE_EPISODE and cursor.next + outbox.length <= last:
            _make_item(state, outbox, env, cursor.next - outbox.burn_in, outbox.length + outbox.burn_in, low)
            cursor.covered = cursor.next + outbox.length
            cursor.next += outbox.stride
        if is_over:
            _make_last_items(state, outbox, env, low)
            cursor.next = last + 1
        else:
            needed = min(needed, max(cursor.next - outbox.burn_in, low))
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
        release_all(store, _record(state, env, history.last).part(0, state.obs_width))
        history.last -= 1
        return
    for outbox in state.outboxes:
        if outbox.is_stream:
            outbox.ends[outbox.end_count].stream = state.first_stream + env
            outbox.ends[outbox.end_count].position = history.last
            outbox.end_count += 1
            state.unsent += 1
    if history.last > history.oldest:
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
    record[state.width] = min(history.last - history.episode_start, MOST_AGE)


@helper
def _start_episode(state: BuilderState, env: int, refs: ReadOnly[Int32]) -> None:
    """It makes no item: a second reset may yet replace this observation."""
    history = state.histories[env]
    history.episode_start = history.last + 1
    history.is_running = True
    if state.spreads_episodes:
        history.home += 1
    _append_observation(state, env, refs)


@inlined
def _take_step(state: BuilderState, env: int, refs: ReadOnly[Int32]) -> None:
    history = state.histories[env]
    if not history.is_running:  # no reset came, so the last episode's final observation starts this one
        final = _record(state, env, history.last).part(0, state.obs_width)
        retain_all(state.store, final)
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
    state.steps_taken += 1


@inlined
def _take_boundary(state: BuilderState, env: int, refs: ReadOnly[Int32], is_end: bool) -> None:
    """A reset, or the end of the env's stream."""
    was_running = state.histories[env].is_running
    if was_running:
        _truncate_episode(state, env)
    if was_running or is_end:
        _make_due_items(state, env, was_running, is_end)
    if not is_end:
        _start_episode(state, env, refs)


@inlined
def _find_obstacle(state: BuilderState, env: int) -> int:
    """Why one more entry of the env cannot be taken, or ALL_TAKEN."""
    store = state.store
    history = state.histories[env]
    if state.unsent >= state.outbox_limit:
        return OUTBOX_FULL
    if _positions_needed(history) > history.ring_size and not _resize_ring(state, history):
        return OUT_OF_MEMORY
    if not has_room_for(store, state.blobs_an_entry, state.blobs_an_entry * LARGEST_SMALL_BLOB):
        return STORE_FULL
    return ALL_TAKEN


@kernel
def build(state: BuilderState, staged: Staged) -> int:
    """Take entries out of a block, and put the items that they complete in the outboxes. Returns why it stopped."""
    refs = state.entry_refs
    byte_limit = state.store.nbytes + _BYTES_AT_ONCE
    while staged.first < staged.count and not state.is_out_of_memory:
        entry = staged.first
        env = cell_of(staged, ENVS, 4, entry).cast(np.int32)[0]
        kind = cell_of(staged, KINDS, 1, entry)[0]
        obstacle = _find_obstacle(state, env)
        if obstacle != ALL_TAKEN:
            return obstacle
        if state.store.nbytes > byte_limit:
            return OUTBOX_FULL
        if kind != END and not add_entry_blobs(state.store, state.groups, staged, entry, env, kind, refs):
            state.is_out_of_memory = True
        elif kind == STEP:
            _take_step(state, env, refs)
        else:
            _take_boundary(state, env, refs, kind == END)
        _shrink_ring(state, state.histories[env])
        staged.first += 1
        state.entries_taken += 1
    if state.is_out_of_memory:
        return OUT_OF_MEMORY
    staged.first = 0
    staged.count = 0
    return ALL_TAKEN


@kernel
def confirm(state: BuilderState, outbox: Outbox, count: int) -> None:
    """Take the first `count` items out of the outbox, since they are in their table."""
    for head_id in outbox.heads.part(0, count):
        release_all(state.store, data_of(state.store.blobs[head_id]).after(outbox.cutter.refs_start).cast(np.int32))
        release(state.store, head_id)
    outbox.count -= count
    for index in range(outbox.count):
        outbox.heads[index] = outbox.heads[count + index]
        outbox.homes[index] = outbox.homes[count + index]
    outbox.confirmed += count
    outbox.ticket += 1
    state.unsent -= count
