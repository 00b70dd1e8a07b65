"""The dataset."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

import replay_core as rc
from replay_core import interrupts
from replay_tf._clients import Service, as_client
from replay_tf._spec import BatchSpec
from replay_tf.autograph import unconverted
from replay_tf.read_ahead import without_read_ahead

if TYPE_CHECKING:
    from typing_extensions import Unpack


@unconverted
def replay_dataset(
    client: Service,
    table: rc.Tables,
    batch_size: int | Sequence[int] | None = None,
    *,
    signature: Any = None,
    **options: "Unpack[rc.LoaderOptions]",
) -> tf.data.Dataset:
    """A dataset of `Batch(info, data)`, each drawn when the iterator is asked for it.

    Adding `.prefetch` or a parallel `.map` makes the batches stale.

    A read blocks as `Client.sample` does. Its error arrives as a `tf.errors.OpError` with the original's name and
    message.

    Args:
        client: A client, or what `replay_core.connect` takes.
        signature: One item's shapes and dtypes, as `Table` takes them. Needed if the table has none yet.
        options: Those of `Client.loader`. `num_batches` is the length of each pass, the views of a schedule must all
            give the same shapes, and with `packed` a field whose length may vary is a `tf.RaggedTensor`.

    Raises:
        SignatureError: The table is empty, and neither it nor this call has a signature.
    """
    open_loader = functools.partial(as_client(client).loader, table, batch_size, **options)
    with open_loader() as checked:
        spec = BatchSpec(checked, table, signature, options)
    interrupts.arm()
    if options.get("epochs") is not None:
        dataset = _shuffled(open_loader, spec, options.get("seed"))
    else:
        dataset = _sampled(open_loader(num_batches=None), spec, options.get("num_batches"))
    dataset.reads_replay = True
    return without_read_ahead(dataset)


def _sampled(loader: rc.Loader, spec: BatchSpec, num_batches: int | None) -> tf.data.Dataset:
    """A dataset of draws. They have no position, so all iterators share a loader, and its count of batches."""

    @unconverted
    def read(tick: tf.Tensor) -> rc.Batch:
        return spec.nest(tf.numpy_function(lambda _: spec.read(loader), [tick], spec.dtypes, name="replay_read"))

    return tf.data.Dataset.from_tensors(0).repeat(num_batches).map(read)


def _shuffled(open_loader: Callable[..., rc.Loader], spec: BatchSpec, seed: int | None) -> tf.data.Dataset:
    """A dataset of epochs. Each iterator makes a pass of its own, in a new order."""
    seeds = itertools.repeat(None) if seed is None else itertools.count(int(seed))

    def begin_pass() -> Iterator[Any]:
        return map(spec.read, itertools.repeat(open_loader(seed=next(seeds))))  # a generator would end at an error

    flat = tf.data.Dataset.from_generator(begin_pass, output_signature=spec.flat)
    return flat.map(unconverted(lambda *tensors: spec.nest(tensors)))
