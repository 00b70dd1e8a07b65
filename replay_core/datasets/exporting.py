"""Writing a table to a file."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.checkpoint.files import sync_file, sync_folder
from replay_core.client import batches
from replay_core.client.client import TableClient
from replay_core.datasets.archive import Archive, Sink, Stream
from replay_core.datasets.columns import CHUNK_BYTES, leaves_of, size_of
from replay_core.datasets.faults import MissingFileError
from replay_core.datasets.formats.hdf5 import Hdf5Sink
from replay_core.datasets.formats.npz import NpzSink
from replay_core.datasets.formats.parquet import ParquetSink
from replay_core.datasets.progress import Progress
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.protocol.calls import SampleResult
from replay_core.spec import tree
from replay_core.spec.signature import Field, Signature
from replay_core.storage.reading import split
from replay_core.sync import ensure

_SINKS: dict[str, Callable[[Path, Sequence[Stream], int, contextlib.ExitStack], Sink]] = {
    ".npz": NpzSink,
    ".h5": Hdf5Sink,
    ".hdf5": Hdf5Sink,
    ".parquet": ParquetSink,
}


def export(
    client: TableClient,
    table: str,
    path: "str | os.PathLike[str]",
    *,
    progress: bool | None = None,
    timeout: float | None = None,
) -> int:
    """Write a table's items and priorities, oldest first, to a file that `load` reads back. Returns their number.

    The suffix chooses the format: .npz, .h5, .hdf5 or .parquet. The file appears, or replaces an older one, only once
    it is whole. The table stays in use: items that come meanwhile, or go before they are read, are left out.

    Args:
        progress: Whether to show it; by default, if standard error is a terminal.
        timeout: For each call to the service.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    if (make_sink := _SINKS.get(Path(path).suffix.lower())) is None:
        raise InvalidInputError(f"{os.fspath(path)}: the name must end in one of {', '.join(_SINKS)}")
    if not target.parent.is_dir():
        raise MissingFileError(f"{os.fspath(path)}: there is no folder {target.parent}")
    if target.is_dir():
        raise InvalidInputError(f"{os.fspath(path)} is a folder")
    keys = client.keys(table, timeout=timeout)
    info = client.info(table, timeout=timeout)
    if info.flexible:
        signature = _common_signature(table, _fetch(client, table, keys, timeout))
    else:
        signature = None if info.signature is None else Signature.of_spec(info.signature)
    archive = Archive(signature)

    def write(scratch: Path, stack: contextlib.ExitStack) -> None:
        sink = make_sink(scratch, archive.streams, len(keys), stack)
        with Progress(f"exporting {table!r}", "items", len(keys), progress) as shown:
            for drawn in _fetch(client, table, keys, timeout) if signature else ():
                priorities = batches.info_of(drawn.info).priority
                archive.write(sink, _columns(archive, drawn), priorities)
                shown.advance(len(priorities))
        sink.finish(archive.manifest(table))

    _write_atomically(target, write)
    return archive.items


def _fetch(client: TableClient, table: str, keys: np.ndarray, timeout: float | None) -> Iterator[SampleResult]:
    """Like `scan`, but with each item's own shapes, and in batches that are sized by their bytes."""
    start = 0
    count = 1
    while start < len(keys):
        deadline = client._state.begin(f"export of {table!r}", timeout)
        drawn = client._backend.fetch(table, keys[start : start + count], deadline)
        start += count
        if live := drawn.info.shape[1]:
            item_bytes = sum(size_of(array) for block in drawn.data for array in block.arrays) // live
            count = min(max(CHUNK_BYTES // (item_bytes + 256), 1), 8 * count)
            yield drawn


def _columns(archive: Archive, drawn: SampleResult) -> list[Any]:
    signature: Any = archive.signature
    if not signature.ragged:
        return tree.flatten_as(signature.node, batches.stack(batches.info_of(drawn.info), drawn.data).data)
    items = [tree.flatten_as(signature.node, item) for item in split(drawn.data, drawn.info.shape[1])]
    columns = [[_as_array(value) for value in column] for column in zip(*items)]
    return [column if None in field.shape else np.stack(column) for column, field in zip(columns, signature.fields)]


def _as_array(value: Any) -> np.ndarray:
    return np.asarray(value, object if isinstance(value, (str, bytes)) else None)


def _common_signature(table: str, fetched: Iterator[SampleResult]) -> Signature | None:
    """One that fits all items of a flexible table."""
    common: Signature | None = None
    for signature in (block.signature for drawn in fetched for block in drawn.data):
        common = common or signature
        kinds = [[(len(field.shape), field.dtype) for field in each.fields] for each in (common, signature)]
        if common.node != signature.node or kinds[0] != kinds[1]:
            raise SignatureError(
                f"table {table!r}: an export needs items of one structure, but some are "
                f"{leaves_of(common.spec())} and others {leaves_of(signature.spec())}"
            )
        fields = [
            Field([n if n == m else None for n, m in zip(known.shape, new.shape)], known.dtype)
            for known, new in zip(common.fields, signature.fields)
        ]
        common = Signature(common.node, fields)
    return common


def _write_atomically(target: Path, write: Callable[[Path, contextlib.ExitStack], None]) -> None:
    """`write` makes a scratch file, and leaves its open handles on the stack."""
    scratch = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    stack = contextlib.ExitStack()

    def publish() -> None:
        ensure(lambda: write(scratch, stack), stack.close)
        with scratch.open("rb+") as file:
            sync_file(file.fileno())
        scratch.replace(target)

    ensure(publish, lambda: scratch.unlink(missing_ok=True))
    with contextlib.suppress(OSError):  # the file is whole, and in its place
        sync_folder(target.parent)
