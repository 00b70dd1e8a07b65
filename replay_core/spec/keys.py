"""Keys and priorities as users give them, checked and made into flat arrays."""

import math
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_BATCH_ROWS, MIN_KEY
from replay_core.spec.arrays import to_numpy


def keys_as_given(keys: Any) -> np.ndarray:
    """The keys as an array of their own shape and dtype. Too many are refused before any is copied."""
    if type(keys) is not np.ndarray:
        if isinstance(keys, (range, list, tuple)) and keys[MAX_BATCH_ROWS : MAX_BATCH_ROWS + 1]:
            raise InvalidInputError(f"one call takes up to {MAX_BATCH_ROWS} keys, got a longer {type(keys).__name__}")
        keys = to_numpy(keys, "keys")
    if keys.size > MAX_BATCH_ROWS and (count := keys.size // 2 if _is_in_words(keys) else keys.size) > MAX_BATCH_ROWS:
        raise InvalidInputError(f"one call takes up to {MAX_BATCH_ROWS} keys, got {count}")
    return keys


def _is_in_words(keys: np.ndarray) -> bool:
    return keys.dtype == np.uint32 and keys.shape[-1:] == (2,)


def as_keys(keys: Any) -> np.ndarray:
    """A new flat int64 array. `uint32[..., 2]` holds each key as its high and its low word."""
    array = keys_as_given(keys)
    if array.dtype != np.int64:
        if _is_in_words(array):
            array = (array[..., 0].astype(np.int64) << 32) | array[..., 1]
        elif array.dtype.kind not in "iu" and array.size:
            raise InvalidInputError(f"keys must be integers, got dtype {array.dtype}")
    flat = array.astype(np.int64, order="C").reshape(-1)
    if flat.size and flat[at := flat.argmin()] < MIN_KEY:
        raise InvalidInputError(
            f"keys[{at}] is {flat[at]}, but every key is at least 2**32: was it truncated to 32 bits on the way?"
        )
    return flat


def as_priorities(priorities: Any, count: int) -> np.ndarray:
    """A new float64 array of `count` priorities. One number stands for all."""
    array = to_numpy(priorities, "priorities")
    if array.dtype.kind not in "fiubV" or array.dtype.names:
        raise InvalidInputError(f"priorities must be real numbers, got dtype {array.dtype}")
    if array.ndim and array.size != count:
        raise InvalidInputError(f"got {array.size} priorities (shape {array.shape}) for {count} items")
    flat = array.astype(np.float64, order="C").reshape(-1)
    check_priorities(flat)
    return flat if array.ndim else np.full(count, flat[0])


def as_update(keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Flat keys and their priorities. A transposed array has the right size, and would mispair them silently."""
    keys = keys_as_given(keys)
    priorities = to_numpy(priorities, "priorities")
    flat = as_keys(keys)
    if priorities.ndim > 1:
        shape = keys.shape if keys.size == len(flat) else keys.shape[:-1]
        key_axes = [length for length in shape if length != 1]
        priority_axes = [length for length in priorities.shape if length != 1]
        if len(key_axes) > 1 and len(priority_axes) > 1 and key_axes != priority_axes:
            raise InvalidInputError(f"the priorities have shape {priorities.shape}, but the keys {shape}")
    return flat, as_priorities(priorities, len(flat))


def check_priorities(priorities: np.ndarray, largest: float = math.inf) -> None:
    # argmin and argmax stop at a NaN, and cost a fraction of min and max on a batch.
    if priorities.size and not (priorities[priorities.argmin()] >= 0 and priorities[priorities.argmax()] < largest):
        at = int(np.argmin((priorities >= 0) & (priorities < largest)))
        rule = "finite and not negative" if largest == math.inf else f"from 0 to below {largest:.3g} in this table"
        raise InvalidInputError(f"priorities[{at}] is {priorities[at]}: a priority must be {rule}")
