"""All tables of a service, over one row store and under one lock."""

import collections
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from replay_core.engine.calls import NO_KEYS, Ask, Blocked, Candidates, Drawn, Standing, Update, Write, Written
from replay_core.engine.config import Table, TableInfo
from replay_core.engine.intake import Holds, Layouts, take_in
from replay_core.engine.memory import MemoryWatch
from replay_core.engine.table import LiveTable
from replay_core.errors import CheckpointError, ClosedError, InvalidInputError, NotFoundError
from replay_core.kernels import mutation, parcels, sampling
from replay_core.kernels.sampling import HEAD, LAYOUT, PLACE
from replay_core.limits import MIN_KEY
from replay_core.storage.parcel import ItemView
from replay_core.storage.store import RowStore
from replay_core.structure.keys import check_priorities

Deliver = Callable[[ItemView], Any]  # copies items out while the lock is held: `read` or `pack`
_MAX_RECEIPTS = 2**14
_KEY_CLOCK_START = 1_767_225_600  # 2026-01-01


def key_by_clock() -> int:
    """A first key above those of every earlier run: 32 pass each microsecond, more than any engine hands out."""
    return 2 * MIN_KEY + max(int((time.time() - _KEY_CLOCK_START) * 32e6), 0) % 2**55


class Engine:
    """Only `wait` blocks, and it changes nothing, so a caller that goes away while waiting loses nothing."""

    def __init__(self, tables: Iterable[Table] | Table) -> None:
        configs = _check_tables(tables)
        self.lock = threading.Lock()
        self.store = RowStore(counts_reuse=False, expected=4 * sum(config.max_size for config in configs))
        self.layouts = Layouts()
        self.tables = {config.name: LiveTable(config, self.store) for config in configs}
        for table in self.tables.values():
            table.state.plans = self.layouts.plans.ctypes.data
        self.epoch = secrets.randbits(63) | 1  # versions mean nothing across a restart
        self.next_key = MIN_KEY if any(config.seed is not None for config in configs) else key_by_clock()
        # The last write of each connection lane, as (serial, result), so that a retry inserts nothing twice.
        self.receipts: collections.OrderedDict[int, tuple[int, Written]] = collections.OrderedDict()
        self.save: Callable[[], str] | None = None  # set by whoever gives the engine a checkpoint folder
        self.memory = MemoryWatch()
        self.closed = False
        self._changed = threading.Condition(self.lock)
        self._scratch = np.empty(256, np.int32)

    def table(self, name: str) -> LiveTable:
        if self.closed:
            raise ClosedError("the replay service is closed")
        try:
            return self.tables[name]
        except (KeyError, TypeError):
            raise NotFoundError(f"there is no table {name!r:.300}; the tables are {list(self.tables)}") from None

    def write(self, write: Write, holds: Holds, lane: int = 0, serial: int = 0) -> Written:
        with self.lock:
            table = self.table(write.table) if write.parcel else None
            if lane:
                last, receipt = self.receipts.get(lane, (-1, Written(0, 0)))
                if serial <= last:
                    return receipt if serial == last else Written(0, 0)
                self._keep_receipt(lane, serial, Written(0, 0))  # a late twin must not succeed where this one fails
            parcels.drop_held(self.store.address, write.drop, holds.ids)
            if table is None or write.parcel is None:
                return Written(0, 0)
            first_key, before = self.next_key, table.state.num_inserted
            try:
                result = Written(first_key, take_in(table, write, write.parcel, holds, self.layouts, first_key))
            except InvalidInputError as error:
                raise _naming(table, error) from None
            finally:
                self.next_key += table.state.num_inserted - before
            if lane:
                self._keep_receipt(lane, serial, result)
            self._wake(table)
        self.memory.check(table)
        return result

    def _keep_receipt(self, lane: int, serial: int, result: Written) -> None:
        self.receipts[lane] = serial, result
        self.receipts.move_to_end(lane)
        if len(self.receipts) > _MAX_RECEIPTS:
            self.receipts.popitem(last=False)

    def release(self, holds: Holds) -> None:
        with self.lock:
            holds.release(self.store)

    def update(self, updates: Sequence[Update]) -> int:
        with self.lock:
            return self._update(updates)

    def _update(self, updates: Sequence[Update]) -> int:
        """Priorities were checked for NaN and sign where they came in."""
        for name, _, priorities in updates:
            table = self.table(name)
            if table.priority_limit < np.inf:
                check_priorities(priorities, table.priority_limit)
        live = 0
        for name, keys, priorities in updates:
            live += mutation.update(self.tables[name].address, keys, priorities, self._scratch)
        return live

    def draw(self, asks: Sequence[Ask], updates: Sequence[Update], deliver: Deliver) -> list[Drawn] | Blocked:
        """Apply the updates, then serve every ask or none. Asks name different tables."""
        with self.lock:
            if updates:
                self._update(updates)
            for ask in asks:
                table = self.table(ask.table)
                try:
                    table.check_batch(ask.rows)
                    if table.drawable(ask.admitted) < ask.rows:
                        table.check_blocked(ask.rows)
                        return Blocked(ask.table, ask.rows, table.explain(True, ask.rows))
                except InvalidInputError as error:
                    raise _naming(table, error) from None
            return [self._draw(self.tables[ask.table], ask, deliver) for ask in asks]

    def _draw(self, table: LiveTable, ask: Ask, deliver: Deliver) -> Drawn:
        state, held, version = table.state, NO_KEYS, 0
        if ask.held is not None and ask.held.stamp[0] == self.epoch and 0 <= ask.held.stamp[1] <= state.version:
            held, version = ask.held.keys, ask.held.stamp[1]
        sampling.measure(table.address, ask.want_floor)
        info, found = np.empty((5, ask.rows), np.int64), np.empty((4, ask.rows), np.int32)
        drawn = Drawn(info, None, None, state.mass, state.size * state.least / state.mass if state.least else 0.0)
        try:
            missing = sampling.draw(table.address, held, version, info, found)
            drawn.data = deliver(self._view(table, found, missing))
        finally:
            if state.dying:
                mutation.bury_drawn(table.address)
        if missing < ask.rows:
            drawn.places = found[PLACE, :missing]
        if ask.ahead:
            keys = np.empty(ask.ahead, np.int64)
            if sampling.draw_ahead(table.address, keys, np.empty(ask.ahead, np.int32)):
                drawn.ahead = Candidates(keys, (self.epoch, state.version))
        if table.wanted:
            self._wake(table)
        return drawn

    def _view(self, table: LiveTable, found: np.ndarray, count: int) -> ItemView:
        heads = found[HEAD, :count]
        if len(table.layouts) == 1:
            return ItemView(self.store.state.rows, heads, tuple(table.layouts.values()))
        if count and (found[LAYOUT, :count] == found[LAYOUT, 0]).all():
            return ItemView(self.store.state.rows, heads, (self.layouts.all[found[LAYOUT, 0]],))
        used, layout_of = np.unique(found[LAYOUT, :count], return_inverse=True)
        layouts = [self.layouts.all[index] for index in used.tolist()]
        return ItemView(self.store.state.rows, heads, layouts, layout_of.astype(np.int32))

    def fetch(self, name: str, keys: np.ndarray, deliver: Deliver) -> Drawn:
        """The live items among `keys`. No counter moves."""
        info, found = np.empty((5, len(keys)), np.int64), np.empty((4, len(keys)), np.int32)
        with self.lock:
            table = self.table(name)
            table.check_bytes(len(keys))
            live = sampling.look_up(table.address, keys, info, found)
            sampling.measure(table.address, False)
            data = deliver(self._view(table, found, live))
            places = None if live == len(keys) else found[PLACE, :live]
            return Drawn(np.ascontiguousarray(info[:, :live]), data, places, table.state.mass)

    def keys(self, name: str) -> np.ndarray:
        """All live keys, oldest first."""
        with self.lock:
            table = self.table(name)
            keys = table.items["key"][: table.state.high].copy()
        keys.sort(kind="stable")  # keys grow with time, and slots mostly lie in a few runs of them
        return keys[np.searchsorted(keys, 1) :]

    def delete(self, name: str, keys: np.ndarray) -> int:
        with self.lock:
            table = self.table(name)
            deleted: int = mutation.delete(table.address, keys)
            self._wake(table)
            return deleted

    def clear(self, name: str) -> None:
        with self.lock:
            table = self.table(name)
            table.clear()
            self.store.shrink_if_empty()
            self._wake(table)

    def survey(self, names: Sequence[str], updates: Sequence[Update]) -> list[Standing]:
        with self.lock:
            self._update(updates)
            return [self.table(name).standing() for name in names]

    def wait(self, name: str, sampling_: bool, rows: int, seconds: float, waited: float) -> Standing:
        """Block for up to `seconds` until the table admits a sample of `rows`, or an insert."""
        call, started = (sampling_, rows), time.monotonic()
        with self.lock:
            table, ticket = self.table(name), object()
            table.waiters[ticket] = (*call, started - waited)
            table.wanted[call] += 1
            try:
                self._wake(table)  # a sampler's need can make room for inserts
                self._changed.wait_for(lambda: self.closed or table.admits(*call), seconds)
                return self.table(name).standing(*call)
            finally:
                del table.waiters[ticket]
                table.wanted -= collections.Counter([call])
                table.seconds_waited[sampling_] += time.monotonic() - started

    def _wake(self, table: LiveTable) -> None:
        if table.wanted and any(table.admits(*call) for call in table.wanted):
            self._changed.notify_all()

    def describe(self, names: Sequence[str] = ()) -> list[TableInfo]:
        with self.lock:
            return [self.table(name).info() for name in names or self.tables]

    def checkpoint(self) -> str:
        if self.save is None:
            raise CheckpointError("this service has no checkpoint folder: start it with checkpoint_dir=")
        return self.save()

    def close(self) -> None:
        """Refuse all further calls, and end every wait."""
        with self.lock:
            self.closed = True
            self._changed.notify_all()


def _naming(table: LiveTable, error: InvalidInputError) -> InvalidInputError:
    return type(error)(f"table {table.name!r}: {error}")


def _check_tables(tables: Iterable[Table] | Table) -> list[Table]:
    configs = list(tables) if isinstance(tables, Iterable) else [tables]
    if not configs or not all(isinstance(config, Table) for config in configs):
        raise InvalidInputError(f"tables must be a list of one or more Table objects, got {tables!r}")
    for name, count in collections.Counter(config.name for config in configs).items():
        if count > 1:
            raise InvalidInputError(f"{count} tables are named {name!r}")
    return configs
