"""The caller's half of an env writer: a log of entries, copied into blocks that the sender's thread takes over."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.client.state import ClientState, check_name
from replay_core.errors import ClosedError, InvalidInputError, SignatureError
from replay_core.protocol.calls import Admission
from replay_core.spec import arrays
from replay_core.spec.kinds import Episodes, ItemKind, Sequences, Transitions
from replay_core.spec.signature import Field, Signature
from replay_core.storage.buffers import allocate
from replay_core.storage.layout import Layout
from replay_core.storage.step_blobs import END, RESET, STEP
from replay_core.sync import complete
from replay_core.writers.env.builder import Builder
from replay_core.writers.env.parts import FLAG, FLOAT, Part
from replay_core.writers.env.schema import Schema
from replay_core.writers.jobs import Job
from replay_core.writers.sender import Sender

# The env of each entry; their kinds, or one for all; and their columns, which for resets are just the observation's.
Entries = tuple[np.ndarray, Any, Sequence[np.ndarray]]
_BLOCK_BYTES = 2**22
_BLOCK_ENTRIES = 2**13
_TEXT_BLOCK_ENTRIES = 64  # text is weighed only when its block is handed over
_RESULT = (Field((), FLOAT), Field((), FLAG), Field((), FLAG))  # reward, terminated, truncated


class StepLog:
    """It does not refer to its writer, which can therefore be collected."""

    def __init__(
        self,
        client: ClientState,
        items: Mapping[str, ItemKind],
        num_envs: int,
        *,
        priority: Callable[[Any], Any] | None,
        compress: bool | Sequence[str] | None,
        max_buffer_bytes: int,
        timeout: float | None,
        admission: Admission = Admission.ASK,
    ) -> None:
        kinds = items.values() if isinstance(items, Mapping) else ()
        if not kinds or not all(isinstance(kind, (Transitions, Sequences, Episodes)) for kind in kinds):
            raise InvalidInputError(f"items must be a dict such as {{'replay': rc.Transitions()}}, got {items!r}")
        if priority is not None and not callable(priority):
            raise InvalidInputError(f"priority must be a function of a batch of items, got {priority!r}")
        if not isinstance(compress, (bool, str, Sequence, type(None))):
            raise InvalidInputError(f"compress must be True, False or a list of paths, got {compress!r}")
        self._items = {check_name(table): kind for table, kind in items.items()}
        self._client = client
        self._timeout = timeout
        self._num_envs = num_envs
        self._priority = priority
        self._compress = True if compress is None else [compress] if isinstance(compress, str) else compress
        self._signatures()  # refuses an unknown table
        self._fields: list[Field] = []
        self._block: list[np.ndarray] = []  # envs, kinds, and a column for each field
        self._count = 0  # entries in the block
        self._entry_bytes = 0
        # Of those handed over.
        self._steps = 0
        self._entries = 0
        self._entries_built = 0
        self.block_entries = 1
        self._finished = False  # `close` has ended the episodes, even if its flush then timed out
        self.sender = Sender(
            client, self._collect, max_buffer_bytes=max_buffer_bytes, timeout=timeout, admission=admission,
            finish=self._finish, tally=self._tally,
        )  # fmt: skip
        self.sender.start()

    def _signatures(self) -> dict[str, Signature]:
        """Of the tables that have one."""
        deadline = self._client.begin("the writer's look at its tables", self._timeout)
        rules = {table: self._client.rules(table, deadline) for table in self._items}
        return {table: each.signature for table, each in rules.items() if each.signature and not each.info.flexible}

    def plan(self, parts: Sequence[Part]) -> list[Part]:
        """Fix the log's fields, and return the parts with the dtypes that the tables already have.

        It may be called again until the first entry is appended.
        """
        signatures = self._signatures()
        dtypes: dict[str, np.dtype] = {}
        for signature in signatures.values():
            dtypes = {**{name: field.dtype for name, field in zip(signature.names, signature.fields)}, **dtypes}
        parts = [part.with_dtypes(dtypes) for part in parts]
        schema = Schema({part.name: part.signature for part in parts}, list(self._items.values()), self._compress)
        for index, table in enumerate(self._items):
            if table in signatures:
                layout = schema.layouts[index] = _nested_as(schema.layouts[index], signatures[table])
                if conflict := signatures[table].conflict(layout.signature):
                    raise SignatureError(f"table {table!r} cannot take the writer's items: {conflict}")
        self.sender.lock.run(complete, self._set_fields, schema)
        return parts

    def _set_fields(self, schema: Schema) -> None:
        self._block = []
        self._builder = Builder(self.sender.worker, self._items, schema, self._num_envs, self._priority)
        self._fields = [Field((), np.int32), Field((), np.int8), *(source.spec for source in schema.sources), *_RESULT]
        self._entry_bytes = sum(_cell_bytes(field) for field in self._fields)
        most = _TEXT_BLOCK_ENTRIES if any(arrays.is_text(field.dtype) for field in self._fields) else _BLOCK_ENTRIES
        block_bytes = min(_BLOCK_BYTES, self.sender.max_buffer_bytes // 4)
        self.block_entries = max(min(block_bytes // self._entry_bytes, most), 1)

    def append(self, runs: Sequence[Entries], commit: Callable[..., None], *arguments: Any) -> None:
        """Copy entries into the log and call `commit(*arguments)`: both, or neither. `commit` may run twice.

        Blocks while the buffer is full.
        """
        self.sender.stage(self._append, runs, commit, arguments)

    def _append(self, runs: Sequence[Entries], commit: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if self._finished:
            raise ClosedError("the writer is being closed")
        added = 0
        for envs, _, _ in runs:
            added += len(envs)
        if added and (not self._block or self._count + added > len(self._block[0])):
            self._collect(keep_block=False)
            self._block = [_new_column(field, max(self.block_entries, added)) for field in self._fields]
        block = self._block
        count = self._count
        for envs, kinds, columns in runs if added else ():
            rows = slice(count, count + len(envs))
            block[0][rows] = envs
            block[1][rows] = kinds
            for index, column in enumerate(columns, 2):
                block[index][rows] = column
            count = rows.stop
        complete(self._commit, count, commit, arguments)

    def _commit(self, count: int, commit: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._count = count
        commit(*arguments)

    def _staged_steps(self) -> int:
        return self._count - int(np.count_nonzero(self._block[1][: self._count])) if self._count else 0  # STEP is 0

    def _tally(self) -> str:
        """Each step is one transition. Other kinds are not cut yet: an entry completes one item, or two windows."""
        total = 0
        exact = True
        for table, kind in self._items.items():
            if isinstance(kind, Transitions):
                total += self._steps + self._staged_steps() - self.sender.worker.confirmed(table)
            else:
                entries = self._entries + self._count - self._entries_built
                if not self._finished:
                    entries += self._num_envs  # the ends that a close adds
                total += 2 * entries if getattr(kind, "across_episodes", False) else entries
                exact = False
        return str(total) if exact else f"up to {total}"

    def _collect(self, keep_block: bool = True) -> None:
        count = self._count
        if not count:
            return
        if keep_block and 2 * count < len(self._block[0]):  # or a few steps would hold a whole block
            columns = [column[:count].copy() for column in self._block]
            next_block = self._block
        else:
            columns = [column[:count] for column in self._block]
            next_block = []
        nbytes = count * self._entry_bytes
        for column in columns:
            if column.dtype.hasobject:
                nbytes += sum(map(len, filter(None, column.flat)))
        job = functools.partial(self._build, columns)
        complete(self._hand_over, job, nbytes, next_block, self._steps + self._staged_steps(), self._entries + count)

    def _hand_over(self, job: Job, nbytes: int, next_block: list[np.ndarray], steps: int, entries: int) -> None:
        self.sender.submit(job, nbytes)
        self._count = 0
        self._block = next_block
        self._steps = steps
        self._entries = entries

    def _build(self, columns: list[np.ndarray]) -> None:
        size = max(self.block_entries, 2 * self._num_envs)  # one call of `steps` can make a block of any size
        for start in range(0, len(columns[0]), size):
            envs, kinds, *values = (column[start : start + size] for column in columns)
            self._builder.take(envs, kinds, values)
            self._entries_built += len(kinds)
        if columns[1][-1] == END:
            self._builder.forget_frames()

    def _finish(self) -> None:
        if not self._finished:
            has_entries = self._entries or self._count
            ends: list[Entries] = [(np.arange(self._num_envs), END, ())] if has_entries else []
            self._append(ends, setattr, (self, "_finished", True))


def _nested_as(layout: Layout, table: Signature) -> Layout:
    """The layout with the table's own containers, such as a namedtuple, where the fields are the same."""
    if set(table.paths) != set(layout.signature.paths):
        return layout
    order = [layout.signature.paths.index(path) for path in table.paths]
    signature = Signature(table.node, [layout.signature.fields[index] for index in order])
    return Layout(signature, [layout.places[index] for index in order], layout.tracks, layout.inline)


def _cell_bytes(field: Field) -> int:
    shape: Any = field.shape
    return math.prod(shape) * (8 if arrays.is_text(field.dtype) else field.dtype.itemsize)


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
