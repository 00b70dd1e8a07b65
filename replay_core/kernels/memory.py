"""Raw memory for kernels: typed pointers, records at an address, copies and the C allocator."""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replay_core.kernels.jit import INT, Kernel, inlined, kernel, reads

_I32, _I64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()


def primitive(result: Any, *arguments: Any) -> Any:
    """Make an intrinsic of one to three arguments from a function that emits its instructions."""

    def decorate(emit: Any) -> Kernel:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(context, builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed = result(*arguments), generate
        by_count = [lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
        return intrinsic(by_count[len(arguments) - 1])

    return decorate


def _pointer(element: Any) -> Kernel:
    """`f(address)` is a pointer that indexes like an array of `element`."""
    result = types.CPointer(element)
    return primitive(result, INT)(lambda context, builder, at: builder.inttoptr(at, context.get_value_type(result)))


u8_at, i32_at, i64_at, f64_at = map(_pointer, (types.uint8, types.int32, types.int64, types.float64))
f32_at = _pointer(types.float32)


def record_at(dtype: np.dtype) -> Kernel:
    """`f(address, index)` is that record of the array at `address`, by reference."""
    result = numba.from_dtype(dtype)

    @primitive(result, INT, INT)
    def at(context: Any, builder: Any, base: Any, index: Any) -> Any:
        address = builder.add(base, builder.mul(index, _I64(dtype.itemsize)))
        return builder.inttoptr(address, context.get_value_type(result))

    return at


def state_type(name: str, integers: str, floats: str = "") -> tuple[Any, Kernel]:
    """A ctypes structure of 8-byte fields for Python, and the `record_at` with which kernels see it."""
    fields: list[tuple[str, Any]] = [(field, ctypes.c_int64) for field in integers.split()]
    fields += [(field, ctypes.c_double) for field in floats.split()]
    dtype = np.dtype([(field, np.dtype(kind)) for field, kind in fields], align=True)
    return type(name, (ctypes.Structure,), {"_fields_": fields}), record_at(dtype)


def _unaligned(element: Any, bits: int) -> tuple[Kernel, Kernel]:
    pointer = ir.IntType(bits).as_pointer()
    load = primitive(element, INT)(lambda _, builder, at: builder.load(builder.inttoptr(at, pointer), align=1))
    store = primitive(types.void, INT, element)(
        lambda _, builder, at, value: builder.store(value, builder.inttoptr(at, pointer), align=1)
    )
    return load, store


load32, store32 = _unaligned(types.int32, 32)
load64, store64 = _unaligned(types.int64, 64)


def call_c(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


@primitive(types.void, INT, INT, INT)
def memcpy(context: Any, builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES), count, 1)


@primitive(types.void, INT, INT)
def zero(context: Any, builder: Any, target: Any, count: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, _BYTES), count, 0)


@primitive(types.int32, INT, INT, INT)
def memcmp(context: Any, builder: Any, first: Any, second: Any, count: Any) -> Any:
    return call_c(builder, "memcmp", _I32, builder.inttoptr(first, _BYTES), builder.inttoptr(second, _BYTES), count)


@primitive(INT, INT)
def malloc(context: Any, builder: Any, count: Any) -> Any:
    return builder.ptrtoint(call_c(builder, "malloc", _BYTES, count), _I64)


@primitive(types.void, INT)
def free(context: Any, builder: Any, address: Any) -> None:
    call_c(builder, "free", ir.VoidType(), builder.inttoptr(address, _BYTES))


@primitive(types.void, INT)
def prefetch(context: Any, builder: Any, address: Any) -> None:
    call_c(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, _BYTES), _I32(0), _I32(3), _I32(1))


@primitive(INT, INT)
def count_ones(context: Any, builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@primitive(INT, INT)
def lowest_one(context: Any, builder: Any, word: Any) -> Any:
    return builder.cttz(word, ir.IntType(1)(0))


@primitive(INT, INT, INT)
def shift_right(context: Any, builder: Any, word: Any, bits: Any) -> Any:
    """`word >> bits`, filling with zeros."""
    return builder.lshr(word, bits)


@inlined
def data_of(array: Any) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inlined
def copy(target: int, source: int, count: int) -> None:
    """`memcpy`, without the call for the sizes of scalars and short vectors."""
    if count > 64:
        memcpy(target, source, count)
    elif count >= 32:
        memcpy(target, source, 32)
        memcpy(target + count - 32, source + count - 32, 32)
    elif count >= 16:
        memcpy(target, source, 16)
        memcpy(target + count - 16, source + count - 16, 16)
    elif count >= 8:
        memcpy(target, source, 8)
        memcpy(target + count - 8, source + count - 8, 8)
    elif count >= 4:
        memcpy(target, source, 4)
        memcpy(target + count - 4, source + count - 4, 4)
    elif count > 0:
        memcpy(target, source, 1)
        memcpy(target + count // 2, source + count // 2, 1)
        memcpy(target + count - 1, source + count - 1, 1)


@kernel(reads(np.uint8))
def address_of(array: np.ndarray) -> int:
    """Where a flat uint8 array starts; several times quicker than `array.ctypes.data`."""
    return data_of(array)
