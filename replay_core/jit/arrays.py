"""The arrays that kernels index: an address and a length, over memory that someone else owns.

Python passes a C-ordered NumPy array where a kernel takes one of these. The classes here are what an interpreted
kernel sees, and they define what `compiler/arrays.py` must do. No index counts from the end, and no part is clipped:
out of range is an error where bounds are checked, and undefined where they are not.
"""

import typing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from replay_core.jit.elements import Element, UInt8, element_of

_Value = TypeVar("_Value")
_Other = TypeVar("_Other")
_Line = TypeVar("_Line", covariant=True)
_Self = TypeVar("_Self", bound="ReadOnly[Any]")


class ReadOnly(Generic[_Value]):
    """An array whose elements cannot be assigned. A record in an array is read by reference."""

    def __init__(self, element: Element, address: int, length: int, owner: Any = None) -> None:
        self.address = address
        self._element = element
        self._length = length
        self.owner = owner  # for a record's field, the NumPy array that it was set from

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> _Value:
        element = self._element
        address = self._address_of(index)
        if element.record is None:
            return element.ctype.from_address(address).value
        if element.by_address:
            address = element.ctype.from_address(address).value
        return element.record.from_address(address)

    def __iter__(self) -> Iterator[_Value]:
        return map(self.__getitem__, range(self._length))

    def part(self: _Self, start: int, count: int) -> _Self:
        """The `count` elements from `start` on."""
        if start < 0 or count < 0 or start + count > self._length:
            raise IndexError(f"{count} elements from {start} are out of range for length {self._length}")
        return type(self)(self._element, self.address + start * self._element.dtype.itemsize, count, self.owner)

    def after(self: _Self, start: int) -> _Self:
        """All elements from `start` on."""
        return self.part(start, self._length - start)

    @overload
    def cast(self, element: type[np.integer]) -> "ReadOnly[int]": ...
    @overload
    def cast(self, element: type[np.floating]) -> "ReadOnly[float]": ...
    @overload
    def cast(self, element: type[_Other]) -> "ReadOnly[_Other]": ...
    def cast(self, element: Any) -> Any:
        """The same bytes, as whole elements of a NumPy number type or a `Record` class. They need no alignment."""
        other = element_of(element)
        length = self._length * self._element.dtype.itemsize // other.dtype.itemsize
        return type(self)(other, self.address, length, self.owner)

    def prefetch(self, index: int) -> None:
        """Start loading an element into the CPU's cache. Any index is harmless."""

    def _address_of(self, index: int) -> int:
        if not 0 <= index < self._length:
            raise IndexError(f"index {index} is out of range for length {self._length}")
        return self.address + index * self._element.dtype.itemsize

    if TYPE_CHECKING:  # as a record's field, it is set from a NumPy array

        def __get__(self: _Self, record: object, owner: object) -> _Self: ...
        def __set__(self, record: object, array: np.ndarray) -> None: ...


class Array(ReadOnly[_Value]):
    """An array whose elements can be assigned."""

    def __setitem__(self, index: int, value: _Value) -> None:
        self._element.ctype.from_address(self._address_of(index)).value = value

    if TYPE_CHECKING:

        @overload  # type: ignore[override,no-overload-impl]
        def cast(self, element: type[np.integer]) -> "Array[int]": ...
        @overload
        def cast(self, element: type[np.floating]) -> "Array[float]": ...
        @overload
        def cast(self, element: type[_Other]) -> "Array[_Other]": ...


class Objects(ReadOnly[int]):
    """A tuple, which a kernel sees as the addresses of its members. `jit/objects.py` reads those."""


Bytes = Array[UInt8]
ReadOnlyBytes = ReadOnly[UInt8]


class Matrix(Generic[_Line]):
    """Arrays of one `width`, end to end: `Matrix[Array[Int32]]`. Index it as `matrix[line][column]`."""

    def __init__(self, cells: ReadOnly[Any], length: int, width: int) -> None:
        self.width = width
        self._cells = cells
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> _Line:
        if not 0 <= index < self._length:
            raise IndexError(f"index {index} is out of range for length {self._length}")
        return self._cells.part(index * self.width, self.width)  # type: ignore[return-value]


class ArrayForm(NamedTuple):
    """What an annotation asks of a NumPy array."""

    element: Element
    is_writable: bool
    ndim: int
    is_tuple: bool = False

    def __str__(self) -> str:
        if self.is_tuple:
            return "a tuple"
        access = "writable " if self.is_writable else ""
        return f"a {access}C-ordered {self.ndim}-D array of {self.element}"

    def check(self, name: str, array: Any) -> None:
        fits = isinstance(array, np.ndarray) and array.dtype == self.element.dtype and array.ndim == self.ndim
        if not fits or not array.flags.c_contiguous or (self.is_writable and not array.flags.writeable):
            raise TypeError(f"{name} must be {self}")

    def wrap(self, address: int, length: int, owner: Any) -> ReadOnly[Any]:
        kind = Array if self.is_writable else ReadOnly
        return kind(self.element, address, length, owner)


def array_form(annotation: Any) -> ArrayForm | None:
    """The form that an annotation asks for, or None if it is not of an array or a matrix."""
    if annotation is Objects:
        return ArrayForm(element_of(int), False, 1, is_tuple=True)
    origin = typing.get_origin(annotation)
    if origin is Matrix:
        line = array_form(typing.get_args(annotation)[0])
        if line is None:
            raise TypeError(f"{annotation} must name the type of its lines, as in Matrix[Array[int]]")
        return line._replace(ndim=2)
    if origin in (Array, ReadOnly):
        return ArrayForm(element_of(typing.get_args(annotation)[0]), origin is Array, 1)
    return None
