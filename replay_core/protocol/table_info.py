"""A table's description as a protobuf message and back."""

import dataclasses
import json
from typing import Any

from replay_core.errors import InvalidInputError
from replay_core.spec.kinds import describe_steps, make_steps
from replay_core.spec.limiters import LIMITERS, UnknownLimiter
from replay_core.spec.selectors import SELECTORS, UnknownSelector
from replay_core.spec.settings import ROLES, describe_rule, make_rule
from replay_core.spec.signature import Signature
from replay_core.spec.table import TableInfo

Message = Any


def put_info(field: Message, info: TableInfo) -> None:
    values = {each.name: getattr(info, each.name) for each in dataclasses.fields(info)}
    values.update({role: describe_rule(values[role]) for role in ROLES})
    if info.limiter.is_custom:
        values["limiter"]["name"] = type(info.limiter).__name__
    if info.signature is not None:
        values["signature"] = json.dumps(Signature.of_spec(info.signature).to_json())
    if info.steps is not None:
        values["steps"] = json.dumps(describe_steps(info.steps))
    field.add(**values)


def get_info(message: Message) -> TableInfo:
    values = {each.name: getattr(message, each.name) for each in dataclasses.fields(TableInfo)}
    try:
        values["sampler"] = _get_rule(message.sampler, SELECTORS, UnknownSelector)
        values["remover"] = _get_rule(message.remover, SELECTORS, UnknownSelector)
        values["limiter"] = _get_rule(message.limiter, LIMITERS, UnknownLimiter)
        values["signature"] = _get_signature(message.signature)
        values["steps"] = make_steps(json.loads(message.steps)) if message.steps else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"malformed description of table {message.name!r}: {error!r:.200}") from None
    values["max_bytes"] = message.max_bytes or None
    values["max_times_sampled"] = message.max_times_sampled or None
    values["waiting"] = tuple(message.waiting)
    return TableInfo(**values)


def _get_rule(message: Message, known: tuple[Any, ...], unknown: Any) -> Any:
    """An instance of one of the `known` classes, or of `unknown` where the server's class or settings are new."""
    settings = tuple(message.settings)
    name = message.name or message.kind
    cls = next((cls for cls in known if cls.__name__ == message.kind), None)
    if cls is None:
        return unknown(name, settings)
    known_settings = settings[: len(dataclasses.fields(cls))]
    nearest = make_rule(message.kind, known_settings)
    if message.name or len(settings) > len(known_settings):
        return unknown(name, settings, nearest)
    return nearest


def _get_signature(text: str) -> Any:
    if not text:
        return None
    described = json.loads(text)
    try:
        return Signature.from_json(described).spec()
    except ValueError:  # a dtype or a container of a later release, which must not hide the server's other tables
        return None
