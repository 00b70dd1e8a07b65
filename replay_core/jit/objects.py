"""Reading Python objects in a kernel, by their addresses: arrays, NumPy's scalars and `bytes`.

An address comes from an `Objects` argument or from an array of objects, which keeps the object alive during the call.
"""

import numpy as np

from replay_core.jit.arrays import ReadOnlyBytes
from replay_core.jit.functions import helper, inlined
from replay_core.jit.memory import bytes_at

# Offsets in objects. NumPy's are those of its C API, which every extension module has compiled in.
HEADER = object.__basicsize__
TYPE = HEADER - 8
SIZE = HEADER  # of a tuple or of `bytes`
ARRAY_DATA = HEADER
ARRAY_NDIM = HEADER + 8
ARRAY_SHAPE = HEADER + 16
ARRAY_DTYPE = HEADER + 40
ARRAY_FLAGS = HEADER + 48
C_CONTIGUOUS = 0x1
_SCALAR_VALUE = HEADER
_DTYPE_SCALAR_TYPE = HEADER
_DTYPE_BYTE_ORDER = HEADER + 10
_BYTES_DATA = bytes.__basicsize__ - 1


@inlined
def _word_at(address: int) -> int:
    return bytes_at(address, 8).cast(np.int64)[0]


@inlined
def _int_at(address: int) -> int:
    return bytes_at(address, 4).cast(np.int32)[0]


@inlined
def _are_same_dtype(first: int, second: int) -> bool:
    """Whether two dtypes are equal. An array that was unpickled has a dtype object of its own."""
    return first == second or (
        _word_at(first + _DTYPE_SCALAR_TYPE) == _word_at(second + _DTYPE_SCALAR_TYPE)
        and bytes_at(first + _DTYPE_BYTE_ORDER, 1)[0] == bytes_at(second + _DTYPE_BYTE_ORDER, 1)[0]
    )


@inlined
def _length_of(array: int, axis: int) -> int:
    return _word_at(_word_at(array + ARRAY_SHAPE) + 8 * axis)


@inlined
def _is_like(given: int, model: int, first_axis: int) -> bool:
    """Whether an object is a C-ordered array with the dtype of the array `model`, and its shape from that axis on."""
    ndim = _int_at(model + ARRAY_NDIM)
    if _word_at(given + TYPE) != _word_at(model + TYPE) or _int_at(given + ARRAY_NDIM) != ndim:
        return False
    if not _int_at(given + ARRAY_FLAGS) & C_CONTIGUOUS:
        return False
    faults = int(not _are_same_dtype(_word_at(given + ARRAY_DTYPE), _word_at(model + ARRAY_DTYPE)))
    for axis in range(first_axis, ndim):
        faults += int(_length_of(given, axis) != _length_of(model, axis))
    return faults == 0


@helper
def data_if_like(given: int, model: int) -> int:
    """The address of an object's data, if it is a C-ordered array with the dtype and shape of the array `model`.

    A NumPy scalar passes for an array without axes. For any other object it is 0.
    """
    scalar_type = _word_at(_word_at(model + ARRAY_DTYPE) + _DTYPE_SCALAR_TYPE)
    if _int_at(model + ARRAY_NDIM) == 0 and _word_at(given + TYPE) == scalar_type:
        return given + _SCALAR_VALUE
    return _word_at(given + ARRAY_DATA) if _is_like(given, model, 0) else 0


@inlined
def rows_if_like(given: int, model: int) -> tuple[int, int]:
    """`data_if_like` for arrays with a first axis of any length. Returns that length too, or two zeros."""
    if not _is_like(given, model, 1):
        return 0, 0
    return _word_at(given + ARRAY_DATA), _length_of(given, 0)


@inlined
def type_of(given: int) -> int:
    return _word_at(given + TYPE)


@inlined
def number_in(float_object: int) -> float:
    return bytes_at(float_object + _SCALAR_VALUE, 8).cast(np.float64)[0]


@inlined
def content_of(given: int, bytes_type: int) -> ReadOnlyBytes:
    """The content of a `bytes` object. Any other object counts as empty."""
    return bytes_at(given + _BYTES_DATA, _word_at(given + SIZE) if type_of(given) == bytes_type else 0)
