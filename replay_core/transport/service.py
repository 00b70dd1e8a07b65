"""Answering requests, whichever way they came."""

import contextlib
import hmac
import math
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_core.engine.calls import Admission, Blocked, Write
from replay_core.engine.engine import Engine
from replay_core.engine.intake import Holds
from replay_core.errors import AuthenticationError, InvalidInputError, OutOfMemoryError, ReplayError, log
from replay_core.storage.parcel import pack
from replay_core.transport import codec
from replay_core.transport.framing import Payload
from replay_core.transport.schema import PROTOCOL, Reply, Request

Answer = tuple[bytes, Payload]
_REMEMBERED = frozenset({"draw", "update", "delete", "clear"})  # writes have receipts in the engine
_KEEP_SECONDS, _KEEP_LANES, _KEEP_BYTES = 3600.0, 4096, 2**28  # of answers to lanes that are not connected
_LARGEST_REPEATABLE = 2**20


@dataclass
class _Lane:
    """The last answer to a lane, kept in case it never arrived."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    serial: int = -1
    answer: Answer | None = None
    used_up: bool = False  # the answer holds the only copy of some items
    connections: int = 0
    left_at: float = 0.0

    def nbytes(self) -> int:
        return len(self.answer[0]) + sum(map(len, self.answer[1])) if self.answer else 0


class Service:
    """What all connections of a server share."""

    def __init__(self, engine: Engine, token: str | None) -> None:
        self.engine, self._token = engine, token
        self.welcome: dict[str, Any] = {"epoch": engine.epoch}
        self._lanes: dict[int, _Lane] = {}
        self._lock = threading.Lock()

    def accepts(self, token: str) -> bool:
        return self._token is None or hmac.compare_digest(token.encode(errors="replace"), self._token.encode())

    def join(self, lane_id: int) -> _Lane:
        with self._lock:
            lane = self._lanes.setdefault(lane_id, _Lane())
            lane.connections += 1
            return lane

    def leave(self, lane: _Lane) -> None:
        with self._lock:
            lane.connections, lane.left_at = lane.connections - 1, time.monotonic()
            gone = sorted((-each.left_at, key) for key, each in self._lanes.items() if not each.connections)
            nbytes = 0
            for rank, (_, key) in enumerate(gone):
                age, nbytes = lane.left_at - self._lanes[key].left_at, nbytes + self._lanes[key].nbytes()
                if rank >= _KEEP_LANES or age > _KEEP_SECONDS or (rank and nbytes > _KEEP_BYTES):
                    del self._lanes[key]


class Connection:
    """One client connection. The rows held for it go when it does."""

    def __init__(self, service: Service, authenticated: bool) -> None:
        self._service, self._engine, self.authenticated = service, service.engine, authenticated
        self._holds = Holds()
        self._lane: _Lane | None = None

    def close(self) -> None:
        self._engine.release(self._holds)
        if self._lane is not None:
            self._service.leave(self._lane)
            self._lane = None

    def answer(self, message: bytes, payload: np.ndarray) -> Answer:
        try:
            request = Request.FromString(message)
            call = request.WhichOneof("call")
            if call is None:
                raise InvalidInputError("the request names no call that this server knows")
            if self._lane is None and call != "hello":
                raise InvalidInputError("a connection must begin with a hello")
            if self._lane is not None and call in _REMEMBERED:
                return self._answer_once(self._lane, call, request, payload)
            return self._answer(call, request, payload)
        except (DecodeError, UnicodeError) as error:
            return refusal(InvalidInputError(f"malformed request: {error}"))
        except ReplayError as error:
            return refusal(error)
        except MemoryError as error:
            return refusal(OutOfMemoryError(f"the server is out of memory: {error}"))
        except Exception as error:
            log.exception("a request failed")
            return refusal(ReplayError(f"the server failed on the request: {error!r}"))

    def _answer(self, call: str, request: Any, payload: np.ndarray) -> Answer:
        reply = Reply()
        reply_payload = getattr(self, f"_on_{call}")(request, reply, payload)
        return reply.SerializeToString(), reply_payload or ()

    def _answer_once(self, lane: _Lane, call: str, request: Any, payload: np.ndarray) -> Answer:
        with lane.lock:
            if request.serial < lane.serial:
                raise InvalidInputError("the request was overtaken by a later one of its lane")
            if request.serial == lane.serial and lane.answer is not None:
                if call != "draw" or not request.draw.resumed:
                    return lane.answer
                if lane.used_up:
                    self._engine.update(codec.get_updates(request.draw.updates))
                    return lane.answer
            lane.serial, lane.answer, lane.used_up = request.serial, None, False
            answer = self._answer(call, request, payload)
            if lane.used_up or sum(map(len, answer[1])) <= _LARGEST_REPEATABLE:
                lane.answer = answer
            return answer

    def _on_hello(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        if not (self.authenticated or self._service.accepts(request.hello.token)):
            raise AuthenticationError("the server refused the token")
        if request.hello.protocol != PROTOCOL:
            raise InvalidInputError(f"this server speaks protocol {PROTOCOL}, the client {request.hello.protocol}")
        self.authenticated, self._lane = True, self._lane or self._service.join(request.lane)
        for name, value in self._service.welcome.items():
            setattr(reply.welcome, name, value)

    def _on_write(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        message, admission = request.write, None
        with contextlib.suppress(ValueError):
            admission = Admission(message.admission)
        if admission is None:
            raise InvalidInputError(f"unknown admission {message.admission}")
        parcel = codec.get_parcel(message.parcel, payload) if message.HasField("parcel") else None
        priorities, drop = codec.get_array(message.priorities, np.float64), codec.get_array(message.drop, np.int32)
        write = Write(message.table, parcel, priorities, admission, drop)
        reply.first_key, reply.count = self._engine.write(write, self._holds, request.lane, request.serial)

    def _on_draw(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        asks = codec.get_asks(request.draw.asks)
        result = self._engine.draw(asks, codec.get_updates(request.draw.updates), pack)
        if isinstance(result, Blocked):
            reply.blocked.table, reply.blocked.rows, reply.blocked.reason = result
            return ()
        if self._lane is not None:
            self._lane.used_up = any(self._engine.tables[ask.table].state.max_times for ask in asks)
        return codec.put_drawn(reply.drawn, result)

    def _on_update(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        reply.count = self._engine.update(codec.get_updates(request.update.updates))

    def _on_fetch(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        drawn = self._engine.fetch(request.fetch.table, codec.get_keys(request.fetch.keys), pack)
        return codec.put_drawn(reply.drawn, [drawn])

    def _on_list_keys(self, request: Any, reply: Any, payload: np.ndarray) -> Payload:
        return [self._engine.keys(request.list_keys.table).view(np.uint8)]

    def _on_delete(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        reply.count = self._engine.delete(request.delete.table, codec.get_keys(request.delete.keys))

    def _on_clear(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        self._engine.clear(request.clear.table)

    def _on_survey(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        for standing in self._engine.survey(request.survey.tables[:], codec.get_updates(request.survey.updates)):
            reply.standings.add(**standing._asdict())

    def _on_wait(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        wait = request.wait
        if not (wait.seconds >= 0 and 0 <= wait.waited < math.inf):
            raise InvalidInputError("a wait's times must be numbers of at least 0")
        standing = self._engine.wait(wait.table, wait.sampling, wait.rows, min(wait.seconds, 1.0), wait.waited)
        reply.standings.add(**standing._asdict())

    def _on_describe(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        for info in self._engine.describe(request.describe.tables[:]):
            codec.put_info(reply.tables, info)

    def _on_checkpoint(self, request: Any, reply: Any, payload: np.ndarray) -> None:
        reply.path = self._engine.checkpoint()


def refusal(error: ReplayError) -> Answer:
    reply = Reply()
    codec.put_error(reply.error, error)
    return reply.SerializeToString(), ()
