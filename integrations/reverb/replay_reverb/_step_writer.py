"""Reverb's older writer, whose items are the last few steps."""

from __future__ import annotations

from typing import Any

import numpy as np
import tree

from replay_core.interrupts import gated
from replay_reverb._item_writer import ItemWriter
from replay_reverb._specs import as_array


class Writer:
    """Makes items of the newest steps, each field with a leading axis of time. Get one from `Client.writer`.

    To this writer, a table's signature describes one step.
    """

    def __init__(self, writer: ItemWriter, max_sequence_length: int, max_pending: int) -> None:
        self._writer = writer
        self._max_sequence_length = max_sequence_length
        self._max_pending = max_pending
        self._columns: list[Any] = []  # the history of each field
        self._newest: list[np.ndarray] = []
        self._alike = 0  # how many of the newest steps have the newest one's shapes and dtypes

    def append(self, data: Any) -> None:
        """Copies one step."""
        self._append([as_array(leaf) for leaf in tree.flatten(data)])

    def append_sequence(self, sequence: Any) -> None:
        """Appends a step for each entry of the leading axis."""
        arrays = [as_array(leaf) for leaf in tree.flatten(sequence)]
        lengths = {array.shape[:1] for array in arrays}
        if len(lengths) != 1 or () in lengths:
            shapes = [array.shape for array in arrays]
            raise ValueError(f"every field of a sequence needs the same leading axis, but the shapes are {shapes}")
        for index in range(len(arrays[0])):
            self._append([array[index, ...] for array in arrays])

    @gated
    def _append(self, step: list[np.ndarray]) -> None:
        self._writer.check_open()
        if not self._newest:
            self._columns = [self._writer.column(index) for index in range(len(step))]
        elif len(step) != len(self._newest):
            raise ValueError(f"this step has {len(step)} fields, but the last had {len(self._newest)}")
        self._writer.append(dict(enumerate(step)))
        is_alike = all(new.shape == old.shape and new.dtype == old.dtype for new, old in zip(step, self._newest))
        self._alike = self._alike + 1 if is_alike else 1
        self._newest = step

    def create_item(self, table: str, num_timesteps: int, priority: float) -> None:
        """Queues an item of the last `num_timesteps` steps. Blocks while too many items are in flight."""
        self._writer.check_open()
        most = min(self._alike, self._max_sequence_length)
        if not 1 <= num_timesteps <= most:
            raise ValueError(
                f"num_timesteps is {num_timesteps}; it must be at least 1, and at most the {most} steps "
                "that the writer keeps of the newest step's shapes and dtypes"
            )
        columns = [column[-num_timesteps:] for column in self._columns]
        self._writer.create_item(table, priority, columns, self._newest)
        self._writer.flush(self._max_pending)

    def flush(self) -> None:
        """Blocks until all items are in their tables."""
        self._writer.flush()

    def close(self, retry_on_unavailable: bool = True) -> None:
        """Flushes, and ends the writer. Without `retry_on_unavailable`, items that are held up are soon dropped."""
        if self._writer.is_closed:
            raise ValueError("the writer is already closed")
        self._writer.close(drop_blocked=not retry_on_unavailable)

    def __enter__(self) -> Writer:
        if self._writer.is_closed:
            raise ValueError("a writer that was closed cannot be used again")
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # `SystemExit` may stand for success, so the items are left to the delivery at exit.
        if not self._writer.is_closed and not (kind and issubclass(kind, SystemExit)):
            self.close(retry_on_unavailable=kind is None or issubclass(kind, Exception))

    def __repr__(self) -> str:
        return f"Writer(max_sequence_length={self._max_sequence_length}, closed={self._writer.is_closed})"
