"""Making a kernel ready to run: from the cache, by compiling it, or as plain Python."""

import contextlib
import functools
import importlib
import operator
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from replay_core.errors import log
from replay_core.gate import gated, handle_signals
from replay_core.jit import assistant, settings
from replay_core.jit.arrays import Matrix, ReadOnly, array_form
from replay_core.jit.cache import Cache
from replay_core.jit.elements import is_record
from replay_core.jit.fingerprint import fingerprint
from replay_core.jit.functions import Function, kernels
from replay_core.jit.linking import keeping_gil, link, with_twin

_Result = TypeVar("_Result")
_NOTICE = "replay-core: compiling kernels for this machine; later runs load them from a cache"

cache = Cache()
_listed: list[Function] | None = None  # set by `list_kernels`


def kernel(python: Callable[..., _Result]) -> Callable[..., _Result]:
    """Compile a function that Python and other kernels call, with positional arguments. It runs without the GIL.

    That happens at import, so no later call stalls on the compiler while it holds a lock or has a deadline.
    """
    function = Function(python)
    if settings.INTERPRETED:
        return _interpreted(function)
    if _listed is not None:
        _listed.append(function)
        function.kernel = lambda *arguments: _load(function)(*arguments)  # a module may call it while it is imported
    else:
        handle_signals()  # an import of many kernels may be part of a gated call
        function.kernel = _load(function)
    kernels[id(function.kernel)] = function
    return function.kernel


def import_all_kernels() -> None:
    """Import each module of the package that defines a kernel, wherever it lies."""
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        if re.search(r"^@(\w+\.)*kernel\b", path.read_text(encoding="utf-8"), re.MULTILINE):
            parts = path.relative_to(package.parent).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))


def list_kernels() -> list[Function]:
    """The package's kernels in the order of their import, none compiled. For a process that has imported none."""
    global _listed
    _listed = []
    import_all_kernels()
    return _listed


def cached_code(function: Function) -> tuple[str, bytes]:
    """The name of a kernel's entry point, and its object file, which is compiled now if the cache lacks it."""
    symbol = f"{function.python.__name__}_{fingerprint(function)}"
    code = cache.read(symbol)
    if code is None:
        _announce_once()
        if _listed is None and cache.is_writable and function.name.startswith("replay_core."):
            assistant.start_once()
        from replay_core.jit.compiler import compile_kernel

        code = compile_kernel(function, symbol)
        cache.write(symbol, code)
    return symbol, code


@gated
def _load(function: Function) -> Callable[..., Any]:
    """Compile or load a kernel. It holds signals for a second or two, as an interrupt can break numba and llvmlite."""
    compiled = link(function, *cached_code(function))
    if settings.CHECK_BOUNDS:
        return with_twin(_logging_overruns(compiled), _logging_overruns(keeping_gil(compiled)))
    return compiled


def _logging_overruns(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, made to log an overrun. A decoder may take its `IndexError` for bad input, and so hide it."""

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except IndexError as error:
            log.critical("a kernel overran: %s", error)
            raise

    return call


@functools.cache
def _announce_once() -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # standard error may be full, or closed
            print(_NOTICE, file=sys.stderr, flush=True)


def _interpreted(function: Function) -> Callable[..., Any]:
    """The kernel as plain Python, on the same memory."""
    names = [f"{function.name}: {name}" for name in function.parameters]

    @functools.wraps(function.python)
    def call(*arguments: Any) -> Any:
        if len(arguments) != len(names):
            raise TypeError(f"{function.name} takes {len(names)} arguments")
        return function.python(*map(_as_kernels_see_it, names, function.parameters.values(), arguments))

    return call


def _as_kernels_see_it(name: str, annotation: Any, value: Any) -> Any:
    """Check and unpack an argument, as `compiler/entry.py` does for a compiled kernel."""
    if isinstance(value, (ReadOnly, Matrix)):  # from another kernel
        return value
    if form := array_form(annotation):
        if form.is_tuple:
            if type(value) is not tuple:
                raise TypeError(f"{name} must be {form}")
            return form.wrap(id(value) + tuple.__basicsize__, len(value), value)
        form.check(name, value)
        cells = form.wrap(value.ctypes.data, value.size, value)
        if form.ndim == 2:
            return Matrix(cells, *value.shape)
        return cells
    if is_record(annotation):
        if type(value) is not annotation:
            raise TypeError(f"{name} must be a {annotation.__name__}")
        return value
    if annotation is int:
        return operator.index(value)
    return annotation(value)
