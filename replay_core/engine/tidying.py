"""Giving an engine's unused memory back, in pieces between which other calls have the lock."""

import math
import threading

from replay_core.engine.contents import Contents
from replay_core.engine.pieces import let_others_in
from replay_core.storage.pool.store import BlobStore


class Tidier:
    """Releases what cleared tables held, and compacts the store. Call it without the lock."""

    def __init__(self, lock: threading.RLock, store: BlobStore) -> None:
        self.cleared: dict[Contents, None] = {}  # oldest first
        self._lock = lock
        self._store = store

    def run(self, pieces: float = math.inf) -> None:
        while self._do_piece():
            pieces -= 1
            if pieces <= 0:
                return
            let_others_in()

    def keep_pace(self) -> None:
        """After a call that may have freed bytes: do as many pieces as those are worth."""
        pieces = self._store.pieces_owed()
        if pieces or self.cleared:
            self.run(pieces)

    def _do_piece(self) -> bool:
        """Returns whether more may be left."""
        with self._lock:
            oldest = next(iter(self.cleared), None)
            if oldest is not None and not oldest.release_some():
                self._store.space.expect_nothing()
                del self.cleared[oldest]
            return self._store.tidy() or bool(self.cleared)
