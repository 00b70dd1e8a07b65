"""Nests of NumPy arrays as tensors. Text has no tensor, and stays an array of objects."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import replay_core as rc

_GROUPS = (rc.SampleInfo, rc.MixedInfo, rc.Ragged)
_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def map_leaves(function: Callable[[Any], Any], nest: Any, keeps_groups: bool = False) -> Any:
    """With `keeps_groups`, a batch's info and a `Ragged` are leaves."""
    if type(nest) is np.ndarray or (keeps_groups and type(nest) in _GROUPS):
        return function(nest)
    if type(nest) is rc.Ragged:
        return rc.Ragged(map_leaves(function, nest.values), function(nest.offsets))
    if isinstance(nest, (tuple, list)):
        parts = [map_leaves(function, part, keeps_groups) for part in nest]
        if hasattr(nest, "_fields"):
            return type(nest)(*parts)
        return type(nest)(parts)
    if isinstance(nest, Mapping) and not is_tensordict(nest):
        return {key: map_leaves(function, part, keeps_groups) for key, part in nest.items()}
    return function(nest)


def is_tensordict(value: Any) -> bool:
    """One that a `transform` made moves and converts itself, and so keeps its class."""
    return hasattr(type(value), "to_tensordict")


def _is_info(value: Any) -> bool:
    return isinstance(value, (rc.SampleInfo, rc.MixedInfo))


def from_numpy(array: np.ndarray | rc.Ragged | None) -> Any:
    """A tensor on the array's own memory."""
    if array is None or array.dtype.kind == "O":
        return array
    if isinstance(array, rc.Ragged):
        return _from_ragged(array)
    if array.dtype.kind == "V":  # bfloat16, which torch does not recognise in NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_ragged(ragged: rc.Ragged) -> Any:
    """A jagged tensor varies along its second axis only. Any other stays a `Ragged`, of tensors."""
    if ragged.offsets.ndim > 1 or isinstance(ragged.values, rc.Ragged):
        return map_leaves(from_numpy, ragged)
    lengths = ragged.lengths
    return torch.nested.nested_tensor_from_jagged(
        from_numpy(ragged.values),
        from_numpy(ragged.offsets),
        min_seqlen=int(lengths.min()),
        max_seqlen=int(lengths.max()),
    )


def convert(nest: Any, dtype: torch.dtype | None, memory_format: torch.memory_format | None, copy: bool) -> Any:
    """A dtype goes to the tensors of its own kind, and a memory format to those of its rank.

    Of a batch's info only `weight` changes: keys must stay whole, and probabilities would round to zero.
    """

    def convert_leaf(leaf: Any) -> Any:
        if _is_info(leaf):
            kept = convert(tuple(leaf), None, None, copy)
            return type(leaf)(*kept)._replace(weight=convert_leaf(leaf.weight))
        if isinstance(leaf, rc.Ragged):
            return rc.Ragged(convert_leaf(leaf.values), convert(leaf.offsets, None, None, copy))
        if is_tensordict(leaf):
            return leaf.apply(convert_leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        options: dict[str, Any] = {"copy": copy}
        if dtype is not None and _kind(dtype) == _kind(leaf.dtype):
            options["dtype"] = dtype
        if memory_format is not None and not leaf.is_nested and _RANKS.get(memory_format, leaf.ndim) == leaf.ndim:
            options["memory_format"] = memory_format
        return leaf.to(**options)

    return map_leaves(convert_leaf, nest, keeps_groups=True)


def _kind(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool
