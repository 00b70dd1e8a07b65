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


def _flat_keys(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.int64:
        if _is_in_words(array):
            array = (array[..., 0].astype(np.int64) << 32) | array[..., 1]
        elif array.dtype.kind not in "iu" and array.size:
            raise InvalidInputError(f"keys must be integers, got dtype {array.dtype}")
    return array.astype(np.int64, order="C").reshape(-1)


def _check_keys(flat: np.ndarray) -> np.ndarray:
    if flat.size and flat[at := flat.argmin()] < MIN_KEY:
        raise InvalidInputError(
            f"keys[{at}] is {flat[at]}, but every key is at least 2**32: was it truncated to 32 bits on the way?"
        )
    return flat


def as_keys(keys: Any) -> np.ndarray:
    """The keys as a new flat int64 array. `uint32[..., 2]` holds each key as its high and its low word."""
    return _check_keys(_flat_keys(keys_as_given(keys)))


def as_places(at: Any) -> np.ndarray:
    """The `at=` of `keys` as an int64 array of the same shape."""
    places = keys_as_given(at)
    if places.dtype.kind not in "iu" and places.size:
        raise InvalidInputError(f"at= takes integers, the places of keys from the oldest on, got dtype {places.dtype}")
    return np.asarray(places, np.int64, order="C")


def check_places(places: np.ndarray, count: int) -> np.ndarray:
    """Places among `count` keys, where a negative one counts from the end."""
    if not len(places):
        return places
    lowest = places[places.argmin()]
    highest = places[places.argmax()]
    if lowest < -count or highest >= count:
        raise InvalidInputError(
            f"at= has the place {highest if highest >= count else lowest}, but there are {count} keys"
        )
    return places if lowest >= 0 else places % count


def _flat_priorities(priorities: Any, count: int) -> np.ndarray:
    array = to_numpy(priorities, "priorities")
    if array.dtype.kind not in "fiubV" or array.dtype.names:
        raise InvalidInputError(f"priorities must be real numbers, got dtype {array.dtype}")
    if array.ndim and array.size != count:
        raise InvalidInputError(f"got {array.size} priorities (shape {array.shape}) for {count} items")
    return array.astype(np.float64, order="C").reshape(-1) if array.ndim else np.full(count, array, np.float64)


def as_priorities(priorities: Any, count: int) -> np.ndarray:
    """A new float64 array of `count` priorities. One number stands for all."""
    flat = _flat_priorities(priorities, count)
    check_priorities(flat)
    return flat


def as_update(keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Flat keys and their priorities. Key 0, which stands for a window's padding, is left out whatever its priority."""
    keys = keys_as_given(keys)
    priorities = to_numpy(priorities, "priorities")
    flat = _flat_keys(keys)
    if priorities.ndim > 1:  # a transposed array has the right size, and would mispair them silently
        shape = keys.shape if keys.size == len(flat) else keys.shape[:-1]
        key_axes = [length for length in shape if length != 1]
        priority_axes = [length for length in priorities.shape if length != 1]
        if len(key_axes) > 1 and len(priority_axes) > 1 and key_axes != priority_axes:
            raise InvalidInputError(f"the priorities have shape {priorities.shape}, but the keys {shape}")
    values = _flat_priorities(priorities, len(flat))
    if not flat.size or flat[flat.argmin()] >= MIN_KEY:
        check_priorities(values)
        return flat, values
    is_step = flat != 0 if keys.itemsize == 8 or _is_in_words(keys) else np.ones(len(flat), bool)
    _check_keys(np.where(is_step, flat, MIN_KEY))
    check_priorities(np.where(is_step, values, 0.0))
    return flat[is_step], values[is_step]


def check_priorities(priorities: np.ndarray, largest: float = math.inf) -> None:
    # argmin and argmax stop at a NaN, and cost a fraction of min and max on a batch.
    if priorities.size and not (priorities[priorities.argmin()] >= 0 and priorities[priorities.argmax()] < largest):
        at = int(np.argmin((priorities >= 0) & (priorities < largest)))
        rule = "finite and not negative" if largest == math.inf else f"from 0 to below {largest:.3g} in this table"
        raise InvalidInputError(f"priorities[{at}] is {priorities[at]}: a priority must be {rule}")
