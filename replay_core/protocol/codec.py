"""Calls and their results as protobuf messages, and back. Every `get_` function is safe on any input."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_core import errors
from replay_core.errors import InvalidInputError, ReplayError
from replay_core.limits import MAX_AXES, MAX_BATCH_ROWS, MAX_LAYOUTS, check_lease
from replay_core.protocol import table_info
from replay_core.protocol.calls import (
    NO_ENDS,
    NO_PRIORITIES,
    Action,
    Admission,
    Blocked,
    CallKind,
    Candidates,
    Drawn,
    FieldValues,
    Need,
    SampleRequest,
    SampleResult,
    ServiceCall,
    TableStatus,
    Update,
    Variable,
    VariableRequest,
    Write,
    Written,
)
from replay_core.protocol.framing import Payload
from replay_core.protocol.same_host import SHARED_FROM
from replay_core.spec.arrays import as_bytes, dtype_from_name, dtype_name, is_text
from replay_core.spec.keys import check_priorities
from replay_core.spec.ragged import Ragged, has_sound_offsets, take_apart
from replay_core.spec.selectors import Selector, check_selector
from replay_core.spec.settings import describe_rule, make_rule
from replay_core.storage.batches import delivery
from replay_core.storage.items.layout import parse_layout
from replay_core.storage.items.packed import NO_INT32, NO_STAMPS, PackedItems
from replay_core.storage.steps.rows import EpisodeEnd, StepStamp
from replay_core.storage.steps.step_columns import PackedColumns

Message = Any
_ADMISSIONS = tuple(Admission)
_MAX_ENTRIES = 2**16  # tables or updates in one request
_LONGEST_WAIT = 5.0  # seconds, in one request
_fields_of_status = operator.attrgetter(*TableStatus._fields)
_MOST_ROWS_IN_MESSAGE = 2**7  # protobuf copies a field several times, under the GIL


def get_list(field: Message) -> list[Any]:
    if len(field) > _MAX_ENTRIES:
        raise InvalidInputError(f"one request names up to {_MAX_ENTRIES} tables or updates, got {len(field)}")
    entries: list[Any] = field[:]
    return entries


def get_array(raw: bytes | np.ndarray, dtype: Any) -> np.ndarray:
    try:
        return np.frombuffer(raw, dtype)
    except ValueError:
        raise InvalidInputError(f"malformed message: {len(raw)} bytes are no array of {np.dtype(dtype)}") from None


def get_keys(raw: bytes) -> np.ndarray:
    if len(raw) > 8 * MAX_BATCH_ROWS:
        raise InvalidInputError(f"one call takes up to {MAX_BATCH_ROWS} keys, got {len(raw) // 8}")
    return get_array(raw, np.int64)


def put_packed(message: Message, packed: PackedItems) -> None:
    """The caller sends `packed.data` in the payload."""
    for layout in packed.layouts:
        message.layouts.append(layout.text)
    message.count = packed.count
    if len(packed.lengths):
        message.lengths = packed.lengths.tobytes()
    message.data_size = len(packed.data)
    if len(packed.layout_of) or len(packed.names):
        message.layout_of = packed.layout_of.tobytes()
        message.names = packed.names.tobytes()
    if len(packed.stamps):
        message.stamps = packed.stamps.tobytes()
    elif type(packed) is PackedColumns:
        message.by_column = True


def get_packed(message: Message, payload: np.ndarray) -> PackedItems:
    """Takes its data from the start of `payload`. Whoever reads the items does the rest of the checking."""
    texts = message.layouts[:]
    layout_of = message.layout_of
    names = message.names
    count = message.count
    data_size = message.data_size
    if data_size > len(payload) or count > MAX_BATCH_ROWS or len(texts) > MAX_LAYOUTS:
        raise InvalidInputError("malformed items: it claims more bytes, items or layouts than it can have")
    stamps = message.stamps
    lengths = message.lengths
    return (PackedColumns if message.by_column else PackedItems)(
        list(map(parse_layout, texts)),
        get_array(layout_of, np.int32) if layout_of else NO_INT32,
        count,
        get_array(lengths, np.int32) if lengths else NO_INT32,
        payload[:data_size],
        get_array(names, np.int32) if names else NO_INT32,
        get_array(stamps, StepStamp.dtype) if stamps else NO_STAMPS,
    )


def put_write(message: Message, write: Write) -> list[np.ndarray]:
    """Returns the payload."""
    message.table = write.table
    if write.receipt:
        message.receipt_name, message.receipt_serial = write.receipt
    if write.writer:
        message.writer = write.writer
    if write.admission:
        message.admission = write.admission
    if len(write.priorities):
        message.priorities = write.priorities.tobytes()
        message.are_defaults = write.are_defaults
    if len(write.drop):
        message.drop = write.drop.tobytes()
    if len(write.ends):
        message.ends = write.ends.tobytes()
    if write.updates:
        put_updates(message.updates, write.updates)
    if write.packed is None:
        return []
    assert isinstance(write.packed, PackedItems)
    put_packed(message.packed, write.packed)
    return [write.packed.data]


def _get_items(message: Message, payload: np.ndarray) -> PackedItems | None:
    """The `packed` of a write or a variable."""
    if not message.HasField("packed"):
        return None
    packed = get_packed(message.packed, payload)
    if type(packed) is PackedColumns:
        raise InvalidInputError("malformed items: only a reply's come by column")
    return packed


def get_write(request: Message, payload: np.ndarray, client: int) -> Write:
    message = request.write
    if message.admission >= len(_ADMISSIONS):
        raise InvalidInputError(f"unknown admission {message.admission}")
    receipt_name = message.receipt_name
    priorities = message.priorities
    drop = message.drop
    ends = message.ends
    return Write(
        message.table,
        _get_items(message, payload),
        get_array(priorities, np.float64) if priorities else NO_PRIORITIES,
        _ADMISSIONS[message.admission],
        get_array(drop, np.int32) if drop else NO_INT32,
        get_array(ends, EpisodeEnd.dtype) if ends else NO_ENDS,
        (receipt_name, message.receipt_serial) if receipt_name else (request.session, request.serial),
        get_updates(message.updates, client),
        message.are_defaults,
        message.writer,
    )


def put_updates(field: Message, updates: Sequence[Update]) -> None:
    for table, keys, priorities, action, fields, view, seconds, _ in updates:
        message = field.add()
        message.table = table
        message.keys = keys.tobytes()
        message.priorities = priorities.tobytes()
        if action:
            message.action = action
            message.view = view
            message.seconds = seconds
        for name, column, mask in fields:
            values, levels = take_apart(column)
            each = message.fields.add(name=name, dtype=dtype_name(values.dtype), shape=values.shape)
            each.values = as_bytes(values).tobytes()
            for offsets in levels:
                each.offsets.add(shape=offsets.shape, values=offsets.tobytes())
            if mask is not None:
                each.mask = mask.tobytes()


def _get_field_values(message: Message, count: int) -> FieldValues:
    try:
        dtype = dtype_from_name(message.dtype)
        if is_text(dtype):
            raise ValueError("it holds text")
        values: Any = np.frombuffer(message.values, dtype).reshape(message.shape[:])
        for level in reversed(message.offsets[:MAX_AXES]):
            values = Ragged(values, np.frombuffer(level.values, np.int64).reshape(level.shape[:]))
            if not has_sound_offsets(values.offsets, len(values.values)):
                raise ValueError("its offsets do not rise from 0 to its number of values")
        mask = np.frombuffer(message.mask, np.uint8).reshape(count, -1) != 0 if message.mask else None
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidInputError(f"malformed values for field {message.name!r:.200}: {error}") from None
    return FieldValues(message.name, values, mask)


def get_updates(field: Message, client: int) -> list[Update]:
    return [_get_update(each, client) for each in get_list(field)] if field else []


def _get_update(message: Message, client: int) -> Update:
    keys = get_keys(message.keys)
    if not message.action:
        priorities = get_array(message.priorities, np.float64)
        if len(keys) != len(priorities):
            raise InvalidInputError(f"got {len(priorities)} priorities for {len(keys)} items")
        check_priorities(priorities)
        return Update(message.table, keys, priorities)
    if message.action in (Action.ACK, Action.NACK):
        return Update(message.table, keys, action=Action(message.action), client=client)
    if message.action == Action.RENEW:
        return Update(message.table, keys, action=Action.RENEW, seconds=check_lease(message.seconds), client=client)
    if message.action == Action.WRITE:
        fields = tuple(_get_field_values(each, len(keys)) for each in get_list(message.fields))
        return Update(message.table, keys, action=Action.WRITE, fields=fields, view=message.view)
    raise InvalidInputError(f"unknown action {message.action}")


def _put_candidates(message: Message, candidates: Candidates) -> None:
    message.keys = candidates.keys.tobytes()
    message.run_id, message.version = candidates.stamp


def _get_candidates(message: Message) -> Candidates:
    return Candidates(get_keys(message.keys), (message.run_id, message.version))


_describe_sampler = functools.lru_cache(maxsize=64)(describe_rule)


def put_sampler(message: Message, sampler: Selector | None) -> None:
    """Into a message that has such a field."""
    if sampler is not None:
        described = _describe_sampler(sampler)
        message.sampler.kind = described["kind"]
        message.sampler.settings.extend(described["settings"])


@functools.lru_cache(maxsize=64)
def _make_sampler(kind: str, *settings: float) -> Selector:
    try:
        return check_selector("sampler", make_rule(kind, settings))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"malformed sampler {kind!r:.200}: {error!r:.200}") from None


def get_sampler(message: Message) -> Selector | None:
    return _make_sampler(message.sampler.kind, *message.sampler.settings[:8]) if message.HasField("sampler") else None


def put_need(message: Message, need: Need) -> None:
    message.table, message.rows, message.sampling, message.view, sampler = need
    put_sampler(message, sampler)


def get_need(message: Message) -> Need:
    return Need(message.table, message.rows, message.sampling, message.view, get_sampler(message))


def put_requests(field: Message, requests: Sequence[SampleRequest]) -> None:
    for request in requests:
        message = field.add()
        message.table = request.table
        message.rows = request.rows
        if request.ahead:
            message.ahead = request.ahead
        if request.want_floor:
            message.want_floor = True
        if request.admitted:
            message.admitted = True
        if request.lease:
            message.lease = request.lease
        if request.view:
            message.view = request.view
        if request.sampler is not None:
            put_sampler(message, request.sampler)
        if request.held is not None:
            _put_candidates(message.held, request.held)


def get_requests(field: Message, client: int) -> list[SampleRequest]:
    requests = {}
    for each in get_list(field):
        table = each.table
        ahead = each.ahead
        if table in requests or ahead > MAX_BATCH_ROWS:
            raise InvalidInputError(f"a draw names each table once, and reads ahead at most {MAX_BATCH_ROWS} rows")
        held = _get_candidates(each.held) if each.HasField("held") else None
        lease = each.lease and check_lease(each.lease)
        requests[table] = SampleRequest(
            table, each.rows, held, ahead, each.want_floor, each.admitted, lease, each.view, get_sampler(each), client
        )
    return list(requests.values())


def put_results(field: Message, parts: Sequence[SampleResult]) -> list[np.ndarray]:
    """Returns the payload."""
    payload = []
    for drawn in parts:
        message = field.add()
        message.mass = drawn.mass
        if drawn.floor:
            message.floor = drawn.floor
        if drawn.population:
            message.population = drawn.population
        payload.append(drawn.data.data)
        if drawn.info.shape[1] > _MOST_ROWS_IN_MESSAGE:
            message.info_size = drawn.info.nbytes
            payload.append(as_bytes(drawn.info))
        else:
            message.info = drawn.info.tobytes()
        put_packed(message.packed, drawn.data)
        if drawn.places is not None:
            message.partial = True
            message.places = drawn.places.tobytes()
        if drawn.ahead is not None:
            _put_candidates(message.ahead, drawn.ahead)
    return payload


def get_results(field: Message, payload: np.ndarray) -> list[SampleResult]:
    parts = []
    for message in field[:]:
        packed = get_packed(message.packed, payload)
        payload = payload[len(packed.data) :]
        if info_size := message.info_size:
            info = get_array(payload[:info_size], np.int64)
            payload = payload[info_size:]
        else:
            info = get_array(message.info, np.int64)
        places = get_array(message.places, np.int32) if message.partial else None
        if len(info) % 5 or packed.count != (len(info) // 5 if places is None else len(places)):
            raise InvalidInputError("malformed reply: its items and their description disagree")
        info = info.reshape(5, len(info) // 5).copy()
        ahead = _get_candidates(message.ahead) if message.HasField("ahead") else None
        parts.append(SampleResult(info, packed, places, message.mass, message.floor, ahead, False, message.population))
    return parts


def unpack(reply: Message, payload: np.ndarray) -> list[SampleResult]:
    """The results, with their data as blocks."""
    parts = get_results(reply.drawn, payload)
    for part in parts:
        part.data = delivery.unpack(part.data)
    return parts


def _unpack_most(reply: Message, payload: np.ndarray) -> list[SampleResult]:
    """`unpack`, but a few items that share nothing stay packed."""
    if len(payload) >= SHARED_FROM:  # it may lie in shared memory, which the next reply overwrites
        return unpack(reply, payload)
    parts = get_results(reply.drawn, payload)
    for part in parts:
        packed = part.data
        if len(packed.layouts) != 1 or packed.layouts[0].tracks or packed.count != len(packed.lengths):
            part.data = delivery.unpack(packed)
    return parts


def _put_drawn(reply: Message, drawn: Drawn) -> Payload:
    if isinstance(drawn, Blocked):
        reply.blocked.table, reply.blocked.rows, reply.blocked.reason = drawn
        return ()
    for part in drawn:
        if part.can_undo:
            reply.can_undo = True
    return put_results(reply.drawn, drawn)


def _get_drawn(reply: Message, payload: np.ndarray, call: ServiceCall[Any], is_part: bool = False) -> Drawn:
    if reply.HasField("blocked"):
        return Blocked(reply.blocked.table, reply.blocked.rows, reply.blocked.reason)
    parts = _unpack_most(reply, payload) if is_part else unpack(reply, payload)
    for part, request in itertools.zip_longest(parts, call.arguments[0]):
        if part is None or request is None or part.info.shape[1] != request.rows:
            raise InvalidInputError("malformed reply: it does not hold the rows that were asked for")
    return parts


def _put_found(reply: Message, found: SampleResult) -> Payload:
    return put_results(reply.drawn, [found])


def _put_written(reply: Message, written: Written) -> None:
    reply.first_key, reply.count = written


def _put_written_and_drawn(reply: Message, result: tuple[Written, Drawn | None]) -> Payload:
    written, drawn = result
    _put_written(reply, written)
    return () if drawn is None else _put_drawn(reply, drawn)


def _get_written_and_drawn(reply: Message, payload: np.ndarray, call: ServiceCall[Any]) -> tuple[Written, Drawn | None]:
    written = Written(reply.first_key, reply.count)
    if written.inserted < len(call.arguments[3].packed):
        return written, None
    return written, _get_drawn(reply, payload, call)


def _put_statuses(reply: Message, statuses: Sequence[TableStatus]) -> None:
    for status in statuses:
        message = reply.statuses.add()
        message.size, message.mass, message.least, message.drawable, message.room = status[:5]
        message.reason, message.largest, message.leased, message.population = status[5:]


def _get_statuses(reply: Message, *_: object) -> list[TableStatus]:
    return [TableStatus._make(_fields_of_status(each)) for each in reply.statuses[:]]


def _put_infos(reply: Message, infos: Sequence[Any]) -> None:
    for info in infos:
        table_info.put_info(reply.tables, info)


def _put_needs(request: Message, needs: Sequence[Need]) -> None:
    for need in needs:
        put_need(request.needs.add(), need)


def _put_wanted(request: Message, wanted: VariableRequest) -> None:
    for name, value in zip(wanted._fields, wanted):
        setattr(request.wanted, name, value)


def _check_seconds(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise InvalidInputError("a wait's times must be numbers of at least 0")
    return seconds


def put_variable(message: Message, variable: Variable) -> list[np.ndarray]:
    """Returns the payload."""
    message.version = variable.version
    message.stamp = variable.stamp
    if variable.packed is None:
        return []
    put_packed(message.packed, variable.packed)
    return [variable.packed.data]


def get_variable(message: Message, payload: np.ndarray) -> Variable:
    packed = _get_items(message, payload)
    if packed is not None and packed.count != 1:
        raise InvalidInputError("malformed variable: it must be one item")
    return Variable(message.version, message.stamp, packed)


def put_error(message: Message, error: ReplayError) -> None:
    message.kind = type(error).__name__
    message.message = str(error).encode(errors="replace").decode()


def get_error(message: Message) -> ReplayError:
    cls = getattr(errors, message.kind, None)
    return (cls if isinstance(cls, type) and issubclass(cls, ReplayError) else ReplayError)(message.message)


class WireForm(NamedTuple):
    """How a value travels in a `Request` or a `Reply`."""

    put: Callable[[Message, Any], Payload | None]  # it may return a payload
    # From the message and its payload. A parameter's also gets the client's name, and a result's the call.
    get: Callable[[Message, np.ndarray, Any], Any]


def _plain(name: str) -> WireForm:
    """The form of a number or a text, in the field of that name."""
    return WireForm(lambda message, value: setattr(message, name, value), lambda message, *_: getattr(message, name))


PARAMETERS = {
    **{name: _plain(name) for name in ("table", "view", "name", "writer", "is_brief", "is_copy")},
    "keys": WireForm(lambda m, keys: setattr(m, "keys", keys.tobytes()), lambda m, *_: get_keys(m.keys)),
    "at": WireForm(
        lambda m, at: None if at is None else setattr(m, "at", at.tobytes()),
        lambda m, *_: get_keys(m.at) if m.HasField("at") else None,
    ),
    "tables": WireForm(lambda m, names: m.tables.extend(names), lambda m, *_: list(dict.fromkeys(get_list(m.tables)))),
    "write": WireForm(lambda m, write: put_write(m.write, write), get_write),
    "updates": WireForm(
        lambda m, updates: put_updates(m.updates, updates) if updates else None,
        lambda m, _, client: get_updates(m.updates, client),
    ),
    "requests": WireForm(
        lambda m, requests: put_requests(m.requests, requests), lambda m, _, client: get_requests(m.requests, client)
    ),
    "handover": WireForm(lambda m, handover: None, _plain("handover").get),  # a `PendingCall` gives it its number
    "sampler": WireForm(put_sampler, lambda m, *_: get_sampler(m)),
    "need": WireForm(lambda m, need: put_need(m.need, need), lambda m, *_: get_need(m.need)),
    "needs": WireForm(_put_needs, lambda m, *_: list(map(get_need, get_list(m.needs)))),
    "seconds": WireForm(_plain("seconds").put, lambda m, *_: min(_check_seconds(m.seconds), _LONGEST_WAIT)),
    "waited": WireForm(_plain("waited").put, lambda m, *_: _check_seconds(m.waited)),
    "variable": WireForm(
        lambda m, variable: put_variable(m.variable, variable), lambda m, payload, _: get_variable(m.variable, payload)
    ),
    "wanted": WireForm(
        _put_wanted, lambda m, *_: VariableRequest._make(getattr(m.wanted, name) for name in VariableRequest._fields)
    ),
}

# A reply's payload lasts only until its connection is used again, so what keeps a part of it copies it.
RESULTS = {
    "nothing": WireForm(lambda m, nothing: None, lambda *_: None),
    "count": _plain("count"),
    "path": _plain("path"),
    "keys": WireForm(lambda m, keys: [keys.view(np.uint8)], lambda m, payload, _: get_array(payload.copy(), np.int64)),
    "written": WireForm(_put_written, lambda m, *_: Written(m.first_key, m.count)),
    "drawn": WireForm(_put_drawn, _get_drawn),
    "drawn_part": WireForm(_put_drawn, functools.partial(_get_drawn, is_part=True)),
    "written_and_drawn": WireForm(_put_written_and_drawn, _get_written_and_drawn),
    "found": WireForm(_put_found, lambda m, payload, _: unpack(m, payload)[0]),
    "packed": WireForm(_put_found, lambda m, payload, _: get_results(m.drawn, payload.copy())[0]),
    "statuses": WireForm(_put_statuses, _get_statuses),
    "status": WireForm(lambda m, status: _put_statuses(m, [status]), lambda m, *_: _get_statuses(m)[0]),
    "tables": WireForm(_put_infos, lambda m, *_: list(map(table_info.get_info, m.tables))),
    "variable": WireForm(PARAMETERS["variable"].put, lambda m, payload, _: get_variable(m.variable, payload.copy())),
}


def put_call(request: Message, call: ServiceCall[Any]) -> Payload:
    request.call = call.kind.name
    payload: Payload = ()
    for name, argument in zip(call.kind.parameters, call.arguments):
        payload = PARAMETERS[name].put(request, argument) or payload
    return payload


def get_arguments(kind: CallKind[Any], request: Message, payload: np.ndarray, client: int) -> list[Any]:
    arguments = []
    for name in kind.parameters:
        arguments.append(PARAMETERS[name].get(request, payload, client))
    return arguments
