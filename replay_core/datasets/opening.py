"""Choosing the reader for what a user passes as a dataset."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from replay_core.datasets.columns import map_leaves
from replay_core.datasets.faults import MissingFileError
from replay_core.datasets.formats import hdf5, minari, npz, parquet
from replay_core.datasets.source import Part, Source, refuse_split
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import to_numpy
from replay_core.spec.batch import Batch
from replay_core.spec.containers import unwrap

_FORMATS = "the formats are .npz, .npy, HDF5, Parquet and Minari"


def name_of(source: Any) -> str:
    if isinstance(source, (str, os.PathLike)):
        return os.fspath(source)
    return source.id if minari.is_dataset(source) else "the dataset"


def open_source(source: Any, split: str | None, stack: contextlib.ExitStack) -> Source:
    """`stack` closes the files that this opens."""
    if isinstance(source, (str, os.PathLike)):
        return _open_path(source, split, stack)
    refuse_split(split)
    if minari.is_dataset(source):
        return minari.source_of(source)
    if isinstance(source, list) and (
        not source or isinstance(unwrap(source[0]), (Mapping, Batch)) or minari.is_episode(source[0])
    ):
        return Source("batches", lambda: _parts(source))
    if isinstance(unwrap(source), (Mapping, tuple, list)) or hasattr(source, "shape"):
        data = _columns(source)
        return Source("arrays", lambda: [Part(data)])
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InvalidInputError(f"expected a path, arrays, or an iterator of batches, got {source!r:.100}")
    return Source("batches", lambda: _parts(source), once=True)


def _parts(batches: Iterable[Any]) -> Iterator[Part]:
    for index, batch in enumerate(batches):
        if minari.is_episode(batch):
            yield Part(minari.columns_of(batch, infos=False), f"episode {index}", True)
        elif isinstance(batch, Batch):  # from `scan`
            yield Part(_columns(batch.data), f"batch {index}", None, to_numpy(batch.info.priority))
        else:
            yield Part(_columns(batch), f"batch {index}", None)


def _columns(data: Any) -> Any:
    if hasattr(data, "columns") and hasattr(data, "iloc"):  # pandas
        data = {name: data[name].to_numpy() for name in data.columns}
    return map_leaves(lambda leaf: leaf if hasattr(leaf, "shape") else to_numpy(leaf), data)


def _open_path(given: "str | os.PathLike[str]", split: str | None, stack: contextlib.ExitStack) -> Source:
    path = Path(given).expanduser()
    if (folder := minari.folder_of(path)) is not None:
        refuse_split(split)
        return minari.open_folder(folder)
    if not path.exists():
        raise MissingFileError(f"{os.fspath(given)}: there is no such file or folder, or downloaded Minari dataset")
    if path.is_dir():
        refuse_split(split)
        return parquet.open_folder(path)
    try:
        with path.open("rb") as file:
            start = file.read(4104)
    except OSError as error:
        raise InvalidInputError(f"cannot open the file: {error.strerror}") from None
    if start.startswith(b"PK"):
        return npz.open_npz(path, split, stack)
    if any(start.startswith(b"\x89HDF", at) for at in (0, 512, 1024, 2048, 4096)):  # after a user block
        return hdf5.open_file(path, split, stack)
    refuse_split(split)
    if start.startswith(b"\x93NUMPY"):
        return npz.open_npy(path, stack)
    if start.startswith(b"PAR1"):
        return parquet.open_file(path, stack)
    raise InvalidInputError(_what_it_is(start))


def _what_it_is(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"\x80"):
        return f"the file is a pickle, which could run code when read; {_FORMATS}"
    if start.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not the data: run git lfs pull"
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return f"the file is a compressed archive: unpack it first; {_FORMATS}"
    return f"the file's format is unknown (it starts with {start[:16]!r}); {_FORMATS}"
