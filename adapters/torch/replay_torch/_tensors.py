"""Nests of NumPy arrays as tensors, and their way to a device. Text has no tensor, and stays an array of objects."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) is np.ndarray:
        return function(nest)
    if isinstance(nest, (tuple, list)):
        parts = [map_leaves(function, part) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, part) for key, part in nest.items()}
    return function(nest)


def from_numpy(array: np.ndarray | None) -> Any:
    """A tensor on the array's own memory."""
    if array is None or (kind := array.dtype.kind) == "O":
        return array
    if kind == "V":  # bfloat16, which torch does not recognise in NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def pin(leaf: Any) -> Any:
    return leaf.pin_memory() if isinstance(leaf, torch.Tensor) and leaf.device.type == "cpu" else leaf


def can_pin() -> bool:
    return bool(getattr(torch, "accelerator", torch.cuda).is_available())


def move(device: torch.device, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if device.type == "cuda":  # a copy from pageable memory would wait for all the work in the stream
        return pin(leaf).to(device, non_blocking=True)
    if device.type == "mps" and leaf.dtype == torch.float64:  # which it cannot hold
        leaf = leaf.float()
    return leaf.to(device)
