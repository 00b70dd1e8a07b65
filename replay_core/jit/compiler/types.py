"""The numba types of our arrays and records, and their form in registers."""

import types as python_types
import typing
from typing import Any

from numba import types
from numba.core.typeconv import Conversion
from numba.extending import models, register_model, typeof_impl

from replay_core.jit.arrays import array_form
from replay_core.jit.elements import Element, is_record
from replay_core.jit.records import RecordClass

_NUMBERS = {int: types.int64, float: types.float64, bool: types.boolean}
_NUMBERS_BY_KIND = {"i": types.int64, "u": types.int64, "f": types.float64, "b": types.boolean}


class RecordType(types.Type):
    """A pointer to a record."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(record.__name__)

    @property
    def key(self) -> Any:
        return self.record

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, RecordType) and issubclass(self.record, other.record) else None


class RecordClassType(types.Dummy):
    """The class itself, as the argument of `cast`."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"type[{record.__name__}]")

    @property
    def key(self) -> Any:
        return self.record


class ArrayType(types.IterableType):
    """A pointer and a length."""

    def __init__(self, element: Element, is_writable: bool) -> None:
        self.element = element
        self.is_writable = is_writable
        super().__init__(f"{'Array' if is_writable else 'ReadOnly'}[{element}]")

    @property
    def key(self) -> Any:
        return self.element, self.is_writable

    @property
    def iterator_type(self) -> "ArrayIteratorType":
        return ArrayIteratorType(self)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        if isinstance(other, ArrayType) and other.element == self.element and not other.is_writable:
            return Conversion.safe
        return None


class ArrayIteratorType(types.SimpleIteratorType):
    """The state of a `for` over an array."""

    def __init__(self, array: ArrayType) -> None:
        self.array = array
        super().__init__(f"Iterator[{array}]", value_type(array.element))

    @property
    def key(self) -> Any:
        return self.array


class MatrixType(types.Type):
    """A pointer, a number of lines and their width."""

    def __init__(self, line: ArrayType) -> None:
        self.line = line
        super().__init__(f"Matrix[{line}]")

    @property
    def key(self) -> Any:
        return self.line


def _register_struct(numba_type: type, **members: Any) -> None:
    @register_model(numba_type)
    class Model(models.StructModel):
        def __init__(self, manager: Any, own_type: Any) -> None:
            super().__init__(manager, own_type, list(members.items()))


register_model(RecordType)(models.OpaqueModel)
register_model(RecordClassType)(models.OpaqueModel)
_register_struct(ArrayType, data=types.voidptr, length=types.int64)
_register_struct(MatrixType, data=types.voidptr, length=types.int64, width=types.int64)
_register_struct(ArrayIteratorType, data=types.voidptr, length=types.int64, index=types.EphemeralPointer(types.int64))


@typeof_impl.register(RecordClass)
def _type_of_record_class(record: Any, context: Any) -> RecordClassType:
    return RecordClassType(record)


def value_type(element: Element) -> Any:
    """What a kernel gets when it reads such an element."""
    if element.record is not None:
        return RecordType(element.record)
    return _NUMBERS_BY_KIND[element.dtype.kind]


def type_of(annotation: Any) -> Any:
    """The numba type of a parameter or a result."""
    if annotation is python_types.NoneType:
        return types.none
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([type_of(each) for each in typing.get_args(annotation)])
    if is_record(annotation):
        return RecordType(annotation)
    if form := array_form(annotation):
        array = ArrayType(form.element, form.is_writable)
        return MatrixType(array) if form.ndim == 2 else array
    if annotation not in _NUMBERS:
        raise TypeError(f"kernels cannot take or return {annotation!r}")
    return _NUMBERS[annotation]
