"""The plain export: arrays, laid out alike in every file format.

A JSON manifest describes the items. Each field is a *stream*: the values of all items, one after another. A field
whose shape varies has a second stream with each item's shape, and one more stream holds the priorities.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_core.datasets.columns import CHUNK_BYTES, size_of
from replay_core.datasets.faults import decoding
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.spec.arrays import STR, encode_text, is_text
from replay_core.spec.signature import Field, Signature

MANIFEST = "replay_core"
_MAX_BATCH = 2**16


class ValueStream(NamedTuple):
    """One array of an export: a field's values, their shapes or the priorities, item after item."""

    name: str
    dtype: np.dtype  # bfloat16 is stored as its bits, in uint16
    shape: tuple[int, ...]  # of one entry
    varying: bool = False  # an item has any number of entries, not one


ColumnBatch = tuple[list[np.ndarray], np.ndarray]  # a column for each field of a signature, and the priorities
Entries = tuple[np.ndarray, np.ndarray]  # of one stream for a batch of items, and how many of them each item has
Take = Callable[[int, int], np.ndarray]  # a stream's entries for the next so many items, which have so many entries
_PRIORITIES = ValueStream("item.priority", np.dtype(np.float64), ())


class ExportContent(NamedTuple):
    """What a file format is given to write."""

    streams: Sequence[ValueStream]
    batches: Iterable[list[Entries]]  # each with the entries of every stream
    manifest: dict[str, Any]  # it is complete once the batches are used up
    expected: int  # about how many items the streams will hold
    repeats_frames: bool = False  # so that the file format's own compression is worth its time


def _streams_of(name: str, field: Field) -> list[ValueStream]:
    """The stream of a field's values, and if its shape varies also that of the shapes."""
    fixed_from = max((axis + 1 for axis, length in enumerate(field.shape) if length is None), default=0)
    shape: Any = field.shape[fixed_from:]
    values = ValueStream(name, np.dtype(np.uint16) if field.dtype.kind == "V" else field.dtype, shape, fixed_from > 0)
    shapes = ValueStream(f"{name}.shape", np.dtype(np.int64), (len(field.shape),))
    return [values, shapes] if values.varying else [values]


def _column_names(signature: Signature) -> list[str]:
    """The fields' paths, unless one could clash with another stream or leave the folder that it is unzipped into."""
    keys = [str(key) for path in signature.paths for key in path]
    is_safe = all(re.fullmatch(r"\w[\w -]{0,63}", key) for key in keys)
    if is_safe and len({name.lower() for name in signature.names}) == len(signature.names):
        return [name or "data" for name in signature.names]
    return [f"field_{index}" for index in range(len(signature.names))]


def plain_content(signature: Signature | None, batches: Iterable[ColumnBatch], expected: int) -> ExportContent:
    """The export of batches of columns and priorities. A table that never held an item has no signature."""
    names = _column_names(signature) if signature else []
    by_field = list(map(_streams_of, names, signature.fields if signature else []))
    manifest: dict[str, Any] = {"items": 0, "largest_item": 1, "columns": names}
    manifest["signature"] = signature and signature.to_json()

    def entries_of(columns: Sequence[np.ndarray], priorities: np.ndarray) -> list[Entries]:
        ones = np.ones(len(priorities), np.int64)
        sizes = np.full(len(priorities), priorities.itemsize)
        values = []
        shapes = []
        for (stream, *_), column in zip(by_field, columns):
            entries = column
            counts = ones
            if stream.varying:
                shapes.append(np.array([each.shape for each in column], np.int64))
                counts = _count_entries(shapes[-1], stream)
                entries = np.concatenate([each.reshape(n, *stream.shape) for each, n in zip(column, counts.tolist())])
            if is_text(stream.dtype):
                sizes += [size_of(np.asarray(each, object)) for each in column]
            else:
                entries = entries.view(stream.dtype)
                sizes += counts * (math.prod(stream.shape) * stream.dtype.itemsize)
            values.append((entries, counts))
        manifest["items"] += len(priorities)
        manifest["largest_item"] = max(manifest["largest_item"], int(sizes.max()))
        return [*values, *((each, ones) for each in (*shapes, priorities))]

    streams = [each[0] for each in by_field] + [shapes for each in by_field for shapes in each[1:]] + [_PRIORITIES]
    return ExportContent(streams, (entries_of(*batch) for batch in batches), manifest, expected)


def plain_source(manifest: dict[str, Any], open_stream: Callable[[ValueStream], Take]) -> DataSource:
    """The items of a plain export, in batches of a bounded size."""
    signature = manifest["signature"] and Signature.from_json(manifest["signature"])
    fields = signature.fields if signature else []
    by_field = [_streams_of(name, field) for name, field in zip(manifest["columns"], fields, strict=True)]
    items = check_int("the number of items", manifest["items"], 0)
    largest = check_int("the largest item's size", manifest["largest_item"])
    batch_size = min(max(CHUNK_BYTES // largest, 1), _MAX_BATCH)

    def parts() -> Iterator[DataPart]:
        with decoding("the export"):
            take = {stream: open_stream(stream) for streams in (*by_field, [_PRIORITIES]) for stream in streams}
        for start in range(0, items if signature else 0, batch_size):
            count = min(batch_size, items - start)
            with decoding(f"the export's items from {start} on"):
                columns = [_read_field(take, streams, field, count) for streams, field in zip(by_field, fields)]
                priorities = take[_PRIORITIES](count, count).reshape(count)
            yield DataPart(signature.nest(columns), priorities=priorities)

    return DataSource("export", parts, rows=items, fields=signature and signature.spec())


def _read_field(take: dict[ValueStream, Take], streams: list[ValueStream], field: Field, count: int) -> np.ndarray:
    stream = streams[0]
    counts = np.ones(count, np.int64)
    if stream.varying:
        shapes = take[streams[1]](count, count).reshape(count, len(field.shape))
        counts = _count_entries(shapes, stream)
    total = int(counts.sum())
    entries = take[stream](count, total).reshape(total, *stream.shape)
    if not is_text(field.dtype):
        entries = entries.astype(stream.dtype, casting="equiv", copy=False).view(field.dtype)
    if not stream.varying:
        return entries
    pieces = np.split(entries, np.cumsum(counts)[:-1])
    return np.fromiter((piece.reshape(shape) for piece, shape in zip(pieces, shapes)), object)


def _count_entries(shapes: np.ndarray, stream: ValueStream) -> np.ndarray:
    """The number of entries of each item. The axes up to the last one that varies are flattened."""
    flattened_axes = shapes.shape[1] - len(stream.shape)
    return shapes[:, :flattened_axes].prod(1)


def plain_arrays(stream: ValueStream) -> list[ValueStream]:
    """A stream's arrays, in a format without exact text. Text is its cells' lengths, and their joined UTF-8 bytes."""
    if not is_text(stream.dtype):
        return [stream]
    lengths = ValueStream(f"{stream.name}.length", np.dtype(np.int64), stream.shape)
    return [lengths, ValueStream(stream.name, np.dtype(np.uint8), ())]


def plain_pieces(content: ExportContent) -> Iterator[tuple[ValueStream, np.ndarray, int]]:
    """The content as pieces of `plain_arrays`, each with the number of items that it is of."""
    for batch in content.batches:
        for stream, (entries, counts) in zip(content.streams, batch):
            pieces = [entries]
            if is_text(stream.dtype):
                lengths, joined = encode_text(entries)
                pieces = [lengths.reshape(entries.shape), joined]
            for array, piece in zip(plain_arrays(stream), pieces):
                yield array, piece, len(counts)


def take_from_arrays(stream: ValueStream, column_named: Callable[[str], Any]) -> Take:
    """Reads what was written as `plain_arrays`."""
    cursors = [_cursor(column_named(array.name), array.name) for array in plain_arrays(stream)]

    def take(items: int, entries: int) -> np.ndarray:
        first = cursors[0](entries)
        if len(cursors) == 1:
            return first
        ends = np.cumsum(first).tolist()
        joined = cursors[1](ends[-1] if ends else 0).tobytes()
        cells = [joined[start:end] for start, end in zip([0, *ends], ends)]
        return np.array([cell.decode() for cell in cells] if stream.dtype == STR else cells, object)

    return take


def _cursor(column: Any, name: str) -> Callable[[int], np.ndarray]:
    position = 0

    def advance(rows: int) -> np.ndarray:
        nonlocal position
        if not 0 <= rows <= column.shape[0] - position:
            raise InvalidInputError(f"the export is damaged: {name} has too few rows for its items")
        position += rows
        return column[position - rows : position]

    return advance
