"""What an env writer stages: *entries*, each of one env, in blocks of columns. And how an entry becomes blobs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, Record, inlined
from replay_core.jit.memory import bytes_at, copy
from replay_core.jit.objects import content_of
from replay_core.spec import arrays
from replay_core.spec.signature import Field
from replay_core.storage.codecs.stacks import StackState, add_stack
from replay_core.storage.items.plans import JPEG, RAW, TEXT
from replay_core.storage.pool import buffers
from replay_core.storage.pool.blobs import NO_BLOB, StoreState, add_blob, allocate, data_of

STEP = 0  # an action, and what followed it
RESET = 1  # the first observation of an episode
END = 2  # the end of the env's stream
ENVS, KINDS, FIRST_FIELD = range(3)  # a block's columns
# The env of each entry; their kinds, or one for all; and their columns, which for resets are just the observation's.
Entries = tuple[np.ndarray, Any, Sequence[Any]]


class StagedEntries(Record):
    """An `EntryBlock` as kernels see it. The entries from `first` to `count` are yet to be built."""

    first: int
    count: int
    capacity: int
    addresses: Array[int]  # of the columns. One of texts holds `bytes` objects.
    bytes_type: int  # the address of `bytes`
    coded: ReadOnly[Int32]  # a line of references for each entry, in which those of its coded frames are filled in


class EntryBlock:
    """Entries, as a column for their envs, one for their kinds, and one for each field."""

    def __init__(self, columns: list[np.ndarray], count: int = 0) -> None:
        self.columns = columns
        self.capacity = len(columns[ENVS])
        addresses = np.array([column.ctypes.data for column in columns], np.int64)
        self.staged = StagedEntries(count=count, capacity=self.capacity, addresses=addresses, bytes_type=id(bytes))


def cell_bytes(field: Field) -> int:
    """What one entry takes in a column of this field."""
    shape: Any = field.shape
    return math.prod(shape) * (8 if arrays.is_text(field.dtype) else field.dtype.itemsize)


def new_column(field: Field, count: int) -> np.ndarray:
    shape: Any = (count, *field.shape)
    if arrays.is_text(field.dtype):
        return np.empty(shape, object)
    return np.ndarray(shape, field.dtype, buffers.allocate(count * cell_bytes(field)))


def with_resets(
    envs: np.ndarray, columns: list[Any], before: np.ndarray, reset_envs: np.ndarray, obs: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Step entries with reset entries put in front of those at the ascending indexes `before`.

    A column may be one NumPy scalar for all steps.
    """
    resets = before + np.arange(len(before))
    kinds = np.full(len(envs) + len(before), STEP, np.int8)
    kinds[resets] = RESET
    steps = np.flatnonzero(kinds == STEP)
    merged = []
    for column in [envs, *columns]:
        merged.append(np.empty((len(kinds), *column.shape[1:]), column.dtype))
        merged[-1][steps] = column
    for column, at_resets in zip(merged, [reset_envs, *obs]):
        column[resets] = at_resets
    return merged[0], kinds, merged[1:]


class StagedField(Record):
    """Where a field lies in a block, and where it is copied to."""

    column: int  # in a block
    cell_bytes: int
    offset: int  # in its group's blob


class BlobGroup(Record):
    """Fields that are stored together: one packed blob, or one field's frames, texts or varying array."""

    codec: int
    is_obs: bool
    size: int  # of the packed blob, or of one frame
    cells: int  # frames or texts in one entry; 0 for a packed blob
    column: int  # of its first reference
    width: int  # its references
    fields: ReadOnly[StagedField]


@inlined
def cell_of(staged: StagedEntries, column: int, size: int, entry: int) -> ReadOnlyBytes:
    return bytes_at(staged.addresses[column], staged.capacity * size).part(entry * size, size)


@inlined
def copy_fields(staged: StagedEntries, fields: ReadOnly[StagedField], entry: int, out: Bytes) -> None:
    for field in fields:
        copy(out.after(field.offset), cell_of(staged, field.column, field.cell_bytes, entry))


@inlined
def has_ended(staged: StagedEntries, entry: int) -> bool:
    """Whether a step ends its episode. The last three columns are terminated, truncated and the discount."""
    columns = len(staged.addresses)
    return cell_of(staged, columns - 3, 1, entry)[0] | cell_of(staged, columns - 2, 1, entry)[0] != 0


@inlined
def add_group_blobs(
    store: StoreState,
    group: BlobGroup,
    stack: StackState,
    staged: StagedEntries,
    entry: int,
    env: int,
    refs: Array[Int32],
) -> bool:
    """Fill the group's part of `refs` with the entry's blobs, of one use each. Returns False if memory ran out."""
    out = refs.part(group.column, group.width)
    field = group.fields[0]
    if group.codec == RAW and group.cells == 0:
        out[0] = allocate(store, group.size)
        if out[0] == NO_BLOB:
            return False
        copy_fields(staged, group.fields, entry, data_of(store.blobs[out[0]]))
    elif group.codec < TEXT:  # raw or `FRAME` frames
        return add_stack(store, stack, env, cell_of(staged, field.column, field.cell_bytes, entry), out)
    elif group.codec < JPEG:  # texts, or a varying array
        texts = cell_of(staged, field.column, 8 * group.width, entry).cast(np.int64)
        for index in range(group.width):
            out[index] = add_blob(store, content_of(texts[index], staged.bytes_type))
            if out[index] == NO_BLOB:
                return False
    else:  # Python has stored these
        copy(out.cast(np.uint8), staged.coded.part(entry * len(refs) + group.column, group.width).cast(np.uint8))
    return True
