"""A dataset that is open, and not yet loaded."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_core.datasets import columns, opening, roles
from replay_core.datasets.faults import naming
from replay_core.datasets.source import Part
from replay_core.datasets.steps import Splitter, Steps, clean_rows
from replay_core.errors import ClosedError, InvalidInputError
from replay_core.limits import check_int


class Dataset:
    """What `open_dataset` returns, and `load` takes. It keeps its file open until `close`.

    Attributes:
        name: The path, for a file.
        format: "arrays", "batches", "npy", "npz", "hdf5", "parquet", "minari" or "export".
    """

    def __init__(
        self,
        source: Any,
        *,
        fields: Any = None,
        split: str | None = None,
        episodes: bool = False,
        max_episode_steps: float | None = None,
    ) -> None:
        if max_episode_steps not in (None, math.inf):
            max_episode_steps = check_int("max_episode_steps", max_episode_steps)
        self.name, self._mapping, self._episodes = opening.name_of(source), fields, episodes
        self._limit, self._spent, self._closed = max_episode_steps, False, False
        with contextlib.ExitStack() as stack, naming(self.name):
            self._source = opening.open_source(source, split, stack)
            self._stack = stack.pop_all()
        self.format = self._source.format
        self._iterator = iter(self._source.parts()) if self._source.once else None
        self._peeked: list[Part] = []

    @functools.cached_property
    def num_rows(self) -> int | None:
        """The number of rows, or steps. None for an iterator."""
        with naming(self.name):
            return self._count(as_steps=False)

    @functools.cached_property
    def num_episodes(self) -> int | None:
        """None for an iterator, or if the rows do not read as steps. Counting those of a flat file reads it."""
        if self._source.once or self._source.episodes is not None:
            return self._source.episodes
        try:
            return sum(int(steps["first"].sum()) for steps, _ in self._steps())
        except InvalidInputError:
            return None

    @functools.cached_property
    def fields(self) -> Any:
        """A nest of `Field`s: the shape and dtype of each column in one row. None if the dataset has no batches."""
        if self._source.fields is not None:
            return self._pick(self._source.fields)
        with naming(self.name):
            if self._iterator is not None and not self._peeked:
                self._peeked = [part for _, part in zip(range(1), self._iterator)]
            for part in self._peeked if self._source.once else self._parts():
                with _within(part):
                    return columns.fields_of(self._pick(self._unfold(part).data))
        return None

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        rows = self.__dict__.get("num_rows")
        return f"<replay_core.Dataset {self.name!r}: {self.format}{'' if rows is None else f', {rows} rows'}>"

    def _parts(self) -> Iterator[Part]:
        if self._closed or self._spent:
            raise ClosedError(f"{self.name} is closed" if self._closed else "the dataset's iterator was already read")
        self._spent = self._source.once
        yield from self._peeked
        yield from self._source.parts() if self._iterator is None else self._iterator

    def _unfold(self, part: Part) -> Part:
        """With columns of one length. `episode` stays None only where an extra observation suggests an episode."""
        episode = True if self._episodes else part.episode
        unfolded = None if episode is False else roles.unfold_final_obs(part.data, self._mapping)
        if unfolded is None:
            return part._replace(episode=bool(episode))
        return part._replace(data=unfolded, episode=episode, unfolded=True)

    def _pick(self, data: Any) -> Any:
        if self._mapping is not None:
            data = columns.select(data, self._mapping)
        elif self._source.optional:
            data = {key: value for key, value in data.items() if key not in self._source.optional}
        return _readable(data)

    def _roles(self, part: Part) -> dict[str, Any]:
        mapping = roles.with_next_obs(self._mapping, part.data) if part.unfolded else self._mapping
        return _readable(roles.assign(part.data, mapping))

    def _count(self, as_steps: bool) -> int | None:
        """Counting also checks every part's columns."""
        if self._source.once or self._source.rows is not None:
            return self._source.rows
        total = 0
        for part in self._parts():
            with _within(part):
                part = self._unfold(part)
                total += columns.count_rows(self._roles(part) if as_steps else self._pick(part.data))
        return total

    def _rows(self, priority_column: str | None = None) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Chunks of rows, each with the priorities that the dataset has for it."""
        for part in self._parts():
            with _within(part):
                data = self._unfold(part).data
                picked = self._pick(data)
                priorities = part.priorities if priority_column is None else columns.find(data, priority_column)
                if priority_column is not None and self._mapping is None:
                    picked = columns.without(picked, priorities)
                if priorities is None:
                    yield from ((chunk, None) for chunk in columns.read_chunks(picked))
                else:
                    for chunk in columns.read_chunks({"data": picked, "priorities": priorities}):
                        yield chunk["data"], chunk["priorities"]

    def _steps(self) -> Iterator[tuple[Steps, int]]:
        def chunks() -> Iterator[Steps]:
            for part in self._parts():
                with _within(part):
                    part = self._unfold(part)
                    yield from clean_rows(self._roles(part), part.episode, self._limit)

        return Splitter(self.name, self._limit).split(chunks())


def _within(part: Part) -> contextlib.AbstractContextManager[None]:
    return naming(part.label) if part.label else contextlib.nullcontext()


def _readable(data: Any) -> Any:
    for column in columns.leaves_of(data).values():
        getattr(column, "refuse_pickle", bool)()
    return data


def open_dataset(
    source: Any,
    *,
    fields: Any = None,
    split: str | None = None,
    episodes: bool = False,
    max_episode_steps: float | None = None,
) -> Dataset:
    """Look at a dataset before loading it.

    Args:
        source: Nested arrays or tensors; a list or iterator of batches or episodes; a Minari dataset or its id; or the
            path of an .npz, .npy, HDF5 or Parquet file, of a folder of Parquet files, or of a Minari folder.
        fields: Names for columns, as in `{"obs": "state", "goal": "infos/goal"}`. Rows hold just these. For episodes,
            they overrule the usual spellings of obs, action, reward, terminated, truncated, done, next_obs, episode
            and extras.
        split: The name of a list of episodes under a robomimic file's `mask`.
        episodes: Each batch of an iterator, or each file, is one whole episode.
        max_episode_steps: The time limit, for data that does not mark where it struck; `math.inf` if there was none.
    """
    dataset = Dataset(source, fields=fields, split=split, episodes=episodes, max_episode_steps=max_episode_steps)
    with contextlib.ExitStack() as stack:
        stack.enter_context(dataset)
        _ = dataset.num_rows, dataset.fields  # a bad file is refused here, not at some later look
        stack.pop_all()
    return dataset
