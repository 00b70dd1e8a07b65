"""Choosing the reader for what a user passes as a dataset."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from replay_core.datasets.exports.archive_versions import join_exports
from replay_core.datasets.faults import MissingFileError, decoding, naming
from replay_core.datasets.formats import (
    arrow,
    groups,
    hdf5,
    lerobot,
    minari,
    nests,
    npz,
    others,
    parquet,
    tensordict,
    zarr,
)
from replay_core.datasets.formats.arrow import find_ragged
from replay_core.datasets.formats.folders import check_shards, find_files
from replay_core.datasets.source import DataPart, DataSource, of_one_part, refuse_split
from replay_core.errors import InvalidInputError
from replay_core.spec.containers import unwrap

_FILE_KINDS = ((".npz",), (".h5", ".hdf5", ".hdf"), (".arrow", ".feather"))  # of which a folder may hold one
_SUFFIXES = (".npy", ".zarr", ".zarr.zip", *parquet.SUFFIXES, *itertools.chain(*_FILE_KINDS))


def name_of(source: Any) -> str:
    """What errors call the dataset."""
    if _is_path(source):
        return os.fspath(source)
    if _is_list_of_paths(source):
        return "the list of files"
    return source.id if minari.is_dataset(source) else "the dataset"


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _is_list_of_paths(source: Any) -> bool:
    """Whether a list names files. Other strings are rows of text."""
    if type(source) not in (list, tuple) or not source or not all(map(_is_path, source)):
        return False
    first = source[0]
    return not isinstance(first, str) or first.lower().endswith(_SUFFIXES) or all(map(_names_a_dataset, source))


def _names_a_dataset(text: Any) -> bool:
    return os.path.isfile(text) or (os.sep in os.fspath(text) and os.path.isdir(text))


def open_source(source: Any, split: str | None, stack: contextlib.ExitStack) -> DataSource:
    """The source of whatever a user passes. `stack` closes the files that this opens."""
    if _is_path(source):
        return find_ragged(_open_path(source, split, stack))
    if _is_list_of_paths(source):
        return find_ragged(_open_each(source, split))
    if zarr.is_group(source):
        return zarr.source_of_group(source, split)
    refuse_split(split)
    if arrow.is_table(source):
        return find_ragged(arrow.source_of_table(source))
    if isinstance(source, dict) and groups.has_episode_ends(source):
        return groups.source_of("arrays", nests.columns_of(source), None)
    if minari.is_dataset(source):
        return minari.source_of(source)
    if isinstance(source, list) and (not source or nests.is_batch(source[0]) or arrow.is_table(source[0])):
        return DataSource("batches", lambda: _batches(source))
    if isinstance(unwrap(source), (Mapping, tuple, list)) or hasattr(source, "shape"):
        return of_one_part("arrays", DataPart(nests.columns_of(source)))
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InvalidInputError(f"expected a path, arrays, or an iterator of batches, got {source!r:.100}")
    return DataSource("batches", lambda: _batches(source), once=True)


def _batches(batches: Iterable[Any]) -> Iterator[DataPart]:
    """The parts of an iterator's batches. It may also give paths, as `Path.glob` does."""
    for index, batch in enumerate(batches):
        if _is_path(batch):
            yield from find_ragged(_open_each([batch], None)).parts()
        elif arrow.is_table(batch):
            yield from (part.within(f"batch {index}") for part in find_ragged(arrow.source_of_table(batch)).parts())
        else:
            yield nests.part_of(batch, index)


def _open_each(
    paths: Sequence[Any], split: str | None, folder: Path | None = None, partitions: Mapping[Path, Any] = {}
) -> DataSource:
    """Several files as one dataset. One is open at a time. `partitions` has the keys of a folder's Parquet files.

    Only the Parquet or Arrow files of one partition continue one another's episodes.
    """

    def label_of(path: Any) -> str:
        return os.fspath(path if folder is None else path.relative_to(folder))

    @contextlib.contextmanager
    def opened(path: Any) -> Iterator[DataSource]:
        with contextlib.ExitStack() as stack, naming(label_of(path)):
            yield _open_path(path, split, stack)

    def parts() -> Iterator[DataPart]:
        streams = 0  # in exports of steps: those of each file keep to themselves
        for path, before in zip(paths, [paths[0], *paths]):
            keys = partitions.get(path) if partitions else None
            with opened(path) as source:
                continues = source.format in ("parquet", "arrow") and (not partitions or keys == partitions[before])
                for part in source.parts():
                    data = parquet.with_keys(part.data, keys) if keys else part.data
                    if streams:
                        data = {**data, "stream": data["stream"] + streams}
                    yield part._replace(data=data, continues=part.continues and continues).within(label_of(path))
                    continues = True
            streams += source.steps.streams if source.steps and first.steps else 0

    def choose(places: Sequence[int]) -> DataSource:
        return _open_each([paths[place] for place in places], split, folder)

    with opened(paths[0]) as first:
        if first.episodes == 1 and all(part.layout == hdf5.ALOHA for part in first.parts()):
            return DataSource(first.format, parts, episodes=len(paths), choose=choose)
    partition_keys = tuple(dict.fromkeys(itertools.chain(*partitions.values())))
    joined = DataSource(first.format, parts, partition_keys=partition_keys)
    if first.format != "export":
        return joined
    exports = []
    for path in paths:
        with opened(path) as source:
            exports.append(source)
    return join_exports(joined, exports)


def _open_path(given: "str | os.PathLike[str]", split: str | None, stack: contextlib.ExitStack) -> DataSource:
    try:
        path = Path(os.path.expanduser(given))
        if (folder := minari.folder_of(path)) is not None:
            refuse_split(split)
            return minari.open_folder(folder)
        if not path.exists():
            raise MissingFileError(f"{os.fspath(given)}: there is no such file or folder, or downloaded Minari dataset")
        if path.is_dir():
            return _open_folder(path, split)
        with path.open("rb") as file:
            start = file.read(4104)
    except MissingFileError:
        raise
    except OSError as error:
        raise InvalidInputError(f"cannot open the file: {error.strerror}") from None
    if start.startswith(b"PK"):
        return npz.open_npz(path, split, stack)
    if any(start.startswith(b"\x89HDF", at) for at in (0, 512, 1024, 2048, 4096)):  # after a user block
        return hdf5.open_file(path, split, stack)
    refuse_split(split)
    if start.startswith(b"\x93NUMPY"):
        return npz.open_npy(path, stack)
    if start.startswith(parquet.MAGIC):
        return parquet.open_file(path, stack)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return arrow.open_file(path)
    raise InvalidInputError(others.about_file(path, start))


def _open_folder(folder: Path, split: str | None) -> DataSource:
    if lerobot.is_root(folder):
        return lerobot.open_root(folder, split)
    if zarr.is_store(os.listdir(folder)):
        return zarr.open_folder(folder, split)
    for inner in sorted(folder.iterdir()):
        if inner.name.endswith((".zarr", ".zarr.zip")) or lerobot.is_root(inner):
            raise InvalidInputError(f"the folder holds whole datasets, such as {inner.name}: give one, or a list")
    if tensordict.is_folder(folder):
        refuse_split(split)
        return tensordict.open_folder(folder)
    with decoding("the folder"):
        has_parquet = any(map(parquet.is_parquet, find_files(folder, ("", *parquet.SUFFIXES))))
    if has_parquet:
        partitions = parquet.find_partitions(folder)
        check_shards(partitions)
        return _open_each(list(partitions), split, folder, partitions)
    kinds = [paths for suffixes in _FILE_KINDS if (paths := find_files(folder, suffixes))]
    if not kinds:
        raise InvalidInputError(others.about_folder(folder))
    if len(kinds) > 1:
        examples = " and ".join(str(paths[0].relative_to(folder)) for paths in kinds)
        raise InvalidInputError(f"the folder holds files of several formats, such as {examples}: give a list of paths")
    paths = kinds[0]
    if (folder / "state.json").is_file():  # Hugging Face keeps its caches beside the data
        paths = [path for path in paths if not path.name.startswith("cache-")]
    if (folder / "dataset_dict.json").is_file():
        raise InvalidInputError("the folder holds a Hugging Face dataset for each split: give the folder of one")
    check_shards(paths)
    return _open_each(paths, split, folder)
