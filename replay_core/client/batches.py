"""Making the batch that users see out of what a service returned."""

from collections.abc import Sequence

import numpy as np

from replay_core.batch import Batch, SampleInfo
from replay_core.engine.calls import NO_PRIORITIES, Drawn
from replay_core.errors import InvalidInputError
from replay_core.kernels.sampling import KEY, PRIORITY, PROBABILITY, SIZE, TIMES, importance
from replay_core.storage.reading import Block, assemble


def wants_floor(normalize: str) -> bool:
    if normalize not in ("batch", "table"):
        raise InvalidInputError(f"normalize must be 'batch' or 'table', got {normalize!r}")
    return normalize == "table"


def floors_of(drawn: Drawn) -> np.ndarray:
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


def stack(info: SampleInfo, blocks: Sequence[Block]) -> Batch:
    block = assemble(blocks, len(info.key))
    return Batch(info, block.signature.nest(block.arrays))


def reshape(batch: Batch, block: Block, shape: tuple[int, ...]) -> Batch:
    """The batch with `shape` in place of its axis of rows. `block` holds its data."""
    info = type(batch.info)._make(column.reshape(shape) for column in batch.info)
    return Batch(info, block.signature.nest([array.reshape(shape + array.shape[1:]) for array in block.arrays]))
