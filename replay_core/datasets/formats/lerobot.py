"""LeRobot datasets, versions 2 and 3: Parquet files of frames, MP4 files of cameras, and `meta/` to describe them."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import Converted, rows_of
from replay_core.datasets.faults import decoding, naming, unpacking_as
from replay_core.datasets.formats import parquet
from replay_core.datasets.formats.folders import find_files
from replay_core.datasets.formats.video import Video, VideoColumn, decode_images
from replay_core.datasets.source import Part, Source
from replay_core.errors import InvalidInputError


def is_root(folder: Path) -> bool:
    return (folder / "meta").is_dir() and any(folder.glob("data/chunk-*"))


def open_root(root: Path, split: str | None) -> Source:
    with unpacking_as("LeRobot"):
        meta = _Meta(root)
        wanted = None if split is None else meta.episodes_in(split)
    paths = find_files(root / "data", (".parquet",))

    def parts() -> Iterator[Part]:
        seen = set()
        with contextlib.closing(_Cameras(meta)) as cameras, unpacking_as("LeRobot"):
            for path in paths:
                for index, data in _episodes_in_file(path, meta):
                    seen.add(index)
                    if wanted is None or index in wanted:
                        with naming(f"episode {index}"):
                            data.update(cameras.columns(index, data))
                        yield Part(data, f"episode {index}", episode=True, layout="LeRobot")
        if wanted is None and len(seen) < meta.info.get("total_episodes", 0):
            raise InvalidInputError(
                f"meta/info.json counts {meta.info['total_episodes']:,} episodes, but data/ holds {len(seen):,}. "
                "For a part of a dataset, name its episodes, as in split='0:10'"
            )

    return Source("lerobot", parts)


class _Meta:
    """What lies under `meta/`. Without `info.json`, the Parquet files are all that is known."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info: dict[str, Any] = {}
        if (path := root / "meta" / "info.json").exists():
            with decoding("meta/info.json"):
                self.info = json.loads(path.read_bytes())
        version = self.info.get("codebase_version", "v3")
        if not version.startswith(("v2", "v3")):
            raise InvalidInputError(f"it is a LeRobot dataset of version {version}, and versions 2 and 3 can be read")
        self._is_version_2 = version.startswith("v2")

    def features(self, dtype: str) -> list[str]:
        return [name for name, feature in self.info.get("features", {}).items() if feature["dtype"] == dtype]

    def episodes_in(self, split: str) -> range:
        splits = self.info.get("splits", {})
        start, colon, stop = splits.get(split, split).partition(":")
        if not (colon and start.isdecimal() and stop.isdecimal()):
            raise InvalidInputError(f"there is no split {split!r}; give one of {list(splits)}, or a range like '0:10'")
        return range(int(start), int(stop))

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        if (path := self.root / "meta" / "tasks.jsonl").exists():
            with decoding("meta/tasks.jsonl"):
                rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        elif (path := self.root / "meta" / "tasks.parquet").exists():
            rows = parquet.read_table(path).to_pylist()
        else:
            return {}
        texts = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}
        return {index: text for index, text in texts.items() if isinstance(text, str)}

    @functools.cached_property
    def _episodes(self) -> dict[int, dict[str, Any]]:
        rows = []
        for path in find_files(self.root / "meta" / "episodes", (".parquet",)):
            table = parquet.read_table(path)
            names = [name for name in table.column_names if name == "episode_index" or name.startswith("videos/")]
            rows += table.select(names).to_pylist()
        return {row["episode_index"]: row for row in rows}

    def locate_video(self, episode: int, camera: str) -> tuple[str, float]:
        """The file, and the time in it at which the episode starts."""
        if self._is_version_2:
            numbers = {"episode_chunk": episode // self.info["chunks_size"], "episode_index": episode}
            start = 0.0
        else:
            row = self._episodes[episode]
            numbers = {name: row[f"videos/{camera}/{name}"] for name in ("chunk_index", "file_index")}
            start = row[f"videos/{camera}/from_timestamp"]
        name = self.info["video_path"].format(video_key=camera, **numbers)
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidInputError(f"meta/info.json names a video outside the dataset: {name}")
        return name, start


def _episodes_in_file(path: Path, meta: _Meta) -> Iterator[tuple[int, dict[str, Any]]]:
    with contextlib.ExitStack() as stack, naming(str(path.relative_to(meta.root))):
        (part,) = parquet.open_file(path, stack).parts()
        data = {name: column for name, column in part.data.items() if name not in meta.features("video")}
        indices = data["episode_index"][:].reshape(-1)
        if not len(indices):
            return
        for name in meta.features("image"):
            data[name] = Converted(data[name]["bytes"], functools.partial(decode_images, name))
        if "task_index" in data and "task" not in data and meta.tasks:
            data["task"] = np.array([meta.tasks[index] for index in data["task_index"][:].reshape(-1).tolist()], object)
        edges = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), len(indices)]
        for start, stop in itertools.pairwise(edges):
            yield int(indices[start]), rows_of(data, start, stop - start)


class _Cameras:
    """Keeps each camera's current file open, since in version 3 one file holds many episodes."""

    def __init__(self, meta: _Meta) -> None:
        self._meta = meta
        self._videos: dict[str, Video] = {}

    def columns(self, episode: int, data: dict[str, Any]) -> dict[str, VideoColumn]:
        cameras = self._meta.features("video")
        if not cameras:
            return {}
        data["timestamp"] = data["timestamp"][:]
        times = data["timestamp"].reshape(-1).astype(np.float64)
        columns = {}
        for camera in cameras:
            name, start = self._meta.locate_video(episode, camera)
            columns[camera] = VideoColumn(self._open(camera, name), start + times)
        return columns

    def _open(self, camera: str, name: str) -> Video:
        path = self._meta.root / name
        if camera in self._videos and self._videos[camera].path != path:
            self._videos.pop(camera).close()
        if camera not in self._videos:
            self._videos[camera] = Video(path, name, self._meta.info["fps"])
        return self._videos[camera]

    def close(self) -> None:
        for video in self._videos.values():
            video.close()
