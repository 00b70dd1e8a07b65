"""Keeping tf.data from reading ahead. It is not public, but `replay_reverb` shares it.

tf.data appends a `prefetch` to a pipeline unless the options of its last stage forbid that. A stage inherits the
options of its inputs, but not those of datasets that are its elements or that its function returns, and it has no hook
for them. So the four methods that nest datasets are wrapped. Each notes those on its stage, as `nested_datasets`, and
passes the options on if they read a dataset that is marked `reads_replay`. They add nothing to other pipelines.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from replay_tf.autograph import as_tf_data_calls, unconverted

_Dataset = tf.compat.v2.data.Dataset  # the methods of version 1 call these


def without_read_ahead(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset with options that all datasets made from it inherit."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_batch_fusion = False
    return dataset.with_options(options)


def stages(*datasets: Any) -> Iterator[Any]:
    """The datasets, and then all from which their elements come, nested ones included."""
    pending = list(datasets)
    seen = set()
    while pending:
        stage = pending.pop()
        if isinstance(stage, _Dataset) and id(stage) not in seen:
            seen.add(id(stage))
            yield stage
            is_adapter = type(stage).__name__ == "DatasetV1Adapter"  # whose `_inputs` skips the dataset that it wraps
            pending += [stage._dataset] if is_adapter else stage._inputs()
            pending += getattr(stage, "nested_datasets", ())


def _nesting(dataset: Any, nested: list[Any]) -> Any:
    """Notes the nested datasets. That also keeps them, and an op's Python function lives as long as its dataset."""
    dataset.nested_datasets = nested
    if any(hasattr(stage, "reads_replay") for stage in stages(*nested)):
        return without_read_ahead(dataset)
    return dataset


def _over_function(method: Callable[..., Any]) -> Callable[..., Any]:
    """For `flat_map` and `interleave`. Only tracing their function shows what it returns."""

    @functools.wraps(method)
    def wrapped(self: Any, map_func: Any, *arguments: Any, **options: Any) -> Any:
        if not callable(map_func):
            return method(self, map_func, *arguments, **options)  # which refuses it
        converted = as_tf_data_calls(map_func)
        results: list[Any] = []

        @functools.wraps(map_func, updated=())
        def watched(*element: Any) -> Any:
            result = converted(*element)
            results[:] = [result]
            return result

        return _nesting(method(self, unconverted(watched), *arguments, **options), results)

    return unconverted(wrapped)


def _over_elements(method: Callable[..., Any]) -> Any:
    """For `from_tensors` and `from_tensor_slices`, whose elements may be datasets."""

    @functools.wraps(method)
    def wrapped(tensors: Any, *arguments: Any, **options: Any) -> Any:
        dataset = method(tensors, *arguments, **options)
        if any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(dataset.element_spec)):
            return _nesting(dataset, tf.nest.flatten(tensors))
        return dataset

    return staticmethod(unconverted(wrapped))


_Dataset.flat_map = _over_function(_Dataset.flat_map)
_Dataset.interleave = _over_function(_Dataset.interleave)
_Dataset.from_tensors = _over_elements(_Dataset.from_tensors)
_Dataset.from_tensor_slices = _over_elements(_Dataset.from_tensor_slices)
