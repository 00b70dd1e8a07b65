"""Writing a table to a file."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.api import Client
from replay_core.checkpoint.files import copy_access, create_like, sync_file, sync_folder
from replay_core.client.batches import info_of
from replay_core.datasets.columns import CHUNK_BYTES, leaves_of, size_of
from replay_core.datasets.exports.archive import ExportContent, columns_of_blocks, plain_content
from replay_core.datasets.exports.archive_versions import VERSION
from replay_core.datasets.exports.packed_archive import packed_content
from replay_core.datasets.exports.stored_steps import steps_content
from replay_core.datasets.faults import MissingFileError
from replay_core.datasets.formats import hdf5, npz, parquet
from replay_core.datasets.progress import ProgressLine
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.protocol.calls import SampleResult
from replay_core.spec.kinds import Sequences
from replay_core.spec.signature import Signature
from replay_core.spec.table import TableInfo
from replay_core.spec.views import StoredSteps, View
from replay_core.storage.batches.reading import loosest, read
from replay_core.storage.items.layout import ARRAY, RAW, TEXT
from replay_core.storage.items.packed import PackedItems
from replay_core.writers.bulk import BulkAccess

PACKED_CHUNK_BYTES = 2**22
_BYTES_TO_FETCH_AN_ITEM = 256  # beside its data
_JUDGED_ITEMS = 8
_WORTH_PACKING = 2.5  # times the table's size; one-step transitions, which hold each observation twice, stay below it
_WRITERS = {".npz": npz.write, ".h5": hdf5.write, ".hdf5": hdf5.write, ".parquet": parquet.write}


def export(
    client: Client,
    table: str,
    path: "str | os.PathLike[str]",
    *,
    packed: bool | None = None,
    progress: bool | None = None,
    timeout: float | None = None,
) -> int:
    """Write a table's items and priorities, oldest first, to a file that `load` reads back. Returns their number.

    The suffix chooses the format: .npz, .h5, .hdf5 or .parquet. The file appears, or replaces an older one, only once
    it is whole, and keeps the older one's access rights. The table stays in use: items that come meanwhile, or go
    before they are read, are left out.

    It blocks until the file is on disk.

    Args:
        packed: Keep the table's sharing and compression, in a form that only `load` reads. False gives a plain array
            for each field, which the format's own library reads too. By default, packed if the table holds coded
            frames, or if plain arrays would be several times its size.
        progress: Whether to show it; by default, if standard error is a terminal.
        timeout: For each call to the service.

    Raises:
        InvalidInputError: The suffix is unknown, or the items cannot be written in the form that was asked for.
        OSError: The file could not be written. An older one at that path stands.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    if (write := _WRITERS.get(Path(path).suffix.lower())) is None:
        raise InvalidInputError(f"{os.fspath(path)}: the name must end in one of {', '.join(_WRITERS)}")
    if not target.parent.is_dir():
        raise MissingFileError(f"{os.fspath(path)}: there is no folder {target.parent}")
    if target.is_dir():
        raise InvalidInputError(f"{os.fspath(path)} is a folder")
    keys = client.keys(table, timeout=timeout)
    info = client.info(table, timeout=timeout)
    bulk = client.bulk(table, timeout=timeout)
    view: Any = StoredSteps() if info.steps else None
    if info.steps and packed:
        raise InvalidInputError(f"table {table!r} holds steps, which are exported as plain rows: leave packed= out")
    if info.steps:  # steps that wait for their horizon, or were deleted, go too: the views of others need them
        keys = client.keys(table, view=view, timeout=timeout)
    shown = ProgressLine(f"exporting {table!r}", "items", len(keys), progress)

    def batches(is_packed: bool) -> Iterator[tuple[Any, np.ndarray]]:
        for drawn in _batches(bulk, keys, view, is_packed):
            yield drawn.data, info_of(drawn.info).priority
            shown.advance(drawn.info.shape[1])

    if info.steps:
        no_steps = bulk.fetch(keys[:0], view)[0].data[0]
        shows_discount = "discount" in client.get(table, [], view=Sequences(1), timeout=timeout).data
        content = steps_content(info.steps, shows_discount, no_steps, batches(False), len(keys))
    else:
        content = _items_content(bulk, info, keys, packed, batches)
    content.manifest.update(version=VERSION, table=table)
    if info.transitions is not None:
        content.manifest["returns"] = [info.transitions.n_step, info.transitions.gamma]
    with shown:
        _write_atomically(target, write, content)
    return content.manifest["items"]


def _items_content(
    bulk: BulkAccess, info: TableInfo, keys: np.ndarray, packed: bool | None, batches: Callable[[bool], Iterator[Any]]
) -> ExportContent:
    if info.flexible:
        signature = _common_signature(info.name, _batches(bulk, keys))
    else:
        signature = None if info.signature is None else Signature.of_spec(info.signature)
    if signature is None or not len(keys):
        return plain_content(signature, [], 0)
    if packed or (packed is None and _is_worth_packing(bulk, keys, info.bytes)):
        return packed_content(signature, batches(True))
    plain = ((columns_of_blocks(signature, data, len(priorities)), priorities) for data, priorities in batches(False))
    return plain_content(signature, plain, len(keys))


def _batches(
    bulk: BulkAccess, keys: np.ndarray, view: View | None = None, packed: bool = False
) -> Iterator[SampleResult]:
    """The live items among these keys, in batches that are sized by their bytes."""
    start = 0
    count = 1
    while start < len(keys):
        chosen = keys[start : start + count]
        start += count
        for drawn in bulk.fetch(chosen, view, packed=packed):
            if drawn.info.shape[1]:
                count = min(_items_that_fit(drawn), 8 * len(chosen))
                yield drawn


def _items_that_fit(drawn: SampleResult) -> int:
    """How many items like these make one chunk."""
    count = drawn.info.shape[1]
    if not isinstance(drawn.data, PackedItems):
        nbytes = sum(size_of(column) for block in drawn.data for column in block.arrays)
        return max(CHUNK_BYTES // (nbytes // count + _BYTES_TO_FETCH_AN_ITEM), 1)
    decoded = max(layout.signature.nbytes for layout in drawn.data.layouts)  # the service limits a batch by this
    most = MAX_BATCH_BYTES // 2 // max(decoded, 1)
    return max(min(PACKED_CHUNK_BYTES // (len(drawn.data.data) // count + _BYTES_TO_FETCH_AN_ITEM), most), 1)


def _is_worth_packing(bulk: BulkAccess, keys: np.ndarray, stored_bytes: int) -> bool:
    """Whether to pack by default, judged by a few items from all over the table."""
    sizes = []
    for key in keys[:: len(keys) // _JUDGED_ITEMS + 1]:
        for drawn in _batches(bulk, np.array([key]), packed=True):
            view = drawn.data.open()
            layout = view.layouts[view.layout_of[0] if len(view.layout_of) else 0]
            for place, gathered in zip(layout.places, layout.gathered):
                has_ragged_steps = place.codec == ARRAY and gathered.shape
                if has_ragged_steps or place.codec not in (RAW, TEXT, ARRAY):
                    return True
            sizes.append(sum(array.nbytes for block in read(view) for array in block.arrays))
    return bool(sizes) and sum(sizes) / len(sizes) * len(keys) > _WORTH_PACKING * stored_bytes


def _common_signature(table: str, fetched: Iterator[SampleResult]) -> Signature | None:
    """A signature that fits all items of a flexible table."""
    common: Signature | None = None
    for signature in (block.signature for drawn in fetched for block in drawn.data):
        common = common or signature
        kinds = [[(len(field.shape), field.dtype) for field in each.fields] for each in (common, signature)]
        if common.node != signature.node or kinds[0] != kinds[1]:
            raise SignatureError(
                f"table {table!r}: an export needs items of one structure, but some are "
                f"{leaves_of(common.spec())} and others {leaves_of(signature.spec())}"
            )
        common = loosest(common, signature)
    return common


def _write_atomically(target: Path, write: Callable[[Path, ExportContent], None], content: ExportContent) -> None:
    """Let a file appear only when it is whole."""
    scratch = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        create_like(scratch, target)
        write(scratch, content)
        with scratch.open("rb+") as file:
            copy_access(target, scratch)
            sync_file(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # the file is whole, and in its place
        sync_folder(target.parent)
