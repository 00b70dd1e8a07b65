"""The tf.data pipeline behind `TrajectoryDataset` and `TimestepDataset`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import replay_core as rc
from replay_reverb import _nest
from replay_reverb._reader import Reader, Request
from replay_reverb._specs import Spec, dtype_of, shape_of
from replay_reverb._tensorflow import client_of, fail_if_absent, interrupts, placeholder, text_of, tf, unconverted
from replay_reverb.replay_sample import ReplaySample, SampleInfo

_READY, _WAITING, _ENDED, _ABSENT = (np.array(status, np.int32) for status in range(4))
_readers: dict[int, Reader] = {}  # of the live iterators; a graph can only carry their numbers
_numbers = itertools.count()


class _Wrapper(tf.compat.v1.data.Dataset):
    """Stands for another dataset. Like Reverb's, it has the methods of both TensorFlow 1 and 2."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        super().__init__()

    def _as_variant_tensor(self) -> Any:
        return self._dataset._variant_tensor

    def _inputs(self) -> list[Any]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec


class _Batchable(_Wrapper):
    """A dataset with one element for each row, so that `batch` can draw a batch's rows together.

    `in_groups(n, drop_remainder)` gives the same elements, drawn `n` at a time.
    """

    def __init__(self, dataset: Any, in_groups: Callable[[int, bool], Any] | None) -> None:
        self._in_groups = in_groups
        super().__init__(dataset)

    @unconverted
    def map(self, *args: Any, **kwargs: Any) -> Any:
        """As `tf.data.Dataset.map`. A `batch` that follows still takes one request."""
        inner = self._in_groups
        in_groups = inner and (lambda rows, drop: inner(rows, drop).map(*args, **kwargs))
        return _Batchable(self._dataset.map(*args, **kwargs), in_groups)

    @unconverted
    def batch(self, batch_size: Any, drop_remainder: Any = False, *args: Any, **kwargs: Any) -> Any:
        """As `tf.data.Dataset.batch`, with each batch drawn in one request, when it is asked for."""
        rows, drop = tf.get_static_value(batch_size), tf.get_static_value(drop_remainder)
        if rows is None or drop is None or rows < 1:
            return super().batch(batch_size, drop_remainder, *args, **kwargs)
        return _Wrapper(self._batched(int(rows), bool(drop)))

    def _batched(self, rows: int, drop_remainder: bool) -> Any:
        elements = self._in_groups(rows, drop_remainder) if self._in_groups else self._dataset
        return elements.batch(rows, drop_remainder)


class ReplayDataset(_Batchable):
    """A dataset of `ReplaySample`s from one table.

    Args:
        server_address, table: Strings, or scalar string tensors.
        dtypes, shapes: Two nests of one structure, which `data` then has. Lists become tuples.
        max_in_flight_samples_per_worker, num_workers_per_iterator, max_samples_per_stream: Checked, and without
            effect: nothing is read ahead.
        rate_limiter_timeout_ms: The dataset ends when the limiter has held it this long. -1 is never.
        max_samples: Each pass ends after this many items. -1 is never.
    """

    _timesteps: bool

    @unconverted
    def __init__(
        self,
        server_address: Any,
        table: Any,
        dtypes: Any,
        shapes: Any,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        if max_in_flight_samples_per_worker < 1:
            raise ValueError(
                f"max_in_flight_samples_per_worker is {max_in_flight_samples_per_worker}; it must be at least 1"
            )
        for name, value in (
            ("num_workers_per_iterator", num_workers_per_iterator),
            ("max_samples_per_stream", max_samples_per_stream),
            ("max_samples", max_samples),
        ):
            if value < 1 and value != -1:
                raise ValueError(f"{name} is {value}; it must be at least 1, or -1")
        if rate_limiter_timeout_ms < -1:
            raise ValueError(f"rate_limiter_timeout_ms is {rate_limiter_timeout_ms}; it must be an integer >= -1")
        self._server_address, self._table, self._structure = server_address, table, _lists_to_tuples(dtypes)
        self._request = Request(
            specs=_specs(dtypes, shapes),
            timesteps=self._timesteps,
            timeout=math.inf if rate_limiter_timeout_ms < 0 else rate_limiter_timeout_ms / 1000,
            max_items=math.inf if max_samples < 0 else max_samples,
        )
        # Rows whose shapes may differ can't be drawn together before a `map`, which may be what makes them equal.
        uniform = all(spec.shape is not None and None not in spec.shape for spec in self._request.specs)
        address, structure, request = server_address, self._structure, self._request

        def in_groups(rows: int, drop: bool) -> Any:
            grouped = dataclasses.replace(request, rows=rows, drop_remainder=drop)
            return _pipeline(address, table, structure, grouped, batched=True).unbatch()

        super().__init__(_pipeline(address, table, structure, request, batched=False), in_groups if uniform else None)

    @classmethod
    @unconverted
    def from_table_signature(
        cls,
        server_address: str,
        table: str,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        get_signature_timeout_secs: float | None = None,
        max_samples: int = -1,
    ) -> Any:
        """A dataset with the dtypes and shapes of the table's signature.

        Blocks until the server answers, or raises `DeadlineExceededError` after `get_signature_timeout_secs`.
        """
        infos = client_of(server_address).server_info(get_signature_timeout_secs)
        # Programs match on these two messages, so they are worded as Reverb's are.
        if table not in infos:
            raise ValueError(
                f"Server at {server_address} does not contain any table named {table}. "
                f"Found: {', '.join(sorted(infos))}."
            )
        signature = infos[table].signature
        if signature is None:
            raise ValueError(f"Table {table} at {server_address} does not have a signature.")
        return cls(
            server_address,
            table,
            _nest.map_leaves(lambda spec: tf.as_dtype(dtype_of(spec.dtype)), signature),
            _nest.map_leaves(lambda spec: tf.TensorShape(spec.shape), signature),
            max_in_flight_samples_per_worker,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )

    def _batched(self, rows: int, drop_remainder: bool) -> Any:
        request = dataclasses.replace(self._request, rows=rows, drop_remainder=drop_remainder)
        return _pipeline(self._server_address, self._table, self._structure, request, batched=True)


def _specs(dtypes: Any, shapes: Any) -> tuple[Spec, ...]:
    flat_dtypes, flat_shapes = _nest.flatten_with_path(dtypes), _nest.flatten_with_path(shapes)
    if [len(path) for path, _ in flat_dtypes] != [len(path) for path, _ in flat_shapes] or any(
        isinstance(a, str) and isinstance(b, str) and a != b
        for (one, _), (other, _) in zip(flat_dtypes, flat_shapes)
        for a, b in zip(one, other)
    ):
        raise ValueError(f"dtypes and shapes must have one structure, but they are {dtypes} and {shapes}")
    return tuple(
        Spec(shape_of(tf.TensorShape(shape)), dtype_of(tf.as_dtype(dtype)))
        for (_, dtype), (_, shape) in zip(flat_dtypes, flat_shapes)
    )


def _lists_to_tuples(node: Any) -> Any:
    """tf.data would stack a list into one tensor."""
    inside = _nest.children(node)
    if inside is None:
        return node
    return _nest.rebuild(() if isinstance(node, list) else node, [(key, _lists_to_tuples(c)) for key, c in inside])


def _pipeline(address: Any, table: Any, structure: Any, request: Request, *, batched: bool) -> Any:
    """Each iterator opens a `Reader`, and polls it until it has rows.

    A Python op that blocked could not be cancelled, and would hang a closing session or a dropped iterator.
    """
    dtypes = [*SampleInfo.tf_dtypes(), *(tf.as_dtype(spec.dtype) for spec in request.specs)]
    leading = tf.TensorShape([request.rows if request.drop_remainder else None] if batched else [])
    shapes = [leading] * len(SampleInfo._fields) + [leading.concatenate(spec.shape) for spec in request.specs]
    nothing = [placeholder(dtype) for dtype in dtypes]
    interrupts.arm()

    def open_reader(address: Any, table: Any) -> Iterator[int]:
        number = next(_numbers)
        _readers[number] = Reader(client_of(address), text_of(table), request)
        try:
            yield number
        finally:
            del _readers[number]

    def read(number: Any) -> list[Any]:
        reader = _readers[int(number)]
        try:
            rows = interrupts.interruptibly(reader.read)
            if reader.waiting_since is not None and interrupts.signalled_since(reader.waiting_since):
                raise KeyboardInterrupt
        except BaseException as error:
            reader.waiting_since = None  # the iterator may be asked again, and that is a new wait
            if isinstance(error, rc.NotFoundError):
                return [_ABSENT, *nothing]
            raise
        if rows:
            return [_READY, *(rows if batched else [field[0, ...] for field in rows])]
        return [_WAITING if rows is None else _ENDED, *nothing]

    def poll(number: Any) -> tuple[Any, Any, ReplaySample]:
        status, *tensors = tf.numpy_function(read, [number], [tf.int32, *dtypes])
        for tensor, shape in zip([status, *tensors], [(), *shapes]):
            tensor.set_shape(shape)
        ended = tf.logical_or(tf.equal(status, _ENDED), fail_if_absent(tf.equal(status, _ABSENT), table))
        info, data = tensors[: len(SampleInfo._fields)], tensors[len(SampleInfo._fields) :]
        sample = ReplaySample(SampleInfo(*info), _nest.unflatten(structure, data))
        return tf.logical_not(ended), tf.equal(status, _READY), sample

    def samples(number: Any) -> Any:
        polls = tf.data.Dataset.from_tensors(number).repeat().map(unconverted(poll))
        polls = polls.take_while(unconverted(lambda going, ready, sample: going))
        polls = polls.filter(unconverted(lambda going, ready, sample: ready))
        return polls.map(unconverted(lambda going, ready, sample: sample))

    names = tf.convert_to_tensor(address, tf.string), tf.convert_to_tensor(table, tf.string)
    readers = tf.data.Dataset.from_generator(open_reader, args=names, output_signature=tf.TensorSpec((), tf.int64))
    return readers.flat_map(unconverted(samples)).with_options(_no_read_ahead())


def _no_read_ahead() -> Any:
    """Datasets that are made from ours inherit these."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_batch_fusion = False
    return options
