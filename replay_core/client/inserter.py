"""Inserting into one engine: in chunks, as the limiter admits, and with each shared row sent once."""

from collections.abc import Callable

import numpy as np

from replay_core.client.backend import Backend, PendingItems
from replay_core.errors import RowsLostError
from replay_core.protocol.calls import Admission, Write, Written
from replay_core.spec.limiters import UNLIMITED
from replay_core.storage.packed import NO_INT32
from replay_core.storage.packed_kernels import sift_sent
from replay_core.storage.store import BlobStore
from replay_core.waiting import Deadline


class DirectInserter:
    def __init__(
        self,
        backend: Backend,
        write: Callable[[Write, Deadline], Written],
        release: Callable[[np.ndarray], None] | None,
        store: BlobStore | None,
    ) -> None:
        """`release` lets go of the rows that the service holds for a writer, given their names."""
        self._backend = backend
        self._write = write
        self._release = release
        self._store = store
        self._sent = np.zeros(0, bool)  # by row id: whether the service holds the row under that name
        self._held = np.zeros((2, 0), np.int32)  # the names that it may hold, and their rows' generations
        self._dropping = NO_INT32  # names that are to be dropped, until the service confirms it

    def put(
        self,
        table: str,
        pending: PendingItems,
        priorities: np.ndarray,
        keys: np.ndarray,
        deadline: Deadline,
        admission: Admission = Admission.ASK,
        streams: np.ndarray | None = None,
    ) -> None:
        done, room = 0, UNLIMITED
        while done < len(keys):
            rest = pending.select(slice(done, None)) if done else pending
            count = min(rest.chunk(), room, len(rest))
            part = rest if count == len(rest) else rest.select(slice(count))
            first_key, inserted = self.offer(table, part, priorities[done : done + count], deadline, admission)
            keys[done : done + inserted] = np.arange(first_key, first_key + inserted)
            done += inserted
            if inserted and admission == Admission.ASK:
                admission = Admission.CONTINUE
            if inserted < count:
                status = self._backend.wait(table, False, len(keys) - done, 0.0, deadline)
                while not status.room:
                    status = self._backend.await_turn(table, False, len(keys) - done, status.reason, deadline)
                room = status.room

    def offer(
        self, table: str, pending: PendingItems, priorities: np.ndarray, deadline: Deadline, admission: Admission
    ) -> Written:
        """Send one message, of which the table takes as many items as it admits now."""
        if self._store is None:
            return self._write(Write(table, pending.pack(None), priorities, admission), deadline)
        while True:
            drop = self._collect_dead(self._store)
            try:
                packed = pending.pack(self._sent)
                new = packed.names[packed.lengths[: packed.shared] >= 0]
                self._held = np.concatenate([self._held, [new, self._store.generations.take(new)]], axis=1)
                self._sent[new] = True
                written = self._write(Write(table, packed, priorities, admission, drop), deadline)
                self._dropping = NO_INT32
                return written
            except BaseException as error:
                self._sent[:] = False  # what the service holds is now unknown, so everything is sent anew
                if not isinstance(error, RowsLostError):
                    raise

    def _collect_dead(self, store: BlobStore) -> np.ndarray:
        """Forget, and return, the held names whose rows the writer no longer has."""
        if len(self._sent) < len(store.blobs):
            self._sent = np.concatenate([self._sent, np.zeros(len(store.blobs) - len(self._sent), bool)])
        dead = np.empty(self._held.shape[1], np.int32)
        count = sift_sent(store.state, self._held, self._sent, dead)
        self._held = self._held[:, : len(dead) - count].copy()
        self._dropping = np.concatenate([self._dropping, dead[:count]]) if len(self._dropping) else dead[:count]
        return self._dropping

    def tidy(self, deadline: Deadline) -> None:
        if self._store is not None and len(drop := self._collect_dead(self._store)):
            self._write(Write("", None, drop=drop), deadline)
            self._dropping = NO_INT32

    def close(self) -> None:
        if self._release is not None:
            self._release(np.concatenate([self._held[0], self._dropping]))
