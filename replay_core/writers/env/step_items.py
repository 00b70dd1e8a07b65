"""Following each env's episodes, and making its rows and items as they become complete.

An env's history is a ring of positions, as `storage/items/cutting.py` describes them. A position's record holds the
references of its observation, then those of the step taken from it, and last its age. A writer whose fields all lie in
rows has no references, and so keeps no ring.
"""

import numpy as np

from replay_core.jit import Array, Int32, ReadOnly, Record, Ref, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, fill_zeros, free, malloc
from replay_core.storage.codecs.stacks import StackState
from replay_core.storage.items.cutting import MOST_AGE, Cut, StepHeader, cut_item, head_bytes, write_position
from replay_core.storage.pool.blobs import (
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
from replay_core.writers.env.entries import (
    END,
    ENVS,
    KINDS,
    STEP,
    BlobGroup,
    StagedEntries,
    add_group_blobs,
    cell_of,
    copy_fields,
    has_ended,
)
from replay_core.writers.env.outboxes import (
    NO_ROW,
    WHOLE_EPISODE,
    ItemOutbox,
    StepOutbox,
    refs_of_row,
    release_row,
    take_row,
)

ALL_TAKEN, OUTBOX_FULL, STORE_FULL, OUT_OF_MEMORY = range(4)  # why `build` returns
_BYTES_AT_ONCE = 2**22
_SPARE_POSITIONS = 3  # an entry adds up to two
_LARGEST_KEPT_RING = 128


class EnvHistory(Record):
    """The positions that a writer holds of one env, and where its episode began."""

    ring: int  # the address of `ring_size` records, from malloc
    ring_size: int  # a power of two, or 0
    oldest: int  # the first that is still held
    last: int
    episode_start: int
    is_running: bool
    home: int  # as in an `Outbox`


class BuilderState(Record):
    """An `ItemBuilder` as its kernels see it."""

    store: StoreState
    groups: ReadOnly[Ref[BlobGroup]]
    stacks: ReadOnly[Ref[StackState]]  # by group; only one of raw or `FRAME` frames has its own
    item_outboxes: ReadOnly[Ref[ItemOutbox]]
    step_outboxes: ReadOnly[Ref[StepOutbox]]
    width: int  # the references of a position,
    obs_width: int  # of which these come first and are the observation's
    deepest: int  # of all stacks
    histories: Array[EnvHistory]  # by env
    first_stream: int  # the name of env 0's stream; those of the others follow
    spreads_episodes: bool  # each episode gets a home of its own
    entry_refs: Array[Int32]
    cut: Cut
    outbox_limit: int  # an outbox has room beyond this for the items of one more entry
    blobs_an_entry: int  # at most, its items included
    entries_taken: int
    steps_taken: int
    is_out_of_memory: bool
    is_caught_up: bool  # all that the writer was given is in its tables, and its thread has no job


@inlined
def _records(state: BuilderState, env: int) -> Array[Int32]:
    history = state.histories[env]
    return bytes_at(history.ring, 4 * (state.width + 1) * history.ring_size).cast(np.int32)


@inlined
def record_of(state: BuilderState, env: int, position: int) -> Array[Int32]:
    length = state.width + 1
    return _records(state, env).part(length * (position & (state.histories[env].ring_size - 1)), length)


@inlined
def _positions_needed(history: EnvHistory) -> int:
    return history.last - history.oldest + _SPARE_POSITIONS


@helper
def resize_ring(state: BuilderState, history: EnvHistory) -> bool:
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
    for position in range(history.oldest, history.last + 1 if history.ring_size else 0):
        record = old.part((position & (history.ring_size - 1)) * nbytes, nbytes)
        copy(new.after((position & (size - 1)) * nbytes), record)
    free(history.ring)
    history.ring = address
    history.ring_size = size
    return True


@inlined
def _shrink_ring(state: BuilderState, history: EnvHistory) -> None:
    if history.ring_size > _LARGEST_KEPT_RING and 8 * _positions_needed(history) < history.ring_size:
        resize_ring(state, history)


@kernel
def free_rings(histories: Array[EnvHistory]) -> None:
    for history in histories:
        free(history.ring)
        history.ring = 0
        history.ring_size = 0


@inlined
def _step_header(state: BuilderState, env: int, position: int) -> StepHeader:
    blob_id = record_of(state, env, position)[state.obs_width]
    return data_of(state.store.blobs[blob_id]).cast(StepHeader)[0]


@helper
def _make_item(state: BuilderState, outbox: ItemOutbox, env: int, first: int, steps: int, low: int) -> None:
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
    outbox.heads[outbox.count] = head_id
    outbox.homes[outbox.count] = history.home
    outbox.count += 1


@inlined
def _make_last_items(state: BuilderState, outbox: ItemOutbox, env: int, start: int, low: int) -> None:
    """Make the items that the end of an episode, or of the stream, cuts short."""
    last = state.histories[env].last
    if start >= last:
        return
    if outbox.cutter.is_transition:
        for first in range(start, last):
            _make_item(state, outbox, env, first, last - first, low)
    elif outbox.length == WHOLE_EPISODE:
        _make_item(state, outbox, env, low, last - low, low)
    elif outbox.pad and outbox.covered[env] < last:
        _make_item(state, outbox, env, start - outbox.burn_in, outbox.length + outbox.burn_in, low)


@inlined
def _release_positions(state: BuilderState, env: int, before: int) -> None:
    history = state.histories[env]
    for position in range(history.oldest, before):
        release_all(state.store, record_of(state, env, position).part(0, state.width))
    history.oldest = max(history.oldest, before)


@helper
def _make_due_items(state: BuilderState, env: int, episode_is_over: bool, stream_is_over: bool) -> None:
    """Make every item that is complete, and let go of the positions that no later item needs."""
    history = state.histories[env]
    last = history.last
    needed = last
    for outbox in state.item_outboxes:
        low = history.episode_start
        is_over = episode_is_over
        if outbox.across_episodes:
            low = 0
            is_over = stream_is_over
        start = max(outbox.starts[env], low)
        while outbox.length != WHOLE_EPISODE and start + outbox.length <= last:
            _make_item(state, outbox, env, start - outbox.burn_in, outbox.length + outbox.burn_in, low)
            outbox.covered[env] = start + outbox.length
            start += outbox.stride
        if is_over:
            _make_last_items(state, outbox, env, start, low)
            start = last + 1
        else:
            needed = min(needed, max(start - outbox.burn_in, low))
        outbox.starts[env] = start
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
        if state.width:
            release_all(store, record_of(state, env, history.last).part(0, state.obs_width))
        history.last -= 1
        return
    for outbox in state.step_outboxes:
        outbox.ends[outbox.end_count].stream = state.first_stream + env
        outbox.ends[outbox.end_count].position = history.last
        outbox.end_count += 1
    if len(state.item_outboxes) and history.last > history.oldest:
        record = record_of(state, env, history.last - 1)
        old = record[state.obs_width]
        new = add_blob(store, data_of(store.blobs[old]))
        if new == NO_BLOB:
            state.is_out_of_memory = True
            return
        release(store, old)
        record[state.obs_width] = new
        _step_header(state, env, history.last - 1).truncated = True


@helper
def _fill_row_refs(state: BuilderState, outbox: StepOutbox, env: int, row: int) -> None:
    """Give the row of the env's last position its references."""
    history = state.histories[env]
    refs = refs_of_row(outbox, row)
    state.cut.ring_mask = history.ring_size - 1
    rest = refs
    for track in outbox.tracks:
        count = track.depth * track.width
        if track.is_obs:
            write_position(_records(state, env), state.cut, track, history.last, rest)
        elif history.last > history.episode_start:
            write_position(_records(state, env), state.cut, track, history.last - 1, rest)
        else:
            fill_zeros(rest.part(0, count).cast(np.uint8))
        rest = rest.after(count)
    retain_all(state.store, refs)


@inlined
def _add_step(state: BuilderState, outbox: StepOutbox, staged: StagedEntries, entry: int, env: int) -> None:
    history = state.histories[env]
    row = take_row(outbox)
    data = data_of(outbox.rows[row])
    copy_fields(staged, outbox.step_fields, entry, data)
    copy_fields(staged, outbox.obs_fields, entry, data)
    if len(outbox.tracks):
        _fill_row_refs(state, outbox, env, row)
    stamp = outbox.stamps[outbox.count]
    stamp.stream = state.first_stream + env
    stamp.position = history.last - 1
    stamp.before = outbox.last_rows[env]  # the stamp takes over the env's use
    stamp.row = row
    stamp.horizon = outbox.horizon
    stamp.envs = len(state.histories)
    stamp.first = history.last - 1 == history.episode_start
    outbox.rows[row].uses = 2
    outbox.last_rows[env] = row
    outbox.homes[outbox.count] = history.home
    outbox.count += 1


@inlined
def _append_observation(state: BuilderState, env: int, refs: ReadOnly[Int32]) -> None:
    """`history.last` is its position already."""
    history = state.histories[env]
    record = record_of(state, env, history.last)
    for column in range(state.width):
        if column < state.obs_width:
            record[column] = refs[column]
        else:
            record[column] = NO_BLOB
    record[state.width] = min(history.last - history.episode_start, MOST_AGE)


@helper
def _start_episode(state: BuilderState, staged: StagedEntries, entry: int, env: int, is_reset: bool) -> None:
    """Start an episode at a reset's observation, or else at the last episode's final one.

    It makes no item: a second reset may yet replace this observation.
    """
    history = state.histories[env]
    refs = state.entry_refs
    if state.width and not is_reset:
        refs = record_of(state, env, history.last).part(0, state.obs_width)
        retain_all(state.store, refs)
    history.last += 1
    history.episode_start = history.last
    history.is_running = True
    history.home += int(state.spreads_episodes)
    if state.width:
        _append_observation(state, env, refs)
    for outbox in state.step_outboxes:
        row = take_row(outbox)
        data = data_of(outbox.rows[row])
        if is_reset:
            copy_fields(staged, outbox.obs_fields, entry, data)
        else:
            copy(data, data_of(outbox.rows[outbox.last_rows[env]]))
        fill_zeros(data.part(0, outbox.obs_start))
        if len(outbox.tracks):
            _fill_row_refs(state, outbox, env, row)
        release_row(state.store, outbox, outbox.last_rows[env])
        outbox.last_rows[env] = row


@helper
def _record_step(state: BuilderState, env: int) -> None:
    """Put the entry's references in the records of the last two positions."""
    history = state.histories[env]
    record = record_of(state, env, history.last - 1)
    for column in range(state.obs_width, state.width):
        record[column] = state.entry_refs[column]
    if len(state.item_outboxes):
        header = _step_header(state, env, history.last - 1)
        header.mask = True
        header.first = history.last - 1 == history.episode_start
    _append_observation(state, env, state.entry_refs)


@inlined
def _take_step(state: BuilderState, staged: StagedEntries, entry: int, env: int) -> None:
    history = state.histories[env]
    if not history.is_running:
        _start_episode(state, staged, entry, env, False)
    history.last += 1
    history.is_running = not has_ended(staged, entry)
    if state.width:
        _record_step(state, env)
    for outbox in state.step_outboxes:
        _add_step(state, outbox, staged, entry, env)
    if state.width:
        _make_due_items(state, env, not history.is_running, False)
    state.steps_taken += 1


@helper
def _take_boundary(state: BuilderState, staged: StagedEntries, entry: int, env: int, is_end: bool) -> None:
    """Take a reset, or the end of the env's stream."""
    was_running = state.histories[env].is_running
    if was_running:
        _truncate_episode(state, env)
    if state.width and (was_running or is_end):
        _make_due_items(state, env, was_running, is_end)
    if not is_end:
        _start_episode(state, staged, entry, env, True)
        return
    for outbox in state.step_outboxes:
        release_row(state.store, outbox, outbox.last_rows[env])
        outbox.last_rows[env] = NO_ROW


@helper
def _add_blobs(state: BuilderState, staged: StagedEntries, entry: int, env: int, kind: int) -> bool:
    """Give the env's ring room for the entry, and fill `entry_refs`. Returns False if memory ran out.

    A reset has only its observation's blobs, and an end has none.
    """
    history = state.histories[env]
    _shrink_ring(state, history)
    if _positions_needed(history) > history.ring_size and not resize_ring(state, history):
        return False
    for number in range(0 if kind == END else len(state.groups)):
        group = state.groups[number]
        if kind != STEP and not group.is_obs:
            continue
        if not add_group_blobs(state.store, group, state.stacks[number], staged, entry, env, state.entry_refs):
            return False
    return True


@helper
def take_entries(state: BuilderState, staged: StagedEntries, start: int, stop: int) -> None:
    """Make the rows and items of these entries. The outboxes and the store must have room for them."""
    for entry in range(start, stop):
        env = cell_of(staged, ENVS, 4, entry).cast(np.int32)[0]
        kind = cell_of(staged, KINDS, 1, entry)[0]
        if state.width and (state.is_out_of_memory or not _add_blobs(state, staged, entry, env, kind)):
            state.is_out_of_memory = True
        elif kind == STEP:
            _take_step(state, staged, entry, env)
        else:
            _take_boundary(state, staged, entry, env, kind == END)
    state.entries_taken += stop - start


@inlined
def fullest_outbox(state: BuilderState) -> int:
    most = 0
    for items in state.item_outboxes:
        most = max(most, items.count)
    for steps in state.step_outboxes:
        most = max(most, steps.count + steps.end_count)
    return most


@kernel
def build(state: BuilderState, staged: StagedEntries) -> int:
    """Take entries out of a block, and put what they complete in the outboxes. Returns why it stopped."""
    store = state.store
    byte_limit = store.nbytes + _BYTES_AT_ONCE
    while staged.first < staged.count and not state.is_out_of_memory:
        count = min(state.outbox_limit - fullest_outbox(state), staged.count - staged.first)
        if count <= 0 or store.nbytes > byte_limit:
            return OUTBOX_FULL
        if state.width:
            count = 1
            if not has_room_for(store, state.blobs_an_entry, state.blobs_an_entry * LARGEST_SMALL_BLOB):
                return STORE_FULL
        take_entries(state, staged, staged.first, staged.first + count)
        staged.first += count
    if state.is_out_of_memory:
        return OUT_OF_MEMORY
    staged.first = 0
    staged.count = 0
    return ALL_TAKEN
