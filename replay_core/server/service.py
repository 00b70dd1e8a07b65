"""Answering requests, whichever way they came."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_core.checkpoint.checkpointer import Checkpointer
from replay_core.errors import AuthenticationError, ClosedError, InvalidInputError, ReplayError, log
from replay_core.gate import handle_signals
from replay_core.limits import MAX_MESSAGE_BYTES
from replay_core.protocol import calls, codec, forms, greeting
from replay_core.protocol.calls import Blocked, CallKind, Drawn, SampleRequest, SampleResult, Update, Write, Written
from replay_core.protocol.credentials import TOKEN_VARIABLE
from replay_core.protocol.greeting import PROTOCOL, refusal
from replay_core.protocol.schema import Reply, Request
from replay_core.server.auth import TokenChecker
from replay_core.server.sessions import Answer, ServedSession, Sessions
from replay_core.spec.selectors import Selector
from replay_core.storage.batches.delivery import pack
from replay_core.storage.sending.held import HeldBlobs

Receive = Callable[[int, bool], tuple[bytes, np.ndarray]]  # as `Channel.receive`
GREETING_SECONDS = 10.0  # a peer that has yet to show who it is keeps its thread no longer
_MAX_GREETING_BYTES = 2**14
_LARGEST_REPEATABLE = 2**20  # bytes; a larger draw is made again
_DRAIN_SECONDS = 5.0


class ServerState:
    """What all connections of a server share."""

    def __init__(self, checkpointer: Checkpointer, tokens: TokenChecker) -> None:
        self.checkpointer = checkpointer
        self.engine = checkpointer.engine
        self.tokens = tokens
        self.secret = secrets.token_bytes(greeting.SECRET_BYTES)
        self.welcome: dict[str, Any] = {
            "run_id": self.engine.run_id,
            "restored": checkpointer.restored,
            "secret": self.secret,
        }
        self.metrics: Any = None  # a `Metrics`, if they are served
        self.connections: set[Connection] = set()
        self.stopping = threading.Event()
        self.sessions = Sessions()

    def end_slow_greetings(self) -> None:
        for each in self.connections.copy():
            if time.monotonic() > each.greet_by:
                each.hang_up()

    def stop(self, drain: bool) -> None:
        """End all connections. With `drain`, first let answers reach their clients: one may hold a queue's items."""
        self.stopping.set()
        self.engine.close()
        if drain:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while any(each.is_answering for each in self.connections.copy()) and time.monotonic() < deadline:
                handle_signals()
                time.sleep(0.01)
            time.sleep(0.1)  # gRPC reports a message as sent while it is still in buffers
        for each in self.connections.copy():
            each.hang_up()
        self.metrics = None  # it refers back to this, and would keep the tables alive


class Connection:
    """One client connection, until `close`. The blobs held for it go when it does.

    Args:
        hang_up: Ends it from any thread, and wakes the one that serves it.
    """

    _session: ServedSession  # once it is greeted

    def __init__(self, service: ServerState, hang_up: Callable[[], object]) -> None:
        self._service = service
        self._engine = service.engine
        self._held_blobs = HeldBlobs(service.engine.store)
        self._serial = 0  # of the request that is being answered
        self._has_just_drawn = False
        self.hang_up = hang_up
        self.greet_by = time.monotonic() + GREETING_SECONDS  # infinite once it is greeted
        self.is_answering = False  # until the answer is sent
        service.connections.add(self)
        if service.stopping.is_set():  # asked only now, since `stop` may have just passed
            hang_up()

    def close(self) -> None:
        self._engine.release(self._held_blobs)
        if self.greet_by == math.inf:
            for name in self._service.sessions.leave(self._session):
                with self._engine.lock:
                    self._engine.receipts.pop(name, None)
        self._service.connections.discard(self)

    def answers(self, receive: Receive, peer: str, secret: bytes, always_polls: bool = False) -> Iterator[Answer]:
        """What to send for each request. When it ends, hang up: so a connection has one try at the token.

        Over gRPC, `secret` is empty. A connection polls after a draw, since a learner waits for those. For writers on
        other hosts, the server's CPU counts more.
        """
        try:
            yield from self._greet(receive, peer, secret)
            while True:
                self.is_answering = False
                yield self.answer(*receive(MAX_MESSAGE_BYTES, always_polls or self._has_just_drawn))
        except ClosedError:  # the server is stopping, and the client asks the next one
            return
        except (ReplayError, MemoryError) as error:
            yield refusal(error)

    def _greet(self, receive: Receive, peer: str, secret: bytes) -> Iterator[Answer]:
        tokens = self._service.tokens
        first = _receive_greeting(receive, "hello")
        if first.hello.protocol != PROTOCOL:
            raise greeting.protocol_mismatch(PROTOCOL, first.hello.protocol)
        if secret or tokens.has_token:
            nonce = secrets.token_bytes(greeting.NONCE_BYTES)
            nonces = first.hello.nonce + nonce
            proof = greeting.server_proof(secret, nonces)
            challenge = {"nonce": nonce, "proof": proof, "wants_token": tokens.has_token}
            yield Reply(protocol=PROTOCOL, challenge=challenge).SerializeToString(), ()
            if not tokens.accepts_proof(_receive_greeting(receive, "proof").proof.proof, secret, nonces, peer):
                raise AuthenticationError(
                    f"the server refused the token: pass the right one as token=, or set {TOKEN_VARIABLE}"
                )
        self._session = self._service.sessions.join(first.hello.client, first.session)
        self.greet_by = math.inf
        yield Reply(protocol=PROTOCOL, welcome=self._service.welcome).SerializeToString(), ()

    def answer(self, message: bytes, payload: np.ndarray) -> Answer:
        """Carry out a call. Only `ClosedError` is raised; any other error is the answer."""
        self.is_answering = True
        metrics = self._service.metrics
        started = 0.0 if metrics is None else time.perf_counter()
        try:
            kind, (self._serial, report, *arguments) = codec.get_request(message, payload, self._session.client)
            self._has_just_drawn = kind.is_draw
            if report is not None:
                self._engine.settle(*report)
            if kind.is_remembered or (kind is calls.status and arguments[1]):  # which are its updates
                answer = self._answer_once(kind, arguments)
            else:
                answer = self._answer(kind, arguments)
            if metrics is not None:
                metrics.note_request("draw" if kind.is_draw else kind.name, time.perf_counter() - started)
            return answer
        except ClosedError:
            raise
        except (ReplayError, MemoryError) as error:
            return refusal(error)
        except Exception as error:
            log.exception("a request failed")
            return refusal(ReplayError(f"the server failed on the request: {error!r}"))

    def _answer(self, kind: CallKind[Any], arguments: list[Any]) -> Answer:
        method = getattr(self, kind.handler, None) or kind.method_of(self._engine)
        return forms.encode(codec.RESULTS[kind.result], method(*arguments))

    def _answer_once(self, kind: CallKind[Any], arguments: list[Any]) -> Answer:
        session = self._session
        with session.lock:
            if self._serial < session.serial:
                raise InvalidInputError("the request was overtaken by a later one of its session")
            if self._serial == session.serial and session.answer is not None:
                return session.answer
            session.serial = self._serial
            session.answer = None
            answer = self._answer(kind, arguments)
            if sum(map(len, answer[1])) <= _LARGEST_REPEATABLE:
                session.answer = answer
            return answer

    def _on_goodbye(self) -> None:
        self._service.sessions.note_goodbye(self._session)

    def _on_write(self, write: Write) -> Written:
        name, serial = write.receipt if write.receipt and write.receipt[0] else (self._session.name, self._serial)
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
        result = self._engine.draw_packed(requests, updates, handover)
        if (metrics := self._service.metrics) is not None and not isinstance(result, Blocked):
            metrics.note_draw(requests, result)
        return result

    def _on_fetch(self, table: str, keys: np.ndarray, view: str, sampler: Selector | None) -> SampleResult:
        return self._engine.fetch(table, keys, view, pack, sampler)

    def _on_checkpoint(self) -> str:
        if self._engine.closed:
            raise ClosedError("the server is stopping")
        return self._service.checkpointer.save().encode(errors="backslashreplace").decode()


def _receive_greeting(receive: Receive, step: str) -> Any:
    message, _ = receive(_MAX_GREETING_BYTES, False)
    request = Request() if message.startswith(forms.MARK) else greeting.parse(Request, message)
    if not request.HasField(step):
        raise InvalidInputError("a connection must begin with a greeting")
    return request
