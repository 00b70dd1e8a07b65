"""The buffer's tables as a part of an RLlib checkpoint.

The folder `replay_tables` holds a checkpoint of embedded tables. A server writes only to its own disk, so for served
tables it holds an `rc.export` of each.
"""

import contextlib
import json
import os
import tempfile
import urllib.parse
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow.fs

import replay_core as rc
from replay_ray._rllib.buffer import EpisodeBuffer

_TABLES_FOLDER = "replay_tables"
_ITEMS_FILE = "replay_items.zip"  # what the first release wrote in its place
_ITEMS_VERSION = 1


class AlgorithmFolder:
    """An RLlib checkpoint's folder, on any of pyarrow's file systems."""

    def __init__(self, path: Any, filesystem: Any) -> None:
        self._path = os.fspath(path)
        self._filesystem = filesystem
        if filesystem is None:
            self._filesystem, self._path = pyarrow.fs.FileSystem.from_uri(self._path)

    def path_of(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}"

    def _type_of(self, name: str) -> Any:
        return self._filesystem.get_file_info(self.path_of(name)).type

    def has(self, name: str) -> bool:
        return bool(self._type_of(name) != pyarrow.fs.FileType.NotFound)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A local folder to write to, in place of the subfolder of that name."""
        self._filesystem.create_dir(self.path_of(name))
        if isinstance(self._filesystem, pyarrow.fs.LocalFileSystem):
            yield Path(self.path_of(name))
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            pyarrow.fs.copy_files(scratch, self.path_of(name), destination_filesystem=self._filesystem)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """A local path to read from, in place of the file or subfolder of that name."""
        if isinstance(self._filesystem, pyarrow.fs.LocalFileSystem):
            yield Path(self.path_of(name))
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, name)
            if self._type_of(name) == pyarrow.fs.FileType.Directory:
                path.mkdir()
            pyarrow.fs.copy_files(self.path_of(name), str(path), source_filesystem=self._filesystem)
            yield path


def _export_path(folder: Path, module_id: str) -> Path:
    return folder / f"{urllib.parse.quote(module_id, safe='')}.npz"


def save_tables(buffer: EpisodeBuffer, folder: AlgorithmFolder, timeout: float | None) -> None:
    with folder.writing(_TABLES_FOLDER) as path:
        if buffer.client.address is None:
            buffer.client.checkpoint(path, timeout=timeout)
            return
        for module_id, table in buffer._tables.items():
            rc.export(buffer.client, table.name, _export_path(path, module_id), progress=False, timeout=timeout)


def restore_tables(
    buffer: EpisodeBuffer, folder: AlgorithmFolder, embedded: list[rc.Table] | None, settings: Any
) -> None:
    """Replace the `embedded` tables' items, or fill those served tables that are empty.

    A service has outlived the algorithm, and others may use it.
    """
    client = buffer.client
    names = {key: table.name for key, table in buffer._tables.items() if embedded or not table.info().size}
    buffer.forget_open_episodes()
    if not names:
        return

    @contextlib.contextmanager
    def empty_tables() -> Iterator[rc.Client]:
        """The client whose tables are to be filled.

        Embedded ones are made anew, since the saved items may be of another kind. They take over once full.
        """
        target = rc.local(embedded) if embedded else client
        yield target
        if embedded:
            client.take_over(target)

    if folder.has(_TABLES_FOLDER):
        with folder.reading(_TABLES_FOLDER) as path:
            if any(path.glob("*.npz")):
                with empty_tables() as target:
                    for module_id, name in names.items():
                        _restore_export(target, name, _export_path(path, module_id), settings.timeout)
            elif embedded:
                client.take_over(rc.local(embedded, restore=path))
            else:
                _serve_checkpoint(client, list(names.values()), path, settings.timeout)
    elif folder.has(_ITEMS_FILE):
        with folder.reading(_ITEMS_FILE) as path, open(path, "rb") as file, empty_tables() as target:
            restore_items(target, buffer.table, file, folder.path_of(_ITEMS_FILE), settings.timeout)
    elif settings.save_items:
        message = f"the checkpoint has no replay items: {folder.path_of(_TABLES_FOLDER)} is missing"
        warnings.warn(message, rc.ReplayWarning, stacklevel=3)


def _serve_checkpoint(client: rc.Client, tables: list[str], checkpoint: Path, timeout: float | None) -> None:
    with rc.open_checkpoint(checkpoint) as saved, tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "table.npz")
        for table in tables:
            rc.export(saved, table, path, progress=False)
            _restore_export(client, table, path, timeout)


def _restore_export(client: rc.Client, table: str, path: Path, timeout: float | None) -> None:
    """Load an export into a table. A damaged file is refused before anything changes."""
    with _refusing_damage(str(path)), zipfile.ZipFile(path) as archive:
        _check_sums(archive)
    held = client.info(table, timeout=timeout).steps
    with rc.open_dataset(path) as dataset:
        # A table of steps keeps its default view, which a change of n_step or gamma has made another than the export's.
        item = rc.Steps(held.horizon, held.mutable) if held and "stream" in (dataset.fields or ()) else None
        rc.load(client, table, dataset, item=item, evict=True, progress=False, timeout=timeout)


@contextlib.contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, OSError, EOFError) as error:
        raise rc.CheckpointError(f"the replay buffer in {name} is damaged: {error}") from None


def _check_sums(archive: zipfile.ZipFile) -> None:
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged} fails its checksum")


def restore_items(client: rc.Client, table: str, file: IO[bytes], name: str, timeout: float | None) -> None:
    """Fill an empty table from a `replay_items.zip`. A damaged file is refused before anything changes.

    The file is a zip archive. `manifest.json` holds the format's version, the number of parts and the items' nesting,
    with a number in place of each field. Part p is `p/priority.npy` and a `p/<number>.npy` for each field.
    """
    with _refusing_damage(name):
        archive = zipfile.ZipFile(file)
        _check_sums(archive)
        manifest = json.loads(archive.read("manifest.json"))
    if manifest.get("version") != _ITEMS_VERSION:
        raise rc.CheckpointError(
            f"{name} has format {manifest.get('version')}, and this release reads {_ITEMS_VERSION}"
        )

    def read(part: int, leaf: object) -> np.ndarray:
        with archive.open(f"{part}/{leaf}.npy") as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    def build(part: int, node: Any) -> Any:
        if isinstance(node, int):
            return read(part, node)
        if isinstance(node, dict):
            return {key: build(part, child) for key, child in node.items()}
        return tuple(build(part, child) for child in node)

    try:
        for part in range(manifest["parts"]):
            client.insert(table, build(part, manifest["nesting"]), priorities=read(part, "priority"), timeout=timeout)
    except BaseException:
        with contextlib.suppress(rc.ReplayError):
            client.clear(table, timeout=timeout)  # or the next restore would take a served table for a whole one
        raise
