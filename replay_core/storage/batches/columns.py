"""One field of some items, on its way from blobs to a batch. It is padded, packed or decoded only at the end.

A column is an array, a `Ragged`, a `PaddedColumn`, a `RowList` or a `CodedColumn`.
Each has `nbytes`, and all but the last iterate by row.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, ReplayError
from replay_core.jit import Bytes, ReadOnly, ReadOnlyBytes, kernel
from replay_core.jit.memory import copy, fill_zeros
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.spec.arrays import as_bytes, cast, is_text
from replay_core.spec.ragged import Ragged, offsets_of, pad
from replay_core.spec.signature import Field
from replay_core.spec.tree import describe
from replay_core.storage.codecs import coding
from replay_core.storage.pool.blobs import join_blobs, measure_blobs
from replay_core.storage.pool.buffers import allocate

LENGTH_BYTES = 4
Shape = tuple[int | None, ...]


@kernel
def _pad_rows(values: ReadOnlyBytes, lengths: ReadOnly[int], entry_bytes: int, row_bytes: int, out: Bytes) -> None:
    start = 0
    for index in range(len(lengths)):
        nbytes = lengths[index] * entry_bytes
        row = out.part(index * row_bytes, row_bytes)
        copy(row, values.part(start, nbytes))
        fill_zeros(row.after(nbytes))
        start += nbytes


@kernel
def _pack_rows(rows: ReadOnlyBytes, lengths: ReadOnly[int], entry_bytes: int, row_bytes: int, out: Bytes) -> None:
    start = 0
    for index in range(len(lengths)):
        nbytes = lengths[index] * entry_bytes
        copy(out.after(start), rows.part(index * row_bytes, nbytes))
        start += nbytes


class RowList(list[Any]):
    """An array or a `Ragged` for each row; None for a row that is yet to be read."""

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self if row is not None)


@dataclass(slots=True)
class PaddedColumn:
    """Rows that were read with their padding, since it was little and most readers want it."""

    array: np.ndarray
    lengths: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(operator.getitem, self.array, map(slice, self.lengths.tolist()))

    def packed(self) -> Ragged:
        offsets = offsets_of(self.lengths)
        _, longest, *entry = self.array.shape
        values = new_array((int(offsets[-1]), *entry), self.array.dtype)
        entry_bytes = math.prod(entry) * values.itemsize
        _pack_rows(as_bytes(self.array), self.lengths, entry_bytes, longest * entry_bytes, as_bytes(values))
        return Ragged(values, offsets)


@dataclass
class CodedColumn:
    """Frames that are yet to be decoded, which must not happen under a service's lock."""

    name: str
    codec: int
    frame: Field
    blobs: list[memoryview]  # each distinct one once
    places: np.ndarray  # of each frame among them, with the axes that lead to the frames
    offsets: np.ndarray | None = None  # of the rows, if their lengths vary

    @property
    def nbytes(self) -> int:
        shape: Any = self.frame.shape
        if None in shape:
            return sum(map(math.prod, self._shapes_of_rows())) * self.frame.dtype.itemsize
        return self.places.size * math.prod(shape) * self.frame.dtype.itemsize

    def _shapes_of_rows(self) -> list[list[int]]:
        return [_shape_in(self.blobs[place], self.frame.shape) for place in self.places.tolist()]

    def decode(self) -> np.ndarray | Ragged | RowList:
        if None in self.frame.shape:
            check_batch_bytes(self.nbytes)
            rows = RowList(np.empty(shape, self.frame.dtype) for shape in self._shapes_of_rows())
            start = LENGTH_BYTES * self.frame.shape.count(None)
            coding.decode_each(rows, self.codec, [self.blobs[place][start:] for place in self.places], self.name)
            return rows
        frames = new_array((self.places.size, *self.frame.shape), self.frame.dtype)
        coding.decode_into(frames, self.codec, self.blobs, self.places.reshape(-1), self.name)
        frames = frames.reshape(self.places.shape + frames.shape[1:])
        return frames if self.offsets is None else Ragged(frames, self.offsets)


def check_batch_bytes(nbytes: int) -> None:
    if nbytes > MAX_BATCH_BYTES:
        raise InvalidInputError(f"a batch may take {MAX_BATCH_BYTES} bytes, but this one would take {nbytes} or more")


def new_array(shape: Any, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array for a batch. Text is an array of objects."""
    if dtype.kind in "USO":
        check_batch_bytes(math.prod(shape) * np.dtype(object).itemsize)
        return np.empty(shape, object)
    nbytes = math.prod(shape) * dtype.itemsize
    check_batch_bytes(nbytes)
    return np.ndarray(shape, dtype, allocate(nbytes))


def read_coded(blobs: np.ndarray, ids: np.ndarray, codec: int, frame: Field, name: str) -> CodedColumn:
    """Read frames that a library has coded. Each distinct blob is copied once."""
    distinct, places = np.unique(ids.reshape(-1), return_inverse=True)
    lengths, data = _join_arrays(blobs, distinct)
    ends = np.cumsum(lengths).tolist()
    parts = map(slice, [0, *ends], ends)
    return CodedColumn(name, codec, frame, list(map(data.data.__getitem__, parts)), places.reshape(ids.shape))


def _join_arrays(blobs: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.empty(ids.shape, np.int64)
    nbytes = measure_blobs(blobs, ids.reshape(-1), lengths.reshape(-1))
    check_batch_bytes(nbytes)
    data = allocate(nbytes)
    join_blobs(blobs, ids.reshape(-1), data)
    return lengths, data


def read_arrays(blobs: np.ndarray, ids: np.ndarray, cell: Field, entry_bytes: int) -> Ragged:
    """Read varying arrays from blobs that hold only their bytes."""
    lengths, data = _join_arrays(blobs, ids)
    shape: Any = (len(data) // entry_bytes, *cell.shape[1:])
    return Ragged(np.ndarray(shape, cell.dtype, data), offsets_of(lengths // entry_bytes))


def lengths_of(array: np.ndarray, shape: Shape) -> bytes:
    """The lengths of the axes that vary. The array's blob starts with them, if its size does not tell its shape."""
    return np.array([length for length, wanted in zip(array.shape, shape) if wanted is None], np.int32).tobytes()


def _shape_in(blob: Any, shape: Shape) -> list[int]:
    """The inverse of `lengths_of`. An empty blob is an empty array."""
    starts = itertools.count(0, LENGTH_BYTES)
    return [_read_length(blob, next(starts)) if length is None else length for length in shape]


def _read_length(blob: Any, start: int) -> int:
    return int.from_bytes(blob[start : start + LENGTH_BYTES], "little")


def read_shaped_arrays(blobs: np.ndarray, ids: np.ndarray, field: Field, name: str) -> RowList:
    """Read varying arrays from blobs that start with the int32 lengths of the axes that vary."""
    sizes, data = _join_arrays(blobs, ids)
    header = LENGTH_BYTES * field.shape.count(None)
    ends = np.cumsum(sizes).tolist()
    rows = RowList()
    try:
        for start, end in zip([0, *ends], ends):
            shape = _shape_in(data.data[start:end], field.shape)
            rows.append(data[start + header : end].copy().view(field.dtype).reshape(shape))
    except ValueError as error:
        raise ReplayError(f"{describe(name)} holds a malformed array: {error}") from None
    return rows


def padded(column: Any, field: Field, path: tuple[Any, ...] = ()) -> np.ndarray:
    """One array, with zeros or empty text up to the largest length on each axis.

    A graph's `edge_links` are padded with -1, since zeros would be an edge.
    """
    if isinstance(column, np.ndarray):
        return column
    if path[-1:] == ("edge_links",) and field.dtype.kind == "i":
        return ~padded(_inverted(column), field)
    if isinstance(column, PaddedColumn):
        return column.array
    blank = field.dtype.type().item() if is_text(field.dtype) else 0
    if isinstance(column, Ragged):
        holds_numbers = isinstance(column.values, np.ndarray) and not column.dtype.hasobject
        return _padded_numbers(column) if holds_numbers else pad(column, None, blank, new_array)
    rows = [padded(row, field) for row in column]
    shapes = {row.shape for row in rows} or {tuple(length or 0 for length in field.shape)}
    out = new_array((len(rows), *(max(axis) for axis in zip(*shapes))), field.dtype)
    if len(shapes) > 1:
        out[...] = blank
    for index, row in enumerate(rows):
        window: Any = (index, *map(slice, row.shape))
        out[window] = row
    return out


def _inverted(column: Any) -> Any:
    """The column with each bit of its integers flipped."""
    if isinstance(column, Ragged):
        return Ragged(_inverted(column.values), column.offsets)
    return ~column if isinstance(column, np.ndarray) else RowList(map(_inverted, column))


def _padded_numbers(column: Ragged) -> np.ndarray:
    """Pad rows of numbers, which lie side by side from the values' start, as in every column."""
    lengths = column.lengths
    longest = int(lengths.max(initial=0))
    entry = column.values.shape[1:]
    out = new_array((*lengths.shape, longest, *entry), column.dtype)
    entry_bytes = math.prod(entry) * out.itemsize
    _pad_rows(as_bytes(column.values), lengths.reshape(-1), entry_bytes, longest * entry_bytes, as_bytes(out))
    return out


def packed(column: Any, shape: Shape, dtype: np.dtype) -> np.ndarray | Ragged:
    """The column without padding. It has a level of `Ragged` for each None in `shape`, which is one row's."""
    if isinstance(column, (np.ndarray, Ragged)) and column.shape[1:] == shape:
        return column
    if isinstance(column, PaddedColumn) and column.array.shape[2:] == shape[1:]:
        return column.packed()
    rows = list(column)
    if None not in shape:
        return _filled(np.stack, rows, (len(rows), *shape), dtype)
    axis = shape.index(None)
    batch_shape: Any = (len(rows), *shape[:axis])
    entry = shape[axis + 1 :]
    for _ in range(axis):
        rows = list(itertools.chain.from_iterable(rows))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if None in entry:
        values = packed(list(itertools.chain.from_iterable(rows)), entry, dtype)
    else:
        values = _filled(np.concatenate, rows, (int(lengths.sum()), *entry), dtype)
    return Ragged(values, offsets_of(lengths.reshape(batch_shape)))


def cast_column(column: Any, dtype: np.dtype, name: str) -> Any:
    """`arrays.cast`, of an array or of a `Ragged`."""
    if isinstance(column, Ragged):
        return Ragged(cast_column(column.values, dtype, name), column.offsets)
    return cast(column, dtype, name)


def take_rows(column: Any, chosen: slice | np.ndarray) -> Any:
    """`column[chosen]`, of an array or of a `Ragged`, which may have to copy for it."""
    if not isinstance(column, Ragged) or (isinstance(chosen, slice) and chosen.step in (None, 1)):
        return column[chosen]
    rows = list(column)
    return packed([rows[row] for row in np.arange(len(rows))[chosen].tolist()], column.shape[1:], column.dtype)


def _filled(combine: Any, rows: Sequence[np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    out = new_array(shape, dtype)
    if out.size:
        combine(rows, out=out)
    return out


def rows_of(column: Any) -> list[Any]:
    """The rows of a column, as users see single items.

    A row of one number or one text is an array too. So is one whose steps may differ in length, but do not.
    """
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return [column[index, ...] for index in range(len(column))]
    return [row.padded() if type(row) is Ragged and _is_even(row) else row for row in column]


def _is_even(row: Ragged) -> bool:
    lengths = row.lengths.reshape(-1)
    return not np.count_nonzero(lengths != lengths[:1]) and (type(row.values) is not Ragged or _is_even(row.values))


def shapes_in(column: Any) -> set[tuple[int, ...]]:
    """The shapes of a column's rows. One that is ragged itself counts with the shapes of its parts."""
    if isinstance(column, np.ndarray):
        return {column.shape[1:]}
    shapes = set()
    for row in column:
        if isinstance(row, Ragged):
            shapes |= {(len(row), *shape) for shape in shapes_in(row)}
        else:
            shapes.add(row.shape)
    return shapes
