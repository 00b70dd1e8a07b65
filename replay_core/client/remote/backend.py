"""A service on one server."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.handover import Handover, HandoverLog
from replay_core.client.inserter import DirectInserter
from replay_core.client.remote.sessions import Endpoint, Session
from replay_core.errors import InvalidInputError, ReplayError
from replay_core.protocol import codec, table_info
from replay_core.protocol.calls import Action, Blocked, SampleRequest, SampleResult, TableStatus, Update, Write, Written
from replay_core.protocol.credentials import is_loopback
from replay_core.protocol.framing import Payload
from replay_core.protocol.schema import LEASES, STEPS, Request
from replay_core.spec.table import TableInfo
from replay_core.storage.reading import read
from replay_core.threads import NoThreadError
from replay_core.waiting import Deadline

_IDLE_SESSIONS = 64


class Remote(Backend):
    """Each concurrent call has a session of its own, so one that waits holds up no other."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connect_timeout = endpoint.access.connect_timeout
        if not is_loopback(endpoint.address.rpartition(":")[0].strip("[]")):
            self.read_ahead_bytes = 2**18  # a network makes the transfer worth hiding sooner
        self._idle: list[Session] = []
        self._handovers = HandoverLog()
        self._closed = False

    def take_session(self) -> Session:
        try:
            return self._idle.pop()
        except IndexError:
            return Session(self.endpoint)

    def give_back(self, session: Session) -> None:
        if self._closed or len(self._idle) >= _IDLE_SESSIONS:
            session.close()
        else:
            self._idle.append(session)

    def _call(
        self,
        request: Any,
        deadline: Deadline,
        payload: Payload = (),
        *,
        expect: float = 0.0,
        needs: str = "",
        take: Callable[[Any, np.ndarray], Any] = lambda reply, payload: reply,
    ) -> Any:
        """`take` makes the result. A reply's payload lasts only until its session is used again."""
        report = self._handovers.due()
        if report is not None:
            request.delivered.extend(report.delivered)
            request.undelivered.extend(report.failed)
        session = self.take_session()
        try:
            reply, reply_payload = session.call(request, payload, deadline, expect=expect, needs=needs)
            if report is not None:
                self._handovers.confirm(report)
            return take(reply, reply_payload)
        finally:
            self.give_back(session)

    def _send_report(self) -> None:
        """One try: the caller is on its way out, perhaps for Ctrl-C."""
        if self._handovers.due() is not None:
            self.status([], (), Deadline("the report of a hand-over", 0.0))

    def inserter(self, store: Any = None) -> DirectInserter:
        if store is None:
            return DirectInserter(self, self._write, None, None)
        session = _WriterSession(self)
        return DirectInserter(self, session.write, session.release, store)

    def _write(self, write: Write, deadline: Deadline) -> Written:
        request, payload = _write_request(write)
        reply = self._call(request, deadline, payload, needs=_feature_of_write(write))
        return Written(reply.first_key, reply.count)

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> list[SampleResult] | Blocked:
        def draw(number: int) -> list[SampleResult] | Blocked:
            request = Request()
            request.draw.handover = number
            codec.put_requests(request.draw.asks, requests)
            codec.put_updates(request.draw.updates, updates)
            needs = _feature_for(updates, requests)
            result: list[SampleResult] | Blocked = self._call(request, deadline, needs=needs, take=_unpack_draw)
            if isinstance(result, Blocked):
                return result
            if [part.info.shape[1] for part in result] != [request.rows for request in requests]:
                raise InvalidInputError("malformed reply: it does not hold the rows that were asked for")
            return result

        def send_report() -> None:
            if deadline.unreachable_since is None:
                self._send_report()

        return self._handovers.draw(handover, draw, send_report)

    def update(self, updates: Sequence[Update], deadline: Deadline) -> int:
        request = Request(update={})
        codec.put_updates(request.update.updates, updates)
        return int(self._call(request, deadline, needs=_feature_for(updates)).count)

    def fetch(self, table: str, keys: np.ndarray, deadline: Deadline, view: str = "") -> SampleResult:
        request = Request(fetch={"table": table, "keys": keys.tobytes(), "view": view})
        return self._call(request, deadline, needs=STEPS if view else "", take=_unpack)[0]

    def keys(self, table: str, deadline: Deadline, view: str = "") -> np.ndarray:
        return self._call(Request(list_keys={"table": table, "view": view}), deadline, take=_copy_keys)

    def delete(self, table: str, keys: np.ndarray, deadline: Deadline) -> int:
        return int(self._call(Request(delete={"table": table, "keys": keys.tobytes()}), deadline).count)

    def fetch_packed(self, table: str, keys: np.ndarray, deadline: Deadline) -> list[SampleResult]:
        return self._call(Request(fetch={"table": table, "keys": keys.tobytes()}), deadline, take=_copy_packed)

    def clear(self, table: str, deadline: Deadline) -> None:
        self._call(Request(clear={"table": table}), deadline)

    def status(self, tables: Sequence[str], updates: Sequence[Update], deadline: Deadline) -> list[TableStatus]:
        request = Request(survey={"tables": tables})
        codec.put_updates(request.survey.updates, updates)
        return _statuses(self._call(request, deadline, needs=_feature_for(updates)))

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, deadline: Deadline) -> TableStatus:
        waited = time.monotonic() - deadline.started
        request = Request(
            wait={"table": table, "sampling": sampling, "rows": rows, "seconds": seconds, "waited": waited}
        )
        return _statuses(self._call(request, deadline, expect=seconds))[0]

    def describe(self, tables: Sequence[str], deadline: Deadline) -> list[TableInfo]:
        return list(map(table_info.get_info, self._call(Request(describe={"tables": tables}), deadline).tables))

    def check_can_save(self, path: Path | None) -> None:
        if path is not None:
            raise InvalidInputError(
                "a remote client cannot name a path on the server: call client.checkpoint() to save in the server's "
                "checkpoint_dir, or server.checkpoint(path) in the server's process"
            )

    def checkpoint(self, path: Path | None, deadline: Deadline) -> str:
        self.check_can_save(path)
        expect = math.inf if deadline.end == math.inf else 0.0  # saving takes as long as it takes
        return str(self._call(Request(checkpoint={}), deadline, expect=expect).path)

    def close(self) -> None:
        if any(session.is_connected for session in self._idle.copy()):
            with contextlib.suppress(ReplayError):
                self._send_report()
        self._closed = True
        for session in self._idle.copy():
            session.close()


class _WriterSession:
    """A writer keeps to one session, since the server holds a writer's blobs for its connection."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._session: Session | None = None

    def write(self, write: Write, deadline: Deadline) -> Written:
        if self._session is None:
            self._session = self._remote.take_session()
        try:
            reply, _ = self._session.call(
                *_write_request(write), deadline, needs=_feature_of_write(write), receipt=write.receipt
            )
        except NoThreadError:  # it could not connect; by the next try, a connected session may be idle
            self._session = None
            raise
        return Written(reply.first_key, reply.count)

    def release(self, held: np.ndarray) -> None:
        """Have the server drop the `held` blobs, so that the next writer or call can use the connection."""
        session = self._session
        self._session = None
        if session is None or not session.is_connected:
            return
        try:
            if len(held):
                session.call(*_write_request(Write("", None, drop=held)), Deadline("a writer's close", 0.0))
        except ReplayError:
            session.close()
        else:
            self._remote.give_back(session)


def _write_request(write: Write) -> tuple[Any, Payload]:
    request = Request()
    message = request.write
    message.table = write.table
    message.admission = write.admission
    message.priorities = write.priorities.tobytes()
    message.drop = write.drop.tobytes()
    if len(write.ends):
        message.ends = write.ends.tobytes()
    if write.packed is None:
        return request, ()
    codec.put_packed(message.parcel, write.packed)
    return request, [write.packed.data]


def _feature_of_write(write: Write) -> str:
    if len(write.ends) or (write.packed is not None and any(layout.stream for layout in write.packed.layouts)):
        return STEPS
    return ""


def _feature_for(updates: Sequence[Update], requests: Sequence[SampleRequest] = ()) -> str:
    """The newest feature that a server needs to obey these; empty if every server does."""
    feature = ""
    for update in updates:
        if update.action == Action.WRITE:
            return STEPS
        if update.action != Action.PRIORITIZE:
            feature = LEASES
    for request in requests:
        if request.view:
            return STEPS
        if request.lease:
            feature = LEASES
    return feature


def _unpack_draw(reply: Any, payload: np.ndarray) -> list[SampleResult] | Blocked:
    if reply.HasField("blocked"):
        return Blocked(reply.blocked.table, reply.blocked.rows, reply.blocked.reason)
    return _unpack(reply, payload)


def _unpack(reply: Any, payload: np.ndarray) -> list[SampleResult]:
    parts = codec.get_results(reply.drawn, payload)
    for part in parts:
        part.data = read(part.data.open())
    return parts


def _copy_packed(reply: Any, payload: np.ndarray) -> list[SampleResult]:
    return codec.get_results(reply.drawn, payload.copy())


def _copy_keys(reply: Any, payload: np.ndarray) -> np.ndarray:
    return codec.get_array(payload.tobytes(), np.int64).copy()


def _statuses(reply: Any) -> list[TableStatus]:
    return [TableStatus(*(getattr(each, name) for name in TableStatus._fields)) for each in reply.standings]
