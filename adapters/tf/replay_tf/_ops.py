"""The client's calls as ops. They are stateful, so a `tf.function` runs them in the order written."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

import replay_core as rc
from replay_core import interrupts
from replay_tf._clients import Service, as_client
from replay_tf._spec import BatchSpec, map_leaves, to_tensor
from replay_tf.autograph import unconverted

if TYPE_CHECKING:
    from typing_extensions import Unpack

_to_tensors = functools.partial(map_leaves, to_tensor)


@unconverted
def sample(
    client: Service,
    table: str | Mapping[str, float],
    batch_size: int | Sequence[int] | None = None,
    *,
    signature: Any = None,
    **options: "Unpack[rc.LoaderOptions]",
) -> rc.Batch:
    """Draw a `Batch` of tensors, eagerly or in a graph. Blocks until the limiter admits it.

    Eagerly it raises the errors of `Client.sample`. In a graph they arrive as a `tf.errors.OpError`.

    Args:
        signature: As for `replay_dataset`. A graph that is traced before the table has a signature needs it.
        options: Those of `Client.sample`. `beta` may be a tensor or a variable, and with `packed` a field whose
            length may vary is a `tf.RaggedTensor`.
    """
    service = as_client(client)
    given: dict[str, Any] = {"beta": 0.4, **options}
    beta = given.pop("beta")
    if callable(beta):
        raise rc.InvalidInputError("an op has no batch count: give beta as a number, a tensor or a variable")
    if tf.executing_eagerly():
        beta = float(beta) if hasattr(beta, "numpy") else beta
        return service.sample(table, batch_size, beta=beta, convert=_to_tensors, **given)

    _refuse_xla("sample")
    inspect.signature(service.sample).bind(table, batch_size, **given)  # refuses what only an iterator takes
    if any(map(callable, [table, *given.values(), *(table.values() if isinstance(table, Mapping) else ())])):
        raise rc.InvalidInputError("an op has no batch count: use replay_dataset for a schedule")
    call = threading.local()  # one graph may be run by several threads, each with its own beta
    own_beta = (lambda step: call.beta) if tf.is_tensor(beta) else beta
    loader = service.loader(table, batch_size, beta=own_beta, prefetch=False, **given)
    spec = BatchSpec(loader, table, signature, options)
    interrupts.arm()

    def run(value: np.ndarray) -> tuple[np.ndarray, ...]:
        call.beta = float(value)
        return spec.read(loader)

    return spec.nest(tf.numpy_function(run, [beta], spec.dtypes, name="replay_sample"))


@unconverted
def update_priorities(
    client: Service, table: str | Iterable[str], keys: Any, priorities: Any, *, timeout: float | None = None
) -> tf.Tensor:
    """Set priorities, eagerly or in a graph, and return how many keys were live. Blocks until the table has them.

    For a mixed batch, `table` is the mix or a list of its names; each key goes to its own table.

    Its errors arrive as those of `sample` do.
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
    """Write fields back, as `Client.update` does, eagerly or in a graph. Returns how many keys were live.

    It blocks until the table has the values, and its errors arrive as those of `sample` do.
    """
    service = as_client(client)
    # A ragged tensor goes into the op as its components; a variable's would be its handle.
    nests = tf.nest.map_structure(
        lambda leaf: leaf.value() if isinstance(leaf, tf.Variable) else leaf, (values, () if mask is None else mask)
    )

    def write(name: str, keys: Any, *leaves: Any) -> int:
        own_values, own_mask = tf.nest.pack_sequence_as(nests, leaves, expand_composites=True)
        return service.update(
            name, keys, own_values, view=view, mask=None if mask is None else own_mask, timeout=timeout
        )

    return _count_over_tables(write, table, [keys, *tf.nest.flatten(nests, expand_composites=True)], "update")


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
    """Raises while XLA traces. Its own error comes only at the first run, and names neither the call nor a cure."""
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise rc.InvalidInputError(
            f"replay_tf.{op_name} calls Python, which XLA cannot compile: call it outside the function that has "
            "jit_compile=True. Keras sets that by itself when it sees a GPU, so pass jit_compile=False to model.compile"
        )


def _as_operand(value: Any) -> tf.Tensor:
    """A tensor of the value. Python numbers go through NumPy, since TensorFlow would round them to 32 bits."""
    if not any(map(tf.is_tensor, tf.nest.flatten(value))):
        value = np.asarray(value)
    return tf.convert_to_tensor(value)
