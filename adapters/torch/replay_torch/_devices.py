"""A batch's way to a device. Each tensor keeps a storage of its own, so a compiled step may change it in place."""

import functools
from typing import Any

import torch

from replay_torch._tensors import map_leaves

PINNED_FOR = ("cuda",)  # MPS shares the host's memory, and cannot pin it


def can_pin() -> bool:
    return bool(torch.cuda.is_available())


def pin(nest: Any) -> Any:
    return map_leaves(_pin_leaf, nest, functools.partial(_has_method, "pin_memory"))


def move(nest: Any, device: torch.device) -> Any:
    return map_leaves(functools.partial(_move_leaf, device), nest, functools.partial(_has_method, "to"))


def _has_method(name: str, value: Any) -> bool:
    return callable(getattr(type(value), name, None))


def _move_leaf(device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        if device.type in PINNED_FOR:  # a copy from pageable memory would wait for all the work in the stream
            return _pin_leaf(leaf).to(device, non_blocking=True)
        if device.type == "mps" and leaf.dtype == torch.float64:  # which it cannot hold
            leaf = leaf.float()
    moved = leaf.to(device)
    return leaf if moved is None else moved  # an object may move itself in place


def _pin_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf.pin_memory()
    is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested
    if not is_plain or not leaf.is_cpu or leaf.requires_grad or leaf.is_pinned():
        return leaf
    dense = torch.empty_like(leaf, device="meta")  # for strides without gaps, in the tensor's own order
    storage = _pinned_bytes(leaf.nbytes).untyped_storage()
    return leaf.new_empty(0).set_(storage, 0, leaf.shape, dense.stride()).copy_(leaf)


def _pinned_bytes(size: int) -> torch.Tensor:
    """Page-locked memory. Torch's allocator reuses it only after the copies from it have ended."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
