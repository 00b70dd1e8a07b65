"""A bound draw or `get`, whose kernels read straight into the batch's arrays."""

import functools
from collections.abc import Callable

import numpy as np

from replay_core.engine.choosers import Chooser
from replay_core.engine.drawing import Drawer
from replay_core.engine.index import sampling
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.engine.taking.handovers import Handovers, Taken
from replay_core.errors import InvalidInputError
from replay_core.gate import run_locked
from replay_core.jit import keeping_gil
from replay_core.protocol.calls import NO_KEYS, DrawShape, SampleResult
from replay_core.protocol.sample_info import (
    INFO_LINES,
    KEY,
    allocate_info,
    floor_of,
    importance,
    info_dtype,
    place_info,
)
from replay_core.spec.batch import SampleInfo
from replay_core.spec.selectors import Selector
from replay_core.spec.views import ANY_STEP
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.storage.steps.returns import overflow_error
from replay_core.storage.steps.step_columns import BRIEF_BYTES, decode_columns, pack_columns

_NO_WEIGHTS = np.empty(0, np.float32)
_look_up = keeping_gil(sampling.look_up)
_weigh = keeping_gil(importance)
_place = keeping_gil(place_info)


class _TablePart:
    """A run of a bound draw's rows that one table gives. Weights are normalised in each `group`, or `by_table`."""

    def __init__(self, table: LiveTable, drawer: Drawer, view: str, count: int, group: int, by_table: bool) -> None:
        self.table = table
        self.count = count
        self.own = table.choosers.own
        self.plan_version = table.plan_version
        self.reader = reader = table.contents.reader(view)
        self.info = np.empty((INFO_LINES, count), np.int64)  # for a mix
        self.found = np.empty((sampling.FOUND_LINES, count), np.int32)
        self._drawer = drawer
        self._view = view
        self._group = group
        self._by_table = by_table
        self._sizes_vary = table.contents.sizes_vary
        self._needs_subset = table.contents.extent(view) is not ANY_STEP or table.choosers.is_by_age
        kernel = reader.bind(count)
        self.kernel = keeping_gil(kernel) if count * reader.item_bytes <= BRIEF_BYTES else kernel

    def admit(self, sampler: Selector | None, rows: int) -> "Chooser | None":
        """Who is to choose so many rows. None if the draw cannot be made now, or not as a bound one."""
        table = self.table
        state = table.state
        if table.plan_version != self.plan_version or table.admission.drawable() < rows:
            return None
        if self._sizes_vary and self._drawer.is_large(rows, state.nbytes // state.size):
            return None
        is_sparse = state.high > 4 * state.size and table.slots.is_sparse()
        if sampler is None and not (self._needs_subset or is_sparse):
            return self.own
        if is_sparse and table.slots.is_wasteful():  # the general way condenses them
            return None
        try:
            chooser = table.choosers.get(self._view, sampler)
        except InvalidInputError:  # the general way raises it with the table's name
            return None
        return chooser if chooser.rows_left(rows) >= rows else None

    def fill(
        self,
        chooser: "Chooser | None",
        beta: float,
        info: np.ndarray,
        weights: np.ndarray,
        buffer: np.ndarray,
        columns: np.ndarray,
        first_row: int = 0,
    ) -> None:
        """Draw the rows, unless they are in `found` and there is no `chooser`. Then weigh and read them."""
        reader = self.reader
        found = self.found
        is_drawn = chooser is not self.own
        if is_drawn and chooser is not None:
            chooser.draw(NO_KEYS, 0, info, found)
        if not self.kernel(
            reader.state, is_drawn, beta, self._group, self._by_table, found, info, weights, buffer, columns, first_row
        ):
            raise self.table.naming(overflow_error())
        if reader.note_read is not None:
            reader.note_read(info[KEY])

    def floor(self, chooser: Chooser) -> float:
        return floor_of(chooser.population or self.table.state.size, *chooser.measure(True))


class BoundDraw:
    """A draw or a `get` of one shape, with its checks and plans made. Hold `lock` for all but `lend`."""

    def __init__(self, tables: Tables, drawer: Drawer, shape: DrawShape) -> None:
        """The tables' readers have one `layout`."""
        parts, minibatches, view, self._by_table = shape
        self.lock = tables.lock
        self._tables = tables
        self._group = sum(rows for _, rows in parts)
        self._total = minibatches * self._group
        if len(parts) == 1:  # its minibatches are one run
            parts, minibatches = ((parts[0][0], self._total),), 1
        self._minibatches = minibatches
        self._parts = [
            _TablePart(tables[name], drawer, view, rows, self._group, self._by_table) for name, rows in parts
        ]
        reader = self._parts[0].reader
        self.uses_items_up = bool(self._parts[0].table.state.max_times)
        self._layout = reader.layout
        self._gives_refs = reader.gives_refs
        self._arrangement = reader.arrange(self._layout, self._total)
        self._info_dtype = info_dtype(self._total)
        self._populations = np.empty(self._total, np.int64)

    def draw(
        self, beta: float, sampler: Selector | None, records: np.ndarray | None = None
    ) -> tuple[SampleInfo, ColumnBlock] | None:
        """Draw a batch. If it `uses_items_up`, call `take` instead, which gives the `records`."""
        lines, info = allocate_info(self._info_dtype)
        buffer, columns, arrays = self._arrangement.allocate()
        fill = self._fill if len(self._parts) == 1 else self._fill_mix
        if not fill(beta, sampler, lines, info, buffer, columns, records):
            return None
        if self._gives_refs:
            return info, decode_columns(self._layout, arrays, self._tables.store.blobs)
        return info, ColumnBlock(self._layout.signature, arrays)

    def take(self, beta: float, handovers: Handovers, number: int) -> tuple[SampleInfo, ColumnBlock] | None:
        """Draw a batch that uses items up, as the hand-over with that number. Call it inside the gate."""
        taken = Taken(self._tables.live(self._parts[0].table.name), self._total, 0.0, 0)  # leases may have run out
        handovers.add(number, taken)
        drawn = self.draw(beta, None, taken.records)
        if drawn is None:
            handovers.make_final(number)
        return drawn

    def lend(self, beta: float, sampler: Selector | None) -> tuple[SampleInfo, ColumnBlock, Callable[[], bool]] | None:
        """An unfilled batch of one table, and a call that draws into it if it can."""
        if self.uses_items_up or self._gives_refs:
            return None
        lines, info = allocate_info(self._info_dtype)
        buffer, columns, arrays = self._arrangement.allocate()
        refill = functools.partial(run_locked, self.lock, self._fill, beta, sampler, lines, info, buffer, columns, None)
        return info, ColumnBlock(self._layout.signature, arrays), refill

    def _fill(
        self,
        beta: float,
        sampler: Selector | None,
        lines: np.ndarray,
        info: SampleInfo,
        buffer: np.ndarray,
        columns: np.ndarray,
        records: np.ndarray | None,
    ) -> bool:
        part = self._parts[0]
        chooser = part.admit(sampler, self._total)
        if chooser is None:
            return False
        # The kernel knows only the floor of the table's own sampler, and only as it is after the draw.
        floor = part.floor(chooser) if self._by_table and (records is not None or chooser is not part.own) else None
        if records is not None:
            chooser.take(NO_KEYS, 0, lines, part.found, 0, records)
        part.fill(chooser if records is None else None, beta, lines, info.weight, buffer, columns)
        if floor is not None:
            self._populations[:] = chooser.population or info.table_size
            _weigh(self._populations, info.probability, beta, self._group, floor, info.weight)
        if part.table.waiters:
            self._tables.wake(part.table)
        return True

    def _fill_mix(
        self,
        beta: float,
        sampler: Selector | None,
        lines: np.ndarray,
        info: SampleInfo,
        buffer: np.ndarray,
        columns: np.ndarray,
        records: np.ndarray | None,
    ) -> bool:
        admitted = []
        for part in self._parts:
            chooser = part.admit(sampler, self._minibatches * part.count)
            if chooser is None:
                return False
            admitted.append((part, chooser))
        start = 0
        for part, chooser in admitted * self._minibatches:
            part.fill(chooser, 0.0, part.info, _NO_WEIGHTS, buffer, columns, start)
            start = _place(part.info, chooser.population, start, lines, self._populations)
        floor = min(part.floor(chooser) for part, chooser in admitted) if self._by_table else 0.0
        _weigh(self._populations, info.probability, beta, self._group, floor, info.weight)
        for part in self._parts:
            if part.table.waiters:
                self._tables.wake(part.table)
        return True

    def draw_packed(self, sampler: Selector | None) -> SampleResult | None:
        """Draw from one table of steps for another process, which weighs the rows itself."""
        part = self._parts[0]
        chooser = part.admit(sampler, self._total)
        if chooser is None:
            return None
        mass, _ = chooser.measure(False)
        lines = np.empty((INFO_LINES, self._total), np.int64)
        data = self._arrangement.allocate_joined()
        part.fill(chooser, 0.0, lines, _NO_WEIGHTS, data, self._arrangement.joined_columns)
        packed = pack_columns(self._layout, self._total, data, self._tables.store.blobs)
        self._tables.wake(part.table)
        return SampleResult(lines, packed, None, mass, population=chooser.population)

    def read(self, keys: np.ndarray) -> tuple[SampleInfo, ColumnBlock] | None:
        """The items with these keys, if all are live. No counter moves."""
        part = self._parts[0]
        table = part.table
        lines, info = allocate_info(self._info_dtype)
        if table.plan_version != part.plan_version or _look_up(table.state, keys, False, lines, part.found) < len(keys):
            return None
        buffer, columns, arrays = self._arrangement.allocate()
        reader = part.reader
        if not part.kernel(reader.state, True, 0.0, 1, False, part.found, lines, _NO_WEIGHTS, buffer, columns, 0):
            return None
        if reader.note_read is not None:
            reader.note_read(keys)
        info.weight.fill(1.0)
        if self._gives_refs:
            return info, decode_columns(self._layout, arrays, self._tables.store.blobs)
        return info, ColumnBlock(self._layout.signature, arrays)
