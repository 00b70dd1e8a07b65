"""The dataset."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

import replay_core as rc
from replay_tf import interrupts
from replay_tf._clients import Service, as_client
from replay_tf._reads import Reads
from replay_tf._spec import BatchSpec, find_signature

_unconverted = tf.autograph.experimental.do_not_convert


@_unconverted
def replay_dataset(
    client: Service,
    table: str | Mapping[str, float],
    batch_size: int | Sequence[int] | None = None,
    *,
    signature: Any = None,
    num_batches: int | None = None,
    **options: Any,
) -> tf.data.Dataset:
    """A dataset of `Batch(info, data)`, each drawn when the iterator is asked for it.

    Adding `prefetch` or a parallel `map` makes the batches stale.

    Args:
        client: A client, or what `replay_core.connect` takes.
        signature: One item's shapes and dtypes, as `Table` takes them. Needed if the table has none yet.
        num_batches: The length of each pass over the dataset. By default a pass has no end.
        **options: The other options of `Client.loader`.
    """
    service, shuffles = as_client(client), options.get("epochs") is not None
    with service.loader(table, batch_size, num_batches=num_batches, **options) as checked:
        tables, shape = checked.tables, checked.batch_shape
    rows = (None,) if shuffles and len(shape) == 1 and not options.get("drop_last") else shape
    spec = BatchSpec(
        find_signature(service, tables, signature, options.get("timeout")), rows, isinstance(table, Mapping)
    )
    interrupts.arm()
    if shuffles:
        seed, numbers = options.pop("seed", None), itertools.count()

        def shuffle() -> Reads:
            own = None if seed is None else int(seed) + next(numbers)
            return Reads(service.loader(table, batch_size, num_batches=num_batches, seed=own, **options), spec)

        flat = tf.data.Dataset.from_generator(shuffle, output_signature=spec.flat)
        dataset = flat.map(_unconverted(lambda *tensors: spec.nest(tensors)))
    else:
        # Sampling has no position to keep, so all iterators share a loader, and `beta`'s count runs on between them.
        reads = Reads(service.loader(table, batch_size, **options), spec)
        ticks = tf.data.Dataset.from_tensors(0).repeat(num_batches)

        def read(tick: tf.Tensor) -> rc.Batch:
            return spec.nest(tf.numpy_function(lambda _: next(reads), [tick], spec.dtypes, name="replay_read"))

        dataset = ticks.map(_unconverted(read))
    return dataset.with_options(_no_read_ahead())


def _no_read_ahead() -> tf.data.Options:
    """Datasets that are made from ours inherit these."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_batch_fusion = False
    return options
