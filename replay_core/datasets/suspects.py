"""Columns that have no role, and yet look as if they marked episodes."""

import re
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.datasets.flags import Chunk

# Patterns for a name's words, in lower case and joined by spaces, each with the role that the column may have.
_NAMES = (
    (r"\b(act|action|reward|return|obs|observation|prob|value|length|len|pos|position|effector|goal)s?\b", None),
    (r"^(next )?(t|(time ?)?steps?|frame|(step|frame) (id|idx|index|count|num|number)|elapsed steps)$", "counter"),
    (r"^(episode|eps?|traj|trajectory|demo|rollout|game|env|run)( ?(id|idx|index|num|number|no)s?)?$", "episode"),
    (r"\b(trunc\w*|time ?outs?|time ?limits?|timed out)\b", "truncated"),
    (r"\b(not ?\w+|non ?terminals?|masks?|discounts?|cont|continues?|continuation|alive|valids?)\b", "not_done"),
    (r"\b(firsts?|starts?|begins?|init|resets?|new|step type)\b", "first"),
    (r"\b(term\w*|dead|death|died|over|absorbing)\b", "terminated"),
    (r"\b(dones?|d|last|ends?|ended|final|finished|boundary|boundaries|eoe|stop)\b", "done"),
)
_MOST_FLAG_VALUES = 3  # as in a step type


def _likely_role(path: str) -> str | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.rpartition("/")[2])
    words = " ".join(re.findall(r"[a-z]+", name.lower()))
    return next((role for pattern, role in _NAMES if re.search(pattern, words)), None)


class Suspect:
    """Watches one column go by. It is cleared if it tells nothing beyond the episodes that were found."""

    def __init__(self, path: str, role: str, is_watched: bool) -> None:
        """A column is not watched if it cannot be read beside the steps."""
        self.path = path
        self.is_watched = is_watched
        self._role = role
        self._explanations: set[str] | None = None  # those that have held so far
        self._values: set[Any] = set()

    def watch(self, rows: Chunk, ends: np.ndarray, first: np.ndarray, count: int, tells_terminals: bool) -> None:
        values = rows["suspects"][self.path].reshape(-1)
        inside = np.flatnonzero(~ends[:count])
        holding = set()
        if self._role == "counter":
            if values.dtype.kind not in "iuf" or (values[inside + 1] >= values[inside]).all():
                holding.add("it never falls within an episode")
        elif self._role == "episode":
            if (values[inside + 1] == values[inside]).all():
                holding.add("it is constant within each episode")
        elif values.dtype.kind in "biuf":
            if len(self._values) <= _MOST_FLAG_VALUES:
                self._values.update(np.unique(values[:count])[: _MOST_FLAG_VALUES + 1].tolist())
            flags = {"terminated": rows["terminated"], "first": first}
            if tells_terminals:
                flags["truncated"] = ends & (rows["truncated"] | ~rows["terminated"])
                flags["ends"] = ends
                flags["marked ends"] = rows["terminated"] | rows["truncated"]
            is_set = values[:count] != 0
            if self._role == "not_done":
                is_set = ~is_set
            if self._role == "truncated":
                flags = {"truncated": ends & (rows["truncated"] | ~rows["terminated"]), "marked": rows["truncated"]}
            holding = {name for name, flag in flags.items() if np.array_equal(is_set, flag[:count])}
            if not is_set.any():
                holding.add("it is never set")
        else:
            holding.add("it is text")
        self._explanations = holding if self._explanations is None else self._explanations & holding

    def warning(self) -> str | None:
        if self.is_watched:
            is_measurement = len(self._values) > _MOST_FLAG_VALUES and self._role != "not_done"
            if self._explanations is None or self._explanations or is_measurement:
                return None
        ignoring = f"fields={{'ignore': {self.path!r}}}"
        if not self.is_watched or self._role == "counter":
            return (
                f"column {self.path!r} looks as if it marked episodes, but in a way that is not read. Give each "
                f"episode as a batch with episodes=True, or leave the column out with {ignoring}"
            )
        return (
            f"column {self.path!r} looks as if it marked episodes, and not as they were read. "
            f"Give it a role, as in fields={{{self._role!r}: {self.path!r}}}, or leave it out with {ignoring}"
        )


def find_suspects(unused: dict[str, Any], rows: int, is_episode: bool, tells_terminals: bool) -> list[Suspect]:
    """In a whole episode only the kind of its end is open. If no column tells terminals, any flag may."""
    suspects = []
    for path, column in unused.items():
        if not columns.has_one_value_a_row(column):
            continue
        role = _likely_role(path)
        is_watched = column.shape[0] == rows and not columns.fault_of(column)
        if role is None and is_watched and not tells_terminals and columns.first_row(column).dtype == bool:
            role = "terminated"
        if is_episode and (role in ("counter", "episode", "first") or (tells_terminals and role != "truncated")):
            continue
        if role is not None:
            suspects.append(Suspect(path, role, is_watched))
    return suspects
