"""A service on one server."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.outlet import DirectOutlet
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update, Write, Written
from replay_core.engine.config import TableInfo
from replay_core.errors import ClosedError, InvalidInputError, UnavailableError
from replay_core.storage.reading import read
from replay_core.transport import codec, table_info
from replay_core.transport.access import is_loopback
from replay_core.transport.framing import Payload
from replay_core.transport.lanes import Endpoint, Lane
from replay_core.transport.schema import Request
from replay_core.waiting import Patience

_IDLE_LANES = 64


class Remote(Backend):
    """Each concurrent call has a lane of its own, so one that waits holds up no other."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.connect_timeout = endpoint, endpoint.access.connect_timeout
        if not is_loopback(endpoint.address.rpartition(":")[0].strip("[]")):
            self.read_ahead_bytes = 2**18  # a network makes the transfer worth hiding sooner
        self._idle: list[Lane] = []
        # Draws that were given up, though the server may have served them: the next like one takes their place.
        self._unanswered: dict[Lane, Sequence[Ask]] = {}
        self._closed = False

    def _take_lane(self) -> Lane:
        try:
            return self._idle.pop()
        except IndexError:
            return Lane(self.endpoint)

    def _give_back(self, lane: Lane) -> None:
        if self._closed or len(self._idle) >= _IDLE_LANES:
            lane.close()
        else:
            self._idle.append(lane)

    def _call(
        self,
        request: Any,
        patience: Patience,
        payload: Payload = (),
        expect: float = 0.0,
        take: Callable[[Any, np.ndarray], Any] = lambda reply, payload: reply,
    ) -> Any:
        """`take` makes the result. A reply's payload lasts only until its lane is used again."""
        lane = self._take_lane()
        try:
            return take(*lane.call(request, payload, patience, expect=expect))
        finally:
            self._give_back(lane)

    def outlet(self, store: Any = None) -> DirectOutlet:
        own = None if store is None else Lane(self.endpoint)  # the server holds a writer's rows for its connection

        def send(write: Write, patience: Patience) -> Written:
            request = Request()
            message = request.write
            message.table, message.admission = write.table, write.admission
            message.priorities, message.drop = write.priorities.tobytes(), write.drop.tobytes()
            payload = []
            if write.parcel is not None:
                codec.put_parcel(message.parcel, write.parcel)
                payload.append(write.parcel.data)
            reply = own.call(request, payload, patience)[0] if own else self._call(request, patience, payload)
            return Written(reply.first_key, reply.count)

        return DirectOutlet(self, send, own.close if own else lambda: None, store)

    def draw(self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience) -> list[Drawn] | Blocked:
        request = Request()
        draw = request.draw
        codec.put_asks(draw.asks, asks)
        codec.put_updates(draw.updates, updates)
        resumed = self._take_unanswered(asks) if self._unanswered else None
        lane, draw.resumed = resumed or self._take_lane(), resumed is not None
        try:
            reply, payload = lane.call(request, (), patience, resume=resumed is not None)
            parts = _unpack(reply, payload)
        except BaseException as error:
            if resumed or isinstance(error, (UnavailableError, ClosedError, KeyboardInterrupt)):
                lane.close()
                self._unanswered[lane] = tuple(asks)
                for oldest in list(self._unanswered)[:-_IDLE_LANES]:
                    self._unanswered.pop(oldest, None)
            else:
                self._give_back(lane)
            raise
        self._give_back(lane)
        if reply.HasField("blocked"):
            return Blocked(reply.blocked.table, reply.blocked.rows, reply.blocked.reason)
        if [part.info.shape[1] for part in parts] != [ask.rows for ask in asks]:
            raise InvalidInputError("malformed reply: it does not hold the rows that were asked for")
        return parts

    def _take_unanswered(self, asks: Sequence[Ask]) -> Lane | None:
        for lane, earlier in list(self._unanswered.items()):
            if len(earlier) == len(asks) and all(map(_can_serve, earlier, asks)) and self._unanswered.pop(lane, ()):
                return lane
        return None

    def update(self, updates: Sequence[Update], patience: Patience) -> int:
        request = Request(update={})
        codec.put_updates(request.update.updates, updates)
        return int(self._call(request, patience).count)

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
        return _standings(self._call(request, patience))

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing:
        waited = time.monotonic() - patience.started
        request = Request(
            wait={"table": table, "sampling": sampling, "rows": rows, "seconds": seconds, "waited": waited}
        )
        return _standings(self._call(request, patience, expect=seconds))[0]

    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]:
        return list(map(table_info.get_info, self._call(Request(describe={"tables": tables}), patience).tables))

    def checkpoint(self, patience: Patience) -> str:
        expect = math.inf if patience.deadline == math.inf else 0.0  # saving takes as long as it takes
        return str(self._call(Request(checkpoint={}), patience, expect=expect).path)

    def close(self) -> None:
        self._closed = True
        lanes, self._idle = self._idle, []
        for lane in lanes:
            lane.close()


def _can_serve(earlier: Ask, ask: Ask) -> bool:
    """Whether a reply to `earlier` answers `ask`. It leaves out the data of the rows that `earlier` held."""
    if (earlier.table, earlier.rows) != (ask.table, ask.rows):
        return False
    return earlier.held is None or (ask.held is not None and np.array_equal(earlier.held.keys, ask.held.keys))


def _unpack(reply: Any, payload: np.ndarray) -> list[Drawn]:
    parts = codec.get_drawn(reply.drawn, payload)
    for part in parts:
        part.data = read(part.data.open())
    return parts


def _copy_keys(reply: Any, payload: np.ndarray) -> np.ndarray:
    return codec.get_array(payload.tobytes(), np.int64).copy()


def _standings(reply: Any) -> list[Standing]:
    return [Standing(*(getattr(each, name) for name in Standing._fields)) for each in reply.standings]
