"""What the three writers share: a native writer, with Reverb's checks and errors."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import replay_core as rc
from replay_reverb._client_cache import ClientCache, reverb_errors, seconds
from replay_reverb._specs import as_array, dtype_name, shape_name

_QUICK_CLOSE_SECONDS = 0.1


class ItemWriter:
    """A native writer of numbered columns and flat items. It becomes idle again if it ends with nothing to send."""

    _is_flushed = False  # for `__del__`, should `__init__` fail

    def __init__(self, cache: ClientCache, keep: int) -> None:
        self._cache = cache
        self._keep = keep
        self._native = cache.take_writer()
        try:
            self._earlier_columns: dict[int, Any] = self._native.history  # quicker to look up than to configure
        except rc.InvalidInputError:  # the native writer has had no step
            self._earlier_columns = {}
        self._types: dict[int, tuple[tuple[int, ...], np.dtype]] = {}  # of each column's first value
        self.is_closed = False
        self._is_given_back = False
        self._is_flushed = True

    def __del__(self) -> None:
        """Gives the native writer back. The garbage collector may call this while its thread holds any lock."""
        if self._is_flushed:
            self._is_given_back = True
            self._cache.idle_writers.append(self._native)

    @property
    def episode_steps(self) -> int:
        return self._native.episode_steps

    def column(self, index: int, keep: int | None = None) -> Any:
        """Sets how many values a column keeps, and returns its history. Call it before the column's first value."""
        keep = keep or self._keep
        history = self._earlier_columns.get(index)
        if history is None or history.keep != keep:
            history = self._native.configure((index,), keep=keep)
        return history

    def typed_step(self, values: Iterable[tuple[int, Any]], name: Callable[[int], object]) -> dict[int, np.ndarray]:
        """An array for each column whose value is not `None`. `name` calls a column in errors.

        It checks Reverb's rule that a column keeps its first value's dtype and shape.
        """
        step = {}
        types = self._types
        is_new = False
        for column, value in values:
            if value is not None:
                array = as_array(value)
                step[column] = array
                if types.get(column) != (array.shape, array.dtype):
                    if column in types:
                        raise _changed_type(name(column), array, *types[column])
                    is_new = True
        if is_new:
            types.update((column, (array.shape, array.dtype)) for column, array in step.items())
        return step

    def append(self, step: dict[int, Any], partial: bool = False) -> None:
        """Adds a step, given as an array for each column's number."""
        self.check_open()
        self._native.append(step, partial=partial)

    def create_item(self, table: str, priority: float, columns: list[Any], checked: Sequence[Any] | None) -> None:
        """Queues an item. The table's signature must admit the shapes and dtypes of `checked`, if that is given."""
        self.check_open()
        settings = self._cache.table(table)
        if settings.specs and checked is not None:
            settings.check(checked)
        if self._is_flushed:
            self._cache.note_unsent_items()
            self._is_flushed = False
        self._native.create_item(table, settings.native_item(columns), priority=float(priority))

    @reverb_errors
    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        """Blocks until all but that many items are in their tables."""
        if block_until_num_items < 0:
            raise ValueError(f"block_until_num_items is {block_until_num_items}; it must not be negative")
        if self._is_finalized():
            return
        self.check_open()
        self._native.flush(max_pending=block_until_num_items, timeout=seconds(timeout_ms))
        if not block_until_num_items:
            self._is_flushed = True

    def end_episode(self, clear_buffers: bool, timeout_ms: int | None) -> None:
        """Begins a new episode, and flushes."""
        if not self._is_finalized():
            self.check_open()
            self._native.end_episode(clear=clear_buffers)
            self.flush(0, timeout_ms)

    def _is_finalized(self) -> bool:
        """Whether the collector or the exit has dealt with the writer, so that nothing is left to flush.

        Acme's adders flush theirs from `__del__`. That comes after the exit, and in a cycle it may come after ours.
        """
        return self._is_given_back or sys.is_finalizing()

    def close(self, *, drop_blocked: bool) -> None:
        """As the native `close`, but a writer whose items go in at once stays open for the next user."""
        if not self._is_flushed:
            with contextlib.suppress(rc.ReplayError):  # the native `close` meets it again
                self._native.flush(timeout=_QUICK_CLOSE_SECONDS)
                self._is_flushed = True
        if not self._is_flushed:
            self._native.close(drop_blocked=drop_blocked)
        self.is_closed = True  # last, so that a close that Ctrl-C cuts short can be called again

    def check_open(self) -> None:
        """Raises `ClosedError` once the writer is closed, or its native one may have another user."""
        if self.is_closed or self._is_given_back:
            raise rc.ClosedError("the writer is closed")


def _changed_type(name: object, array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> ValueError:
    """The error for a value unlike its column's first. Programs match on it, so it is worded as Reverb's is."""
    if array.dtype != dtype:
        return ValueError(
            f"Tensor of wrong dtype provided for column {name}. "
            f"Got {dtype_name(array.dtype)} but expected {dtype_name(dtype)}."
        )
    return ValueError(
        f"Tensor of incompatible shape provided for column {name}. "
        f"Got {shape_name(array.shape)} which is incompatible with {shape_name(shape)}."
    )
