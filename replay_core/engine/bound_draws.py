"""Repeated draws of steps. Each is checked and planned once, and then takes one kernel."""

from typing import TYPE_CHECKING

from replay_core.engine import batch_checks
from replay_core.protocol.calls import DrawShape

if TYPE_CHECKING:
    from replay_core.engine.engine import Engine
    from replay_core.engine.steps.bound import BoundDraw

_MOST_KEPT = 32


class BoundDraws(dict[DrawShape, "BoundDraw | None"]):
    """None stands for a draw that has been made once, or that cannot be bound."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def note(self, shape: DrawShape) -> None:
        """Such a draw has been made unbound. A view that changes at every batch is never bound."""
        if self._engine.tables[shape[0]].steps is None:
            return
        if shape not in self:
            if len(self) >= _MOST_KEPT:
                self.clear()
            self[shape] = None
        elif (bound := self.get(shape)) is None or bound.is_outdated:
            self[shape] = self._bind(*shape)

    def _bind(self, name: str, rows: int, view: str, group: int, by_table: bool) -> "BoundDraw | None":
        """None unless the draw is small, and uses no item up."""
        from replay_core.engine.steps.bound import BoundDraw  # before the lock, since it may have to compile

        engine = self._engine

        def bind_locked() -> BoundDraw | None:
            table = engine.table(name)
            if table.state.max_times or engine.is_large(rows, batch_checks.check_bytes(table, rows, view)):
                return None
            return BoundDraw(engine, table, rows, view, group, by_table)

        return engine.lock.run(bind_locked)
