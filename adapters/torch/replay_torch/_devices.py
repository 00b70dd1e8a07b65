"""A batch's way to a device. For CUDA its tensors share one page-locked buffer, which goes in one copy."""

import functools
from typing import Any

import torch

from replay_torch._tensors import is_tensordict, map_leaves

PINNED_FOR = ("cuda",)  # MPS shares the host's memory, and cannot pin it
_ALIGNMENT = 256  # bytes; what CUDA gives a tensor of its own, and its fastest kernels expect


def can_pin() -> bool:
    return bool(torch.cuda.is_available())


def pin(nest: Any) -> Any:
    tensors = _plain_host_tensors(nest)
    return _replaced(nest, tensors, _pinned_together(tensors))


def move(nest: Any, device: torch.device) -> Any:
    """A copy to CUDA does not block: one from pageable memory would wait for all the work in the stream."""
    if device.type in PINNED_FOR and (tensors := _plain_host_tensors(nest)):
        pinned = _pinned_together(tensors)
        buffer = torch.empty(0, dtype=torch.uint8, device="cpu").set_(pinned[0].untyped_storage())
        moved = buffer.to(device, non_blocking=True)
        nest = _replaced(nest, tensors, [_view(moved, each.storage_offset(), each) for each in pinned])
    return map_leaves(functools.partial(_move_alone, device), nest)


def _move_alone(device: torch.device, leaf: Any) -> Any:
    if device.type == "mps" and isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64:  # which it cannot hold
        return leaf.float().to(device)
    return leaf.to(device) if isinstance(leaf, torch.Tensor) or is_tensordict(leaf) else leaf


def _plain_host_tensors(nest: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, nest)
    tensors = [leaf for leaf in leaves if type(leaf) is torch.Tensor]
    return [each for each in tensors if each.is_cpu and each.layout == torch.strided and not each.requires_grad]


def _replaced(nest: Any, old: list[torch.Tensor], new: list[torch.Tensor]) -> Any:
    by_id = dict(zip(map(id, old), new))
    return map_leaves(lambda leaf: by_id.get(id(leaf), leaf), nest)


def _pinned_together(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors as parts of one pinned buffer. After `pin` they are that already."""
    if len({each.untyped_storage().data_ptr() for each in tensors}) == 1 and tensors[0].is_pinned():
        return tensors
    starts = []
    size = 0
    for tensor in tensors:
        starts.append(size)
        size += tensor.nbytes
        size += -size % _ALIGNMENT
    buffer = _pinned_bytes(size)
    parts = []
    for tensor, start in zip(tensors, starts):
        dense = torch.empty_like(tensor, device="meta")  # for strides without gaps, in the tensor's own order
        parts.append(_view(buffer, start // tensor.element_size(), dense).copy_(tensor))
    return parts


def _pinned_bytes(size: int) -> torch.Tensor:
    """Torch's allocator reuses the memory only after the copies from it have ended."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _view(buffer: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Not a slice: autograd would take a write to one slice for a change of all."""
    empty = torch.empty(0, dtype=like.dtype, device=buffer.device)
    return empty.set_(buffer.untyped_storage(), offset, like.shape, like.stride())
