"""A batch of steps on its way to the user: first as spots, and then as a column for each field.

The column of a plain field is the user's array. That of a field in blobs holds their references, until it is decoded.
Between processes, the columns travel end to end, followed by each of those blobs once.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.jit import keeping_gil
from replay_core.spec.arrays import as_bytes
from replay_core.storage.batches.arrangement import Arrangement, ColumnPlace
from replay_core.storage.batches.columns import new_array
from replay_core.storage.batches.gather import read_column
from replay_core.storage.batches.reading import ColumnBlock, read_own_blobs
from replay_core.storage.items import packed_kernels
from replay_core.storage.items.layout import INLINE, TEXT, VARYING, Layout
from replay_core.storage.items.packed import NO_INT32, NO_STAMPS, PackedItems
from replay_core.storage.items.plans import are_cells_sound
from replay_core.storage.pool.blobs import Blob, join_blobs, measure_blobs
from replay_core.storage.pool.buffers import allocate
from replay_core.storage.steps import spots
from replay_core.storage.steps.returns import overflow_error
from replay_core.storage.steps.views import ViewPlan

NO_STEPS = np.empty(0, np.int64)
BRIEF_BYTES = 2**19  # a kernel that moves no more keeps the GIL
_INT32 = np.dtype(np.int32)
_NO_BUFFER = np.empty(64, np.uint8)
_NO_COLUMNS = np.empty(0, ColumnPlace.dtype)
_fill_briefly = keeping_gil(spots.fill_columns)


@functools.lru_cache(maxsize=512)
def arrange_columns(layout: Layout, count: int) -> Arrangement:
    return Arrangement([
        ((count, *field.shape), field.dtype) if place.track == INLINE else ((count, layout.tracks[place.track]), _INT32)
        for field, place in zip(layout.signature.fields, layout.places)
    ])  # fmt: skip


def decode_columns(layout: Layout, arrays: list[Any], blobs: np.ndarray) -> ColumnBlock:
    """Put each field's values in the place of its references."""
    if not layout.tracks:
        return ColumnBlock(layout.signature, arrays)
    is_plain = True
    for number in layout.on_tracks:
        refs = arrays[number]
        if layout.places[number].codec >= TEXT:
            ids = refs.reshape(len(refs), *layout.gathered[number].shape)
            arrays[number] = read_own_blobs(blobs, ids, layout, number)
            is_plain &= type(arrays[number]) is np.ndarray
        else:
            field = layout.signature.fields[number]
            arrays[number] = new_array((len(refs), *field.shape), field.dtype)
            read_column(blobs, layout.plan, number, refs.reshape(-1), as_bytes(arrays[number]))
    return ColumnBlock(layout.signature, arrays, is_plain)


@dataclass(slots=True)
class LocatedSteps:
    """Steps as a view shows them. They are valid until the store next changes, or while it is pinned."""

    plan: ViewPlan
    lines: np.ndarray
    blobs: np.ndarray
    steps: np.ndarray  # what the returns are summed from; empty once that is done
    gamma: float = 0.0

    def __len__(self) -> int:
        return len(self.lines) // self.plan.record.width

    @staticmethod
    def join(pieces: Sequence["LocatedSteps"]) -> "LocatedSteps":
        """Join the pieces. The last one's `blobs` has the records of all, since the store was pinned throughout."""
        for piece in pieces:
            piece.finish_returns()
        lines = np.concatenate([piece.lines for piece in pieces])
        return LocatedSteps(pieces[0].plan, lines, pieces[-1].blobs, NO_STEPS)

    def _fill(self, buffer: np.ndarray, columns: np.ndarray, nbytes: int) -> None:
        fill = _fill_briefly if nbytes + self.steps.nbytes <= BRIEF_BYTES else spots.fill_columns
        if not fill(self.plan.record, self.lines, self.steps, self.gamma, buffer, columns, 0, False):
            raise overflow_error()

    def finish_returns(self) -> None:
        if len(self.steps):
            self._fill(_NO_BUFFER, _NO_COLUMNS, self.lines.nbytes)
            self.steps = NO_STEPS

    def read(self) -> list[ColumnBlock]:
        arrangement = arrange_columns(self.plan.layout, len(self.lines) // self.plan.record.width)
        buffer, columns, arrays = arrangement.allocate()
        self._fill(buffer, columns, arrangement.nbytes)
        return [decode_columns(self.plan.layout, arrays, self.blobs)]

    def pack(self) -> "PackedColumns":
        count = len(self)
        arrangement = arrange_columns(self.plan.layout, count)
        data = arrangement.allocate_joined()
        self._fill(data, arrangement.joined_columns, arrangement.nbytes)
        return pack_columns(self.plan.layout, count, data, self.blobs)


def pack_columns(layout: Layout, count: int, data: np.ndarray, blobs: np.ndarray) -> "PackedColumns":
    """Add the blobs to `data`, which has the columns end to end. Its references come to number those blobs."""
    if not layout.tracks:
        return PackedColumns((layout,), NO_INT32, count, NO_INT32, data, NO_INT32, NO_STAMPS)
    most = count * sum(layout.tracks)
    shared = np.empty(most, np.int32)
    hash_table = packed_kernels.new_hash_table(most)
    found = 0
    for start, _, nbytes, _, _ in arrange_columns(layout, count).joined_columns[layout.on_tracks].tolist():
        found = packed_kernels.number_column(blobs, data[start : start + nbytes], hash_table, shared, found)
    lengths = np.empty(found, np.int64)
    whole = allocate(len(data) + measure_blobs(blobs, shared[:found], lengths))
    whole[: len(data)] = data
    join_blobs(blobs, shared[:found], whole[len(data) :])
    return PackedColumns((layout,), NO_INT32, count, lengths.astype(np.int32), whole)


class PackedColumns(PackedItems):
    """A batch of steps, as bytes that can travel.

    `data` has the columns of `count` rows, and then the blobs of `lengths`, which the references number from 1.
    """

    __slots__ = ()

    def read(self) -> list[ColumnBlock]:
        """Check the columns, and copy them."""
        if len(self.layouts) != 1 or VARYING in self.layouts[0].tracks:
            raise InvalidInputError("malformed steps: they need one layout, of fixed lengths")
        (layout,) = self.layouts
        arrangement = arrange_columns(layout, self.count)
        if len(self.data) < arrangement.nbytes:
            raise InvalidInputError(f"malformed steps: {len(self.data)} bytes are too few for {self.count} rows")
        arrays = arrangement.copy_of(self.data)
        if not layout.tracks:
            return [ColumnBlock(layout.signature, arrays)]
        blobs = np.empty(len(self.lengths) + 1, Blob.dtype)
        is_sound = packed_kernels.find_blobs(
            self.lengths, self.data[arrangement.nbytes :], blobs, NO_INT32, blobs
        ) and all(
            are_cells_sound(blobs, layout.plan, number, arrays[number].reshape(-1)) for number in layout.on_tracks
        )
        if not is_sound:
            raise InvalidInputError("malformed steps: their blobs do not follow their layout")
        return [decode_columns(layout, arrays, blobs)]
