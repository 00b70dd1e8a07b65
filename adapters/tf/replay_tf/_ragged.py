"""A `Ragged` as the plain arrays that an op can return, and those as a `tf.RaggedTensor`.

A shape here is that of a field in a batch. Its first axis is never ragged, even if it is None.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import replay_core as rc


def _split_shape(shape: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The axes before the first ragged one, and the shape of the values."""
    axis = shape.index(None, 1)
    return shape[:axis], shape[axis:]


def component_specs(shape: tuple[Any, ...], dtype: tf.DType) -> list[tf.TensorSpec]:
    """The specs of a field's components: the row splits of each level, and then the values."""
    if None not in shape[1:]:
        return [tf.TensorSpec(shape, dtype)]
    lead, inner = _split_shape(shape)
    splits = tf.TensorSpec([None if None in lead else math.prod(lead) + 1], tf.int64)
    return [splits, *component_specs(inner, dtype)]


def components(value: Any, shape: tuple[Any, ...], name: str) -> list[np.ndarray]:
    """The arrays that `component_specs` describes.

    An array may stand where the shape is ragged, as when a flexible table's items are of one length.
    """
    is_ragged = isinstance(value, rc.Ragged)
    if None not in shape[1:] and not is_ragged:
        return [value]
    if is_ragged and (None not in shape[1:] or value.offsets.ndim != shape.index(None, 1)):
        raise rc.SignatureError(f"{name} is ragged with shape {value.shape}, but the signature makes it {shape}")
    lead, inner = _split_shape(shape)
    if is_ragged:
        values = value.values
        splits = np.append(value.offsets[..., :-1], len(values))
    else:
        rows = math.prod(value.shape[: len(lead)])
        length, *entry = value.shape[len(lead) :]
        values = value.reshape(rows * length, *entry)
        splits = length * np.arange(rows + 1)
    return [splits.astype(np.int64), *components(values, inner, name)]


def from_components(tensors: Iterator[tf.Tensor], shape: tuple[Any, ...]) -> Any:
    """Takes one field's components from `tensors`, and makes a tensor or a ragged tensor of them."""
    first = next(tensors)
    if None not in shape[1:]:
        return first
    lead, inner = _split_shape(shape)
    ragged = tf.RaggedTensor.from_row_splits(from_components(tensors, inner), first, validate=False)
    for length in reversed(lead[1:]):
        ragged = tf.RaggedTensor.from_uniform_row_length(ragged, length, validate=False)
    return ragged
