"""Nests of NumPy arrays as tensors, and changes to all the tensors of a batch."""

import collections
import copy
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

import replay_core as rc

_INFOS = (rc.SampleInfo, rc.MixedInfo)
_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def from_numpy(nest: Any) -> Any:
    """A batch, or a part of one, as tensors on its arrays' own memory. Text stays an array of objects."""
    if isinstance(nest, np.ndarray):
        kind = nest.dtype.kind
        if kind == "V":  # bfloat16, which torch does not recognise in NumPy
            return torch.from_numpy(nest.view(np.int16)).view(torch.bfloat16)
        return nest if kind == "O" else torch.from_numpy(nest)
    if isinstance(nest, (tuple, list)):
        return _like(nest, [from_numpy(part) for part in nest])
    if isinstance(nest, rc.Ragged):
        return _from_ragged(nest)
    return None if nest is None else {key: from_numpy(part) for key, part in nest.items()}


def _from_ragged(ragged: rc.Ragged) -> Any:
    """A jagged tensor if only the second axis varies, and else a `Ragged` of tensors. Text stays as it is."""
    if ragged.dtype.kind == "O":
        return ragged
    tensors = map_leaves(from_numpy, ragged, lambda value: isinstance(value, np.ndarray))
    if ragged.offsets.ndim > 1 or isinstance(ragged.values, rc.Ragged):
        return tensors
    lengths = ragged.lengths
    return torch.nested.nested_tensor_from_jagged(
        tensors.values, tensors.offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )


def _like(collection: Any, parts: Any) -> Any:
    return type(collection)(*parts) if hasattr(collection, "_fields") else type(collection)(parts)


def map_leaves(function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """A copy of whatever a `transform` made, with `function` applied to its leaves. Containers keep their class.

    Any other object, such as a dataclass, is searched through its attributes, and copied only if it holds a leaf.
    """
    done: dict[int, tuple[Any, Any]] = {}  # by id, with the value that has it; an object may refer to itself

    def visit(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = value, value
            done[id(value)] = value, function(value) if is_leaf(value) else _map_parts(visit, value)
        return done[id(value)][1]

    try:
        return visit(nest)
    finally:
        done.clear()  # `visit` refers to itself, so the tensors would live until the next garbage collection


def _map_parts(visit: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        parts, assign = dict(value), type(value).__setitem__ if isinstance(value, MutableMapping) else None
    elif isinstance(value, (tuple, list, set, collections.deque)):
        parts, assign = dict(enumerate(value)), None
    else:
        parts, assign = _attributes(value), object.__setattr__  # which a frozen dataclass allows
    changes = {key: new for key, part in parts.items() if (new := visit(part)) is not part}
    if not changes:
        return value
    if assign is None:
        parts |= changes
        return _like(value, parts if isinstance(value, Mapping) else list(parts.values()))
    result = copy.copy(value)
    for key, part in changes.items():
        assign(result, key, part)
    return result


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, (type, ModuleType)):
        return {}
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def _is_tensordict(value: Any) -> bool:
    return hasattr(type(value), "to_tensordict")


def convert(nest: Any, dtype: torch.dtype | None, memory_format: torch.memory_format | None, copy: bool) -> Any:
    """Convert a nest's tensors: those of the dtype's own kind, and those of the memory format's rank.

    Of a batch's info only `weight` changes: keys must stay whole, and probabilities would round to zero.
    """

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, _INFOS):
            kept = convert(tuple(leaf), None, None, copy)
            return type(leaf)(*kept)._replace(weight=convert_leaf(leaf.weight))
        if isinstance(leaf, rc.Ragged):
            return rc.Ragged(convert(leaf.values, dtype, memory_format, copy), convert(leaf.offsets, None, None, copy))
        if _is_tensordict(leaf):
            return leaf.apply(convert_leaf)
        options: dict[str, Any] = {"copy": copy}
        if dtype is not None and _kind(dtype) == _kind(leaf.dtype):
            options["dtype"] = dtype
        if memory_format is not None and not leaf.is_nested and _RANKS.get(memory_format, leaf.ndim) == leaf.ndim:
            options["memory_format"] = memory_format
        return leaf.to(**options)

    leaves = (torch.Tensor, rc.Ragged, *_INFOS)
    return map_leaves(convert_leaf, nest, lambda value: isinstance(value, leaves) or _is_tensordict(value))


def _kind(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool
