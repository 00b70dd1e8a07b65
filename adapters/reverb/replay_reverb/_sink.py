"""What the three writers share: a native writer, with Reverb's checks and errors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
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
        self._tables, self._keep = client._tables, keep
        self._columns: dict[int, Any] = {}

    def column(self, index: int) -> Any:
        """A column's history, whether or not it has a value yet."""
        if index not in self._columns:
            self._columns[index] = self.native.configure((index,), keep=self._keep)
        return self._columns[index]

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
