"""Turning an object file into a function that Python can call. This needs LLVM's linker, but not numba."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import binding

from replay_core.jit.arrays import array_form
from replay_core.jit.functions import Function
from replay_core.jit.instructions import ERROR_SYMBOLS

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_METH_FASTCALL = 0x80

_twins: dict[Any, Any] = {}


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _keep_for_ever(value: Any) -> Any:
    """Never free the value. A daemon thread may still be in a kernel while the interpreter clears its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for error, symbol in ERROR_SYMBOLS.items():
        binding.add_symbol(symbol, id(error))
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return _keep_for_ever(binding.create_mcjit_compiler(binding.parse_assembly(""), machine))


def _expected_objects(function: Function) -> tuple[Any, ...]:
    """What `compiler/entry.py` compares the arguments with: `ndarray`, then each one's dtype or class."""
    expected: list[Any] = [np.ndarray]
    for annotation in function.parameters.values():
        form = array_form(annotation)
        if form is None:
            expected.append(annotation)
        else:
            expected.append(tuple if form.is_tuple else form.element.dtype)
    return tuple(expected)


@functools.cache  # an import that was interrupted runs again, but a symbol can be defined only once
def _load_object_file(symbol: str, code: bytes) -> int:
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(_keep_for_ever(code)))
    engine.finalize_object()
    return engine.get_function_address(symbol)


def link(function: Function, symbol: str, code: bytes) -> Callable[..., Any]:
    """Load an object file, and return its entry point as a built-in function."""
    address = _load_object_file(symbol, code)
    if not address:
        raise RuntimeError(f"the machine code of {function.name} has no entry point")
    definition = _keep_for_ever(_MethodDefinition(function.python.__name__.encode(), address, _METH_FASTCALL))
    expected = _expected_objects(function)
    compiled = _new_function(ctypes.addressof(definition), (*expected, None), None)
    _twins[compiled] = _new_function(ctypes.addressof(definition), (*expected, np.ndarray), None)
    return compiled


def with_twin(kernel: _Kernel, twin: _Kernel) -> _Kernel:
    """Make `keeping_gil` give `twin` for this kernel, and return the kernel."""
    _twins[kernel] = twin
    return kernel


def keeping_gil(kernel: _Kernel) -> _Kernel:
    """The kernel's twin that keeps the GIL, for a call that takes microseconds.

    Beside a busy thread, getting the GIL back takes far longer than such a call.
    """
    return _twins.get(kernel, kernel)
