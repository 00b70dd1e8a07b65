"""Message classes from a short description.

Generated code would tie the layer to one version of protobuf, and the default pool would clash
with a real Reverb in the same process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "replay_reverb"
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, number: int, description: str) -> None:
    name, kind, *oneof = description.split()
    label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
    kind = kind.removesuffix("[]")
    field = message.field.add(name=name, number=number, label=label)
    field.type = getattr(_Field, f"TYPE_{kind.upper()}") if kind.islower() else _Field.TYPE_MESSAGE
    if not kind.islower():
        field.type_name = f".{_PACKAGE}.{kind}"
    if oneof:
        if all(group.name != oneof[0] for group in message.oneof_decl):
            message.oneof_decl.add(name=oneof[0])
        field.oneof_index = [group.name for group in message.oneof_decl].index(oneof[0])


def build(module: str, messages: dict[str, dict[int, str]]) -> dict[str, Any]:
    """A class for each message. A field is `"name type"` or `"name type oneof"`.

    `"Outer.Inner"` is a nested message, and comes after `"Outer"`.
    """
    file = descriptor_pb2.FileDescriptorProto(name=module, package=_PACKAGE, syntax="proto3")
    protos: dict[str, Any] = {}
    for name, fields in messages.items():
        outer, _, inner = name.rpartition(".")
        siblings = protos[outer].nested_type if outer else file.message_type
        protos[name] = siblings.add(name=inner)
        for number, description in fields.items():
            _add_field(protos[name], number, description)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())

    factory: Any = message_factory
    make = getattr(factory, "GetMessageClass", None) or factory.MessageFactory(pool).GetPrototype
    classes: dict[str, Any] = {}
    for name in messages:
        outer, _, inner = name.rpartition(".")
        classes[name] = make(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
        classes[name].__module__ = module  # Pickle finds a class by this name.
        if outer:
            setattr(classes[outer], inner, classes[name])
    return classes
