"""LeRobot datasets, versions 2 and 3: Parquet files of frames, MP4 files of cameras, and `meta/` to describe them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import listing, rows_of, unreadable
from replay_core.datasets.faults import naming, unpacking_as
from replay_core.datasets.formats import images, parquet
from replay_core.datasets.formats.lerobot_meta import LeRobotMeta
from replay_core.datasets.formats.video import Camera
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError

_ONLY_SOME = "To load a part of a dataset, name its episodes, as in episodes=[0, 2] or split='0:10'"


def is_root(folder: Path) -> bool:
    info = folder / "meta" / "info.json"
    if info.is_file() and b'"codebase_version"' in info.read_bytes():
        return True
    return info.parent.is_dir() and any(folder.glob("data/chunk-*"))


def open_root(root: Path, split: str | None) -> DataSource:
    with unpacking_as("LeRobot"):
        meta = LeRobotMeta(root)
        indices = meta.indices()
        if indices is None:
            indices = sorted({index for path in meta.data_files() for index, _ in _episodes_in(path, meta)})
        if split is None:
            return _source_of(meta, indices, is_whole=True)
        named = meta.range_of(split)
    chosen = [index for index in indices if index in named]
    if not chosen or named[-1] > indices[-1]:
        raise InvalidInputError(
            f"split {split!r} names episodes {named.start} to {named.stop - 1}, but the dataset has {len(indices):,}"
        )
    return _source_of(meta, chosen, is_whole=False)


def _source_of(meta: LeRobotMeta, indices: Sequence[int], is_whole: bool) -> DataSource:
    def parts() -> Iterator[DataPart]:
        with contextlib.ExitStack() as stack, unpacking_as("LeRobot"):
            cameras = {name: Camera(meta.root, meta.info["fps"], meta.depths(name)) for name in meta.cameras("video")}
            for camera in cameras.values():
                stack.callback(camera.close)
            for index, data in _find_episodes(meta, indices, is_whole):
                with naming(f"episode {index}"):
                    data.update(_video_columns(meta, cameras, index, data))
                yield DataPart(data, f"episode {index}", episode=True, layout="LeRobot")

    def choose(places: Sequence[int]) -> DataSource:
        return _source_of(meta, [indices[place] for place in places], is_whole=False)

    return DataSource("lerobot", parts, episodes=len(indices), choose=choose)


def _find_episodes(meta: LeRobotMeta, indices: Sequence[int], is_whole: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """The columns of these episodes, held to the metadata's counts.

    For a part of the dataset, the files that the metadata names come first, and others are opened only if need be.
    """
    paths = meta.data_files()
    if not is_whole:
        named = set(map(meta.data_file, indices))
        paths.sort(key=lambda path: path not in named)
    wanted = set(indices)
    missing = set(indices)
    frames = 0
    for path in paths:
        for index, data in _episodes_in(path, meta):
            if index in missing:
                missing.remove(index)
                rows = data["episode_index"].shape[0]
                _check_count(f"episode {index}", meta.episodes.get(index, {}).get("length"), rows)
                frames += rows
                yield index, data
            elif index in wanted:
                raise InvalidInputError(f"the frames of episode {index} are not all together: more are in {path.name}")
            elif is_whole:
                raise InvalidInputError(f"{path.name} holds episode {index}, which meta/ does not list. {_ONLY_SOME}")
        if not missing and not is_whole:
            return
    if missing:
        raise InvalidInputError(
            f"the data of {len(missing):,} of {len(wanted):,} episodes is missing: "
            f"episode {listing([str(index) for index in sorted(missing)])}. {_ONLY_SOME}"
        )
    if is_whole:
        _check_count("the dataset", meta.info.get("total_frames"), frames)


def _check_count(what: str, promised: int | None, found: int) -> None:
    if promised not in (None, found):
        raise InvalidInputError(f"meta/ counts {promised:,} frames in {what}, but it has {found:,}. {_ONLY_SOME}")


def _episodes_in(path: Path, meta: LeRobotMeta) -> Iterator[tuple[int, dict[str, Any]]]:
    """The index and the columns of each episode in a data file, without its videos."""
    with contextlib.ExitStack() as stack, naming(str(path.relative_to(meta.root))):
        (part,) = parquet.open_file(path, stack).parts()
        data = {name: column for name, column in part.data.items() if name not in meta.cameras("video")}
        indices = data["episode_index"][:].reshape(-1)
        if not len(indices):
            return
        for name in meta.cameras("image"):
            data[name] = _image_column(meta, name, data.get(name), len(indices))
        for name in meta.features.keys() - data.keys() - set(meta.cameras("video")):
            if name.startswith(("observation.", "next.")):
                data[name] = unreadable((len(indices),), f"meta/info.json lists {name}, which {path.name} lacks")
        if "task_index" in data and "task" not in data and meta.tasks:
            data["task"] = np.array([meta.tasks[index] for index in data["task_index"][:].reshape(-1).tolist()], object)
        edges = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), len(indices)]
        for start, stop in itertools.pairwise(edges):
            yield int(indices[start]), rows_of(data, start, stop - start)


def _image_column(meta: LeRobotMeta, name: str, stored: Any, rows: int) -> Any:
    """A camera that is stored as image files. Depths are given in millimetres, as those of a video are."""
    files = stored.get("bytes") if isinstance(stored, dict) else stored
    if files is None:
        fault = f"meta/info.json lists the camera {name}, but the data holds none of its images"
        return unreadable((rows, *images.UNKNOWN_FRAME), fault)
    if meta.about(name).get("depth_unit") == "m":
        return images.decoded(files, name, lambda metres: metres * np.float32(1000))
    return images.decoded(files, name)


def _video_columns(meta: LeRobotMeta, cameras: dict[str, Camera], episode: int, data: dict[str, Any]) -> dict[str, Any]:
    if not cameras:
        return {}
    data["timestamp"] = data["timestamp"][:]
    times = data["timestamp"].reshape(-1).astype(np.float64)
    columns = {}
    for name, camera in cameras.items():
        clip = meta.clip(episode, name)
        columns[name] = camera.column(clip.file, clip.start + times)
        if clip.start + times.max() > clip.end - 0.5 / meta.info["fps"]:  # the frames there are the next episode's
            columns[name] = unreadable(
                columns[name].shape,
                f"its part of the video {clip.file} lasts {clip.end - clip.start:.3f} s, "
                f"with no frame at {times.max():.3f}",
            )
    return columns
