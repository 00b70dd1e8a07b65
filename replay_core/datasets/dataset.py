"""A dataset that is open, and not yet loaded."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_core.datasets import columns, opening
from replay_core.datasets.faults import naming
from replay_core.datasets.options import OpenOptions
from replay_core.datasets.reading import DatasetReader
from replay_core.datasets.steps import summary
from replay_core.datasets.steps.roles import ROLES
from replay_core.errors import ClosedError, InvalidInputError, printable


class Dataset:
    """An open dataset: what `open_dataset` returns, and `load` takes. It keeps its file open until `close`.

    Printing it shows how it is read, as `describe` does.

    Attributes:
        name: The path, for a file.
        format: "arrays", "batches", "npy", "npz", "hdf5", "parquet", "arrow", "zarr", "tensordict", "lerobot",
            "minari" or "export".
    """

    def __init__(
        self,
        source: Any,
        *,
        fields: Any = None,
        split: str | None = None,
        episodes: bool | Iterable[int] | None = False,
        max_episode_steps: float | None = None,
        alignment: str | None = None,
    ) -> None:
        options = OpenOptions(fields, split, episodes, max_episode_steps, alignment)
        self.name = opening.name_of(source)
        with contextlib.ExitStack() as stack, naming(self.name):
            opened = opening.open_source(source, split, stack)
            self._reader = DatasetReader(self.name, opened, options)
            self._stack = stack.pop_all()
        self.format = opened.format

    @functools.cached_property
    def layout(self) -> str:
        """The name of the layout that was recognised, such as "D4RL", or "plain columns"."""
        if self._reader.source.steps is not None:
            return "exported steps"
        with naming(self.name):
            return self._reader.layout.name

    @functools.cached_property
    def num_rows(self) -> int | None:
        """The number of rows, or steps. None for an iterator."""
        source = self._reader.source
        with naming(self.name):
            if self._reader.chosen is None and source.rows is not None:
                return source.rows
            return self._reader.count_rows()

    @functools.cached_property
    def num_episodes(self) -> int | None:
        """The number of episodes, which `episodes=` numbers from 0. Counting those of a flat file reads its flags.

        None for an iterator, and if the rows do not show their episodes.
        """
        reader = self._reader
        source = reader.source
        if reader.chosen is not None:
            return len(reader.chosen)
        if source.once or source.episodes is not None:
            return source.episodes
        if source.steps is not None:
            return source.steps.measure(source.parts(), None)[0]
        try:
            _ = reader.layout
            reader = copy.copy(reader)  # it reads as with `episodes=[...]`; rewards make no difference
            fields = {**reader.options.named(ROLES), "reward": None}
            reader.options = dataclasses.replace(reader.options, fields=fields, chosen=np.zeros(1, int))
            return reader.audit().counts["starts"]
        except InvalidInputError:
            return None

    @functools.cached_property
    def fields(self) -> Any:
        """A nest of `Field`s: the shape and dtype of each column in one row. None if the dataset has no batches."""
        with naming(self.name):
            return self._reader.row_fields()

    def describe(self) -> str:
        """How `load` would read this with `item=`: the layout, each role's column, the counts and the first steps.

        It reads the whole dataset once, but of an iterator only the first batch.
        """
        heading = f"{self.name}: {self.format}"
        with contextlib.suppress(InvalidInputError):  # the rows may make steps, although they are no items
            if self.num_rows is not None:
                heading += f", {self.num_rows:,} rows"
        try:
            lines = self._describe_steps()
        except InvalidInputError as error:
            lines = [*self._describe_columns(), ("no steps", str(error))]
        width = max(len(label) for label, _ in lines)
        return "\n".join(map(printable, [heading, *(f"  {label:{width}}  {text}" for label, text in lines)]))

    def _describe_steps(self) -> list[tuple[str, str]]:
        if self._reader.source.steps is not None:  # an export's rows have no roles to find
            return [*self._describe_columns(), ("counts", f"{self.num_rows:,} steps in {self.num_episodes:,} episodes")]
        audit = self._reader.audit()
        return summary.describe(audit, self._reader.steps(audit, peek=True))

    def _describe_columns(self) -> list[tuple[str, str]]:
        fields = columns.leaves_of(self.fields).items()
        return [("layout", self.layout), *(("column", f"{name or 'data'}  {field}") for name, field in fields)]

    def _describe_load(self) -> str:
        """The last load, in short."""
        audit = self._reader.loaded
        if audit is None or not audit.counts["rows"]:
            return f"read as {self.layout}: each row is an item"
        return summary.in_short(audit)

    def close(self) -> None:
        """Close the dataset's file. The end of a `with` block does so too."""
        self._reader.is_closed = True
        self._stack.close()

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        try:
            return self.describe()
        except (ClosedError, InvalidInputError):
            return f"<replay_core.Dataset {self.name!r}: {self.format}>"


def open_dataset(
    source: Any,
    *,
    fields: Any = None,
    split: str | None = None,
    episodes: bool | Iterable[int] | None = False,
    max_episode_steps: float | None = None,
    alignment: str | None = None,
) -> Dataset:
    """Look at a dataset before loading it. Printing the result shows how it is read.

    Args:
        source: Nested arrays or tensors; a list or iterator of batches or episodes; a Minari dataset or its id; the
            path of an .npz, .npy, HDF5, Parquet or Arrow file; a list or folder of such files; or a folder that Minari,
            LeRobot or TorchRL wrote.
        fields: Names for columns, as in `{"obs": "state", "goal": "infos/goal"}`. Rows hold just these. For steps,
            they overrule the layout's columns for obs, action, reward, next_obs, terminated, truncated, done,
            not_done, first, last, episode and extras; `ignore` names columns that are to be left out.
            `"reward": None` makes the data demonstrations, of which every action is kept. `"terminated": True` makes
            every end a terminal, unless it is flagged as a time limit.
        split: The name of a list of episodes under a robomimic file's `mask`, or of a LeRobot split.
        episodes: The numbers of the episodes to read, counted from 0 in the dataset's order, after `split`. Or True:
            each batch of an iterator, or each file, is one whole episode.
        max_episode_steps: The time limit, for data that does not mark where it struck; `math.inf` if there was none.
        alignment: "departure" if a row's action was taken from its observation, "arrival" if its action and reward led
            to it, "mixed" if only its reward did, "rlds", or "next_step" if the row after each end is a reset.
            By default the layout's own, or else "departure".

    Raises:
        InvalidInputError: The source is damaged or of no known format, or an option does not fit it.
        FileNotFoundError: There is nothing at the path.
    """
    dataset = Dataset(
        source, fields=fields, split=split, episodes=episodes, max_episode_steps=max_episode_steps, alignment=alignment
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(dataset)
        _check_gives_something(dataset)
        stack.pop_all()
    return dataset


def _check_gives_something(dataset: Dataset) -> None:
    """Refuse a dataset that gives neither rows nor steps."""
    try:
        _ = dataset.num_rows, dataset.fields
    except InvalidInputError:
        with contextlib.suppress(InvalidInputError):
            if dataset._reader.audit().counts["rows"]:
                return
        raise
