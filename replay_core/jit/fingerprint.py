"""A digest of everything that decides a kernel's machine code.

It follows the names that the kernel's bytecode loads, to their values. So it sees each helper, constant and record
wherever that is defined and however it was imported, and an edit elsewhere, or to a comment, costs no compile.
"""

import builtins
import dis
import enum
import functools
import hashlib
import platform
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding

from replay_core.jit import settings
from replay_core.jit.arrays import ArrayForm, array_form
from replay_core.jit.elements import Element, element_of, is_record
from replay_core.jit.functions import Function, kernels

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def fingerprint(function: Function) -> str:
    return _digest([_toolchain(), _describe_function(function)])


@functools.cache
def values_used(python: Any) -> list[Any]:
    """What a function's global and enclosed names stand for. For `module.name` it is the attribute, not the module."""
    enclosed = dict(zip(python.__code__.co_freevars, python.__closure__ or ()))
    values: list[Any] = []
    follows_value = False
    for instruction in _instructions(python.__code__):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            values.append(python.__globals__.get(name, getattr(builtins, name, None)))
            follows_value = True
        elif instruction.opname == "LOAD_DEREF" and name in enclosed:
            values.append(enclosed[name].cell_contents)
            follows_value = True
        elif instruction.opname in _ATTRIBUTE_LOADS and follows_value:
            values[-1] = getattr(values[-1], name, None)
        elif instruction.opname != "EXTENDED_ARG":
            follows_value = False
    return [kernels.get(id(value), value) for value in values]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, and of the functions defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def _toolchain() -> str:
    """A digest of the machine, the libraries, the settings, and this package, whose code any kernel may use."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    python = [sys.implementation.cache_tag, object.__basicsize__, sys.platform, platform.machine()]
    return _digest([sources, python, llvmlite.__version__, _processor(), settings.CODE_SETTINGS, settings.CHECK_BOUNDS])


def _processor() -> list[str]:
    """The CPU's name and features, as numba will take them from the settings or the host."""
    name = settings.CODE_SETTINGS.get("NUMBA_CPU_NAME")
    found = [name or binding.get_host_cpu_name()]
    if "NUMBA_CPU_FEATURES" not in settings.CODE_SETTINGS and str(name).lower() != "generic":
        try:
            found.append(binding.get_host_cpu_features().flatten())
        except RuntimeError:  # LLVM cannot tell on every platform, and then numba uses none
            found.append("")
    return found


@functools.cache
def _describe_function(function: Function) -> str:
    signature = [_describe_type(each) for each in (*function.parameters.values(), function.result)]
    if function.emit:  # intrinsics lie in this package, whose sources are part of the toolchain
        return _digest([function.name, signature])
    return _digest([function.name, function.inline, list(function.parameters), signature, _describe(function.python)])


def _describe(value: Any) -> Any:
    if isinstance(value, Function):
        return _describe_function(value)
    if is_record(value):
        return _describe_record(value)
    if isinstance(value, types.FunctionType):
        return _describe(value.__code__), [_describe(each) for each in values_used(value)]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _describe(value.co_consts)
    if isinstance(value, tuple):
        return [_describe(each) for each in value]
    if isinstance(value, enum.Enum):
        return _describe(value.value)
    if isinstance(value, (np.ndarray, np.generic)):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, (int, float, str, bytes, types.NoneType)):
        return value
    if isinstance(value, types.ModuleType):
        raise TypeError(f"a kernel must write {value.__name__}.NAME in full, or the cache cannot follow that name")
    if hasattr(value, "py_func"):  # compiled by numba's own decorator
        return _describe(value.py_func)
    return type(value).__name__, getattr(value, "__name__", "")  # such as `range` or `np.float32`


def _describe_type(annotation: Any) -> Any:
    if typing.get_origin(annotation) is tuple:
        return [_describe_type(each) for each in typing.get_args(annotation)]
    if is_record(annotation):
        return _describe_record(annotation)
    if annotation is types.NoneType:
        return None
    return _describe_content(array_form(annotation) or element_of(annotation))


def _describe_content(content: Element | ArrayForm) -> Any:
    element = content.element if isinstance(content, ArrayForm) else content
    return str(content), element.dtype.itemsize, element.record and _describe_record(element.record)


@functools.cache
def _describe_record(record: Any) -> str:
    fields = [(name, field.offset, _describe_content(field.content)) for name, field in record.record_fields.items()]
    return _digest([record.__name__, fields, hasattr(record, "dtype") and record.dtype.itemsize])
