"""Compiling one kernel, with all that it calls, into an object file that stands alone.

numba's decorators would optimise each helper and generate its machine code, once for every mix of argument types, and
then again inside each caller. Here a helper has one signature and stops at LLVM's instructions.
"""

import contextlib
import functools
import gc
import inspect
from collections.abc import Iterator
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils, codegen, compiler, config, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import AbstractTemplate
from numba.extending import lower_builtin, typeof_impl

from replay_core.jit.compiler import arrays, records  # noqa: F401  # they register themselves with numba
from replay_core.jit.compiler.entry import add_entry
from replay_core.jit.compiler.types import type_of
from replay_core.jit.fingerprint import values_used
from replay_core.jit.functions import Function

_TARGET = registry.cpu_target
_NUMBA_RUNTIME = ("numba", "NRT_", "_ZN", "__svml")  # how the names start that only a process with numba has


class _Instructions(codegen.JITCodeLibrary):
    """A function's LLVM module, and the libraries of numba's own that it calls. It generates no machine code."""

    def __init__(self, name: str) -> None:
        super().__init__(_TARGET.target_context.codegen(), name)
        self.name_in_errors = name

    def create_ir_module(self, name: str) -> Any:
        return super().create_ir_module(self.name_in_errors)

    def modules(self) -> list[Any]:
        return [self._final_module, *(library._get_module_for_linking() for library in self._linking_libraries)]


def compile_kernel(function: Function, symbol: str) -> bytes:
    was_collecting = gc.isenabled()
    gc.disable()  # numba makes so many objects that collecting would take a good part of the time
    try:
        with global_compiler_lock, _numba_enabled():
            return _compile(function, symbol)
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def _numba_enabled() -> Iterator[None]:
    """Enable numba meanwhile. A program may turn it off for its own functions, yet would load kernels from a cache."""
    was_disabled = config.DISABLE_JIT
    config.DISABLE_JIT = 0
    try:
        yield
    finally:
        config.DISABLE_JIT = was_disabled


def _compile(function: Function, symbol: str) -> bytes:
    context = _TARGET.target_context
    generator = context.codegen()
    parts = [_lower(each) for each in _with_callees(function, {})]
    entry = generator.create_library(symbol).create_ir_module(symbol)
    add_entry(context, entry, symbol, function, parts[-1].fndesc)
    whole = binding.parse_assembly(str(entry))
    for module in {id(module): module for part in parts for module in part.library.modules()}.values():
        whole.link_in(module, preserve=True)
    _hide_all_but(symbol, whole)
    _optimize(generator, whole)
    for each in whole.functions:
        if each.is_declaration and each.name.startswith(_NUMBA_RUNTIME):
            raise TypeError(f"{function.name} needs {each.name}, but kernels run without numba's runtime")
    return bytes(generator._tm.emit_object(whole))


def _optimize(generator: Any, module: Any) -> None:
    """Optimise once. numba would do so twice, for the sake of reference counts, which kernels don't have."""
    passes = generator._module_pass_manager()
    if isinstance(passes, tuple):  # with LLVM's newer pass manager
        manager, pass_builder = passes
        manager.run(module, pass_builder)
    else:
        passes.run(module)


def _with_callees(function: Function, found: dict[Function, None]) -> dict[Function, None]:
    """The function and all that it reaches, each after those that it calls."""
    if function not in found and not function.emit:
        for value in values_used(function.python):
            if isinstance(value, Function):
                _with_callees(value, found)
        found[function] = None
    return found


def _hide_all_but(symbol: str, module: Any) -> None:
    """Make all other names private, so that LLVM may drop what it has inlined, and object files cannot clash."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"


@functools.cache
def _lower(function: Function) -> compiler.CompileResult:
    """Have numba turn the function into LLVM's instructions."""
    for callee in values_used(function.python):
        if isinstance(callee, Function) and callee.kernel:
            _function_type(callee)  # numba sees only what Python calls, which tells it no type
    flags = compiler.Flags()
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = True
    flags.no_rewrites = True  # they serve NumPy's arrays and `raise`, and take time
    flags.nrt = False  # kernels allocate no objects, so there are no references to count
    flags.error_model = "numpy"
    flags.forceinline = function.inline
    signature = _signature(function)
    instructions = _Instructions(function.name)
    contexts = (_TARGET.typing_context, _TARGET.target_context)
    result = compiler.compile_extra(
        *contexts, function.python, signature.args, signature.return_type, flags, {}, library=instructions
    )
    records.check_assignments(function.name, result.fndesc)
    return result


@functools.cache
def _signature(function: Function) -> Any:
    signature = type_of(function.result)(*map(type_of, function.parameters.values()))
    return signature.replace(pysig=inspect.signature(function.python))


def _accepts(context: Any, given: Any, wanted: Any) -> bool:
    """Whether an argument of the `given` type may be passed. numba would cut a float to an integer in silence."""
    if isinstance(given, types.Float) and not isinstance(wanted, types.Float):
        return False
    return context.can_convert(given, wanted) is not None


@typeof_impl.register(Function)
def _type_of_function(function: Function, context: Any) -> Any:
    return _function_type(function)


@functools.cache
def _function_type(function: Function) -> Any:
    """Teach numba to call the function."""
    signature = _signature(function)

    class CallTemplate(AbstractTemplate):
        key = function

        def generic(self, given: Any, keywords: Any) -> Any:
            in_order = signature.pysig.bind(*given, **keywords).args
            if all(_accepts(self.context, *pair) for pair in zip(in_order, signature.args)):
                return signature
            return None

    def call(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if function.emit is None:
            return context.call_internal(builder, _lower(function).fndesc, signature, values)
        result = function.emit(builder, *values)
        if signature.return_type == types.none:
            return context.get_dummy_value()
        return cgutils.make_anonymous_struct(builder, result) if isinstance(result, tuple) else result

    lower_builtin(function, *signature.args)(call)
    _TARGET.target_context.refresh()
    if function.kernel:
        _TARGET.typing_context.insert_global(function.kernel, types.Function(CallTemplate))
    return types.Function(CallTemplate)
