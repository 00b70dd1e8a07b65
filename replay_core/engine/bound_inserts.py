"""Which tables have a bound insert, and of which kind."""

from typing import Any

from replay_core.engine.bound_insert import MOST_BYTES, BoundInsert
from replay_core.engine.tables import Tables
from replay_core.storage.items.layout import Layout


class BoundInserts(dict[str, BoundInsert]):
    """An engine's bound inserts, by table."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def note(self, name: str, layout: Layout) -> None:
        """Items of the table's own signature have been inserted the general way, with this layout.

        They are bound if they are small, of fixed size and in memory, and the table counts no bytes.
        """
        table = self._tables[name]
        if (bound := self.get(name)) is not None and bound.plan_version == table.plan_version:
            bound.start_round()
            return
        if layout.tracks or not 0 < layout.inline <= MOST_BYTES // 4 or table.config.max_bytes or table.store.disk:
            return
        if table.state.holds_steps:
            from replay_core.engine.steps.bound_insert import BoundStepInsert  # before the lock, since it may compile

            with self._tables.lock:
                steps: Any = table.contents
                if steps.kind.default_view is not None and not steps.rows.layout.tracks and not self._tables.closed:
                    self[name] = BoundStepInsert(self._tables, table, layout)
        else:
            with self._tables.lock:
                if layout.text in table.routes and not self._tables.closed:
                    self[name] = BoundInsert(self._tables, table, layout)
