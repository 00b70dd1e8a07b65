"""The buffer's tables as a part of an RLlib checkpoint, on any of pyarrow's file systems.

The folder `replay_tables` holds a checkpoint of embedded tables. A server writes only to its own disk, so for served
tables it holds an `rc.export` of each.
"""

import json
import os
import posixpath
import tempfile
import urllib.parse
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import fs

import replay_core as rc
from replay_ray._rllib.buffer import EpisodeBuffer
from replay_ray._rllib.building import embedded_tables

_TABLES_FOLDER = "replay_tables"
_ITEMS_FILE = "replay_items.zip"  # what the first release wrote in its place
_ITEMS_VERSION = 1


def _locate(checkpoint: Any, filesystem: Any) -> tuple[Any, str]:
    """The file system of a path or URI, and the path within it."""
    path = os.fspath(checkpoint)
    return fs.FileSystem.from_uri(path) if filesystem is None else (filesystem, path)


def _export_name(module_id: str) -> str:
    return f"{urllib.parse.quote(module_id, safe='')}.npz"


def save_tables(buffer: EpisodeBuffer, checkpoint: Any, filesystem: Any) -> None:
    filesystem, root = _locate(checkpoint, filesystem)
    folder = posixpath.join(root, _TABLES_FOLDER)
    filesystem.create_dir(folder)
    if isinstance(filesystem, fs.LocalFileSystem):
        _write_tables(buffer, Path(folder))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            _write_tables(buffer, Path(scratch))
            fs.copy_files(scratch, folder, destination_filesystem=filesystem)
    if buffer.client.address is None:  # a restore would prefer the exports of an earlier save
        for file in filesystem.get_file_info(fs.FileSelector(folder)):
            if file.extension == "npz":
                filesystem.delete_file(file.path)


def _write_tables(buffer: EpisodeBuffer, folder: Path) -> None:
    if buffer.client.address is None:
        buffer.client.checkpoint(folder, timeout=buffer._timeout)
        return
    for module_id, table in buffer._tables.items():
        rc.export(table.client, table.name, folder / _export_name(module_id), progress=False, timeout=table.timeout)


def restore_tables(buffer: EpisodeBuffer, config: Any, checkpoint: Any, filesystem: Any) -> None:
    """Replace embedded tables, or fill those served ones that are empty.

    A service has outlived the algorithm, and others may use it.
    """
    is_embedded = buffer.client.address is None
    module_ids = [key for key, table in buffer._tables.items() if is_embedded or not table.info().size]
    buffer.forget_open_episodes()
    if not module_ids:
        return
    for module_id in module_ids:
        buffer._tables[module_id].forget_last_sample()
    filesystem, root = _locate(checkpoint, filesystem)
    folder, file = filesystem.get_file_info([posixpath.join(root, name) for name in (_TABLES_FOLDER, _ITEMS_FILE)])
    found = file if folder.type == fs.FileType.NotFound else folder
    if found.type == fs.FileType.NotFound:
        if config.replay_core.save_items:
            message = f"the checkpoint has no replay items: {folder.path} is missing"
            warnings.warn(message, rc.ReplayWarning, stacklevel=3)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = _as_local(found, filesystem, scratch)
        if not is_embedded:
            _fill(buffer.client, buffer, module_ids, path)
            return
        # They are made anew, since the saved items may be of another kind, and take over once they are full.
        is_checkpoint = _is_checkpoint(path)
        with rc.local(embedded_tables(config, module_ids), restore=path if is_checkpoint else None) as restored:
            if not is_checkpoint:
                _fill(restored, buffer, module_ids, path)
            buffer.client.take_over(restored)


def _as_local(found: fs.FileInfo, filesystem: Any, scratch: str) -> Path:
    """The path of a local file or folder, or of a remote one's copy in `scratch`."""
    if isinstance(filesystem, fs.LocalFileSystem):
        return Path(found.path)
    path = Path(scratch, found.base_name)
    if not found.is_file:
        path.mkdir()
    fs.copy_files(found.path, str(path), source_filesystem=filesystem)
    return path


def _is_checkpoint(path: Path) -> bool:
    return path.is_dir() and not any(path.glob("*.npz"))


def _fill(target: rc.Client, buffer: EpisodeBuffer, module_ids: list[str], path: Path) -> None:
    """Load the saved items of these modules, in any of their three forms, into the empty tables of `target`."""
    names = {module_id: buffer._tables[module_id].name for module_id in module_ids}
    if path.is_file():
        restore_items(target, buffer.table, path, buffer._timeout)
    elif _is_checkpoint(path):
        with rc.open_checkpoint(path) as saved, tempfile.TemporaryDirectory() as scratch:
            export = Path(scratch, "table.npz")
            for name in names.values():
                rc.export(saved, name, export, progress=False)
                _restore_export(target, name, export, buffer._timeout)
    else:
        for module_id, name in names.items():
            _restore_export(target, name, path / _export_name(module_id), buffer._timeout)


def _check_archive(path: Path, manifest: str | None = None) -> Any:
    """Refuse a damaged zip file, before anything changes. Returns the JSON in its entry `manifest`, if one is named."""
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            return manifest and json.loads(archive.read(manifest))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, OSError, EOFError) as error:
        raise rc.CheckpointError(f"the replay buffer in {path} is damaged: {error}") from None


def _restore_export(client: rc.Client, table: str, path: Path, timeout: float | None) -> None:
    _check_archive(path)
    held = client.info(table, timeout=timeout).steps
    with rc.open_dataset(path) as dataset:
        # A table of steps keeps its default view, which a change of n_step or gamma has made another than the export's.
        item = rc.Steps(held.horizon, held.mutable) if held and "stream" in (dataset.fields or ()) else None
        rc.load(client, table, dataset, item=item, evict=True, progress=False, timeout=timeout)


def restore_items(client: rc.Client, table: str, path: Path, timeout: float | None) -> None:
    """Fill an empty table from a `replay_items.zip`.

    The file is a zip archive. `manifest.json` holds the format's version, the number of parts and the items' nesting,
    with a number in place of each field. Part p is `p/priority.npy` and a `p/<number>.npy` for each field.
    """
    manifest = _check_archive(path, "manifest.json")
    version = manifest.get("version")
    if version != _ITEMS_VERSION:
        raise rc.CheckpointError(f"{path} has format {version}, and this release reads {_ITEMS_VERSION}")

    def read(part: int, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: read(part, child) for key, child in node.items()}
        if isinstance(node, list):
            return tuple(read(part, child) for child in node)
        return arrays[f"{part}/{node}"]

    with np.load(path) as arrays:
        parts = (read(part, {**manifest["nesting"], "priority": "priority"}) for part in range(manifest["parts"]))
        rc.load(client, table, parts, priorities="priority", evict=True, progress=False, timeout=timeout)
