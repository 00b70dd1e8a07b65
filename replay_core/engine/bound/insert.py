"""A bound insert of a few rows."""

from typing import Any

import numpy as np

from replay_core.engine.bound.joining import InsertJoined, Joining, join_columns
from replay_core.engine.index.mutation import NO_ROOM
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.gate import run_locked
from replay_core.jit import keeping_gil
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec import tree
from replay_core.spec.keys import as_priorities, check_priorities
from replay_core.storage.items.layout import Layout

_INSERTS_A_ROUND = 4  # of the largest size
_join = keeping_gil(join_columns)


class BoundInsert:
    """Inserts rows of one layout into one table, straight from the caller's arrays."""

    def __init__(
        self, tables: Tables, table: LiveTable, layout: Layout, joining: Joining, insert: InsertJoined
    ) -> None:
        self.plan_version = table.plan_version
        self._tables = tables
        self._table = table
        self._leaves_of = tree.leaf_getter(layout.signature.node)
        self._joining = joining
        self._insert_joined = insert
        self.start_round()

    def start_round(self) -> None:
        """A round ends in an insert of the general way, after which the engine tidies up and looks at its memory."""
        self._rows_left = _INSERTS_A_ROUND * self._joining.capacity

    def insert(self, data: Any, priorities: Any) -> np.ndarray | None:
        """Insert all the rows and return their keys, or insert none and return None."""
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
        count = _join(self._joining, columns)
        if not count or (table.admission.may_block_inserts and table.admission.room(by_bytes=False) < count):
            return None
        first_key, inserted = self._insert_joined(count, priorities)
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
