"""Which tables have a bound insert, and of which kind."""

from typing import Any

from replay_core.engine.bound_insert import MOST_BYTES, BoundInsert
from replay_core.engine.mutation import KeyCount
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.storage.items.layout import Layout


class BoundInserts(dict[str, BoundInsert]):
    """An engine's bound inserts, by table."""

    def __init__(self, tables: Tables, keys: KeyCount) -> None:
        self._tables = tables
        self._keys = keys

    def note(self, name: str, layout: Layout) -> None:
        """Items of the table's own signature have been inserted the general way, with this layout."""
        table = self._tables[name]
        bound = self.get(name)
        if bound is None or bound.routes is not table.routes:
            bound = self._bind(table, layout)
        if bound is not None:
            bound.start_round()
            self[name] = bound

    def _bind(self, table: LiveTable, layout: Layout) -> BoundInsert | None:
        """None unless the items are small, of fixed size and in memory, and the table counts no bytes."""
        if layout.tracks or not 0 < layout.inline <= MOST_BYTES // 4 or table.config.max_bytes or table.store.disk:
            return None
        if not table.state.holds_steps:
            return BoundInsert(self._tables, table, self._keys, layout)
        from replay_core.engine.steps.bound_insert import BoundStepInsert  # before the lock, since it may compile

        with self._tables.lock:
            steps: Any = table.contents
            if steps.kind.default_view is None or steps.rows.layout.tracks:  # it takes no transitions, or has blobs
                return None
            return BoundStepInsert(self._tables, table, self._keys, layout)
