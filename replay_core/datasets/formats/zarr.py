"""Zarr stores, as folders or zip files, through version 2 or 3 of the `zarr` library."""

import collections
import contextlib
import functools
import json
import math
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import LazyColumn, nest_by_slashes, unreadable
from replay_core.datasets.faults import decoding, require
from replay_core.datasets.formats import groups
from replay_core.datasets.source import DataPart, DataSource, of_one_part
from replay_core.errors import InvalidInputError

_DESCRIPTIONS = (".zgroup", ".zarray", "zarr.json")  # one of which each group and each array has
_CHUNK = re.compile(r"(c\.)?\d+(\.\d+)*")


def _column_of(array: Any, name: str) -> LazyColumn:
    """An array as a column. It keeps the last chunk that it decoded, since one chunk may hold many episodes."""
    dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
    kept = np.empty((0, *array.shape[1:]), dtype)
    first = 0  # the number of its first row

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal kept, first
        if start < stop and not first <= start <= stop <= first + len(kept):
            with decoding(f"array {name}"):
                kept = array[start : stop + -stop % array.chunks[0]]
            first = start
        return kept[start - first : stop - first].astype(dtype)

    return LazyColumn(tuple(array.shape), dtype, read)


def is_store(names: Iterable[str]) -> bool:
    """Whether a folder or a zip file with these members is one."""
    return any(posixpath.basename(name) in _DESCRIPTIONS for name in names)


def is_group(value: Any) -> bool:
    return hasattr(value, "array_keys") and hasattr(value, "group_keys")


def source_of_group(group: Any, split: str | None) -> DataSource:
    """The source of a group that the user has opened."""

    def members(group: Any) -> dict[str, Any]:
        arrays = {name: _column_of(array, name) for name, array in group.arrays()}
        return {**arrays, **{name: members(inner) for name, inner in group.groups()}}

    return groups.source_of("zarr", members(group), split)


def open_folder(folder: Path, split: str | None) -> DataSource:
    def names() -> Iterator[str]:
        for parent, _, files in os.walk(folder, followlinks=True):
            prefix = Path(parent).relative_to(folder).as_posix()
            yield from (name if prefix == "." else f"{prefix}/{name}" for name in files)

    require("zarr", f"reading {folder}", "zarr")
    return _source_of(str(folder.absolute()), names(), lambda name: (folder / name).read_bytes(), split)


def open_zip(path: Path, file: zipfile.ZipFile, split: str | None, stack: contextlib.ExitStack) -> DataSource:
    zarr = require("zarr", f"reading {path}", "zarr")
    with decoding("the Zarr store"):
        store = stack.enter_context(zarr.storage.ZipStore(str(path), mode="r"))
    return _source_of(store, [name for name in file.namelist() if not name.startswith("__MACOSX/")], file.read, split)


def _source_of(store: Any, names: Iterable[str], read: Callable[[str], bytes], split: str | None) -> DataSource:
    """The source of a store. Its arrays are looked at here, so that the library opens none that it would unpickle."""
    described = {}  # by the path of an array or a group
    files: collections.Counter[str] = collections.Counter()  # the chunks in each folder
    has_attributes = set()
    for name in names:
        path, base = posixpath.split(name)
        if base in _DESCRIPTIONS:
            with decoding(name):
                described[path] = dict(json.loads(read(name)))
        elif base == ".zattrs":
            has_attributes.add(path)
        elif _CHUNK.fullmatch(base):
            files[path] += 1
    for folder in files.keys() - described.keys():  # an array may keep its chunks in folders of their own
        owner = folder
        while owner and owner not in described:
            owner = posixpath.dirname(owner)
        files[owner] += files[folder]
    root = min(described, key=len)  # a zip file may hold the store's folder
    columns = {}
    for path, about in sorted(described.items()):
        if root and not f"{path}/".startswith(f"{root}/"):
            raise InvalidInputError(f"it holds several Zarr stores, such as {root} and {path}: unpack it, and give one")
        if "shape" in about:
            name = path.removeprefix(root).lstrip("/")
            columns[name] = _open_array(store, path, name, about, files[path], path in has_attributes)
    if "" in columns:
        return of_one_part("zarr", DataPart(columns[""]))
    return groups.source_of("zarr", nest_by_slashes(columns), split)


def _open_array(store: Any, path: str, name: str, about: dict[str, Any], files: int, has_attributes: bool) -> Any:
    """An array that has so many `files` of chunks, as a column.

    The library reads any absent chunk as zeros. Its version 2 writes every chunk, and no attributes unless there are
    some. Version 3 leaves out chunks of zeros, and always writes attributes.
    """
    with decoding(f"array {name}"):
        shape = tuple(about["shape"])
        codecs = re.findall(r'"(?:id|name)": "(?:numcodecs\.)?([^"]*)"', json.dumps(about))
        if "pickle" in codecs:
            return unreadable(shape, f"array {name} holds pickled objects, which could run code when read")
        if of_images := [codec for codec in codecs if codec.startswith("imagecodecs_")]:
            require("imagecodecs.numcodecs", f"reading array {name}", "zarr").register_codecs(of_images, verbose=False)
        array = require("zarr", f"reading {name}", "zarr").open_array(store, path=path, mode="r")
        chunk_shape = getattr(array, "shards", None) or array.chunks
        grid = [math.ceil(length / max(each, 1)) for length, each in zip(shape, chunk_shape)]
    column = _column_of(array, name)
    writes_all = about["zarr_format"] == 2 and about.get("dimension_separator") != "/" and not has_attributes
    absent = math.prod(grid) - files

    @functools.cache
    def check() -> None:
        if writes_all or (absent < grid[0] and _is_dense(column, array.chunks[0], array.fill_value or 0)):
            raise InvalidInputError(
                f"array {name} has only {files:,} of its {math.prod(grid):,} chunks, so its copy may be incomplete. "
                "If the others are meant to be empty, pass zarr.open(path, mode='r') in place of the path"
            )

    column.check = check if shape and absent > 0 else None
    return column


def _is_dense(column: LazyColumn, chunk_rows: int, empty: Any) -> bool:
    """Whether its first stored rows are vectors or images that are mostly set, so that no chunk should be `empty`."""
    for start in range(0, column.shape[0] if math.prod(column.shape[1:]) > 1 else 0, chunk_rows):
        rows = column[start : start + chunk_rows]
        is_set = (rows != empty) & (rows == rows)  # `empty` may be NaN
        if is_set.any():
            return bool(is_set.reshape(len(is_set), -1).mean(1).min() > 0.5)
    return False
