"""Waiting on a socket without going to sleep. Linux only."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from replay_core.kernels.jit import INT, kernel, writes
from replay_core.kernels.memory import call_c, data_of, primitive

_I32 = ir.IntType(32)
_POLLIN, _CLOCK_MONOTONIC = 1, 1


@primitive(types.int32, INT)
def _poll_one(context: Any, builder: Any, request: Any) -> Any:
    return call_c(builder, "poll", _I32, request, ir.IntType(64)(1), _I32(0))


@primitive(types.void, INT)
def _yield_and_read_clock(context: Any, builder: Any, timespec: Any) -> None:
    call_c(builder, "sched_yield", _I32)
    call_c(builder, "clock_gettime", _I32, _I32(_CLOCK_MONOTONIC), timespec)


@kernel(INT, INT, writes(np.int64))
def poll_until(descriptor: int, deadline_ns: int, scratch: np.ndarray) -> None:
    """Return when there is something to read, or at the deadline. Any other thread that can run goes first."""
    scratch[0] = descriptor | _POLLIN << 32
    while _poll_one(data_of(scratch)) == 0:
        _yield_and_read_clock(data_of(scratch) + 8)
        if scratch[1] * 10**9 + scratch[2] >= deadline_ns:
            return
