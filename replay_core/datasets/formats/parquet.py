"""Parquet files. Structs are groups, and lists of one length are axes."""

import contextlib
import itertools
import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from replay_core.datasets import archive
from replay_core.datasets.columns import CHUNK_BYTES, nest_by_slashes
from replay_core.datasets.faults import decoding, naming, require
from replay_core.datasets.source import Part, Source
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import STR, as_bytes, is_text

_BATCH_VALUES = 2**18  # decoding a list takes several times the memory of its values


def _arrow() -> Any:
    return require("pyarrow", "Parquet")


def _is_list(kind: Any) -> bool:
    types = _arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


class _Cursor:
    """The rows of one column, in order."""

    def __init__(self, file: Any, path: tuple[str, ...], batch_size: int) -> None:
        self._path, self._rest, self.position = path, None, 0
        self._batches = file.iter_batches(batch_size, columns=[".".join(path)], use_threads=False)

    def take(self, rows: int) -> Iterator[Any]:
        while rows:
            if self._rest is None or not len(self._rest):
                if (batch := next(self._batches, None)) is None:
                    raise EOFError("the column ends early")
                self._rest = batch.column(self._path[0])
                for key in self._path[1:]:
                    self._rest = self._rest.flatten()[self._rest.type.get_field_index(key)]
            piece, self._rest = self._rest[:rows], self._rest[rows:]
            rows, self.position = rows - len(piece), self.position + len(piece)
            yield piece


class ParquetColumn:
    """With a `spool`, a column of numbers is first copied there, so that only one column is decoded at a time."""

    def __init__(self, file: Any, path: tuple[str, ...], spool: IO[bytes] | None) -> None:
        self._file, self._path, self._name = file, path, "/".join(path)
        self._cursor: _Cursor | None = None
        self._cell: tuple[int, ...] | None = None
        self._fault: InvalidInputError | None = None
        rows = file.metadata.num_rows
        first: Any = np.empty(0)
        try:
            first = self._read(_Cursor(file, path, 1), 1) if rows else first
        except InvalidInputError as error:
            self._fault = error  # harmless, unless this column is wanted
        self._first, self._cell, self.dtype = first.copy(), first.shape[1:], first.dtype
        self._spool, self._spooled_at = None if first.dtype == object else spool, -1
        self.shape = (rows, *self._cell)
        values = max(math.prod(self._cell), len(first.flat[0]) if first.dtype == object and first.size else 1)
        share = min(_BATCH_VALUES, 4 * _BATCH_VALUES // file.metadata.num_columns)
        self._batch_size = min(max(share // values, 1), 2**10 if first.dtype == object else 2**16)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._fault is not None:
            raise InvalidInputError(*self._fault.args)
        start, stop, _ = rows.indices(self.shape[0])
        if start == stop or stop == 1:
            return self._first[: stop - start].copy()
        if self._spool is not None:
            return self._from_spool(self._spool, start, stop)
        if self._cursor is None or self._cursor.position > start:
            self._cursor = _Cursor(self._file, self._path, self._batch_size)
        while self._cursor.position < start:
            self._read(self._cursor, min(start - self._cursor.position, self._batch_size))
        return self._read(self._cursor, stop - start)

    def _from_spool(self, spool: IO[bytes], start: int, stop: int) -> np.ndarray:
        if self._spooled_at < 0:
            at, cursor = spool.seek(0, os.SEEK_END), _Cursor(self._file, self._path, self._batch_size)
            while rest := self.shape[0] - cursor.position:
                spool.write(as_bytes(self._read(cursor, min(rest, self._batch_size))).data)
            self._spooled_at = at
        spool.seek(self._spooled_at + start * self._first.nbytes)
        data = bytearray(spool.read((stop - start) * self._first.nbytes))
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, data)

    def _read(self, cursor: _Cursor, rows: int) -> np.ndarray:
        with decoding(f"column {self._name}"):
            return np.concatenate([self._convert(piece, cursor.position) for piece in cursor.take(rows)])

    def _convert(self, array: Any, stop: int) -> np.ndarray:
        arrow, shape = _arrow(), [len(array)]
        where = f"column {self._name}, in rows {stop - len(array)} to {stop - 1},"
        tensor = getattr(array.type, "shape", None)
        if tensor is not None and list(array.type.permutation or []) != sorted(array.type.permutation or []):
            raise InvalidInputError(f"{where} holds tensors with permuted axes, which are not supported")
        while True:
            array = array.storage if isinstance(array, arrow.ExtensionArray) else array
            array = array.dictionary_decode() if isinstance(array, arrow.DictionaryArray) else array
            if array.null_count:
                raise InvalidInputError(f"{where} has missing values")
            if not _is_list(array.type):
                break
            lengths = np.unique(require("pyarrow.compute", "Parquet").list_value_length(array).to_numpy())
            if len(lengths) > 1:
                raise InvalidInputError(f"{where} is uneven: it has lists of {lengths[0]} and of {lengths[-1]} values")
            shape.append(int(lengths.max(initial=0)))
            array = array.flatten()
        values = array.to_numpy(zero_copy_only=False)
        if values.dtype.kind in "mM" or (values.dtype == object and not _is_text(array.type)):
            raise InvalidInputError(f"{where} has type {array.type}, not numbers or text; fields= can leave it out")
        values = values.reshape(shape if tensor is None else (shape[0], *tensor))
        if self._cell not in (None, values.shape[1:]):
            raise InvalidInputError(f"{where} is uneven: its rows have shape {values.shape[1:]}, after {self._cell}")
        return values


def _is_text(kind: Any) -> bool:
    return "string" in str(kind).partition("<")[0] or "binary" in str(kind).partition("<")[0]


def _paths(fields: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for field in fields:
        if _arrow().types.is_struct(field.type):
            yield from _paths(field.type, (*prefix, field.name))
        elif not re.fullmatch(r"__index_level_\d+__", field.name):  # what pandas saves of an index without a name
            yield (*prefix, field.name)


def _is_wide(metadata: Any) -> bool:
    """Whether reading all columns side by side takes too much memory: each keeps a page and a dictionary decoded."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return metadata.num_columns > 16 and any(group.total_byte_size > 2 * CHUNK_BYTES for group in groups)


def open_file(path: Path, stack: contextlib.ExitStack) -> Source:
    parquet = require("pyarrow.parquet", f"reading {path}")
    with decoding("the Parquet file"):
        options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
        file = stack.enter_context(parquet.ParquetFile(path, **options))
        manifest = (file.metadata.metadata or {}).get(archive.MANIFEST.encode())
        if manifest is not None:
            return archive.source_of(manifest, lambda stream: _take_from(file, stream))
        spool = stack.enter_context(tempfile.TemporaryFile()) if _is_wide(file.metadata) else None  # noqa: SIM115
        columns = {"/".join(each): ParquetColumn(file, each, spool) for each in _paths(file.schema_arrow)}
    data = nest_by_slashes(columns)
    return Source("parquet", lambda: [Part(data)])


def open_folder(folder: Path) -> Source:
    """All Parquet files under a folder, in the order of the numbers in their names."""
    paths = [path for path in folder.rglob("*.parquet") if path.is_file() and not path.name.startswith((".", "_"))]
    if not paths:
        raise InvalidInputError("the folder is not a Minari dataset, and holds no .parquet files")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(path)))

    def parts() -> Iterator[Part]:
        for path in paths:
            with contextlib.ExitStack() as stack, naming(label := str(path.relative_to(folder))):
                yield from (part._replace(label=label) for part in open_file(path, stack).parts())

    return Source("parquet", parts)


def _stored_dtype(stream: archive.Stream) -> np.dtype:
    """Parquet has no complex numbers: they are stored as pairs."""
    return np.finfo(stream.dtype).dtype if stream.dtype.kind == "c" else stream.dtype


def _take_from(file: Any, stream: archive.Stream) -> archive.Take:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=1)
    cursor = _Cursor(file, (stream.name,), min(max(CHUNK_BYTES // 8 // max(widest, 1), 1), 2**16))

    def take(items: int, entries: int) -> np.ndarray:
        pieces = [piece.flatten() if _is_list(piece.type) else piece for piece in cursor.take(items)]
        values = np.concatenate([piece.to_numpy(zero_copy_only=False) for piece in pieces])
        return values.view(stream.dtype) if stream.dtype.kind == "c" else values

    return take


class ParquetSink:
    """A field with axes is a flat list in each row; the manifest has its shape."""

    def __init__(self, path: Path, streams: Sequence[archive.Stream], items: int, stack: contextlib.ExitStack) -> None:
        arrow, fields = _arrow(), []
        for stream in streams:
            if is_text(stream.dtype):
                kind = arrow.large_string() if stream.dtype == STR else arrow.large_binary()
            else:
                kind = arrow.from_numpy_dtype(_stored_dtype(stream))
            is_list = stream.varying or stream.shape or stream.dtype.kind == "c"
            fields.append((stream.name, arrow.large_list(kind) if is_list else kind))
        self._schema, self._columns = arrow.schema(fields), list[Any]()
        self._types = itertools.cycle(self._schema.types)
        writer = require("pyarrow.parquet", "Parquet").ParquetWriter
        self._writer = stack.enter_context(writer(path, self._schema, use_dictionary=False, write_page_checksum=True))

    def append(self, stream: archive.Stream, entries: np.ndarray, counts: np.ndarray) -> None:
        arrow, kind, values = _arrow(), next(self._types), np.ascontiguousarray(entries).reshape(-1)
        values = values.view(_stored_dtype(stream)) if stream.dtype.kind == "c" else values
        column = arrow.array(values, kind.value_type if _is_list(kind) else kind)
        if _is_list(kind):
            offsets = np.concatenate([[0], np.cumsum(counts)]) * (len(values) // max(len(entries), 1))
            column = arrow.LargeListArray.from_arrays(offsets, column)
        self._columns.append(column)
        if len(self._columns) == len(self._schema):
            self._writer.write_batch(arrow.record_batch(self._columns, schema=self._schema))
            self._columns = []

    def finish(self, manifest: str) -> None:
        self._writer.add_key_value_metadata({archive.MANIFEST: manifest})
        self._writer.close()
