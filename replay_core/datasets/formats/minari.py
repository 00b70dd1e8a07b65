"""Minari datasets, through the `minari` library, which reads a whole episode at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from replay_core.datasets.columns import map_leaves
from replay_core.datasets.faults import decoding, require
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import to_numpy

_COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


def is_dataset(value: Any) -> bool:
    return hasattr(value, "iterate_episodes") and hasattr(value, "total_steps")


def is_episode(value: Any) -> bool:
    return not isinstance(value, tuple) and all(hasattr(value, name) for name in _COLUMNS)


def folder_of(path: Path) -> Path | None:
    """The data folder, if `path` is a dataset's folder, its main file, or the id of one that was downloaded."""
    if not path.exists():
        path = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"), path)
    folders = [path.parent] if path.name == "main_data.hdf5" else [path, path / "data"]
    for folder in folders:
        if (file := folder / "metadata.json").is_file():
            with decoding(str(file)):
                if "total_episodes" in json.loads(file.read_bytes()):
                    return folder
    return None


def open_folder(folder: Path) -> DataSource:
    minari = require("minari", f"reading {folder}")
    with decoding("the Minari dataset"):
        if not {"observation_space", "action_space"} <= json.loads((folder / "metadata.json").read_bytes()).keys():
            raise InvalidInputError(
                "its metadata lacks the spaces, so Minari would run the environment that it names: "
                "if you trust it, pass minari.load_dataset(...) instead of a path"
            )
        return source_of(minari.MinariDataset(folder))


def source_of(dataset: Any) -> DataSource:
    def parts() -> Iterator[DataPart]:
        episodes = dataset.iterate_episodes()
        for index in dataset.episode_indices:
            with decoding(f"episode {index}"):
                data = columns_of(next(episodes), infos=True)
            yield DataPart(data, f"episode {index}", episode=True, layout="Minari")

    def choose(places: Sequence[int]) -> DataSource:
        return source_of(type(dataset)(dataset.storage, dataset.episode_indices[list(places)]))

    return DataSource(
        "minari", parts, rows=int(dataset.total_steps), episodes=int(dataset.total_episodes), choose=choose
    )


def columns_of(episode: Any, infos: bool) -> dict[str, Any]:
    data = {name: getattr(episode, name) for name in _COLUMNS}
    if infos and episode.infos:
        data["infos"] = episode.infos
    return map_leaves(to_numpy, data)
