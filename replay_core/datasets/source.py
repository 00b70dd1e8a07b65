"""What every reader returns: a dataset as a series of parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec.kinds import Transitions


class DataPart(NamedTuple):
    """A file, an episode or a batch.

    A column costs nothing until it is sliced, and a load slices only those that it wants.
    """

    data: Any  # a nest of columns
    label: str = ""  # for errors; empty if the dataset has one part
    episode: bool | None = False  # whether it is one whole episode; None if it probably is
    continues: bool = True  # whether its first row may belong to the episode that the part before left open
    priorities: np.ndarray | None = None
    layout: str | None = None  # the name of its layout, if the reader knows it
    settings: Mapping[str, Any] = {}  # its group's single values and attributes, which hold no rows
    rows: int | None = None  # as the dataset's metadata counts them; a part with another number of actions is refused

    def within(self, label: str) -> "DataPart":
        """This part, labelled as lying in the file or part that has this label."""
        return self._replace(label=": ".join(filter(None, [label, self.label])))


@dataclass
class DataSource:
    """A dataset, as its reader found it.

    Attributes:
        parts: Walks over the dataset. A load calls it twice: to check everything, and to insert.
        only: The part, if there is known to be just one.
        once: It is an iterator, so `parts` can be called only once.
        rows: As the metadata counts them, or None. A dataset whose parts hold another number is refused.
        episodes: The same for episodes. If it is given, each part is one episode, perhaps an empty one.
        choose: Goes with `episodes`. It gives the source of only some, without touching the others, and gets their
            places in `range(episodes)`, sorted and distinct.
        fields: The `Field`s of a row, where the first part would not tell them.
        partition_keys: Columns that only a folder's paths hold. Rows leave out those that the table's signature lacks.
        returns: The n and gamma of an export of transitions, if its table knew them.
        packed: The `PackedReader` of a packed export.
        steps: The `ExportedSteps` of an export of a table of steps.
    """

    format: str
    parts: Callable[[], Iterable[DataPart]]
    only: DataPart | None = None
    once: bool = False
    rows: int | None = None
    episodes: int | None = None
    choose: Callable[[Sequence[int]], "DataSource"] | None = None
    fields: Any = None
    partition_keys: tuple[str, ...] = ()
    returns: Transitions | None = None
    packed: Any = None
    steps: Any = None


def of_one_part(format: str, part: DataPart) -> DataSource:
    return DataSource(format, lambda: [part], only=part)


def of_episodes(format: str, keys: Sequence[Any], read: Callable[[Any], DataPart]) -> DataSource:
    """The source that has an episode for each key."""

    def choose(places: Sequence[int]) -> DataSource:
        return of_episodes(format, [keys[place] for place in places], read)

    return DataSource(format, lambda: map(read, keys), episodes=len(keys), choose=choose)


def refuse_split(split: str | None) -> None:
    if split is not None:
        raise InvalidInputError(f"there is no split {split!r}: only a file of episodes with a mask group has splits")


def check_count(what: str, promised: int | None, found: int) -> None:
    """Hold a dataset to its own metadata."""
    if promised is not None and promised != found:
        raise InvalidInputError(f"its metadata counts {promised:,} {what}, but it holds {found:,}")
