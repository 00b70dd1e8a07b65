"""Parquet files, and folders of them as `pyarrow.dataset` finds them."""

import collections
import contextlib
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import CHUNK_BYTES, leaves_of, nest_by_slashes, unreadable
from replay_core.datasets.exports import archive, archive_versions
from replay_core.datasets.faults import decoding, require
from replay_core.datasets.formats import arrow
from replay_core.datasets.formats.arrow import ArrowCursor, is_list, open_native, pyarrow
from replay_core.datasets.formats.folders import in_numeric_order
from replay_core.datasets.source import DataPart, DataSource, of_one_part
from replay_core.spec.arrays import STR, is_text

MAGIC = b"PAR1"
SUFFIXES = (".parquet", ".parq", ".pq")
_LIST_LEVELS = re.compile(r"(\.list\.(element|item))+$")


def _batches(file: Any, path: tuple[str, ...], size: int) -> Iterator[Any]:
    yield from file.iter_batches(size, columns=[".".join(path)], use_threads=False)


def _is_wide(metadata: Any) -> bool:
    """Whether reading all columns side by side takes too much memory: each keeps a page and a dictionary decoded."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return metadata.num_columns > 16 and any(group.total_byte_size > 2 * CHUNK_BYTES for group in groups)


def _count_values(metadata: Any) -> tuple[dict[str, int], dict[str, int]]:
    """The number of values, and of missing ones as far as the statistics tell, by each column's dotted path."""
    values: collections.Counter[str] = collections.Counter()
    missing: collections.Counter[str] = collections.Counter()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            values[_LIST_LEVELS.sub("", column.path_in_schema)] += column.num_values
            statistics = column.statistics
            if statistics is not None and statistics.null_count:
                missing[column.path_in_schema] += statistics.null_count
    return values, missing


def _columns_of(file: Any, stack: contextlib.ExitStack) -> dict[str, Any]:
    """A column that has no value in any row is left out."""
    rows = file.metadata.num_rows
    values, missing = _count_values(file.metadata)
    spool = stack.enter_context(tempfile.TemporaryFile()) if _is_wide(file.metadata) else None  # noqa: SIM115
    most_values = min(arrow.BATCH_VALUES, 4 * arrow.BATCH_VALUES // max(file.metadata.num_columns, 1))
    columns = {}
    for path, field in arrow.leaf_fields(file.schema_arrow):
        name = "/".join(path)
        dotted = ".".join(path)
        count = missing.get(dotted, 0)
        if not count:
            batches = functools.partial(_batches, file, path)
            columns[name] = arrow.column_of(batches, rows, path, field, most_values, values.get(dotted), spool)
        elif count != rows:
            fault = f"column {name} has missing values, in {count:,} rows; fields= can leave it out"
            columns[name] = unreadable((rows,), fault)
    return nest_by_slashes(columns)


def open_file(path: Path, stack: contextlib.ExitStack) -> DataSource:
    parquet = require("pyarrow.parquet", f"reading {path}")
    with decoding("the Parquet file"):
        options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
        file = stack.enter_context(parquet.ParquetFile(open_native(path, stack), **options))
        manifest = (file.metadata.metadata or {}).get(archive.MANIFEST.encode())
        if manifest is not None:
            return archive_versions.source_of(manifest, lambda stream: _take_from(file, stream))
        return of_one_part("parquet", DataPart(_columns_of(file, stack)))


def read_rows(path: Path, without: str) -> list[dict[str, Any]]:
    """A small file whole, but for the columns whose names start with `without`."""
    parquet = require("pyarrow.parquet", f"reading {path}")
    with contextlib.ExitStack() as stack, decoding(path.name):
        file = parquet.ParquetFile(open_native(path, stack))
        return file.read([name for name in file.schema_arrow.names if not name.startswith(without)]).to_pylist()


def find_partitions(folder: Path) -> dict[Path, dict[str, Any]]:
    """The files that pyarrow takes as one dataset, each with the keys in its path, as in `episode_id=7/0.parquet`."""
    datasets = require("pyarrow.dataset", f"reading {folder}")
    with decoding("the folder"):
        base = os.fsencode(folder.absolute()).decode()
        found = datasets.dataset(base, schema=pyarrow().schema([]), format="parquet").files
        paths = {name: Path(os.fsdecode(name.encode())) for name in found}
        names = [name for name, path in paths.items() if is_parquet(path)]
        dataset = datasets.dataset(names, format="parquet", partitioning="hive", partition_base_dir=base)
        files = {}
        for fragment in dataset.get_fragments():
            keys = datasets.get_partition_keys(fragment.partition_expression)
            path = folder / paths[fragment.path].relative_to(folder.absolute())
            files[path] = {key: pyarrow().scalar(value, dataset.schema.field(key).type) for key, value in keys.items()}
    return {path: files[path] for path in in_numeric_order(files)}


def is_parquet(path: Path) -> bool:
    """Whether it is a Parquet file, by its suffix, so that a damaged one is refused. Hive's names have none."""
    if path.suffix:
        return path.suffix.lower() in SUFFIXES
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def with_keys(data: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    """A file's columns, with one for each key of its partition."""
    rows = next((column.shape[0] for column in leaves_of(data).values()), 0)
    added = {}
    for key, scalar in keys.items():
        if scalar.is_valid:
            added[key] = np.broadcast_to(pyarrow().repeat(scalar, 1).to_numpy(zero_copy_only=False), rows)
    return {**added, **data}


def _take_from(file: Any, stream: archive.ValueStream) -> archive.Take:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=1)
    batch_size = min(max(CHUNK_BYTES // 8 // max(widest, 1), 1), 2**16)
    cursor = ArrowCursor(_batches(file, (stream.name,), batch_size), (stream.name,))

    def take(items: int, entries: int) -> np.ndarray:
        pieces = [piece.flatten() if is_list(piece.type) else piece for piece in cursor.take(items)]
        values = np.concatenate([piece.to_numpy(zero_copy_only=False) for piece in pieces])
        return values.view(stream.dtype) if stream.dtype.kind == "c" else values

    return take


def _arrow_array(stream: archive.ValueStream, entries: np.ndarray, counts: np.ndarray) -> Any:
    """A batch of one stream. A field with axes is a flat list, whose shape the manifest has."""
    library = pyarrow()
    values = np.ascontiguousarray(entries).reshape(-1)
    if stream.dtype.kind == "c":  # Parquet has no complex numbers: they are stored as pairs
        values = values.view(np.finfo(stream.dtype).dtype)
    text = library.large_string() if stream.dtype == STR else library.large_binary()
    array = library.array(values, text if is_text(stream.dtype) else library.from_numpy_dtype(values.dtype))
    if not (stream.varying or stream.shape or stream.dtype.kind == "c"):
        return array
    offsets = np.concatenate([[0], np.cumsum(counts)]) * (len(values) // max(len(entries), 1))
    return library.LargeListArray.from_arrays(offsets, array)


def write(path: Path, content: archive.ExportContent) -> None:
    """Write an export."""
    parquet = require("pyarrow.parquet", "writing Parquet")
    streams = content.streams
    empty = [_arrow_array(stream, np.empty(0, stream.dtype), np.empty(0, np.int64)) for stream in streams]
    schema = pyarrow().schema([(stream.name, array.type) for stream, array in zip(streams, empty)])
    options = {
        "compression": "zstd" if content.repeats_frames else "snappy",
        "use_dictionary": False,
        "write_page_checksum": True,
        "write_statistics": [each.name for each in streams if not is_text(each.dtype)],  # of text, they repeat cells
    }
    with pyarrow().OSFile(os.fsencode(path), "wb") as file, parquet.ParquetWriter(file, schema, **options) as writer:
        for batch in content.batches:
            arrays = [_arrow_array(stream, *entries) for stream, entries in zip(streams, batch)]
            writer.write_batch(pyarrow().record_batch(arrays, schema=schema))
        writer.add_key_value_metadata({archive.MANIFEST: json.dumps(content.manifest)})
