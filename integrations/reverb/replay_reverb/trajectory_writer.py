"""Reverb's `TrajectoryWriter`, over the native one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tree

from replay_core import TrajectoryColumn
from replay_reverb import errors
from replay_reverb._item_writer import ItemWriter
from replay_reverb._step_layout import StepLayout
from replay_reverb._structures import Path

__all__ = ["TrajectoryColumn", "TrajectoryWriter"]


class _FieldHistory:
    """One field's steps. Index it with an int, a slice or a list."""

    __slots__ = ("_native", "_writer", "path")

    def __init__(self, path: Path, index: int, writer: ItemWriter) -> None:
        self.path = path
        self._native = writer.column(index)
        self._writer = writer  # while this lives, no other writer gets the column

    def __len__(self) -> int:
        return len(self._native)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._native)

    def __getitem__(self, index: int | slice | list[int]) -> TrajectoryColumn:
        native = self._native
        if type(index) is slice and index.start is None and index.stop is not None and (index.step or 1) > 0:
            # In Reverb, such a slice begins at the oldest step that is kept.
            index = slice(max(len(native) - native.keep, 0), index.stop, index.step)
        try:
            return native[index]
        except ValueError as error:
            raise ValueError(f"history of {self.path}, at {index}: {error}") from None

    def __repr__(self) -> str:
        return f"<history of {self.path}: {len(self)} steps>"


class TrajectoryWriter:
    """Keeps the latest steps as columns, and makes items that share them. Get one from `Client.trajectory_writer`.

    Leaving a `with` block flushes, and the writer can still be used.
    """

    def __init__(self, writer: ItemWriter, layout: StepLayout, validate_items: bool = True) -> None:
        self._writer = writer
        self._layout = layout
        self._validate_items = validate_items
        self._columns: list[_FieldHistory] = []  # by number
        self._filled: set[int] = set()  # the columns that have a value in the open step

    @property
    def history(self) -> Any:
        """The columns, nested like all steps so far together. Index one to get a `TrajectoryColumn`."""
        if self._layout.nest is None:
            raise RuntimeError("the writer has no history before its first append")
        return self._layout.nest(self._columns)

    @property
    def episode_steps(self) -> int:
        """The steps completed since the last `end_episode`."""
        return self._writer.episode_steps

    def configure(self, path: Path, *, num_keep_alive_refs: int, max_chunk_length: int | None) -> None:
        """Sets how many values the column at `path` keeps. There are no chunks, so their length is only checked."""
        if num_keep_alive_refs < 1:
            raise ValueError(f"num_keep_alive_refs is {num_keep_alive_refs}; it must be at least 1")
        if max_chunk_length is not None and not 1 <= max_chunk_length <= num_keep_alive_refs:
            raise ValueError(f"max_chunk_length is {max_chunk_length}; it must be None or 1 to {num_keep_alive_refs}")
        self._grow(self._layout.with_paths([tuple(path)]))
        self._writer.column(self._layout.paths.index(tuple(path)), num_keep_alive_refs)

    def append(self, data: Any, *, partial_step: bool = False) -> None:
        """Copies a nest of values into the columns. Any field may be new, left out or `None`.

        With `partial_step`, the step stays open, and the next `append` adds other fields to it.
        """
        layout, numbers = self._layout.fit(data)
        if layout is not self._layout:
            self._grow(layout)
        values = tree.flatten(data)
        if self._filled:
            self._refuse_repeats(numbers, values)
        step = self._writer.typed_step(zip(numbers, values), layout.paths.__getitem__)
        if not partial_step:
            self._filled.clear()  # first, so that Ctrl-C can't leave a closed step's fields in it
        self._writer.append(step, partial_step)
        if partial_step:
            self._filled.update(step)

    def create_item(self, table: str, priority: float, trajectory: Any) -> None:
        """Queues an item: a nest of `TrajectoryColumn`s. It is checked now, and goes in as the limiter admits it."""
        columns = tree.flatten(trajectory)
        for column in columns:
            if not isinstance(column, TrajectoryColumn):
                raise TypeError(
                    f"every leaf of a trajectory must be a TrajectoryColumn, as history['obs'][-1] is, "
                    f"but one is of type {type(column).__name__}"
                )
        self._writer.create_item(table, priority, columns, columns if self._validate_items else None)

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        """Blocks until all but `block_until_num_items` items are in their tables.

        After a `DeadlineExceededError`, the items are still sent.
        """
        self._writer.flush(block_until_num_items, timeout_ms)

    def end_episode(self, clear_buffers: bool = True, timeout_ms: int | None = None) -> None:
        """Begins a new episode, and flushes. Unless `clear_buffers` is false, no later item can reach back."""
        self._filled.clear()
        self._writer.end_episode(clear_buffers, timeout_ms)

    def close(self) -> None:
        """Ends the writer. Items that a limiter holds up are dropped, and that is logged; `flush` waits for them."""
        self._writer.close(drop_blocked=True)

    def __enter__(self) -> TrajectoryWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # After a timeout or Ctrl-C, a flush would only block again.
        if kind is None or (issubclass(kind, Exception) and not issubclass(kind, errors.ReverbError)):
            self.flush()

    def _grow(self, layout: StepLayout) -> None:
        kept = len(self._layout.paths)
        added = enumerate(layout.paths[kept:], kept)
        self._columns[kept:] = [_FieldHistory(path, number, self._writer) for number, path in added]
        self._layout = layout

    def _refuse_repeats(self, numbers: list[int], values: list[Any]) -> None:
        for number, value in zip(numbers, values):
            if value is not None and number in self._filled:
                path = self._columns[number].path
                # Programs match on this message, so it is worded as Reverb's is.
                raise ValueError(
                    f"Field {path} has already been set in the active step by previous (partial) append call "
                    f"and thus must be omitted or set to None but got: {value}"
                )
