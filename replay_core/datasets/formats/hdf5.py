"""HDF5 files: flat as in D4RL, or a group for each episode as in robomimic."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets import archive
from replay_core.datasets.faults import decoding, require
from replay_core.datasets.source import Source, holds_rows, of_file
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_DEPTH
from replay_core.spec.arrays import encode_text, is_text

_CHUNK_BYTES = 2**16


class Hdf5Column:
    def __init__(self, dataset: Any) -> None:
        self.shape, self.dtype, self._name = dataset.shape, dataset.dtype, dataset.name.lstrip("/")
        text = require("h5py", "HDF5").check_string_dtype(dataset.dtype)
        self._rows = dataset.asstr() if text and text.encoding == "utf-8" else dataset

    def __getitem__(self, rows: slice) -> np.ndarray:
        with decoding(f"array {self._name}"):
            return self._rows[rows]


def open_file(path: Path, split: str | None, stack: contextlib.ExitStack) -> Source:
    h5py = require("h5py", f"reading {path}")
    with decoding("the HDF5 file"):
        file = stack.enter_context(h5py.File(path, "r"))
        if archive.MANIFEST not in file.attrs or split is not None:
            return of_file("hdf5", file, _columns_of, split)
        return archive.source_of(
            file.attrs[archive.MANIFEST], lambda stream: archive.take_from_arrays(stream, lambda n: Hdf5Column(file[n]))
        )


def _columns_of(group: Any, depth: int = 0) -> dict[str, Any]:
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"the groups are nested more than {MAX_DEPTH} levels deep")
    columns: dict[str, Any] = {}
    with decoding(f"group {group.name}"):
        for name in group:
            if holds_rows(name, each := group[name]):
                columns[name] = _columns_of(each, depth + 1) if isinstance(each, Mapping) else Hdf5Column(each)
    return {name: each for name, each in columns.items() if each != {}}


class Hdf5Sink:
    def __init__(self, path: Path, streams: Sequence[archive.Stream], items: int, stack: contextlib.ExitStack) -> None:
        # Attributes beyond 64 kB, as the manifest of many fields is, need the file format of HDF5 1.8.
        self._file = stack.enter_context(require("h5py", "writing HDF5").File(path, "w", libver=("v108", "v110")))
        self._streams, self._items, self._datasets = streams, items, dict[str, Any]()

    def _dataset(self, name: str, dtype: np.dtype, shape: tuple[int, ...], rows: int) -> Any:
        """`rows` is a guess, which keeps a small export from taking a full-sized chunk for each array."""
        if name not in self._datasets:
            cell = tuple(max(length, 1) for length in shape)
            chunks = (max(min(_CHUNK_BYTES // (math.prod(cell) * dtype.itemsize), max(rows, 64)), 1), *cell)
            most = (None, *(length or None for length in shape))
            options = {"maxshape": most, "chunks": chunks, "fletcher32": True}
            self._datasets[name] = self._file.create_dataset(name, (0, *shape), dtype, **options)
        return self._datasets[name]

    def append(self, stream: archive.Stream, entries: np.ndarray, counts: np.ndarray) -> None:
        arrays = [entries]
        if is_text(stream.dtype):
            lengths, joined = encode_text(entries)
            arrays = [lengths.reshape(entries.shape), joined]
        for described, array in zip(archive.plain_arrays(stream), arrays):
            dataset = self._dataset(*described, max(len(array) // len(counts), 1) * self._items)
            dataset.resize(len(dataset) + len(array), axis=0)
            if array.size:
                dataset[-len(array) :] = array

    def finish(self, manifest: str) -> None:
        for described in (each for stream in self._streams for each in archive.plain_arrays(stream)):
            self._dataset(*described, 0)
        self._file.attrs[archive.MANIFEST] = manifest
        self._file.close()
