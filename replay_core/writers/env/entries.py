"""What an env writer stages: *entries*, each of one env, in blocks of columns. And how an entry becomes blobs."""

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, ReadOnlyBytes, Record, Ref, inlined, kernel
from replay_core.jit.memory import bytes_at, copy, fill_zeros
from replay_core.spec import arrays
from replay_core.storage.blobs import NO_BLOB, StoreState, allocate, data_of
from replay_core.storage.buffers import address_of
from replay_core.storage.stack_kernels import StackState, add_stack

STEP = 0  # an action, and what followed it
RESET = 1  # the first observation of an episode
END = 2  # the end of the env's stream
ENVS, KINDS, FIRST_FIELD = range(3)  # a block's columns
PACKED, STACKS, TEXTS = range(3)  # how a group of fields is stored


class Staged(Record):
    """A block as kernels see it. The entries from `first` to `count` are yet to be built."""

    first: int
    count: int
    capacity: int
    addresses: ReadOnly[int]  # of the columns; 0 for text
    texts: ReadOnly[Int32]  # a line of references for each entry, in which those of its texts are filled in


class Block:
    def __init__(self, columns: list[np.ndarray], count: int = 0) -> None:
        self.columns = columns
        self.capacity = len(columns[ENVS])
        addresses = [0 if column.dtype.hasobject else address_of(arrays.as_bytes(column)) for column in columns]
        self.staged = Staged(count=count, capacity=self.capacity, addresses=np.array(addresses, np.int64))

    def unbuilt(self) -> list[np.ndarray]:
        rows = slice(self.staged.first, self.staged.count)
        return [column[rows] for column in self.columns]

    def count_unbuilt(self) -> tuple[int, int]:
        """The entries that are yet to be built, and the steps among them."""
        kinds = self.columns[KINDS][self.staged.first : self.staged.count]
        return len(kinds), int(np.count_nonzero(kinds == STEP))


class StagedField(Record):
    column: int  # in a block
    cell_bytes: int
    offset: int  # in its group's blob


class GroupPlan(Record):
    """Fields that are stored together."""

    form: int
    is_obs: bool
    column: int  # of its first reference
    width: int
    size: int  # of a packed blob
    fields: ReadOnly[StagedField]
    stack: StackState


@inlined
def cell_of(staged: Staged, column: int, cell_bytes: int, entry: int) -> ReadOnlyBytes:
    return bytes_at(staged.addresses[column], staged.capacity * cell_bytes).part(entry * cell_bytes, cell_bytes)


@inlined
def _new_cells(staged: Staged, column: int, cell_bytes: int, count: int) -> Bytes:
    column_bytes = bytes_at(staged.addresses[column], staged.capacity * cell_bytes)
    return column_bytes.part(staged.count * cell_bytes, count * cell_bytes)


@kernel
def add_plain_steps(staged: Staged, num_envs: int) -> None:
    """Count in a step of each env that ends no episode and has no discount. Its other columns are filled already."""
    envs = _new_cells(staged, ENVS, 4, num_envs).cast(np.int32)
    kinds = _new_cells(staged, KINDS, 1, num_envs)
    columns = len(staged.addresses)
    discounts = _new_cells(staged, columns - 1, 4, num_envs).cast(np.float32)
    for env in range(num_envs):
        envs[env] = env
        kinds[env] = STEP
        discounts[env] = 1.0
    for flags in range(columns - 3, columns - 1):  # terminated and truncated
        fill_zeros(_new_cells(staged, flags, 1, num_envs))
    staged.count += num_envs


@inlined
def add_entry_blobs(
    store: StoreState,
    groups: ReadOnly[Ref[GroupPlan]],
    staged: Staged,
    entry: int,
    env: int,
    kind: int,
    refs: Array[Int32],
) -> bool:
    """Fill `refs` with the entry's blobs, of one use each. A reset has only its observation's.

    Returns False if memory ran out.
    """
    for group in groups:
        if kind == RESET and not group.is_obs:
            continue
        out = refs.part(group.column, group.width)
        if group.form == PACKED:
            out[0] = allocate(store, group.size)
            if out[0] == NO_BLOB:
                return False
            data = data_of(store.blobs[out[0]])
            for field in group.fields:
                copy(data.after(field.offset), cell_of(staged, field.column, field.cell_bytes, entry))
        elif group.form == STACKS:
            field = group.fields[0]
            if not add_stack(store, group.stack, env, cell_of(staged, field.column, field.cell_bytes, entry), out):
                return False
        else:
            copy(out.cast(np.uint8), staged.texts.part(entry * len(refs) + group.column, group.width).cast(np.uint8))
    return True
