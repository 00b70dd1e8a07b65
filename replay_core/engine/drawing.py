"""The general way to a batch: one try at a draw, with the limiters' admission, or a fetch by keys."""

from collections.abc import Sequence

import numpy as np

from replay_core.engine import updating
from replay_core.engine.index import mutation, sampling
from replay_core.engine.index.sampling import FOUND_LINES, ROW
from replay_core.engine.large_reads import Deliver, LargeRead, release
from replay_core.engine.pieces import MOST_ROWS_AT_ONCE
from replay_core.engine.table import LiveTable
from replay_core.engine.tables import Tables
from replay_core.engine.taking.handovers import Handovers, Taken
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.protocol.calls import NO_KEYS, Blocked, Candidates, SampleRequest, SampleResult, Update
from replay_core.protocol.sample_info import INFO_LINES, KEY, PRIORITY, floor_of
from replay_core.spec.limiters import UNLIMITED
from replay_core.spec.selectors import Selector
from replay_core.spec.views import ANY_STEP

# From so many bytes on, data is copied without the lock. That costs some microseconds, and a server has more callers.
LARGE_IF_SERVED = 2**18
_LARGE_IF_EMBEDDED = 2**22
_LEAST_ROW_BYTES = _LARGE_IF_EMBEDDED // MOST_ROWS_AT_ONCE  # choosing a row takes as long as copying these


class Drawer:
    """Serves fetches, and the requests of a draw from all their tables or from none. Call it without the lock."""

    def __init__(self, tables: Tables, handovers: Handovers, run_id: int) -> None:
        self.large_bytes = _LARGE_IF_EMBEDDED if tables.store.disk is None else 0
        self._tables = tables
        self._handovers = handovers
        self._run_id = run_id

    def is_large(self, rows: int, row_bytes: int) -> bool:
        """Whether so many rows are read as a `LargeRead`."""
        return rows * (row_bytes + _LEAST_ROW_BYTES) >= self.large_bytes

    def fetch(
        self, name: str, keys: np.ndarray, view: str, deliver: Deliver, sampler: Selector | None = None
    ) -> SampleResult:
        """The live items among `keys`. No counter moves. `sampler` is a shard's part of the table's own `Recent`."""
        lock = self._tables.lock
        with lock:
            table = self._tables.live(name)
            try:
                row_bytes = _check_bytes(table, len(keys), view)
            except InvalidInputError as error:
                raise table.naming(error) from None
            if not self.is_large(len(keys), row_bytes):
                result = _look_up(table, keys, view, sampler)
                result.data = deliver(result.data)
                return result
            read = LargeRead(table, len(keys), view, lambda rows: _look_up(table, keys[rows], view, sampler))
        try:
            read.choose_rest(lock)
            read.deliver(deliver)
        finally:
            release([read], self._tables)
        return read.result

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deliver: Deliver, handover: int
    ) -> list[SampleResult] | Blocked:
        """Serve every request or none. It begins again if a table runs out in the middle of a large draw."""
        lock = self._tables.lock
        while True:
            large: list[LargeRead] = []
            try:
                with lock:
                    result = self._draw_all(requests, updates, deliver, handover, large)
                if not large or all(read.choose_rest(lock) for read in large):
                    for read in large:
                        read.deliver(deliver)
                    return result
            except BaseException:
                if large:
                    with lock:
                        self._handovers.undo(handover)
                raise
            finally:
                if large:
                    release(large, self._tables)
            updates = ()

    def _draw_all(
        self,
        requests: Sequence[SampleRequest],
        updates: Sequence[Update],
        deliver: Deliver,
        handover: int,
        large: list[LargeRead],
    ) -> list[SampleResult] | Blocked:
        """Admit and draw all parts, with the lock held. Those that it adds to `large` are yet to be finished."""
        if handover and self._handovers.has_failed(handover):
            raise InvalidInputError("the draw was given up before it arrived")
        if handover in self._handovers.open:
            self._handovers.undo(handover)
            self._tables.changed.notify_all()
        if updates:
            updating.apply_locked(self._tables, updates)
        admitted = []
        for request in requests:
            table = self._tables.live(request.table)
            try:
                row_bytes = _check_request(table, request)
                if not _is_admitted(table, request):
                    _check_worth_waiting(table, request.rows, request.view)
                    return Blocked(request.table, request.rows, table.admission.explain(request.need))
            except InvalidInputError as error:
                raise table.naming(error) from None
            admitted.append((table, request, self.is_large(request.rows, row_bytes)))
        parts = []
        try:
            for table, request, is_large in admitted:
                if is_large:
                    large.append(self._begin_large_draw(table, request, handover))
                    drawn = large[-1].result
                else:
                    drawn = self._draw_one(table, request, handover)
                    drawn.data = deliver(drawn.data)
                parts.append(drawn)
        except BaseException:
            self._handovers.undo(handover)
            raise
        if not handover and self._handovers.open:
            self._handovers.make_final(handover)
        return parts

    def _begin_large_draw(self, table: LiveTable, request: SampleRequest, handover: int) -> LargeRead:
        """Draw the first piece. Each row is an exact draw from the table as it was when its piece was chosen.

        All rows count at once, as the limiter admits them.
        """
        state = table.state
        clears = table.clears

        def draw_piece(rows: slice) -> SampleResult | None:
            if not rows.start:
                drawn = self._draw_one(table, _part_of(request, rows), handover)
                state.num_sampled += request.rows - drawn.info.shape[1]
                return drawn
            if table.clears != clears:
                return None
            if not state.size or not table.choosers.get(request.view, request.sampler).rows_left(1):
                state.num_sampled -= request.rows
                return None
            counted = state.num_sampled
            try:
                return self._draw_one(table, _part_of(request, rows), handover)
            finally:
                state.num_sampled = counted

        # Between two pieces, another draw could use up the items that this one was promised.
        return LargeRead(table, request.rows, request.view, draw_piece, in_one_piece=bool(state.max_times))

    def _knows_changes_since(self, table: LiveTable, run_id: int, version: int) -> bool:
        """Whether that moment lies in the table's past: in this run, or in one before its checkpoint."""
        return 0 <= version <= (table.state.version if run_id == self._run_id else table.earlier_runs.get(run_id, -1))

    def _draw_one(self, table: LiveTable, request: SampleRequest, handover: int) -> SampleResult:
        """Draw one table's part, which has been admitted. The result's data is yet to be delivered."""
        state = table.state
        if state.high > 4 * state.size:
            table.slots.adapt()
        chooser = table.choosers.get(request.view, request.sampler)
        reader = table.contents.reader(request.view)
        # A hindsight goal is chosen as its row is read. Read ahead, a seeded one would depend on when a thread ran.
        has_seeded_goals = reader.has_goals and table.config.seed is not None
        may_keep = bool(request.held or request.ahead) and chooser.may_keep and not has_seeded_goals
        held = NO_KEYS
        run_id, version = self._run_id, 0
        if request.held is not None and may_keep and self._knows_changes_since(table, *request.held.stamp):
            held = request.held.keys
            run_id, version = request.held.stamp
        info = np.empty((INFO_LINES, request.rows), np.int64)
        found = np.empty((FOUND_LINES, request.rows), np.int32)
        mass, least = chooser.measure(request.want_floor)
        drawn = SampleResult(info, None, None, mass, population=chooser.population)
        if request.want_floor:
            drawn.floor = floor_of(chooser.population or state.size, mass, least)
        if state.max_times:
            taken = Taken(table, request.rows, request.lease, request.client)
            self._handovers.add(handover, taken)
            missing = chooser.take(held, version, info, found, taken.lease, taken.records)
            drawn.can_undo = True
        else:
            missing = chooser.draw(held, version, info, found)
        if run_id != self._run_id:  # its candidates count, but what was read of them may since have been lost
            missing = sampling.look_up(state, info[KEY], False, np.empty_like(info), found)
        if missing < request.rows:
            missing = reader.list_changed(version, found, missing)
        drawn.data = reader.locate(info[KEY], found, missing)
        if missing < request.rows:
            drawn.places = found[ROW, :missing]
        if request.ahead and may_keep:
            keys = np.empty(request.ahead, np.int64)
            if chooser.draw_ahead(keys):
                drawn.ahead = Candidates(keys, (self._run_id, state.version))
        if table.waiters:
            self._tables.wake(table, always=bool(request.lease))  # waiters must learn when the new lease expires
        return drawn


def _look_up(table: LiveTable, keys: np.ndarray, view: str, sampler: Selector | None) -> SampleResult:
    """The result's data is yet to be delivered."""
    state = table.state
    reader = table.contents.reader(view)
    info, found, live = table.look_up(keys, reader.shows_all)
    if table.choosers.is_by_age:
        table.choosers.subset(ANY_STEP, sampler or table.config.sampler).correct_chances(info, found, live)
    if reader.shows_all and state.waiting:  # those without a priority would now get this one
        priorities = info[PRIORITY, :live].view(np.float64)
        priorities[priorities < 0] = mutation.largest_priority(state)
    data = reader.locate(info[KEY, :live], found, live)
    places = None if live == len(keys) else found[ROW, :live]
    return SampleResult(np.ascontiguousarray(info[:, :live]), data, places, table.choosers.own.measure(False)[0])


def _part_of(request: SampleRequest, rows: slice) -> SampleRequest:
    if rows.start == 0 and rows.stop >= request.rows:
        return request
    held = request.held and Candidates(request.held.keys[rows], request.held.stamp)
    return request._replace(rows=len(range(request.rows)[rows]), held=held, ahead=len(range(request.ahead)[rows]))


def _is_admitted(table: LiveTable, request: SampleRequest) -> bool:
    if table.admission.drawable(request.admitted) < request.rows:
        return False
    return not request.view or table.choosers.get(request.view, request.sampler).rows_left(request.rows) >= request.rows


def _check_request(table: LiveTable, request: SampleRequest) -> int:
    """Refuse a draw that the table can never serve. Returns what `_check_bytes` does."""
    config = table.config
    if not 0 <= request.rows <= table.largest_batch:
        raise InvalidInputError(
            f"a batch of {request.rows} can never be served: with max_size={config.max_size}, max_times_sampled="
            f"{config.max_times_sampled} and {config.limiter}, the most is {table.largest_batch}"
        )
    if request.view and table.contents.reader(request.view).shows_all:
        raise InvalidInputError("stored steps can be listed and fetched, but not drawn")
    row_bytes = _check_bytes(table, request.rows, request.view)
    if request.lease and table.state.max_times != 1:
        raise InvalidInputError(
            "a lease needs a table that gives each item once, such as Table.queue, "
            f"but max_times_sampled is {config.max_times_sampled}"
        )
    return row_bytes


def _check_bytes(table: LiveTable, rows: int, view: str) -> int:
    """Refuse a batch that is too large. Returns about how many bytes a row takes.

    Where items differ in size, only reading them tells, so the mean of those that the table now holds stands in.
    """
    reader = table.contents.reader(view)
    row_bytes = reader.row_bytes()
    if table.contents.sizes_vary:
        row_bytes = max(row_bytes, table.state.nbytes // max(table.slots.stored, 1))
    if rows * row_bytes > MAX_BATCH_BYTES:
        raise InvalidInputError(f"a batch of {rows} would take more than the limit of {MAX_BATCH_BYTES} bytes")
    return row_bytes + reader.summed_bytes


def _check_worth_waiting(table: LiveTable, rows: int, view: str) -> None:
    """Refuse a batch that must wait for items that the table has no room for."""
    config = table.config
    state = table.state
    most = _most_items_by_bytes(table)
    extent = table.contents.extent(view)
    most_rows = config.max_size * (1 + extent.across_episodes)  # each step may have a final observation
    if extent.before + extent.after > most_rows and not extent.may_end_early:
        cause = f"a whole view takes {extent.before + extent.after} steps, and max_size is {config.max_size}"
    elif state.keeps_all and not table.admission.room() and not state.leased:
        bound = str(config.limiter)
        if table.admission.is_full_of_bytes():
            bound = f"max_bytes={config.max_bytes}"
        cause = f"{state.size} items fill {bound}, and can give {table.admission.draws_left()} rows"
    elif most < config.limiter.least_size():
        cause = f"max_bytes={config.max_bytes} holds {most} items, and {config.limiter} needs more"
    elif state.max_times and most * state.max_times < rows:
        cause = f"max_bytes={config.max_bytes} holds {most} items, and max_times_sampled is {state.max_times}"
    else:
        return
    raise InvalidInputError(f"a batch of {rows} can never be served: {cause}")


def _most_items_by_bytes(table: LiveTable) -> int:
    """How many items fit `max_bytes`, where that is known: they are all of one size and share no blobs."""
    signature = table.signature
    if table.config.max_bytes is None or signature is None or signature.ragged or not signature.nbytes:
        return UNLIMITED
    if not table.contents.layouts or table.contents.shares_data:
        return UNLIMITED
    return table.config.max_bytes // signature.nbytes
