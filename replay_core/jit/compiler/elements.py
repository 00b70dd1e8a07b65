"""Loading and storing one element of an array, or one field of a record."""

from typing import Any

from llvmlite import ir
from numba import types

from replay_core.jit.compiler.types import value_type
from replay_core.jit.elements import Element
from replay_core.jit.instructions import DOUBLE, INT64, POINTER, load_at


def _stored_type(element: Element) -> Any:
    if element.dtype.kind != "f":
        return ir.IntType(8 * element.dtype.itemsize)
    return DOUBLE if element.dtype.itemsize == 8 else ir.FloatType()


def can_store(element: Element, value: Any) -> bool:
    """Whether a value of this numba type may be stored in the element. A float is never cut to an integer."""
    if element.record is not None:
        return False
    if element.dtype.kind == "f":
        return isinstance(value, (types.Float, types.Integer))
    return isinstance(value, (types.Integer, types.Boolean))


def load(builder: Any, element: Element, place: Any) -> Any:
    if element.by_address:
        return load_at(builder, place, 0, POINTER)
    if element.record is not None:
        return place
    stored = load_at(builder, place, 0, _stored_type(element))
    if element.dtype.kind == "b":
        return builder.icmp_unsigned("!=", stored, stored.type(0))
    if element.dtype.kind == "f":
        return builder.fpext(stored, DOUBLE)
    if element.dtype.kind == "u":
        return builder.zext(stored, INT64)
    return builder.sext(stored, INT64)


def store(context: Any, builder: Any, element: Element, place: Any, value: Any, given_type: Any) -> None:
    value = context.cast(builder, value, given_type, value_type(element))
    stored_type = _stored_type(element)
    if element.dtype.kind == "b":
        stored = builder.zext(value, stored_type)
    elif element.dtype.kind == "f":
        stored = builder.fptrunc(value, stored_type)
    else:
        stored = builder.trunc(value, stored_type)
    builder.store(stored, builder.bitcast(place, stored_type.as_pointer()), align=1)
