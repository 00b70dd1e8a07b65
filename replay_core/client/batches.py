"""Making the batch that users see out of what a service returned."""

from collections.abc import Sequence

import numpy as np

from replay_core.client.hindsight import with_new_goals
from replay_core.client.state import ClientState
from replay_core.errors import SignatureError
from replay_core.protocol.sample_info import KEY, PRIORITY, PROBABILITY, SIZE, TIMES
from replay_core.spec.batch import Batch, MixedInfo, SampleInfo
from replay_core.spec.ragged import Ragged, regroup
from replay_core.spec.signature import Signature
from replay_core.spec.tree import describe
from replay_core.spec.views import Hindsight, View
from replay_core.storage.batches.columns import shapes_in
from replay_core.storage.batches.reading import ColumnBlock, assemble, finish, split
from replay_core.waiting import Deadline

Info = SampleInfo | MixedInfo


def info_of(lines: np.ndarray, weights: np.ndarray | None = None) -> SampleInfo:
    """A batch's `info`, out of the matrix that a service gives. By default all weights are 1."""
    floats = lines.view(np.float64)
    if weights is None:
        weights = np.ones(lines.shape[1], np.float32)
    return SampleInfo(lines[KEY], floats[PROBABILITY], weights, floats[PRIORITY], lines[TIMES], lines[SIZE])


def declared_by(client: ClientState, tables: Sequence[str], view: View | None, deadline: Deadline) -> list[Signature]:
    """The signatures that say which fields of a packed batch are `Ragged`. A view has a signature of its own."""
    if view is not None:
        return []
    signatures = [client.rules(table, deadline).signature for table in tables]
    return [signature for signature in signatures if signature and signature.ragged]


def stack(
    info: Info,
    blocks: Sequence[ColumnBlock],
    view: View | None,
    shape: tuple[int, ...] = (),
    declared: Sequence[Signature] | None = None,
    pad: bool = True,
) -> Batch:
    """The blocks as a batch of arrays. A `shape` of several axes takes the place of the rows'.

    With what is `declared`, the batch is packed. Otherwise it is padded or, without `pad`, must need no padding.
    """
    block = blocks[0]
    if len(blocks) > 1 or block.rows is not None or not block.is_plain:
        block = join(info, blocks, pad or declared is not None)
    if view is not None and isinstance(view, Hindsight):
        block = with_new_goals(block, view)
    if declared is not None:
        block = finish(block, True, declared)
    elif not block.is_plain:
        block = finish(block)
    arrays = block.arrays
    if len(shape) > 1:
        info = tuple.__new__(type(info), [column.reshape(shape) for column in info])
        arrays = [
            regroup(array, shape) if type(array) is Ragged else array.reshape(shape + array.shape[1:])
            for array in arrays
        ]
    return tuple.__new__(Batch, (info, block.signature.nest(arrays)))


def as_list(info: Info, blocks: Sequence[ColumnBlock], view: View | None = None) -> Batch:
    """The blocks as a batch whose data is a list of items."""
    if isinstance(view, Hindsight):
        blocks = [with_new_goals(block, view) for block in blocks]
    return Batch(info, split(blocks, len(info.key)))


def join(info: Info, blocks: Sequence[ColumnBlock], pad: bool = True) -> ColumnBlock:
    """The blocks as one. Items that can't be stacked may have been used up, so they go with the error."""
    try:
        block = assemble(blocks, len(info.key))
        if not (pad or block.is_plain):
            check_unpadded(block)
        return block
    except SignatureError as error:
        error.items = as_list(info, blocks)
        raise


def check_unpadded(block: ColumnBlock) -> None:
    """Refuse a block whose items differ in shape."""
    for name, column in zip(block.signature.names, block.arrays):
        if len(shapes := sorted(shapes_in(column))) > 1:
            raise SignatureError(
                f"items that differ cannot share a batch: {describe(name)} has shapes {shapes[0]} and {shapes[-1]}"
            )
