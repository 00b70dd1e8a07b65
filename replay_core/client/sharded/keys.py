"""Keys over shards. A key's top bits are its shard's position in the list of addresses."""

from itertools import pairwise

import numpy as np

from replay_core.limits import SHARD_SHIFT


def tag(keys: np.ndarray, shard: int | np.ndarray) -> np.ndarray:
    return keys | (shard << SHARD_SHIFT)


def untag(keys: np.ndarray) -> np.ndarray:
    return keys & ((1 << SHARD_SHIFT) - 1)


def by_shard(keys: np.ndarray, count: int) -> dict[int, np.ndarray]:
    """The positions of each shard's keys."""
    order, spans = sort_by_shard(keys, count)
    return {shard: order[span] for shard, span in spans.items()}


def sort_by_shard(keys: np.ndarray, count: int) -> tuple[np.ndarray, dict[int, slice]]:
    """The keys' positions, shard by shard and otherwise in order, and each shard's part of those."""
    shards = (keys >> SHARD_SHIFT).astype(np.int8)
    order = shards.argsort(kind="stable")
    bounds = shards[order].searchsorted(np.arange(count + 1)).tolist()
    return order, {shard: slice(start, end) for shard, (start, end) in enumerate(pairwise(bounds)) if start < end}
