"""A service's tables by name, and what they share: the store, the layouts, the keys, and so one lock."""

import collections
import math
import secrets
import threading
import time
from collections.abc import Iterable

from replay_core.engine.contents import Contents
from replay_core.engine.index.state import KeyCount
from replay_core.engine.items.layouts import Layouts
from replay_core.engine.memory import check_growth
from replay_core.engine.pieces import let_others_in
from replay_core.engine.table import LiveTable
from replay_core.errors import ClosedError, NotFoundError
from replay_core.protocol.calls import Need, TableStatus, Written
from replay_core.storage.pool.store import BlobStore


class Tables(dict[str, LiveTable]):
    """Finds a table for a call, lets calls wait until a table admits them, and gives unused memory back."""

    def __init__(self, tables: Iterable[LiveTable], store: BlobStore, layouts: Layouts, key_count: KeyCount) -> None:
        super().__init__((table.name, table) for table in tables)
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.closed = False
        self.store = store
        self.layouts = layouts
        self.key_count = key_count
        self.run_id = secrets.randbits(63) | 1  # versions mean nothing across a restart
        # The last write of each session, as (serial, result), so that a retry inserts nothing twice.
        self.receipts: collections.OrderedDict[int, tuple[int, Written]] = collections.OrderedDict()
        self.writers_enrolled = 0
        self.cleared: list[Contents] = []  # whose blobs are yet to be released, oldest first

    def live(self, name: str) -> LiveTable:
        """The table of that name, with the lock held. Its leases expire here, so they need no thread."""
        if self.closed:
            raise ClosedError("the replay service is closed")
        try:
            table = self[name]
        except (KeyError, TypeError):
            raise NotFoundError(f"there is no table {name!r:.300}; the tables are {list(self)}") from None
        if table.state.leased and table.leases.expire():
            self.wake(table)
        return table

    def wait(self, need: Need, seconds: float, waited: float) -> TableStatus:
        """Block for up to `seconds` until the table admits the call, which has already `waited` so long."""
        start = time.monotonic()
        end = start + seconds
        with self.lock:
            table = self.live(need.table)
            table.choosers.get(need.view, need.sampler)  # a bad need must not fail the calls that wake it
            table.waiters.setdefault(need, []).append(start - waited)
            try:
                self.wake(table)  # a sampler's need can make room for inserts
                while not self.live(need.table).admission.admits(need) and (now := time.monotonic()) < end:
                    due = min(end, table.leases.next_expiry) if table.state.leased else end
                    self.changed.wait(due - now)
                return table.status(need)
            finally:
                table.waiters[need].remove(start - waited)
                if not table.waiters[need]:
                    del table.waiters[need]
                table.seconds_waited[need.sampling] += time.monotonic() - start

    def wake(self, table: LiveTable, always: bool = False) -> None:
        """Wake the waiting calls if a change admits one. Call it with the lock held."""
        if table.waiters and (always or any(map(table.admission.admits, table.waiters))):
            self.changed.notify_all()

    def after_write(self, table: LiveTable) -> None:
        """Warn if the table will not fit, and give back the memory of what it has evicted. Call it without the lock."""
        check_growth(table)
        self.keep_pace()

    def keep_pace(self) -> None:
        """Tidy for as many pieces as the bytes freed lately are worth. Call it without the lock."""
        pieces = self.store.pieces_owed()
        if pieces or self.cleared:
            self.tidy(pieces)

    def tidy(self, pieces: float = math.inf) -> None:
        """Release what cleared tables held, and compact the store. It takes the lock for one piece at a time."""
        while True:
            with self.lock:
                if self.cleared and not self.cleared[0].release_some():
                    self.store.space.expect_nothing()
                    del self.cleared[0]
                is_more_left = self.store.tidy() or self.cleared
            pieces -= 1
            if not is_more_left or pieces <= 0:
                return
            let_others_in()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for table in self.values():
                table.plan_version += 1
            self.changed.notify_all()
