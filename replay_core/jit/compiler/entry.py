"""The function through which Python enters a kernel.

It checks and unpacks the arguments, lets go of the GIL, and packs the result. numba has such wrappers too, but they
need numba in the process, and are slow to recognise arrays of records. This one needs only Python's C API.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from replay_core.jit.arrays import ArrayForm, array_form
from replay_core.jit.elements import is_record
from replay_core.jit.functions import Function
from replay_core.jit.instructions import (
    DOUBLE,
    INT32,
    INT64,
    POINTER,
    VOID,
    c_string,
    call_c,
    load_at,
    set_python_error,
)
from replay_core.jit.objects import (
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_FLAGS,
    ARRAY_NDIM,
    ARRAY_SHAPE,
    C_CONTIGUOUS,
    HEADER,
    SIZE,
    TYPE,
)

_TUPLE_ITEMS = tuple.__basicsize__
_CTYPES_DATA = HEADER
_WRITEABLE = 0x400
_PY_EQ = 2


def add_entry(context: Any, module: Any, symbol: str, function: Function, descriptor: Any) -> None:
    """Add a METH_FASTCALL function whose `self` is the tuple that `linking.py` makes.

    It keeps the GIL if that tuple's last member is also its first.
    """
    entry = ir.Function(module, ir.FunctionType(POINTER, [POINTER, POINTER, INT64]), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    values = _Arguments(builder, function, *entry.args).unpack()
    first = load_at(builder, entry.args[0], _TUPLE_ITEMS, POINTER)
    last = load_at(builder, entry.args[0], _TUPLE_ITEMS + 8 * (len(function.parameters) + 1), POINTER)
    lets_go = builder.icmp_unsigned("!=", first, last)
    thread = cgutils.alloca_once(builder, POINTER)
    with builder.if_then(lets_go):
        builder.store(call_c(builder, "PyEval_SaveThread", POINTER), thread)
    callee = context.declare_function(module, descriptor)
    status, result = context.call_conv.call_function(builder, callee, descriptor.restype, descriptor.argtypes, values)
    with builder.if_then(lets_go):
        call_c(builder, "PyEval_RestoreThread", VOID, builder.load(thread))
    with builder.if_then(status.is_error, likely=False):
        with builder.if_then(builder.not_(status.is_python_exc)):
            set_python_error(builder, RuntimeError, f"{function.name} raised an exception")
        builder.ret(POINTER(None))
    builder.ret(_pack(builder, descriptor.restype, result))


class _Arguments:
    """Emits the checks of a kernel's arguments, and their conversion from Python objects."""

    def __init__(self, builder: Any, function: Function, expected: Any, objects: Any, count: Any) -> None:
        self._builder = builder
        self._function = function
        self._expected = expected
        self._objects = objects
        self._count = count

    def unpack(self) -> list[Any]:
        builder = self._builder
        parameters = self._function.parameters
        has_all = builder.icmp_signed("==", self._count, INT64(len(parameters)))
        self._require(has_all, f"{self._function.name} takes {len(parameters)} arguments")
        values = []
        for index, (name, annotation) in enumerate(parameters.items()):
            given = load_at(builder, self._objects, 8 * index, POINTER)
            expected = load_at(builder, self._expected, _TUPLE_ITEMS + 8 * (index + 1), POINTER)
            fault = f"{self._function.name}: {name} must be"
            if form := array_form(annotation):
                unpack = self._tuple if form.is_tuple else self._array
                values.append(unpack(given, expected, form, f"{fault} {form}"))
            elif is_record(annotation):
                values.append(self._record(given, expected, f"{fault} a {annotation.__name__}"))
            else:
                values.append(self._number(given, annotation))
        return values

    def _require(self, condition: Any, message: str) -> None:
        builder = self._builder
        with builder.if_then(builder.not_(condition), likely=False):
            set_python_error(builder, TypeError, message)
            builder.ret(POINTER(None))

    def _record(self, given: Any, record_class: Any, fault: str) -> Any:
        builder = self._builder
        self._require(builder.icmp_unsigned("==", load_at(builder, given, TYPE, POINTER), record_class), fault)
        return load_at(builder, given, _CTYPES_DATA, POINTER)

    def _tuple(self, given: Any, tuple_class: Any, form: ArrayForm, fault: str) -> Any:
        builder = self._builder
        self._require(builder.icmp_unsigned("==", load_at(builder, given, TYPE, POINTER), tuple_class), fault)
        members = builder.gep(given, [INT64(_TUPLE_ITEMS)])
        return cgutils.make_anonymous_struct(builder, [members, load_at(builder, given, SIZE, INT64)])

    def _array(self, given: Any, dtype: Any, form: ArrayForm, fault: str) -> Any:
        builder = self._builder
        ndarray = load_at(builder, self._expected, _TUPLE_ITEMS, POINTER)
        flags = C_CONTIGUOUS | _WRITEABLE if form.is_writable else C_CONTIGUOUS
        arguments = [given, ndarray, dtype, INT32(form.ndim), INT32(flags)]
        self._require(builder.call(_array_test(builder.module), arguments), fault)
        shape = load_at(builder, given, ARRAY_SHAPE, POINTER)
        sizes = [load_at(builder, shape, 8 * axis, INT64) for axis in range(form.ndim)]
        return cgutils.make_anonymous_struct(builder, [load_at(builder, given, ARRAY_DATA, POINTER), *sizes])

    def _number(self, given: Any, annotation: type) -> Any:
        """Convert a number. Each of Python's functions here returns -1 if it has set an exception."""
        builder = self._builder
        if annotation is float:
            value = call_c(builder, "PyFloat_AsDouble", DOUBLE, given)
            may_have_failed = builder.fcmp_ordered("==", value, DOUBLE(-1.0))
        elif annotation is bool:
            truth = call_c(builder, "PyObject_IsTrue", INT32, given)
            value = builder.icmp_signed("!=", truth, INT32(0))
            may_have_failed = builder.icmp_signed("==", truth, INT32(-1))
        else:
            value = call_c(builder, "PyLong_AsLongLong", INT64, given)
            may_have_failed = builder.icmp_signed("==", value, INT64(-1))
        with builder.if_then(may_have_failed, likely=False):
            has_failed = cgutils.is_not_null(builder, call_c(builder, "PyErr_Occurred", POINTER))
            with builder.if_then(has_failed):
                builder.ret(POINTER(None))
        return value


def _array_test(module: Any) -> Any:
    """`test(object, ndarray, dtype, ndim, flags)`: whether the object is such an array."""
    if "is_array" in module.globals:
        return module.globals["is_array"]
    test = ir.Function(module, ir.FunctionType(ir.IntType(1), [POINTER, POINTER, POINTER, INT32, INT32]), "is_array")
    test.attributes.add("noinline")
    given, ndarray, dtype, ndim, flags = test.args
    builder = ir.IRBuilder(test.append_basic_block())

    def refuse_unless_equal(first: Any, second: Any) -> None:
        with builder.if_then(builder.icmp_unsigned("!=", first, second), likely=False):
            builder.ret(cgutils.false_bit)

    given_type = load_at(builder, given, TYPE, POINTER)
    with builder.if_then(builder.icmp_unsigned("!=", given_type, ndarray), likely=False):
        refuse_unless_equal(call_c(builder, "PyType_IsSubtype", INT32, given_type, ndarray), INT32(1))
    refuse_unless_equal(load_at(builder, given, ARRAY_NDIM, INT32), ndim)
    refuse_unless_equal(builder.and_(load_at(builder, given, ARRAY_FLAGS, INT32), flags), flags)
    given_dtype = load_at(builder, given, ARRAY_DTYPE, POINTER)
    with builder.if_then(builder.icmp_unsigned("!=", given_dtype, dtype), likely=False):
        is_equal = call_c(builder, "PyObject_RichCompareBool", INT32, given_dtype, dtype, INT32(_PY_EQ))
        refuse_unless_equal(is_equal, INT32(1))
    builder.ret(cgutils.true_bit)
    return test


def _pack(builder: Any, result_type: Any, result: Any) -> Any:
    """Emit the conversion of a kernel's result to a Python object."""
    if result_type == types.none:
        return call_c(builder, "Py_BuildValue", POINTER, c_string(builder, ""), variable=(INT64(0),))
    if result_type == types.boolean:
        return call_c(builder, "PyBool_FromLong", POINTER, builder.zext(result, INT64))
    if result_type == types.int64:
        return call_c(builder, "PyLong_FromLongLong", POINTER, result)
    if result_type == types.float64:
        return call_c(builder, "PyFloat_FromDouble", POINTER, result)
    if isinstance(result_type, types.BaseTuple):
        members = cgutils.unpack_tuple(builder, result, len(result_type))
        objects = tuple(_pack(builder, *member) for member in zip(result_type, members))
        return call_c(builder, "Py_BuildValue", POINTER, c_string(builder, f"({'N' * len(objects)})"), variable=objects)
    raise TypeError(f"a kernel can return only numbers to Python, not {result_type}")
