"""Parquet and Arrow columns whose lists differ in length from row to row. Each row is then an array of its own."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_core.datasets.columns import leaves_of, map_named, unreadable
from replay_core.datasets.faults import decoding
from replay_core.datasets.formats import arrow
from replay_core.datasets.formats.arrow import ArrowColumn
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError

_MEASURED_ROWS = 2**10  # at a time, since the first row may be far shorter than the others


def find_ragged(source: DataSource) -> DataSource:
    """The source, with each column ragged in all its parts if it is in any. That is found once, before the first."""
    if source.format not in ("parquet", "arrow"):
        return source
    survey = functools.cache(lambda: _survey(source))

    def converted(name: str, column: Any) -> Any:
        return survey()[name].ragged(column) if name in survey() and _has_lists(column) else column

    def parts() -> Iterator[DataPart]:
        has_ragged = bool(survey())
        for part in source.parts():
            yield part._replace(data=map_named(converted, part.data)) if has_ragged else part

    return dataclasses.replace(source, parts=parts, only=None)


def _has_lists(column: Any) -> bool:
    return isinstance(column, ArrowColumn) and column.may_be_ragged


def _survey(source: DataSource) -> dict[str, "ListLengths"]:
    """The lengths of the columns that are ragged, or that cannot be read."""
    found: dict[str, ListLengths] = collections.defaultdict(ListLengths)
    for part in source.parts():
        for name, column in leaves_of(part.data).items():
            if _has_lists(column):
                try:
                    found[name].measure(column)
                except InvalidInputError as error:
                    found[name].fault = f"{error} (in {part.label})" if part.label else str(error)
        if not found:
            break
    return {name: lengths for name, lengths in found.items() if lengths.is_ragged or lengths.fault}


class ListLengths:
    """The lengths of one column's lists, over all files. Level 0 is the outermost.

    Attributes:
        is_ragged: They differ within a file. Files that are each even, and differ, are likelier to be a mistake.
        uneven: The levels at which they differ within one row.
    """

    def __init__(self) -> None:
        self.extremes: dict[int, set[int]] = collections.defaultdict(set)  # by level
        self.is_ragged = False
        self.uneven: set[int] = set()
        self.fault: str | None = None

    def measure(self, column: ArrowColumn) -> None:
        """Add a file's column. If it counts as many values as even rows would have, only its first batch is read."""
        rows = column.shape[0]
        if column.value_count == math.prod(column.shape):
            rows = min(rows, column.batch_size())
        where = f"column {column.name}"
        own: dict[int, set[int]] = collections.defaultdict(set)
        with decoding(where):
            for array in column.cursor(_MEASURED_ROWS).take(rows):
                owners = np.arange(len(array))  # the row of each list
                for level, (lengths, entries) in enumerate(arrow.levels_of(array, where)):
                    own[level].update((int(lengths.min()), int(lengths.max())) if len(lengths) else ())
                    if np.diff(lengths)[np.diff(owners) == 0].any():
                        self.uneven.add(level)
                    if arrow.is_list(entries.type):
                        owners = np.repeat(owners, lengths)
        for level, extremes in own.items():
            self.is_ragged |= len(extremes) > 1
            self.extremes[level] |= extremes

    @property
    def longest(self) -> list[int]:
        return [max(level, default=0) for level in self.extremes.values()]

    @property
    def cell_shape(self) -> tuple[int | None, ...]:
        """The shape of a row, with None for each axis that varies."""
        return tuple(None if len(level) > 1 else max(level, default=0) for level in self.extremes.values())

    @property
    def _split_levels(self) -> int:
        """1 if only the first axis varies, 2 for a group: a fixed number of lists that each have their own length."""
        varying = [axis for axis, length in enumerate(self.cell_shape) if length is None]
        if self.uneven and varying == [1]:
            return 2
        return 1 if varying == [0] else 0

    def ragged(self, column: ArrowColumn) -> Any:
        """The column with an array for each row. That of a group is in turn an array of arrays."""
        fault = self.fault
        if fault is None and self.uneven and not self._split_levels:
            fault = (
                f"column {column.name} is uneven: a row has lists of different lengths, which needs the same number "
                "of them in every row; fields= can leave it out"
            )
        return unreadable((column.rows,), fault) if fault else dataclasses.replace(column, ragged=self).checked()

    def cells_of(self, piece: Any, where: str) -> np.ndarray:
        """An Arrow array as an array of its rows."""
        if not self._split_levels:
            cells = (arrow.to_numpy(piece[row : row + 1], None, where)[0] for row in range(len(piece)))
            return np.fromiter(cells, object, len(piece))
        levels = list(arrow.levels_of(piece, where))[: self._split_levels]
        entries = levels[-1][1]
        values = arrow.to_numpy(entries, None, where).reshape(len(entries), *self.longest[len(levels) :])
        values = values.copy()  # a transform may write to it
        for lengths, _ in reversed(levels):
            values = np.fromiter(np.split(values, np.cumsum(lengths)[:-1]), object, len(lengths))
        return values
