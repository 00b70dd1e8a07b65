"""Reading a table for an export. The stored forms that `client.bulk` gives become plain columns here."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replay_core.client.batches import info_of
from replay_core.datasets.columns import CHUNK_BYTES, leaves_of, size_of
from replay_core.datasets.exports.archive import ColumnBatch
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.spec import tree
from replay_core.spec.arrays import dtype_name
from replay_core.spec.ragged import Ragged
from replay_core.spec.signature import Field, Signature
from replay_core.spec.views import StoredSteps
from replay_core.storage.batches.columns import CodedColumn
from replay_core.storage.batches.reading import ColumnBlock, assemble, loosest, read, split
from replay_core.storage.items.layout import ARRAY, RAW, TEXT
from replay_core.storage.items.packed import PackedItems
from replay_core.writers.bulk import BulkAccess

PACKED_CHUNK_BYTES = 2**22
_BYTES_TO_FETCH_AN_ITEM = 256  # beside its data
_JUDGED_ITEMS = 8
_WORTH_PACKING = 2.5  # times the table's size; one-step transitions, which hold each observation twice, stay below it
STORED_STEPS: Any = StoredSteps()  # a view that users cannot give, and so no `View`


def plain_items(bulk: BulkAccess, keys: np.ndarray, signature: Signature) -> Iterator[ColumnBatch]:
    """The live items among these keys, with their frames decoded."""
    for blocks, priorities in _batches(bulk, keys):
        yield columns_of_blocks(signature, blocks, len(priorities)), priorities


def packed_items(bulk: BulkAccess, keys: np.ndarray) -> Iterator[tuple[PackedItems, np.ndarray]]:
    """The live items among these keys as they are stored, with their priorities."""
    return _batches(bulk, keys, packed=True)


def stored_steps(bulk: BulkAccess, keys: np.ndarray, signature: Signature) -> Iterator[ColumnBatch]:
    """The stored steps among these keys, with each coded frame as its `bytes`."""
    for blocks, priorities in _batches(bulk, keys, STORED_STEPS):
        yield columns_of_blocks(signature, list(map(_with_blobs, blocks)), len(priorities)), priorities


def describe_stored_steps(bulk: BulkAccess) -> tuple[Signature, dict[str, Any]]:
    """The signature of `stored_steps`, and by name the codec, shape and dtype of the frames that are coded."""
    no_steps = bulk.fetch(np.empty(0, np.int64), STORED_STEPS)[0].data[0]
    coded = {
        column.name: [column.codec, column.frame.shape, dtype_name(column.frame.dtype)]
        for column in no_steps.arrays
        if isinstance(column, CodedColumn)
    }
    return _with_blobs(no_steps).signature, coded


def _batches(
    bulk: BulkAccess, keys: np.ndarray, view: Any = None, packed: bool = False
) -> Iterator[tuple[Any, np.ndarray]]:
    """The live items among these keys and their priorities, in batches that are sized by their bytes."""
    start = 0
    count = 1
    while start < len(keys):
        chosen = keys[start : start + count]
        start += count
        for drawn in bulk.fetch(chosen, view, packed=packed):
            priorities = info_of(drawn.info).priority
            if len(priorities):
                count = min(_items_that_fit(drawn.data, len(priorities)), 8 * len(chosen))
                yield drawn.data, priorities


def _items_that_fit(items: PackedItems | Sequence[ColumnBlock], count: int) -> int:
    """How many items like these `count` make one chunk."""
    if not isinstance(items, PackedItems):
        nbytes = sum(size_of(column) for block in items for column in block.arrays)
        return max(CHUNK_BYTES // (nbytes // count + _BYTES_TO_FETCH_AN_ITEM), 1)
    decoded = max(layout.signature.nbytes for layout in items.layouts)  # the service limits a batch by this
    most = MAX_BATCH_BYTES // 2 // max(decoded, 1)
    return max(min(PACKED_CHUNK_BYTES // (len(items.data) // count + _BYTES_TO_FETCH_AN_ITEM), most), 1)


def columns_of_blocks(signature: Signature, blocks: Sequence[ColumnBlock], count: int) -> list[np.ndarray]:
    """The fields of items that were read. The column of a field whose shape varies is an array of the items' arrays."""
    if not signature.ragged:
        block = assemble(blocks, count)
        return tree.flatten_as(signature.node, block.signature.nest(block.arrays))
    items = [tree.flatten_as(signature.node, item) for item in split(blocks, count)]
    columns = []
    for values, field, name in zip(zip(*items), signature.fields, signature.names):
        if any(isinstance(value, Ragged) for value in values):
            raise InvalidInputError(
                f"the steps of {tree.describe(name)} differ in length within one item, so it has no plain rows: only "
                "a packed export holds it, and only a load without fields= and transform= reads that"
            )
        cells = [np.asarray(value, object if isinstance(value, (str, bytes)) else None) for value in values]
        columns.append(np.fromiter(cells, object) if None in field.shape else np.stack(cells))
    return columns


def _with_blobs(block: ColumnBlock) -> ColumnBlock:
    """The block with each coded frame as its `bytes`."""
    fields = list(block.signature.fields)
    arrays = list(block.arrays)
    for index, column in enumerate(arrays):
        if isinstance(column, CodedColumn):
            fields[index] = Field(column.places.shape[1:], bytes)
            arrays[index] = np.array(list(map(bytes, column.blobs)), object)[column.places]
    return ColumnBlock(Signature(block.signature.node, fields), arrays, block.is_plain, block.rows)


def is_worth_packing(bulk: BulkAccess, keys: np.ndarray, stored_bytes: int) -> bool:
    """Whether to pack by default, judged by a few items from all over the table."""
    sizes = []
    for key in keys[:: len(keys) // _JUDGED_ITEMS + 1]:
        for packed, _ in packed_items(bulk, np.array([key])):
            view = packed.open()
            layout = view.layouts[view.layout_of[0] if len(view.layout_of) else 0]
            for place, gathered in zip(layout.places, layout.gathered):
                has_ragged_steps = place.codec == ARRAY and gathered.shape
                if has_ragged_steps or place.codec not in (RAW, TEXT, ARRAY):
                    return True
            sizes.append(sum(array.nbytes for block in read(view) for array in block.arrays))
    return bool(sizes) and sum(sizes) / len(sizes) * len(keys) > _WORTH_PACKING * stored_bytes


def common_signature(bulk: BulkAccess, keys: np.ndarray, table: str) -> Signature | None:
    """A signature that fits all items of a flexible table."""
    common: Signature | None = None
    for signature in (block.signature for blocks, _ in _batches(bulk, keys) for block in blocks):
        common = common or signature
        kinds = [[(len(field.shape), field.dtype) for field in each.fields] for each in (common, signature)]
        if common.node != signature.node or kinds[0] != kinds[1]:
            raise SignatureError(
                f"table {table!r}: an export needs items of one structure, but some are "
                f"{leaves_of(common.spec())} and others {leaves_of(signature.spec())}"
            )
        common = loosest(common, signature)
    return common
