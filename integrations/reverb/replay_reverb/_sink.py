"""What the three writers share: pooled native writers, with Reverb's checks and errors."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import replay_core as rc
from replay_reverb._connection import Connection, reverb_errors, seconds
from replay_reverb._specs import as_array, dtype_name, shape_name

_QUICK_CLOSE_SECONDS = 0.1


class _PooledWriter:
    """A native writer whose columns are numbered, and keep `keep` values each."""

    def __init__(self, connection: Connection, keep: int) -> None:
        self.native = connection.open_writer(keep)
        self.keep = keep
        self._columns: dict[int, Any] = {}

    def column(self, index: int) -> Any:
        """A column's history, whether or not it has a value yet."""
        if index not in self._columns:
            self._columns[index] = self.native.configure((index,), keep=self.keep)
        return self._columns[index]


def _take_writer(connection: Connection, keep: int) -> _PooledWriter:
    """An idle writer or else a new one, with no history, at the start of an episode."""
    for writer in reversed(connection.idle_writers.copy()):
        if writer.keep == keep:
            try:
                connection.idle_writers.remove(writer)
                writer.native.end_episode()
                return writer
            except (ValueError, rc.ReplayError):  # another thread was first, or the writer has failed since
                continue
    return _PooledWriter(connection, keep)


class ItemWriter:
    """A native writer of numbered columns and flat items. It goes back to the pool if it ends with nothing to send."""

    _is_reusable = False  # for `__del__`, should `__init__` fail

    def __init__(self, connection: Connection, keep: int) -> None:
        self._connection = connection
        self._writer = _take_writer(connection, keep)
        self._native = self._writer.native
        self.column = self._writer.column
        self._types: dict[int, tuple[tuple[int, ...], np.dtype]] = {}  # of each column's first value
        self.is_closed = False
        self._is_flushed = True
        self._is_given_back = False
        self._is_reusable = True

    def __del__(self) -> None:
        """The garbage collector may call this while its thread holds any lock."""
        if self._is_reusable and self._is_flushed:
            self.is_closed = self._is_given_back = True
            self._connection.idle_writers.append(self._writer)

    @property
    def episode_steps(self) -> int:
        return self._native.episode_steps

    def set_keep(self, index: int, keep: int) -> None:
        self._is_reusable = False
        self._native.configure((index,), keep=keep)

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
        self.check_open()
        self._native.append(step, partial=partial)

    def create_item(self, table: str, priority: float, columns: list[Any], checked: Sequence[Any] | None) -> None:
        """Queues an item. The table's signature must admit the shapes and dtypes of `checked`, if that is given."""
        self.check_open()
        known = self._connection.table(table)
        if known.specs and checked is not None:
            known.check(checked)
        self._is_flushed = False
        self._native.create_item(table, known.native_item(columns), priority=float(priority))

    @reverb_errors
    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        if block_until_num_items < 0:
            raise ValueError(f"block_until_num_items is {block_until_num_items}; it must not be negative")
        if self._is_finalized():
            return
        self.check_open()
        self._native.flush(max_pending=block_until_num_items, timeout=seconds(timeout_ms))
        if not block_until_num_items:
            self._is_flushed = True

    def end_episode(self, clear_buffers: bool, timeout_ms: int | None) -> None:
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
        """As the native `close`, but a writer whose items go in at once stays open for the pool."""
        if self._is_reusable and not self._is_flushed:
            with contextlib.suppress(rc.ReplayError):  # the native `close` meets it again
                self._native.flush(timeout=_QUICK_CLOSE_SECONDS)
                self._is_flushed = True
        if not (self._is_reusable and self._is_flushed):
            self._is_reusable = False
            self._native.close(drop_blocked=drop_blocked)
        self.is_closed = True  # last, so that a close that Ctrl-C cuts short can be called again

    def check_open(self) -> None:
        if self.is_closed:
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
