"""What the three writers share: a native writer, with Reverb's checks and errors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import replay_core as rc
from replay_reverb._connection import reverb_errors, seconds
from replay_reverb._specs import check_item

if TYPE_CHECKING:
    from replay_reverb.client import Client


class Sink:
    """A native writer of numbered columns and flat items."""

    def __init__(self, client: Client, keep: int) -> None:
        self.native: rc.TrajectoryWriter = client._native.trajectory_writer(keep)
        self._tables = client._tables
        self._keep = keep
        self._columns: dict[int, Any] = {}

    def column(self, index: int) -> Any:
        """A column's history, whether or not it has a value yet."""
        if index not in self._columns:
            self._columns[index] = self.native.configure((index,), keep=self._keep)
        return self._columns[index]

    def append(self, step: dict[int, Any], partial: bool, note: Callable[[], None]) -> None:
        """Appends the step and calls `note`, or after Ctrl-C perhaps does neither. `note` may run twice."""
        column = self.column(next(iter(step), 0))
        before = self._position(column)
        try:
            self.native.append(step, partial=partial)
            note()
        except BaseException:
            if self._position(column) != before:
                note()
            raise

    def _position(self, column: Any) -> tuple[int, int, bool]:
        """Changes with any append to that column: it closes a step, opens one, or adds to the open one."""
        steps = len(column)
        return self.native.episode_steps, steps, steps - 1 in column.cells

    def create_item(self, table: str, priority: float, columns: list[Any], checked: Sequence[Any] | None) -> None:
        """Queues an item. The table's signature must admit the shapes and dtypes of `checked`, if that is given."""
        signature = self._tables.signature(table)
        if signature is not None and checked is not None:
            check_item(table, signature.flat, checked)
        self.native.create_item(table, self._tables.nest(table, columns), priority=float(priority))

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        if block_until_num_items < 0:
            raise ValueError(f"block_until_num_items is {block_until_num_items}; it must not be negative")
        try:
            with reverb_errors:
                self.native.flush(max_pending=block_until_num_items, timeout=seconds(timeout_ms))
        except rc.ClosedError:
            # Exit flushes and closes every writer. Acme's adders flush theirs from `__del__`, which comes later still.
            if not sys.is_finalizing():
                raise

    def end_episode(self, clear_buffers: bool, timeout_ms: int | None) -> None:
        try:
            self.native.end_episode(clear=clear_buffers)
        except rc.ClosedError:
            if not sys.is_finalizing():
                raise
        self.flush(0, timeout_ms)
