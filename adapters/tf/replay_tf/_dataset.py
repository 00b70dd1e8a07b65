"""The dataset."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

import replay_core as rc
from replay_tf import interrupts
from replay_tf._autograph import unconverted
from replay_tf._clients import Service, as_client
from replay_tf._reads import Reads
from replay_tf._spec import BatchSpec, find_signature


@unconverted
def replay_dataset(
    client: Service,
    table: str | Mapping[str, float],
    batch_size: int | Sequence[int] | None = None,
    *,
    signature: Any = None,
    num_batches: int | None = None,
    beta: float | Callable[[int], float] = 0.4,
    normalize: str = "batch",
    prefetch: bool | int | None = None,
    max_lag: int = 0,
    start_step: int = 0,
    timeout: float | None = None,
    epochs: float | None = None,
    drop_last: bool = False,
    seed: int | None = None,
    lease: float | None = None,
    view: rc.View | Callable[[int], rc.View] | None = None,
    packed: bool = False,
) -> tf.data.Dataset:
    """A dataset of `Batch(info, data)`, each drawn when the iterator is asked for it.

    Adding `.prefetch` or a parallel `.map` makes the batches stale. `Client.loader` documents the other options.

    Args:
        client: A client, or what `replay_core.connect` takes.
        signature: One item's shapes and dtypes, as `Table` takes them. Needed if the table has none yet.
        num_batches: The length of each pass over the dataset. By default a pass has no end.
        lease: Seconds within which a batch's keys must go to `replay_tf.ack`, or its items return to their queue.
        view: The views of a schedule must all give the same shapes.
        packed: Give each field whose length may vary as a `tf.RaggedTensor`, in place of padding it.
    """
    service = as_client(client)
    open_loader = functools.partial(
        service.loader,
        table,
        batch_size,
        beta=beta,
        normalize=normalize,
        prefetch=prefetch,
        max_lag=max_lag,
        start_step=start_step,
        timeout=timeout,
        epochs=epochs,
        drop_last=drop_last,
        lease=lease,
        view=view,
        packed=packed,
    )
    with open_loader(num_batches=num_batches, seed=seed) as checked:
        tables = checked.tables
        rows: Sequence[int | None] = checked.batch_shape
    if epochs is not None and len(rows) == 1 and not drop_last:
        rows = (None,)  # an epoch's last batch may be short
    first_view = view(start_step) if callable(view) else view
    signature = find_signature(service, tables, signature, first_view, timeout)
    spec = BatchSpec(signature, rows, isinstance(table, Mapping), packed)
    interrupts.arm()
    if epochs is None:
        dataset = _sampled(Reads(open_loader(), spec), spec, num_batches)
    else:
        dataset = _shuffled(functools.partial(open_loader, num_batches=num_batches), spec, seed)
    return dataset.with_options(_no_read_ahead())


def _sampled(reads: Reads, spec: BatchSpec, num_batches: int | None) -> tf.data.Dataset:
    """Sampling has no position to keep, so all iterators share a loader, and `beta`'s count runs on between them."""

    @unconverted
    def read(tick: tf.Tensor) -> rc.Batch:
        return spec.nest(tf.numpy_function(lambda _: next(reads), [tick], spec.dtypes, name="replay_read"))

    return tf.data.Dataset.from_tensors(0).repeat(num_batches).map(read)


def _shuffled(open_loader: Callable[..., rc.Loader], spec: BatchSpec, seed: int | None) -> tf.data.Dataset:
    """Each iterator makes a pass of its own, in a new order."""
    pass_numbers = itertools.count()

    def begin_pass() -> Reads:
        if seed is None:
            return Reads(open_loader(), spec)
        return Reads(open_loader(seed=int(seed) + next(pass_numbers)), spec)

    flat = tf.data.Dataset.from_generator(begin_pass, output_signature=spec.flat)
    return flat.map(unconverted(lambda *tensors: spec.nest(tensors)))


def _no_read_ahead() -> tf.data.Options:
    """Datasets that are made from ours inherit these."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_batch_fusion = False
    return options
