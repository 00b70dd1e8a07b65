"""Turning items into arrays."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.spec.arrays import STR, is_text
from replay_core.spec.signature import Signature
from replay_core.storage.buffers import address_of, allocate
from replay_core.storage.gather import Column, gather
from replay_core.storage.layout import Layout
from replay_core.storage.packed import ItemView
from replay_core.storage.plans import count_track_refs
from replay_core.storage.store import join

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
        if self.rows is not None:
            rows = rows[self.rows]
        return Block(self.signature, self.arrays, self.lengths, rows)


class _Arrangement:
    """Where a batch's arrays lie: small ones side by side in one buffer, each at a multiple of 64 bytes."""

    def __init__(self, signature: Signature, count: int, longest: tuple[int, ...]) -> None:
        self.fields: list[tuple[tuple[Any, ...], np.dtype, int]] = []  # shape, dtype, offset
        self.large: list[tuple[int, int]] = []  # field, bytes
        self.texts = [index for index, field in enumerate(signature.fields) if is_text(field.dtype)]
        columns = []
        self.nbytes = 0
        total = 0
        for index, field in enumerate(signature.fields):
            shape: Any = field.shape
            if None in shape:
                shape = (longest[index], *shape[1:])
            dtype = np.dtype(np.int32) if index in self.texts else field.dtype
            row_bytes = math.prod(shape) * dtype.itemsize
            nbytes = count * row_bytes
            total += nbytes
            check_batch_bytes(total)
            columns.append(Column(offset=self.nbytes, nbytes=nbytes, row_bytes=row_bytes))
            self.fields.append(((count, *shape), dtype, self.nbytes))
            if nbytes >= _SHARE_BELOW:
                self.large.append((index, nbytes))
            else:
                self.nbytes += -(-nbytes // 64) * 64
        self.columns = Column.array(columns)

    def allocate(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The common buffer and the columns that `gather` takes, and the arrays that it fills."""
        common = np.empty(self.nbytes + 64, np.uint8)
        common = common[-address_of(common) % 64 :]
        if not self.large:
            arrays = [np.ndarray(shape, dtype, common, offset) for shape, dtype, offset in self.fields]
            return common, self.columns, arrays
        own = {index: allocate(nbytes) for index, nbytes in self.large}
        columns = np.frombuffer(bytearray(self.columns.tobytes()), Column.dtype)  # `copy` goes field by field
        own_addresses = columns["own_address"]
        arrays = []
        for index, (shape, dtype, offset) in enumerate(self.fields):
            if index in own:
                own_addresses[index] = address_of(own[index])
                arrays.append(np.ndarray(shape, dtype, own[index]))
            else:
                arrays.append(np.ndarray(shape, dtype, common, offset))
        return common, columns, arrays


_arrangement = functools.lru_cache(maxsize=512)(_Arrangement)


def check_batch_bytes(nbytes: int) -> None:
    if nbytes > MAX_BATCH_BYTES:
        raise InvalidInputError(f"a batch may take {MAX_BATCH_BYTES} bytes, but this one would take {nbytes} or more")


class _Part(NamedTuple):
    """The items of a block that have one layout."""

    layout: Layout
    heads: np.ndarray
    rows: np.ndarray  # in the block; _IN_ORDER if they are all of it


def read(view: ItemView) -> list[Block]:
    """One block for each signature among the items. Varying axes are padded to the block's longest."""
    if len(view.layouts) == 1:
        return [_read_block(view.blobs, len(view.heads), [_Part(view.layouts[0], view.heads, _IN_ORDER)])]
    layout_of = view.layout_of
    if not len(layout_of):
        layout_of = np.zeros(len(view.heads), np.int32)
    groups: dict[Any, list[tuple[Layout, np.ndarray]]] = {}
    for index, layout in enumerate(view.layouts):
        rows = np.flatnonzero(layout_of == index)
        if len(rows):
            groups.setdefault((layout.signature.paths, layout.signature.fields), []).append((layout, rows))
    blocks = []
    for members in groups.values():
        all_rows = np.sort(np.concatenate([rows for _, rows in members]))
        parts = [_Part(layout, view.heads[rows], np.searchsorted(all_rows, rows)) for layout, rows in members]
        block = _read_block(view.blobs, len(all_rows), parts)
        if len(groups) > 1:
            block.rows = all_rows
        blocks.append(block)
    return blocks


def _read_block(blobs: np.ndarray, count: int, parts: Sequence[_Part]) -> Block:
    signature = parts[0].layout.signature
    lengths: dict[int, np.ndarray] = {}
    longest: list[int] = []
    if signature.ragged:
        lengths = _measure(blobs, count, parts)
        longest = [0] * len(signature.fields)
        for index, each in lengths.items():
            longest[index] = int(each.max(initial=0))
    arrangement = _arrangement(signature, count, tuple(longest))
    common, columns, arrays = arrangement.allocate()
    for layout, heads, rows in parts:
        gather(blobs, heads, layout.plan, common, columns, rows)
    for index in arrangement.texts:
        arrays[index] = _read_text(blobs, arrays[index], signature.fields[index].dtype == STR)
    return Block(signature, arrays, lengths)


def _measure(blobs: np.ndarray, count: int, parts: Sequence[_Part]) -> dict[int, np.ndarray]:
    lengths = {index: np.empty(count, np.int64) for index, step in enumerate(parts[0].layout.steps) if step}
    for layout, heads, rows in parts:
        refs = np.empty(len(heads), np.int64)
        for index, out in lengths.items():
            count_track_refs(blobs, heads, layout.plan, layout.places[index].track, refs)
            out[rows if len(rows) else slice(None)] = refs // layout.steps[index]
    return lengths


def _read_text(blobs: np.ndarray, ids: np.ndarray, decode: bool) -> np.ndarray:
    distinct, where = np.unique(ids.reshape(-1), return_inverse=True)
    lengths, data = join(blobs, distinct)
    ends = np.cumsum(lengths).tolist()
    raw = data.tobytes()
    cells: list[Any] = [raw[start:end] for start, end in zip([0, *ends], ends)]
    if decode:
        cells = [cell.decode(errors="replace") for cell in cells]
    texts = np.empty(len(cells), object)
    texts[:] = cells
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
    arrays = []
    lengths = {}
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
        out = np.empty(shape, object)
        padding = dtype.type().item()
    else:
        check_batch_bytes(math.prod(shape) * dtype.itemsize)
        out = np.ndarray(shape, dtype, allocate(math.prod(shape) * dtype.itemsize))
        padding = 0
    for part, at in zip(parts, rows):
        if part.shape[1:] == shape[1:]:
            out[at] = part
        else:
            window: Any = [slice(min(have, want)) for have, want in zip(part.shape[1:], shape[1:])]
            out[at] = padding
            out[(at, *window)] = part[(slice(None), *window)]
    return out


def _check_stackable(first: Block, other: Block) -> None:
    one = first.signature
    two = other.signature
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
