"""Storing stacks of frames so that consecutive ones share their blobs, and choosing each new frame's key."""

import numpy as np

from replay_core.errors import OutOfMemoryError
from replay_core.jit import Array, Bytes, Int32, Matrix, ReadOnly, ReadOnlyBytes, Record, helper, inlined, kernel
from replay_core.jit.memory import are_equal, copy_long
from replay_core.storage.codecs.frames import count_flagged, delta_bytes, encode
from replay_core.storage.pool.blobs import (
    NO_BLOB,
    StoreState,
    add_blob,
    allocate,
    data_of,
    release,
    release_all,
    retain,
)
from replay_core.storage.pool.store import BlobStore

_FRAMES_BETWEEN_TRIALS = 32  # where keys have not helped, a new one is tried this often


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


@helper
def add_stack(store: StoreState, state: StackState, env: int, stack: ReadOnlyBytes, refs: Array[Int32]) -> bool:
    """Fill `refs` with blobs of one use each. Returns False if memory ran out.

    A frame that equals its neighbour, or one of the env's last stack, shares its blobs. Bytes are compared, so the
    result is exact however the env stacks.
    """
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
def _add_stacks(store: StoreState, state: StackState, stacks: ReadOnlyBytes, refs: Matrix[Array[Int32]]) -> bool:
    """`add_stack` for consecutive stacks of the first env."""
    stack_bytes = state.depth * state.frame_bytes
    for index in range(len(refs)):
        if not add_stack(store, state, 0, stacks.part(index * stack_bytes, stack_bytes), refs[index]):
            return False
    return True


class StackWriter:
    """Stores one field of several envs. It holds the blobs that it compares with until `forget`."""

    def __init__(self, store: BlobStore, num_envs: int, depth: int, frame_bytes: int, *, is_coded: bool) -> None:
        self._store = store
        self._refs_a_stack = 2 * depth if is_coded else depth
        self._runs = np.zeros(num_envs, FrameRun.dtype)
        self._last_refs = np.zeros(num_envs * self._refs_a_stack, np.int32)
        self.state = StackState(
            depth=depth,
            frame_bytes=frame_bytes,
            is_coded=is_coded,
            runs=self._runs,
            last_stacks=np.zeros(num_envs * depth * frame_bytes, np.uint8),
            last_refs=self._last_refs,
        )

    def add(self, stacks: np.ndarray, count: int) -> np.ndarray:
        """Store the joined bytes of so many stacks of the first env. Returns a line of references for each."""
        refs = np.zeros((count, self._refs_a_stack), np.int32)
        self._store.reserve(refs.size, len(stacks))
        if not _add_stacks(self._store.state, self.state, stacks, refs):
            raise OutOfMemoryError(f"no memory for {len(stacks)} more bytes of frames")
        return refs

    def forget(self) -> None:
        held = np.concatenate([self._runs["key"], self._last_refs])
        self._runs[:] = 0
        self._last_refs[:] = 0
        self._store.release(held)
