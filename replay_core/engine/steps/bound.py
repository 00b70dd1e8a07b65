"""A draw of steps that is checked once and then made many times, each time by one kernel."""

from typing import Any

import numpy as np

from replay_core.engine.engine import Engine
from replay_core.engine.sampling import FOUND_LINES
from replay_core.engine.steps.locating import BoundState, draw_batch
from replay_core.engine.table import LiveTable
from replay_core.jit import keeping_gil
from replay_core.protocol.calls import SampleResult
from replay_core.protocol.sample_info import INFO_LINES, KEY, InfoArrays
from replay_core.spec.batch import SampleInfo
from replay_core.storage.buffers import allocate
from replay_core.storage.reading import Block
from replay_core.storage.returns import overflow_error
from replay_core.storage.step_columns import BRIEF_BYTES, arrange_columns, decode_columns, pack_columns

_NO_WEIGHTS = np.empty(0, np.float32)


class BoundDraw:
    """Call `draw` and `draw_packed` through `run`.

    They return None, with nothing changed, if the draw must wait, is outdated, has become large, or may meet a lease
    that has ended.
    """

    def __init__(self, engine: Engine, table: LiveTable, rows: int, view: str, group: int, by_table: bool) -> None:
        """The weights are normalised in each `group` rows, or `by_table`."""
        steps = table.steps
        assert steps is not None
        ready = steps.views.get(view)
        self._table = table
        self._steps = steps
        self._engine = engine
        self.run = engine.lock.run
        self._rows = rows
        self._layout = ready.plan.layout
        self._arrangement = arrange_columns(self._layout, rows)
        self._info = InfoArrays(rows)
        self._found = np.empty((FOUND_LINES, rows), np.int32)
        self._view = ready.state
        self._notes_short_rows = bool(steps.rows.mutable) and not ready.state.n_step
        self._state = BoundState(
            steps=steps.state,
            shown=ready.state,
            group=group,
            by_table=by_table,
            floors=np.empty(rows if by_table else 0),
            lines=np.empty(rows * ready.plan.record.width, np.int64),
            summed=np.empty(rows * ready.state.n_step, np.int64),
        )
        self._kernel: Any = keeping_gil(draw_batch) if rows * ready.item_bytes <= BRIEF_BYTES else draw_batch

    @property
    def is_outdated(self) -> bool:
        """Whether the table has been cleared since."""
        return self._table.steps is not self._steps

    def draw(self, beta: float) -> tuple[SampleInfo, Block] | None:
        lines, info = self._info.allocate()
        buffer, columns, arrays = self._arrangement.allocate()
        if not self._fill(beta, lines, info.weight, buffer, columns, True):
            return None
        return info, decode_columns(self._layout, arrays, self._table.store.blobs)

    def draw_packed(self) -> SampleResult | None:
        """For another process, which weighs the rows itself."""
        lines = np.empty((INFO_LINES, self._rows), np.int64)
        data = allocate(self._arrangement.nbytes)
        if not self._fill(0.0, lines, _NO_WEIGHTS, data, self._arrangement.joined_columns, False):
            return None
        packed = pack_columns(self._layout, self._rows, data, self._table.store.blobs)
        return SampleResult(lines, packed, None, self._state.mass)

    def _fill(
        self, beta: float, lines: np.ndarray, weights: np.ndarray, buffer: np.ndarray, columns: np.ndarray, align: bool
    ) -> bool:
        table = self._table
        state = table.state
        if table.steps is not self._steps or self._engine.closed or state.leased:
            return False
        if table.admission.drawable() < self._rows:
            return False
        if table.sizes_vary and self._engine.is_large(self._rows, state.nbytes // state.size):
            return False
        if state.waiting or state.retired or state.uses_census:
            table.slots.adapt()
        if not self._kernel(self._state, beta, self._found, lines, weights, buffer, columns, align):
            raise table.naming(overflow_error())
        if self._notes_short_rows:
            self._steps.short_rows.note_read(self._view, lines[KEY])
        if table.waiters.by_need:
            self._engine.wake(table)
        return True
