"""LeRobot datasets, versions 2 and 3: Parquet files of frames, MP4 files of cameras, and `meta/` to describe them."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.datasets.columns import LazyColumn, listing, rows_of, unreadable
from replay_core.datasets.faults import decoding, naming, unpacking_as
from replay_core.datasets.formats import images, parquet
from replay_core.datasets.formats.folders import in_numeric_order
from replay_core.datasets.formats.video import Camera
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError

_ANY_DATA_FILE = "data/*/*.parquet"
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # in metres
_DEPTH_CODES = 2**12
_ONLY_SOME = "To load a part of a dataset, name its episodes, as in episodes=[0, 2] or split='0:10'"


class LeRobotMeta:
    """A LeRobot dataset's metadata. Without `info.json`, the Parquet files are all that is known.

    Attributes:
        episodes: By its index, what the list of episodes says of each: its length, and in version 3 its files.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info: dict[str, Any] = {}
        if (path := root / "meta" / "info.json").exists():
            with decoding("meta/info.json"):
                self.info = json.loads(path.read_bytes())
        version = self.info.get("codebase_version", "v3")
        if not version.startswith(("v2", "v3")):
            raise InvalidInputError(f"it is a LeRobot dataset of version {version}, and versions 2 and 3 can be read")
        if self.info.get("storage_format") == "lance":
            raise InvalidInputError(
                "it is a LeRobot dataset in Lance tables, and only one in Parquet files can be read"
            )
        self._is_version_2 = version.startswith("v2")
        self.features: dict[str, Any] = self.info.get("features", {})
        self.episodes = {row["episode_index"]: row for row in self._rows("episodes")}

    def _rows(self, name: str) -> list[dict[str, Any]]:
        """A table of `meta/`, without its statistics. Version 2 has JSON Lines, and version 3 Parquet files."""
        folder = self.root / "meta"
        if (path := folder / f"{name}.jsonl").exists():
            with decoding(f"meta/{path.name}"):
                return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        paths = [*folder.glob(f"{name}.parquet"), *folder.glob(f"{name}/*/[!.]*.parquet")]
        return [row for path in paths for row in parquet.read_rows(path, without="stats/")]

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        texts = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in self._rows("tasks")}
        return {index: text for index, text in texts.items() if isinstance(text, str)}

    def indices(self) -> list[int] | None:
        """The indices of all the episodes that there should be, or None if nothing says."""
        total = self.info.get("total_episodes")
        if self.episodes and len(self.episodes) >= (total or 0):
            return sorted(self.episodes)
        return None if total is None else list(range(total))

    def range_of(self, split: str) -> range:
        splits = self.info.get("splits", {})
        start, colon, stop = splits.get(split, split).partition(":")
        if not (colon and start.isdecimal() and stop.isdecimal()):
            raise InvalidInputError(f"there is no split {split!r}; give one of {list(splits)}, or a range like '0:10'")
        return range(int(start), int(stop))

    def data_files(self) -> list[Path]:
        """The files that `data_path` can name or, if it names none, those that LeRobot 3 reads whatever it says."""
        pattern = re.sub(r"(\{[^}]*\})+", "*", self._inside(self.info.get("data_path") or _ANY_DATA_FILE))
        paths = list(self.root.glob(pattern)) or self.root.glob(_ANY_DATA_FILE)
        return in_numeric_order(path for path in paths if not path.name.startswith("."))

    def data_file(self, episode: int) -> Path | None:
        """The file that should hold an episode, if the metadata tells."""
        try:
            return self.root / self._inside(self.info["data_path"].format(**self._numbers(episode, "data")))
        except KeyError:
            return None

    def video(self, episode: int, name: str, camera: Camera, times: np.ndarray) -> LazyColumn:
        """A camera's frames at these times of an episode."""
        prefix = f"videos/{name}"
        if not self._is_version_2 and episode not in self.episodes:
            raise InvalidInputError("meta/episodes/ does not list it, so its place in the videos is unknown")
        file = self._inside(self.info["video_path"].format(video_key=name, **self._numbers(episode, prefix)))
        if self._is_version_2:
            return camera.column(file, times)
        start = self.episodes[episode][f"{prefix}/from_timestamp"]
        seconds = self.episodes[episode].get(f"{prefix}/to_timestamp", np.inf) - start
        column = camera.column(file, start + times)
        if times.max() > seconds - 0.5 / self.info["fps"]:  # the frames there are the next episode's
            fault = f"its part of the video {file} lasts {seconds:.3f} s, with no frame at {times.max():.3f}"
            return unreadable(column.shape, fault)
        return column

    def _numbers(self, episode: int, prefix: str) -> dict[str, int]:
        """What the template of a path is filled with."""
        if self._is_version_2:
            return {"episode_chunk": episode // self.info["chunks_size"], "episode_index": episode}
        return {name: self.episodes[episode][f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}

    def _inside(self, name: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidInputError(f"meta/info.json names a file outside the dataset: {name}")
        return name

    def cameras(self, dtype: str) -> list[str]:
        """The features that are stored as "video", or as "image"."""
        return [name for name, feature in self.features.items() if feature["dtype"] == dtype]

    def about(self, camera: str) -> dict[str, Any]:
        """A camera's settings. Releases differ in where they put them, and in whether names start with "video."."""
        feature = self.features[camera]
        settings = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        return {name.removeprefix("video."): value for name, value in settings.items() if value is not None}

    def depths(self, camera: str) -> np.ndarray | None:
        """The millimetres that each gray value of a depth video stands for. None for any other camera."""
        about = {**_DEPTH_DEFAULTS, **self.about(camera)}
        if not about.get("is_depth_map"):
            return None
        near, far, shift = about["depth_min"], about["depth_max"], about["shift"]
        if about["use_log"]:
            metres = np.geomspace(near + shift, far + shift, _DEPTH_CODES) - shift
        else:
            metres = np.linspace(near, far, _DEPTH_CODES)
        return np.rint(1000 * metres).clip(0, 2**16 - 1).astype(np.uint16)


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
                if cameras:
                    with naming(f"episode {index}"):
                        data["timestamp"] = data["timestamp"][:]
                        times = data["timestamp"].reshape(-1).astype(np.float64)
                        data.update({name: meta.video(index, name, each, times) for name, each in cameras.items()})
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
