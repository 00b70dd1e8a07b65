"""The client's calls as ops. They are stateful, so a `tf.function` runs them in the order written."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_core.loader.loader import next_batch
from replay_tf import interrupts
from replay_tf._autograph import unconverted
from replay_tf._clients import Service, as_client
from replay_tf._reads import Reads
from replay_tf._spec import BatchSpec, find_signature, map_leaves, to_tensor


@unconverted
def sample(
    client: Service,
    table: str | Mapping[str, float],
    batch_size: int | Sequence[int] | None = None,
    *,
    beta: Any = 0.4,
    normalize: str = "batch",
    timeout: float | None = None,
    signature: Any = None,
    lease: float | None = None,
    view: rc.View | None = None,
    packed: bool = False,
) -> rc.Batch:
    """Draw a `Batch` of tensors, eagerly or in a graph. Blocks until the limiter admits it.

    `table` and `batch_size` are as in `Client.loader`, and `beta` may be a tensor or a variable. A graph that is
    traced before the table has a signature needs `signature`. With `lease`, the items go back to their queue after that
    many seconds unless `ack` is given their keys. With `packed`, a field whose length may vary is a `tf.RaggedTensor`.
    """
    if callable(beta):
        raise rc.InvalidInputError("an op has no batch count: give beta as a number, a tensor or a variable")
    if callable(view):
        raise rc.InvalidInputError("an op has no batch count: give one view, or use replay_dataset for a schedule")
    service = as_client(client)
    open_loader = functools.partial(
        service.loader,
        table,
        batch_size,
        normalize=normalize,
        prefetch=False,
        timeout=timeout,
        lease=lease,
        view=view,
        packed=packed,
    )
    if tf.executing_eagerly():
        if tf.is_tensor(beta):
            beta = float(beta)
        return hand_over(_sample_eagerly, open_loader(beta=beta))

    _refuse_xla("sample")
    given = threading.local()  # one graph may be run by several threads, each with its own beta
    if tf.is_tensor(beta):
        loader = open_loader(beta=lambda step: given.beta)
    else:
        loader = open_loader(beta=beta)
    signature = find_signature(service, loader.tables, signature, view, timeout)
    spec = BatchSpec(signature, loader.batch_shape, isinstance(table, Mapping), packed)
    reads = Reads(loader, spec)
    interrupts.arm()

    def run(value: np.ndarray) -> tuple[np.ndarray, ...]:
        given.beta = float(value)
        return next(reads)

    return spec.nest(tf.numpy_function(run, [beta], spec.dtypes, name="replay_sample"))


def _sample_eagerly(handover: Handover, loader: rc.Loader) -> rc.Batch:
    with loader:
        return map_leaves(to_tensor, next_batch(handover, loader))


@unconverted
def update_priorities(
    client: Service, table: str | Iterable[str], keys: Any, priorities: Any, *, timeout: float | None = None
) -> tf.Tensor:
    """Set priorities, eagerly or in a graph, and return how many keys were live. Blocks until the table has them.

    For a mixed batch, `table` is the mix or a list of its names; each key goes to its own table.
    """
    call = functools.partial(as_client(client).update_priorities, timeout=timeout)
    return _count_over_tables(call, table, [keys, priorities], "update_priorities")


@unconverted
def update(
    client: Service,
    table: str | Iterable[str],
    keys: Any,
    values: Any,
    *,
    view: rc.View | None = None,
    mask: Any = None,
    timeout: float | None = None,
) -> tf.Tensor:
    """Write fields back, as `Client.update` does, eagerly or in a graph. Returns how many keys were live."""
    service = as_client(client)
    nests = (values, () if mask is None else mask)

    def write(name: str, keys: Any, *leaves: Any) -> int:
        own_values, own_mask = tf.nest.pack_sequence_as(nests, leaves)
        return service.update(
            name, keys, own_values, view=view, mask=None if mask is None else own_mask, timeout=timeout
        )

    return _count_over_tables(write, table, [keys, *tf.nest.flatten(nests)], "update")


@unconverted
def ack(client: Service, table: str | Iterable[str], keys: Any, *, timeout: float | None = None) -> tf.Tensor:
    """End the leases of items that have been dealt with, and return how many of the keys were leased.

    It runs eagerly or in a graph, and blocks until the table has heard. `table` is as for `update_priorities`.
    """
    call = functools.partial(as_client(client).ack, timeout=timeout)
    return _count_over_tables(call, table, [keys], "ack")


@unconverted
def nack(client: Service, table: str | Iterable[str], keys: Any, *, timeout: float | None = None) -> tf.Tensor:
    """Put items back in their place, and return how many of the keys this client still held. It runs as `ack`."""
    call = functools.partial(as_client(client).nack, timeout=timeout)
    return _count_over_tables(call, table, [keys], "nack")


@unconverted
def renew(
    client: Service, table: str | Iterable[str], keys: Any, *, lease: float, timeout: float | None = None
) -> tf.Tensor:
    """Let leases end `lease` seconds from now, and return how many this client still held. It runs as `ack`."""
    call = functools.partial(as_client(client).renew, lease=lease, timeout=timeout)
    return _count_over_tables(call, table, [keys], "renew")


def _count_over_tables(
    call: Callable[..., int], table: str | Iterable[str], operands: list[Any], op_name: str
) -> tf.Tensor:
    """The sum of `call(name, *operands)` over the tables, as a scalar tensor."""
    names: list[Any] = [table]  # the client refuses what is not a name
    if isinstance(table, Iterable) and not isinstance(table, str):
        names = list(table)

    def count(*values: Any) -> np.int64:
        return np.int64(sum(call(name, *values) for name in names))

    if tf.executing_eagerly():
        return tf.convert_to_tensor(count(*operands))
    _refuse_xla(op_name)
    interrupts.arm()
    run = functools.partial(interrupts.interruptibly, count)
    tensors = [_as_operand(operand) for operand in operands]
    total = tf.numpy_function(run, tensors, tf.int64, name=f"replay_{op_name}")
    total.set_shape(())
    return total


def _refuse_xla(op_name: str) -> None:
    """XLA's own error comes only when the graph first runs, and names neither the call nor a cure."""
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise rc.InvalidInputError(
            f"replay_tf.{op_name} calls Python, which XLA cannot compile: call it outside the function that has "
            "jit_compile=True. Keras sets that by itself when it sees a GPU, so pass jit_compile=False to model.compile"
        )


def _as_operand(value: Any) -> tf.Tensor:
    """Python numbers go through NumPy, since TensorFlow would round them to 32 bits."""
    if not any(map(tf.is_tensor, tf.nest.flatten(value))):
        value = np.asarray(value)
    return tf.convert_to_tensor(value)
