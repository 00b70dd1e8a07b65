"""Records: named fields in memory that Python and kernels share."""

import ctypes
import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from replay_core.jit.arrays import ArrayForm, array_form
from replay_core.jit.elements import Element, element_of, is_record


class _Link(ctypes.Structure):
    """A field that points at an array or a record. It keeps its target alive, and one store switches all of it."""

    _fields_ = (("address", ctypes.c_int64), ("length", ctypes.c_int64), ("owner", ctypes.py_object))


class RecordField(NamedTuple):
    """Where a field lies in its record, and what it holds."""

    offset: int
    content: Element | ArrayForm


def _array_property(name: str, form: ArrayForm) -> property:
    def get(record: Any) -> Any:
        link = getattr(record, f"_{name}")
        return form.wrap(link.address, link.length, link.owner if link.address else None)

    def set_(record: Any, array: np.ndarray) -> None:
        form.check(f"{type(record).__name__}.{name}", array)
        setattr(record, f"_{name}", _Link(array.ctypes.data, len(array), array))

    return property(get, set_)


def _record_property(name: str, target_class: Any) -> property:
    def get(record: Any) -> Any:
        return getattr(record, f"_{name}").owner

    def set_(record: Any, target: Any) -> None:
        if type(target) is not target_class:
            raise TypeError(f"{type(record).__name__}.{name} must be a {target_class.__name__}")
        setattr(record, f"_{name}", _Link(ctypes.addressof(target), 1, ctypes.py_object(target)))

    return property(get, set_)


class RecordClass(type(ctypes.Structure)):  # type: ignore[misc]
    """Turns a class's annotations into its fields."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], packed: bool = False) -> Any:
        namespace["__slots__"] = ()  # without a __dict__, assigning a misspelt field is an error
        if packed:
            namespace.update(_pack_=1, _layout_="ms")
        return super().__new__(cls, name, bases, namespace)

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], packed: bool = False) -> None:
        super().__init__(name, bases, namespace)
        annotations = typing.get_type_hints(cls, include_extras=True)
        if not annotations:
            return
        inherited = getattr(cls, "record_fields", {})
        contents: dict[str, Element | ArrayForm] = {}
        members = []
        for field, annotation in annotations.items():
            if field in inherited:
                continue
            if form := array_form(annotation):
                contents[field] = form
                members.append((f"_{field}", _Link))
                setattr(cls, field, _array_property(field, form))
            elif is_record(annotation):
                contents[field] = Element(np.dtype(np.int64), annotation, by_address=True)
                members.append((f"_{field}", _Link))
                setattr(cls, field, _record_property(field, annotation))
            else:
                contents[field] = element = element_of(annotation)
                members.append((field, element.ctype))
        has_links = any(ctype is _Link for _, ctype in members)
        # ctypes keeps a target alive under the number of its field, and numbers a subclass's fields from 0 again.
        # Empty fields take up the numbers that the bases use.
        spacers = [(f"_before_{name}_{field}", ctypes.c_char * 0) for field in inherited] if has_links else []
        cls._fields_ = spacers + members
        offsets = [getattr(cls, member).offset for member, _ in members]
        cls.record_fields = {**inherited, **dict(zip(contents, map(RecordField, offsets, contents.values())))}
        if not has_links:
            cls.dtype = _dtype_of(cls)


def _dtype_of(record_class: Any) -> np.dtype:
    fields = record_class.record_fields
    return np.dtype(
        {
            "names": list(fields),
            "formats": [field.content.dtype for field in fields.values()],
            "offsets": [field.offset for field in fields.values()],
            "itemsize": ctypes.sizeof(record_class),
        }
    )


if TYPE_CHECKING:  # to a type checker, a ctypes structure has every attribute, also a misspelt one

    class Record:
        dtype: ClassVar[np.dtype]

        def __init__(self, *in_order: Any, **fields: Any) -> None: ...
        def __init_subclass__(cls, packed: bool = False) -> None: ...
        @classmethod
        def array(cls, records: Iterable["Record"]) -> np.ndarray: ...
        @classmethod
        def offset_of(cls, field: str) -> int: ...

else:

    class Record(ctypes.Structure, metaclass=RecordClass):
        """Subclass it, and annotate the fields. They start at zero, and `packed=True` leaves no padding between them.

        A field holds a number, an array or another record. Only Python sets the last two, and the record then keeps
        them alive. A record of numbers alone has a `dtype`, with which NumPy makes arrays of it. A record may be
        subclassed in turn. Its fields then come first, and the subclass passes where it is expected.
        """

        @classmethod
        def array(cls, records: Iterable["Record"]) -> np.ndarray:
            """Copies of the records, side by side."""
            return np.frombuffer(bytearray().join(map(bytes, records)), cls.dtype)

        @classmethod
        def offset_of(cls, field: str) -> int:
            return cls.record_fields[field].offset


def record_address(record: Any) -> int:
    """A record's address, as an array of `Ref` holds it. The caller keeps the record alive."""
    return ctypes.addressof(record)
