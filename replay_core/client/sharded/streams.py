"""Which shard has each stream of steps, when a stream moves, and how it ends on the shard that it leaves.

A stream stays at home while that shard is up. Otherwise it goes to a stand-in, and returns when its home does. A shard
that it leaves is sent an `EpisodeEnd`, or the steps there that wait for their horizon would wait for ever.
Nothing here knows the form in which steps travel.
"""

from typing import Any

import numpy as np

from replay_core.storage.steps.rows import EpisodeEnd

_NOWHERE = -1


def choose_shards(homes: np.ndarray, up: list[int], count: int) -> np.ndarray:
    """The shard for each home, which is any number. Those of a shard that is down are spread over the rest."""
    shards = homes % count
    if len(up) == count:
        return shards
    return np.where(np.isin(shards, up), shards, np.array(up)[homes // count % len(up)])


class StreamPlaces:
    """How far one writer's streams in one table have come on each shard.

    A position is that of an observation, as in an `EpisodeEnd`. An end does nothing on a shard that has passed it, so
    it may arrive late or twice.
    """

    def __init__(self, shards: int) -> None:
        self._names = np.empty(0, np.int64)  # ascending; the other two have a column for each
        self._reached = np.empty((shards, 0), np.int64)  # _NOWHERE once the shard has been sent its end
        self._open_from = np.empty(0, np.int64)  # a shard that has not come so far has the stream no more

    def describe(self) -> dict[str, Any]:
        """As JSON."""
        return {"names": self._names.tolist(), "reached": self._reached.tolist(), "open_from": self._open_from.tolist()}

    def resume(self, described: dict[str, Any]) -> None:
        """The inverse of `describe`."""
        self._names = np.array(described["names"], np.int64)
        self._reached = np.array(described["reached"], np.int64)
        self._open_from = np.array(described["open_from"], np.int64)

    def note_steps(self, shard: int, names: np.ndarray, reached: np.ndarray) -> None:
        """Note that the shard has been given steps of these streams, which lead to these positions."""
        columns = self._columns(names)
        np.maximum.at(self._reached[shard], columns, reached)
        np.maximum.at(self._open_from, columns, reached)

    def note_ends(self, ends: np.ndarray) -> None:
        """Note that the writer has cut these episodes off."""
        columns = self._columns(ends["stream"])
        np.maximum.at(self._open_from, columns, ends["position"] + 1)

    def due_ends(self) -> dict[int, np.ndarray]:
        """The ends that each shard is to be sent, until `confirm`. Ask only when all steps so far have been noted."""
        is_due = (self._reached != _NOWHERE) & (self._reached < self._open_from)
        due = {}
        for shard in np.flatnonzero(is_due.any(axis=1)).tolist():
            ends = due[shard] = np.empty(np.count_nonzero(is_due[shard]), EpisodeEnd.dtype)
            ends["stream"] = self._names[is_due[shard]]
            ends["position"] = self._reached[shard, is_due[shard]]
        return due

    def confirm(self, shard: int, ends: np.ndarray) -> None:
        self._reached[shard, self._columns(ends["stream"])] = _NOWHERE

    def _columns(self, names: np.ndarray) -> np.ndarray:
        columns = self._names.searchsorted(names)
        if len(self._names) and (self._names.take(columns, mode="clip") == names).all():
            return columns
        new = np.setdiff1d(names, self._names)
        places = self._names.searchsorted(new)
        self._names = np.insert(self._names, places, new)
        self._reached = np.insert(self._reached, places, _NOWHERE, axis=1)
        self._open_from = np.insert(self._open_from, places, 0)
        return self._names.searchsorted(names)
