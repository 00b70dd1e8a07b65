"""The shapes and dtypes that a graph is promised, and batches checked against them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import replay_core as rc
from replay_core import interrupts
from replay_tf._ragged import component_specs, components, from_components

_INFO = rc.MixedInfo(tf.int64, tf.float64, tf.float32, tf.float64, tf.int64, tf.int64, tf.int32)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """The nest with `function` of each leaf. Lists become tuples, since tf.data would stack a list into one tensor."""
    if isinstance(nest, np.ndarray):
        return function(nest)
    if isinstance(nest, (tuple, list)):
        parts = [map_leaves(function, part) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, part) for key, part in nest.items()}
    return None if nest is None else function(nest)


def _named_leaves(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(nest, Mapping):
        parts: Any = nest.items()
    elif isinstance(nest, (tuple, list)):
        parts = zip(getattr(nest, "_fields", range(len(nest))), nest)
    else:
        if nest is not None:
            yield path, nest
        return
    for key, part in parts:
        yield from _named_leaves(part, (*path, key))


def _name_of(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, ("data", *path)))


def _dtype(dtype: np.dtype) -> tf.DType:
    return tf.string if dtype.kind in "USO" else tf.as_dtype(dtype)


def to_tensor(array: np.ndarray | rc.Ragged) -> Any:
    """An eager tensor of an array, or a ragged one of a `Ragged`."""
    if isinstance(array, rc.Ragged):
        return from_components(map(to_tensor, components(array, array.shape, "")), array.shape)
    return tf.constant(array, tf.string if array.dtype.kind == "O" else None)  # half the cost of `convert_to_tensor`


class BatchSpec:
    """A batch as a graph sees it: a flat list of tensors, and the `Batch` that they make."""

    def __init__(self, loader: rc.Loader, table: rc.Tables, signature: Any, options: rc.LoaderOptions) -> None:
        """Finds the shapes and dtypes. It never waits for an insert, which this same thread may be due to make."""
        signature = (
            loader.signature() if signature is None else rc.Table(loader.tables[0], 1, signature=signature).signature
        )
        if signature is None:
            raise rc.SignatureError(
                f"table {loader.tables[0]!r} has no signature yet, and TensorFlow needs the shapes now: insert an item "
                f"first, or pass signature= here{'' if options.get('view') else ' or to the Table'}"
            )
        rows: Sequence[int | None] = loader.batch_shape
        if options.get("epochs") is not None and len(rows) == 1 and not options.get("drop_last"):
            rows = (None,)  # an epoch's last batch may be short
        info_type = rc.SampleInfo if isinstance(table, str) else rc.MixedInfo
        info = info_type._make(tf.TensorSpec(rows, getattr(_INFO, name)) for name in info_type._fields)
        data = map_leaves(lambda field: tf.TensorSpec((*rows, *field.shape), _dtype(field.dtype)), signature)
        self._nest = rc.Batch(info, data)
        self._data = dict(_named_leaves(self._nest.data))
        self._packed = options.get("packed", False)
        self._shapes = {path: tuple(spec.shape) for path, spec in self._data.items()}
        parts = list(self._data.values())
        if self._packed:
            parts = [each for spec in parts for each in component_specs(tuple(spec.shape), spec.dtype)]
        self.flat = (*self._nest.info, *parts)
        self.dtypes = [spec.dtype for spec in self.flat]
        self._checked: Any = None

    def read(self, loader: rc.Loader) -> tuple[np.ndarray, ...]:
        """The next batch as flat arrays, from inside an op. One that fails on its way out goes back into its table."""
        return interrupts.interruptibly(loader.draw, self._flatten)

    def _flatten(self, batch: rc.Batch) -> tuple[np.ndarray, ...]:
        """The batch's arrays, checked: TensorFlow takes a graph's static shapes on trust."""
        arrays = dict(_named_leaves(batch.data))
        form = [(path, array.shape, array.dtype) for path, array in arrays.items()]
        if form != self._checked:
            self._check(arrays)
            self._checked = form
        if not self._packed:
            return (*batch.info, *map(arrays.__getitem__, self._data))
        parts = [components(arrays[path], shape, _name_of(path)) for path, shape in self._shapes.items()]
        return (*batch.info, *itertools.chain.from_iterable(parts))

    def _check(self, arrays: dict[tuple[Any, ...], np.ndarray]) -> None:
        for path in {**self._data, **arrays}:
            name = _name_of(path)
            if path not in self._data:
                raise rc.SignatureError(f"{name} is missing from the signature")
            if path not in arrays:
                raise rc.SignatureError(f"{name} is missing from the table")
            spec = self._data[path]
            array = arrays[path]
            if _dtype(array.dtype) != spec.dtype or not spec.shape.is_compatible_with(array.shape):
                raise rc.SignatureError(
                    f"{name} is {_dtype(array.dtype).name} of shape {array.shape}, "
                    f"but the signature makes it {spec.dtype.name} of shape {spec.shape}"
                )

    def nest(self, tensors: Sequence[tf.Tensor]) -> rc.Batch:
        """The `Batch` of the flat tensors that an op returned, with their static shapes."""
        for tensor, spec in zip(tensors, self.flat):
            tensor.set_shape(spec.shape)
        remaining = iter(tensors)
        if self._packed:
            return map_leaves(lambda spec: from_components(remaining, tuple(spec.shape)), self._nest)
        return map_leaves(lambda _: next(remaining), self._nest)
