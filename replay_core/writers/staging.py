"""The caller's half of an env writer: a log of entries, copied into blocks that the sender's thread takes over."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.client.core import Core, check_name
from replay_core.engine.calls import Admission
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.kernels.steps_rows import END, RESET, STEP
from replay_core.storage.buffers import allocate
from replay_core.structure import arrays, tree
from replay_core.structure.signature import Field, Signature
from replay_core.waiting import Patience
from replay_core.writers.builder import Builder
from replay_core.writers.kinds import ItemKind
from replay_core.writers.schema import Schema, names_of
from replay_core.writers.sender import Sender

_BLOCK_BYTES, _BLOCK_ENTRIES = 2**22, 2**13
_RESULT = (Field((), np.float32), Field((), bool), Field((), bool))  # reward, terminated, truncated


class Part:
    """The observation, the action or the extras of a step, as first given."""

    def __init__(self, name: str, signature: Signature) -> None:
        self.signature, self._name, self._names = signature, name, names_of(name, signature)
        self._is_leaf = signature.node.kind == "leaf"
        self._shape, self._dtype = signature.fields[0].shape, signature.fields[0].dtype

    @classmethod
    def like(cls, name: str, value: Any, lead: tuple[int, ...]) -> "Part":
        try:
            return cls(name, Signature.of_batch(value, len(lead)))
        except SignatureError as error:
            raise SignatureError(f"{name}: {error}") from None

    def columns(self, value: Any, lead: tuple[int, ...]) -> list[np.ndarray]:
        """Its arrays, checked and cast, with the axes `lead` made into one."""
        is_plain = self._is_leaf and type(value) is np.ndarray and value.dtype == self._dtype
        if is_plain and len(lead) == 1 and value.shape == lead + self._shape:
            return [value]
        try:
            leaves = tree.flatten_as(self.signature.node, value)
        except SignatureError as error:
            raise SignatureError(f"{self._name}: {error}") from None
        for index, (field, name) in enumerate(zip(self.signature.fields, self._names)):
            array = arrays.to_numpy(leaves[index], name)
            if array.shape != lead + field.shape:
                raise SignatureError(f"field {name} has shape {array.shape}, expected {lead + field.shape}")
            leaves[index] = arrays.cast(array, field.dtype, name).reshape(math.prod(lead), *field.shape)
        return leaves


def scalars(name: str, value: Any, lead: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Rewards or flags as a flat array of `dtype`."""
    array = value if type(value) is np.ndarray else arrays.to_numpy(value, name)
    if array.shape != lead or len(lead) != 1:
        if array.shape not in (lead, (*lead, 1)):
            raise SignatureError(f"{name} has shape {array.shape}, expected {lead}")
        array = array.reshape(-1)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "fiubV":
        raise SignatureError(f"{name} must be numbers, got dtype {array.dtype}")
    return array.astype(dtype)


class StepLog:
    """Call everything here with `sender.lock` held, after `sender.admit()`; `close` and `catch_up` excepted."""

    def __init__(
        self,
        core: Core,
        items: Mapping[str, ItemKind],
        num_envs: int,
        *,
        priority: Callable[[Any], Any] | None,
        compress: bool | Sequence[str] | None,
        max_buffer_bytes: int,
        timeout: float | None,
        admission: Admission = Admission.ASK,
    ) -> None:
        if (
            not isinstance(items, Mapping)
            or not items
            or not all(isinstance(kind, ItemKind) for kind in items.values())
        ):
            raise InvalidInputError(f"items must be a dict such as {{'replay': rc.Transitions()}}, got {items!r}")
        if priority is not None and not callable(priority):
            raise InvalidInputError(f"priority must be a function of a batch of items, got {priority!r}")
        self._items = {check_name(table): kind for table, kind in items.items()}
        self._num_envs, self._priority = num_envs, priority
        self._compress = True if compress is None else [compress] if isinstance(compress, str) else compress
        self.parts: dict[str, Part] = {}  # "obs" from the first reset; the others from the first step
        self._fields: list[Field] = []
        self._early: list[tuple[np.ndarray, list[np.ndarray]]] = []  # resets from before the first step
        self._block: list[np.ndarray] = []  # envs, kinds, and a column for each field
        self._count = self._capacity = self._entry_bytes = self._usual = 0
        self._builder: Builder | None = None
        self._finished = False
        self.sender = Sender(
            core, self._collect, self._unsent, max_buffer_bytes=max_buffer_bytes, timeout=timeout, admission=admission
        )
        core.add_writer(self)

    def learn(self, parts: dict[str, Part]) -> None:
        """Fix the fields, at the first step."""
        Schema({name: part.signature for name, part in parts.items()}, list(self._items.values()), self._compress)
        self.parts = parts
        self._fields = [Field((), np.int32), Field((), np.int8)]
        self._fields += [*(field for part in parts.values() for field in part.signature.fields), *_RESULT]
        self._entry_bytes = sum(_cell_bytes(field) for field in self._fields)
        block_bytes = min(_BLOCK_BYTES, self.sender.max_buffer_bytes // 4)
        self._usual = min(block_bytes // self._entry_bytes, _BLOCK_ENTRIES)
        early, self._early = self._early, []
        for envs, obs in early:
            self.append(envs, RESET, obs)

    @property
    def block_entries(self) -> int:
        return max(self._usual, 1)

    def append(self, envs: np.ndarray, kinds: Any, columns: Sequence[np.ndarray]) -> None:
        """Copy entries into the log. `columns` may stop after the observation's, or be empty, if the kinds allow."""
        if not self._fields:
            self._early.append((envs.copy(), [column.copy() for column in columns]))
            return
        if self._count + len(envs) > self._capacity:
            self._collect(keep_block=False)
            self._capacity = max(self._usual, len(envs))
            self._block = [_new_column(field, self._capacity) for field in self._fields]
        block, rows = self._block, slice(self._count, self._count + len(envs))
        block[0][rows], block[1][rows] = envs, kinds
        for index, column in enumerate(columns, 2):
            block[index][rows] = column
        self._count = rows.stop

    def _unsent(self) -> int:
        return int(np.count_nonzero(self._block[1][: self._count] == STEP)) * len(self._items) if self._count else 0

    def _collect(self, keep_block: bool = True) -> None:
        if not self._count:
            return
        columns, nbytes = [column[: self._count] for column in self._block], self._count * self._entry_bytes
        nbytes += sum(sum(map(len, filter(None, column.flat))) for column in columns if column.dtype == object)
        items = self._unsent()
        if keep_block and 2 * self._count < self._capacity:  # or a few steps would hold a whole block
            columns = [column.copy() for column in columns]
        else:
            self._block, self._capacity = [], 0
        self._count = 0
        self.sender.submit(functools.partial(self._build, columns), nbytes, items)

    def _build(self, columns: list[np.ndarray]) -> None:
        if self._builder is None:
            signatures = {name: part.signature for name, part in self.parts.items()}
            self._builder = Builder(
                self.sender, self._items, signatures, self._num_envs, self._compress, self._priority
            )
        self._builder.take(columns[0], columns[1], columns[2:])
        if columns[1][-1] == END:
            self._builder.forget_frames()

    @property
    def finished(self) -> bool:
        """Whether `close` has ended the episodes, even if its flush then timed out."""
        return self._finished

    def _finish(self) -> None:
        if self._fields and not self._finished:
            self.append(np.arange(self._num_envs), END, ())
        self._finished = True

    def catch_up(self, patience: Patience) -> None:
        self.sender.catch_up(patience)

    def close(self, failing: bool = False) -> None:
        try:
            self.sender.close(self._finish, failing=failing)
        finally:
            if self.sender.closed:
                self.sender.core.remove_writer(self)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.close(failing=kind is not None)


def _cell_bytes(field: Field) -> int:
    return math.prod(field.shape) * (8 if arrays.is_text(field.dtype) else field.dtype.itemsize)  # type: ignore[arg-type]


def _new_column(field: Field, count: int) -> np.ndarray:
    shape: Any = (count, *field.shape)
    if arrays.is_text(field.dtype):
        return np.empty(shape, object)
    return np.ndarray(shape, field.dtype, allocate(count * _cell_bytes(field)))


def with_resets(
    envs: np.ndarray, columns: list[np.ndarray], before: np.ndarray, reset_envs: np.ndarray, obs: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Step entries with reset entries put in front of those at the ascending indexes `before`."""
    resets = before + np.arange(len(before))
    kinds = np.full(len(envs) + len(before), STEP, np.int8)
    kinds[resets] = RESET
    steps, merged = np.flatnonzero(kinds == STEP), []
    for index, column in enumerate([envs, *columns]):
        merged.append(np.empty((len(kinds), *column.shape[1:]), column.dtype))
        merged[-1][steps] = column
        if index <= len(obs):
            merged[-1][resets] = obs[index - 1] if index else reset_envs
    return merged[0], kinds, merged[1:]
