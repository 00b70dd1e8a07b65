"""A service in the client's own process."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

from replay_core.checkpoint.checkpointer import Checkpointer
from replay_core.client.backend import Backend
from replay_core.client.handover import Handover, HandoverLog
from replay_core.client.inserter import Inserter, Rider
from replay_core.engine.bound.draw import BoundDraw
from replay_core.engine.engine import Engine
from replay_core.engine.pieces import let_others_in
from replay_core.errors import ClosedError
from replay_core.protocol import calls
from replay_core.protocol.calls import Blocked, Drawn, SampleRequest, ServiceCall, Update, Write, Written
from replay_core.spec.batch import SampleInfo
from replay_core.storage.batches.delivery import pack, read, read_unpadded
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.storage.items.packed import ItemView, PackedItems
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import HeldBlobs
from replay_core.storage.sending.mirror import Mirror, drop_dead
from replay_core.waiting import Deadline

_can_undo = operator.attrgetter("can_undo")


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


class Embedded(Backend):
    """An engine in this process, which is called directly."""

    longest_wait = 0.0  # no longer than a slice, since only between those is a close or a signal noticed

    def __init__(self, checkpointer: Checkpointer) -> None:
        """Take the checkpointer and its engine over, and close them in the end."""
        engine = self._engine = self.engine = checkpointer.engine
        self.bound = engine.bound
        self._checkpointer = checkpointer
        self._handovers = HandoverLog()

    def inserter(self, store: Any = None) -> EmbeddedInserter:
        return EmbeddedInserter(self.run, self._engine, store)

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> Drawn:
        deliver = read_unpadded if requests and requests[0].packed else read
        if not self._engine.uses_items_up:  # so there is never anything to take back
            return self._engine.draw(requests, updates, deliver)
        self._report()
        number = self._handovers.begin(handover, self._report)
        drawn = self._engine.draw(requests, updates, deliver, number)
        if isinstance(drawn, Blocked) or not any(map(_can_undo, drawn)):
            self._handovers.forget(number)
        return drawn

    def take_bound(self, bound: BoundDraw, beta: float, handover: Handover) -> tuple[SampleInfo, ColumnBlock] | None:
        """As `draw`, for a bound draw that uses items up."""
        self._report()
        number = self._handovers.begin(handover, self._report)
        with bound.lock:
            drawn = bound.take(beta, self._engine.handovers, number)
        if drawn is None:
            self._handovers.forget(number)
        return drawn

    def _report(self) -> None:
        """Tell the engine how hand-overs have ended."""
        if (report := self._handovers.due()) is not None:
            self._engine.settle(*report)
            self._handovers.confirm(report)

    def run(self, call: ServiceCall[Any], deadline: Deadline) -> Any:
        self._report()
        kind = call.kind
        if kind.method == "fetch":
            table, keys, view = call.arguments
            return self._engine.fetch(table, keys, view, pack if kind is calls.fetch_packed else read)
        return kind.method_of(self._engine)(*call.arguments)

    def check_can_save(self, path: Path | None) -> None:
        self._checkpointer.folder_for(path)

    def checkpoint(self, path: Path | None, deadline: Deadline) -> str:
        self._report()
        return self._checkpointer.save(path, deadline)

    def close(self) -> None:
        with contextlib.suppress(ClosedError):  # from `_Gone`, if this has run before
            self._checkpointer.close()
        self.bound = None
        self._checkpointer = cast(Checkpointer, _Gone())
        self._engine = self.engine = cast(Engine, _Gone())


class _Gone:
    """Stands in for a closed engine, so that its memory is freed though the client lives on."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError("the replay service is closed")
