"""Comparing each row's `next_obs` with the next row's `obs`. A table stores only one of the two."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_core.datasets.columns import is_ragged, leaves_of
from replay_core.jit import Array, ReadOnlyBytes, kernel
from replay_core.jit.memory import are_equal
from replay_core.spec.arrays import as_bytes
from replay_core.spec.images import is_image

_FLOATS = "fV"  # kinds of dtype; bfloat16 is of the second
_FLOAT32_ROUNDING = 2.5e-7  # of a value
_NOISE_OF_A_MOVE = 0.01  # of the largest change from a row's obs to its next_obs
_NOISE_OF_AN_IMAGE = 1 / 16  # of the brightest value


def find_jumps(rows: Mapping[str, Any], among: np.ndarray, allow_noise: bool = False) -> np.ndarray:
    """For each row but the last: whether it is `among` those asked for, and the next starts elsewhere than it ended.

    With `allow_noise`, a difference that rounding or a lossy codec explains is no jump.
    """
    jumps = np.zeros_like(among)
    following = leaves_of(rows["next_obs"])
    for name, obs in leaves_of(rows["obs"]).items():
        differs = differing_rows(obs[1:], following[name][:-1], among)
        if allow_noise and differs.any():
            index = np.flatnonzero(differs)
            differs[index] = ~_is_noise(obs, following[name], index)
        jumps |= differs
    return jumps


def _is_noise(obs: np.ndarray, next_obs: np.ndarray, index: np.ndarray) -> np.ndarray:
    """For each of these rows: whether its `next_obs` is so near the next row's `obs` that both show one state."""
    is_noise = np.zeros(len(index), bool)
    with np.errstate(all="ignore"):
        if obs.dtype.kind in _FLOATS:
            axes = tuple(range(1, obs.ndim))
            ends = next_obs[index]
            starts = obs[index + 1]
            moves = np.nan_to_num(abs(ends - obs[index]), posinf=0).max(axes, keepdims=True)
            is_near = abs(ends - starts) < _NOISE_OF_A_MOVE * moves + _FLOAT32_ROUNDING * abs(starts)
            is_noise |= (is_near | ~_unequal(ends, starts)).all(axes)
        if obs.dtype.kind in "uf" and is_image(obs.shape[1:], obs.dtype):
            tolerance = _NOISE_OF_AN_IMAGE * np.nan_to_num(obs.max(), posinf=0)
            is_noise |= [_differ_little(next_obs[row], obs[row + 1], tolerance) for row in index.tolist()]
    return is_noise


def _differ_little(image: np.ndarray, other: np.ndarray, tolerance: float) -> bool:
    """Whether the values that differ do so by at most `tolerance` on average.

    A codec changes many pixels a little. A move changes pixels a lot, though perhaps only a few.
    """
    errors = np.maximum(image, other) - np.minimum(image, other)
    return bool(errors.sum(dtype=np.float32) <= tolerance * np.count_nonzero(errors))


@kernel
def _clear_equal_rows(one: ReadOnlyBytes, other: ReadOnlyBytes, suspected: Array[bool]) -> None:
    size = len(one) // max(len(suspected), 1)
    for row in range(len(suspected)):
        if suspected[row] and are_equal(one.part(row * size, size), other.part(row * size, size)):
            suspected[row] = False


def differing_rows(one: np.ndarray, other: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each row: whether it is `among` those asked for, and the arrays differ in it."""
    differs = among.copy()
    if one.dtype == other.dtype and not one.dtype.hasobject:
        _clear_equal_rows(as_bytes(one), as_bytes(other), differs)
        if one.dtype.kind in "biu":  # which have only one form for each value
            return differs
    if differs.any():
        differs[differs] = _unequal(one[differs], other[differs]).any(axis=tuple(range(1, one.ndim)))
    return differs


def _unequal(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A flag for each value. Floats are compared in the coarser of their dtypes, and NaN equals NaN."""
    if is_ragged(one):
        pairs = zip(one.flat, other.flat)
        return np.reshape([a.shape != b.shape or _unequal(a, b).any() for a, b in pairs], one.shape)
    if one.dtype.kind in _FLOATS and other.dtype.kind in _FLOATS:
        coarser = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
        one = one.astype(coarser, copy=False)
        other = other.astype(coarser, copy=False)
    return (one != other) & ((one == one) | (other == other))
