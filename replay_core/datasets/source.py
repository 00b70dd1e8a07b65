"""What every reader returns: a dataset as a series of parts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError


class Part(NamedTuple):
    """A file, an episode or a batch."""

    data: Any  # a nest of columns
    label: str = ""  # for errors; empty if the dataset has one part
    episode: bool | None = False  # whether it is one whole episode; None if it probably is
    continues: bool = True  # whether its first row may belong to the episode that the part before left open
    priorities: np.ndarray | None = None
    layout: str | None = None  # the name of its layout, if the reader knows it
    settings: Mapping[str, Any] = {}  # its group's single values and attributes, which hold no rows

    def within(self, label: str) -> "Part":
        """As a part of the file or part that has this label."""
        return self._replace(label=": ".join(filter(None, [label, self.label])))


@dataclass
class Source:
    format: str
    parts: Callable[[], Iterable[Part]]
    once: bool = False  # an iterator, which cannot be counted before it is loaded
    rows: int | None = None  # this and the next two where they are known without a walk over the parts
    episodes: int | None = None
    fields: Any = None
    packed: Any = None  # the `PackedReader` of a packed export
    steps: Any = None  # for the export of a table of steps, an `ExportedSteps`


def refuse_split(split: str | None) -> None:
    if split is not None:
        raise InvalidInputError(f"there is no split {split!r}: only a file of episodes with a mask group has splits")
