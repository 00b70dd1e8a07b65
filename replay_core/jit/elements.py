"""What an array or a record's field can hold.

Kernels compute in `int` (64 bits), `float` (64 bits) and `bool`. The narrow types are only ways of storing those:
a load widens the value, and a store cuts it.
"""

import ctypes
import typing
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

_Target = TypeVar("_Target")
_BY_ADDRESS = "by address"

Int8 = Annotated[int, "int8"]
UInt8 = Annotated[int, "uint8"]
Int32 = Annotated[int, "int32"]
Float32 = Annotated[float, "float32"]
Ref = Annotated[_Target, _BY_ADDRESS]  # `Array[Ref[Plan]]` is an int64 array, of the `record_address` of each plan


class Element(NamedTuple):
    """The type of an array's elements, or of a record's field."""

    dtype: np.dtype  # of a NumPy array that holds such elements
    record: Any = None  # its `Record` class, unless it is a number
    by_address: bool = False

    def __str__(self) -> str:
        if self.record is None:
            return self.dtype.name
        if self.by_address:
            return f"Ref[{self.record.__name__}]"
        return str(self.record.__name__)

    @property
    def ctype(self) -> Any:
        """The ctypes type of a number or an address."""
        return _CTYPES[self.dtype.char]


_CTYPES = {np.dtype(ctype).char: ctype for ctype in (
    ctypes.c_bool, ctypes.c_int8, ctypes.c_uint8, ctypes.c_int32, ctypes.c_int64, ctypes.c_float, ctypes.c_double
)}  # fmt: skip
_WIDE = {int: np.int64, float: np.float64, bool: np.bool_}


def element_of(annotation: Any) -> Element:
    """The element for one of the types above, a `Record` class, or a NumPy number type."""
    if typing.get_origin(annotation) is Annotated:
        target, detail = typing.get_args(annotation)
        if detail == _BY_ADDRESS:
            return Element(np.dtype(np.int64), target, by_address=True)
        return Element(np.dtype(detail))
    if is_record(annotation):
        return Element(annotation.dtype, annotation)
    dtype = np.dtype(_WIDE.get(annotation, annotation))
    if dtype.char not in _CTYPES:
        raise TypeError(f"kernels cannot store {annotation!r}")
    return Element(dtype)


def is_record(annotation: Any) -> bool:
    return isinstance(annotation, type(ctypes.Structure))
