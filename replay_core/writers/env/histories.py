"""A builder's histories as JSON, and back: all that it needs of earlier entries to go on with its episodes."""

import numpy as np

from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.jit import Array, Int32, ReadOnly, ReadOnlyBytes, kernel
from replay_core.jit.memory import copy
from replay_core.spec.arrays import dtype_name
from replay_core.storage.pool.blobs import data_of, join
from replay_core.writers.env.builder import ItemBuilder
from replay_core.writers.env.outboxes import NO_ROW, StepOutbox, take_row
from replay_core.writers.env.schema import Schema
from replay_core.writers.env.step_items import BuilderState, record_of, resize_ring
from replay_core.writers.env.targets import ItemTarget, StepTarget
from replay_core.writers.saved import Json, describe_array, make_array

_HISTORY_FIELDS = ("oldest", "last", "episode_start", "is_running", "home")


@kernel
def _copy_records(state: BuilderState, out: Array[Int32]) -> None:
    """Join the records that each env holds, oldest first."""
    for env in range(len(state.histories)):
        for position in range(state.histories[env].oldest, state.histories[env].last + 1):
            copy(out.cast(np.uint8), record_of(state, env, position).cast(np.uint8))
            out = out.after(state.width + 1)


@kernel
def _fill_rings(state: BuilderState, records: ReadOnly[Int32]) -> bool:
    """The inverse of `_copy_records`, for histories that have no rings yet. Returns False if memory ran out."""
    for env in range(len(state.histories)):
        history = state.histories[env]
        if not resize_ring(state, history):
            return False
        for position in range(history.oldest, history.last + 1):
            copy(record_of(state, env, position).cast(np.uint8), records.part(0, state.width + 1).cast(np.uint8))
            records = records.after(state.width + 1)
    return True


@kernel
def _fill_last_rows(state: BuilderState, outbox: StepOutbox, rows: ReadOnlyBytes) -> None:
    """Give the envs that have a last position their rows, which come joined."""
    for env in range(len(state.histories)):
        if state.histories[env].last >= 0:
            outbox.last_rows[env] = take_row(outbox)
            copy(data_of(outbox.rows[outbox.last_rows[env]]), rows.part(0, outbox.row_bytes))
            rows = rows.after(outbox.row_bytes)


def _references(builder: ItemBuilder, records: np.ndarray, last_rows: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Views of the int32 references in records and rows."""
    starts = {each.table: each.outbox.refs_start for each in builder.targets if isinstance(each, StepTarget)}
    in_rows = [rows[:, starts[table] :] for table, rows in last_rows.items()]
    return [records[:, :-1], *(each.view(np.int32) for each in in_rows if each.size)]


def _describe_schema(schema: Schema) -> Json:
    """Each field, and where its blobs hold it."""
    described = {}
    for name, spec, _, group, offset, _ in schema.fields:
        place = [group.codec, group.column, group.width, group.size, offset]
        described[name] = {"field": f"{dtype_name(spec.dtype)}{list(spec.shape)}", "place": place}
    return described


def _check_schema(saved: Json, own: Json) -> None:
    """Refuse blobs that were stored otherwise."""
    for name, field in saved.items():
        if own[name]["field"] != field["field"]:
            raise InvalidInputError(
                f"the state does not fit the tables: it has field {name} as {field['field']}, "
                f"and they as {own[name]['field']}"
            )
    if own != saved:
        recoded = [name for name, field in saved.items() if own[name]["place"][0] != field["place"][0]]
        raise InvalidInputError(
            "the state does not fit this writer: it was saved with another compress="
            + (f" for field {recoded[0]}" if recoded else "")
        )


def describe_builder(builder: ItemBuilder) -> Json:
    """The histories as JSON, with blobs numbered from 1. Call it in the worker's turn, with the outboxes empty."""
    state = builder.state
    histories = builder.histories
    records = np.empty((0, 1), np.int32)
    if state.width:
        records = np.empty(((histories["last"] + 1 - histories["oldest"]).sum(), state.width + 1), np.int32)
        _copy_records(state, records.reshape(-1))
    last_rows = {}
    cursors = {}
    for target in builder.targets:
        if isinstance(target, StepTarget):
            pool = target.pool.reshape(-1, target.item_bytes)
            last_rows[target.table] = pool[target.last_rows[target.last_rows != NO_ROW]]
        elif isinstance(target, ItemTarget):
            cursors[target.table] = {"next": target.starts.tolist(), "covered": target.covered.tolist()}
    references = _references(builder, records, last_rows)
    ids = np.unique(np.concatenate([np.zeros(1, np.int32), *(each.reshape(-1) for each in references)]))
    for each in references:
        each[...] = np.searchsorted(ids, each)
    lengths, data = join(builder.worker.store.blobs, ids[1:])
    described = {
        "first_stream": state.first_stream,
        **{name: histories[name].tolist() for name in _HISTORY_FIELDS},
        "cursors": cursors,
        "records": describe_array(records),
        "last_rows": {table: describe_array(rows) for table, rows in last_rows.items()},
        "blob_lengths": describe_array(lengths),
        "blob_data": describe_array(data),
    }
    return {"schema": _describe_schema(builder.schema), "histories": described}


def restore_builder(builder: ItemBuilder, described: Json) -> None:
    """The inverse of `describe_builder`, for a new builder."""
    _check_schema(described["schema"], _describe_schema(builder.schema))
    saved = described["histories"]
    state = builder.state
    store = builder.worker.store
    records = make_array(saved["records"])
    last_rows = {table: make_array(rows) for table, rows in saved["last_rows"].items()}
    new_ids = store.add(make_array(saved["blob_data"]), make_array(saved["blob_lengths"]))
    ids = np.concatenate([np.zeros(1, np.int32), new_ids])
    for each in _references(builder, records, last_rows):
        each[...] = ids[each]
        store.retain(each.flatten())
    store.release(new_ids)
    state.first_stream = saved["first_stream"]
    for name in _HISTORY_FIELDS:
        builder.histories[name] = saved[name]
    if state.width and not _fill_rings(state, records.reshape(-1)):
        raise OutOfMemoryError("the writer has no memory for the steps of its state")
    for target in builder.targets:
        if isinstance(target, StepTarget):
            _fill_last_rows(state, target.outbox, last_rows[target.table].reshape(-1))
        elif isinstance(target, ItemTarget):
            target.starts[:] = saved["cursors"][target.table]["next"]
            target.covered[:] = saved["cursors"][target.table]["covered"]
