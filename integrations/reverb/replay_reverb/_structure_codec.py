"""Structures and signatures as JSON values, so that they reach other processes without pickle."""

import collections
import functools
import json
from collections.abc import Mapping
from typing import Any

import tree

import replay_core as rc
from replay_reverb import errors
from replay_reverb._specs import LeafSpec, dtype_of, shape_of
from replay_reverb._structures import children

_METADATA_VERSION = 1


def write_metadata(signature: Any) -> str:
    """The metadata of a native table that stands for a Reverb table with this nest of `LeafSpec`s."""
    return json.dumps({"replay_reverb": _METADATA_VERSION, "signature": encode(signature)})


@functools.lru_cache(maxsize=256)
def read_metadata(metadata: str) -> Any:
    """The reverse of `write_metadata`. It gives None for a table that was made natively."""
    if not metadata.startswith('{"replay_reverb":'):
        return None
    stored = json.loads(metadata)
    if stored["replay_reverb"] != _METADATA_VERSION:
        raise errors.ReverbError(
            f"the server describes its tables in version {stored['replay_reverb']} of the format, "
            f"and this replay_reverb reads version {_METADATA_VERSION}: upgrade replay-core"
        )
    return decode(stored["signature"])


def signature_of(table: rc.TableInfo) -> Any:
    """A table's nest of `LeafSpec`s, or None, whether it was made through this package or natively."""
    if table.signature is None:
        return read_metadata(table.metadata)
    return tree.map_structure(lambda field: LeafSpec.of(field, tensorflow=True), table.signature)


def encode(node: Any) -> Any:
    """Describes a structure whose leaves are `LeafSpec` or `None`."""
    inside = children(node)
    if inside is None:
        return node and {"spec": vars(node) | {"dtype": node.dtype.name}}
    if isinstance(node, Mapping):
        for key in node:
            if not isinstance(key, (str, int)):
                raise ValueError(f"the keys of a structure must be strings or ints, not {key!r}")
        return {"dict": [[key, encode(child)] for key, child in inside.items()]}
    values = [encode(child) for child in inside.values()]
    if hasattr(node, "_fields") or hasattr(node, "__attrs_attrs__"):
        return {"record": values, "name": node.__class__.__name__, "fields": list(inside)}
    return {"tuple" if isinstance(node, tuple) else "list": values}


def decode(description: Any) -> Any:
    """The reverse of `encode`. A named tuple gets a new class with the same name and fields."""
    if description is None:
        return None
    if "spec" in description:
        spec = description["spec"]
        return LeafSpec(**spec | {"shape": shape_of(spec["shape"]), "dtype": dtype_of(spec["dtype"])})
    if "dict" in description:
        return {key: decode(child) for key, child in description["dict"]}
    if "record" in description:
        kind = _record_class(description["name"], tuple(description["fields"]))
        return kind(*map(decode, description["record"]))
    if "tuple" in description:
        return tuple(map(decode, description["tuple"]))
    return list(map(decode, description["list"]))


@functools.cache
def _record_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    kind = make(name, fields)
    # No module has this class under its name, so pickle needs to be told how to make one.
    kind.__reduce__ = lambda self: (_record, (name, fields, tuple(self)))
    return kind


def _record(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Makes a decoded named tuple anew. Users' pickles name this function and its module."""
    return _record_class(name, fields)(*values)
