"""What HDF5 and `.npz` files share: named arrays in groups, perhaps with a group for each episode."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from replay_core.datasets.source import Part, Source, refuse_split
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_DEPTH

_EPISODE = re.compile(r"(?:demo|episode|ep|traj|trajectory|rollout)[_-]?(\d+)", re.IGNORECASE)


def source_of(format: str, root: Mapping[str, Any], split: str | None) -> Source:
    """A group is a mapping of columns and groups, and may have `attributes`."""
    holder = root
    if isinstance(root.get("data"), Mapping) and _episode_names(root["data"]):
        holder = root["data"]
    names = _episode_names(holder)
    if not names:
        refuse_split(split)
        return Source(format, lambda: [_part_of(root)])
    _refuse_other_rows(holder, names)
    if split is not None:
        names = _names_in_split(root.get("mask"), split, names)

    def parts() -> Iterator[Part]:
        for name in names:
            yield _part_of(holder[name])._replace(label=name, episode=True)

    return Source(format, parts, episodes=len(names))


def _part_of(group: Mapping[str, Any]) -> Part:
    members = dict(group)
    settings = {name: each for name, each in members.items() if _is_single_value(each)}
    settings.update(getattr(group, "attributes", {}))
    return Part(_columns_of(members, 0), settings=settings)


def _is_single_value(member: Any) -> bool:
    return getattr(member, "shape", True) in ((), None)


def _columns_of(group: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """Single values, and what lies under `metadata`, describe the file as a whole."""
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
