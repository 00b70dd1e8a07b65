"""Making the batch that users see out of what a service returned."""

from collections.abc import Sequence

import numpy as np

from replay_core.client.views import finish_block
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.protocol.calls import NO_PRIORITIES, SampleResult
from replay_core.protocol.sample_info import KEY, PRIORITY, PROBABILITY, SIZE, TIMES, importance
from replay_core.spec.batch import Batch, MixedInfo, SampleInfo
from replay_core.spec.tree import describe
from replay_core.spec.views import View
from replay_core.storage.reading import Block, assemble, split


def wants_floor(normalize: str) -> bool:
    if normalize not in ("batch", "table"):
        raise InvalidInputError(f"normalize must be 'batch' or 'table', got {normalize!r}")
    return normalize == "table"


def floors_of(drawn: SampleResult) -> np.ndarray:
    """What each row's weight is normalised by under `normalize="table"`."""
    return np.full(drawn.info.shape[1], drawn.floor or np.inf)


def weights_of(info: np.ndarray, beta: float, group: int, floors: np.ndarray = NO_PRIORITIES) -> np.ndarray:
    weights = np.empty(info.shape[1], np.float32)
    importance(info, beta, group, floors, weights)
    return weights


def info_of(info: np.ndarray, weights: np.ndarray | None = None) -> SampleInfo:
    floats = info.view(np.float64)
    if weights is None:
        weights = np.ones(info.shape[1], np.float32)
    return SampleInfo(info[KEY], floats[PROBABILITY], weights, floats[PRIORITY], info[TIMES], info[SIZE])


def stack(info: SampleInfo, blocks: Sequence[Block], pad: bool = True, view: View | None = None) -> Batch:
    block = finish_block(join(info, blocks, pad), view)
    return Batch(info, block.signature.nest(block.arrays))


def join(info: SampleInfo | MixedInfo, blocks: Sequence[Block], pad: bool = True) -> Block:
    """The blocks as one. Items that can't be stacked may have been used up, so they go with the error."""
    try:
        if not pad:
            _check_unpadded(blocks)
        return assemble(blocks, len(info.key))
    except SignatureError as error:
        error.items = Batch(info, split(blocks, len(info.key)))
        raise


def _check_unpadded(blocks: Sequence[Block]) -> None:
    if len(blocks) == 1 and not blocks[0].lengths:
        return
    shapes: dict[str, tuple[int, ...]] = {}
    for block in filter(len, blocks):
        for index, (name, array) in enumerate(zip(block.signature.names, block.arrays)):
            longest = shortest = array.shape[1:]
            if index in block.lengths:
                shortest = (int(block.lengths[index].min()), *longest[1:])
            if (first := shapes.setdefault(name, longest)) != (other := shortest if first == longest else longest):
                raise SignatureError(
                    f"items that differ cannot share a batch: {describe(name)} has shapes {first} and {other}"
                )


def reshape(batch: Batch, block: Block, shape: tuple[int, ...]) -> Batch:
    """The batch with `shape` in place of its axis of rows. `block` holds its data."""
    info = type(batch.info)._make(column.reshape(shape) for column in batch.info)
    return Batch(info, block.signature.nest([array.reshape(shape + array.shape[1:]) for array in block.arrays]))
