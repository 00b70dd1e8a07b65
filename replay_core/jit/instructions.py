"""Small aids for code that emits LLVM instructions."""

from typing import Any

from llvmlite import ir

VOID = ir.VoidType()
BIT = ir.IntType(1)
BYTE = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
DOUBLE = ir.DoubleType()
POINTER = BYTE.as_pointer()
# `linking.py` defines these. Python's own names won't do: numba gives `PyExc_TypeError` and the rest another meaning.
ERROR_SYMBOLS: dict[type, str] = {
    error: f"replay_core_{error.__name__}" for error in (IndexError, RuntimeError, TypeError)
}


def call_c(builder: Any, name: str, result: Any, *values: Any, variable: tuple[Any, ...] = ()) -> Any:
    """Call a function of the C library or of Python. `variable` are the arguments for its `...`."""
    function = builder.module.globals.get(name)
    if function is None:
        function_type = ir.FunctionType(result, [value.type for value in values], var_arg=bool(variable))
        function = ir.Function(builder.module, function_type, name)
    return builder.call(function, [*values, *variable])


def load_at(builder: Any, pointer: Any, offset: int, stored_type: Any) -> Any:
    """The value `offset` bytes after `pointer`, however it is aligned."""
    place = builder.gep(pointer, [INT64(offset)])
    return builder.load(builder.bitcast(place, stored_type.as_pointer()), align=1)


def c_string(builder: Any, text: str) -> Any:
    data = bytearray(text.encode() + b"\0")
    array_type = ir.ArrayType(BYTE, len(data))
    variable = ir.GlobalVariable(builder.module, array_type, builder.module.get_unique_name("text"))
    variable.initializer = array_type(data)
    variable.global_constant = True
    variable.linkage = "private"
    return builder.bitcast(variable, POINTER)


def set_python_error(builder: Any, error: type[Exception], message: str, *numbers: Any) -> None:
    """Set Python's current exception. `message` has a %lld for each number. The thread must hold the GIL."""
    name = ERROR_SYMBOLS[error]
    error_class = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, BYTE, name)
    arguments = (error_class, c_string(builder, message))
    call_c(builder, "PyErr_Format", POINTER, *arguments, variable=numbers or (INT64(0),))
