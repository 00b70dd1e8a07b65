"""Copying, comparing and allocating bytes."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from replay_core.jit.arrays import Array, Bytes, ReadOnlyBytes
from replay_core.jit.elements import element_of
from replay_core.jit.functions import inlined, intrinsic
from replay_core.jit.instructions import BIT, BYTE, INT32, INT64, POINTER, VOID, call_c

_BYTE_ELEMENT = element_of(np.uint8)


@functools.cache
def _c_library() -> Any:
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    library.malloc.argtypes = [ctypes.c_size_t]
    library.malloc.restype = ctypes.c_void_p
    library.free.argtypes = [ctypes.c_void_p]
    return library


def _emit_bytes_at(builder: Any, address: Any, length: Any) -> Any:
    return builder.inttoptr(address, POINTER), length


@intrinsic(_emit_bytes_at)
def bytes_at(address: int, length: int) -> Bytes:
    """The array at an address. No check can tell whether those bytes exist."""
    return Array(_BYTE_ELEMENT, address, length)


@intrinsic(lambda builder, count: builder.ptrtoint(call_c(builder, "malloc", POINTER, count), INT64))
def malloc(count: int) -> int:
    """Allocate bytes. Returns their address, or 0 if memory ran out."""
    return _c_library().malloc(count) or 0


@intrinsic(lambda builder, address: call_c(builder, "free", VOID, builder.inttoptr(address, POINTER)))
def free(address: int) -> None:
    _c_library().free(address)


def _emit_memcpy(builder: Any, target: Any, source: Any, count: Any) -> None:
    function = builder.module.declare_intrinsic("llvm.memcpy", [POINTER, POINTER, INT64])
    builder.call(function, [builder.inttoptr(target, POINTER), builder.inttoptr(source, POINTER), count, BIT(0)])


@intrinsic(_emit_memcpy)
def _memcpy(target: int, source: int, count: int) -> None:
    ctypes.memmove(target, source, count)


def _emit_memset(builder: Any, target: Any, count: Any) -> None:
    function = builder.module.declare_intrinsic("llvm.memset", [POINTER, INT64])
    builder.call(function, [builder.inttoptr(target, POINTER), BYTE(0), count, BIT(0)])


@intrinsic(_emit_memset)
def _memset(target: int, count: int) -> None:
    ctypes.memset(target, 0, count)


def _emit_memcmp(builder: Any, first: Any, second: Any, count: Any) -> Any:
    pointers = (builder.inttoptr(first, POINTER), builder.inttoptr(second, POINTER))
    return builder.icmp_signed("==", call_c(builder, "memcmp", INT32, *pointers, count), INT32(0))


@intrinsic(_emit_memcmp)
def _are_same(first: int, second: int, count: int) -> bool:
    return ctypes.string_at(first, count) == ctypes.string_at(second, count)


@intrinsic(lambda builder: builder.fence("release"))
def fence() -> None:
    """Let no other thread see a later store without the earlier ones."""


@inlined
def copy_long(target: Bytes, source: ReadOnlyBytes) -> None:
    """Copy `source` to the start of `target`. The two must not overlap."""
    _memcpy(target.part(0, len(source)).address, source.address, len(source))


@inlined
def copy(target: Bytes, source: ReadOnlyBytes) -> None:
    """`copy_long`, without a call for the sizes of scalars and short vectors: two moves that may overlap cover them."""
    count = len(source)
    to = target.part(0, count).address
    origin = source.address
    if count > 128:
        _memcpy(to, origin, count)
    elif count >= 64:
        _memcpy(to, origin, 64)
        _memcpy(to + count - 64, origin + count - 64, 64)
    elif count >= 32:
        _memcpy(to, origin, 32)
        _memcpy(to + count - 32, origin + count - 32, 32)
    elif count >= 16:
        _memcpy(to, origin, 16)
        _memcpy(to + count - 16, origin + count - 16, 16)
    elif count >= 8:
        _memcpy(to, origin, 8)
        _memcpy(to + count - 8, origin + count - 8, 8)
    elif count >= 4:
        _memcpy(to, origin, 4)
        _memcpy(to + count - 4, origin + count - 4, 4)
    elif count > 0:
        _memcpy(to, origin, 1)
        _memcpy(to + (count >> 1), origin + (count >> 1), 1)
        _memcpy(to + count - 1, origin + count - 1, 1)


@inlined
def fill_zeros(target: Bytes) -> None:
    _memset(target.address, len(target))


@inlined
def are_equal(first: ReadOnlyBytes, second: ReadOnlyBytes) -> bool:
    return len(first) == len(second) and _are_same(first.address, second.address, len(first))
