"""System calls for kernels. Their numbers and structures are Linux's."""

import ctypes
import os
import select
import time
from typing import Any

from llvmlite import ir

from replay_core.jit.functions import intrinsic
from replay_core.jit.instructions import INT32, INT64, POINTER, call_c, load_at

_POLLIN = 1
_CLOCK_MONOTONIC = 1
_SHORT = ir.IntType(16)
_POLLFD = ir.LiteralStructType([INT32, _SHORT, _SHORT])  # descriptor, events wanted, events found
_TIMESPEC = ir.LiteralStructType([INT64, INT64])  # seconds, nanoseconds


def _on_stack(builder: Any, value: Any) -> Any:
    with builder.goto_entry_block():  # or each turn of a loop would take more stack
        place = builder.alloca(value.type)
    builder.store(value, place)
    return builder.bitcast(place, POINTER)


def _emit_poll(builder: Any, descriptor: Any) -> Any:
    request = builder.insert_value(_POLLFD([0, _POLLIN, 0]), builder.trunc(descriptor, INT32), 0)
    ready = call_c(builder, "poll", INT32, _on_stack(builder, request), INT64(1), INT32(0))
    return builder.icmp_signed("!=", ready, INT32(0))


@intrinsic(_emit_poll)
def is_readable(descriptor: int) -> bool:
    """Whether a read would return at once, with data or with an error."""
    request = select.poll()
    request.register(descriptor, _POLLIN)
    return bool(request.poll(0))


def _emit_clock(builder: Any) -> Any:
    now = _on_stack(builder, _TIMESPEC([0, 0]))
    call_c(builder, "clock_gettime", INT32, INT32(_CLOCK_MONOTONIC), now)
    seconds = load_at(builder, now, 0, INT64)
    return builder.add(builder.mul(seconds, INT64(10**9)), load_at(builder, now, 8, INT64))


@intrinsic(_emit_clock)
def monotonic_ns() -> int:
    return time.monotonic_ns()


@intrinsic(lambda builder: call_c(builder, "sched_yield", INT32))
def yield_thread() -> None:
    """Let any other thread that can run go first."""
    os.sched_yield()


def _emit_madvise(builder: Any, address: Any, length: Any, advice: Any) -> Any:
    return call_c(builder, "madvise", INT32, builder.inttoptr(address, POINTER), length, builder.trunc(advice, INT32))


@intrinsic(_emit_madvise)
def advise(address: int, length: int, advice: int) -> None:
    """`madvise`, whose failure is ignored."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)
