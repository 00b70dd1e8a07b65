"""Inserting into one server."""

from collections.abc import Callable
from typing import Any

from replay_core.client.inserter import Inserter, Rider
from replay_core.client.remote.sessions import Session, SessionPool
from replay_core.errors import ReplayError
from replay_core.protocol import calls
from replay_core.protocol.calls import ServiceCall, Write, Written
from replay_core.storage.items.packed import PackedItems
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import ALL_NAMES
from replay_core.storage.sending.sent_blobs import SentBlobs
from replay_core.waiting import Deadline


class RemoteInserter(Inserter):
    """A way into one server. It also gives its messages as calls, for those who send to several servers at once.

    A writer keeps to one session, since that one's connection holds its blobs.
    """

    def __init__(
        self, run: Callable[[ServiceCall[Any], Deadline], Any], sessions: SessionPool, store: BlobStore | None
    ) -> None:
        super().__init__(run, is_writer=store is not None)
        self._sessions = sessions
        self._session: Session | None = None
        self._sent = None if store is None else SentBlobs(store)

    def call_of(self, write: Write, rider: Rider | None = None) -> ServiceCall[Any]:
        """The call that makes a write. After a `RowsLostError`, the next one sends everything anew."""
        sent = self._sent
        if sent is None:
            return calls.write(write)
        # If it could not connect for lack of a thread, a connected session may be idle by now.
        if self._session is None or self._session.lacks_thread:
            self._session = self._sessions.take()
        items = write.packed
        changes_held = len(write.drop) > 0
        if items is not None and not isinstance(items, PackedItems):
            changes_held = len(items.layouts) > 1 or bool(items.layouts[0].tracks)
            if changes_held:
                drop = sent.take_dead()
                write = write._replace(packed=sent.pack(*items.as_heads()), drop=drop)
            else:
                write = write._replace(packed=items.pack())
        call: ServiceCall[Any] = calls.write(write)
        if rider is not None:
            call = calls.write_and_draw(rider.requests, rider.updates, rider.handover, write)
        if changes_held:
            call.then(sent.expect_answer())
        return call.over(self._session)

    def _send(self, write: Write, deadline: Deadline, rider: Rider | None = None) -> Written:
        if rider is None or self._session is None or self._session.link is None:
            return self._run(self.call_of(write), deadline)
        written, rider.result = self._run(self.call_of(write, rider), deadline)
        return written

    def tidy_call(self) -> ServiceCall[Written] | None:
        """What `tidy` would send, if anything."""
        if self._sent is None or not len(drop := self._sent.take_dead()):
            return None
        return self.call_of(Write("", None, drop=drop))

    def tidy(self, deadline: Deadline) -> None:
        if (call := self.tidy_call()) is not None:
            self._run(call, deadline)

    def close(self) -> None:
        """Have the server drop the blobs that it holds, so that the next writer or call can use the connection."""
        session = self._session
        self._session = None
        if self._sent is None or session is None or session.link is None:
            return
        try:
            if self._sent.may_be_held:
                self._run(calls.write(Write("", None, drop=ALL_NAMES)).over(session), Deadline("a writer's close", 0.0))
        except ReplayError:
            session.close()
        else:
            self._sessions.give_back(session)
