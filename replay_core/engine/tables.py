"""A service's tables by name, and what they share: the store, the keys, and so one lock."""

import threading
import time
from collections.abc import Iterable

from replay_core.engine.memory import MemoryWatch
from replay_core.engine.mutation import KeyCount
from replay_core.engine.table import LiveTable
from replay_core.engine.tidying import Tidier
from replay_core.errors import ClosedError, NotFoundError
from replay_core.protocol.calls import Need, TableStatus
from replay_core.storage.pool.store import BlobStore


class Tables(dict[str, LiveTable]):
    """Finds a table for a call, and lets calls wait until a table admits them."""

    def __init__(self, tables: Iterable[LiveTable], store: BlobStore, first_key: int) -> None:
        super().__init__((table.name, table) for table in tables)
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.closed = False
        self.store = store
        self.key_count = KeyCount(next=first_key)
        self.memory = MemoryWatch()
        self.tidier = Tidier(self.lock, store)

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
        """Without the lock: warn if the table will not fit, and give back the memory of what it has evicted."""
        self.memory.check(table)
        self.tidier.keep_pace()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for table in self.values():
                table.plan_version += 1
            self.changed.notify_all()
