"""Turning items into arrays."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError
from replay_core.kernels import items as kernels
from replay_core.kernels.memory import address_of
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.storage.buffers import allocate
from replay_core.storage.layout import Layout
from replay_core.storage.parcel import ItemView
from replay_core.storage.store import join
from replay_core.structure.arrays import STR, is_text
from replay_core.structure.signature import Signature

_IN_ORDER = np.empty(0, np.int64)
_SHARE_BELOW = 2**17  # larger fields get their own memory, so that keeping one small field does not keep them


@dataclass(slots=True)
class Block:
    """Items of one signature, as an array for each field."""

    signature: Signature
    arrays: list[np.ndarray]
    lengths: dict[int, np.ndarray]  # for each field whose first axis varies, each item's length before padding
    rows: np.ndarray | None = None  # the items' rows in the batch; None if they are all of it, in order

    def __len__(self) -> int:
        return len(self.arrays[0])

    def moved(self, rows: np.ndarray) -> "Block":
        """The same items, where row `i` of their batch has become row `rows[i]`."""
        return Block(self.signature, self.arrays, self.lengths, rows if self.rows is None else rows[self.rows])


class _Arrangement:
    """Where a batch's arrays lie: small ones side by side in one buffer, each at a multiple of 64 bytes."""

    def __init__(self, signature: Signature, count: int, longest: tuple[int, ...]) -> None:
        self.fields: list[tuple[tuple[Any, ...], np.dtype, int]] = []  # shape, dtype, offset
        self.large: list[tuple[int, int]] = []  # field, bytes
        self.texts = [index for index, field in enumerate(signature.fields) if is_text(field.dtype)]
        self.targets = np.zeros((len(signature.fields), 2), np.int64)
        self.nbytes = total = 0
        for index, field in enumerate(signature.fields):
            shape: Any = (longest[index], *field.shape[1:]) if None in field.shape else field.shape
            dtype = np.dtype(np.int32) if index in self.texts else field.dtype
            stride = math.prod(shape) * dtype.itemsize
            total += count * stride
            check_batch_bytes(total)
            self.targets[index] = self.nbytes, stride
            self.fields.append(((count, *shape), dtype, self.nbytes))
            if count * stride >= _SHARE_BELOW:
                self.large.append((index, count * stride))
            else:
                self.nbytes += -(-count * stride // 64) * 64

    def allocate(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The base and the targets that `gather` takes, and the arrays that it fills."""
        base = np.empty(self.nbytes + 64, np.uint8)
        start = address_of(base)
        base = base[-start % 64 :]
        if not self.large:
            return base, self.targets, [np.ndarray(shape, dtype, base, offset) for shape, dtype, offset in self.fields]
        targets, own = self.targets.copy(), {index: allocate(nbytes) for index, nbytes in self.large}
        for index, buffer in own.items():
            targets[index, 0] = address_of(buffer) - (start + -start % 64)
        return base, targets, [
            np.ndarray(shape, dtype, own[index]) if index in own else np.ndarray(shape, dtype, base, offset)
            for index, (shape, dtype, offset) in enumerate(self.fields)
        ]  # fmt: skip


_arrangement = functools.lru_cache(maxsize=512)(_Arrangement)


def check_batch_bytes(nbytes: int) -> None:
    if nbytes > MAX_BATCH_BYTES:
        raise InvalidInputError(f"a batch may take {MAX_BATCH_BYTES} bytes, but this one would take {nbytes} or more")


def read(view: ItemView) -> list[Block]:
    """One block for each signature among the items. Varying axes are padded to the block's longest."""
    if len(view.layouts) == 1:
        return [_read_block(view.rows, len(view.heads), [(view.layouts[0], view.heads, _IN_ORDER)])]
    groups: dict[Any, list[tuple[Layout, np.ndarray]]] = {}
    for index, layout in enumerate(view.layouts):
        rows = (
            np.flatnonzero(view.layout_of == index) if len(view.layout_of) else np.arange(len(view.heads) * (not index))
        )
        if len(rows):
            groups.setdefault((layout.signature.paths, layout.signature.fields), []).append((layout, rows))
    blocks = []
    for members in groups.values():
        all_rows = np.sort(np.concatenate([rows for _, rows in members]))
        parts = [(layout, view.heads[rows], np.searchsorted(all_rows, rows)) for layout, rows in members]
        blocks.append(_read_block(view.rows, len(all_rows), parts))
        blocks[-1].rows = all_rows if len(groups) > 1 else None
    return blocks


def _read_block(rows: int, count: int, parts: Sequence[tuple[Layout, np.ndarray, np.ndarray]]) -> Block:
    signature = parts[0][0].signature
    lengths = _measure(rows, count, parts) if signature.ragged else {}
    longest = (
        tuple(int(lengths[i].max(initial=0)) if i in lengths else 0 for i in range(len(signature.fields)))
        if lengths
        else ()
    )
    arrangement = _arrangement(signature, count, longest)
    base, targets, arrays = arrangement.allocate()
    for layout, heads, places in parts:
        kernels.gather(rows, heads, layout.plan_address, base, targets, places)
    for index in arrangement.texts:
        arrays[index] = _read_text(rows, arrays[index], signature.fields[index].dtype == STR)
    return Block(signature, arrays, lengths)


def _measure(rows: int, count: int, parts: Sequence[tuple[Layout, np.ndarray, np.ndarray]]) -> dict[int, np.ndarray]:
    lengths = {index: np.empty(count, np.int64) for index, step in enumerate(parts[0][0].steps) if step}
    for layout, heads, places in parts:
        refs = np.empty(len(heads), np.int64)
        for index, out in lengths.items():
            kernels.count_refs(rows, heads, layout.plan_address, layout.places[index].track, refs)
            out[places if len(places) else slice(None)] = refs // layout.steps[index]
    return lengths


def _read_text(rows: int, ids: np.ndarray, decode: bool) -> np.ndarray:
    distinct, where = np.unique(ids.reshape(-1), return_inverse=True)
    lengths, data = join(rows, distinct)
    ends, raw = np.cumsum(lengths).tolist(), data.tobytes()
    cells = [raw[start:end] for start, end in zip([0, *ends], ends)]
    texts = np.empty(len(cells), object)
    texts[:] = [cell.decode(errors="replace") for cell in cells] if decode else cells
    return texts[where].reshape(ids.shape)


def assemble(blocks: Sequence[Block], count: int) -> Block:
    """One block of `count` rows, padded to the largest shapes. A later block overwrites an earlier one's rows."""
    first = blocks[0]
    if len(blocks) == 1 and first.rows is None:
        return first
    for block in blocks[1:]:
        _check_stackable(first, block)
    if first.rows is None and all(_has_same_shapes(first, block) for block in blocks[1:]):
        for block in blocks[1:]:  # a batch that was read ahead is repaired where it is
            for array, patch in zip(first.arrays, block.arrays):
                array[block.rows if block.rows is not None else slice(None)] = patch
        return first
    rows = [np.arange(count) if block.rows is None else block.rows for block in blocks]
    arrays, lengths = [], {}
    for index, field in enumerate(first.signature.fields):
        parts = [block.arrays[index] for block in blocks]
        shape = [max(axis) for axis in zip(*(part.shape[1:] for part in parts))]
        if any(index in block.lengths or part.shape[1:2] != tuple(shape[:1]) for block, part in zip(blocks, parts)):
            lengths[index] = np.zeros(count, np.int64)
            for block, part, at in zip(blocks, parts, rows):
                lengths[index][at] = block.lengths[index] if index in block.lengths else part.shape[1]
            shape[0] = int(lengths[index].max())
        arrays.append(_stack(parts, rows, (count, *shape), field.dtype))
    return Block(first.signature, arrays, lengths)


def _has_same_shapes(first: Block, other: Block) -> bool:
    if first.lengths or other.lengths:
        return False
    return all(one.shape[1:] == two.shape[1:] for one, two in zip(first.arrays, other.arrays))


def _stack(parts: list[np.ndarray], rows: list[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if is_text(dtype):
        out, padding = np.empty(shape, object), dtype.type().item()
    else:
        check_batch_bytes(math.prod(shape) * dtype.itemsize)
        out, padding = np.ndarray(shape, dtype, allocate(math.prod(shape) * dtype.itemsize)), 0
    for part, at in zip(parts, rows):
        if part.shape[1:] == shape[1:]:
            out[at] = part
        else:
            window: Any = [slice(min(have, want)) for have, want in zip(part.shape[1:], shape[1:])]
            out[at] = padding
            out[(at, *window)] = part[(slice(None), *window)]
    return out


def _check_stackable(first: Block, other: Block) -> None:
    one, two = first.signature, other.signature
    if one is not two and (
        one.paths != two.paths
        or any(a.dtype != b.dtype or len(a.shape) != len(b.shape) for a, b in zip(one.fields, two.fields))
    ):
        raise SignatureError(f"items that differ cannot share a batch: {one.conflict(two)}")


def split(blocks: Sequence[Block], count: int) -> list[Any]:
    """Each item alone, nested and without padding."""
    items: list[Any] = [None] * count
    for block in blocks:
        for index, row in enumerate(range(count) if block.rows is None else block.rows.tolist()):
            leaves = [array[index, ...] for array in block.arrays]
            for field, lengths in block.lengths.items():
                leaves[field] = leaves[field][: lengths[index]]
            items[row] = block.signature.nest(leaves)
    return items
