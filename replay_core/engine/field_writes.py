"""What `update` of data shares between items and steps: a field's plan, and checking its values.

A field whose length varies keeps its lengths, and gets new blobs in place of its old.
"""

import functools
from typing import Any

import numpy as np

from replay_core.engine.index.slots import charge_refs, discharge_refs
from replay_core.engine.index.state import TableState
from replay_core.errors import SignatureError
from replay_core.jit import Array, Int32, Objects, ReadOnly, ReadOnlyBytes, Record, Ref, helper, inlined
from replay_core.jit.memory import bytes_at, copy
from replay_core.jit.objects import rows_if_like
from replay_core.limits import MIN_KEY
from replay_core.protocol.calls import FieldValues
from replay_core.spec import arrays, tree
from replay_core.spec.ragged import Ragged, offsets_of
from replay_core.spec.signature import Field, shape_fits
from replay_core.storage.batches import columns
from replay_core.storage.pool.blobs import NO_BLOB, allocate, data_of, release

NO_MEMORY_FOR_FIELDS = "no memory to write fields; some of the values are in"


class FieldWrite(Record):
    """Where one field's values go."""

    target: int  # the offset in a head or a row; for an item's varying field, its track
    size: int  # at one place
    model: int  # for a bound update: the address of the values' `model_of`
    # For steps.
    offsets: ReadOnly[int]  # from the drawn step, of the places in a batch's row
    starts_late: bool  # the one place is the first that is no padding, as for `first_only`
    # For a field whose length varies.
    starts: ReadOnly[int]  # of each place's values
    blob_bytes: int  # 0 if each blob has a length of its own
    kept_bytes: int  # at a blob's start; they tell its shape


@functools.cache
def model_of(shape: Any, dtype: np.dtype) -> np.ndarray:
    """An array of no rows, with which a kernel compares a caller's. It lives for ever, so its address may be kept."""
    return np.empty((0, *shape), dtype)


@helper
def can_write_as_given(
    table: TableState, writes: ReadOnly[Ref[FieldWrite]], keys: ReadOnly[int], values: Objects
) -> bool:
    """Whether all keys are valid, all values are like their models, and no blob would have to be copied."""
    faults = int(table.store.is_pinned)
    for key in keys:
        faults += int(key < MIN_KEY)
    for index in range(len(values)):
        faults += int(rows_if_like(values[index], writes[index].model)[1] != len(keys))
    return faults == 0


@inlined
def given_bytes(write: FieldWrite, values: int) -> ReadOnlyBytes:
    """The bytes of the array at this address, which is like the model."""
    address, rows = rows_if_like(values, write.model)
    return bytes_at(address, rows * max(len(write.offsets), 1) * write.size)


@helper
def replace_blobs(table: TableState, write: FieldWrite, refs: Array[Int32], values: ReadOnlyBytes) -> bool:
    """Point `refs` at new blobs that hold the `values`. Returns False if memory ran out."""
    store = table.store
    for index in range(len(refs)):
        old = data_of(store.blobs[refs[index]])
        length = write.blob_bytes if write.blob_bytes else len(old)
        if length <= write.kept_bytes:
            continue
        blob_id = allocate(store, length)
        if blob_id == NO_BLOB:
            return False
        new = data_of(store.blobs[blob_id])
        copy(new, old.part(0, write.kept_bytes))
        copy(new.after(write.kept_bytes), values.part(0, length - write.kept_bytes))
        values = values.after(length - write.kept_bytes)
        discharge_refs(table, refs.part(index, 1))
        refs[index] = blob_id
        charge_refs(table, refs.part(index, 1))
        release(store, blob_id)
    return True


def as_stored(field: FieldValues, count: int, shape: Any, dtype: np.dtype) -> np.ndarray:
    """The bytes of `count` new values for a field of a fixed shape."""
    values = field.values
    if isinstance(values, Ragged) and columns.shapes_in(values) <= {shape}:  # a flexible table's may have one length
        values = values.padded() if count else np.empty((0, *shape), dtype)
    if isinstance(values, Ragged) or values.shape != (count, *shape):
        raise SignatureError(f"{tree.describe(field.name)} has shape {values.shape}, expected {(count, *shape)}")
    return arrays.as_bytes(arrays.cast(values, dtype, field.name))


def values_for_items(field: FieldValues, spec: Field, keys: np.ndarray, stored: Any) -> tuple[np.ndarray, np.ndarray]:
    """The checked values' bytes, and where each item's start. `stored` is the column that the items have now."""
    stored = columns.packed(stored, spec.shape, spec.dtype)
    values = _checked_values(_as_column(field.values, spec, field.name, len(keys)), stored, field.name, keys)
    starts = np.arange(len(keys))
    while isinstance(stored, Ragged):
        starts = offsets_of(stored.lengths.sum(tuple(range(1, stored.offsets.ndim))))[starts]
        stored = stored.values
    return arrays.as_bytes(values), starts * values[:1].nbytes


def values_for_steps(
    field: FieldValues, shown: Field, keys: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The checked values' bytes, and where each place's start. The field is `shown` so by a view.

    `lengths` are those stored at each place, and negative where nothing is written.
    """
    given = _as_column(field.values, shown, field.name, len(keys))
    own = given.lengths if isinstance(given, Ragged) else given.shape[lengths.ndim]
    lengths = np.where(lengths < 0, own, lengths)
    entry: Any = shown.shape[lengths.ndim :]
    stored = Ragged(np.broadcast_to(0, (int(lengths.sum()), *entry)), offsets_of(lengths))
    values = _checked_values(given, stored, field.name, keys)
    return arrays.as_bytes(values), offsets_of(lengths.reshape(-1)) * values[:1].nbytes


def _as_column(given: Any, field: Field, name: str, count: int) -> np.ndarray | Ragged:
    """The given values in the field's dtype: padded, or with a level of `Ragged` for each axis that varies."""
    fits = shape_fits(given.shape[1:], field.shape)
    if not fits and isinstance(given, Ragged) and len(given):  # an axis that could vary may have the fixed length
        fits = all(shape_fits(row.shape, field.shape) for row in given)
    if not fits or len(given) != count:
        raise SignatureError(f"{tree.describe(name)} has shape {given.shape}, expected {(count, *field.shape)}")
    given = columns.cast_column(given, field.dtype, name)
    return columns.packed(given, field.shape, field.dtype) if isinstance(given, Ragged) else given


def _checked_values(given: Any, stored: Ragged, name: str, keys: np.ndarray) -> np.ndarray:
    """The innermost values of what was given, which must have the stored lengths."""
    values = _at_lengths(given, stored)
    if values is None:
        row = next(row for row in range(len(keys)) if _at_lengths(given[row : row + 1], stored[row : row + 1]) is None)
        raise SignatureError(
            f"{tree.describe(name)} keeps the lengths that it has: for key {keys[row]} those are "
            f"{_lengths_in(stored[row])}, got {_lengths_in(given[row])}. Give each row at its own length, in a list "
            "or an rc.Ragged, or pad with zeros"
        )
    return values


def _at_lengths(given: Any, stored: Any) -> np.ndarray | None:
    """The innermost values, without an array's padding. None if lengths differ, or if padding is not zeros."""
    while isinstance(stored, Ragged):
        lengths = stored.lengths
        if isinstance(given, Ragged):
            if not np.array_equal(given.lengths, lengths):
                return None
            given = given.values
        else:
            width = given.shape[lengths.ndim]
            is_value = np.arange(width) < lengths[..., None]
            if lengths.max(initial=0) > width or np.count_nonzero(given[~is_value]):
                return None
            given = given[is_value]
        stored = stored.values
    return given


def _lengths_in(row: np.ndarray | Ragged) -> str:
    return f"{row.lengths.tolist()!s:.200}" if isinstance(row, Ragged) else f"shape {row.shape}"
