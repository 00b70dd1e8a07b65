"""How kernels are compiled."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

Kernel = Any  # a compiled function; numba's dispatcher has no useful type

INT, FLOAT, BOOL = types.int64, types.float64, types.boolean
# Kernels allocate no arrays, so numba's reference counting would be pure overhead.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def reads(dtype: Any, ndim: int = 1) -> Any:
    """The type of a C-ordered array argument that may be read-only."""
    return types.Array(numba.from_dtype(dtype), ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(numba.from_dtype(dtype), ndim, "C")


def helper(function: Callable[..., Any]) -> Kernel:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Kernel:
    """A helper that is too small, or too hot, to pay for a call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def kernel(*argument_types: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Compile a function that Python calls, at import, so that no later call stalls on the compiler."""

    def decorate(function: Callable[..., Any]) -> Kernel:
        # numba's cache watches only the kernel's own file. The name makes it watch the helpers' files too.
        function.__qualname__ += "_" + _source_digest(function.__module__.rpartition(".")[2])
        try:
            dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
        except RuntimeError:  # no writable folder for the cache
            dispatcher = numba.njit(**_OPTIONS)(function)
        dispatcher.compile(argument_types)
        dispatcher.disable_compile()
        return dispatcher

    return decorate


@functools.cache
def _source_digest(module: str) -> str:
    source = Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
    imported = re.findall(r"^from replay_core\.kernels\.(\w+) import", source, re.MULTILINE)
    return hashlib.sha256("".join([source, *map(_source_digest, imported)]).encode()).hexdigest()[:10]
