"""Turning a writer's staged columns into blobs.

The writer stages *entries*, each of one env and of one of the kinds below. Each kernel here fills some columns of
`refs`, which has a line for each entry, with blobs of one use each. It returns False if memory ran out.
"""

from replay_core.jit import Array, Bytes, Int8, Int32, Matrix, ReadOnly, ReadOnlyBytes, Record, helper, inlined, kernel
from replay_core.jit.memory import are_equal, bytes_at, copy, copy_long
from replay_core.storage.blobs import NO_BLOB, StoreState, add_blob, allocate, data_of, release, release_all, retain
from replay_core.storage.frames import count_flagged, delta_bytes, encode

STEP = 0  # an action, and what followed it
RESET = 1  # the first observation of an episode
END = 2  # the end of the env's stream
_FRAMES_BETWEEN_TRIALS = 32  # where keys have not helped, a new one is tried this often


class StagedField(Record):
    """A staged column, and where its cells go."""

    address: int
    nbytes: int
    cell_bytes: int
    offset: int  # in the blob


class FrameRun(Record):
    """What the frame coder remembers of one env: the run of frames that are coded against its last key."""

    key: Int32
    has_stack: bool
    frames: int
    nbytes: int


class StackState(Record):
    """How one field of `depth` stacked frames is stored. It holds a use of each blob that it names."""

    depth: int
    frame_bytes: int
    is_coded: bool  # each frame is a key and a delta, and otherwise one raw blob
    runs: Array[FrameRun]  # by env
    last_stacks: Bytes  # env after env
    last_refs: Array[Int32]  # env after env


@inlined
def _has_data(kind: int, is_obs: bool) -> bool:
    return kind == STEP or (is_obs and kind == RESET)


@kernel
def add_packed(
    store: StoreState,
    fields: ReadOnly[StagedField],
    size: int,
    kinds: ReadOnly[Int8],
    is_obs: bool,
    refs: Matrix[Array[Int32]],
    column: int,
) -> bool:
    """Pack each entry's fields into one blob of `size` bytes."""
    for entry in range(len(kinds)):
        if not _has_data(kinds[entry], is_obs):
            continue
        blob_id = allocate(store, size)
        if blob_id == NO_BLOB:
            return False
        refs[entry][column] = blob_id
        data = data_of(store.blobs[blob_id])
        for field in fields:
            cell = bytes_at(field.address, field.nbytes).part(entry * field.cell_bytes, field.cell_bytes)
            copy(data.after(field.offset), cell)
    return True


@inlined
def _add_delta(store: StoreState, frame: ReadOnlyBytes, key: int, nbytes: int, out: Array[Int32]) -> bool:
    delta = allocate(store, nbytes)
    if delta == NO_BLOB:
        return False
    encode(data_of(store.blobs[delta]), frame, data_of(store.blobs[key]))
    retain(store, key)
    out[0] = key
    out[1] = delta
    return True


@inlined
def _add_key(store: StoreState, frame: ReadOnlyBytes, run: FrameRun, out: Array[Int32]) -> bool:
    release(store, run.key)
    run.key = add_blob(store, frame)
    run.frames = 1
    run.nbytes = len(frame)
    retain(store, run.key)
    out[0] = run.key
    out[1] = NO_BLOB
    return run.key != NO_BLOB


@helper
def _code_frame(store: StoreState, frame: ReadOnlyBytes, run: FrameRun, out: Array[Int32]) -> bool:
    """Write the key and the delta of a new frame to `out`.

    A run of deltas ends, and the frame becomes a key, when its delta would raise the run's average cost.
    """
    size = len(frame)
    flagged_alone = count_flagged(frame, data_of(store.blobs[NO_BLOB]))
    if flagged_alone == 0 and size & 7 == 0:
        out[0] = NO_BLOB
        out[1] = NO_BLOB
        return True
    alone = delta_bytes(size, flagged_alone)
    if run.key:
        against_key = delta_bytes(size, count_flagged(frame, data_of(store.blobs[run.key])))
        if against_key < min(alone, size) and against_key * run.frames < run.nbytes:
            run.frames += 1
            run.nbytes += against_key
            return _add_delta(store, frame, run.key, against_key, out)
    is_plain = 8 * alone < size
    key_has_not_helped = run.key != NO_BLOB and run.frames == 1
    if is_plain or (key_has_not_helped and 8 * alone < 7 * size):
        run.nbytes += 1  # while the run is only its key, this counts the frames since
        if run.frames == 1 and run.nbytes > size + _FRAMES_BETWEEN_TRIALS:
            release(store, run.key)
            run.key = NO_BLOB
        return _add_delta(store, frame, NO_BLOB, alone, out)
    return _add_key(store, frame, run, out)


@helper
def _share(store: StoreState, out: Array[Int32], source: ReadOnly[Int32]) -> None:
    """Fill `out` with the first references of `source`."""
    for index in range(len(out)):
        out[index] = source[index]
        retain(store, source[index])


@inlined
def _add_stack(store: StoreState, state: StackState, env: int, stack: ReadOnlyBytes, refs: Array[Int32]) -> bool:
    size = state.frame_bytes
    width = len(refs) // state.depth
    run = state.runs[env]
    last = state.last_stacks.part(env * len(stack), len(stack))
    last_refs = state.last_refs.part(env * len(refs), len(refs))
    for cell in range(state.depth):
        frame = stack.part(cell * size, size)
        out = refs.part(cell * width, width)
        if run.has_stack and cell + 1 < state.depth and are_equal(frame, last.part((cell + 1) * size, size)):
            _share(store, out, last_refs.after((cell + 1) * width))
        elif cell and are_equal(frame, stack.part((cell - 1) * size, size)):
            _share(store, out, refs.after((cell - 1) * width))
        elif run.has_stack and are_equal(frame, last.part(cell * size, size)):
            _share(store, out, last_refs.after(cell * width))
        elif state.is_coded:
            if not _code_frame(store, frame, run, out):
                return False
        else:
            out[0] = add_blob(store, frame)
            if out[0] == NO_BLOB:
                return False
    release_all(store, last_refs)
    _share(store, last_refs, refs)
    copy_long(last, stack)
    run.has_stack = True
    return True


@kernel
def add_stacks(
    store: StoreState,
    state: StackState,
    stacks: ReadOnlyBytes,
    envs: ReadOnly[Int32],
    kinds: ReadOnly[Int8],
    refs: Matrix[Array[Int32]],
    column: int,
) -> bool:
    """Store each entry's stack of observed frames.

    A frame that equals its neighbour, or one of the env's last stack, shares its blobs. Bytes are compared, so the
    result is exact however the env stacks.
    """
    stack_bytes = state.depth * state.frame_bytes
    width = len(state.last_refs) // len(state.runs)
    for entry in range(len(kinds)):
        if not _has_data(kinds[entry], True):
            continue
        stack = stacks.part(entry * stack_bytes, stack_bytes)
        if not _add_stack(store, state, envs[entry], stack, refs[entry].part(column, width)):
            return False
    return True
