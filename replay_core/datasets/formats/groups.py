"""What HDF5, Zarr and `.npz` share: named arrays in groups, perhaps with a group or an end for each episode."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.datasets.columns import map_named, rows_of, unreadable
from replay_core.datasets.source import DataPart, DataSource, of_episodes, of_one_part, refuse_split
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_DEPTH
from replay_core.spec.arrays import to_numpy

_EPISODE = re.compile(r"(?:demo|episode|ep|traj|trajectory|rollout)[_-]?(\d+)", re.IGNORECASE)


def source_of(format: str, root: Mapping[str, Any], split: str | None) -> DataSource:
    """The source of a file's root group: a mapping of columns and groups, which may have `attributes`."""
    if has_episode_ends(root):
        refuse_split(split)
        return _cut_at_ends(format, _columns_of(root["data"], 0), root["meta"]["episode_ends"])
    holder = root
    if isinstance(root.get("data"), Mapping) and _episode_names(root["data"]):
        holder = root["data"]
    names = _episode_names(holder)
    if not names:
        refuse_split(split)
        return of_one_part(format, part_of(root))
    _refuse_other_rows(holder, names)
    if split is not None:
        names = _names_in_split(root.get("mask"), split, names)

    def read(name: str) -> DataPart:
        part = part_of(holder[name])
        return part._replace(label=name, episode=True, rows=_count(part.settings.get("num_samples")))

    source = of_episodes(format, names, read)
    total = _count(getattr(holder, "attributes", {}).get("total"))
    if split is None and total is not None:
        source.parts = lambda: _held_to_total(map(read, names), total)
    return source


def _count(attribute: Any) -> int | None:
    return int(attribute) if isinstance(attribute, (int, np.integer)) else None


def _held_to_total(parts: Iterable[DataPart], total: int) -> Iterator[DataPart]:
    """The parts, refused if they hold fewer steps than the `total` that robomimic and Isaac Lab write."""
    counts: list[Any] = []
    for part in parts:
        counts.append(part.rows)
        yield part
    if None not in counts and sum(counts) < total:
        raise InvalidInputError(
            f"its attribute total counts {total:,} steps, but its episodes hold {sum(counts):,}. If the others were "
            f"deleted on purpose, give episodes=range({len(counts)})"
        )


def has_episode_ends(root: Mapping[str, Any]) -> bool:
    """Whether it is Diffusion Policy's buffer: all episodes joined under `data`, and `meta/episode_ends`."""
    has_groups = all(isinstance(root.get(name), Mapping) for name in ("data", "meta"))
    return has_groups and "episode_ends" in root["meta"]


def _cut_at_ends(format: str, data: dict[str, Any], column: Any) -> DataSource:
    ends = to_numpy(column[:])
    if ends.ndim != 1 or ends.dtype.kind not in "iuf" or (ends % 1).any():
        raise InvalidInputError(f"meta/episode_ends must be a list of row numbers, got {ends!r:.100}")
    edges = [0, *ends.astype(np.int64).tolist()]
    if edges != sorted(edges):
        raise InvalidInputError(f"meta/episode_ends must rise from 0, got {ends!r:.100}")

    def checked(name: str, column: Any) -> Any:
        if column.shape[0] == edges[-1]:
            return column
        fault = f"meta/episode_ends counts {edges[-1]:,} rows, but data/{name} has {column.shape[0]:,}"
        return unreadable((edges[-1], *column.shape[1:]), fault)

    def read(index: int) -> DataPart:
        rows = rows_of(data, edges[index], edges[index + 1] - edges[index])
        return DataPart(rows, f"episode {index}", episode=True, layout="Diffusion Policy")

    data = map_named(checked, data)
    return of_episodes(format, range(len(ends)), read)


def part_of(group: Mapping[str, Any]) -> DataPart:
    """The part that a group holds."""
    members = dict(group)
    settings = {name: each for name, each in members.items() if _is_single_value(each)}
    settings.update(getattr(group, "attributes", {}))
    return DataPart(_columns_of(members, 0), settings=settings)


def _is_single_value(member: Any) -> bool:
    return getattr(member, "shape", True) in ((), None)


def _columns_of(group: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """A group's columns, without single values and `metadata`, which describe the file as a whole."""
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"the groups are nested more than {MAX_DEPTH} levels deep")
    columns = {}
    for name in group:
        if name.lower() == "metadata" or _is_single_value(member := group[name]):
            continue
        if not isinstance(member, Mapping):
            columns[name] = member
        elif inner := _columns_of(member, depth + 1):
            columns[name] = inner
    return columns


def _episode_names(group: Mapping[str, Any]) -> list[str]:
    matches = [match for match in map(_EPISODE.fullmatch, group) if match and isinstance(group[match[0]], Mapping)]
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _refuse_other_rows(holder: Mapping[str, Any], names: Sequence[str]) -> None:
    others = [name for name in holder if name.lower() not in ("metadata", "mask") and not _EPISODE.fullmatch(name)]
    others = [name for name in others if not _is_single_value(holder[name])]
    if others:
        raise InvalidInputError(f"the layout is ambiguous: beside episodes such as {names[0]}, it holds {others[:10]}")


def _names_in_split(group: Any, split: str, names: Sequence[str]) -> list[str]:
    masks = _columns_of(group, 0) if isinstance(group, Mapping) else {}
    if not hasattr(masks.get(split), "shape"):
        raise InvalidInputError(f"there is no split {split!r}; the splits are {list(masks)}")
    wanted = {name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in masks[split][:]}
    if missing := sorted(wanted.difference(names)):
        raise InvalidInputError(f"split {split!r} lists {missing[0]}, which the file lacks")
    return [name for name in names if name in wanted]
