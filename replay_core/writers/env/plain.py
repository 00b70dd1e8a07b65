"""A plain step: one of all envs, in which nothing but their flags says where episodes end. That is most steps.

A kernel checks the caller's arrays, and reads them where they lie, as the columns of a block.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_core.jit import Array, Float32, Int8, Objects, ReadOnly, Record, helper, inlined, keeping_gil, kernel
from replay_core.jit.memory import bytes_at, copy
from replay_core.jit.objects import content_of, data_if_like, number_in, type_of
from replay_core.spec import tree
from replay_core.spec.signature import Field
from replay_core.writers.env.boundaries import EnvStates
from replay_core.writers.env.conventions import NEXT_STEP, SAME_STEP
from replay_core.writers.env.entries import ENVS, FIRST_FIELD, KINDS, EntryBlock, StagedEntries, new_column
from replay_core.writers.env.parts import StepParts

# What becomes of a step that is offered as plain. All but the first three are for `direct`.
TAKEN = 0
TO_CONVERT = 1  # these four change nothing
NOT_PLAIN = 2
TO_STAGE = 3
TO_PREPARE = 4
LEFT_IN_OUTBOX = 5  # it is taken, but the table had no room for all of it
_LAST_COLUMNS = 4  # the reward, the two flags and the discount
_MOST_TEXT_BYTES = 2**20
_only_row = operator.itemgetter((0, ...))


class PlainState(Record):
    """What a kernel needs to check and read one writer's plain steps."""

    block: StagedEntries  # its columns are the caller's arrays, but for these three
    waiting: Array[bool]  # that of `EnvStates`, which is the column of kinds: True and False are RESET and STEP
    rewards: Array[Float32]
    flags: Array[Int8]  # for a single env, whose flags may be Python's
    models: ReadOnly[int]  # the addresses of an array like each value, and last of one like float64 rewards
    cell_bytes: ReadOnly[int]  # by column; 0 for one of `bytes` objects
    text_cells: ReadOnly[int]  # the objects in each column
    largest_reward: float
    is_single: bool  # its values have no batch axis
    takes_ends: bool  # after an end, an env waits for its first observation
    takes_firsts: bool  # which comes as the next step's row
    float_type: int  # three addresses of Python's
    true: int
    false: int


@inlined
def _keep_reward(plain: PlainState, index: int, reward: float) -> bool:
    plain.rewards[index] = reward
    return not plain.largest_reward < abs(reward) < math.inf


@inlined
def _read_rewards(plain: PlainState, given: int, number: int) -> bool:
    models = plain.models
    count = len(plain.rewards)
    kept = 0
    address = data_if_like(given, models[len(models) - 1])
    if address:
        for index in range(count):
            kept += int(_keep_reward(plain, index, bytes_at(address, 8 * count).cast(np.float64)[index]))
    elif plain.is_single and count == 1 and type_of(given) == plain.float_type:
        kept = int(_keep_reward(plain, 0, number_in(given)))
    else:
        address = data_if_like(given, models[number])
        for index in range(count if address else 0):
            kept += int(_keep_reward(plain, index, bytes_at(address, 4 * count).cast(np.float32)[index]))
    return kept == count


@inlined
def _flags_in(plain: PlainState, column: int) -> ReadOnly[Int8]:
    return bytes_at(plain.block.addresses[column], plain.block.capacity).cast(np.int8)


@helper
def read_step(plain: PlainState, values: Objects) -> int:
    """Make the block show a step, given its fields' values, the reward and the flags. Returns one of the above."""
    addresses = plain.block.addresses
    models = plain.models
    waiting = plain.waiting
    fields = len(models) - _LAST_COLUMNS
    if len(values) != len(models) - 1 or not _read_rewards(plain, values[fields], fields):
        return TO_CONVERT
    text_bytes = 0
    for index in range(fields):
        address = data_if_like(values[index], models[index])
        cells = plain.text_cells[FIRST_FIELD + index]
        if address == 0:
            return TO_CONVERT
        addresses[FIRST_FIELD + index] = address
        for text in bytes_at(address, 8 * cells).cast(np.int64):
            if type_of(text) != plain.block.bytes_type:
                return TO_CONVERT
            text_bytes += len(content_of(text, plain.block.bytes_type))
    for index in range(fields + 1, fields + 3):
        address = data_if_like(values[index], models[index])
        if plain.is_single and (values[index] == plain.true or values[index] == plain.false):
            plain.flags[index - fields - 1] = values[index] == plain.true
            address = plain.flags.after(index - fields - 1).address
        if address == 0:
            return TO_CONVERT
        addresses[FIRST_FIELD + index] = address

    terminated = _flags_in(plain, FIRST_FIELD + fields + 1)
    truncated = _flags_in(plain, FIRST_FIELD + fields + 2)
    width = len(plain.rewards) // len(waiting)
    faults = int(text_bytes > _MOST_TEXT_BYTES)
    for env in range(len(waiting)):
        has_ended = terminated[env] | truncated[env] != 0
        faults += int(has_ended & (not plain.takes_ends))
        if waiting[env]:
            faults += int(has_ended or not plain.takes_firsts)
            for reward in plain.rewards.part(env * width, width):
                faults += int(reward != 0.0)
    return NOT_PLAIN if faults else TAKEN


@inlined
def read_reset(plain: PlainState, obs: Objects, chosen: ReadOnly[bool]) -> bool:
    """Make the block show a reset, if `obs` has the fields' columns and cuts no episode of a `chosen` env short."""
    faults = 0
    for env in range(len(chosen)):
        faults += int(chosen[env] and not plain.waiting[env])
    for index in range(len(obs)):
        address = data_if_like(obs[index], plain.models[index])
        plain.block.addresses[FIRST_FIELD + index] = address
        faults += int(address == 0 or plain.text_cells[FIRST_FIELD + index] != 0)
    return faults == 0


@inlined
def note_ends(plain: PlainState) -> None:
    """Note which envs now wait for a first observation, once the step that `read_step` has read is written."""
    columns = len(plain.block.addresses)
    terminated = _flags_in(plain, columns - 3)
    truncated = _flags_in(plain, columns - 2)
    for env in range(len(plain.waiting)):
        plain.waiting[env] = terminated[env] | truncated[env] != 0


@kernel
def _stage_step(plain: PlainState, values: Objects, staged: StagedEntries) -> int:
    """Copy the step to the end of a block, which has its texts already."""
    status = read_step(plain, values)
    if status == TAKEN:
        count = len(plain.waiting)
        for column in range(len(plain.cell_bytes)):
            size = plain.cell_bytes[column]
            cells = bytes_at(staged.addresses[column], staged.capacity * size).part(staged.count * size, count * size)
            copy(cells, bytes_at(plain.block.addresses[column], count * size))
        staged.count += count
        note_ends(plain)
    return status


_stage_briefly = keeping_gil(_stage_step)


class PlainSteps:
    """Brings one writer's plain steps into the form that kernels read.

    If it `is_flat`, the observation and the action are one array of numbers each, and there are no extras.
    """

    def __init__(self, parts: StepParts, staged: list[Field], envs: EnvStates) -> None:
        """`staged` is as in a `Schema`."""
        shape = self._batch_shape = envs.batch_shape
        self._parts = parts
        columns = [new_column(field, len(envs.all)) for field in staged]
        columns[ENVS] = envs.all
        columns[KINDS] = envs.waiting
        columns[-1][:] = 1
        rewards = columns[-_LAST_COLUMNS]
        self._models = self.as_given([*columns[FIRST_FIELD:-1], np.empty(rewards.shape)])
        self._text_columns = [index for index, column in enumerate(columns) if column.dtype.hasobject]
        self._block = EntryBlock(columns)
        takes_ends = envs.autoreset != SAME_STEP and not envs.is_ale
        self.state = PlainState(
            block=self._block.staged,
            waiting=envs.waiting,
            rewards=rewards.reshape(-1),
            flags=np.zeros(2, np.int8),
            models=np.array(list(map(id, self._models)), np.int64),
            cell_bytes=np.array([0 if each.dtype.hasobject else each[:1].nbytes for each in columns], np.int64),
            text_cells=np.array([each.size if each.dtype.hasobject else 0 for each in columns], np.int64),
            largest_reward=parts.largest_reward,
            is_single=not shape and not parts.reward_shape,
            takes_ends=takes_ends,
            takes_firsts=takes_ends and envs.autoreset == NEXT_STEP,
            float_type=id(float),
            true=id(True),
            false=id(False),
        )
        self.num_envs = len(envs.all)
        self.nbytes = sum(column.nbytes for column in columns)
        self.is_flat = parts.obs.is_one_array and parts.action.is_one_array and parts.extras is None
        self.has_int_action = not shape and parts.action.signature.fields == (Field((), np.int64),)
        self._has_blobs = any(part.varying or part.coded for part in parts.nests())
        self._getters = [tree.leaf_getter(part.signature.node) for part in parts.nests()]
        self._stage = _stage_briefly if self.nbytes <= _MOST_TEXT_BYTES else _stage_step

    def as_given(self, columns: Iterable[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Columns with a row for each env, in the shapes that the caller's values have."""
        return tuple(columns if self._batch_shape else map(_only_row, columns))

    def convert(self, step: tuple[Any, ...]) -> tuple[np.ndarray, ...]:
        """The values of a step, checked and cast. It is given as to `StepParts.columns`."""
        return self.as_given(map(np.ascontiguousarray, self._parts.columns(step, self._batch_shape)))

    def leaves_of(self, *nests: Any) -> tuple[Any, ...]:
        """The values of the fields of the observation, the action and the extras. Empty if their nests are others."""
        leaves: tuple[Any, ...] = ()
        if self._has_blobs or (nests[-1] is None) != (self._parts.extras is None):
            return ()
        for nest, get in zip(nests, self._getters):
            leaves += get(nest)
        return self._with_texts_encoded(list(leaves)) if self._text_columns else leaves

    def _with_texts_encoded(self, leaves: list[Any]) -> tuple[Any, ...]:
        try:
            for column in self._text_columns:
                texts = np.asarray(leaves[column - FIRST_FIELD], object)
                encoded = np.fromiter(map(str.encode, texts.flat), object, texts.size)
                leaves[column - FIRST_FIELD] = encoded.reshape(texts.shape)
        except (TypeError, ValueError, IndexError):  # they are not all `str`s, and `convert` knows what to do
            return ()
        return tuple(leaves)

    def stage(self, values: tuple[Any, ...], block: EntryBlock) -> int:
        """Copy the step to the end of a block that has room."""
        for index in self._text_columns:
            cells = block.columns[index][block.staged.count :][: self.num_envs]
            if len(values) != len(self._models) - 1 or values[index - FIRST_FIELD].size != cells.size:
                return TO_CONVERT
            cells[...] = values[index - FIRST_FIELD].reshape(cells.shape)
        return int(self._stage(self.state, values, block.staged))
