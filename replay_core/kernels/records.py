"""The memory of a table, as kernels and `engine/table.py` share it."""

from typing import Any

import numpy as np

from replay_core.kernels.jit import inlined
from replay_core.kernels.memory import record_at, shift_right, state_type

UNIFORM, PRIORITIZED, FIFO, LIFO, MIN_HEAP, MAX_HEAP = range(6)
TOUCHED = 1024  # leaf blocks that a sum tree notes before it recomputes their parents

# Items live in slots from 1. Slot 0 closes the ring of `older` and `newer`. A free slot has key 0.
# A leased item is outside the ring and the selectors: its `older` is LEASED, and its `newer` is the lease's number.
# `size` counts the visible items, and `leased` the others.
# `chain` links a hash bucket, or the free or the dying slots. `version` is the table's version modulo 2**32.
ITEM = np.dtype(
    [("key", np.int64), ("priority", np.float64)]
    + [(name, np.int32) for name in ("chain", "version", "times", "head", "layout", "older", "newer")]
)
LEASED = -1
ITEM_BYTES = ITEM.itemsize
item_at = record_at(ITEM)

SelectorState, selector_at = state_type("SelectorState", "kind levels depth touched pending heap places", "exponent")
TableState, table_at = state_type(
    "TableState",
    "items high free_slot dying size buckets bucket_bits bounds bounds_depth sampler remover store plans uses "
    "nbytes version random max_size max_bytes max_times keeps_all draws_used leased indexes_number "
    "num_inserted num_sampled num_unique_sampled num_removed num_episodes num_deleted_episodes "
    "num_returned num_expired",
    "mass least",
)


@inlined
def random_unit(table: Any) -> float:
    """A float in [0, 1) from the table's SplitMix64 stream."""
    table.random += -0x61C8864680B583EB
    bits = table.random
    bits = (bits ^ shift_right(bits, 30)) * -0x40A7B892E31B1A47
    bits = (bits ^ shift_right(bits, 27)) * -0x6B2FB644ECCEEE15
    return shift_right(bits ^ shift_right(bits, 31), 11) * 2.0**-53
