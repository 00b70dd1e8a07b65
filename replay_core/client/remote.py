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
from replay_core.client.outlet import DirectOutlet
from replay_core.engine.calls import Action, Ask, Blocked, Drawn, Standing, Update, Write, Written
from replay_core.engine.config import TableInfo
from replay_core.errors import InvalidInputError, ReplayError
from replay_core.storage.reading import read
from replay_core.transport import codec, table_info
from replay_core.transport.access import is_loopback
from replay_core.transport.framing import Payload
from replay_core.transport.lanes import Endpoint, Lane
from replay_core.transport.schema import LEASES, Request
from replay_core.waiting import Patience

_IDLE_LANES = 64


class Remote(Backend):
    """Each concurrent call has a lane of its own, so one that waits holds up no other."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connect_timeout = endpoint.access.connect_timeout
        if not is_loopback(endpoint.address.rpartition(":")[0].strip("[]")):
            self.read_ahead_bytes = 2**18  # a network makes the transfer worth hiding sooner
        self._idle: list[Lane] = []
        self._handovers = HandoverLog()
        self._closed = False

    def take_lane(self) -> Lane:
        try:
            return self._idle.pop()
        except IndexError:
            return Lane(self.endpoint)

    def give_back(self, lane: Lane) -> None:
        if self._closed or len(self._idle) >= _IDLE_LANES:
            lane.close()
        else:
            self._idle.append(lane)

    def _call(
        self,
        request: Any,
        patience: Patience,
        payload: Payload = (),
        *,
        expect: float = 0.0,
        needs: str = "",
        take: Callable[[Any, np.ndarray], Any] = lambda reply, payload: reply,
    ) -> Any:
        """`take` makes the result. A reply's payload lasts only until its lane is used again."""
        report = self._handovers.due()
        if report is not None:
            request.delivered.extend(report.delivered)
            request.undelivered.extend(report.failed)
        lane = self.take_lane()
        try:
            reply, reply_payload = lane.call(request, payload, patience, expect=expect, needs=needs)
            if report is not None:
                self._handovers.confirm(report)
            return take(reply, reply_payload)
        finally:
            self.give_back(lane)

    def _send_report(self) -> None:
        """One try: the caller is on its way out, perhaps for Ctrl-C."""
        if self._handovers.due() is not None:
            self.survey([], (), Patience("the report of a hand-over", 0.0))

    def outlet(self, store: Any = None) -> DirectOutlet:
        if store is None:
            return DirectOutlet(self, self._write, None, None)
        lane = _WriterLane(self)
        return DirectOutlet(self, lane.write, lane.release, store)

    def _write(self, write: Write, patience: Patience) -> Written:
        request, payload = _write_request(write)
        reply = self._call(request, patience, payload)
        return Written(reply.first_key, reply.count)

    def draw(
        self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience, handover: Handover
    ) -> list[Drawn] | Blocked:
        def draw(number: int) -> list[Drawn] | Blocked:
            request = Request()
            request.draw.handover = number
            codec.put_asks(request.draw.asks, asks)
            codec.put_updates(request.draw.updates, updates)
            needs = LEASES if any(ask.lease for ask in asks) else _feature_for(updates)
            result: list[Drawn] | Blocked = self._call(request, patience, needs=needs, take=_unpack_draw)
            if isinstance(result, Blocked):
                return result
            if [part.info.shape[1] for part in result] != [ask.rows for ask in asks]:
                raise InvalidInputError("malformed reply: it does not hold the rows that were asked for")
            return result

        def send_report() -> None:
            if patience.unreachable_since is None:
                self._send_report()

        return self._handovers.draw(handover, draw, send_report)

    def update(self, updates: Sequence[Update], patience: Patience) -> int:
        request = Request(update={})
        codec.put_updates(request.update.updates, updates)
        return int(self._call(request, patience, needs=_feature_for(updates)).count)

    def fetch(self, table: str, keys: np.ndarray, patience: Patience) -> Drawn:
        return self._call(Request(fetch={"table": table, "keys": keys.tobytes()}), patience, take=_unpack)[0]

    def keys(self, table: str, patience: Patience) -> np.ndarray:
        return self._call(Request(list_keys={"table": table}), patience, take=_copy_keys)

    def delete(self, table: str, keys: np.ndarray, patience: Patience) -> int:
        return int(self._call(Request(delete={"table": table, "keys": keys.tobytes()}), patience).count)

    def clear(self, table: str, patience: Patience) -> None:
        self._call(Request(clear={"table": table}), patience)

    def survey(self, tables: Sequence[str], updates: Sequence[Update], patience: Patience) -> list[Standing]:
        request = Request(survey={"tables": tables})
        codec.put_updates(request.survey.updates, updates)
        return _standings(self._call(request, patience, needs=_feature_for(updates)))

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing:
        waited = time.monotonic() - patience.started
        request = Request(
            wait={"table": table, "sampling": sampling, "rows": rows, "seconds": seconds, "waited": waited}
        )
        return _standings(self._call(request, patience, expect=seconds))[0]

    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]:
        return list(map(table_info.get_info, self._call(Request(describe={"tables": tables}), patience).tables))

    def check_can_save(self, path: Path | None) -> None:
        if path is not None:
            raise InvalidInputError(
                "a remote client cannot name a path on the server: call client.checkpoint() to save in the server's "
                "checkpoint_dir, or server.checkpoint(path) in the server's process"
            )

    def checkpoint(self, path: Path | None, patience: Patience) -> str:
        self.check_can_save(path)
        expect = math.inf if patience.deadline == math.inf else 0.0  # saving takes as long as it takes
        return str(self._call(Request(checkpoint={}), patience, expect=expect).path)

    def close(self) -> None:
        if any(lane.is_connected for lane in self._idle.copy()):
            with contextlib.suppress(ReplayError):
                self._send_report()
        self._closed = True
        for lane in self._idle.copy():
            lane.close()


class _WriterLane:
    """A writer keeps to one lane, since the server holds a writer's rows for its connection."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._lane: Lane | None = None

    def write(self, write: Write, patience: Patience) -> Written:
        if self._lane is None:
            self._lane = self._remote.take_lane()
        reply, _ = self._lane.call(*_write_request(write), patience)
        return Written(reply.first_key, reply.count)

    def release(self, held: np.ndarray) -> None:
        """Have the server drop the `held` rows, so that the next writer or call can use the connection."""
        lane = self._lane
        self._lane = None
        if lane is None or not lane.is_connected:
            return
        try:
            if len(held):
                lane.call(*_write_request(Write("", None, drop=held)), Patience("a writer's close", 0.0))
        except ReplayError:
            lane.close()
        else:
            self._remote.give_back(lane)


def _write_request(write: Write) -> tuple[Any, Payload]:
    request = Request()
    message = request.write
    message.table = write.table
    message.admission = write.admission
    message.priorities = write.priorities.tobytes()
    message.drop = write.drop.tobytes()
    if write.parcel is None:
        return request, ()
    codec.put_parcel(message.parcel, write.parcel)
    return request, [write.parcel.data]


def _feature_for(updates: Sequence[Update]) -> str:
    """What a server must have to obey these updates; empty if every server does."""
    for update in updates:
        if update.action != Action.PRIORITIZE:
            return LEASES
    return ""


def _unpack_draw(reply: Any, payload: np.ndarray) -> list[Drawn] | Blocked:
    if reply.HasField("blocked"):
        return Blocked(reply.blocked.table, reply.blocked.rows, reply.blocked.reason)
    return _unpack(reply, payload)


def _unpack(reply: Any, payload: np.ndarray) -> list[Drawn]:
    parts = codec.get_drawn(reply.drawn, payload)
    for part in parts:
        part.data = read(part.data.open())
    return parts


def _copy_keys(reply: Any, payload: np.ndarray) -> np.ndarray:
    return codec.get_array(payload.tobytes(), np.int64).copy()


def _standings(reply: Any) -> list[Standing]:
    return [Standing(*(getattr(each, name) for name in Standing._fields)) for each in reply.standings]
