"""What the datasets and `TFClient` share.

Each of their public modules imports `replay_tf` first, which names the extra if TensorFlow is missing. Besides, after
`install()`, importing TensorFlow imports the patches and all that they use, so none of that may be half imported.
"""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_reverb._specs import dtype_of
from replay_reverb.client import Client


def text_of(value: Any) -> str:
    """A scalar string as it arrives in a Python op."""
    text = np.asarray(value, object).item()
    if isinstance(text, bytes):
        return text.decode()
    return str(text)


def client_of(address: Any) -> Client:
    """The client that all ops and datasets of an address share, since they have no `close`."""
    return _shared_client(text_of(address), os.getpid())


@functools.lru_cache(maxsize=32)
def _shared_client(address: str, process: int) -> Client:
    return Client(address)


def placeholder(dtype: Any, row_shape: Sequence[int | None] = ()) -> np.ndarray:
    """What a Python op returns in place of a result that nothing will read: no rows."""
    return np.empty((0, *(size or 0 for size in row_shape)), dtype_of(dtype))


def fail_if_absent(absent: Any, table: Any) -> Any:
    """A tensor that raises `tf.errors.NotFoundError`, as Reverb's ops do for an unknown table, if `absent` is true.

    A Python op can't raise that type, but destroying a resource does, if its container is absent. The error names that.
    """
    if tf.is_tensor(table):
        table = tf.get_static_value(table)
    name = "replay_table"
    if table is not None:
        name += "/" + re.sub(r"[^A-Za-z0-9_.-]", "_", text_of(table))

    def fail() -> Any:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=(), container=name, shared_name="table")
        with tf.control_dependencies([tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=False)]):
            return tf.constant(True)

    return tf.cond(absent, fail, lambda: tf.constant(False))
