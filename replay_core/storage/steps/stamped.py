"""Steps on their way into a table: their stamps, and the rows that those name.

A finished transition goes in as an episode of one step, which takes two rows.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from replay_core.jit import Array, Bytes, Int32, ReadOnly, inlined, keeping_gil, kernel
from replay_core.jit.memory import copy, copy_long
from replay_core.spec.paths import covers
from replay_core.spec.signature import Signature
from replay_core.storage.items.layout import Layout
from replay_core.storage.items.packed import NO_BLOBS, NO_INT32, ItemView, PackedItems
from replay_core.storage.pool.blobs import Blob, data_of
from replay_core.storage.pool.buffers import allocate
from replay_core.storage.steps.rows import RowFormat, StepStamp

_MESSAGE_BYTES = 2**20
_STAMP_BYTES = StepStamp.dtype.itemsize


def offsets_in_rows(rows: RowFormat, transition: Signature) -> list[int]:
    """Where each field of a transition lies in its two rows. Those have no references."""
    return [
        rows.fields[name.removeprefix("next_")].offset + (0 if covers("obs", name) else rows.row_bytes)
        for name in transition.names
    ]


@inlined
def _number_row(row: int, numbers: Array[Int32], listed: Array[Int32], count: int) -> tuple[int, int]:
    """The row's place in `listed`, and how many that then has. `numbers` may start with any content."""
    if not (0 <= numbers[row] < count and listed[numbers[row]] == row):
        numbers[row] = count
        listed[count] = row
        count += 1
    return numbers[row], count


@kernel
def _number_rows(stamps: Array[StepStamp], numbers: Array[Int32], listed: Array[Int32]) -> int:
    """List each row of the stamps once, and have them name their places in that list. Returns its length."""
    count = 0
    for stamp in stamps:
        stamp.before, count = _number_row(stamp.before, numbers, listed, count)
        stamp.row, count = _number_row(stamp.row, numbers, listed, count)
    return count


@kernel
def _pack_rows(stamps: ReadOnly[StepStamp], rows: ReadOnly[Blob], work: Array[Int32], out: Bytes) -> int:
    """Join in `out` the stamps, renumbered, and then their rows, which have no references. Returns how many rows.

    `work` has two entries for each stamp and one for each row. It comes to start with the rows' lengths.
    """
    copy_long(out, stamps.cast(np.uint8))
    data = out.after(len(stamps) * _STAMP_BYTES)
    count = _number_rows(out.cast(StepStamp).part(0, len(stamps)), work.after(2 * len(stamps)), work)
    for index in range(count):
        row = data_of(rows[work[index]])
        copy(data.after(index * len(row)), row)
        work[index] = len(row)
    return count


_number_rows_briefly = keeping_gil(_number_rows)
_pack_rows_briefly = keeping_gil(_pack_rows)


@dataclass(slots=True)
class StampedRows:
    """Steps to be inserted. They are valid while `owner` lives, and until the store of their blobs next changes."""

    stamps: np.ndarray
    rows: np.ndarray  # a `Blob` for each number
    blobs: np.ndarray  # a `Blob` for each id that a row refers to
    layouts: tuple[Layout]
    owner: object = None

    def __len__(self) -> int:
        return len(self.stamps)

    def select(self, chosen: slice | np.ndarray) -> "StampedRows":
        return StampedRows(self.stamps[chosen], self.rows, self.blobs, self.layouts, self.owner)

    def chunk(self) -> int:
        """How many of the first steps to send in one message."""
        (layout,) = self.layouts
        return max(_MESSAGE_BYTES // (layout.inline + _STAMP_BYTES), 1)

    def as_heads(self) -> tuple[ItemView, np.ndarray]:
        """The rows that the steps need, each once, and stamps that number those."""
        stamps = np.frombuffer(bytearray(self.stamps.tobytes()), StepStamp.dtype)  # `copy` goes field by field
        listed = np.empty(2 * len(stamps), np.int32)
        count = _number_rows_briefly(stamps, np.empty(len(self.rows), np.int32), listed)
        return ItemView(self.rows, listed[:count], self.layouts, NO_INT32, self.owner, self.blobs), stamps

    def pack(self) -> PackedItems:
        (layout,) = self.layouts
        if layout.tracks:
            view, stamps = self.as_heads()
            return dataclasses.replace(view.pack(), stamps=stamps)
        steps = len(self.stamps)
        start = steps * _STAMP_BYTES
        work = np.empty(2 * steps + len(self.rows), np.int32)
        out = allocate(start + min(2 * steps, len(self.rows)) * layout.inline)
        pack_rows = _pack_rows_briefly if len(out) < _MESSAGE_BYTES // 4 else _pack_rows
        count = pack_rows(self.stamps, self.rows, work, out)
        data = out[start : start + count * layout.inline]
        return PackedItems(
            self.layouts, NO_INT32, count, work[:count], data, NO_INT32, np.ndarray(steps, StepStamp.dtype, out)
        )


def opened(packed: PackedItems, stored: np.ndarray = NO_BLOBS, ids: np.ndarray = NO_INT32) -> ItemView | StampedRows:
    """Open packed items as `packed.open` does, but give steps with their stamps."""
    view = packed.open(stored, ids)
    if not len(packed.stamps):
        return view
    return StampedRows(packed.stamps, view.blobs[-packed.count :], view.blobs, (view.layouts[0],), view.owner)


@kernel
def write_stamps(stamps: Array[StepStamp], stream: int, position: int) -> None:
    """Stamp one-step episodes that follow each other from this position on, as their rows do from number 0."""
    for index in range(len(stamps)):
        stamp = stamps[index]
        stamp.stream = stream
        stamp.position = position + 2 * index
        stamp.before = 2 * index
        stamp.row = 2 * index + 1
        stamp.horizon = 1
        stamp.envs = 1
        stamp.first = True


stamp_episodes = keeping_gil(write_stamps)
