"""HDF5 files: flat as in D4RL, with a group for each episode as in robomimic, or of one episode as in ALOHA."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import LazyColumn, first_row, is_readable, map_named, unreadable
from replay_core.datasets.exports import archive, archive_versions
from replay_core.datasets.faults import decoding, require
from replay_core.datasets.formats import groups, images
from replay_core.datasets.source import DataPart, DataSource, of_episodes

ALOHA = "ALOHA"  # the layout of the file that it, ACT and Mobile ALOHA write for each episode
_MARKS_EPISODES = re.compile("done|termin|trunc|timeout|episode|first|last", re.IGNORECASE)
_CHUNK_BYTES = 2**16
_ATTRIBUTES = ("_size", "success", "num_samples", "total")
_TIANSHOU_TYPE = "__data_type__"  # an attribute; any other type than these is pickled
_TIANSHOU_ARRAYS = ("ndarray", "Tensor")


def _column_of(dataset: Any) -> Any:
    """An array of the file as a column. A single number is read at once."""
    name = dataset.name.lstrip("/")
    if dataset.shape == () and dataset.dtype.kind in "biuf":
        return np.asarray(dataset[()])
    if dataset.dtype == np.int8 and dataset.attrs.get(_TIANSHOU_TYPE, "ndarray") not in _TIANSHOU_ARRAYS:
        return unreadable(dataset.shape, f"array {name} holds pickled objects, which could run code when read")
    text = require("h5py", "HDF5").check_string_dtype(dataset.dtype)
    rows = dataset.asstr() if text and text.encoding == "utf-8" else dataset

    def read(start: int, stop: int) -> np.ndarray:
        with decoding(f"array {name}"):
            return rows[start:stop]

    return LazyColumn(dataset.shape, dataset.dtype, read)


class Hdf5Group(Mapping[str, Any]):
    """A group of an HDF5 file. It opens a member only when it is asked for."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        with decoding(f"{name} in group {self._group.name}"):
            member = self._group[name]
            return Hdf5Group(member) if isinstance(member, Mapping) else _column_of(member)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @functools.cached_property
    def _names(self) -> dict[str, None]:
        with decoding(f"group {self._group.name}"):
            return dict.fromkeys(self._group)

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes that layouts use. h5py cannot read every type that others may have."""
        with decoding(f"group {self._group.name}"):
            return {name: self._group.attrs[name] for name in _ATTRIBUTES if name in self._group.attrs}


def open_file(path: Path, split: str | None, stack: contextlib.ExitStack) -> DataSource:
    h5py = require("h5py", f"reading {path}")
    with decoding("the HDF5 file"):
        file = stack.enter_context(h5py.File(path, "r"))
        root = Hdf5Group(file)
        is_export = archive.MANIFEST in file.attrs
        if not is_export and split is None and _is_aloha(root):
            return of_episodes("hdf5", [root], _read_aloha)
        if not is_export or split is not None:
            return groups.source_of("hdf5", root, split)
        return archive_versions.source_of(
            file.attrs[archive.MANIFEST], lambda stream: archive.take_from_arrays(stream, lambda n: _column_of(file[n]))
        )


def _is_aloha(root: Mapping[str, Any]) -> bool:
    """A file with these names and with flags or ids may hold many episodes, and is not ALOHA's."""
    has_names = "action" in root and isinstance(root.get("observations"), Mapping) and "qpos" in root["observations"]
    return has_names and not any(map(_MARKS_EPISODES.search, root))


def _read_aloha(root: Hdf5Group) -> DataPart:
    """The episode with its images decoded. `compress_len` goes, since a JPEG file tells its own length."""
    part = groups.part_of(root)
    data = {name: column for name, column in part.data.items() if not name.startswith("compress_len")}
    data["observations"] = map_named(_decoded, data["observations"])
    return part._replace(data=data, episode=True, layout=ALOHA)


def _decoded(name: str, column: Any) -> Any:
    """The column, decoded if it is a compressed camera: a row of bytes for each frame, padded to the longest."""
    holds_bytes = column.dtype.kind in "SO" or (column.dtype == np.uint8 and len(column.shape) == 2)
    if not holds_bytes or not column.shape[0] or not is_readable(column):
        return column
    if not name.startswith("images/") and not images.starts_like_an_image(first_row(column)[0]):
        return column
    # OpenCV codes an array as if it were BGR. Reversing the file's channels gives back the array that was recorded.
    return images.decoded(column, f"observations/{name}", lambda frames: np.ascontiguousarray(frames[..., ::-1]))


def write(path: Path, content: archive.ExportContent) -> None:
    """Write an export."""
    options = {"fletcher32": True, "compression": "gzip" if content.repeats_frames else None}
    datasets: dict[archive.ValueStream, Any] = {}

    def dataset_of(array: archive.ValueStream, rows: int) -> Any:
        """The file's array, made at its first use. The guess `rows` keeps a small export's chunks small."""
        if array not in datasets:
            name, dtype, shape, _ = array
            cell = tuple(max(length, 1) for length in shape)
            chunks = (max(min(_CHUNK_BYTES // (math.prod(cell) * dtype.itemsize), max(rows, 64)), 1), *cell)
            most = (None, *(length or None for length in shape))
            datasets[array] = file.create_dataset(name, (0, *shape), dtype, maxshape=most, chunks=chunks, **options)
        return datasets[array]

    # Attributes beyond 64 kB, as the manifest of many fields is, need the file format of HDF5 1.8.
    with require("h5py", "writing HDF5").File(path, "w", libver=("v108", "v110")) as file:
        for array, piece, items in archive.plain_pieces(content):
            dataset = dataset_of(array, max(len(piece) // items, 1) * content.expected)
            dataset.resize(len(dataset) + len(piece), axis=0)
            if piece.size:
                dataset[-len(piece) :] = piece
        for stream in content.streams:
            for array in archive.plain_arrays(stream):
                dataset_of(array, 0)
        file.attrs[archive.MANIFEST] = json.dumps(content.manifest)
