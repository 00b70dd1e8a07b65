"""Answering requests, whichever way they came."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_core.engine.engine import Engine
from replay_core.errors import AuthenticationError, ClosedError, InvalidInputError, OutOfMemoryError, ReplayError, log
from replay_core.gate import handle_signals, run_locked
from replay_core.limits import MAX_MESSAGE_BYTES
from replay_core.protocol import calls, codec
from replay_core.protocol.calls import (
    Blocked,
    CallKind,
    Drawn,
    SampleRequest,
    SampleResult,
    Update,
    Write,
    Written,
)
from replay_core.protocol.credentials import TOKEN_VARIABLE
from replay_core.protocol.greeting import NONCE_BYTES, PROTOCOL, SECRET_BYTES, protocol_mismatch, server_proof
from replay_core.protocol.schema import Reply, Request
from replay_core.server.auth import TokenChecker
from replay_core.server.sessions import Answer, ServedSession, Sessions
from replay_core.spec.selectors import Selector
from replay_core.storage.batches.delivery import pack
from replay_core.storage.sending.held import HeldBlobs

GREETING_SECONDS = 10.0  # a peer that has yet to show who it is keeps its thread no longer
_MAX_GREETING_BYTES = 2**14
_LARGEST_REPEATABLE = 2**20  # bytes; a larger draw is made again
_DRAIN_SECONDS = 5.0


class ServerState:
    """What all connections of a server share."""

    def __init__(self, engine: Engine, tokens: TokenChecker, save: Callable[[], str], restored: bool = False) -> None:
        self.save = save
        self.engine = engine
        self.bound_draws = engine.bound_draws
        self.tokens = tokens
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.welcome: dict[str, Any] = {"run_id": engine.run_id, "restored": restored, "secret": self.secret}
        self.metrics: Any = None  # a `Metrics`, if they are served
        self.connections: set[Connection] = set()
        self.stopping = threading.Event()
        self.sessions = Sessions()

    def stop(self, drain: bool) -> None:
        """Refuse further requests. With `drain`, let answers reach their clients: one may hold a queue's items."""
        self.stopping.set()
        self.engine.close()
        if drain:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while any(each.answering for each in list(self.connections)) and time.monotonic() < deadline:
                handle_signals()
                time.sleep(0.01)
            time.sleep(0.1)  # gRPC reports a message as sent while it is still in buffers

    def close(self) -> None:
        self.metrics = None  # it refers back to the service, and would keep the tables alive


class _Greeting:
    """The server's side of a greeting. Over gRPC, `secret` is empty."""

    def __init__(self, service: ServerState, secret: bytes, peer: str) -> None:
        self._service = service
        self._secret = secret
        self._peer = peer
        self._hello: Any = None
        self._nonces = b""

    def answer(self, request: Any, reply: Any) -> ServedSession | None:
        """Returns the session that the client has joined, once it is welcome."""
        tokens = self._service.tokens
        reply.protocol = PROTOCOL
        call = request.WhichOneof("greeting")
        if call != ("hello" if self._hello is None else "proof"):
            raise InvalidInputError("a connection must begin with a greeting")
        if call == "hello":
            if request.hello.protocol != PROTOCOL:
                raise protocol_mismatch(PROTOCOL, request.hello.protocol)
            self._hello = request
            if self._secret or tokens.has_token:
                self._challenge(reply.challenge)
                return None
        elif not tokens.accepts_proof(request.proof.proof, self._secret, self._nonces, self._peer):
            raise AuthenticationError(
                f"the server refused the token: pass the right one as token=, or set {TOKEN_VARIABLE}"
            )
        for name, value in self._service.welcome.items():
            setattr(reply.welcome, name, value)
        return self._service.sessions.join(self._hello.hello.client, self._hello.session)

    def _challenge(self, challenge: Any) -> None:
        challenge.nonce = secrets.token_bytes(NONCE_BYTES)
        self._nonces = self._hello.hello.nonce + challenge.nonce
        challenge.proof = server_proof(self._secret, self._nonces)
        challenge.wants_token = self._service.tokens.has_token


class Connection:
    """One client connection. The blobs held for it go when it does."""

    _session: ServedSession  # once it `is_greeted`

    def __init__(self, service: ServerState, peer: str = "a client", *, is_direct: bool = False) -> None:
        """A connection `is_direct` unless it is gRPC's."""
        self._service = service
        self._engine = service.engine
        self._greeting = _Greeting(service, service.secret if is_direct else b"", peer)
        self._held_blobs = HeldBlobs(service.engine.store)
        self._client = 0
        self.is_greeted = False
        self.is_refused = False  # the listener then hangs up, so a connection has one try at the token
        self.max_request_bytes = _MAX_GREETING_BYTES
        self.has_just_drawn = False
        self.answering = False  # the listener resets it once the answer is sent
        service.connections.add(self)

    def close(self) -> None:
        self._engine.release(self._held_blobs)
        if self.is_greeted:
            self.is_greeted = False
            for name in self._service.sessions.leave(self._session):
                with self._engine.lock:
                    self._engine.receipts.pop(name, None)
        self._service.connections.discard(self)

    def answer(self, message: bytes, payload: np.ndarray) -> Answer:
        """Raises `ClosedError` if the server is stopping: hang up then, and the client asks the next one."""
        self.answering = True
        self.is_refused = not self.is_greeted  # unless this step of the greeting succeeds
        metrics = self._service.metrics
        started = 0.0 if metrics is None else time.perf_counter()
        try:
            request = Request.FromString(message)
            if not self.is_greeted:
                return self._greet(request)
            kind = calls.KINDS.get(request.call)
            if kind is None:
                raise InvalidInputError("the request names no call that this server takes after a greeting")
            self.has_just_drawn = kind.is_draw
            if request.delivered or request.undelivered:
                self._engine.settle(codec.get_list(request.delivered), codec.get_list(request.undelivered))
            if kind.is_remembered or request.updates:
                answer = self._answer_once(kind, request, payload)
            else:
                answer = self._answer(kind, request, payload)
            if metrics is not None:
                metrics.note_request("draw" if kind.is_draw else kind.name, time.perf_counter() - started)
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

    def _greet(self, request: Any) -> Answer:
        reply = Reply()
        session = self._greeting.answer(request, reply)
        if session is not None:
            self._session = session
            self._client = session.client
            self.is_greeted = True
            self.max_request_bytes = MAX_MESSAGE_BYTES
        self.is_refused = False
        return reply.SerializeToString(), ()

    def _answer(self, kind: CallKind[Any], request: Any, payload: np.ndarray) -> Answer:
        method = getattr(self, kind.handler, None) or kind.method_of(self._engine)
        result = method(*codec.get_arguments(kind, request, payload, self._client))
        reply = Reply()
        reply_payload = codec.RESULTS[kind.result].put(reply, result)
        return reply.SerializeToString(), reply_payload or ()

    def _answer_once(self, kind: CallKind[Any], request: Any, payload: np.ndarray) -> Answer:
        session = self._session
        with session.lock:
            if request.serial < session.serial:
                raise InvalidInputError("the request was overtaken by a later one of its session")
            if request.serial == session.serial and session.answer is not None:
                return session.answer
            session.serial = request.serial
            session.answer = None
            answer = self._answer(kind, request, payload)
            if sum(map(len, answer[1])) <= _LARGEST_REPEATABLE:
                session.answer = answer
            return answer

    def _on_goodbye(self) -> None:
        self._service.sessions.note_goodbye(self._session)

    def _on_write(self, write: Write) -> Written:
        assert write.receipt is not None
        name, serial = write.receipt
        self._session.note_receipt(name)
        if write.updates and serial > self._engine.receipts.get(name, (-1,))[0]:  # a repeat could undo later ones
            self._engine.update(write.updates)
        return self._engine.write(write, self._held_blobs, name, serial)

    def _on_write_and_draw(
        self, requests: list[SampleRequest], updates: list[Update], handover: int, write: Write
    ) -> tuple[Written, Drawn | None]:
        written = self._on_write(write)
        if write.packed is None or written.inserted < len(write.packed):
            return written, None
        return written, self._on_draw(requests, updates, handover)

    def _on_draw(self, requests: list[SampleRequest], updates: list[Update], handover: int) -> Drawn:
        result = self._draw(requests, updates, handover)
        if (metrics := self._service.metrics) is not None and not isinstance(result, Blocked):
            metrics.note_draw(requests, result)
        return result

    def _draw(self, requests: list[SampleRequest], updates: list[Update], handover: int) -> Drawn:
        table = self._engine.tables.get(requests[0].table) if len(requests) == 1 and requests[0].is_plain else None
        if table is None or table.contents.kind is None:  # only steps are packed by a bound draw
            return self._engine.draw(requests, updates, pack, handover)
        (request,) = requests
        shape = ((request.table, request.rows),), 1, request.view, False
        bound_draws = self._service.bound_draws
        bound: Any = bound_draws.get(shape)
        if bound is not None:
            if updates:
                self._engine.update(updates)
                updates = []
            if (drawn := run_locked(bound.lock, bound.draw_packed, request.sampler)) is not None:
                return [drawn]
        result = self._engine.draw(requests, updates, pack, handover)
        if not isinstance(result, Blocked):
            bound_draws.note(shape)
        return result

    def _on_fetch(self, table: str, keys: np.ndarray, view: str, sampler: Selector | None) -> SampleResult:
        return self._engine.fetch(table, keys, view, pack, sampler)

    def _on_checkpoint(self) -> str:
        if self._engine.closed:
            raise ClosedError("the server is stopping")
        return self._service.save().encode(errors="backslashreplace").decode()


def refusal(error: ReplayError | MemoryError) -> Answer:
    if not isinstance(error, ReplayError):
        error = OutOfMemoryError(f"the server is out of memory: {error}")
    reply = Reply(protocol=PROTOCOL)
    codec.put_error(reply.error, error)
    return reply.SerializeToString(), ()
