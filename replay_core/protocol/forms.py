"""How values travel after the greeting. `codec.py` builds the form of each call and result from the ones here.

A value travels as one number, which its parent stores, and then its bytes. The number of a text is its size, that of a
list its length, and that of a number the number itself. A record's bytes are the numbers of its fields, and then their
bytes in turn. All is little-endian. Large arrays go in the payload that follows the message, uncopied.

A message only ever fills in the form that its receiver expects, so it cannot choose what kind of object is made.
"""

import functools
import inspect
import io
import json
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError, ReplayError
from replay_core.protocol.channel import NO_PAYLOAD, Payload
from replay_core.spec.arrays import as_bytes

MARK = b"\0"  # the first and the last byte of a message; no protobuf message starts so
_HEAD = struct.Struct("<xBq")  # the mark, a tag, and the number of the message's value
_EMPTY = -1  # the number of a form's `empty` value, which has no bytes
_OTHER = -2  # that of the second choice of `either`
_REQUIRED = object()  # the `empty` of a form that has none
_MOST_ENTRIES = 2**16
_LARGEST_INLINE = 2**16  # bytes of an array; beyond that, copying it into the message costs more than one more send
_LARGEST_INLINE_INT64S = 5 * 2**10


class IncomingMessage(io.BytesIO):
    """What is left to read of a message and of its payload."""

    payload: np.ndarray
    sender: int  # the name of the client


class Form(NamedTuple):
    """How values of one type travel."""

    # Appends a value's bytes to the message's pieces or to the payload, and returns its number.
    put: Callable[[Any, list[bytes], list[np.ndarray]], Any]
    get: Callable[[Any, IncomingMessage], Any]  # the value of a number
    empty: Any = _REQUIRED  # a common value, which a record sends and receives without a call
    code: str = "q"  # the number's, for `struct`


def encode(form: Form, value: Any, tag: int = 0) -> tuple[bytes, Payload]:
    """A message and its payload. The `tag` is the message's second byte."""
    pieces = [b""]
    payload: list[np.ndarray] = []
    try:
        pieces[0] = _HEAD.pack(tag, form.put(value, pieces, payload))
    except struct.error as error:
        raise InvalidInputError(f"a number is too large or too small to be sent: {error}") from None
    pieces.append(MARK)
    return b"".join(pieces), payload


def decode(form: Form, message: bytes, payload: np.ndarray, sender: int = 0) -> Any:
    """The inverse of `encode`. It is safe on any input."""
    incoming = IncomingMessage(message)
    incoming.payload = payload
    incoming.sender = sender
    try:
        value = form.get(_HEAD.unpack(incoming.read(_HEAD.size))[1], incoming)
        if incoming.read() != MARK or len(incoming.payload):
            raise ValueError("its sizes do not add up")
    except ReplayError:
        raise
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InvalidInputError(f"malformed message: {error!r:.200}") from None
    return value


def _itself(number: Any, *_: object) -> Any:
    return number


def _put_text(text: str, pieces: list[bytes], payload: list[np.ndarray]) -> int:
    raw = text.encode("utf-8", "surrogatepass")  # as in a name that came from the file system
    pieces.append(raw)
    return len(raw)


def _get_text(size: int, incoming: IncomingMessage) -> str:
    return incoming.read(size).decode("utf-8", "surrogatepass")


def _put_array(largest_inline: int, values: np.ndarray, pieces: list[bytes], payload: list[np.ndarray]) -> int:
    size = values.nbytes
    if size > largest_inline:
        payload.append(as_bytes(values))
    else:
        pieces.append(values.tobytes())
    return size


def _put_bulk(data: np.ndarray, pieces: list[bytes], payload: list[np.ndarray]) -> int:
    payload.append(data)
    return len(data)


def _get_bulk(size: int, incoming: IncomingMessage) -> np.ndarray:
    payload = incoming.payload
    if size == len(payload):
        incoming.payload = NO_PAYLOAD
        return payload
    if not 0 <= size < len(payload):
        raise ValueError("it claims more bytes than it has")
    incoming.payload = payload[size:]
    return payload[:size]


INT = Form(_itself, _itself, 0)
UINT32 = INT._replace(code="I")
UINT64 = INT._replace(code="Q")
FLOAT = Form(_itself, _itself, 0.0, "d")
BOOL = Form(_itself, _itself, False, "?")
TEXT = Form(_put_text, _get_text, "")
BULK = Form(_put_bulk, _get_bulk)  # flat uint8s in the payload, which neither end copies
SENDER = Form(lambda *_: 0, lambda _, incoming: incoming.sender)  # it is not sent: the receiver knows it
_BY_ANNOTATION = {int: INT, float: FLOAT, bool: BOOL, str: TEXT}


def optional(form: Form) -> Form:
    """The form of a field that may also be None. `form` must not be that of a plain number."""
    return form._replace(empty=None)


def array(empty: np.ndarray, most: int = 2**31, noun: str = "numbers") -> Form:
    """Up to `most` entries of the dtype of `empty`. They arrive flat, and may be read-only."""
    dtype = empty.dtype
    most_bytes = most * dtype.itemsize

    def get(size: int, incoming: IncomingMessage) -> np.ndarray:
        if not 0 <= size <= most_bytes:
            raise InvalidInputError(f"one call takes up to {most} {noun}, got {size // dtype.itemsize}")
        if size > _LARGEST_INLINE:
            return _get_bulk(size, incoming).copy().view(dtype)  # the copy is aligned, and outlasts shared memory
        return np.frombuffer(incoming.read(size), dtype) if size else empty

    return Form(functools.partial(_put_array, _LARGEST_INLINE), get, empty)


def _get_int64s(size: int, incoming: IncomingMessage) -> np.ndarray:
    raw = _get_bulk(size, incoming) if size > _LARGEST_INLINE_INT64S else incoming.read(size)
    return np.frombuffer(raw, np.int64).copy()


# The receiver gets a flat copy of its own. These go in the payload sooner, since that may pass through shared memory.
OWN_INT64S = Form(functools.partial(_put_array, _LARGEST_INLINE_INT64S), _get_int64s)


def converted(form: Form, describe: Callable[[Any], Any], make: Callable[[Any], Any], empty: Any = _REQUIRED) -> Form:
    """Values that travel as their description, which has that `form`. `make` checks it."""
    put_description, get_description, _, code = form

    def put(value: Any, pieces: list[bytes], payload: list[np.ndarray]) -> Any:
        return put_description(describe(value), pieces, payload)

    def get(number: Any, incoming: IncomingMessage) -> Any:
        return make(get_description(number, incoming))

    return Form(put, get, empty, code)


def as_json(describe: Callable[[Any], Any], make: Callable[[Any], Any]) -> Form:
    """`converted`, for a description in JSON. The same text gives the same object again, so nobody may change it."""
    parse = functools.lru_cache(maxsize=64)(lambda text: make(json.loads(text)))
    return converted(TEXT, lambda value: json.dumps(describe(value)), parse)


def listed(form: Form, noun: str = "entries") -> Form:
    """A list of records, which need no numbers."""
    put_entry, get_entry, _, _ = form

    def put(entries: Any, pieces: list[bytes], payload: list[np.ndarray]) -> int:
        for entry in entries:
            put_entry(entry, pieces, payload)
        return len(entries)

    def get(count: int, incoming: IncomingMessage) -> list[Any]:
        if count > _MOST_ENTRIES:
            raise InvalidInputError(f"one request names up to {_MOST_ENTRIES} {noun}, got {count}")
        entries = []
        for _ in range(count):
            entries.append(get_entry(0, incoming))
        return entries

    return Form(put, get, ())


def either(usual: Form, cls: type, other: Form) -> Form:
    """Values of the `usual` form, or else records of `cls`, which have the `other`."""

    def put(value: Any, pieces: list[bytes], payload: list[np.ndarray]) -> Any:
        if type(value) is not cls:
            return usual.put(value, pieces, payload)
        other.put(value, pieces, payload)
        return _OTHER

    def get(number: int, incoming: IncomingMessage) -> Any:
        return (other if number == _OTHER else usual).get(number, incoming)

    return Form(put, get)


def fields(*forms: Form, take_apart: Callable[[Any], Any] | None = None, make: Callable[[Any], Any] = tuple) -> Form:
    """A record with a field of each form. By default it is a tuple."""
    numbers = struct.Struct("<" + "".join(form.code for form in forms))
    nested = [(index, form) for index, form in enumerate(forms) if form.put is not _itself]
    putters = [(index, form.put, form.empty) for index, form in nested]
    getters = [(index, form.get, form.empty) for index, form in nested]

    def put(value: Any, pieces: list[bytes], payload: list[np.ndarray]) -> int:
        values = [*(value if take_apart is None else take_apart(value))]
        place = len(pieces)
        pieces.append(b"")
        for index, put_field, empty in putters:
            field = values[index]
            values[index] = _EMPTY if field is empty else put_field(field, pieces, payload)
        pieces[place] = numbers.pack(*values)
        return 0

    def get(_: int, incoming: IncomingMessage) -> Any:
        values = [*numbers.unpack(incoming.read(numbers.size))]
        for index, get_field, empty in getters:
            number = values[index]
            values[index] = empty if number == _EMPTY and empty is not _REQUIRED else get_field(number, incoming)
        return make(values)

    return Form(put, get)


def record(cls: Any, check: Callable[[Any], Any] | None = None, /, **forms: Form) -> Form:
    """A named tuple or a dataclass. A field that is not among `forms` has that of its annotation.

    `check` gets each record that has arrived. It raises, or returns what the receiver is to have.
    """
    parameters = inspect.signature(cls).parameters
    all_forms = [forms.get(name) or _BY_ANNOTATION[each.annotation] for name, each in parameters.items()]
    is_tuple = issubclass(cls, tuple)
    by_keyword = any(each.kind is each.KEYWORD_ONLY for each in parameters.values())

    def make(values: list[Any]) -> Any:
        if is_tuple:
            made = tuple.__new__(cls, values)
        else:
            made = cls(**dict(zip(parameters, values))) if by_keyword else cls(*values)
        return made if check is None else check(made)

    return fields(*all_forms, take_apart=None if is_tuple else operator.attrgetter(*parameters), make=make)
