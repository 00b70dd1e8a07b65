"""A repeated insert of a few rows. It is planned once, and kernels then read the caller's own arrays.

Whatever is out of the ordinary changes nothing here, and is left to the general way, which converts, waits and refuses.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.engine import mutation
from replay_core.engine.field_writes import model_of
from replay_core.engine.mutation import NO_ROOM
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.gate import run_locked
from replay_core.jit import Bytes, Objects, ReadOnly, Record, keeping_gil, kernel
from replay_core.jit.memory import bytes_at
from replay_core.jit.objects import rows_if_like
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec import tree
from replay_core.spec.keys import as_priorities, check_priorities
from replay_core.storage.items.layout import Layout, nbytes_of
from replay_core.storage.items.packed import NO_INT32
from replay_core.storage.items.packed_kernels import interleave
from replay_core.storage.pool.blobs import Blob

MOST_BYTES = 2**18  # of one insert, since it holds the GIL
_MOST_ROWS = 2**10
_INSERTS_A_ROUND = 4  # of the largest size


class JoinedField(Record):
    """One column of a `Joining`."""

    model: int  # the address of its `model_of`
    size: int
    offset: int


class Joining(Record):
    """How a caller's columns are joined, so that each row's fields lie together."""

    fields: ReadOnly[JoinedField]
    stride: int
    capacity: int  # rows
    data: Bytes


@kernel
def join_columns(joining: Joining, columns: Objects) -> int:
    """Returns how many rows they have. That is 0 unless they are like their models, of one length, and not too long."""
    count = 0
    if len(columns) != len(joining.fields):
        return 0
    for index in range(len(columns)):
        field = joining.fields[index]
        address, rows = rows_if_like(columns[index], field.model)
        if not 0 < rows <= joining.capacity or (index > 0 and rows != count):
            return 0
        count = rows
        interleave(bytes_at(address, count * field.size), count, field.offset, joining.stride, joining.data)
    return count


_join_with_gil = keeping_gil(join_columns)
_insert_with_gil = keeping_gil(mutation.insert)


class BoundInsert:
    """Inserts items whose fields all lie in their heads. It makes its change in one kernel, so it needs no gate.

    Make it with the engine's lock held.
    """

    def __init__(self, tables: Tables, table: LiveTable, layout: Layout) -> None:
        self.plan_version = table.plan_version
        self._tables = tables
        self._table = table
        self._layout = layout
        self._leaves_of = tree.leaf_getter(layout.signature.node)
        self._plan()
        self.start_round()

    def _plan(self) -> None:
        self._key_count = self._tables.key_count
        self._layout_ids = self._table.routes[self._layout.text]
        self._plan_joining([place.offset for place in self._layout.places], self._layout.inline, 1)
        self._heads = np.arange(len(self._blobs), dtype=np.int32)

    def _plan_joining(self, offsets: Sequence[int], blob_bytes: int, blobs_a_row: int) -> None:
        """Each row's fields go to their `offsets` in so many consecutive `_blobs`."""
        fields = self._layout.signature.fields
        stride = blobs_a_row * blob_bytes
        capacity = min(MOST_BYTES // stride, _MOST_ROWS)
        models = [id(model_of(field.shape, field.dtype)) for field in fields]
        self._joining = Joining(
            fields=JoinedField.array(map(JoinedField, models, map(nbytes_of, fields), offsets)),
            stride=stride,
            capacity=capacity,
            data=np.zeros(capacity * stride, np.uint8),
        )
        self._blobs = np.zeros(capacity * blobs_a_row, Blob.dtype)
        self._blobs["address"] = self._joining.data.address + blob_bytes * np.arange(len(self._blobs))
        self._blobs["length"] = blob_bytes

    def start_round(self) -> None:
        """A round ends in an insert of the general way, after which the engine tidies up and looks at its memory."""
        self._rows_left = _INSERTS_A_ROUND * self._joining.capacity

    def insert(self, data: Any, priorities: Any) -> np.ndarray | None:
        """Returns the keys, or None if it has inserted nothing."""
        columns = self._leaves_of(data)
        checked = NO_PRIORITIES if priorities is None else self._check_priorities(priorities, columns)
        if checked is None:
            return None
        return run_locked(self._tables.lock, self._insert, columns, checked)

    def _check_priorities(self, priorities: Any, columns: tuple[Any, ...]) -> np.ndarray | None:
        if not columns or type(columns[0]) is not np.ndarray or not columns[0].ndim:
            return None
        if len(columns[0]) > self._joining.capacity:
            return None
        try:
            checked = as_priorities(priorities, len(columns[0]))
            check_priorities(checked, self._table.priority_limit)
        except InvalidInputError:
            return None
        return checked

    def _insert(self, columns: tuple[Any, ...], priorities: np.ndarray) -> np.ndarray | None:
        table = self._table
        if self._rows_left <= 0 or table.plan_version != self.plan_version:
            return None
        count = self._join(columns)
        if not count or (table.admission.may_block_inserts and table.admission.room(by_bytes=False) < count):
            return None
        first_key, inserted = self._append(count, priorities)
        if inserted == NO_ROOM:
            return None
        self._rows_left -= count
        if table.waiters:
            self._tables.wake(table)
        if inserted < count:
            error = OutOfMemoryError(f"no memory for more items; {inserted} of {count} items went in")
            error.inserted = inserted
            raise error
        return np.arange(first_key, first_key + count, dtype=np.int64)

    def _join(self, columns: tuple[Any, ...]) -> int:
        return _join_with_gil(self._joining, columns)

    def _append(self, count: int, priorities: np.ndarray) -> tuple[int, int]:
        """Insert the joined rows. Returns the first key, and how many went in or NO_ROOM."""
        heads = self._heads[:count]
        return _insert_with_gil(
            self._table.state, self._blobs, heads, NO_INT32, self._layout_ids, NO_INT32, priorities, self._key_count
        )
