"""Answering requests, whichever way they came.

The wire keeps its first names: `lane` is a session, `epoch` a run id, `parcel` packed items, `survey` a request for
the tables' status, and `standings` the answer to it.
"""

import collections
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_core.engine.engine import Engine
from replay_core.engine.intake import HeldBlobs
from replay_core.errors import AuthenticationError, ClosedError, InvalidInputError, OutOfMemoryError, ReplayError, log
from replay_core.protocol import codec, table_info
from replay_core.protocol.calls import Blocked, VariableRequest
from replay_core.protocol.credentials import REFUSED_TOKEN
from replay_core.protocol.framing import Payload
from replay_core.protocol.schema import FEATURES, PROTOCOL, Reply, Request
from replay_core.server.auth import TokenChecker
from replay_core.storage.flat import pack_for_older
from replay_core.storage.packed import pack

Answer = tuple[bytes, Payload]
_REMEMBERED = frozenset({"draw", "update", "delete", "clear", "publish"})  # writes have receipts in the engine
# How long, how many and how much of the answers to sessions that are not connected.
_KEEP_SECONDS = 3600.0
_KEEP_SESSIONS = 4096
_KEEP_BYTES = 2**28
_LARGEST_REPEATABLE = 2**20  # bytes; a larger draw is made again
_DRAIN_SECONDS = 5.0
_LONGEST_WAIT = 5.0  # seconds, in one request


@dataclass
class _Session:
    """The last answer to a session, kept in case it never arrived."""

    name: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    serial: int = -1
    answer: Answer | None = None
    connections: int = 0
    left_at: float = 0.0

    def nbytes(self) -> int:
        if self.answer is None:
            return 0
        message, payload = self.answer
        return len(message) + sum(map(len, payload))


class Service:
    """What all connections of a server share."""

    def __init__(self, engine: Engine, tokens: TokenChecker, save: Callable[[], str], restored: bool = False) -> None:
        self.save = save
        self.engine = engine
        self.tokens = tokens
        self.welcome: dict[str, Any] = {"epoch": engine.run_id, "restored": restored}
        self.metrics: Any = None  # a `Metrics`, if they are served
        self.connections: set[Connection] = set()
        self.stopping = threading.Event()
        self._sessions: dict[int, _Session] = {}
        self._gone: collections.OrderedDict[int, _Session] = collections.OrderedDict()  # not connected, oldest first
        self._gone_bytes = 0
        self._lock = threading.Lock()

    def join(self, name: int) -> _Session:
        with self._lock:
            session = self._sessions.setdefault(name, _Session(name))
            if self._gone.pop(name, None):
                self._gone_bytes -= session.nbytes()
            session.connections += 1
            return session

    def leave(self, session: _Session) -> None:
        with self._lock:
            session.connections -= 1
            session.left_at = time.monotonic()
            if session.connections:
                return
            if session.answer is None:
                del self._sessions[session.name]
                return
            self._gone[session.name] = session
            self._gone_bytes += session.nbytes()
            while (oldest := next(iter(self._gone.values()))) is not session and (
                len(self._gone) > _KEEP_SESSIONS
                or self._gone_bytes > _KEEP_BYTES
                or session.left_at - oldest.left_at > _KEEP_SECONDS
            ):
                self._gone_bytes -= oldest.nbytes()
                del self._gone[oldest.name], self._sessions[oldest.name]

    def stop(self, drain: bool) -> None:
        """Refuse further requests. With `drain`, let answers reach their clients: one may hold a queue's items."""
        self.stopping.set()
        self.engine.close()
        if drain:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while any(each.answering for each in list(self.connections)) and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.1)  # gRPC reports a message as sent while it is still in buffers

    def close(self) -> None:
        self.metrics = None  # it refers back to the service, and would keep the tables alive


class Connection:
    """One client connection. The blobs held for it go when it does."""

    def __init__(self, service: Service, authenticated: bool, accepts: Callable[[str], bool] | None = None) -> None:
        """Unless it is `authenticated` already, `accepts` judges the token of its greeting."""
        self._service = service
        self._accepts = accepts
        self.last_call: str | None = None
        self._engine = service.engine
        self.authenticated = authenticated
        self.answering = False  # the listener resets it once the answer is sent
        self._held_blobs = HeldBlobs()
        self._pack = pack
        self._client = 0
        self._session: _Session | None = None
        service.connections.add(self)

    def close(self) -> None:
        self._engine.release(self._held_blobs)
        if self._session is not None:
            self._service.leave(self._session)
            self._session = None
        self._service.connections.discard(self)

    def answer(self, message: bytes, payload: np.ndarray) -> Answer:
        """Raises `ClosedError` if the server is stopping: hang up then, and the client asks the next one."""
        self.answering = True
        metrics = self._service.metrics
        started = 0.0 if metrics is None else time.perf_counter()
        try:
            request = Request.FromString(message)
            call = self.last_call = request.WhichOneof("call")
            if call is None:
                raise InvalidInputError("the request names no call that this server knows")
            session = self._session
            if session is None and call != "hello":
                raise InvalidInputError("a connection must begin with a hello")
            if session is not None and (self._engine.handovers.open or request.undelivered):
                self._settle(request)
            if session is not None and call in _REMEMBERED:
                answer = self._answer_once(session, call, request, payload)
            else:
                answer = self._answer(call, request, payload)
            if metrics is not None:
                metrics.note_request(call, time.perf_counter() - started)
            return answer
        except (DecodeError, UnicodeError) as error:
            return refusal(InvalidInputError(f"malformed request: {error}"))
        except ClosedError:
            raise
        except (ReplayError, MemoryError) as error:
            return refusal(error)
        except Exception as error:
            log.exception("a request failed")
            return refusal(ReplayError(f"the server failed on the request: {error!r}"))

    def _settle(self, request: Any) -> None:
        delivered = codec.get_list(request.delivered) if request.delivered else []
        if (earlier := _unnamed_handover(request.lane, request.serial - 1)) in self._engine.handovers.open:
            delivered.append(earlier)
        if delivered or request.undelivered:
            self._engine.settle(delivered, codec.get_list(request.undelivered))

    def _answer(self, call: str, request: Any, payload: np.ndarray) -> Answer:
        reply = Reply()
        reply_payload = getattr(self, f"_on_{call}")(request, reply, payload)
        return reply.SerializeToString(), reply_payload or ()

    def _answer_once(self, session: _Session, call: str, request: Any, payload: np.ndarray) -> Answer:
        with session.lock:
            if request.serial < session.serial:
                raise InvalidInputError("the request was overtaken by a later one of its session")
            if request.serial == session.serial and session.answer is not None and not request.draw.resumed:
                return session.answer
            session.serial = request.serial
            session.answer = None
            answer = self._answer(call, request, payload)
            if sum(map(len, answer[1])) <= _LARGEST_REPEATABLE:
                session.answer = answer
            return answer

    def _on_hello(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        if not (self.authenticated or (self._accepts is not None and self._accepts(request.hello.token))):
            raise AuthenticationError(REFUSED_TOKEN)
        if request.hello.protocol != PROTOCOL:
            raise InvalidInputError(f"this server speaks protocol {PROTOCOL}, the client {request.hello.protocol}")
        self.authenticated = True
        self._pack = pack if request.hello.reads_codecs else pack_for_older
        if self._session is None:
            self._session = self._service.join(request.lane)
        for name, value in self._service.welcome.items():
            setattr(reply.welcome, name, value)
        reply.welcome.features.extend(FEATURES)

    def _on_write(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        write = codec.get_write(request.write, payload)
        reply.first_key, reply.count = self._engine.write(write, self._held_blobs, request.lane, request.serial)

    def _on_draw(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        message = request.draw
        if message.write_lane:
            write = codec.get_write(message.write, payload)
            written = self._engine.write(write, self._held_blobs, message.write_lane, message.write_serial)
            reply.first_key, reply.count = written
            if write.packed is None or written.inserted < write.packed.count:
                return ()
        requests = codec.get_requests(message.asks, self._client)
        handover = message.handover or _unnamed_handover(request.lane, request.serial)
        updates = codec.get_updates(message.updates, self._client)
        result = self._engine.draw(requests, updates, self._pack, handover)
        if isinstance(result, Blocked):
            reply.blocked.table, reply.blocked.rows, reply.blocked.reason = result
            return ()
        if (metrics := self._service.metrics) is not None:
            metrics.note_draw(requests, result)
        return codec.put_results(reply.drawn, result, message.asks)

    def _on_update(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        reply.count = self._engine.update(codec.get_updates(request.update.updates, self._client))

    def _on_fetch(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        result = self._engine.fetch(
            request.fetch.table, codec.get_keys(request.fetch.keys), request.fetch.view, self._pack
        )
        return codec.put_results(reply.drawn, [result])

    def _on_list_keys(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        return [self._engine.keys(request.list_keys.table, request.list_keys.view).view(np.uint8)]

    def _on_delete(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        reply.count = self._engine.delete(request.delete.table, codec.get_keys(request.delete.keys))

    def _on_clear(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        self._engine.clear(request.clear.table)

    def _on_survey(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        message = request.survey
        names = codec.get_list(message.tables)
        for status in self._engine.status(names, codec.get_updates(message.updates, self._client), message.is_brief):
            codec.put_status(reply.standings, status)

    def _on_wait(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        wait = request.wait
        if not (wait.seconds >= 0 and 0 <= wait.waited < math.inf):
            raise InvalidInputError("a wait's times must be numbers of at least 0")
        status = self._engine.wait(wait.table, wait.sampling, wait.rows, min(wait.seconds, _LONGEST_WAIT), wait.waited)
        codec.put_status(reply.standings, status)

    def _on_describe(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        for info in self._engine.describe(list(dict.fromkeys(codec.get_list(request.describe.tables)))):
            table_info.put_info(reply.tables, info)

    def _on_publish(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        message = request.publish
        variable = codec.get_variable(message.variable, payload)
        reply.count = self._engine.variables.publish(message.name, variable, message.is_copy)

    def _on_latest(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        message = request.latest
        wanted = VariableRequest(*(getattr(message, name) for name in VariableRequest._fields))
        found = self._engine.variables.latest(wanted, min(message.seconds, _LONGEST_WAIT))
        return codec.put_variable(reply.variable, found)

    def _on_checkpoint(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        if self._engine.closed:
            raise ClosedError("the server is stopping")
        reply.path = self._service.save().encode(errors="backslashreplace").decode()


def _unnamed_handover(session: int, serial: int) -> int:
    """The number of a draw whose client gave it none, as those of the first release do."""
    return (session + serial) % 2**64


def refusal(error: ReplayError | MemoryError) -> Answer:
    if not isinstance(error, ReplayError):
        error = OutOfMemoryError(f"the server is out of memory: {error}")
    reply = Reply()
    codec.put_error(reply.error, error)
    return reply.SerializeToString(), ()
