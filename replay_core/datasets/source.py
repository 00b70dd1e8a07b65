"""What every reader returns: a dataset as a series of parts."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError

_EPISODE = re.compile(r"(?:demo|episode|ep|traj|trajectory|rollout)[_-]?(\d+)", re.IGNORECASE)


class Part(NamedTuple):
    data: Any  # a nest of columns
    label: str = ""  # for errors; empty if the dataset has one part
    episode: bool | None = False  # whether it is one whole episode; None if only its shapes can tell
    priorities: np.ndarray | None = None
    unfolded: bool = False  # its next observations were made of its one extra observation


@dataclass
class Source:
    format: str
    parts: Callable[[], Iterable[Part]]
    once: bool = False  # an iterator, which cannot be counted before it is loaded
    rows: int | None = None  # these three where they are known without a walk over the parts
    episodes: int | None = None
    fields: Any = None
    optional: tuple[str, ...] = ()  # columns that are read only if asked for


def of_file(format: str, root: Mapping[str, Any], columns_of: Callable[[Any], Any], split: str | None) -> Source:
    """The source for a file of named arrays and groups. `columns_of` makes the nest of columns of a group."""
    holder = root["data"] if isinstance(root.get("data"), Mapping) and _episode_names(root["data"]) else root
    names = _episode_names(holder)
    if not names:
        refuse_split(split)
        return Source(format, lambda: [Part(columns_of(root))])
    others = [name for name in holder if name.lower() not in ("metadata", "mask") and not _EPISODE.fullmatch(name)]
    if others := [name for name in others if getattr(holder[name], "shape", None) != ()]:
        raise InvalidInputError(f"the layout is ambiguous: beside episodes such as {names[0]}, it holds {others[:10]}")
    if split is not None:
        names = _names_in_split(columns_of(root["mask"]) if "mask" in root else {}, split, names)

    def parts() -> Iterator[Part]:
        return (Part(columns_of(holder[name]), name, True) for name in names)

    return Source(format, parts, episodes=len(names))


def _episode_names(group: Mapping[str, Any]) -> list[str]:
    matches = [match for match in map(_EPISODE.fullmatch, group) if match and isinstance(group[match[0]], Mapping)]
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _names_in_split(masks: Mapping[str, Any], split: str, names: Sequence[str]) -> list[str]:
    if split not in masks:
        raise InvalidInputError(f"there is no split {split!r}; the splits are {list(masks)}")
    wanted = {name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in masks[split][:]}
    if missing := sorted(wanted.difference(names)):
        raise InvalidInputError(f"split {split!r} lists {missing[0]}, which the file lacks")
    return [name for name in names if name in wanted]


def refuse_split(split: str | None) -> None:
    if split is not None:
        raise InvalidInputError(f"there is no split {split!r}: only a file of episodes with a mask group has splits")


def holds_rows(name: str, column: Any) -> bool:
    """Single values, and what lies under `metadata`, describe the file as a whole."""
    return name.lower() != "metadata" and getattr(column, "shape", True) not in ((), None)
