"""The client's calls as TensorFlow ops."""

import replay_tf  # noqa: F401 (see `_tensorflow`)

# isort: split
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

import replay_core as rc
from replay_core import interrupts
from replay_reverb._items import INFO_FIELDS, as_rows
from replay_reverb._specs import describe, dtype_of
from replay_reverb._tensorflow import client_of, fail_if_absent, placeholder, text_of
from replay_reverb.replay_sample import ReplaySample, SampleInfo
from replay_tf.autograph import unconverted


class TFClient:
    """Stateful ops that sample, insert and update, eagerly or in a graph. `shared_name` has no effect."""

    def __init__(self, server_address: str, shared_name: str | None = None, name: str = "reverb") -> None:
        self._server_address = server_address
        self._name = name

    @property
    def server_address(self) -> str:
        """The "host:port" that it was given."""
        return self._server_address

    @unconverted
    def sample(self, table: Any, data_dtypes: Any, name: str | None = None) -> ReplaySample:
        """The first step of one item, nested like `data_dtypes`. Blocks while the limiter holds samples."""
        dtypes = [tf.as_dtype(dtype) for dtype in tree.flatten(data_dtypes)]

        def draw(table: Any) -> Any:
            return client_of(self._server_address)._native.sample(text_of(table), 1, convert=first_step)

        def first_step(batch: rc.Batch) -> Any:
            step = [field[0, ...] for field in as_rows(batch, timesteps=True)]
            if [column.dtype for column in step[INFO_FIELDS:]] != list(map(dtype_of, dtypes)):
                found = ", ".join(describe(column.shape, column.dtype) for column in step[INFO_FIELDS:])
                raise ValueError(f"data_dtypes are {[dtype.name for dtype in dtypes]}, but the item has {found}")
            return step

        inputs = [tf.convert_to_tensor(table, tf.string)]
        tensors = _run(draw, inputs, [*SampleInfo.tf_dtypes(), *dtypes], table, name or f"{self._name}_sample")
        info = SampleInfo(*(tf.ensure_shape(tensor, ()) for tensor in tensors[:INFO_FIELDS]))
        return ReplaySample(info, tree.unflatten_as(data_dtypes, tensors[INFO_FIELDS:]))

    @unconverted
    def insert(self, data: Sequence[Any], tables: Any, priorities: Any, name: str | None = None) -> Any:
        """Inserts `data`, as an item of one step, into `tables[i]` with `priorities[i]`. Blocks until it is in."""
        for label, tensor, dtype in (("tables", tables, tf.string), ("priorities", priorities, tf.float64)):
            if tensor.dtype != dtype or tensor.shape.rank != 1:
                raise ValueError(f"{label} must be a {dtype.name} tensor of rank 1, not {tensor!r}")
        if not tables.shape.is_compatible_with(priorities.shape):
            raise ValueError(f"tables has shape {tables.shape}, but priorities has {priorities.shape}")

        def insert(tables: Any, priorities: Any, *step: Any) -> list[Any]:
            targets = list(zip(map(text_of, tables), priorities.tolist(), strict=True))
            client_of(self._server_address)._insert(step, targets)
            return []

        inputs = [tables, priorities, *map(tf.convert_to_tensor, data)]
        return _run(insert, inputs, [], None, name or f"{self._name}_insert")

    @unconverted
    def update_priorities(self, table: Any, keys: Any, priorities: Any, name: str | None = None) -> Any:
        """Sets the priorities of `keys`, which are uint64. Unknown keys are skipped."""

        def update(table: Any, keys: Any, priorities: Any) -> list[Any]:
            if np.shape(keys) != np.shape(priorities):
                raise ValueError(f"keys have shape {np.shape(keys)}, but priorities have {np.shape(priorities)}")
            client_of(self._server_address)._update(text_of(table), keys, priorities)
            return []

        inputs = list(map(tf.convert_to_tensor, (table, keys, priorities), (tf.string, tf.uint64, tf.float64)))
        return _run(update, inputs, [], table, name or f"{self._name}_update_priorities")


def _run(function: Callable[..., list[Any]], inputs: list[Any], dtypes: list[Any], table: Any, name: str) -> Any:
    """Applies a NumPy function as an op with Reverb's error types. Without `dtypes`, the result is the op."""
    if tf.executing_eagerly():
        try:
            arrays = function(*(tensor.numpy() for tensor in inputs))
        except rc.NotFoundError as error:
            raise tf.errors.NotFoundError(None, None, str(error)) from error
        except ValueError as error:
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error
        return list(map(tf.convert_to_tensor, arrays, dtypes)) or None

    def call(*arrays: Any) -> list[Any]:
        try:
            return [np.False_, *interrupts.interruptibly(function, *arrays)]
        except rc.NotFoundError:
            return [np.True_, *map(placeholder, dtypes)]

    interrupts.arm()
    with tf.name_scope(name):
        absent, *tensors = tf.nest.flatten(tf.numpy_function(call, inputs, [tf.bool, *dtypes]))
        with tf.control_dependencies([fail_if_absent(tf.reshape(absent, ()), table)]):
            return [tf.identity(tensor) for tensor in tensors] or tf.no_op()
