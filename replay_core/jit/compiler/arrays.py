"""Compiling the use of arrays and matrices, as `jit/arrays.py` defines it, with or without bounds checks."""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, bound_function, infer_getattr, infer_global
from numba.extending import lower_builtin, lower_cast, lower_getattr, make_attribute_wrapper

from replay_core.jit import settings
from replay_core.jit.compiler import elements
from replay_core.jit.compiler.types import (
    ArrayIteratorType,
    ArrayType,
    MatrixType,
    RecordClassType,
    RecordType,
    value_type,
)
from replay_core.jit.elements import element_of
from replay_core.jit.instructions import INT32, INT64, VOID, call_c, set_python_error

_DATA, _LENGTH, _WIDTH = range(3)  # the members of an array or a matrix


def _are_integers(*given: Any) -> bool:
    return all(isinstance(each, types.Integer) for each in given)


@infer_global(len)
class _Length(AbstractTemplate):
    def generic(self, given: Any, keywords: Any) -> Any:
        if isinstance(given[0], (ArrayType, MatrixType)):
            return types.int64(*given)
        return None


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, given: Any, keywords: Any) -> Any:
        container, index = given
        if isinstance(container, ArrayType) and _are_integers(index):
            return value_type(container.element)(container, types.int64)
        if isinstance(container, MatrixType) and _are_integers(index):
            return container.line(container, types.int64)
        return None


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    def generic(self, given: Any, keywords: Any) -> Any:
        array, index, value = given
        is_place = isinstance(array, ArrayType) and array.is_writable and _are_integers(index)
        if is_place and elements.can_store(array.element, value):
            return types.none(array, types.int64, value_type(array.element))
        return None


@infer_getattr
class _ArrayAttributes(AttributeTemplate):
    key = ArrayType

    def resolve_address(self, array: ArrayType) -> Any:
        return types.int64

    @bound_function("replay_core.part")
    def resolve_part(self, array: ArrayType, given: Any, keywords: Any) -> Any:
        return array(types.int64, types.int64) if len(given) == 2 and _are_integers(*given) else None

    @bound_function("replay_core.after")
    def resolve_after(self, array: ArrayType, given: Any, keywords: Any) -> Any:
        return array(types.int64) if len(given) == 1 and _are_integers(*given) else None

    @bound_function("replay_core.prefetch")
    def resolve_prefetch(self, array: ArrayType, given: Any, keywords: Any) -> Any:
        return types.none(types.int64) if len(given) == 1 and _are_integers(*given) else None

    @bound_function("replay_core.cast")
    def resolve_cast(self, array: ArrayType, given: Any, keywords: Any) -> Any:
        (wanted,) = given
        element = element_of(wanted.record if isinstance(wanted, RecordClassType) else wanted.instance_type.name)
        return ArrayType(element, array.is_writable)(wanted)


make_attribute_wrapper(MatrixType, "width", "width")


def _raise_if(context: Any, builder: Any, is_outside: Any, message: str, *numbers: Any) -> None:
    with builder.if_then(is_outside, likely=False):
        state = call_c(builder, "PyGILState_Ensure", INT32)
        set_python_error(builder, IndexError, f"{builder.module.name}: {message}", *numbers)
        call_c(builder, "PyGILState_Release", VOID, state)
        context.call_conv.return_exc(builder)


def _check_index(context: Any, builder: Any, container: Any, index: Any) -> None:
    if settings.CHECK_BOUNDS:
        length = builder.extract_value(container, _LENGTH)
        is_outside = builder.or_(builder.icmp_signed("<", index, INT64(0)), builder.icmp_signed(">=", index, length))
        _raise_if(context, builder, is_outside, "index %lld is out of range for length %lld", index, length)


def _check_part(context: Any, builder: Any, array: Any, start: Any, count: Any) -> None:
    if settings.CHECK_BOUNDS:
        length = builder.extract_value(array, _LENGTH)
        is_negative = builder.icmp_signed("<", builder.or_(start, count), INT64(0))
        is_outside = builder.or_(is_negative, builder.icmp_signed(">", count, builder.sub(length, start)))
        message = "%lld elements from %lld are out of range for length %lld"
        _raise_if(context, builder, is_outside, message, count, start, length)


def _place(builder: Any, array_type: ArrayType, array: Any, index: Any) -> Any:
    offset = builder.mul(index, INT64(array_type.element.dtype.itemsize))
    return builder.gep(builder.extract_value(array, _DATA), [offset])


def _make(builder: Any, *members: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, members)


@lower_builtin(len, ArrayType)
@lower_builtin(len, MatrixType)
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(values[0], _LENGTH)


@lower_getattr(ArrayType, "address")
def _address(context: Any, builder: Any, array_type: ArrayType, array: Any) -> Any:
    return builder.ptrtoint(builder.extract_value(array, _DATA), INT64)


@lower_cast(RecordType, RecordType)
def _to_base_record(context: Any, builder: Any, given_type: RecordType, wanted_type: RecordType, record: Any) -> Any:
    if not issubclass(given_type.record, wanted_type.record):
        raise TypeError(f"{given_type} is not {wanted_type}")
    return record


@lower_cast(ArrayType, ArrayType)
def _to_read_only(context: Any, builder: Any, given_type: ArrayType, wanted_type: ArrayType, array: Any) -> Any:
    if given_type.element != wanted_type.element or wanted_type.is_writable:
        raise TypeError(f"{given_type} is not {wanted_type}")
    return array


@lower_builtin(operator.getitem, ArrayType, types.Integer)
def _get_element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_type = signature.args[0]
    array, index = values
    _check_index(context, builder, array, index)
    return elements.load(builder, array_type.element, _place(builder, array_type, array, index))


@lower_builtin(operator.setitem, ArrayType, types.Integer, types.Any)
def _set_element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_type, _, given_type = signature.args
    array, index, value = values
    _check_index(context, builder, array, index)
    elements.store(context, builder, array_type.element, _place(builder, array_type, array, index), value, given_type)
    return context.get_dummy_value()


@lower_builtin(operator.getitem, MatrixType, types.Integer)
def _get_line(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    matrix, index = values
    _check_index(context, builder, matrix, index)
    width = builder.extract_value(matrix, _WIDTH)
    return _make(builder, _place(builder, signature.return_type, matrix, builder.mul(index, width)), width)


@lower_builtin("replay_core.part", ArrayType, types.Integer, types.Integer)
def _part(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, start, count = values
    _check_part(context, builder, array, start, count)
    return _make(builder, _place(builder, signature.return_type, array, start), count)


@lower_builtin("replay_core.after", ArrayType, types.Integer)
def _after(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, start = values
    count = builder.sub(builder.extract_value(array, _LENGTH), start)
    return _part(context, builder, signature, (array, start, count))


@lower_builtin("replay_core.cast", ArrayType, types.Any)
def _cast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = values[0]
    nbytes = builder.mul(builder.extract_value(array, _LENGTH), INT64(signature.args[0].element.dtype.itemsize))
    length = builder.udiv(nbytes, INT64(signature.return_type.element.dtype.itemsize))
    return _make(builder, builder.extract_value(array, _DATA), length)


@lower_builtin("replay_core.prefetch", ArrayType, types.Integer)
def _prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    for_reading, in_all_caches, is_data = INT32(0), INT32(3), INT32(1)
    place = _place(builder, signature.args[0], *values)
    call_c(builder, "llvm.prefetch.p0", VOID, place, for_reading, in_all_caches, is_data)
    return context.get_dummy_value()


@lower_builtin("getiter", ArrayType)
def _iterate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data, length = cgutils.unpack_tuple(builder, values[0], 2)
    return _make(builder, data, length, cgutils.alloca_once_value(builder, INT64(0)))


@lower_builtin("iternext", ArrayIteratorType)
@iternext_impl(RefType.UNTRACKED)
def _next_element(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    array_type = signature.args[0].array
    iterator = values[0]
    _, length, counter = cgutils.unpack_tuple(builder, iterator, 3)
    index = builder.load(counter)
    has_more = builder.icmp_signed("<", index, length)
    result.set_valid(has_more)
    with builder.if_then(has_more):
        result.yield_(elements.load(builder, array_type.element, _place(builder, array_type, iterator, index)))
        builder.store(builder.add(index, INT64(1), flags=["nsw"]), counter)
