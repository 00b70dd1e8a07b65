"""A table's description as a protobuf message and back."""

import dataclasses
import json
from typing import Any

from replay_core.engine.checkpoint.settings import ROLES, describe_rule, make_rule
from replay_core.engine.config import TableInfo
from replay_core.errors import InvalidInputError
from replay_core.structure.signature import Signature

Message = Any


def put_info(field: Message, info: TableInfo) -> None:
    values = {each.name: getattr(info, each.name) for each in dataclasses.fields(info)}
    values.update({role: describe_rule(values[role]) for role in ROLES})
    if info.signature is not None:
        values["signature"] = json.dumps(Signature.of_spec(info.signature).to_json())
    field.add(**values)


def get_info(message: Message) -> TableInfo:
    values = {each.name: getattr(message, each.name) for each in dataclasses.fields(TableInfo)}
    try:
        values.update({role: make_rule(values[role].kind, values[role].settings[:]) for role in ROLES})
        values["signature"] = Signature.from_json(json.loads(message.signature)).spec() if message.signature else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"malformed description of table {message.name!r}: {error!r:.200}") from None
    values.update(max_bytes=message.max_bytes or None, max_times_sampled=message.max_times_sampled or None)
    return TableInfo(**{**values, "waiting": tuple(message.waiting)})
