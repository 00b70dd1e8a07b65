"""What the datasets and `TFClient` share. Only they import this module, and with it TensorFlow."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        'Reverb\'s datasets and TFClient need TensorFlow: pip install "replay-core[tf]"', name="tensorflow"
    ) from None

from replay_reverb._specs import TEXT, dtype_of
from replay_reverb.client import Client

# A process has one signal wakeup descriptor, so the two TensorFlow adapters must share its watcher.
from replay_tf import _interrupts as interrupts

__all__ = ["client_of", "fail_if_absent", "interrupts", "placeholder", "text_of", "tf", "unconverted"]

unconverted: Callable[[Any], Any] = tf.autograph.experimental.do_not_convert


def text_of(value: Any) -> str:
    """A scalar string as it arrives in a Python op."""
    text = np.asarray(value, object).item()
    return text.decode() if isinstance(text, bytes) else str(text)


def client_of(address: Any) -> Client:
    """Ops and datasets have no `close`, so those that name one address share a client."""
    return _shared_client(text_of(address), os.getpid())


@functools.lru_cache(maxsize=32)
def _shared_client(address: str, process: int) -> Client:
    return Client(address)


def placeholder(dtype: Any) -> np.ndarray[Any, Any]:
    """What a Python op returns in place of a result that nothing will read."""
    found = dtype_of(dtype)
    return np.array(b"", object) if found == TEXT else np.zeros((), found)


def fail_if_absent(absent: Any, table: Any) -> Any:
    """A tensor that raises `tf.errors.NotFoundError`, as Reverb's ops do for an unknown table, if `absent` is true.

    A Python op can't raise that type, but destroying a resource does, if its container is absent. The error names that.
    """
    known = tf.get_static_value(table) if tf.is_tensor(table) else table
    name = "replay_table" if known is None else "replay_table/" + re.sub(r"[^A-Za-z0-9_.-]", "_", text_of(known))

    def fail() -> Any:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=(), container=name, shared_name="table")
        with tf.control_dependencies([tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=False)]):
            return tf.constant(True)

    return tf.cond(absent, fail, lambda: tf.constant(False))
