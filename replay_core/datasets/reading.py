"""A dataset's parts, read as rows or as steps in the way of their layout."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.datasets.faults import naming, unpacking_as
from replay_core.datasets.options import OpenOptions
from replay_core.datasets.source import DataPart, DataSource, check_count
from replay_core.datasets.steps import layouts, unpacking
from replay_core.datasets.steps.audit import RowAudit
from replay_core.datasets.steps.splitting import EpisodeSplitter, MarkedRows, StepBatch
from replay_core.datasets.steps.step_plan import StepPlan
from replay_core.errors import ClosedError, InvalidInputError


class DatasetReader:
    """Reads a source as rows or as steps.

    Attributes:
        chosen: The numbers of the episodes to keep, if they are yet to be found among the rows.
        partition_keys: Columns that rows leave out.
        loaded: The audit of the last load as steps.
    """

    def __init__(self, name: str, source: DataSource, options: OpenOptions) -> None:
        self.chosen = options.chosen
        if self.chosen is not None and source.episodes is not None and source.choose is not None:
            self._check_chosen_exist(source.episodes)
            source = source.choose(self.chosen.tolist())
            self.chosen = None
        self.source = source
        self.options = options
        self.partition_keys: tuple[str, ...] = ()
        self.loaded: RowAudit | None = None
        self.is_closed = False
        self._name = name
        self._is_spent = False
        self._iterator = iter(source.parts()) if source.once else None
        self._peeked: list[DataPart] = []
        self._layout: layouts.FileLayout | None = None

    @property
    def layout(self) -> layouts.FileLayout:
        """The layout of the first part, which stands for all."""
        if self._layout is None:
            with contextlib.closing(self._parts(peek=True)) as parts:
                next(parts, None)
        return self._layout or layouts.PLAIN

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError(f"{self._name} is closed")

    def _check_chosen_exist(self, episodes: int) -> None:
        if self.chosen is not None and self.chosen[-1] >= episodes:
            raise InvalidInputError(
                f"episodes= names episode {self.chosen[-1]}, but there are {episodes:,}, numbered from 0"
            )

    def _raw_parts(self, peek: bool) -> Iterator[DataPart]:
        """The source's own parts. With `peek`, an iterator gives only its first, and keeps it for the load."""
        self.check_open()
        if self._iterator is None:
            count = 0
            for part in self.source.parts():
                count += 1
                yield part
            check_count("episodes", self.source.episodes, count)
            return
        if self._is_spent:
            raise ClosedError("the dataset's iterator was already read")
        self._peeked = self._peeked or list(itertools.islice(self._iterator, 1))
        self._is_spent = not peek
        yield from self._peeked
        if not peek:
            yield from self._iterator

    def _parts(self, as_steps: bool = False, peek: bool = False) -> Generator[DataPart, None, None]:
        """Parts whose columns are plain, and of one length if all is well."""
        for raw in self._raw_parts(peek):
            if raw.episode and isinstance(raw.data, dict) and not raw.data and not raw.rows:
                continue
            with naming(raw.label):
                layout = self._layout = self._layout or layouts.recognise(raw, self.source.format, self.options)
                unpack = layout.unpack or (layout.unpack_steps if as_steps or self.chosen is not None else None)
                for part in _unpacked(raw, unpack, layout.name) if unpack else [raw._replace(label="")]:
                    with naming(part.label):
                        part = self._made_plain(part, layout, as_steps)
                    yield part.within(raw.label)

    def _made_plain(self, part: DataPart, layout: layouts.FileLayout, as_steps: bool) -> DataPart:
        """The part with its steps at the top, and marked if it is a whole episode."""
        if layout.root is not None:  # what lies beside it describes the episode, and has no rows
            steps = columns.find(part.data, layout.root)
            by_short_paths = columns.children_of(steps) if as_steps or self.options.fields is not None else {}
            part = part._replace(data={**by_short_paths, layout.root: steps})
        if self.options.episodes or part.episode is False:
            part = part._replace(episode=bool(self.options.episodes) or layout.episode)
        return unpacking.unfold(part, self.options.fields, layout.roles)

    def _row_columns(self, data: Any) -> Any:
        """The columns that a row holds."""
        if self.options.fields is not None:
            data = columns.select(data, self.options.fields)
        elif left_out := (*self.layout.optional, *self.partition_keys):
            data = {key: value for key, value in data.items() if key not in left_out}
        columns.check_readable(data)
        return data

    def row_fields(self) -> Any:
        """The nest of `Field`s of a row, or None if there are no parts."""
        if self.source.fields is not None:
            return self._row_columns(self.source.fields)
        fields = None
        with contextlib.closing(self._parts(peek=True)) as parts:
            for part in parts:
                with naming(part.label):
                    picked = self._row_columns(part.data)
                    has_rows = columns.count_rows(picked) > 0
                    fields = columns.fields_of(picked)
                if has_rows:  # an empty column may not know its shape
                    break
        return fields

    def count_rows(self, are_alike: bool = False) -> int | None:
        """The number of rows, or None for an iterator.

        Counting checks every part's columns; with `are_alike`, also against the first's.
        """
        source = self.source
        if source.once:
            return None
        if source.format == "export" and source.rows is not None and self.chosen is None:
            return source.rows  # a walk would read everything, and reading checks the count anyway
        if source.steps is not None:
            episodes, steps = source.steps.measure(source.parts(), self.chosen)
            self._check_chosen_exist(episodes)
            return steps
        total = 0
        shapes = None
        for part in self._parts():
            with naming(part.label):
                picked = self._row_columns(part.data)
                rows = columns.count_rows(picked)
                check_count("rows", part.rows, rows)
                if rows and are_alike:
                    shapes = shapes or columns.row_shapes(picked)
                    columns.check_same_columns(shapes, columns.row_shapes(picked))
            total += rows
        check_count("rows", source.rows, total)
        if self.chosen is None:
            return total
        placeholders = self._chosen_rows(
            lambda part: np.broadcast_to(False, columns.count_rows(self._row_columns(part.data)))
        )
        return sum(map(len, placeholders))

    def rows(self, priority_column: str | None = None) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Chunks of rows, each with the priorities that the dataset has for it."""

        def columns_of(part: DataPart) -> tuple[Any, Any]:
            picked = self._row_columns(part.data)
            if priority_column is None:
                return picked, part.priorities
            priorities = columns.find(part.data, priority_column)
            return columns.without(picked, priorities) if self.options.fields is None else picked, priorities

        if self.chosen is not None:
            yield from self._chosen_rows(columns_of)
            return
        for part in self._parts():
            with naming(part.label):
                picked, priorities = columns_of(part)
                if priorities is None:
                    yield from ((chunk, None) for chunk in columns.read_chunks(picked))
                else:
                    yield from columns.read_chunks((picked, priorities))

    def _chosen_rows(self, columns_of: Callable[[DataPart], Any]) -> Iterator[Any]:
        """Chunks of `columns_of(part)`, with the rows of the chosen episodes."""
        audit = RowAudit(is_strict=False)
        splitter = EpisodeSplitter(self.chosen)
        for marked in self._split(self._parts(), splitter, audit, columns_of=columns_of):
            if marked.chosen.any():
                yield columns.take(marked.rows["row"], np.flatnonzero(marked.chosen))
        audit.check_order()
        self._check_chosen_exist(splitter.episodes)

    def audit(self) -> RowAudit:
        """Check all steps, or look at an iterator's first part."""
        audit = RowAudit(is_strict=not self.source.once)
        for _ in self.steps(audit, flags_only=True, peek=True):
            pass
        return audit

    def steps(self, audit: RowAudit, *, flags_only: bool = False, peek: bool = False) -> Iterator[StepBatch]:
        """Batches of steps.

        Args:
            audit: It watches them, and after the last may refuse them all. If it is over, its checks are not repeated.
            flags_only: Large columns are read only where a check needs them, and are otherwise zeros.
            peek: An iterator gives only its first part, and is not used up.
        """
        watcher = None if audit.is_over else audit
        splitter = EpisodeSplitter(self.chosen, may_jump=not audit.is_over or audit.counts["jumps"] > 0)
        for marked in self._split(self._parts(as_steps=True, peek=peek), splitter, watcher, flags_only):
            steps = splitter.make_steps(marked)
            if watcher is not None:
                watcher.count_steps(steps)
            yield steps
        if watcher is not None:
            watcher.conclude()
        if not (peek and self.source.once):
            self._check_chosen_exist(splitter.episodes)

    def _split(
        self,
        parts: Iterator[DataPart],
        splitter: EpisodeSplitter,
        audit: RowAudit | None,
        flags_only: bool = False,
        columns_of: Callable[[DataPart], Any] | None = None,
    ) -> Iterator[MarkedRows]:
        """The parts' rows with their episodes, held to the dataset's metadata. `columns_of` gives a plan's `row`."""
        total = 0
        for part in parts:
            layout = self.layout
            is_only = self.source.only is not None and not layout.unpack and not layout.unpack_steps
            with naming(part.label):
                plan = StepPlan(part, layout, self.options, columns_of(part) if columns_of else None)
                check_count("rows", part.rows, plan.rows)
                skipped = plan.unchecked_roles(is_first=not total) if flags_only else ()
                total += plan.rows
                if plan.rows:
                    yield from _watched(splitter.begin(plan), audit)
                    chunks = plan.read(skipped, audit.admit(plan) if audit else [])
                    yield from _watched(splitter.split(chunks, closes=is_only or plan.is_whole), audit)
        check_count("rows", self.source.rows, total)
        yield from _watched(splitter.finish(), audit)


def _watched(chunks: Iterator[MarkedRows], audit: RowAudit | None) -> Iterator[MarkedRows]:
    return chunks if audit is None else map(audit.watch, chunks)


def _unpacked(raw: DataPart, unpack: layouts.Unpack, layout: str) -> Iterator[DataPart]:
    """The parts that a layout finds in a reader's part."""
    with unpacking_as(layout):
        for part in unpack(raw):
            yield part._replace(rows=raw.rows if raw.episode else None)
