"""Finding the episodes in rows, and making steps of them, so that no step joins two episodes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_core.datasets.columns import check_same_columns, leaves_of, map_leaves, row_shapes, take
from replay_core.datasets.steps.chaining import find_jumps
from replay_core.datasets.steps.step_plan import RowChunk, StepPlan
from replay_core.errors import InvalidInputError
from replay_core.writers.env.offline import UNOBSERVED

# By name: obs, action, reward, terminated, truncated, next_obs, first, and perhaps extras and discount.
StepBatch = dict[str, Any]
_HELD = 2  # a row's flags depend on whether the next row ends the episode, which the row after that tells
_MOST_JOINED = 16  # rows; of a longer chunk, only the start is copied


class MarkedRows(NamedTuple):
    """Rows with the episodes that were found. Those from `count` on only show what follows, and come again."""

    rows: RowChunk
    count: int  # type: ignore[assignment]
    first: np.ndarray
    last: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    flagged: np.ndarray  # a flag or the limit says that the episode ends here
    jumps: np.ndarray  # no flag or id does, but the next row does not start at this one's next_obs
    closing: np.ndarray  # the row holds an episode's final observation, and starts no step
    chosen: np.ndarray  # for each of the `count` rows, whether its episode is wanted


class EpisodeSplitter:
    """Finds where episodes start and end, in chunks of rows that follow one another, by the first part's plan.

    Attributes:
        episodes: How many have started.
    """

    _plan: StepPlan

    def __init__(self, chosen: np.ndarray | None, may_jump: bool = True) -> None:
        """`chosen` numbers the episodes that are wanted. Without `may_jump`, flat data is known to have no jumps."""
        self.episodes = 0
        self._chosen = chosen
        self._may_jump = may_jump
        self._shapes: dict[str, Any] | None = None
        self._held: RowChunk | None = None
        self._age = 0  # of the next row in its episode; without a limit, only 0 or 1
        self._has_ended = False  # the last row so far is flagged as an end
        self._is_one_episode = False  # the file or the user says so of the present part
        self._row = 0  # the number of the next row in that part

    def begin(self, plan: StepPlan) -> Iterator[MarkedRows]:
        """Start on a part. Gives the rows that are held back, if it cannot continue them."""
        if self._shapes is None:
            self._plan = plan
            self._shapes = row_shapes(plan.stored)
        else:
            check_same_columns(self._shapes, row_shapes(plan.stored))
        if plan.is_whole or not plan.part.continues:
            yield from self.finish()
        self._is_one_episode = plan.part.episode is True
        self._row = 0

    def split(self, chunks: Iterable[tuple[RowChunk, bool]], closes: bool) -> Iterator[MarkedRows]:
        """Mark what `StepPlan.read` gives. Unless the part `closes` its last episode, its last rows are held back."""
        for rows, is_final in chunks:
            if self._plan.options.alignment == "next_step":
                rows = self._without_resets(rows)
            held, self._held = self._held, None
            if held is not None and len(rows["first"]) <= _MOST_JOINED:
                rows = _join(held, rows)
            elif held is not None:
                yield self._mark(_join(held, take(rows, slice(_HELD))), len(held["first"]))
            ready = len(rows["first"])
            if ready and not (is_final and closes):
                ready = max(ready - _HELD, 0)
                self._held = map_leaves(np.copy, take(rows, slice(ready, None)))  # an iterator may reuse its arrays
            if ready:
                yield self._mark(rows, ready)

    def finish(self) -> Iterator[MarkedRows]:
        """The rows that are held back, as the end of their episode."""
        held, self._held = self._held, None
        self._has_ended = False
        if held is not None:
            yield self._mark(held, len(held["first"]))

    def _without_resets(self, rows: RowChunk) -> RowChunk:
        """Drop each row that follows an end, unless it has a reward, as the first row of the next env's log may."""
        follows_an_end = np.append(self._has_ended, rows["last"][:-1])
        self._has_ended = bool(rows["last"][-1])
        return take(rows, ~follows_an_end | (rows["reward"] != 0))

    def _mark(self, rows: RowChunk, count: int) -> MarkedRows:
        """Find the episodes in the first `count` rows. If that is all rows, the last one ends its episode."""
        plan = self._plan
        flagged = rows["last"].copy()
        flagged[-1] = True
        flagged[:-1] |= rows["first"][1:]
        last = flagged.copy()
        if "episode" in rows:
            last[:-1] |= rows["episode"][1:] != rows["episode"][:-1]
        jumps = np.zeros_like(last)
        if "next_obs" in rows and self._may_jump and not self._is_one_episode:
            jumps[:-1] = find_jumps(rows, ~last[:-1])
            last |= jumps
        starts_episode = self._age == 0
        at_limit = self._count_ages(last, count)
        last |= at_limit
        terminated = rows["terminated"]
        has_only_done = not plan.tells_terminals and "truncated" not in plan.roles
        if has_only_done and self._most_rows > 1:  # so a terminal at the limit is the limit's work
            terminated = terminated & ~at_limit
        if plan.ends_are_terminal:
            terminated = terminated | (last & ~rows["truncated"] & ~at_limit)
        truncated = last & (rows["truncated"] | ~terminated)
        first = np.append(starts_episode, last[:-1])
        closing = self._find_closing(rows, last, terminated)
        chosen = self._choose(first[:count])
        if "next_obs" in rows and self._is_one_episode:
            self._check_chain(rows, chosen & ~last[:count])
        self._row += count
        return MarkedRows(rows, count, first, last, terminated, truncated, flagged | at_limit, jumps, closing, chosen)

    def _check_chain(self, rows: RowChunk, goes_on: np.ndarray) -> None:
        """Refuse a jump inside a whole episode, after any of the first rows that `goes_on`."""
        among = np.zeros(len(rows["first"]), bool)
        among[: len(goes_on)] = goes_on
        jumps = find_jumps(rows, among[:-1], allow_noise=True)
        if jumps.any():
            raise InvalidInputError(
                f"it is one episode, but the next_obs of row {self._row + jumps.argmax()} is not the obs of the next "
                "row, as when rows are shuffled, left out or n-step transitions. Load the rows as they are, without "
                "item=, or make each an episode with max_episode_steps=1. If they are consecutive steps, "
                "fields={'next_obs': None} takes the next row's obs"
            )

    @property
    def _most_rows(self) -> float:
        """The rows of an episode that reaches the time limit."""
        return (self._plan.options.max_episode_steps or math.inf) + (self._plan.alignment != "departure")

    def _count_ages(self, ends: np.ndarray, count: int) -> np.ndarray:
        """Go on to row `count`. Returns which rows reach the time limit."""
        if self._most_rows == math.inf:
            self._age = int(not ends[count - 1])
            return np.zeros_like(ends)
        index = np.arange(len(ends))
        ages = index - np.maximum.accumulate(np.where(np.append(False, ends[:-1]), index, -self._age))
        ages %= int(self._most_rows)
        self._age = int(ages[count]) if count < len(ends) else 0
        return ages == self._most_rows - 1

    def _find_closing(self, rows: RowChunk, last: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        plan = self._plan
        if "next_obs" in rows or (plan.alignment == "departure" and plan.keeps_last_action):
            return np.zeros_like(last)
        if plan.alignment == "departure":
            return last & ~terminated  # a terminal step needs no true successor
        closing = last.copy()
        if plan.alignment == "rlds" and plan.keeps_last_action:
            closing[last] = are_blank(take(rows["action"], last))
        return closing

    def _choose(self, first: np.ndarray) -> np.ndarray:
        before = self.episodes
        self.episodes += int(np.count_nonzero(first))
        return np.ones_like(first) if self._chosen is None else np.isin(np.cumsum(first) + before - 1, self._chosen)

    def make_steps(self, marked: MarkedRows) -> StepBatch:
        """The steps that start at the new rows of the chosen episodes."""
        rows = marked.rows
        starts = marked.chosen & ~marked.closing[: marked.count]
        flags = {"terminated": marked.terminated, "truncated": marked.truncated, "first": marked.first}
        if "next_obs" in rows:
            given = {key: rows[key] for key in ("obs", "action", "reward", "next_obs", "extras") if key in rows}
            return take(given | flags, slice(marked.count) if starts.all() else np.flatnonzero(starts))
        index = np.flatnonzero(starts)
        is_unobserved = marked.last[index]  # its own observation then stands in for the next
        following = index + ~is_unobserved
        ending = np.where(marked.closing[following], following, index)
        action_shift = int(self._plan.alignment == "arrival")  # 1 if it lies in the row that the step leads to
        reward_shift = int(self._plan.alignment in ("arrival", "mixed"))
        shifts = {"obs": 0, "action": action_shift, "extras": action_shift, "reward": reward_shift}
        is_every_row = len(index) == marked.count  # so nothing needs copying
        steps = {
            key: take(rows[key], slice(shift, marked.count + shift) if is_every_row else index + shift)
            for key, shift in shifts.items()
            if key in rows
        }
        steps.update({key: flag[index if key == "first" else ending] for key, flag in flags.items()})
        steps["next_obs"] = take(rows["obs"], following)
        steps["discount"] = np.where(is_unobserved, UNOBSERVED, np.float32(1))
        return steps


def are_blank(nest: Any) -> np.ndarray:
    """Whether each row holds only zeros or NaN."""
    blank = []
    for array in leaves_of(nest).values():
        if array.dtype.kind not in "biufV":
            return np.zeros(len(array), bool)
        blank.append(((array == 0) | (array != array)).all(axis=tuple(range(1, array.ndim))))
    return np.logical_and.reduce(blank)


def _join(held: RowChunk, chunk: RowChunk) -> RowChunk:
    check_same_columns(row_shapes(held), row_shapes(chunk))
    return map_leaves(lambda before, after: np.concatenate([before, after]), held, chunk)
