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
from replay_core.datasets.exports import fetching
from replay_core.datasets.exports.archive import ExportContent, plain_content
from replay_core.datasets.exports.archive_versions import VERSION
from replay_core.datasets.exports.packed_archive import packed_content
from replay_core.datasets.exports.stored_steps import steps_content
from replay_core.datasets.faults import MissingFileError
from replay_core.datasets.formats import hdf5, npz, parquet
from replay_core.datasets.progress import ProgressLine
from replay_core.errors import InvalidInputError
from replay_core.spec.kinds import Sequences
from replay_core.spec.signature import Signature
from replay_core.spec.table import TableInfo
from replay_core.writers.bulk import BulkAccess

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
    if info.steps and packed:
        raise InvalidInputError(f"table {table!r} holds steps, which are exported as plain rows: leave packed= out")
    if info.steps:  # steps that wait for their horizon, or were deleted, go too: the views of others need them
        keys = client.keys(table, view=fetching.STORED_STEPS, timeout=timeout)
    bulk = client.bulk(table, timeout=timeout)
    shown = ProgressLine(f"exporting {table!r}", "items", len(keys), progress)
    if info.steps:
        shows_discount = "discount" in client.get(table, [], view=Sequences(1), timeout=timeout).data
        signature, coded = fetching.describe_stored_steps(bulk)
        batches = _counted(fetching.stored_steps(bulk, keys, signature), shown)
        content = steps_content(info.steps, shows_discount, signature, coded, batches, len(keys))
    else:
        content = _items_content(bulk, info, keys, packed, shown)
    content.manifest.update(version=VERSION, table=table)
    if info.transitions is not None:
        content.manifest["returns"] = [info.transitions.n_step, info.transitions.gamma]
    with shown:
        _write_atomically(target, write, content)
    return content.manifest["items"]


def _items_content(
    bulk: BulkAccess, info: TableInfo, keys: np.ndarray, packed: bool | None, shown: ProgressLine
) -> ExportContent:
    """The export of a table that holds items, and not steps."""
    if info.flexible:
        signature = fetching.common_signature(bulk, keys, info.name)
    else:
        signature = None if info.signature is None else Signature.of_spec(info.signature)
    if signature is None or not len(keys):
        return plain_content(signature, [], 0)
    if packed or (packed is None and fetching.is_worth_packing(bulk, keys, info.bytes)):
        return packed_content(signature, _counted(fetching.packed_items(bulk, keys), shown))
    return plain_content(signature, _counted(fetching.plain_items(bulk, keys, signature), shown), len(keys))


def _counted(batches: Iterator[tuple[Any, np.ndarray]], shown: ProgressLine) -> Iterator[tuple[Any, np.ndarray]]:
    for items, priorities in batches:
        yield items, priorities
        shown.advance(len(priorities))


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
