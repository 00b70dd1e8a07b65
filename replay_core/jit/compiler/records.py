"""Compiling the use of a record's fields."""

from typing import Any

from numba.core import cgutils, ir
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, lower_setattr_generic

from replay_core.jit.arrays import ArrayForm
from replay_core.jit.compiler import elements
from replay_core.jit.compiler.types import ArrayType, RecordType, value_type
from replay_core.jit.instructions import INT64, POINTER, load_at


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, owner: RecordType, name: str) -> Any:
        field = owner.record.record_fields.get(name)
        if field is None:
            return None
        if isinstance(field.content, ArrayForm):
            return ArrayType(field.content.element, field.content.is_writable)
        return value_type(field.content)


@lower_getattr_generic(RecordType)
def _get_field(context: Any, builder: Any, owner: RecordType, record: Any, name: str) -> Any:
    offset, content = owner.record.record_fields[name]
    place = builder.gep(record, [INT64(offset)])
    if isinstance(content, ArrayForm):
        address = load_at(builder, place, 0, POINTER)
        length = load_at(builder, place, 8, INT64)
        return cgutils.make_anonymous_struct(builder, [address, length])
    return elements.load(builder, content, place)


@lower_setattr_generic(RecordType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    owner, given_type = signature.args
    record, value = values
    offset, content = owner.record.record_fields[name]
    if not isinstance(content, ArrayForm) and elements.can_store(content, given_type):  # see `check_assignments`
        elements.store(context, builder, content, builder.gep(record, [INT64(offset)]), value, given_type)


def check_assignments(name: str, descriptor: Any) -> None:
    """Refuse what a function may not store in a field. `_set_field` cannot: numba has converted the value by then."""
    for statement in descriptor.calltypes:
        if isinstance(statement, ir.SetAttr):
            owner = descriptor.typemap[statement.target.name]
            given_type = descriptor.typemap[statement.value.name]
            content = owner.record.record_fields[statement.attr].content
            if isinstance(content, ArrayForm) or not elements.can_store(content, given_type):
                raise TypeError(f"{name} cannot set {owner}.{statement.attr} to {given_type}")
