"""All tables of a service, over one blob store and under one lock."""

import collections
import functools
import math
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.engine import batch_checks, mutation, sampling
from replay_core.engine import lease_kernels as leases
from replay_core.engine.index.state import LEASED
from replay_core.engine.intake import HeldBlobs, Intake
from replay_core.engine.intake_kernels import Receipt, drop_held
from replay_core.engine.layouts import Layouts
from replay_core.engine.leases import Handovers, Taken
from replay_core.engine.memory import MemoryWatch
from replay_core.engine.rewriting import plan_rewrite
from replay_core.engine.sampling import FOUND_LINES, HEAD, LAYOUT, ROW
from replay_core.engine.table import LiveTable
from replay_core.engine.variables import Variables
from replay_core.engine.waiters import Need, Waiter
from replay_core.errors import ClosedError, InvalidInputError, NotFoundError
from replay_core.limits import MIN_KEY
from replay_core.protocol.calls import (
    NO_KEYS,
    Action,
    Blocked,
    Candidates,
    SampleRequest,
    SampleResult,
    TableStatus,
    Update,
    Write,
    Written,
)
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.keys import check_priorities
from replay_core.spec.selectors import Fifo
from replay_core.spec.table import Table, TableInfo
from replay_core.storage.packed import ItemView
from replay_core.storage.service_store import ServiceStore
from replay_core.sync import Mutex, Notifier, complete, ensure

Deliver = Callable[[ItemView], Any]  # copies items out while the lock is held: `read` or `pack`
_MAX_RECEIPTS = 2**14
_KEY_CLOCK_START = 1_767_225_600  # 2026-01-01


def key_by_clock() -> int:
    """A first key above those of every earlier run: 32 pass each microsecond, more than any engine hands out."""
    return 2 * MIN_KEY + max(int((time.time() - _KEY_CLOCK_START) * 32e6), 0) % 2**55


class Engine:
    """Only `wait` blocks, and it changes nothing, so a caller that goes away while waiting loses nothing."""

    def __init__(self, tables: Iterable[Table] | Table, disk_dir: Path | None = None) -> None:
        configs = _check_tables(tables)
        self.lock = Mutex()
        in_order = all(isinstance(config.remover, Fifo) for config in configs)
        self.store = ServiceStore(4 * sum(config.max_size for config in configs), in_order, disk_dir)
        self.layouts = Layouts()
        self.tables = {config.name: LiveTable(config, self.store, self.layouts.plans) for config in configs}
        self.run_id = secrets.randbits(63) | 1  # versions mean nothing across a restart
        is_seeded = any(config.seed is not None for config in configs)
        self.handovers = Handovers()
        self._review_layouts = functools.partial(self.layouts.review, self.tables.values(), self.handovers)
        self.intake = Intake(self.store, self.layouts, self._review_layouts, MIN_KEY if is_seeded else key_by_clock())
        self.uses_items_up = any(config.max_times_sampled for config in configs)
        # The last write of each session, as (serial, result), so that a retry inserts nothing twice.
        self.receipts: collections.OrderedDict[int, tuple[int, Receipt]] = collections.OrderedDict()
        self.variables = Variables()
        self.memory = MemoryWatch()
        self.closed = False
        self._changed = Notifier()
        self._scratch = np.empty(256, np.int32)

    def table(self, name: str) -> LiveTable:
        """With the lock held. Leases expire here, when the table is next looked at, so they need no thread."""
        if self.closed:
            raise ClosedError("the replay service is closed")
        try:
            table = self.tables[name]
        except (KeyError, TypeError):
            raise NotFoundError(f"there is no table {name!r:.300}; the tables are {list(self.tables)}") from None
        if table.state.leased and table.leases.expire():
            self._wake(table)
        return table

    def write(self, write: Write, held_blobs: HeldBlobs, session: int = 0, serial: int = 0) -> Written:
        receipt = self.lock.run(self._write, write, held_blobs, session, serial)
        if receipt.inserted and write.table in self.tables:
            self.memory.check(self.tables[write.table])
        if self.store.is_untidy:
            self.tidy(1 + (0 if write.packed is None else len(write.packed.data) >> 16))
        return Written(receipt.first_key, receipt.inserted)

    def _write(self, write: Write, held_blobs: HeldBlobs, session: int, serial: int) -> Receipt:
        table = self.table(write.table) if write.packed or len(write.ends) else None
        receipt = Receipt()
        if session:
            last, last_receipt = self.receipts.get(session, (-1, receipt))
            if serial <= last:
                return last_receipt if serial == last else receipt
            self._keep_receipt(session, serial, receipt)  # first, so that a late twin cannot succeed where this fails
        if len(write.drop):
            drop_held(self.store.state, write.drop, held_blobs.ids)
        if table is None:
            return receipt
        if len(write.ends) and table.steps is not None:
            table.steps.end_episodes(write.ends)
        if write.packed is not None:
            try:
                self.intake.insert(table, write, write.packed, held_blobs, receipt)
            except InvalidInputError as error:
                raise _naming(table, error) from None
        if table.waiters.by_need:
            self._wake(table)
        return receipt

    def tidy(self, pieces: float = math.inf) -> None:
        """Give unused memory back, in pieces between which other calls have the lock."""
        while self.lock.run(self.store.tidy) and (pieces := pieces - 1) > 0:
            time.sleep(1e-5)  # locks are not fair: without a pause, no waiter would get its turn

    def _keep_receipt(self, session: int, serial: int, receipt: Receipt) -> None:
        self.receipts[session] = serial, receipt
        self.receipts.move_to_end(session)
        if len(self.receipts) > _MAX_RECEIPTS:
            self.receipts.popitem(last=False)

    @property
    def next_key(self) -> int:
        return self.intake.desk.next_key

    @next_key.setter
    def next_key(self, key: int) -> None:
        self.intake.desk.next_key = key

    def release(self, held_blobs: HeldBlobs) -> None:
        self.lock.run(held_blobs.release, self.store)

    def update(self, updates: Sequence[Update]) -> int:
        """Returns how many keys were live or, for the end of a lease, leased."""
        return self.lock.run(self._update, updates)

    def _update(self, updates: Sequence[Update]) -> int:
        """Priorities were checked for NaN and sign where they came in."""
        rewrites = {}
        for index, update in enumerate(updates):
            table = self.table(update.table)
            if table.priority_limit < math.inf:
                check_priorities(update.priorities, table.priority_limit)
            if update.action == Action.WRITE:
                try:
                    rewrites[index] = plan_rewrite(table, update)
                except InvalidInputError as error:
                    raise _naming(table, error) from None
        count = 0
        for index, update in enumerate(updates):
            table = self.tables[update.table]
            if update.action == Action.PRIORITIZE:
                count += mutation.update(table.state, update.keys, update.priorities, self._scratch)
            elif update.action == Action.WRITE:
                count += complete(rewrites[index])
            elif update.action == Action.ACK:
                count += table.leases.ack(update.keys)
                self._wake(table)
            else:
                count += table.leases.nack(update.keys)
                self._wake(table)
        return count

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deliver: Deliver, handover: int = 0
    ) -> list[SampleResult] | Blocked:
        """Apply the updates, then serve every request or none. Requests name different tables.

        A draw that uses items up can be undone until `settle` is given its `handover` number. A second draw with the
        same number takes the place of the first.
        """
        return self.lock.run(self._draw_all, requests, updates, deliver, handover)

    def _draw_all(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deliver: Deliver, handover: int
    ) -> list[SampleResult] | Blocked:
        if handover and self.handovers.has_failed(handover):
            raise InvalidInputError("the draw was given up before it arrived")
        if handover in self.handovers.open:
            self._settle((), (), [handover])
        if updates:
            self._update(updates)
        for request in requests:
            table = self.table(request.table)
            try:
                batch_checks.check_rows(table, request.rows)
                if request.view and table.shows_all_steps(request.view):
                    raise InvalidInputError("stored steps can be listed and fetched, but not drawn")
                batch_checks.check_bytes(table, request.rows, request.view)
                if request.lease:
                    batch_checks.check_leasable(table)
                if table.admission.drawable(request.admitted) < request.rows:
                    batch_checks.check_worth_waiting(table, request.rows)
                    return Blocked(request.table, request.rows, table.admission.explain(True, request.rows))
            except InvalidInputError as error:
                raise _naming(table, error) from None
        try:
            parts = [self._draw(self.tables[request.table], request, deliver, handover) for request in requests]
        except BaseException:
            self.handovers.undo(handover)
            raise
        if not handover and self.uses_items_up:
            self.handovers.make_final(handover)
        return parts

    def _draw(self, table: LiveTable, request: SampleRequest, deliver: Deliver, handover: int) -> SampleResult:
        state = table.state
        held = NO_KEYS
        version = 0
        # Only an independent draw tells which steps it kept, so that their views can be looked at.
        may_keep = table.steps is None or not (state.max_times or table.config.sampler.is_ordered)
        if (
            request.held is not None
            and may_keep
            and request.held.stamp[0] == self.run_id
            and 0 <= request.held.stamp[1] <= state.version
        ):
            held = request.held.keys
            version = request.held.stamp[1]
        info = np.empty((INFO_LINES, request.rows), np.int64)
        found = np.empty((FOUND_LINES, request.rows), np.int32)
        mass, least = sampling.measure(state, request.want_floor)
        drawn = SampleResult(info, None, None, mass)
        if least:
            drawn.floor = state.size * least / mass
        if state.max_times:
            taken = Taken(table, request.rows, request.lease)
            self.handovers.add(handover, taken)
            missing = leases.take(state, held, version, taken.lease, info, found, taken.records)
            drawn.can_undo = True
        else:
            missing = sampling.draw(state, held, version, info, found)
        if table.steps is not None and missing < request.rows:
            missing = table.steps.list_changed(request.view, version, found, missing)
        drawn.data = deliver(self._items(table, request.view, found, missing))
        if missing < request.rows:
            drawn.places = found[ROW, :missing]
        if request.ahead and may_keep:
            keys = np.empty(request.ahead, np.int64)
            if sampling.draw_ahead(state, keys, np.empty(request.ahead, np.int32)):
                drawn.ahead = Candidates(keys, (self.run_id, state.version))
        if table.waiters.by_need:
            self._wake(table, always=bool(request.lease))  # waiters must learn when the new lease expires
        return drawn

    def settle(self, delivered: Sequence[int], failed: Sequence[int]) -> None:
        """Hear how hand-overs ended. Hearing it twice does no harm."""
        self.lock.run(self._settle, delivered, failed, ())

    def _settle(self, delivered: Sequence[int], failed: Sequence[int], repeated: Sequence[int]) -> None:
        for number in delivered:
            self.handovers.make_final(number)
        for number in failed:
            self.handovers.fail(number)
        for number in repeated:
            self.handovers.undo(number)
        if failed or repeated:
            self._changed.notify()

    def _items(self, table: LiveTable, view: str, found: np.ndarray, count: int) -> ItemView:
        if table.steps is not None:
            return table.steps.cut(table.steps.views.get(view), found, count)
        heads = found[HEAD, :count]
        if len(table.layouts) == 1:
            return ItemView(self.store.blobs, heads, tuple(table.layouts.values()))
        if count and (found[LAYOUT, :count] == found[LAYOUT, 0]).all():
            return ItemView(self.store.blobs, heads, (self.layouts.all[found[LAYOUT, 0]],))
        used, layout_of = np.unique(found[LAYOUT, :count], return_inverse=True)
        layouts = [self.layouts.all[index] for index in used.tolist()]
        return ItemView(self.store.blobs, heads, layouts, layout_of.astype(np.int32))

    def fetch(self, name: str, keys: np.ndarray, view: str, deliver: Deliver) -> SampleResult:
        """The live items among `keys`. No counter moves."""
        return self.lock.run(self._fetch, name, keys, view, deliver)

    def _fetch(self, name: str, keys: np.ndarray, view: str, deliver: Deliver) -> SampleResult:
        table = self.table(name)
        try:
            batch_checks.check_bytes(table, len(keys), view)
        except InvalidInputError as error:
            raise _naming(table, error) from None
        info = np.empty((INFO_LINES, len(keys)), np.int64)
        found = np.empty((FOUND_LINES, len(keys)), np.int32)
        live = sampling.look_up(table.state, keys, table.shows_all_steps(view), info, found)
        mass, _ = sampling.measure(table.state, False)
        data = deliver(self._items(table, view, found, live))
        places = None if live == len(keys) else found[ROW, :live]
        return SampleResult(np.ascontiguousarray(info[:, :live]), data, places, mass)

    def keys(self, name: str, view: str = "") -> np.ndarray:
        """All live keys, oldest first."""
        keys = self.lock.run(self._keys_by_slot, name, view)
        keys.sort(kind="stable")  # keys grow with time, and slots mostly lie in a few runs of them
        return keys[np.searchsorted(keys, 1) :]

    def _keys_by_slot(self, name: str, view: str) -> np.ndarray:
        table = self.table(name)
        items = table.slots.items[: table.state.high]
        if table.steps is not None and not table.shows_all_steps(view):
            return items["key"][items["older"] >= LEASED]
        return items["key"].copy()

    def delete(self, name: str, keys: np.ndarray) -> int:
        deleted = self.lock.run(self._delete, name, keys)
        if self.store.is_untidy:
            self.tidy()
        return deleted

    def _delete(self, name: str, keys: np.ndarray) -> int:
        table = self.table(name)
        deleted = table.delete(keys)
        self._wake(table)
        return deleted

    def clear(self, name: str) -> None:
        self.lock.run(self._clear, name)
        self.tidy()

    def _clear(self, name: str) -> None:
        table = self.table(name)
        self.handovers.forget_table(table)
        had_many_layouts = len(table.layouts) > 1
        table.clear()
        self.store.space.expect_nothing()
        if had_many_layouts:
            self._review_layouts()
        self._wake(table)

    def status(self, names: Sequence[str], updates: Sequence[Update]) -> list[TableStatus]:
        return self.lock.run(self._status, names, updates)

    def _status(self, names: Sequence[str], updates: Sequence[Update]) -> list[TableStatus]:
        self._update(updates)
        return [self.table(name).status() for name in names]

    def wait(self, name: str, sampling_: bool, rows: int, seconds: float, waited: float) -> TableStatus:
        """Block for up to `seconds` until the table admits a sample of `rows`, or an insert."""
        table = self.lock.run(self.table, name)
        waiter = Waiter(Need(sampling_, rows), time.monotonic() - waited)
        return ensure(lambda: self._wait(table, waiter, seconds), lambda: self.lock.run(table.waiters.discard, waiter))

    def _wait(self, table: LiveTable, waiter: Waiter, seconds: float) -> TableStatus:
        end = waiter.slice_started + seconds

        def join() -> None:
            table.waiters.add(waiter)
            self._wake(table)  # a sampler's need can make room for inserts

        def next_look() -> float:
            """Now if the call is admitted; otherwise the end, or the moment at which a lease may admit it."""
            if self.table(table.name).admission.admits(*waiter.need):
                return -math.inf
            if table.state.leased:
                return min(end, table.leases.next_expiry)
            return end

        def is_sooner() -> bool:
            return self.lock.run(next_look) < due

        self.lock.run(join)
        while (due := self.lock.run(next_look)) > -math.inf and (now := time.monotonic()) < end:
            self._changed.wait(is_sooner, due - now)
        return self.lock.run(lambda: self.table(table.name).status(*waiter.need))

    def _wake(self, table: LiveTable, always: bool = False) -> None:
        needs = table.waiters.by_need
        if needs and (always or any(table.admission.admits(*need) for need in needs)):
            self._changed.notify()

    def describe(self, names: Sequence[str] = ()) -> list[TableInfo]:
        return self.lock.run(lambda: [self.table(name).info() for name in names or self.tables])

    def close(self) -> None:
        """Refuse all further calls, and end every wait."""
        self.lock.run(setattr, self, "closed", True)
        self.variables.close()
        self._changed.notify()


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
