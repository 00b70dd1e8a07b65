"""A long run of one stream's steps, from the caller's columns straight into an embedded table of `Steps`.

A step at the edge of an episode or of a chunk is built and appended as any other is. Those between are copied column by
column into the table's chunk.
"""

from typing import Any

import numpy as np

from replay_core.engine.engine import Engine
from replay_core.engine.steps.appending import append_steps, extend_stream, free_rows
from replay_core.engine.steps.revealing import set_new_priority
from replay_core.engine.steps.streams import StepsState, find_stream
from replay_core.jit import Array, Bytes, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy
from replay_core.protocol.calls import Admission
from replay_core.storage.pool.blobs import data_of
from replay_core.writers.env.builder import Builder
from replay_core.writers.env.entries import RESET, STEP, EntryBlock, Staged, StagedField, cell_of
from replay_core.writers.env.outboxes import StepOutbox, drop_steps
from replay_core.writers.env.step_items import BuilderState, take_entries
from replay_core.writers.env.targets import StepTarget
from replay_core.writers.worker import Worker

_BYTES_AT_ONCE = 2**22  # under the engine's lock


class RunState(Record):
    """A `DirectRun` as its kernel sees it."""

    builder: BuilderState
    outbox: StepOutbox
    resets: Staged  # for each step, the reset that would come before it
    entries: Staged  # the steps. Those before `first` have been taken.
    starts: ReadOnly[bool]
    edges: Array[bool]  # the steps that start or end an episode


@inlined
def _copy_cells(cells: Bytes, size: int, rows: Bytes, row_bytes: int, count: int) -> None:
    for index in range(count):
        copy(rows.after(index * row_bytes), cells.part(index * size, size))


@helper
def _copy_columns(entries: Staged, fields: ReadOnly[StagedField], count: int, rows: Bytes, row_bytes: int) -> None:
    """The fields of the next `count` entries."""
    for field in fields:
        size = field.cell_bytes
        cells = bytes_at(cell_of(entries, field.column, size, entries.first).address, count * size)
        if size == 1:  # a size that the compiler knows needs no test in each copy
            _copy_cells(cells, 1, rows.after(field.offset), row_bytes, count)
        elif size == 4:
            _copy_cells(cells, 4, rows.after(field.offset), row_bytes, count)
        else:
            _copy_cells(cells, size, rows.after(field.offset), row_bytes, count)


@inlined
def _take_plain_steps(run: RunState, steps: StepsState, stop: int) -> None:
    """Take the next steps that lie inside their episode and fit the stream's chunk."""
    builder = run.builder
    entries = run.entries
    number = find_stream(steps, builder.first_stream)
    rows = free_rows(steps, number)
    most = min(len(rows) // steps.row_bytes, stop - entries.first)
    count = 0
    while count < most and not run.edges[entries.first + count]:
        count += 1
    if count == 0:
        return
    _copy_columns(entries, run.outbox.step_fields, count, rows, steps.row_bytes)
    _copy_columns(entries, run.outbox.obs_fields, count, rows, steps.row_bytes)
    extend_stream(steps, number, count)
    # The writer goes on from the last of them.
    copy(data_of(run.outbox.rows[run.outbox.last_rows[0]]), rows.part((count - 1) * steps.row_bytes, steps.row_bytes))
    builder.histories[0].last += count
    builder.entries_taken += count
    builder.steps_taken += count
    run.outbox.confirmed += count
    entries.first += count


@kernel
def _take_steps(run: RunState, steps: StepsState, stop: int) -> None:
    """Up to entry `stop`, or until something is left in the outbox. The table has slots and keys for all."""
    builder = run.builder
    outbox = run.outbox
    entries = run.entries
    set_new_priority(steps, -1.0)
    while entries.first < stop and outbox.count + outbox.end_count == 0:
        if run.starts[entries.first]:
            take_entries(builder, run.resets, entries.first, entries.first + 1)
        take_entries(builder, entries, entries.first, entries.first + 1)
        entries.first += 1
        stamps = outbox.stamps.part(0, 1)
        if append_steps(steps, stamps, outbox.rows, builder.entry_refs, outbox.priorities):
            drop_steps(builder.store, outbox, 1)
            _take_plain_steps(run, steps, stop)


class DirectRun:
    """A job of a writer with one stream and one table, whose rows have no blobs and get no priorities."""

    def __init__(
        self, engine: Engine, builder: Builder, worker: Worker, starts: np.ndarray, obs: list[Any], columns: list[Any]
    ) -> None:
        """`columns` are those of a step's entry, and `obs` those of a reset's."""
        (target,) = builder.targets
        assert isinstance(target, StepTarget)
        self._engine = engine
        self._table = engine.tables[target.table]
        self._target = target
        self._builder = builder
        self._worker = worker
        envs = np.zeros(len(starts), np.int32)
        self._blocks = [
            EntryBlock([envs, np.full(len(starts), kind, np.int8), *map(np.ascontiguousarray, fields)], len(starts))
            for kind, fields in ((RESET, obs), (STEP, columns))
        ]
        self._starts = np.ascontiguousarray(starts)
        self._state = RunState(
            builder=builder.state,
            outbox=target.outbox,
            resets=self._blocks[0].staged,
            entries=self._blocks[1].staged,
            starts=self._starts,
            edges=starts | columns[-3] | columns[-2],
        )
        self.nbytes = sum(column.nbytes for block in self._blocks for column in block.columns)

    def __call__(self) -> None:
        entries = self._state.entries
        self._builder.send()
        while (before := entries.first) < entries.count and not self._worker.closed:
            with self._engine.lock:
                keys = self._append_some()
            if self._worker.on_keys:
                self._worker.on_keys(self._target.table, np.arange(*keys))
            self._builder.send()
            self._engine.memory.check(self._table)
            self._engine.tidier.keep_pace()
            if entries.first == before:
                self._send_one()

    def _send_one(self) -> None:
        """The usual way, which waits for a limiter, and has the table accept such rows after a `clear`."""
        entry = self._state.entries.first
        for block in self._blocks if self._starts[entry] else self._blocks[1:]:
            self._builder.take(EntryBlock([column[entry : entry + 1] for column in block.columns], 1))
        self._state.entries.first += 1

    def _append_some(self) -> tuple[int, int]:
        """With the engine's lock held. Returns the range of the new keys."""
        table = self._table
        entries = self._state.entries
        route = table.routes.get(self._target.rows.layout.text)
        count = min(entries.count - entries.first, _BYTES_AT_ONCE // self._target.item_bytes)
        if table.admission.may_block_inserts:
            count = min(count, table.admission.room(Admission.BULK, by_bytes=False))
        if route is None or self._engine.closed or not count:
            return 0, 0
        steps: Any = table.contents
        steps.reserve_steps(count, 1, self._engine.intake.keys)
        serial = table.state.next_serial
        counted = table.admission.counts().inserts
        _take_steps(self._state, steps.state, entries.first + count)
        inserted = table.state.next_serial - serial
        table.admission.note_bulk(inserted, counted)
        if table.waiters:
            self._engine.wake(table)
        first_key = steps.slots.key_of(serial)
        return first_key, first_key + inserted
