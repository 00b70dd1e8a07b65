"""A long run of one stream's steps, from the caller's columns straight into an embedded table of `Steps`.

A step at the edge of an episode or of a chunk is built and appended as any other is. Those between are copied column by
column into the table's chunk.
"""

from typing import Any

import numpy as np

from replay_core.engine.steps.appending import append_steps, extend_stream, free_rows, set_new_priority
from replay_core.engine.steps.streams import StepsState, find_stream
from replay_core.engine.tables import Tables
from replay_core.jit import Bytes, ReadOnly, helper, inlined, kernel
from replay_core.jit.memory import bytes_at, copy
from replay_core.protocol.calls import NO_KEYS, Admission
from replay_core.storage.pool.blobs import data_of
from replay_core.writers.env.builder import ItemBuilder
from replay_core.writers.env.entries import EntryBlock, StagedEntries, StagedField, cell_of
from replay_core.writers.env.outboxes import drop_steps
from replay_core.writers.env.step_items import BuilderState, take_entries

_BYTES_AT_ONCE = 2**22  # under the engine's lock


@inlined
def _copy_cells(cells: Bytes, size: int, rows: Bytes, row_bytes: int, count: int) -> None:
    for index in range(count):
        copy(rows.after(index * row_bytes), cells.part(index * size, size))


@helper
def _copy_columns(
    entries: StagedEntries, fields: ReadOnly[StagedField], count: int, rows: Bytes, row_bytes: int
) -> None:
    """Copy the fields of the next `count` entries into rows."""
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
def _take_inner_steps(builder: BuilderState, entries: StagedEntries, edges: ReadOnly[bool], steps: StepsState) -> None:
    """Take the next steps that lie inside their episode and fit the stream's chunk."""
    outbox = builder.step_outboxes[0]
    number = find_stream(steps, builder.first_stream)
    rows = free_rows(steps, number)
    most = min(len(rows) // steps.row_bytes, len(edges) - entries.first)
    count = 0
    while count < most and not edges[entries.first + count]:
        count += 1
    if count == 0:
        return
    _copy_columns(entries, outbox.step_fields, count, rows, steps.row_bytes)
    _copy_columns(entries, outbox.obs_fields, count, rows, steps.row_bytes)
    extend_stream(steps, number, count)
    # The writer goes on from the last of them.
    copy(data_of(outbox.rows[outbox.last_rows[0]]), rows.part((count - 1) * steps.row_bytes, steps.row_bytes))
    builder.histories[0].last += count
    builder.entries_taken += count
    builder.steps_taken += count
    outbox.confirmed += count
    entries.first += count


@kernel
def _take_steps(
    builder: BuilderState,
    resets: StagedEntries,
    entries: StagedEntries,
    starts: ReadOnly[bool],
    edges: ReadOnly[bool],
    steps: StepsState,
) -> None:
    """Append steps up to the end of `edges`, or until one is left in the outbox. The table has slots and keys."""
    outbox = builder.step_outboxes[0]
    set_new_priority(steps, -1.0)
    while entries.first < len(edges) and outbox.count + outbox.end_count == 0:
        if starts[entries.first]:
            take_entries(builder, resets, entries.first, entries.first + 1)
        take_entries(builder, entries, entries.first, entries.first + 1)
        entries.first += 1
        if append_steps(steps, outbox.stamps.part(0, 1), outbox.rows, builder.entry_refs, outbox.priorities):
            drop_steps(builder.store, outbox, 1)
            _take_inner_steps(builder, entries, edges, steps)


def append_run(
    tables: Tables, builder: ItemBuilder, resets: EntryBlock, entries: EntryBlock, starts: np.ndarray
) -> None:
    """A job: append a run for a writer with one stream and one table, whose rows have no blobs or priorities.

    `entries` are the steps. `resets` has for each the reset that comes before it if it `starts` an episode.
    """
    worker = builder.worker
    (target,) = builder.targets
    table = tables[target.table]
    staged = entries.staged
    edges = starts | entries.columns[-3] | entries.columns[-2]  # the steps that start or end an episode

    def append_some() -> np.ndarray:
        """Append what the table admits now, with its lock held. Returns the new keys."""
        count = min(staged.count - staged.first, _BYTES_AT_ONCE // target.item_bytes)
        if table.admission.may_block_inserts:
            count = min(count, table.admission.room(Admission.BULK, by_bytes=False))
        if target.layouts[0].text not in table.routes or tables.closed or not count:
            return NO_KEYS
        steps: Any = table.contents
        steps.reserve_steps(count, 1)
        serial = table.state.next_serial
        counted = table.admission.counts().inserts
        _take_steps(builder.state, resets.staged, staged, starts, edges[: staged.first + count], steps.state)
        inserted = table.state.next_serial - serial
        table.admission.note_bulk(inserted, counted)
        tables.wake(table)
        return steps.slots.key_of(serial) + np.arange(inserted)

    builder.send()
    while (entry := staged.first) < staged.count and not worker.closed:
        with tables.lock:
            keys = append_some()
        if worker.on_keys:
            worker.on_keys(keys)
        builder.send()
        tables.after_write(table)
        if staged.first == entry:  # the usual way waits for a limiter, and has the table accept such rows
            for block in (resets, entries) if starts[entry] else (entries,):
                builder.take(EntryBlock([column[entry : entry + 1] for column in block.columns], 1))
            staged.first += 1
