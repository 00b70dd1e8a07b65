"""Recognising episodes in rows, so that no step joins two of them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay_core.datasets.columns import count_rows, leaves_of, map_leaves, read_chunks
from replay_core.errors import InvalidInputError, warn

Steps = dict[str, Any]  # obs, action, reward, terminated, truncated, next_obs, first, and perhaps extras
_HELD = 2  # a row's flags depend on whether the next row ends the episode, which the row after that tells


def clean_rows(roles: dict[str, Any], episode: bool | None, limit: float | None) -> Iterator[Steps]:
    """Chunks of one part, with boolean flags and native arrays. `starts` marks a part that is a whole episode."""
    is_whole = episode is not False
    bounded = is_whole or {"truncated", "episode", "next_obs"} & roles.keys() or limit is not None
    if not bounded and not {"done", "terminated"} <= roles.keys():
        raise InvalidInputError(
            "the layout is ambiguous: with no timeouts or next_obs column, nothing shows where a time limit ended an "
            "episode. Give max_episode_steps= (inf if there was no limit), or episodes=True if each batch is one"
        )
    total, offset = count_rows(roles), 0
    for chunk in read_chunks(roles):
        rows = map_leaves(_native, chunk)
        index = np.arange(offset, offset + count_rows(rows))
        terminated, truncated, done = (_flags(rows, role, index) for role in ("terminated", "truncated", "done"))
        if "terminated" in roles:
            truncated = truncated | (done & ~terminated)
        else:
            terminated = done & ~truncated  # `done` is also set by a time limit
        if is_whole:
            last = index == total - 1
            if episode is None and (early := (terminated | truncated) & ~last).any():
                raise InvalidInputError(
                    "the layout is ambiguous: it has one more observation than actions, as an episode does, but row "
                    f"{index[early.argmax()]} ends an episode. Split it there, or give episodes=True"
                )
            terminated, truncated = terminated & last, (truncated | ~terminated) & last
        rows.update(terminated=terminated, truncated=truncated, starts=(index == 0) & is_whole)
        rows["reward"] = _scalars(rows["reward"], "reward") if "reward" in rows else np.zeros(len(index), np.float32)
        if "episode" in rows:
            rows["episode"] = _scalars(rows["episode"], "episode", "biufOUS")
        offset += len(index)
        yield rows


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _scalars(column: Any, role: str, kinds: str = "biufV") -> np.ndarray:
    if not isinstance(column, np.ndarray):
        raise InvalidInputError(f"{role} must be one column, but it is a group of {list(leaves_of(column))}")
    if column.size != len(column) or column.dtype.kind not in kinds:
        raise InvalidInputError(
            f"{role} must be one number for each row, but its rows have shape {column.shape[1:]} and dtype "
            f"{column.dtype}; steps of several environments must come one environment after another"
        )
    return column.reshape(-1)


def _flags(rows: Steps, role: str, index: np.ndarray) -> np.ndarray:
    if role not in rows:
        return np.zeros(len(index), bool)
    column = _scalars(rows.pop(role), role)
    if column.dtype != bool and (bad := (column != 0) & (column != 1)).any():
        raise InvalidInputError(f"{role} must be 0 or 1, but row {index[bad.argmax()]} is {column[bad.argmax()]}")
    return column.astype(bool, copy=False)


class Splitter:
    """Turns clean rows into steps in which each episode's last one is flagged."""

    def __init__(self, name: str, limit: float | None) -> None:
        self._name, self._limit = name, math.inf if limit is None else limit
        self._age = 0  # of the next row to go out, in its episode
        self._rows = self._breaks = 0

    def split(self, chunks: Iterable[Steps]) -> Iterator[tuple[Steps, int]]:
        """Steps, each batch with the number of rows that it used up."""
        held: Steps | None = None
        for chunk in chunks:
            if held is not None and chunk["starts"][0]:
                yield self._emit(held, len(held["starts"]))
                held = None
            rows = chunk if held is None else _join(held, chunk)
            ready = max(len(rows["starts"]) - _HELD, 0)
            held = _rows_from(rows, ready)
            if ready:
                yield self._emit(rows, ready)
        if held is not None:
            yield self._emit(held, len(held["starts"]))
        if self._breaks > max(self._rows // 2, 1):
            warn(
                f"{self._name}: in {self._breaks} of {self._rows} rows next_obs is not the next row's obs, so each "
                "ends an episode, as truncated. Shuffled or interleaved transitions are better loaded without item="
            )

    def _emit(self, rows: Steps, count: int) -> tuple[Steps, int]:
        """The first `count` rows. If that is all of them, the last one ends its episode."""
        ends, first = self._ends(rows, count)
        terminated = rows["terminated"]
        truncated = ends & (rows["truncated"] | ~terminated)
        steps: Steps = {key: rows[key] for key in ("obs", "action", "reward", "next_obs", "extras") if key in rows}
        steps.update(terminated=terminated, truncated=truncated, first=first)
        if "next_obs" in rows:
            return map_leaves(lambda array: array[:count], steps), count
        # A terminal step needs no true successor. A cut one has none: its observation closes the step before it.
        cut = ends & ~terminated
        truncated[:-1] |= cut[1:] & ~first[1:]
        kept = np.flatnonzero(~cut[:count])
        following = map_leaves(lambda array: array[kept + ~ends[kept]], rows["obs"])
        return {**map_leaves(lambda array: array[kept], steps), "next_obs": following}, count

    def _ends(self, rows: Steps, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Which rows end an episode, and which start one."""
        total = len(rows["starts"])
        ends = rows["terminated"] | rows["truncated"]
        ends[-1] = True
        if "episode" in rows:
            ends[:-1] |= rows["episode"][1:] != rows["episode"][:-1]
        if "next_obs" in rows:
            breaks = ~ends[:-1] & _jumps(rows["obs"], rows["next_obs"])
            ends[:-1] |= breaks
            self._rows, self._breaks = self._rows + count, self._breaks + int(breaks[:count].sum())
        index = np.arange(total)
        ages = index - np.maximum.accumulate(np.where(np.append(False, ends[:-1]), index, -self._age))
        if self._limit < math.inf:
            ages %= int(self._limit)
            ends |= ages == self._limit - 1
        self._age = int(ages[count]) if count < total else 0
        return ends, ages == 0


def _rows_from(rows: Steps, start: int) -> Steps:
    return map_leaves(lambda array: array[start:].copy(), rows)  # an iterator may reuse its arrays


def _join(held: Steps, chunk: Steps) -> Steps:
    shapes = [{name: array.shape[1:] for name, array in leaves_of(rows).items()} for rows in (held, chunk)]
    if shapes[0] != shapes[1]:
        before, after = (dict(a.items() - b.items()) for a, b in (shapes, shapes[::-1]))
        raise InvalidInputError(f"the columns change from one batch to the next: from {before} to {after}")
    return map_leaves(lambda before, after: np.concatenate([before, after]), held, chunk)


def _jumps(obs: Any, next_obs: Any) -> np.ndarray:
    """For each row but the last: whether the next row starts elsewhere than this one ended."""
    jumps = np.zeros((), bool)
    for start, end in zip(leaves_of(obs).values(), leaves_of(next_obs).values()):
        start, end = start[1:], end[:-1]
        if start.dtype.kind == end.dtype.kind == "f":
            coarser = min(start.dtype, end.dtype, key=lambda dtype: dtype.itemsize)
            start, end = start.astype(coarser, copy=False), end.astype(coarser, copy=False)
        differs = start != end
        if start.dtype.kind in "fcV":
            differs &= (start == start) | (end == end)  # NaN follows NaN
        jumps = jumps | differs.any(axis=tuple(range(1, differs.ndim)))
    return jumps
