"""What a user says about a dataset."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from replay_core.errors import InvalidInputError
from replay_core.limits import check_int


class Offsets(NamedTuple):
    """The rows that hold a step's action and reward, counted from the row of the observation that it starts at."""

    action: int
    reward: int


# In all but the first, an episode's last row holds its final observation and its flags, and starts no step.
ALIGNMENTS = {
    "departure": None,
    "arrival": Offsets(action=1, reward=1),
    "mixed": Offsets(action=0, reward=1),
    "rlds": Offsets(action=0, reward=0),
}


@dataclass
class Options:
    """`open_dataset` describes these."""

    fields: Any = None
    split: str | None = None
    episodes: bool = False
    max_episode_steps: float | None = None
    alignment: str | None = None

    def __post_init__(self) -> None:
        if self.max_episode_steps not in (None, math.inf):
            self.max_episode_steps = check_int("max_episode_steps", self.max_episode_steps)
        if self.alignment not in (None, *ALIGNMENTS):
            raise InvalidInputError(f"alignment must be one of {list(ALIGNMENTS)}, got {self.alignment!r}")

    def names_role(self, role: str) -> bool:
        return isinstance(self.fields, Mapping) and role in self.fields
