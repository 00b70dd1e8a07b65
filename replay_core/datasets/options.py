"""What a user says about a dataset."""

import math
from collections.abc import Container, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.spec.arrays import to_numpy

# What each alignment means. In the last three, an episode's last row holds its final observation and its flags, and
# starts no step.
ALIGNMENTS = {
    "departure": "a row's action was taken from its observation",
    "next_step": "a row's action was taken from its observation, but the row after an end is a reset",
    "arrival": "a row's action and reward led to its observation",
    "mixed": "a row's reward led to its observation, and its action was taken from it",
    "rlds": "a row's action was taken from its observation, and an episode's last row holds only the final one",
}


@dataclass
class OpenOptions:
    """The options of `open_dataset`. `episodes` ends up as a bool, and the numbers that it had as `chosen`."""

    fields: Any = None
    split: str | None = None
    episodes: Any = False
    max_episode_steps: float | None = None
    alignment: str | None = None
    chosen: np.ndarray | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.max_episode_steps not in (None, math.inf):
            self.max_episode_steps = check_int("max_episode_steps", self.max_episode_steps)
        if self.alignment not in (None, *ALIGNMENTS):
            raise InvalidInputError(f"alignment must be one of {list(ALIGNMENTS)}, got {self.alignment!r}")
        if self.episodes is not None and not isinstance(self.episodes, (bool, np.bool_)):
            self.chosen = _episode_numbers(self.episodes)
            self.episodes = False

    def names_role(self, role: str) -> bool:
        return isinstance(self.fields, Mapping) and role in self.fields

    @property
    def ends_are_terminal(self) -> bool:
        return self.names_role("terminated") and self.fields["terminated"] is True

    def named(self, roles: Container[str]) -> dict[str, Any]:
        """Those of these roles that `fields` names."""
        given = self.roles if isinstance(self.fields, Mapping) else {}
        return {role: paths for role, paths in given.items() if role in roles}

    @property
    def roles(self) -> Any:
        """`fields`, with nothing but paths."""
        if self.ends_are_terminal:
            return {role: paths for role, paths in self.fields.items() if role != "terminated"}
        return self.fields


def _episode_numbers(given: Any) -> np.ndarray:
    """The numbers that `episodes=` gives, checked and sorted."""
    numbers = to_numpy(list(given) if isinstance(given, (range, Set, Iterator)) else given, "episodes")
    if not numbers.size:
        raise InvalidInputError("episodes= names no episode")
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or numbers.min() < 0:
        raise InvalidInputError(
            f"episodes must be True, False, or a list of episodes' numbers from 0 on, got {given!r:.100}"
        )
    distinct, counts = np.unique(numbers, return_counts=True)
    if counts.max() > 1:
        raise InvalidInputError(f"episodes= names episode {distinct[counts.argmax()]} more than once")
    return distinct
