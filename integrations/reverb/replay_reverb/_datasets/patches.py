"""The methods of `tf.data.Dataset` that `install` replaces.

Libraries put our datasets inside an `interleave` on a dataset of their own, out of reach of our class's methods. Each
replacement is given TensorFlow's method, and calls it with the caller's arguments unless the pipeline reads a table.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from replay_reverb._datasets import interleave, pipeline
from replay_reverb._datasets.pipeline import reads_replay
from replay_tf.autograph import unconverted

Method = Callable[..., Any]


def _prefetch(plain: Method, dataset: Any, buffer_size: Any, name: str | None = None) -> Any:
    return dataset


def _map(
    plain: Method,
    dataset: Any,
    map_func: Any,
    num_parallel_calls: Any = None,
    deterministic: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return plain(dataset, map_func, None, None, *args, **kwargs)


def _batch(plain: Method, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    """`Pipeline.batch` needs nothing of its class, so it serves any dataset."""
    return pipeline.Pipeline.batch(dataset, *args, **kwargs)


def _padded_batch(
    plain: Method,
    dataset: Any,
    batch_size: Any,
    padded_shapes: Any = None,
    padding_values: Any = None,
    drop_remainder: Any = False,
    name: str | None = None,
) -> Any:
    if recipe := pipeline.batch_recipe(dataset, batch_size, drop_remainder):
        dataset = pipeline.in_groups(dataset, recipe.rows, recipe.drop_remainder)
    return pipeline.Pipeline(plain(dataset, batch_size, padded_shapes, padding_values, drop_remainder, name=name))


_V1 = tf.compat.v1.data.Dataset  # its other methods call those of version 2
_V2 = tf.compat.v2.data.Dataset
_REPLACEMENTS: dict[tuple[type, str], Method] = {
    (_V1, "map"): _map,
    (_V2, "map"): _map,
    (_V2, "prefetch"): _prefetch,
    (_V2, "batch"): _batch,
    (_V2, "padded_batch"): _padded_batch,
    (_V2, "interleave"): interleave.interleave,
    (_V2, "flat_map"): interleave.flat_map,
}
_originals: dict[tuple[type, str], Method] = {}


def _patched(plain: Method, replacement: Method) -> Method:
    """The method that stands in for `plain`."""
    nests_datasets = plain.__name__ in ("interleave", "flat_map")  # only tracing shows whether those read a table

    @functools.wraps(plain)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if nests_datasets or reads_replay(self):
            return replacement(plain, self, *args, **kwargs)
        return plain(self, *args, **kwargs)

    return unconverted(method)


def apply() -> None:
    """Replaces the methods, unless that has been done."""
    for (owner, name), replacement in _REPLACEMENTS.items():
        if (owner, name) not in _originals:
            plain = _originals[owner, name] = vars(owner)[name]
            setattr(owner, name, _patched(plain, replacement))


def remove() -> None:
    """Puts TensorFlow's methods back."""
    for (owner, name), plain in _originals.items():
        setattr(owner, name, plain)
    _originals.clear()
