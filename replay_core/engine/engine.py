"""All tables of a service, over one blob store and under one lock."""

import collections
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from replay_core.engine import intake, updating
from replay_core.engine.bound.calls import BoundCalls
from replay_core.engine.drawing import LARGE_IF_SERVED, Drawer
from replay_core.engine.index.state import KeyCount
from replay_core.engine.intake import NOTHING_WRITTEN
from replay_core.engine.items.layouts import Layouts
from replay_core.engine.large_reads import Deliver
from replay_core.engine.memory import check_growth, memory_limit
from replay_core.engine.pieces import MOST_ROWS_AT_ONCE, has_many_keys, slices
from replay_core.engine.table import LiveTable, Tally, import_steps
from replay_core.engine.tables import Tables
from replay_core.engine.taking.handovers import Handovers
from replay_core.engine.variables import Variables
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_LAYOUTS, MIN_KEY
from replay_core.protocol.calls import (
    Blocked,
    Drawn,
    Need,
    SampleRequest,
    SampleResult,
    TableStatus,
    Update,
    Write,
    Written,
)
from replay_core.spec.keys import check_places
from replay_core.spec.selectors import Fifo, Selector
from replay_core.spec.table import Table, TableInfo
from replay_core.storage.batches.delivery import pack
from replay_core.storage.pool.buffers import forget_buffers
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import ALL_NAMES, HeldBlobs

_MAX_RECEIPTS = 2**14
FIRST_CLOCK_KEY = 2 * MIN_KEY  # the keys of a seeded embedded run start below
_KEY_CLOCK_START = 1_767_225_600  # 2026-01-01


def key_by_clock() -> int:
    """A first key above those of every earlier run: 32 pass each microsecond, more than any engine hands out."""
    return FIRST_CLOCK_KEY + max(int((time.time() - _KEY_CLOCK_START) * 32e6), 0) % 2**55


class Engine:
    """A service's tables and variables, and the calls on them.

    Only `wait` blocks, and it changes nothing, so a caller that goes away while waiting loses nothing.
    """

    def __init__(self, tables: Iterable[Table] | Table, disk_dir: Path | None = None) -> None:
        configs = _check_tables(tables)
        in_order = all(isinstance(config.remover, Fifo) for config in configs)
        self.store = BlobStore(
            of_service=True,
            expected=4 * sum(config.max_size for config in configs),
            in_order=in_order,
            disk_dir=disk_dir,
        )
        self.is_seeded = any(config.seed is not None for config in configs)
        self.uses_items_up = any(config.max_times_sampled for config in configs)
        self._keys = KeyCount(next=MIN_KEY if self.is_seeded else key_by_clock())
        plans = np.zeros(MAX_LAYOUTS, np.int64)
        live = [LiveTable(config, self.store, plans, self._keys) for config in configs]
        self.handovers = Handovers()
        self.layouts = Layouts(plans, live, self.handovers)
        self.tables = Tables(live, self.store, self.layouts, self._keys)
        self.lock = self.tables.lock
        self.table = self.tables.live
        self.wait = self.tables.wait
        self.wake = self.tables.wake
        self.run_id = self.tables.run_id
        self.drawer = Drawer(self.tables, self.handovers, self.run_id)
        self.bound = BoundCalls(self.tables, self.drawer)
        self.receipts = self.tables.receipts
        self.variables = Variables()
        self._service_memory = int(min(memory_limit(), 2**56)) if disk_dir is None else 0

    def prepare_to_serve(self) -> None:
        """A server has more callers, and they outlive it. So even with a seed, its keys differ from its last run's."""
        self.drawer.large_bytes = min(self.drawer.large_bytes, LARGE_IF_SERVED)
        self.skip_keys(0)

    def skip_keys(self, bound: int) -> None:
        """Give no key that an earlier run may have given: none below `bound` or the clock's, nor any it reserved."""
        self.next_key = max(self.next_key, bound, key_by_clock())
        for table in self.tables.values():
            table.state.serial_limit = table.state.next_serial

    @property
    def closed(self) -> bool:
        return self.tables.closed

    def write(self, write: Write, held_blobs: HeldBlobs, session: int = 0, serial: int = 0) -> Written:
        packed = write.packed
        if packed is not None and packed.layouts and packed.layouts[0].stream:
            import_steps()
        with self.lock:
            written = self._write(write, held_blobs, session, serial)
        if written.inserted and write.table in self.tables:
            check_growth(self.tables[write.table])
        self.tables.keep_pace()
        return written

    def _write(self, write: Write, held_blobs: HeldBlobs, session: int, serial: int) -> Written:
        table = self.table(write.table) if write.packed is not None or len(write.ends) else None
        written = NOTHING_WRITTEN
        if session:
            last, receipt = self.receipts.get(session, (-1, written))
            if serial <= last:
                return receipt if serial == last else written
            self._keep_receipt(session, serial, written)  # first, so that a late twin cannot succeed where this fails
        if len(write.drop):
            held_blobs.drop(write.drop)
        if table is None:
            return written
        if len(write.ends):
            table.contents.end_episodes(write.ends)
        if write.packed is not None:
            try:
                written = intake.insert(table, write, write.packed, held_blobs, self.layouts)
            except InvalidInputError as error:
                raise table.naming(error) from None
            if session:
                self.receipts[session] = serial, written
            if table.config.max_bytes:  # larger items may have taken the place of many
                table.slots.adapt()
        if write.writer:
            table.tally_of(write.writer).count += written.inserted + len(write.ends)
        if table.waiters:
            self.wake(table)
        return written

    def _keep_receipt(self, session: int, serial: int, receipt: Written) -> None:
        self.receipts[session] = serial, receipt
        self.receipts.move_to_end(session)
        if len(self.receipts) > _MAX_RECEIPTS:
            self.receipts.popitem(last=False)

    @property
    def next_key(self) -> int:
        return self._keys.next

    @next_key.setter
    def next_key(self, key: int) -> None:
        self._keys.next = key

    def tally(self, name: str, writer: int) -> int:
        """How many items, and ends of episodes, the table has had from that writer."""
        with self.lock:
            return self.table(name).tallies.get(writer, Tally()).count

    def enroll(self) -> int:
        """The number of a new writer over shards: how many have asked before it."""
        with self.lock:
            self.tables.writers_enrolled += 1
            return self.tables.writers_enrolled - 1

    def release(self, held_blobs: HeldBlobs) -> None:
        with self.lock:
            held_blobs.drop(ALL_NAMES)
        self.tables.keep_pace()

    def update(self, updates: Sequence[Update]) -> int:
        """Apply the updates. Returns how many keys were live or, for the end of a lease, leased."""
        count = updating.apply(self.tables, updates)
        self.tables.keep_pace()
        return count

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deliver: Deliver, handover: int = 0
    ) -> Drawn:
        """Apply the updates, then serve every request or none. Requests name different tables.

        A draw that uses items up can be undone until `settle` is given its `handover` number. A second draw with the
        same number takes the place of the first.
        """
        if updates and has_many_keys(updates):
            self.update(updates)
            updates = ()
        return self.drawer.draw(requests, updates, deliver, handover)

    def draw_packed(self, requests: Sequence[SampleRequest], updates: Sequence[Update], handover: int) -> Drawn:
        """Draw for another process. It binds a plain draw whose columns travel as its kernel fills them."""
        table = self.tables.get(requests[0].table) if len(requests) == 1 and requests[0].is_plain else None
        if table is None or not table.contents.travels_as_columns or table.state.max_times:
            return self.draw(requests, updates, pack, handover)
        (request,) = requests
        shape = ((request.table, request.rows),), 1, request.view, False
        if (bound := self.bound.get(shape)) is not None:
            if updates:
                self.update(updates)
                updates = ()
            with self.lock:
                if (drawn := bound.draw_packed(request.sampler)) is not None:
                    return [drawn]
        result = self.draw(requests, updates, pack, handover)
        if not isinstance(result, Blocked):
            self.bound.note(shape)
        return result

    def settle(self, delivered: Sequence[int], failed: Sequence[int]) -> None:
        """Hear how hand-overs ended. Hearing it twice does no harm."""
        with self.lock:
            for number in delivered:
                self.handovers.make_final(number)
            for number in failed:
                self.handovers.fail(number)
            if failed:
                self.tables.changed.notify_all()
        self.tables.keep_pace()

    def fetch(
        self, name: str, keys: np.ndarray, view: str, deliver: Deliver, sampler: Selector | None = None
    ) -> SampleResult:
        """The live items among `keys`. No counter moves."""
        return self.drawer.fetch(name, keys, view, deliver, sampler)

    def keys(self, name: str, view: str = "", at: np.ndarray | None = None) -> np.ndarray:
        """The live keys, oldest first: all, or those `at` some places. A view may leave some out, or show more."""
        with self.lock:
            table = self.table(name)
            if (keys := table.keys(view, at)) is not None:
                return keys
            keys = table.slots.keys(table.contents.reader(view).shows_all)
        keys.sort(kind="stable")  # keys grow with time, and slots mostly lie in a few runs of them
        keys = keys[np.searchsorted(keys, 1) :]
        return keys if at is None else keys[check_places(at, len(keys))]

    def delete(self, name: str, keys: np.ndarray) -> int:
        deleted = 0
        for rows in slices(len(keys)):
            with self.lock:
                table = self.table(name)
                deleted += table.contents.delete(keys[rows])
                self.wake(table)
        with self.lock:
            table.slots.adapt()
        if len(keys) > MOST_ROWS_AT_ONCE or self.store.pieces_owed():
            self.tables.tidy()
        return deleted

    def clear(self, name: str) -> None:
        with self.lock:
            table = self.table(name)
            for taken in self.handovers.taken_from(table):  # nothing may come back
                taken.make_final()
            self.bound.forget(name)
            had_many_layouts = len(table.contents.layouts) > 1
            self.tables.cleared.append(table.clear())
            if had_many_layouts:
                self.layouts.review()
            self.wake(table)
            cleared = list(self.tables.cleared)
        self.tables.tidy()
        cleared.clear()  # their arrays are unmapped here, without the lock
        forget_buffers()

    def status(self, needs: Sequence[Need], updates: Sequence[Update], is_brief: bool = False) -> list[TableStatus]:
        if has_many_keys(updates):
            self.update(updates)
            updates = ()
        with self.lock:
            updating.apply_locked(self.tables, updates)
            for need in () if is_brief else needs:
                self.table(need.table).admission.note_asked(need)
                self.wake(self.tables[need.table])
            return [self.table(need.table).status(need, is_brief) for need in needs]

    def describe(self, names: Sequence[str] = ()) -> list[TableInfo]:
        with self.lock:
            return [self.table(name).info(self._service_memory) for name in names or self.tables]

    def close(self) -> None:
        """Refuse all further calls, and end every wait."""
        self.tables.close()
        self.variables.close()


def _check_tables(tables: Iterable[Table] | Table) -> list[Table]:
    configs = list(tables) if isinstance(tables, Iterable) else [tables]
    if not configs or not all(isinstance(config, Table) for config in configs):
        raise InvalidInputError(f"tables must be a list of one or more Table objects, got {tables!r}")
    for name, count in collections.Counter(config.name for config in configs).items():
        if count > 1:
            raise InvalidInputError(f"{count} tables are named {name!r}")
    return configs
