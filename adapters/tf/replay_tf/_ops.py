"""Sampling and updating as ops. They are stateful, so a `tf.function` runs them in the order written."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import replay_core as rc
from replay_tf import interrupts
from replay_tf._clients import Service, as_client
from replay_tf._reads import Reads
from replay_tf._spec import BatchSpec, find_signature, map_leaves, to_tensor


@tf.autograph.experimental.do_not_convert
def sample(
    client: Service,
    table: str | Mapping[str, float],
    batch_size: int | Sequence[int] | None = None,
    *,
    beta: Any = 0.4,
    normalize: str = "batch",
    timeout: float | None = None,
    signature: Any = None,
) -> rc.Batch:
    """Draw a `Batch` of tensors, eagerly or in a graph. Blocks until the limiter admits it.

    `table` and `batch_size` are as in `Client.loader`, and `beta` may be a tensor or a variable. A graph that is
    traced before the table has a signature needs `signature`.
    """
    if callable(beta):
        raise rc.InvalidInputError("an op has no batch count: give beta as a number, a tensor or a variable")
    service = as_client(client)
    options: dict[str, Any] = {"normalize": normalize, "timeout": timeout}
    if tf.executing_eagerly():
        options["beta"] = float(beta) if tf.is_tensor(beta) else beta
        if isinstance(table, str) and isinstance(batch_size, int):
            return map_leaves(to_tensor, service.sample(table, batch_size, **options))
        with service.loader(table, batch_size, prefetch=False, **options) as once:
            return map_leaves(to_tensor, next(once))

    given = threading.local()  # one graph may be run by several threads, each with its own beta
    exponent = (lambda step: given.beta) if tf.is_tensor(beta) else beta
    loader = service.loader(table, batch_size, beta=exponent, prefetch=False, **options)
    signature = find_signature(service, loader.tables, signature, timeout)
    spec = BatchSpec(signature, loader.batch_shape, isinstance(table, Mapping))
    reads = Reads(loader, spec)
    interrupts.arm()

    def run(value: np.ndarray) -> tuple[np.ndarray, ...]:
        given.beta = float(value)
        return next(reads)

    return spec.nest(tf.numpy_function(run, [beta if tf.is_tensor(beta) else 0.0], spec.dtypes, name="replay_sample"))


@tf.autograph.experimental.do_not_convert
def update_priorities(
    client: Service, table: str | Iterable[str], keys: Any, priorities: Any, *, timeout: float | None = None
) -> tf.Tensor:
    """Set priorities, eagerly or in a graph, and return how many keys were live. Blocks until the table has them.

    For a mixed batch, `table` is the mix or a list of its names; each key goes to its own table.
    """
    service = as_client(client)
    tables: list[Any] = [table] if isinstance(table, str) or not isinstance(table, Iterable) else list(table)

    def update(keys: Any, priorities: Any) -> np.int64:
        return np.int64(sum(service.update_priorities(name, keys, priorities, timeout=timeout) for name in tables))

    if tf.executing_eagerly():
        return tf.convert_to_tensor(update(keys, priorities))
    interrupts.arm()
    live = tf.numpy_function(
        lambda *arrays: interrupts.interruptibly(update, *arrays),
        [_as_operand(keys), _as_operand(priorities)],
        tf.int64,
        name="replay_update_priorities",
    )
    live.set_shape(())
    return live


def _as_operand(value: Any) -> tf.Tensor:
    """Python numbers go through NumPy, since TensorFlow would round them to 32 bits."""
    has_tensors = any(map(tf.is_tensor, tf.nest.flatten(value)))
    return tf.convert_to_tensor(value if has_tensors else np.asarray(value))
