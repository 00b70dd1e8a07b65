"""The form of each parameter and result in the table of calls, and what its receiver checks.

Whoever reads packed items does the rest of their checking.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_AXES, MAX_BATCH_ROWS, MAX_LAYOUTS, check_lease
from replay_core.protocol import calls, forms
from replay_core.protocol.calls import NO_ENDS, NO_KEYS, NO_PRIORITIES, Action, Admission, CallKind, SampleResult
from replay_core.protocol.channel import SHARED_FROM, Payload
from replay_core.protocol.forms import (
    BOOL,
    FLOAT,
    INT,
    TEXT,
    UINT32,
    UINT64,
    Form,
    array,
    as_json,
    converted,
    either,
    fields,
    listed,
    optional,
    record,
)
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.arrays import dtype_from_name, dtype_name, is_text
from replay_core.spec.keys import check_priorities
from replay_core.spec.kinds import Transitions, describe_steps, make_steps
from replay_core.spec.limiters import UnknownLimiter
from replay_core.spec.ragged import Ragged, has_sound_offsets, take_apart
from replay_core.spec.selectors import Selector, check_selector
from replay_core.spec.settings import describe_rule, make_rule
from replay_core.spec.signature import Signature
from replay_core.spec.table import TableInfo
from replay_core.storage.batches import delivery
from replay_core.storage.items.layout import Layout, parse_layout
from replay_core.storage.items.packed import NO_INT32, NO_STAMPS, PackedItems
from replay_core.storage.steps.step_columns import PackedColumns

_LONGEST_WAIT = 5.0  # seconds, in one request
_KEYS = array(NO_KEYS, MAX_BATCH_ROWS, "keys")
_PRIORITIES = array(NO_PRIORITIES)
_INT32S = array(NO_INT32)
_BYTES = array(np.empty(0, np.uint8))
_INTS = converted(array(NO_KEYS, 2**16), lambda numbers: np.array(numbers, np.int64), np.ndarray.tolist)
# A list holds records, so each text travels as a record of one field.
_TEXTS = converted(
    listed(fields(TEXT), "tables"), lambda texts: list(zip(texts)), lambda rows: [row[0] for row in rows]
)


def _join_layouts(layouts: Sequence[Layout]) -> str:
    return layouts[0].text if len(layouts) == 1 else "\n".join(layout.text for layout in layouts)


def _split_layouts(text: str) -> list[Layout]:
    """The layouts in a text, one a line. Too many leave a last line that is no layout, and so are refused."""
    return list(map(parse_layout, text.split("\n", MAX_LAYOUTS - 1))) if text else []


def _check_count(packed: PackedItems) -> PackedItems:
    if packed.count > MAX_BATCH_ROWS:
        raise InvalidInputError("malformed items: it claims more items than it can have")
    return packed


def _packed(cls: type[PackedItems]) -> Form:
    """The form of items, or of steps by column."""
    return record(
        cls,
        _check_count,
        layouts=converted(TEXT, _join_layouts, _split_layouts),
        layout_of=_INT32S,
        count=UINT32,
        lengths=_INT32S,
        data=forms.BULK,
        names=_INT32S,
        stamps=array(NO_STAMPS),
    )


def _describe_column(column: np.ndarray | Ragged) -> list[tuple[str, tuple[int, ...], np.ndarray]]:
    """Its values and then, if it is a `Ragged`, the offsets of each level, innermost first."""
    values, levels = take_apart(column)
    return [(dtype_name(each.dtype), each.shape, each) for each in (values, *reversed(levels))]


def _make_column(described: list[tuple[str, list[int], np.ndarray]]) -> np.ndarray | Ragged:
    (name, shape, raw), *levels = described
    dtype = dtype_from_name(name)
    if is_text(dtype) or len(levels) > MAX_AXES:
        raise ValueError("a field's values are text, or have too many levels")
    column: Any = np.frombuffer(raw, dtype).reshape(shape)
    for _, shape, raw in levels:
        column = Ragged(column, np.frombuffer(raw, np.int64).reshape(shape))
        if not has_sound_offsets(column.offsets, len(column.values)):
            raise ValueError("a field's offsets do not rise from 0 to its number of values")
    return column


def _check_update(update: calls.Update) -> calls.Update:
    """The update, checked, and with its masks in their shape."""
    count = len(update.keys)
    if len(update.priorities) != (0 if update.action else count):
        raise InvalidInputError(f"got {len(update.priorities)} priorities for {count} items")
    check_priorities(update.priorities)
    if update.action is Action.RENEW:
        check_lease(update.seconds)
    if not update.fields:
        return update
    if update.action is not Action.WRITE:
        raise ValueError("only an update that writes has fields")
    shaped = (
        calls.FieldValues(name, values, None if mask is None else mask.reshape(count, -1) != 0)
        for name, values, mask in update.fields
    )
    return update._replace(fields=tuple(shaped))


def _check_requests(requests: list[calls.SampleRequest]) -> list[calls.SampleRequest]:
    tables = set()
    for request in requests:
        if request.table in tables or request.ahead > MAX_BATCH_ROWS:
            raise InvalidInputError(f"a draw names each table once, and reads ahead at most {MAX_BATCH_ROWS} rows")
        tables.add(request.table)
        if request.lease:
            check_lease(request.lease)
    return requests


def _check_seconds(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise InvalidInputError("a wait's times must be numbers of at least 0")
    return seconds


def _check_variable(variable: calls.Variable) -> calls.Variable:
    if variable.packed is not None and variable.packed.count != 1:
        raise InvalidInputError("malformed variable: it must be one item")
    return variable


@functools.lru_cache(maxsize=64)
def _describe_selector(selector: Selector) -> str:
    return json.dumps(describe_rule(selector))


@functools.lru_cache(maxsize=64)
def _make_selector(text: str) -> Selector:
    return check_selector("sampler", make_rule(**json.loads(text)))


def _describe_limiter(limiter: Any) -> list[Any]:
    """A limiter's rule, and the name of its class if that is a user's and overrides a decision."""
    return [describe_rule(limiter), type(limiter).__name__ if limiter.is_custom else ""]


def _make_limiter(described: list[Any]) -> Any:
    rule, name = described
    limiter = make_rule(**rule)
    return UnknownLimiter(str(name), tuple(map(float, rule["settings"])), limiter) if name else limiter


def _found(read: Callable[[PackedItems], Any]) -> Form:
    """A `SampleResult`, whose receiver gets what `read` makes of its items."""

    def check(found: SampleResult) -> SampleResult:
        info = found.info = found.info.reshape(INFO_LINES, -1)
        if found.data.count != (info.shape[1] if found.places is None else len(found.places)):
            raise InvalidInputError("malformed reply: its items and their description disagree")
        found.data = read(found.data)
        return found

    data = either(_ITEMS, PackedColumns, _packed(PackedColumns))
    return record(SampleResult, check, info=forms.OWN_INT64S, data=data, places=optional(_INT32S), ahead=_CANDIDATES)


def _copy_data(packed: PackedItems) -> PackedItems:
    """Give items their own data, since a reply's payload lasts only until its connection is used again."""
    packed.data = packed.data.copy()
    return packed


def _unpack_most(packed: PackedItems) -> Any:
    """`unpack`, but a few items that share nothing stay packed."""
    shares_nothing = len(packed.layouts) == 1 and not packed.layouts[0].tracks and packed.count == len(packed.lengths)
    return _copy_data(packed) if shares_nothing and len(packed.data) < SHARED_FROM else delivery.unpack(packed)


def _drawn(read: Callable[[PackedItems], Any]) -> Form:
    return either(listed(_found(read)), calls.Blocked, record(calls.Blocked))


def _variable(items: Form) -> Form:
    return record(calls.Variable, _check_variable, stamp=UINT64, packed=optional(items))


_ITEMS = _packed(PackedItems)
_SELECTOR = converted(TEXT, _describe_selector, lambda text: _make_selector(text[:256]))  # which bounds its cache
_CANDIDATES = optional(record(calls.Candidates, keys=_KEYS, stamp=fields(UINT64, INT)))
_NEED = record(calls.Need, rows=UINT64, sampler=optional(_SELECTOR))
_COLUMN = converted(listed(fields(TEXT, _INTS, _BYTES)), _describe_column, _make_column)
_UPDATE = record(
    calls.Update,
    _check_update,
    keys=_KEYS,
    priorities=_PRIORITIES,
    action=converted(INT, int, Action, empty=Action.PRIORITIZE),
    fields=listed(record(calls.FieldValues, values=_COLUMN, mask=optional(_BYTES)), "fields"),
    client=forms.SENDER,
)
_WRITE = record(
    calls.Write,
    packed=optional(_ITEMS),
    priorities=_PRIORITIES,
    admission=converted(INT, int, Admission, empty=Admission.ASK),
    drop=_INT32S,
    ends=array(NO_ENDS),
    receipt=optional(fields(UINT64, UINT64)),
    updates=listed(_UPDATE, "updates"),
    writer=UINT64,
)
_SAMPLE_REQUEST = record(
    calls.SampleRequest, rows=UINT32, held=_CANDIDATES, ahead=UINT32, sampler=optional(_SELECTOR), client=forms.SENDER
)
_TABLE_INFO = record(
    TableInfo,
    max_bytes=converted(INT, int, int, empty=None),
    max_times_sampled=converted(INT, int, int, empty=None),
    steps=optional(as_json(describe_steps, make_steps)),
    transitions=optional(as_json(lambda kind: [kind.n_step, kind.gamma], lambda pair: Transitions(*pair))),
    signature=converted(as_json(Signature.to_json, Signature.from_json), Signature.of_spec, Signature.spec, empty=None),
    waiting=converted(_TEXTS, list, tuple),
    sampler=_SELECTOR,
    remover=_SELECTOR,
    limiter=as_json(_describe_limiter, _make_limiter),
)

PARAMETERS = {
    "table": TEXT,
    "tables": converted(_TEXTS, list, lambda names: list(dict.fromkeys(names))),  # none means all
    "view": TEXT,
    "keys": _KEYS,
    "at": optional(_KEYS),
    "write": _WRITE,
    "writer": UINT64,
    "updates": listed(_UPDATE, "updates"),
    "requests": converted(listed(_SAMPLE_REQUEST, "tables"), tuple, _check_requests),
    "handover": UINT64,  # the number that a `PendingCall` gives it
    "sampler": optional(_SELECTOR),
    "need": _NEED,
    "needs": listed(_NEED, "tables"),
    "is_brief": BOOL,
    "seconds": converted(FLOAT, float, lambda seconds: min(_check_seconds(seconds), _LONGEST_WAIT)),
    "waited": converted(FLOAT, float, _check_seconds),
    "name": TEXT,
    "variable": _variable(_ITEMS),
    "is_copy": BOOL,
    "wanted": record(calls.VariableRequest, held_stamp=UINT64),
}

RESULTS = {
    "nothing": Form(lambda *_: 0, lambda *_: None),
    "count": INT,
    "path": TEXT,
    "keys": forms.OWN_INT64S,
    "written": record(calls.Written),
    "drawn": _drawn(delivery.unpack),
    "drawn_part": _drawn(_unpack_most),
    "written_and_drawn": fields(record(calls.Written), optional(_drawn(delivery.unpack))),
    "found": _found(delivery.unpack),
    "packed": _found(_copy_data),
    "status": record(calls.TableStatus),
    "statuses": listed(record(calls.TableStatus)),
    "tables": listed(_TABLE_INFO),
    "variable": _variable(converted(_ITEMS, lambda packed: packed, _copy_data)),
}

# A request's tag is its call's place in the table. It has its serial in its session, the numbers of the hand-overs that
# were delivered and of those that failed, and then the call's arguments.
_KINDS = list(calls.KINDS.values())
_TAGS = {kind: tag for tag, kind in enumerate(_KINDS)}
_REQUESTS = [fields(UINT64, optional(fields(_INTS, _INTS)), *map(PARAMETERS.__getitem__, k.parameters)) for k in _KINDS]


def put_request(kind: CallKind[Any], serial: int, report: Any, arguments: Sequence[Any]) -> tuple[bytes, Payload]:
    values = [serial, report, *arguments]
    for name in kind.parameters[len(arguments) :]:
        values.append(PARAMETERS[name].empty)
    tag = _TAGS[kind]
    return forms.encode(_REQUESTS[tag], values, tag)


def get_request(message: bytes, payload: np.ndarray, client: int) -> tuple[CallKind[Any], tuple[Any, ...]]:
    """The call, and then in one tuple what else `put_request` was given."""
    if len(message) < 2 or message[0] or message[1] >= len(_KINDS):
        raise InvalidInputError("the request names no call that this server takes after a greeting")
    return _KINDS[message[1]], forms.decode(_REQUESTS[message[1]], message, payload, client)
