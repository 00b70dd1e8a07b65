"""Inserting into an engine in this process."""

from collections.abc import Callable
from typing import Any

from replay_core.client.inserter import Inserter, Rider
from replay_core.engine.engine import Engine
from replay_core.engine.pieces import let_others_in
from replay_core.protocol.calls import ServiceCall, Write, Written
from replay_core.storage.items.packed import ItemView, PackedItems
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import HeldBlobs
from replay_core.storage.sending.mirror import Mirror, drop_dead
from replay_core.waiting import Deadline


class EmbeddedInserter(Inserter):
    """A way into an engine in this process.

    A writer's heads and rows go into the table as they are. Their blobs are copied first, through the `mirror`.
    """

    def __init__(
        self, run: Callable[[ServiceCall[Any], Deadline], Any], engine: Engine, store: BlobStore | None
    ) -> None:
        super().__init__(run, is_writer=store is not None)
        self._engine = engine
        self.mirror = None if store is None else Mirror(store, engine.store)
        self._held = self.mirror or HeldBlobs(engine.store)

    def _send(self, write: Write, deadline: Deadline, rider: Rider | None = None) -> Written:
        items: Any = write.packed
        is_in_store = items is not None and not isinstance(items, PackedItems)
        if is_in_store and self.mirror is not None and (len(items.layouts) > 1 or items.layouts[0].tracks):
            self._copy_blobs(self.mirror, items.as_heads()[0])
        return self._engine.write(write, self._held, *(write.receipt or ()))

    def _copy_blobs(self, mirror: Mirror, view: ItemView) -> None:
        done = 0
        while done < len(view.heads):
            if done and not mirror.state.lacking:
                let_others_in()
            with self._engine.lock:
                done = mirror.copy_some(view, done)

    def tidy(self, deadline: Deadline) -> None:
        if self.mirror is not None:
            with self._engine.lock:
                drop_dead(self.mirror.state)
            self._engine.tables.keep_pace()

    def close(self) -> None:
        self._engine.release(self._held)
