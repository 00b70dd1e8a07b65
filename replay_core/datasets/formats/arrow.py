"""Arrow's arrays as columns, and Arrow's own files.

Structs are groups, and lists of one length are axes. Where lists differ in length, each row is an array of its own.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import math
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from replay_core.datasets.columns import leaves_of, map_named, nest_by_slashes, unreadable
from replay_core.datasets.faults import decoding, require
from replay_core.datasets.formats import inert_pickle
from replay_core.datasets.source import DataPart, DataSource, of_one_part
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import as_bytes

BATCH_VALUES = 2**18  # decoding a list takes several times the memory of its values
_MEASURED_ROWS = 2**10  # at a time, since the first row may be far shorter than the others
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
Batches = Callable[[int], Iterator[Any]]  # starts to read record batches of about so many rows


def pyarrow() -> Any:
    return require("pyarrow", "reading Parquet or Arrow")


def is_list(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def leaf_fields(fields: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The path and field of each column that can hold values."""
    types = pyarrow().types
    for field in fields:
        is_pandas_index = re.fullmatch(r"__index_level_\d+__", field.name)
        if types.is_struct(field.type):
            yield from leaf_fields(field.type, (*prefix, field.name))
        elif not is_pandas_index and not types.is_null(field.type):
            yield (*prefix, field.name), field


class ArrowCursor:
    """The rows of the column at `path` in record batches, in order."""

    def __init__(self, batches: Iterator[Any], path: tuple[str, ...]) -> None:
        self.position = 0
        self._batches = batches
        self._path = path
        self._rest: Any = ()

    def take(self, rows: int) -> Iterator[Any]:
        """Arrow arrays that hold the next rows."""
        while rows:
            while not len(self._rest):
                if (batch := next(self._batches, None)) is None:
                    raise EOFError("the column ends early")
                self._rest = batch.column(self._path[0])
                for key in self._path[1:]:
                    self._rest = self._rest.flatten()[self._rest.type.get_field_index(key)]
            piece = self._rest[:rows]
            self._rest = self._rest[rows:]
            rows -= len(piece)
            self.position += len(piece)
            yield piece


@dataclasses.dataclass(eq=False)
class ArrowColumn:
    """A column of a Parquet or Arrow file, which is quick when read in order. Its rows have the shape of the first.

    Making one reads that row.

    Attributes:
        most_values: To decode at a time.
        value_count: In all rows, if the file tells.
        spool: A temporary file that numbers are first copied to, so that only one column is decoded at a time.
        ragged: The lengths of its lists, if they differ from row to row.
    """

    batches: Batches
    rows: int
    path: tuple[str, ...]
    field: Any
    most_values: int = BATCH_VALUES
    value_count: int | None = None
    spool: IO[bytes] | None = None
    ragged: "ListLengths | None" = None

    def __post_init__(self) -> None:
        self.name = "/".join(self.path)
        self._cursor: ArrowCursor | None = None
        self._spooled_at: int | None = None
        self._first: Any = self._read_first() if self.rows else np.empty(0)
        self.shape = (self.rows, *self._first.shape[1:])
        self.dtype = self._first.dtype
        self.cell_shape = self.ragged and self.ragged.cell_shape

    def _read_first(self) -> np.ndarray:
        """The first row. If it is a group of lists that differ in length, the column becomes ragged."""
        try:
            return self._read(ArrowCursor(self.batches(1), self.path), 1)
        except InvalidInputError:
            lengths = ListLengths()
            lengths.add(ArrowCursor(self.batches(1), self.path).take(1), f"column {self.name}")
            if self.ragged or not lengths.uneven:
                raise
        self.ragged = lengths
        return self._read_first()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.rows)
        if start == stop or stop == 1:
            return self._first[: stop - start].copy()
        if self.spool is not None and self.dtype != object:
            return self._read_spooled(self.spool, start, stop)
        if self._cursor is None or self._cursor.position > start:
            self._cursor = self.cursor()
        with decoding(f"column {self.name}"):
            for _ in self._cursor.take(start - self._cursor.position):
                pass
        return self._read(self._cursor, stop - start, self.shape[1:])

    def batch_size(self) -> int:
        values = max(math.prod(self.ragged.longest if self.ragged else self.shape[1:]), 1)
        if self.dtype != object or self.ragged:
            return min(max(self.most_values // values, 1), 2**16)
        text_length = len(self._first.flat[0]) if self._first.size else 1
        return min(max(self.most_values // max(values, text_length), 1), 2**10)

    def cursor(self, most_rows: int = 2**16) -> ArrowCursor:
        return ArrowCursor(self.batches(min(self.batch_size(), most_rows)), self.path)

    def _read_spooled(self, spool: IO[bytes], start: int, stop: int) -> np.ndarray:
        if self._spooled_at is None:
            at = spool.seek(0, os.SEEK_END)
            cursor = self.cursor()
            while rest := self.rows - cursor.position:
                spool.write(as_bytes(self._read(cursor, min(rest, self.batch_size()), self.shape[1:])).data)
            self._spooled_at = at
        spool.seek(self._spooled_at + start * self._first.nbytes)
        data = bytearray(spool.read((stop - start) * self._first.nbytes))
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, data)

    def _read(self, cursor: ArrowCursor, rows: int, row_shape: tuple[int, ...] | None = None) -> np.ndarray:
        arrays = []
        with decoding(f"column {self.name}"):
            for piece in cursor.take(rows):
                where = f"column {self.name}, in rows {cursor.position - len(piece)} to {cursor.position - 1},"
                if self.ragged:
                    array = self.ragged.cells_of(piece, where)
                else:
                    array = _to_numpy(piece, _tensor_shape(self.field, where), where)
                if row_shape not in (None, array.shape[1:]):
                    raise InvalidInputError(
                        f"{where} is uneven: its rows have shape {array.shape[1:]}, after {row_shape}"
                    )
                arrays.append(array)
            return np.concatenate(arrays)


def column_of(batches: Batches, rows: int, *others: Any, **named: Any) -> Any:
    """An `ArrowColumn`, or a column that says why not even its first row can be read."""
    try:
        return ArrowColumn(batches, rows, *others, **named)
    except InvalidInputError as error:
        return unreadable((rows,), str(error))


def _tensor_shape(field: Any, where: str) -> tuple[int, ...] | None:
    """The shape of a column's flattened tensors, or None. Ray's types have it only if Ray has been imported."""
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").decode() in _RAY_TENSORS:
        described = metadata[b"ARROW:extension:metadata"]
        return tuple(inert_pickle.parse(described) if described.startswith(b"\x80") else json.loads(described))
    permutation = list(getattr(field.type, "permutation", None) or [])
    if permutation != sorted(permutation):
        raise InvalidInputError(f"{where} holds tensors with permuted axes, which are not supported")
    if getattr(field.type, "extension_name", None) in ("arrow.fixed_shape_tensor", *_RAY_TENSORS):
        return tuple(field.type.shape)
    return None


def _levels_of(array: Any, where: str) -> Iterator[tuple[np.ndarray, Any]]:
    """For each level of lists, from the outermost: their lengths, and their entries joined."""
    array = _plain(array, where)
    while is_list(array.type):
        lengths = require("pyarrow.compute", "Parquet").list_value_length(array).to_numpy()
        array = _plain(array.flatten(), where)
        yield lengths, array


def _to_numpy(piece: Any, tensor_shape: tuple[int, ...] | None, where: str) -> np.ndarray:
    shape = [len(piece)]
    array = _plain(piece, where)
    for lengths, entries in _levels_of(piece, where):
        longest = int(lengths.max(initial=0))
        if (lengths != longest).any():
            raise InvalidInputError(f"{where} is uneven: it has lists of {lengths.min()} and of {longest} values")
        shape.append(longest)
        array = entries
    values = array.to_numpy(zero_copy_only=False)
    if values.dtype.kind in "mM" or (values.dtype == object and not _is_text(array.type)):
        raise InvalidInputError(f"{where} has type {array.type}, not numbers or text; fields= can leave it out")
    if tensor_shape is not None:
        shape[1:] = tensor_shape
    return values.reshape(shape)


def _plain(array: Any, where: str) -> Any:
    if isinstance(array, pyarrow().ExtensionArray):
        array = array.storage
    if isinstance(array, pyarrow().DictionaryArray):
        array = array.dictionary_decode()
    if array.null_count:
        raise InvalidInputError(f"{where} has missing values")
    return array


def _is_text(kind: Any) -> bool:
    outer = str(kind).partition("<")[0]
    return "string" in outer or "binary" in outer


def open_native(path: Path, stack: contextlib.ExitStack) -> Any:
    """Open a file by its name's bytes, since Arrow takes text as UTF-8 whatever the locale."""
    return stack.enter_context(pyarrow().OSFile(os.fsencode(path)))


def open_file(path: Path) -> DataSource:
    """An Arrow file or stream, such as Feather and Hugging Face's `save_to_disk` write."""
    ipc = require("pyarrow.ipc", f"reading {path}")
    with decoding("the Arrow file"), path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # it closes with the last array that views it
    is_stream = mapping[:6] != b"ARROW1"

    def open_reader(fields: list[int] | None) -> Any:
        options = ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (ipc.open_stream if is_stream else ipc.open_file)(pyarrow().py_buffer(mapping), options=options)

    def stored_batches(fields: list[int] | None) -> Iterator[Any]:
        reader = open_reader(fields)
        return iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))

    def drop_pages() -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)

    def batches(name: str, size: int) -> Iterator[Any]:
        for batch in stored_batches([schema.get_field_index(name)]):
            for start in range(0, len(batch), size):
                yield batch.slice(start, size)
                drop_pages()

    rows = 0
    with decoding("the Arrow file"):
        schema = open_reader(None).schema
        for batch in stored_batches(None):
            batch.validate(full=True)
            rows += len(batch)
            drop_pages()
    return _source_of(schema, rows, batches)


def is_table(value: Any) -> bool:
    """Whether it is an Arrow table or record batch."""
    return type(value).__module__ == "pyarrow.lib" and hasattr(value, "num_rows")


def source_of_table(given: Any) -> DataSource:
    table = pyarrow().table(given)
    return _source_of(table.schema, table.num_rows, lambda name, size: iter(table.select([name]).to_batches(size)))


def _source_of(schema: Any, rows: int, batches: Callable[[str, int], Iterator[Any]]) -> DataSource:
    """The source of one table. `batches` gets the name of a column at the top of the schema."""
    columns = {
        "/".join(path): column_of(functools.partial(batches, path[0]), rows, path, field)
        for path, field in leaf_fields(schema)
    }
    return of_one_part("arrow", DataPart(nest_by_slashes(columns)))


def find_ragged(source: DataSource) -> DataSource:
    """The source, with each column ragged in all its parts if it is in any. That is found once, before the first."""

    @functools.cache
    def survey() -> dict[str, ListLengths]:
        found: dict[str, ListLengths] = collections.defaultdict(ListLengths)
        for part in source.parts():
            for name, column in leaves_of(part.data).items():
                if _may_be_ragged(column):
                    try:
                        found[name].measure(column)
                    except InvalidInputError as error:
                        found[name].fault = f"{error} (in {part.label})" if part.label else str(error)
            if not found:
                break
        return {name: lengths for name, lengths in found.items() if lengths.is_ragged or lengths.fault}

    def converted(name: str, column: Any) -> Any:
        return survey()[name].ragged(column) if name in survey() and _may_be_ragged(column) else column

    def parts() -> Iterable[DataPart]:
        if not survey():
            return source.parts()
        return (part._replace(data=map_named(converted, part.data)) for part in source.parts())

    return dataclasses.replace(source, parts=parts, only=None) if source.format in ("parquet", "arrow") else source


def _may_be_ragged(column: Any) -> bool:
    """Whether it holds lists whose type leaves a length open."""
    if not isinstance(column, ArrowColumn):
        return False
    kind = getattr(column.field.type, "storage_type", column.field.type)
    while pyarrow().types.is_fixed_size_list(kind):
        kind = kind.value_type
    return is_list(kind) and _tensor_shape(column.field, column.name) is None


class ListLengths:
    """The lengths of one column's lists, over all files. Level 0 is the outermost.

    Attributes:
        is_ragged: They differ within a file. Files that are each even, and differ, are likelier to be a mistake.
        uneven: The levels at which they differ within one row.
    """

    def __init__(self) -> None:
        self.extremes: dict[int, set[int]] = collections.defaultdict(set)  # by level
        self.is_ragged = False
        self.uneven: set[int] = set()
        self.fault: str | None = None

    def measure(self, column: ArrowColumn) -> None:
        """Add a file's column. If it counts as many values as even rows would have, only its first batch is read."""
        rows = column.shape[0]
        if column.value_count == math.prod(column.shape) and not column.ragged:
            rows = min(rows, column.batch_size())
        self.add(column.cursor(_MEASURED_ROWS).take(rows), f"column {column.name}")

    def add(self, arrays: Iterator[Any], where: str) -> None:
        """Add some Arrow arrays of one file."""
        own: dict[int, set[int]] = collections.defaultdict(set)
        with decoding(where):
            for array in arrays:
                owners = np.arange(len(array))  # the row of each list
                for level, (lengths, entries) in enumerate(_levels_of(array, where)):
                    own[level].update((int(lengths.min()), int(lengths.max())) if len(lengths) else ())
                    if np.diff(lengths)[np.diff(owners) == 0].any():
                        self.uneven.add(level)
                    if is_list(entries.type):
                        owners = np.repeat(owners, lengths)
        for level, extremes in own.items():
            self.is_ragged |= len(extremes) > 1
            self.extremes[level] |= extremes

    @property
    def longest(self) -> list[int]:
        return [max(level, default=0) for level in self.extremes.values()]

    @property
    def cell_shape(self) -> tuple[int | None, ...]:
        """The shape of a row, with None for each axis that varies."""
        return tuple(None if len(level) > 1 else max(level, default=0) for level in self.extremes.values())

    @property
    def _split_levels(self) -> int:
        """1 if only the first axis varies, 2 for a group: a fixed number of lists that each have their own length."""
        varying = [axis for axis, length in enumerate(self.cell_shape) if length is None]
        if self.uneven and varying == [1]:
            return 2
        return 1 if varying == [0] else 0

    def ragged(self, column: ArrowColumn) -> Any:
        """The column with an array for each row. That of a group is in turn an array of arrays."""
        fault = self.fault
        if fault is None and self.uneven and not self._split_levels:
            fault = (
                f"column {column.name} is uneven: a row has lists of different lengths, which needs the same number "
                "of them in every row; fields= can leave it out"
            )
        if fault is not None:
            return unreadable((column.rows,), fault)
        return column_of(column.batches, column.rows, column.path, column.field, column.most_values, ragged=self)

    def cells_of(self, piece: Any, where: str) -> np.ndarray:
        """An Arrow array as an array of its rows."""
        if not self._split_levels:
            cells = (_to_numpy(piece[row : row + 1], None, where)[0] for row in range(len(piece)))
            return np.fromiter(cells, object, len(piece))
        levels = list(_levels_of(piece, where))[: self._split_levels]
        entries = levels[-1][1]
        values = _to_numpy(entries, None, where).reshape(len(entries), *self.longest[len(levels) :])
        values = values.copy()  # a transform may write to it
        for lengths, _ in reversed(levels):
            values = np.fromiter(np.split(values, np.cumsum(lengths)[:-1]), object, len(lengths))
        return values
